"""Our keys of `sampling_params["custom_params"]`, parsed once into a frozen record."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationError

PRIVATE_PREFIX = "_ext_"
MISPLACED_MESSAGES = "negative_messages belongs at the top level of a chat request"
DIFFUSION_KEYS = frozenset(
    {
        "remasking_strategy", "denoising_steps", "dynamic_threshold", "eb_threshold",
        "block_length", "return_unmask_steps",
    }
)  # fmt: skip

# Before a marker is tokenized or matched. `layers.thinking.rules` has the limits in tokens.
_MARKER_LENGTH, _MAX_EXITS = 4096, 62

Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]
GuidanceScale = Annotated[float, Field(ge=0, le=100, allow_inf_nan=False)]
Strategy = Literal[
    "sequential", "low_confidence_static", "low_confidence_dynamic", "entropy_bounded"
]


def _array_form(value: object) -> object:
    if not isinstance(value, bool) and value != "base64":
        raise ValueError('must be true, false or "base64"')
    return value


def _is_id(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text")
    value.encode()  # refuses a lone surrogate, which the tokenizer cannot take
    return value


def _ids(value: object) -> list[int]:
    if not isinstance(value, list | tuple) or not all(map(_is_id, value)):
        raise ValueError("must be a list of token ids")
    return list(value)


def _marker(value: object) -> str | list[int]:
    if not value or not isinstance(value, str | list | tuple):
        raise ValueError("must be text or token ids, and not empty")
    if len(value) > _MARKER_LENGTH:
        raise ValueError(f"has {len(value)} characters or ids, and the limit is {_MARKER_LENGTH}")
    return _text(value) if isinstance(value, str) else _ids(value)


def _exits(value: object) -> list[str | list[int]]:
    if not isinstance(value, list | tuple) or not all(
        _is_id(marker) or isinstance(marker, str) for marker in value
    ):
        raise ValueError("must be a list of texts, or of single token ids")
    if len(value) > _MAX_EXITS:
        raise ValueError(f"has {len(value)} markers, and the limit is {_MAX_EXITS}")
    return [[marker] if _is_id(marker) else _marker(marker) for marker in value]


def _repeats(value: int) -> int:
    if value in (1, 2):
        raise ValueError("must be 0, or at least 3")
    return value


Marker = Annotated[str | list[int] | None, PlainValidator(_marker)]


class StrictModel(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True, strict=True, extra="forbid", arbitrary_types_allowed=True
    )


class Params(StrictModel):
    logprob_arrays: Annotated[bool | Literal["base64"], BeforeValidator(_array_form)] = False
    prompt_temperature: Temperature = 1.0
    return_entropy: bool = False
    return_ranks: bool = False

    guidance_scale: GuidanceScale = 1.0
    negative_prompt: Annotated[str | None, PlainValidator(_text)] = None
    negative_prompt_ids: Annotated[list[int] | None, PlainValidator(_ids)] = None

    thinking_token_budget: int = Field(-1, ge=-1, lt=2**63)
    thinking_loop_repeats: Annotated[int, AfterValidator(_repeats)] = Field(0, ge=0, lt=2**31)
    thinking_start: Marker = None
    thinking_end: Marker = None
    thinking_close: Marker = None
    thinking_exits: Annotated[list[str | list[int]] | None, PlainValidator(_exits)] = None

    remasking_strategy: Strategy = "low_confidence_dynamic"
    denoising_steps: int | None = Field(None, ge=1, lt=2**31)
    dynamic_threshold: float = Field(0.9, ge=0, le=1)
    eb_threshold: float = Field(0.35, ge=0, allow_inf_nan=False)
    block_length: int | None = Field(None, ge=1, lt=2**31)
    return_unmask_steps: bool = False


DEFAULTS = Params.model_validate({})
PUBLIC_KEYS = frozenset({"negative_messages", *Params.model_fields})
THINKING_KEYS = frozenset(key for key in PUBLIC_KEYS if key.startswith("thinking_"))


def parse_keys(custom_params: Mapping[str, Any] | None) -> Params:
    """Return our keys, checked. A null stands for the default."""
    ours = {}
    for key, value in (custom_params or {}).items():
        if key in PUBLIC_KEYS and value is not None:
            ours[key] = value
        elif isinstance(key, str) and key.startswith(PRIVATE_PREFIX):
            raise ValueError(f"{key!a} is private to sglang-ext")
    if "negative_messages" in ours:
        raise ValueError(MISPLACED_MESSAGES)
    try:
        return Params.model_validate(ours) if ours else DEFAULTS
    except ValidationError as error:
        raise ValueError(describe(error)) from None


def describe(error: ValidationError) -> str:
    field, cause = first_problem(error)
    return f"{field or 'the request'}: {cause}"


def first_problem(error: ValidationError) -> tuple[str, str]:
    """Return the field at fault, such as `tools[2]`, and what is wrong with it."""
    problem = error.errors(include_input=False)[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    return path.removeprefix("."), problem["msg"].removeprefix("Value error, ")


def unknown_token(ids: np.ndarray, vocab_size: int) -> str | None:
    """Return a message that names the first id outside the vocabulary, if there is one."""
    if not ids.size or (ids.min() >= 0 and ids.max() < vocab_size):
        return None
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    return f"token id {outside[0]} is outside the vocabulary, 0 to {vocab_size - 1}"


def check_ids(ids: np.ndarray, vocab_size: int, name: str) -> None:
    if problem := unknown_token(ids, vocab_size):
        raise ValueError(f"{name}: {problem}")
