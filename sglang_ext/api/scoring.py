"""The body of `POST /v1/logprobs`. The checks that need the model are in `scoring/read.py`."""

from array import array
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal, TypeGuard

import msgspec
import numpy as np
from pydantic import Field, PlainValidator, ValidationError, WithJsonSchema

from sglang_ext.api import wire
from sglang_ext.api.errors import ItemError, TooLarge
from sglang_ext.api.limits import MAX_ITEMS, MAX_TEXT_BYTES, MAX_TOKENS
from sglang_ext.api.params import GuidanceScale, StrictModel, Temperature, describe, first_problem

MAX_TOP_K = 1024

Messages = list[dict[str, Any]]
TokenIds = Any  # int64 in one buffer: an `array.array`, which is quick to make, or numpy's
Part = str | Messages | TokenIds  # a context or a continuation

_IDS = {"type": "array", "items": {"type": "integer"}}
_BINARY = {"type": "object", "required": ["dtype", "shape", "data"]}
_MESSAGES = {"type": "array", "items": {"type": "object", "required": ["role"]}}
# What a body may decode to, in numbers: a call's ids and its negative contexts, and its items.
_MOST_PARTS = 2 * MAX_TOKENS + 128 * MAX_ITEMS
_PARTS = (b",", 1), (b'"', 1), (b"[", 3), (b"{", 5)
_Name = Annotated[str, Field(max_length=4096)]
_PAIR, _NO_IDS = {"context", "continuation"}, array("q")


def _any_of(*forms: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": list(forms)})


def _ids(value: Any, dimensions: int = 1) -> np.ndarray:
    """Return token ids from lists, a numpy array or an encoded array, in their own integer type."""
    form = "a list of token ids" if dimensions == 1 else "lists of token ids, all of one length"
    if isinstance(value, dict):
        value = wire.decode(value)
    try:
        if isinstance(value, list | tuple) and dimensions == 2:
            [width] = set(map(len, value))
            value = _row(list(chain.from_iterable(value))).reshape(len(value), width)
        ids = _row(value) if isinstance(value, list | tuple) else np.asarray(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"must be {form}") from None
    if ids.ndim != dimensions or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"must be {form}")
    if dimensions == 1 and len(ids) > MAX_TEXT_BYTES // 4:
        raise ValueError(f"has {len(ids)} ids, and the limit is {MAX_TEXT_BYTES // 4}")
    return np.ascontiguousarray(ids, np.int64 if dimensions == 1 else None)


def _row(values: Sequence[Any]) -> np.ndarray:
    if bool in map(type, values):
        raise TypeError("a boolean is not a token id")
    return np.frombuffer(array("q", values), np.int64)


def is_messages(value: object) -> TypeGuard[Messages]:
    return isinstance(value, list) and bool(value) and all(isinstance(part, dict) for part in value)


def parse_part(value: Any, field: str) -> Part:
    """Return text, messages or ids. A boolean passes as 0 or 1: `read` finds those in bulk."""
    try:
        if isinstance(value, (list, tuple)):
            is_chat = value and isinstance(value[0], dict) and is_messages(value)
            return value if is_chat else array("q", value)
        if isinstance(value, str):
            value.encode()  # refuses a lone surrogate, which the tokenizer cannot take
            return value
        if isinstance(value, (dict, np.ndarray)):
            return _ids(value)
    except (TypeError, OverflowError):
        raise ItemError("must be a list of token ids", field=field) from None
    except ValueError as error:
        raise ItemError(str(error), field=field) from None
    raise ItemError("must be text or token ids, or chat messages", field=field)


def _negative(value: object) -> Part:
    part = parse_part("" if value is None else value, "")
    return _ids(value) if isinstance(part, array) else part


def _images(value: object) -> list[Any]:
    images = value if isinstance(value, list) else [value]
    if any(isinstance(image, list | dict | int | float | None) for image in images):
        raise ValueError("must be a URL, a path or base64, or a list of these")
    return images


_FORMS = _any_of({"type": "string"}, _IDS, _MESSAGES, _BINARY)
Ids = Annotated[np.ndarray, PlainValidator(partial(_ids, dimensions=1)), _any_of(_IDS, _BINARY)]
IdRows = Annotated[
    np.ndarray,
    PlainValidator(partial(_ids, dimensions=2)),
    _any_of({"type": "array", "items": _IDS}, _BINARY),
]
Images = Annotated[list[Any], PlainValidator(_images, json_schema_input_type=str | list[str])]


class Item(StrictModel):
    """A continuation after its context, or a conversation."""

    context: Annotated[Any, _FORMS] = ""
    continuation: Annotated[Any, _FORMS] = None
    messages: Messages | None = Field(None, min_length=1)
    candidate_ids: IdRows | None = None
    negative_context: Annotated[Part, PlainValidator(_negative), _FORMS] | None = None
    image_data: Images | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ScoreRequest(StrictModel):
    items: list[Any] = Field(min_length=1, max_length=MAX_ITEMS)  # each is for `parse_item`
    top_k: int = Field(0, ge=0, le=MAX_TOP_K)
    candidate_ids: Ids | None = None
    scored_turns: Literal["all", "last"] = "all"
    max_tokens: int | None = Field(None, ge=1)
    temperature: Temperature = 1.0
    return_entropy: bool = False
    return_ranks: bool = False
    return_input_ids: bool = False
    return_hidden_states: bool = False
    return_server_info: bool = False
    tokenize_only: bool = False
    return_text: bool = False
    guidance_scale: GuidanceScale = 1.0
    encoding: Literal["json", "base64"] = "json"
    on_error: Literal["raise", "skip"] = "raise"
    model: _Name | None = None
    lora_path: _Name | None = None
    cache_salt: _Name | None = None
    priority: int | None = Field(None, ge=-(2**63), lt=2**63)
    routed_dp_rank: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


PLAIN_ITEM = Item.model_construct()


def decode(body: bytearray) -> object:
    """Count first: as Python's objects, a body's lists can take fifty times its bytes."""
    if sum(body.count(mark) * cost for mark, cost in _PARTS) > _MOST_PARTS:
        raise TooLarge(
            f"the call is past its limit of {MAX_TOKENS} tokens, of {MAX_ITEMS} items, or of "
            f"{_MOST_PARTS} numbers in JSON"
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


def parse_item(given: Any) -> tuple[Part, Part, Item]:
    """Return an item's context, its continuation and its other fields, which most items lack."""
    item = PLAIN_ITEM
    if type(given) is not dict or not _PAIR.issuperset(given):
        try:
            item = Item.model_validate(given)
        except ValidationError as error:
            field, cause = first_problem(error)
            raise ItemError(cause, field=field) from None
    context, continuation = given.get("context"), given.get("continuation")
    context = _NO_IDS if context is None else parse_part(context, "context")
    if item is not PLAIN_ITEM and item.messages is not None:
        if continuation is not None or len(context):
            raise ItemError("messages takes the place of context and continuation")
        continuation = item.messages
    elif continuation is None:
        raise ItemError("needs a continuation, or messages")
    else:
        continuation = parse_part(continuation, "continuation")
    if type(continuation) is list and type(context) is not list and len(context):
        raise ItemError("a continuation of messages needs a context of messages, or none")
    if item is not PLAIN_ITEM and item.image_data and list in (type(context), type(continuation)):
        raise ItemError("beside messages, an image is a content part, and not image_data")
    return context, continuation, item
