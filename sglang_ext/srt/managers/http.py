"""Our route, and our keys in the bodies of the OpenAI routes."""

from typing import Any

import orjson
from fastapi import Depends, Request, Response
from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
from sglang.srt.utils.json_response import orjson_response

from sglang_ext import params


def add_routes() -> None:
    """The route goes on the app itself, since trainers serve that object with their own uvicorn."""
    http_server.app.add_api_route(
        "/v1/logprobs",
        logprobs,
        methods=["POST"],
        dependencies=[Depends(http_server.validate_json_request)],
    )


async def logprobs(request: Request) -> Response:
    """Score continuations after their contexts."""
    scorer = http_server.get_global_state().tokenizer_manager.ext_scorer
    try:
        return orjson_response(await scorer.score(orjson.loads(await request.body()), request))
    except ValueError as error:
        return scorer.route.create_error_response(str(error))


def lift_keys(request: CompletionRequest | ChatCompletionRequest, body: dict[str, Any]) -> None:
    """Move our keys from the top level of `body`, where pydantic drops them, to `custom_params`."""
    custom = dict(request.custom_params or {})
    for key in params.PUBLIC_KEYS & body.keys():
        if body[key] is not None and custom.setdefault(key, body[key]) != body[key]:
            raise ValueError(f"{key} has one value at the top level and another in custom_params")
    if params.parse(custom).logprob_arrays:
        if not getattr(request, "return_meta_info", False):
            raise ValueError(
                "logprob_arrays come back in meta_info: use /generate, or the chat route with "
                "return_meta_info"
            )
        custom["_ext_for_chat"] = True
    request.custom_params = custom or request.custom_params
