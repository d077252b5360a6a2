"""The body of `POST /v1/logprobs`. Checks that need the model are in `score_prompts`."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self, TypeGuard

import msgspec
import numpy as np
from pydantic import Field, PlainValidator, ValidationError, WithJsonSchema, model_validator

from sglang_ext.api import wire
from sglang_ext.api.calls import MAX_ITEMS, MAX_TOKENS
from sglang_ext.api.errors import TooLarge
from sglang_ext.api.params import GuidanceScale, StrictModel, Temperature, describe

MAX_TOP_K = 1024

Messages = list[dict[str, Any]]

_IDS = {"type": "array", "items": {"type": "integer"}}
_BINARY = {"type": "object", "required": ["dtype", "shape", "data"]}
_MESSAGES = {"type": "array", "items": {"type": "object", "required": ["role"]}}


def _any_of(*forms: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": list(forms)})


def _ids(value: object, dimensions: int = 1) -> np.ndarray:
    """Token ids from lists, a numpy array or an encoded array."""
    form = "a list of token ids" if dimensions == 1 else "lists of token ids, all of one length"
    if isinstance(value, dict):
        value = wire.decode(value)
    try:
        if isinstance(value, list | tuple):
            ids = _row(value) if dimensions == 1 else np.stack([_row(row) for row in value])
        else:
            ids = np.asarray(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"must be {form}") from None
    if ids.ndim != dimensions or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"must be {form}")
    return ids.astype(np.int64, copy=False)


def _row(values: Sequence[Any]) -> np.ndarray:
    ids = np.frombuffer(array("q", values), np.int64)
    if any(isinstance(values[index], bool) for index in np.flatnonzero(ids <= 1)):
        raise TypeError("a boolean is not a token id")
    return ids


def is_messages(value: object) -> TypeGuard[Messages]:
    return isinstance(value, list) and bool(value) and all(isinstance(part, dict) for part in value)


def _sequence(value: object) -> str | np.ndarray | Messages:
    if isinstance(value, str):
        value.encode()  # refuses a lone surrogate, which the tokenizer cannot take
        return value
    if is_messages(value):
        return value
    if not isinstance(value, list | tuple | dict | np.ndarray):
        raise ValueError("must be text or token ids, or chat messages")
    return _ids(value)


def _context(value: object) -> str | np.ndarray | Messages:
    return _sequence("" if value is None else value)


def _images(value: object) -> list[Any]:
    images = value if isinstance(value, list) else [value]
    if any(isinstance(image, list | dict | int | float | None) for image in images):
        raise ValueError("must be a URL, a path or base64, or a list of these")
    return images


_FORMS = _any_of({"type": "string"}, _IDS, _MESSAGES, _BINARY)
Context = Annotated[str | np.ndarray | Messages, PlainValidator(_context), _FORMS]
Continuation = Annotated[str | np.ndarray | Messages, PlainValidator(_sequence), _FORMS]
Ids = Annotated[np.ndarray, PlainValidator(partial(_ids, dimensions=1)), _any_of(_IDS, _BINARY)]
IdRows = Annotated[
    np.ndarray,
    PlainValidator(partial(_ids, dimensions=2)),
    _any_of({"type": "array", "items": _IDS}, _BINARY),
]
Images = Annotated[list[Any], PlainValidator(_images, json_schema_input_type=str | list[str])]


class Item(StrictModel):
    """A continuation after its context, or a conversation."""

    context: Context = ""
    continuation: Continuation | None = None
    messages: Messages | None = Field(None, min_length=1)
    candidate_ids: IdRows | None = None
    negative_context: Context | None = None
    image_data: Images | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        chat = isinstance(self.context, list)
        if self.messages is not None:
            if self.continuation is not None or len(self.context):
                raise ValueError("messages takes the place of context and continuation")
        elif self.continuation is None:
            raise ValueError("needs a continuation, or messages")
        elif isinstance(self.continuation, list) and not chat and len(self.context):
            raise ValueError("a continuation of messages needs a context of messages, or none")
        if self.image_data and (chat or self.messages or isinstance(self.continuation, list)):
            raise ValueError("beside messages, an image is a content part, and not image_data")
        return self


class ScoreRequest(StrictModel):
    items: list[Item] = Field(min_length=1, max_length=MAX_ITEMS)
    top_k: int = Field(0, ge=0, le=MAX_TOP_K)
    candidate_ids: Ids | None = None
    scored_turns: Literal["all", "last"] = "all"
    temperature: Temperature = 1.0
    return_entropy: bool = False
    return_ranks: bool = False
    return_input_ids: bool = False
    return_hidden_states: bool = False
    tokenize_only: bool = False
    guidance_scale: GuidanceScale = 1.0
    encoding: Literal["json", "base64"] = "json"
    model: str | None = None
    lora_path: str | None = None
    cache_salt: str | None = None
    priority: int | None = Field(None, ge=-(2**63), lt=2**63)
    routed_dp_rank: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


def decode(body: bytearray) -> object:
    """Count first: as Python's objects, a body's lists can take twenty times its bytes."""
    most = MAX_TOKENS + 64 * MAX_ITEMS
    # An item's negative context may double its ids. Only candidates can be more.
    if body.count(b"[") + body.count(b"{") > most or (
        body.count(b",") > 2 * most and b'"candidate_ids"' not in body
    ):
        raise TooLarge(
            f"the call is past its limit of {MAX_TOKENS} tokens, or of {MAX_ITEMS} items"
        )
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None


def parse_request(body: object) -> ScoreRequest:
    try:
        return ScoreRequest.model_validate(body)
    except ValidationError as error:
        raise ValueError(describe(error)) from None
