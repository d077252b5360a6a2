"""The scheduler, as it starts and as a request arrives."""

import copy
from importlib.metadata import version
from typing import Any

import msgspec

from sglang_ext.api.params import PUBLIC_KEYS
from sglang_ext.srt.compat.api import Req, Scheduler
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.io_struct import PACK_LIMITS_KEY, REQUEST_KEY, ExtRequest
from sglang_ext.srt.managers.scheduler import thinking, warm_up
from sglang_ext.srt.managers.scheduler.guidance import admission as guidance
from sglang_ext.srt.managers.scheduler.logprobs import lm_head, logprob_owner
from sglang_ext.srt.managers.scheduler.remasking import admission as remasking
from sglang_ext.srt.managers.scheduler.req_state import ExtState
from sglang_ext.srt.managers.scheduler.runtime import Runtime


def start(original: Original, scheduler: Scheduler) -> None:
    original(scheduler)
    Runtime.current = Runtime(scheduler)
    if scheduler.is_generation:
        warm_up.run(Runtime.current)


def describe(original: Original, scheduler: Scheduler, request: Any) -> Any:
    """Add the limits of packs, and what `sglang-ext doctor` reports, to `/server_info`."""
    reply, capabilities = original(scheduler, request), Runtime.current.capabilities
    reply.internal_state[PACK_LIMITS_KEY] = list(Runtime.current.packing.limits())
    reply.internal_state["sglang_ext"] = {
        "version": version("sglang-ext"),
        "device": str(scheduler.device),
        "head": lm_head.describe(scheduler.tp_worker.model_runner.model, capabilities),
        "short items": Runtime.current.packing.describe(),
        "guidance": _served(capabilities.guidance_conflict),
        "thinking budgets": _served(capabilities.budget_conflict),
    }
    return reply


def _served(conflict: str | None) -> str:
    return "served" if conflict is None else f"refused, because of {conflict}"


def create_req(
    original: Original, scheduler: Scheduler, recv_req: Any, *args: Any, **kwargs: Any
) -> Req:
    """Read our message. `recv_req` stays as it is, since pipeline stages pass it on."""
    req = original(scheduler, recv_req, *args, **kwargs)
    custom = req.sampling_params.custom_params or {}
    if REQUEST_KEY in custom:
        req.ext_state = _read_message(req)
    elif keys := [key for key in PUBLIC_KEYS.intersection(custom) if custom[key] is not None]:
        refusal = f"{min(keys)} cannot be served through a front end that lacks sglang-ext"
        req.ext_state = ExtState(ExtRequest(), refusal)
    if Runtime.current.remasking:
        state = req.ext_state = req.ext_state or ExtState(ExtRequest())
        state.refusal = state.refusal or remasking.unserved(req, recv_req)
    return req


def _read_message(req: Req) -> ExtState:
    sampling = req.sampling_params = copy.copy(req.sampling_params)
    custom = dict(sampling.custom_params)
    try:
        state = ExtState(ExtRequest.decode(custom.pop(REQUEST_KEY)), awaited=True)
    except (msgspec.DecodeError, TypeError):
        state = ExtState(ExtRequest(), f"{REQUEST_KEY} is private to sglang-ext")
    sampling.custom_params = custom if state.asked.had_custom_params else None
    return state


def validate(original: Original, req: Req, *args: Any, **kwargs: Any) -> str | None:
    """The prompt is final by now. Hand the request to its features, or say why it fails."""
    if (state := req.ext_state) is None or req.to_finish:
        return original(req, *args, **kwargs)
    state.refusal = (
        state.refusal
        or (_check_item(req) if state.is_item else original(req, *args, **kwargs))
        or (_accept_diffusion(req) if Runtime.current.remasking else _accept(req))
    )
    return state.refusal


def _check_item(req: Req) -> str | None:
    """SGLang would keep room to generate, or truncate."""
    if len(req.origin_input_ids) != req.ext_state.asked.logprobs.item.length:
        return "this model expands its images in the scheduler, where scoring cannot follow them"
    fed, most = len(req.origin_input_ids), Runtime.current.capabilities.max_scored_tokens
    return f"an item has {fed + 1} tokens, and the limit is {most + 1}" if fed > most else None


def _accept(req: Req) -> str | None:
    runtime, served, asked = Runtime.current, Runtime.current.capabilities, req.ext_state.asked
    if asked.remasking is not None:
        return f"{asked.remasking.first_key} needs --dllm-algorithm Remasking"
    if asked.budget and (refusal := thinking.accept(req, served)):
        return refusal
    if req.ext_state.is_item and asked.logprobs.item.pack:
        req.skip_radix_cache_insert = True
    elif req.ext_state.is_item:
        req.ext_state.shared = asked.logprobs.start
    if asked.logprobs and (refusal := logprob_owner.decide(req, asked.logprobs, served)):
        return refusal
    return guidance.accept(req, runtime.scheduler, served) if asked.guidance else None


def _accept_diffusion(req: Req) -> str | None:
    if (logprobs := req.ext_state.asked.logprobs) is not None:
        logprob_owner.take(req, logprobs, outputs=True)
    return remasking.accept(req, Runtime.current.scheduler)
