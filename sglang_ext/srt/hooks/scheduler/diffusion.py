"""SGLang's diffusion loop, which under Remasking only admits requests."""

from functools import partial
from typing import Any

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import PrefillAdder, Req, ScheduleBatch, Scheduler
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.scheduler.remasking import admission
from sglang_ext.srt.managers.scheduler.remasking.attention import BlockAttention
from sglang_ext.srt.managers.scheduler.runtime import Runtime


def attention_backend(original: Original, *, model_runner: Any, **kwargs: Any) -> Any:
    if api.get_exec().dllm.dllm_algorithm == "Remasking":
        return BlockAttention(model_runner)
    return original(model_runner=model_runner, **kwargs)


def next_batch(
    original: Original, scheduler: Scheduler, running: ScheduleBatch, *args: Any
) -> ScheduleBatch | None:
    if not (denoiser := Runtime.current.remasking):
        return original(scheduler, running, *args)
    return denoiser.next_batch(partial(api.admit_for_diffusion, original, scheduler, running))


def fetch(original: Original, scheduler: Scheduler) -> None:
    if not Runtime.current.remasking:
        original(scheduler)
        return
    config = scheduler.dllm_config
    limit, config.max_running_requests = config.max_running_requests, admission.capacity(scheduler)
    original(scheduler)
    config.max_running_requests = limit


def first_chunk(original: Original, adder: PrefillAdder, *args: Any, **kwargs: Any) -> int:
    """Always one whole block, whose room is reserved. SGLang's size varies as the pool fills."""
    if not Runtime.current.remasking:
        return original(adder, *args, **kwargs)
    return min(adder.dllm_block_size, adder.rem_dllm_tokens)


def collect(original: Original, scheduler: Scheduler, batch: ScheduleBatch, result: Any) -> None:
    if denoiser := Runtime.current.remasking:
        denoiser.collect()
    else:
        original(scheduler, batch, result)


def checkpoint(original: Original, scheduler: Scheduler, req: Req) -> None:
    """The prefix cache gets a request's prompt, and its output at the end."""
    if not Runtime.current.remasking:
        original(scheduler, req)
