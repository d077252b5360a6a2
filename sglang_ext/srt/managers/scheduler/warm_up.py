"""Every kernel is compiled at the start. A feature whose kernels fail there is turned off."""

import dataclasses
import logging
from collections.abc import Callable

import torch

from sglang_ext.srt.compat.api import get_spec, get_world_group
from sglang_ext.srt.layers import device as kernels
from sglang_ext.srt.layers import guidance, remasking
from sglang_ext.srt.layers.logprobs import records
from sglang_ext.srt.managers.scheduler import lm_head
from sglang_ext.srt.managers.scheduler.runtime import Runtime

logger = logging.getLogger(__name__)
_CAUSE = "this server, whose kernels for it failed at the start (see its log)"


@torch.no_grad()
def run(runtime: Runtime) -> None:
    scheduler, served, device = runtime.scheduler, runtime.capabilities, runtime.device
    vocab_size = scheduler.model_config.vocab_size
    speculative = not scheduler.spec_algorithm.is_none()
    nodes = get_spec().speculative_num_draft_tokens if speculative else None

    def logprobs() -> None:
        lm_head.warm_up(scheduler.tp_worker.model_runner.model)
        records.warm_up(vocab_size, device, speculative)

    def turn_off(conflict: str) -> None:
        runtime.capabilities = dataclasses.replace(runtime.capabilities, **{conflict: _CAUSE})  # type: ignore[arg-type]

    if not (served.logprob_conflict or served.deterministic) and _fails(
        logprobs, "Scoring and logprob arrays are off, and SGLang computes its own lists"
    ):
        turn_off("logprob_conflict")
    if not served.guidance_conflict and _fails(
        lambda: guidance.warm_up(vocab_size, device), "Guided generation is off"
    ):
        turn_off("guidance_conflict")
    if not served.budget_conflict and _fails(
        lambda: runtime.budgets.warm_up(vocab_size, nodes), "Thinking budgets are off"
    ):
        turn_off("budget_conflict")
    if (config := runtime.remasking) is not None:
        shape = vocab_size, config.block_size, config.mask_id, device, torch.float32
        if _fails(lambda: remasking.warm_up(*shape), "Remasking runs in plain PyTorch"):
            kernels.KERNEL_DEVICES.clear()


def _fails(warm_up: Callable[[], None], consequence: str) -> bool:
    """On any rank, since all must treat a request alike."""
    failed = False
    try:
        warm_up()
    except Exception:
        logger.warning("A kernel of sglang-ext failed. %s.", consequence, exc_info=True)
        failed = True
    world = get_world_group()
    return any(world.all_gather_object(failed)) if world.world_size > 1 else failed
