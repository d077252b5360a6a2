"""The HTTP routes: our keys in their bodies, and what their replies say of our features."""

from contextvars import ContextVar
from typing import Any

from fastapi import Depends, Request

from sglang_ext.api import params, wire
from sglang_ext.srt.compat.api import GenerateReqInput, TokenizerManager, http_server
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.tokenizer import json_pieces, req_state
from sglang_ext.srt.managers.tokenizer.chats import ChatOptions
from sglang_ext.srt.managers.tokenizer.reply import forced_closes, openai_logprobs, vllm_format
from sglang_ext.srt.managers.tokenizer.req_state import Listed, RouteInfo, route_of
from sglang_ext.srt.managers.tokenizer.request import candidate_rows, keys, openai
from sglang_ext.srt.managers.tokenizer.scoring import openapi, route
from sglang_ext.srt.managers.tokenizer.spelling import spelling_of

# SGLang's check of a `/generate` body gets no connection to leave them on.
_candidates: ContextVar[Listed | None] = ContextVar("candidates", default=None)


def add_routes() -> None:
    """Routes go on the app itself, since trainers serve that object with their own uvicorn."""
    app = http_server.app
    post = {"methods": ["POST"], "dependencies": [Depends(http_server.validate_json_request)]}
    app.add_api_route("/v1/logprobs", route.logprobs, **post, **openapi.description())
    app.add_api_route("/v1/completions", openai.completions, **post, include_in_schema=False)
    app.router.routes.insert(0, app.router.routes.pop())  # ahead of SGLang's, which it wraps


def check_generate(original: Original, body: Any) -> str | None:
    """The last place that sees the fields which SGLang drops."""
    if len(listed := candidate_rows.given(body)) > 1:
        return f"{listed[0].field} cannot be combined with {listed[1].field}"
    _candidates.set(listed[0] if listed else None)
    if isinstance(body, dict):
        dropped = {k: body[k] for k in body.keys() - GenerateReqInput.__dataclass_fields__.keys()}
        if misplaced := keys.ours(dropped) | keys.ours(dropped.get("custom_params")):
            return f"{min(misplaced)} belongs in sampling_params.custom_params"
    return original(body)


async def handle_generate(original: Original, obj: GenerateReqInput, request: Request) -> Any:
    if isinstance(obj.extra_key, str) and obj.extra_key.startswith(wire.CALL_PREFIX):
        return await route.answer(request, obj.extra_key.removeprefix(wire.CALL_PREFIX))
    in_pieces = bool(obj.return_logprob and not obj.stream)
    obj.ext_route = RouteInfo(in_pieces=in_pieces, candidates=_candidates.get())
    token = json_pieces.in_pieces.set(in_pieces)
    try:
        return await original(obj, request)
    finally:
        json_pieces.in_pieces.reset(token)


async def handle_openai(
    original: Original, serving: Any, request: Any, raw_request: Request
) -> Any:
    info, tokenizer = route_of(raw_request), serving.tokenizer_manager.tokenizer
    if keys.body_of(raw_request).get(vllm_format.KEY) is not None:
        info.vllm = req_state.VllmPrompts()
    reply = forced_closes.reported(await original(serving, request, raw_request), info.closes)
    return vllm_format.reported(reply, info.vllm, tokenizer) if info.vllm else reply


def convert_openai(
    original: Original, serving: Any, request: Any, raw_request: Request | None = None
) -> tuple[GenerateReqInput, Any]:
    manager = serving.tokenizer_manager
    info = openai.adapt(request, raw_request, manager)
    obj, request = original(serving, request, raw_request)
    obj.ext_route = info
    if info.vllm:
        top_k = keys.body_of(raw_request)[vllm_format.KEY]
        vllm_format.ask(obj, top_k, manager.model_config.vocab_size)
    return obj, request


async def handle_messages(
    original: Original, serving: Any, request: Any, raw_request: Request
) -> Any:
    """SGLang makes a chat request of it, and would warn that it enforces no budget."""
    info = route_of(raw_request)
    if (thinking := request.thinking) is not None:
        info.budget_tokens, thinking.budget_tokens = thinking.budget_tokens, None
    return forced_closes.reported(await original(serving, request, raw_request), info.closes)


async def handle_responses(
    original: Original, serving: Any, request: Any, raw_request: Request | None = None
) -> Any:
    manager, info = serving.tokenizer_manager, route_of(raw_request)
    request.stream = bool(request.stream)  # the router sends null, which SGLang would refuse
    try:
        has_negative = "negative_messages" in keys.body_of(raw_request)
        tools = serving._response_tools_to_chat_tools(request) if has_negative else None
        chat = ChatOptions(tools or None, request.chat_template_kwargs)
        info.keys = keys.gather(None, raw_request, manager.ext_encoder, chat)
        params.parse_keys(info.keys)  # a stream's status is sent before its prompt is tokenized
    except ValueError as error:
        return serving.create_error_response(str(error))
    info.openai, info.has_meta_info, info.chat = True, False, request
    openai.expect_closes(info, info.keys, manager)
    return forced_closes.reported(await original(serving, request, raw_request), info.closes)


def generate(
    original: Original, manager: TokenizerManager, obj: Any, request: Request | None = None
) -> Any:
    """Some routes build `obj` where no hook sees it: Responses, and Ollama's, for instance."""
    if not isinstance(obj, GenerateReqInput) or obj.ext_prompt:
        return original(manager, obj, request)
    if obj.ext_route is req_state.NO_ROUTE and request is not None:
        if (found := route_of(request).keys) is None:
            found = keys.gather(None, request, manager.ext_encoder, None)
        else:
            obj.ext_route = route_of(request)
        keys.add(obj, "in the body", found)
    replies, info = original(manager, obj, request), obj.ext_route
    if info.vllm:
        replies = vllm_format.in_order(replies, info.vllm)
    return replies if info.closes is None else forced_closes.counted(replies, info.closes)


def completion_logprobs(original: Original, **lists: Any) -> Any:
    fields = original(**lists)
    entries, tops = (
        [*(lists.get(f"input_{kind}") or ()), *(lists.get(f"output_{kind}") or ())]
        for kind in ("token_logprobs", "top_logprobs")
    )
    openai_logprobs.complete(fields, entries, tops)
    return fields


def chat_logprobs(
    original: Original, serving: Any, output_token_logprobs: Any, output_top_logprobs: Any
) -> list[Any]:
    lists = output_token_logprobs, output_top_logprobs
    shown = original(serving, *lists)
    openai_logprobs.set_bytes(shown, *lists, spelling_of(serving.tokenizer_manager.tokenizer))
    return shown


def response_logprobs(original: Original, meta_info: dict[str, Any]) -> list[Any]:
    lists = meta_info.get("output_token_logprobs") or [], meta_info.get("output_top_logprobs")
    shown, manager = original(meta_info), http_server.get_global_state().tokenizer_manager
    openai_logprobs.set_bytes(shown, *lists, spelling_of(manager.tokenizer))
    return shown
