"""The body of `POST /v1/logprobs`. Checks that need the model are in `score_service`."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PlainValidator, ValidationError

from sglang_ext import wire
from sglang_ext.params import GuidanceScale, StrictModel, Temperature, describe

MAX_TOP_K = 1024
# Per call. A value is a scored token's top entry or candidate, and takes up to 8 bytes.
MAX_ITEMS, MAX_TOKENS, MAX_VALUES, MAX_BODY_BYTES = 2**14, 2**22, 2**26, 2**27

Messages = list[dict[str, Any]]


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


def _text_or_ids(value: object) -> str | np.ndarray:
    if isinstance(value, str):
        value.encode()  # refuses a lone surrogate, which the tokenizer cannot take
        return value
    if not isinstance(value, list | tuple | dict | np.ndarray):
        raise ValueError("must be text or token ids")
    return _ids(value)


def _context(value: object) -> str | np.ndarray | Messages:
    if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        return value
    return _text_or_ids("" if value is None else value)


Context = Annotated[str | np.ndarray | Messages, PlainValidator(_context)]


class Item(StrictModel):
    context: Context = ""
    continuation: Annotated[str | np.ndarray, PlainValidator(_text_or_ids)]
    candidate_ids: Annotated[np.ndarray, PlainValidator(partial(_ids, dimensions=2))] | None = None
    negative_context: Context | None = None


class ScoreRequest(StrictModel):
    items: list[Item] = Field(min_length=1, max_length=MAX_ITEMS)
    top_k: int = Field(0, ge=0, le=MAX_TOP_K)
    candidate_ids: Annotated[np.ndarray, PlainValidator(partial(_ids, dimensions=1))] | None = None
    temperature: Temperature = 1.0
    return_entropy: bool = False
    return_ranks: bool = False
    guidance_scale: GuidanceScale = 1.0
    encoding: Literal["json", "base64"] = "json"
    model: str | None = None
    lora_path: str | None = None
    cache_salt: str | None = None
    priority: int | None = Field(None, ge=-(2**63), lt=2**63)
    routed_dp_rank: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


def parse_request(body: object) -> ScoreRequest:
    try:
        return ScoreRequest.model_validate(body)
    except ValidationError as error:
        raise ValueError(describe(error)) from None
