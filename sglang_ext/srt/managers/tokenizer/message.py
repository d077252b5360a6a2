"""A request's keys, as the message that the scheduler reads."""

from sglang_ext.params import DIFFUSION_KEYS, Params
from sglang_ext.srt.compat.api import TokenizedGenerateReqInput, TokenizerManager
from sglang_ext.srt.managers.io_struct import ExtRequest, LogprobRequest, RemaskingRequest
from sglang_ext.srt.managers.tokenizer import guidance, thinking, validation
from sglang_ext.srt.managers.tokenizer.req_state import Origin


def build(
    params: Params, origin: Origin, request: TokenizedGenerateReqInput, manager: TokenizerManager
) -> ExtRequest:
    return ExtRequest(
        had_custom_params=request.sampling_params.custom_params is not None,
        logprobs=_logprobs(params, origin, request),
        guidance=guidance.resolve(
            params, request, manager.ext_scorer.encoder, manager.model_config.vocab_size
        ),
        budget=thinking.resolve(params, origin, request, manager),
        remasking=_remasking(params),
    )


def _logprobs(
    params: Params, origin: Origin, request: TokenizedGenerateReqInput
) -> LogprobRequest | None:
    if not request.return_logprob or validation.needs_sglangs_logprobs(request):
        return None
    return LogprobRequest(
        start=request.logprob_start_len,
        top_k=request.top_logprobs_num,
        candidate_ids=list(map(int, request.token_ids_logprob or ())),
        as_arrays=bool(params.logprob_arrays),
        prompt_temperature=params.prompt_temperature,
        entropy=params.return_entropy,
        ranks=params.return_ranks,
        item=origin.item,
    )


def _remasking(params: Params) -> RemaskingRequest | None:
    if not (given := params.model_fields_set & DIFFUSION_KEYS):
        return None
    return RemaskingRequest(
        first_key=min(given),
        strategy=params.remasking_strategy,
        steps=params.denoising_steps,
        dynamic_threshold=params.dynamic_threshold,
        eb_threshold=params.eb_threshold,
        block_length=params.block_length,
        return_steps=params.return_unmask_steps,
    )
