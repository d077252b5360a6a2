"""Requests that came through SGLang's router, which forwards only the fields that it knows.

It drops `custom_params` from `/generate` and from chat, but keeps `session_params` whole.
"""

from typing import Any

from sglang_ext.api import wire
from sglang_ext.srt.compat.api import GenerateReqInput


def scoring_call(request: GenerateReqInput) -> str | None:
    key = request.extra_key
    is_call = isinstance(key, str) and key.startswith(wire.CALL_PREFIX)
    return key.removeprefix(wire.CALL_PREFIX) if is_call else None


def take_keys(request: Any) -> dict[str, Any]:
    """Remove `session_params.custom_params` from a request, and return it."""
    session = request.session_params
    if not isinstance(session, dict) or "custom_params" not in session:
        return {}
    keys = session.pop("custom_params")
    request.session_params = session or None
    if not isinstance(keys, dict | None):
        raise ValueError("session_params.custom_params must be an object")
    return keys or {}


def merged(custom: object, keys: dict[str, Any]) -> dict[str, Any]:
    if custom is None:
        return dict(keys)
    if not isinstance(custom, dict):
        raise ValueError("custom_params must be an object")
    for key in custom.keys() & keys.keys():
        if custom[key] != keys[key]:
            raise ValueError(
                f"{key!a} has one value in session_params and another in custom_params"
            )
    return custom | keys


def add_keys(request: GenerateReqInput, keys: dict[str, Any]) -> None:
    if keys:
        request.sampling_params = given = request.sampling_params or {}
        for sampling in given if isinstance(given, list) else [given]:
            sampling["custom_params"] = merged(sampling.get("custom_params"), keys)
