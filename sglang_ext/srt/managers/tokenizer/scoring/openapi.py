"""The scoring route in `/openapi.json`. It reads and writes JSON itself, for speed."""

from typing import Any

from sglang_ext.api.results import ARRAYS
from sglang_ext.api.scoring import Item, ScoreRequest


def _object(required: bool = True, **fields: Any) -> dict[str, Any]:
    """Return the schema of an object. A field is a schema, or the names of its types."""
    schemas = {name: x if isinstance(x, dict) else {"type": x} for name, x in fields.items()}
    return {"type": "object", "properties": schemas, "required": list(fields) * required}


def _list(member: dict[str, Any], depth: int = 1) -> dict[str, Any]:
    return _list({"type": "array", "items": member}, depth - 1) if depth else member


def description() -> dict[str, Any]:
    """Return the keywords of `add_api_route`."""
    text, numbers = ["string", "null"], {"type": ["number", "null"]}
    binary = _object(dtype="string", shape=_list({"type": "integer"}), data="string")
    result = _object(
        False,
        **{name: {"anyOf": [_list(numbers, x.ndim), binary]} for name, x in ARRAYS.items()},
        sum_logprob=numbers,
        is_greedy="boolean",
        weight_version=text,
        error=_object(code="string", message="string"),
    )
    reply = _object(
        results=_list(result),
        weights=_list({"type": "string"}),
        usage=_object(prompt_tokens="integer", cached_tokens="integer", scored_tokens="integer"),
        model=_object(name=text, revision=text, dtype=text, quantization=text, chat_template=text),
    )
    reply["properties"]["vocabulary"] = _object(size="integer", checksum=text, bos="array")
    request = ScoreRequest.model_json_schema()
    request["properties"]["items"]["items"] = Item.model_json_schema()
    body = {"required": True, "content": {"application/json": {"schema": request}}}
    replies = {
        200: {"content": {"application/json": {"schema": reply}}},
        400: {"description": "Bad input, named in `message`"},
    }
    return {"openapi_extra": {"requestBody": body}, "responses": replies}
