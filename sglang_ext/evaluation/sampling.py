"""A task's `generation_kwargs`, as SGLang's sampling parameters."""

from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from sglang_ext.api.params import PUBLIC_KEYS

_SGLANG_KEYS = frozenset(
    {
        "temperature", "top_p", "top_k", "min_p", "min_new_tokens", "repetition_penalty",
        "frequency_penalty", "presence_penalty",
    }
)  # fmt: skip


def sampling_params(kwargs: dict[str, Any], max_new: int, custom: dict[str, Any]) -> dict[str, Any]:
    """`max_new` and our keys in `custom` are defaults, which the task's own values replace."""
    given = dict(normalize_gen_kwargs(kwargs, max_new))
    del given["do_sample"]  # by now the temperature says the same
    if given.get("num_beams") == 1:
        del given["num_beams"]
    if given.get("top_k") == 0:  # transformers' way to turn it off
        del given["top_k"]
    params = {
        "max_new_tokens": given.pop("max_gen_toks"),
        "stop": [text for text in given.pop("until") if text],
        "temperature": 0.0,
    }
    if unknown := sorted(given.keys() - _SGLANG_KEYS - PUBLIC_KEYS):
        raise ValueError(f"generation_kwargs: sglang-ext does not support {', '.join(unknown)}")
    params |= {key: given[key] for key in given.keys() & _SGLANG_KEYS}
    custom = custom | {key: given[key] for key in given.keys() & PUBLIC_KEYS}
    return params | {"custom_params": custom or None}
