"""Our keys of `sampling_params["custom_params"]`, parsed once into a frozen record."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pybase64
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

PRIVATE_PREFIX = "_ext_"
# Names kept for features that this release does not have. They are refused, not ignored.
RESERVED_KEYS = frozenset(
    {
        "guidance_scale", "negative_prompt", "negative_prompt_ids", "negative_messages",
        "thinking_token_budget", "thinking_start", "thinking_end", "thinking_close",
        "thinking_exits", "remasking_strategy", "denoising_steps", "dynamic_threshold",
        "eb_threshold", "block_length", "return_unmask_steps",
    }
)  # fmt: skip
_RESERVED_BUT_OFF = {"guidance_scale": 1, "thinking_token_budget": -1}

Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _array_form(value: object) -> object:
    if not isinstance(value, bool) and value != "base64":
        raise ValueError('must be true, false or "base64"')
    return value


def _packed_ids(value: object) -> np.ndarray:
    if not isinstance(value, str):
        raise ValueError("must be int32 values in base64")
    return np.frombuffer(pybase64.b64decode(value, validate=True), "<i4")


def pack_ids(ids: np.ndarray) -> str:
    """Ids in the flat form that `custom_params` can carry."""
    return pybase64.b64encode_as_string(ids.astype("<i4").tobytes())


class StrictModel(BaseModel):
    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", arbitrary_types_allowed=True
    )


class Params(StrictModel):
    logprob_arrays: Annotated[bool | Literal["base64"], BeforeValidator(_array_form)] = False
    prompt_temperature: Temperature = 1.0
    return_entropy: bool = False
    return_ranks: bool = False

    # A token that is scored after the prompt and never fed, so an item may fill the window.
    last_token: int | None = Field(None, alias="_ext_last_token", ge=0)
    # Candidates for each scored token, flattened.
    candidate_ids: Annotated[np.ndarray | None, BeforeValidator(_packed_ids)] = Field(
        None, alias="_ext_candidate_ids"
    )
    # The chat route builds its own logprobs from SGLang's lists, and cannot serialise numpy.
    for_chat: bool = Field(False, alias="_ext_for_chat")
    # Set on the way to the scheduler, by a tokenizer manager that can read our results.
    understood: bool = Field(False, alias="_ext_understood")
    # Set beside it if the request came with no `custom_params`, which the scheduler then restores.
    alone: bool = Field(False, alias="_ext_alone")


DEFAULTS = Params.model_validate({})
PUBLIC_KEYS = RESERVED_KEYS | {
    name for name, field in Params.model_fields.items() if not field.alias
}


def is_ours(key: object) -> bool:
    return key in PUBLIC_KEYS or (isinstance(key, str) and key.startswith(PRIVATE_PREFIX))


def parse(custom_params: Mapping[str, Any] | None) -> Params:
    """Our keys, checked. A null stands for the default."""
    ours = {
        key: value
        for key, value in (custom_params or {}).items()
        if is_ours(key) and value is not None
    }
    for key in sorted(RESERVED_KEYS & ours.keys()):
        if ours.pop(key) != _RESERVED_BUT_OFF.get(key):
            raise ValueError(f"{key} is not supported by this release of sglang-ext")
    try:
        return Params.model_validate(ours) if ours else DEFAULTS
    except ValidationError as error:
        raise ValueError(describe(error)) from None


def describe(error: ValidationError) -> str:
    """The first problem, as `items[2].context: what is wrong`."""
    problem = error.errors(include_input=False)[0]
    return f"{_path(problem['loc'])}: {problem['msg'].removeprefix('Value error, ')}"


def _path(parts: Iterable[int | str]) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
    return path.removeprefix(".") or "the request"


def check_ids(ids: np.ndarray, vocab_size: int, name: str) -> None:
    # Read as unsigned, a negative id is too large, so one pass checks both ends.
    if ids.size and ids.view(f"u{ids.itemsize}").max() >= vocab_size:
        outside = ids[(ids < 0) | (ids >= vocab_size)]
        raise ValueError(
            f"{name}: token id {outside[0]} is outside the vocabulary, 0 to {vocab_size - 1}"
        )
