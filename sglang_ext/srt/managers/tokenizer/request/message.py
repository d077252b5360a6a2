"""A generation request's keys, as the message that the scheduler reads."""

from sglang_ext.api.params import DEFAULTS, DIFFUSION_KEYS, Params, parse_keys
from sglang_ext.srt.compat.api import GenerateReqInput, TokenizedGenerateReqInput, TokenizerManager
from sglang_ext.srt.managers import io_struct, metrics
from sglang_ext.srt.managers.io_struct import ExtRequest, LogprobRequest
from sglang_ext.srt.managers.tokenizer.req_state import ParsedKeys, RouteInfo, Rows
from sglang_ext.srt.managers.tokenizer.request import candidate_rows, guidance, thinking, validation


def parse(
    obj: GenerateReqInput, request: TokenizedGenerateReqInput, manager: TokenizerManager
) -> ParsedKeys | None:
    """Return None for a request that uses none of our features. `request` is `obj`, tokenized."""
    if obj.ext_prompt:  # a scoring call has checked its own fields
        return ParsedKeys(message=obj.ext_prompt.message)
    params, route = parse_keys(request.sampling_params.custom_params), obj.ext_route
    validation.check_request(obj, request, params, config := manager.model_config)
    rows = candidate_rows.resolve(obj, request, config)
    if params is DEFAULTS and not request.return_logprob and not route.budget_tokens:
        return None
    message = ExtRequest(
        had_custom_params=request.sampling_params.custom_params is not None,
        logprobs=_logprobs(params, route, rows, request),
        guidance=guidance.resolve(params, request, manager.ext_encoder, config.vocab_size),
        budget=thinking.resolve(params, route, request, manager),
        remasking=_remasking(params),
    )
    if message.guidance and request.sampling_params.max_new_tokens != 0:
        metrics.add("guided_requests_total")
    return ParsedKeys(params, message, rows)


def _logprobs(
    params: Params, route: RouteInfo, rows: Rows | None, request: TokenizedGenerateReqInput
) -> LogprobRequest | None:
    if not request.return_logprob:
        return None
    asked = LogprobRequest(
        start=request.logprob_start_len,
        top_k=request.top_logprobs_num,
        candidate_ids=list(map(int, request.token_ids_logprob or ())),
        as_arrays=bool(params.logprob_arrays),
        prompt_temperature=params.prompt_temperature,
        entropy=params.return_entropy,
        ranks=params.return_ranks,
        rows=rows
        and io_struct.CandidateRows(rows.field, len(rows.ids), rows.ids.tobytes(), rows.is_sglangs),
        vllm_top_k=route.vllm.top_k if route.vllm else None,
    )
    if asked.as_arrays and rows and len(set(rows.lengths.tolist()) | {rows.ids.shape[1]}) > 1:
        raise ValueError(f"with logprob_arrays, the lists of {rows.field} must have one length")
    conflict = validation.needs_sglangs_logprobs(request, rows)
    if conflict and asked.only_ours:
        name = "logprob_arrays" if asked.as_arrays else asked.only_ours
        raise ValueError(f"{name} cannot be combined with {conflict}")
    return None if conflict else asked


def _remasking(params: Params) -> io_struct.RemaskingRequest | None:
    if not (given := params.model_fields_set & DIFFUSION_KEYS):
        return None
    return io_struct.RemaskingRequest(
        first_key=min(given),
        strategy=params.remasking_strategy,
        steps=params.denoising_steps,
        dynamic_threshold=params.dynamic_threshold,
        eb_threshold=params.eb_threshold,
        block_length=params.block_length,
        return_steps=params.return_unmask_steps,
    )
