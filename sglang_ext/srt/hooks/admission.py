"""The scheduler, as it starts and as a request arrives."""

from importlib.metadata import version
from typing import Any

import torch
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_spec

from sglang_ext import params
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.hooks.runtime import Runtime
from sglang_ext.srt.layers import guidance as guidance_layer
from sglang_ext.srt.layers import remasking as remasking_layer
from sglang_ext.srt.layers.logprobs import records
from sglang_ext.srt.layers.thinking import paths
from sglang_ext.srt.managers import heads, output_logprobs, validation
from sglang_ext.srt.managers.guidance import admission as guidance
from sglang_ext.srt.managers.remasking import admission as remasking
from sglang_ext.srt.managers.state import ReqExt
from sglang_ext.srt.managers.thinking import request as thinking


def start(original: Original, scheduler: Scheduler) -> None:
    original(scheduler)
    Runtime.current = Runtime(scheduler)
    if scheduler.is_generation:
        with torch.no_grad():
            _warm_up(Runtime.current)


def _warm_up(runtime: Runtime) -> None:
    """Compile every kernel that a request may need, so that none compiles while serving."""
    scheduler, abilities = runtime.scheduler, runtime.abilities
    vocab_size, device = scheduler.model_config.vocab_size, scheduler.device
    speculative = not scheduler.spec_algorithm.is_none()
    if not abilities.obstacle and not abilities.deterministic:
        heads.warm_up(scheduler.tp_worker.model_runner.model)
        records.warm_up(vocab_size, device, speculative)
    if not abilities.guidance_obstacle:
        guidance_layer.warm_up(vocab_size, device)
    if not abilities.budget_obstacle:
        nodes = get_spec().speculative_num_draft_tokens if speculative else None
        runtime.budgets.warm_up(vocab_size, nodes)
        if speculative:
            paths.warm_up(runtime.budgets)
    if runtime.remasks:
        config = scheduler.tp_worker.dllm_algorithm
        remasking_layer.warm_up(
            vocab_size, config.block_size, config.mask_id, torch.device(device), torch.float32
        )


def describe(original: Original, scheduler: Scheduler, request: Any) -> Any:
    """Add what `sglang-ext doctor` reports to `/server_info`."""
    reply, abilities = original(scheduler, request), Runtime.current.abilities
    model = scheduler.tp_worker.model_runner.model
    reply.internal_state["sglang_ext"] = {
        "version": version("sglang-ext"),
        "device": str(scheduler.device),
        "head": heads.describe(model, abilities),
        "guidance": _served(abilities.guidance_obstacle),
        "thinking budgets": _served(abilities.budget_obstacle),
    }
    return reply


def _served(obstacle: str | None) -> str:
    return "served" if obstacle is None else f"refused, because of {obstacle}"


def create_req(
    original: Original,
    scheduler: Scheduler,
    recv_req: TokenizedGenerateReqInput,
    *args: Any,
    **kwargs: Any,
) -> Req:
    runtime, sampling = Runtime.current, recv_req.sampling_params
    custom = sampling.custom_params or {}
    if not runtime.remasks and not any(map(params.is_ours, custom)):
        return original(scheduler, recv_req, *args, **kwargs)
    ext = ReqExt(params.DEFAULTS)
    try:
        ext.params = params.parse(custom)
    except ValueError as error:
        ext.refusal = str(error)
    public = {k: v for k, v in custom.items() if not k.startswith(params.PRIVATE_PREFIX)}
    sampling.custom_params = None if ext.params.alone else public
    req = original(scheduler, recv_req, *args, **kwargs)
    req.ext = ext
    ext.refusal = ext.refusal or _take(runtime, req, recv_req)
    return req


def _take(runtime: Runtime, req: Req, recv_req: TokenizedGenerateReqInput) -> str | None:
    """Hand a new request to its features, or say why it cannot be served."""
    options, abilities = req.ext.params, runtime.abilities
    asked = options.model_fields_set & params.PUBLIC_KEYS
    if asked and not options.understood:
        return f"{min(asked)} cannot be served through a front end that lacks sglang-ext"
    if runtime.remasks:
        return remasking.accept(req, recv_req, runtime.scheduler)
    if asked & params.DIFFUSION_KEYS:
        return f"{min(asked & params.DIFFUSION_KEYS)} needs --dllm-algorithm Remasking"
    if options.thought is not None:
        if abilities.budget_obstacle:
            return f"thinking_token_budget cannot be combined with {abilities.budget_obstacle}"
        req.ext.thought = thinking.unpack(options.thought)
    if options.last_token is not None:
        req.ext.shared = recv_req.logprob_start_len
    if options.understood and req.return_logprob and not validation.unserved_option(recv_req):
        return output_logprobs.take_over(req, abilities, recv_req)
    return None


def validate(original: Original, req: Req, *args: Any, **kwargs: Any) -> str | None:
    if req.ext is None:
        return original(req, *args, **kwargs)
    runtime, options = Runtime.current, req.ext.params
    if req.ext.refusal:
        return req.ext.refusal
    if options.last_token is None:
        refusal = original(req, *args, **kwargs)
    else:
        length, limit = len(req.origin_input_ids) + 1, runtime.abilities.max_scored_tokens + 1
        too_long = f"an item has {length} tokens, and this server scores {limit}"
        refusal = too_long if length > limit else None
    if not refusal and options.guidance_scale != 1:
        refusal = guidance.accept(req, runtime.scheduler, runtime.abilities)
    if not refusal and runtime.remasks:
        refusal = remasking.cap_output(req, runtime.scheduler)
    return refusal
