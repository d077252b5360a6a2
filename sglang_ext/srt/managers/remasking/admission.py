"""Diffusion requests as they arrive: their settings, what is refused, and room in the KV pool."""

import hashlib
import itertools

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler

from sglang_ext.srt.layers.logprobs import record_layout
from sglang_ext.srt.layers.remasking import Settings
from sglang_ext.srt.managers.state import LogprobState, Trace
from sglang_ext.srt.managers.tape import OutputRecords

_arrivals = itertools.count()


def accept(req: Req, request: object, scheduler: Scheduler) -> str | None:
    """Give a new request its settings, or say why it fails."""
    options, sampling, block = req.ext.params, req.sampling_params, scheduler.dllm_config.block_size
    if name := _unserved(req, request):
        return f"{name} is not supported by --dllm-algorithm Remasking"
    if options.block_length not in (None, block):
        return f"block_length is {options.block_length}, and this server's is {block}"
    if (options.denoising_steps or block) > block:
        return f"denoising_steps must be from 1 to the block length, {block}"
    seed = sampling.sampling_seed
    if seed is None:  # from what tensor-parallel ranks share, so that they draw alike
        digest = hashlib.blake2b(f"{next(_arrivals)} {req.rid}".encode(), digest_size=8).digest()
        seed = int.from_bytes(digest, signed=True)
    settings = Settings(
        options.remasking_strategy, options.denoising_steps or block, options.dynamic_threshold,
        options.eb_threshold, min(sampling.temperature, 1e30), sampling.top_k, sampling.top_p, seed,
    )  # fmt: skip
    req.ext.trace = Trace(settings)
    if req.return_logprob:
        req.return_logprob = False
        req.ext.logprobs = LogprobState(output=OutputRecords(4 * record_layout.FIXED_WORDS, 1.0))
    return None


def _unserved(req: Req, request: object) -> str | None:
    options, sampling = req.ext.params, req.sampling_params
    start = getattr(request, "logprob_start_len", -1)
    used = {
        "prompt scoring": req.return_logprob and 0 <= start < len(req.origin_input_ids),
        "repetition_penalty": sampling.repetition_penalty != 1,
        "beam_width": (sampling.beam_width or 1) > 1,
        "guidance_scale": options.guidance_scale != 1,
        "thinking_token_budget": options.thinking_token_budget >= 0,
        "return_entropy": options.return_entropy,
        "return_ranks": options.return_ranks,
        "logprobs through this front end": req.return_logprob and not options.understood,
    }
    for name in (
        "frequency_penalty", "presence_penalty", "min_p", "min_new_tokens", "logit_bias",
        "json_schema", "regex", "ebnf", "structural_tag", "watermark",
    ):  # fmt: skip
        used[name] = getattr(sampling, name)
    for name in (
        "custom_logit_processor", "input_embeds", "mm_inputs", "session_params",
        "return_hidden_states", "return_sampling_mask", "return_routed_experts",
        *(("top_logprobs_num", "token_ids_logprob") if req.return_logprob else ()),
    ):  # fmt: skip
        used[name] = getattr(request, name)
    return next((name for name, value in used.items() if value), None)


def cap_output(req: Req, scheduler: Scheduler) -> str | None:
    """Cut `max_new_tokens` to what fits an empty pool."""
    sampling, block = req.sampling_params, scheduler.dllm_config.block_size
    excess = _need(req, block) - scheduler.max_total_num_tokens
    if excess > 0 and excess >= sampling.max_new_tokens:
        return "the prompt leaves no room for a block in the KV pool (see --max-total-tokens)"
    sampling.max_new_tokens -= max(0, excess)
    return None


def admissible(scheduler: Scheduler) -> int:
    """How many queued requests may start. With no retraction, each is fully reserved."""
    block, running = scheduler.dllm_config.block_size, scheduler.dllm_manager.waiting_queue
    queue = scheduler.waiting_queue[: scheduler.dllm_config.max_running_requests - len(running)]
    if not queue:
        return 0
    room = scheduler.max_total_num_tokens - sum(_need(req, block) for req in running)
    fitting = sum(need <= room for need in itertools.accumulate(_need(r, block) for r in queue))
    return fitting if running else max(fitting, 1)


def _need(req: Req, block: int) -> int:
    return len(req.origin_input_ids) + req.sampling_params.max_new_tokens + 2 * block
