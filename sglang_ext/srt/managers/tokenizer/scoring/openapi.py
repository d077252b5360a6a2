"""The scoring route in `/openapi.json`. It reads and writes JSON itself, for speed."""

from typing import Any

from pydantic import BaseModel

from sglang_ext.api.scoring import ScoreRequest


class BinaryArray(BaseModel):
    """Little-endian bytes in row-major order, in base64."""

    dtype: str
    shape: list[int]
    data: str


class ScoreResult(BaseModel):
    """An item's scored tokens. Under `tokenize_only`, it has only `input_ids` and `positions`."""

    token_ids: list[int] | BinaryArray = []
    logprobs: list[float] | BinaryArray = []
    sum_logprob: float = 0
    is_greedy: bool = False
    weight_version: str | None = None
    top_ids: list[list[int]] | BinaryArray | None = None
    top_logprobs: list[list[float]] | BinaryArray | None = None
    candidate_logprobs: list[list[float]] | BinaryArray | None = None
    entropy: list[float] | BinaryArray | None = None
    ranks: list[int] | BinaryArray | None = None
    input_ids: list[int] | BinaryArray | None = None
    positions: list[int] | BinaryArray | None = None
    hidden_states: list[list[float]] | BinaryArray | None = None


class ScoreUsage(BaseModel):
    prompt_tokens: int
    cached_tokens: int
    scored_tokens: int


class ScoringModel(BaseModel):
    name: str
    revision: str | None
    dtype: str
    quantization: str | None
    chat_template: str | None


class Vocabulary(BaseModel):
    size: int
    checksum: str | None


class ScoreReply(BaseModel):
    results: list[ScoreResult]
    usage: ScoreUsage
    model: ScoringModel
    vocabulary: Vocabulary | None = None


def description() -> dict[str, Any]:
    """Keywords of `add_api_route`."""
    schema = ScoreRequest.model_json_schema()
    schema["properties"]["items"]["items"] = schema.pop("$defs")["Item"]
    body = {"required": True, "content": {"application/json": {"schema": schema}}}
    replies = {200: {"model": ScoreReply}, 400: {"description": "Bad input, named in `message`"}}
    return {"openapi_extra": {"requestBody": body}, "responses": replies}
