"""The one hook under a release that we do not support, whose server would ignore our keys."""

from typing import Any

from sglang_ext.api.params import PUBLIC_KEYS
from sglang_ext.srt import compat
from sglang_ext.srt.hooks import Original


def refuse_keys(original: Original, manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    body = getattr(args[0] if args else kwargs.get("request"), "_json", None)
    body = body if isinstance(body, dict) else {}
    sampling = getattr(obj, "sampling_params", None)
    holders = [body, getattr(obj, "session_params", None), body.get("session_params")]
    holders += sampling if isinstance(sampling, list) else [sampling]
    places = [holder.get("custom_params") for holder in holders if isinstance(holder, dict)]
    # A field that this release has of its own is not ours.
    places += [{k: x for k, x in body.items() if not hasattr(obj, k)}]
    for place in (x for x in [*places, body.get("chat_template_kwargs")] if isinstance(x, dict)):
        for key in (key for key in PUBLIC_KEYS if place.get(key) is not None):
            raise ValueError(f"{key} is not served here: {compat.mismatch()}")
    return original(manager, obj, *args, **kwargs)
