"""Diffusion requests as they arrive: their settings, what is refused, and room in the KV pool."""

import hashlib
import itertools

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import Req, Scheduler, TokenizedGenerateReqInput
from sglang_ext.srt.layers.logprobs.types import MAX_TEMPERATURE
from sglang_ext.srt.layers.remasking import Settings
from sglang_ext.srt.managers.io_struct import LogprobRequest, RemaskingRequest
from sglang_ext.srt.managers.scheduler.capabilities import first_conflict
from sglang_ext.srt.managers.scheduler.req_state import Trace

_arrivals = itertools.count()


def accept(req: Req, scheduler: Scheduler) -> str | None:
    """Give a new request its settings. Return why it is refused, or None."""
    asked = req.ext_state.asked.remasking or RemaskingRequest()
    sampling, block = req.sampling_params, scheduler.dllm_config.block_size
    if asked.block_length not in (None, block):
        return f"block_length is {asked.block_length}, and this server's is {block}"
    if (asked.steps or block) > block:
        return f"denoising_steps must be from 1 to the block length, {block}"
    seed = sampling.sampling_seed
    if seed is None:  # from what tensor-parallel ranks share, so that they draw alike
        digest = hashlib.blake2b(f"{next(_arrivals)} {req.rid}".encode(), digest_size=8).digest()
        seed = int.from_bytes(digest, signed=True)
    settings = Settings(
        asked.strategy, asked.steps or block, asked.dynamic_threshold, asked.eb_threshold,
        min(sampling.temperature, MAX_TEMPERATURE), sampling.top_k, sampling.top_p, seed,
    )  # fmt: skip
    req.ext_state.trace = Trace(settings, asked.return_steps)
    return _cap_output(req, scheduler)


def unserved(req: Req, request: TokenizedGenerateReqInput) -> str | None:
    """Return a refusal that names the first option that diffusion lacks, or None."""
    asked, sampling = req.ext_state.asked, req.sampling_params
    logprobs = asked.logprobs or LogprobRequest()
    used = {
        "prompt scoring": 0 <= logprobs.start < len(req.origin_input_ids),
        "repetition_penalty": sampling.repetition_penalty != 1,
        "beam_width": (sampling.beam_width or 1) > 1,
        "guidance_scale": asked.guidance,
        "thinking_token_budget": asked.budget,
        "return_entropy": logprobs.entropy,
        "return_ranks": logprobs.ranks,
        "top_logprobs_num": logprobs.top_k,
        "token_ids_logprob": logprobs.candidate_ids,
        "return_logprob, in this form,": req.return_logprob and asked.logprobs is None,
        **api.own_attention_fields(request),
    }
    for name in (
        "frequency_penalty", "presence_penalty", "min_p", "min_new_tokens", "logit_bias",
        "json_schema", "regex", "ebnf", "structural_tag", "watermark",
    ):  # fmt: skip
        used[name] = getattr(sampling, name)
    for name in (
        "custom_logit_processor", "input_embeds", "mm_inputs", "session_params",
        "return_hidden_states", "return_sampling_mask", "return_routed_experts",
    ):  # fmt: skip
        used[name] = getattr(request, name)
    refused = first_conflict(used)
    return refused and f"{refused} is not supported by --dllm-algorithm Remasking"


def _cap_output(req: Req, scheduler: Scheduler) -> str | None:
    """Cut `max_new_tokens` to the window's whole blocks, and to what fits an empty pool."""
    sampling, block = req.sampling_params, scheduler.dllm_config.block_size
    room = scheduler.model_config.context_len // block * block - len(req.origin_input_ids)
    sampling.max_new_tokens = min(sampling.max_new_tokens, room)
    excess = _slots_needed(req, block) - scheduler.max_total_num_tokens
    if excess > 0 and excess >= sampling.max_new_tokens:
        return "the prompt leaves no room for a block in the KV pool (see --max-total-tokens)"
    sampling.max_new_tokens -= max(0, excess)
    return None


def capacity(scheduler: Scheduler) -> int:
    """Return how many requests may run. With no retraction, each is fully reserved."""
    block, running = scheduler.dllm_config.block_size, scheduler.dllm_manager.waiting_queue
    queue = scheduler.waiting_queue[: scheduler.dllm_config.max_running_requests - len(running)]
    if not queue:
        return len(running)
    room = scheduler.max_total_num_tokens - sum(_slots_needed(req, block) for req in running)
    fitting = sum(
        need <= room for need in itertools.accumulate(_slots_needed(r, block) for r in queue)
    )
    return len(running) + fitting if running else max(fitting, 1)


def _slots_needed(req: Req, block: int) -> int:
    return len(req.origin_input_ids) + req.sampling_params.max_new_tokens + 2 * block
