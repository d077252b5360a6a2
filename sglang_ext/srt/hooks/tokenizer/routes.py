"""The HTTP routes: our keys in their bodies, and what their replies say of our features."""

import json
from contextvars import ContextVar
from typing import Any

from fastapi import Request, Response

from sglang_ext.api import params
from sglang_ext.srt.compat.api import GenerateReqInput, TokenizerManager, http_server
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.tokenizer import json_pieces
from sglang_ext.srt.managers.tokenizer.chats import ChatOptions
from sglang_ext.srt.managers.tokenizer.reply import forced_closes, openai_logprobs, vllm_format
from sglang_ext.srt.managers.tokenizer.req_state import NO_ORIGIN, Listed, Origin, VllmPrompts
from sglang_ext.srt.managers.tokenizer.request import candidate_rows, openai, router
from sglang_ext.srt.managers.tokenizer.scoring import routes
from sglang_ext.srt.managers.tokenizer.spelling import spelling_of

_grpc_body: ContextVar[bytes] = ContextVar("grpc_body")
_candidates: ContextVar[Listed | None] = ContextVar("candidates", default=None)


def check_generate(original: Original, body: Any) -> str | None:
    """The last place that sees the fields which SGLang drops."""
    if len(listed := candidate_rows.given(body)) > 1:
        return f"{listed[0].field} cannot be combined with {listed[1].field}"
    _candidates.set(listed[0] if listed else None)
    if isinstance(body, dict):
        dropped = body.keys() - GenerateReqInput.__dataclass_fields__.keys()
        keys = {key: body[key] for key in dropped}
        if isinstance(nested := keys.get("custom_params"), dict):
            keys |= nested
        for key in sorted(params.PUBLIC_KEYS & keys.keys()):
            if keys[key] is not None:
                return f"{key} belongs in sampling_params.custom_params"
    return original(body)


async def handle_generate(original: Original, obj: GenerateReqInput, request: Request) -> Any:
    if (call := router.scoring_call(obj)) is not None:
        return await routes.answer(request, call)
    in_pieces = bool(obj.return_logprob and not obj.stream)
    obj.ext_origin = Origin(in_pieces=in_pieces, candidates=_candidates.get())
    if in_pieces:
        return await json_pieces.with_pieces(original(obj, request))
    return await original(obj, request)


async def handle_openai(original: Original, route: Any, request: Any, raw_request: Request) -> Any:
    if (body := _grpc_body.get(None)) is not None:
        raw_request._json = json.loads(body)
    if openai.body_of(raw_request).get(vllm_format.KEY) is None:
        return await _reported(original, route, request, raw_request)
    raw_request.state.ext_prompts = prompts = VllmPrompts()
    reply = await _reported(original, route, request, raw_request)
    tokenizer = route.tokenizer_manager.tokenizer
    text = (lambda _: None) if tokenizer is None else spelling_of(tokenizer).text
    if (content := vllm_format.reported(reply, prompts, text)) is None:
        return reply
    if body is not None:  # the bridge would take pieces for a stream of events
        return Response(b"".join(json_pieces.split(content)), media_type="application/json")
    return json_pieces.response(content)


async def handle_grpc(
    original: Original, handle: Any, route: str, json_body: bytes, *args: Any, **kwargs: Any
) -> None:
    """The gRPC bridge calls the OpenAI routes with a connection that has no body."""
    _grpc_body.set(json_body)
    await original(handle, route, json_body, *args, **kwargs)


async def _reported(original: Original, route: Any, request: Any, raw_request: Request) -> Any:
    reply = await original(route, request, raw_request)
    closes = openai.noted(raw_request, "ext_closes")
    return reply if closes is None else forced_closes.reported(reply, closes)


def convert_openai(
    original: Original, route: Any, request: Any, raw_request: Request | None = None
) -> tuple[GenerateReqInput, Any]:
    origin = openai.adapt(request, raw_request, route.tokenizer_manager.ext_scorer.encoder)
    obj, request = original(route, request, raw_request)
    obj.ext_origin = origin
    if prompts := openai.noted(raw_request, "ext_prompts"):
        top_k = openai.body_of(raw_request)[vllm_format.KEY]
        vllm_format.ask(obj, top_k, prompts, route.tokenizer_manager.model_config.vocab_size)
    return obj, request


async def handle_messages(
    original: Original, route: Any, request: Any, raw_request: Request
) -> Any:
    """SGLang makes a chat request of it, and would warn that it enforces no budget."""
    if (thinking := request.thinking) is not None:
        raw_request.state.ext_budget_tokens, thinking.budget_tokens = thinking.budget_tokens, None
    return await _reported(original, route, request, raw_request)


async def handle_responses(
    original: Original, route: Any, request: Any, raw_request: Request | None = None
) -> Any:
    if raw_request is None:
        return await original(route, request, raw_request)
    manager, body = route.tokenizer_manager, openai.body_of(raw_request)
    try:
        tools = route._response_tools_to_chat_tools(request) if "negative_messages" in body else []
        chat = ChatOptions(tools or None, request.chat_template_kwargs)
        keys = openai.with_keys(None, body, manager.ext_scorer.encoder, chat)
        params.parse(keys)  # a stream's status is sent before its prompt is tokenized
    except ValueError as error:
        return route.create_error_response(str(error))
    closes = openai.count_closes(keys, None, raw_request, manager)
    origin = Origin(openai=True, has_meta_info=False, chat=request, closes=closes)
    raw_request.state.ext_request = keys, origin
    return await _reported(original, route, request, raw_request)


def generate(
    original: Original, manager: TokenizerManager, obj: Any, request: Request | None = None
) -> Any:
    """Some routes build `obj` where no hook sees it: Responses, and Ollama's, for instance."""
    if not isinstance(obj, GenerateReqInput):
        return original(manager, obj, request)
    if obj.ext_origin is NO_ORIGIN and request is not None:
        keys, obj.ext_origin = openai.noted(request, "ext_request") or (None, NO_ORIGIN)
        if keys is None:
            keys = openai.with_keys(None, openai.body_of(request), manager.ext_scorer.encoder, None)
        router.add_keys(obj, keys)
    replies, closes = original(manager, obj, request), getattr(obj.ext_origin, "closes", None)
    if prompts := getattr(obj.ext_origin, "vllm", None):
        replies = vllm_format.in_order(replies, prompts)
    return replies if closes is None else forced_closes.counted(replies, closes)


def completion_logprobs(original: Original, **lists: Any) -> Any:
    fields = original(**lists)
    entries, tops = (
        [*(lists.get(f"input_{kind}") or ()), *(lists.get(f"output_{kind}") or ())]
        for kind in ("token_logprobs", "top_logprobs")
    )
    openai_logprobs.complete(fields, entries, tops)
    return fields


def chat_logprobs(
    original: Original,
    route: Any,
    output_token_logprobs: list[Any],
    output_top_logprobs: list[Any] | None,
) -> list[Any]:
    lists = output_token_logprobs, output_top_logprobs
    shown = original(route, *lists)
    openai_logprobs.set_bytes(shown, *lists, spelling_of(route.tokenizer_manager.tokenizer))
    return shown


def response_logprobs(original: Original, meta_info: dict[str, Any]) -> list[Any]:
    lists = meta_info.get("output_token_logprobs") or [], meta_info.get("output_top_logprobs")
    shown, manager = original(meta_info), http_server.get_global_state().tokenizer_manager
    openai_logprobs.set_bytes(shown, *lists, spelling_of(manager.tokenizer))
    return shown
