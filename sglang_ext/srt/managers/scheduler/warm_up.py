"""Every kernel is compiled at the start. A feature whose kernels fail there is turned off."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch

from sglang_ext.srt.compat.api import get_exec, get_spec, get_world_group
from sglang_ext.srt.layers import device as kernels
from sglang_ext.srt.layers import guidance
from sglang_ext.srt.layers.logprobs.scan import records
from sglang_ext.srt.managers.scheduler.logprobs import lm_head
from sglang_ext.srt.managers.scheduler.runtime import Runtime

logger = logging.getLogger(__name__)
_CAUSE = "this server, whose kernels for it failed at the start (see its log)"


@torch.no_grad()
def run(runtime: Runtime) -> None:
    scheduler, served, device = runtime.scheduler, runtime.capabilities, runtime.device
    vocab_size, budgets = scheduler.model_config.vocab_size, runtime.budgets
    speculative = not scheduler.spec_algorithm.is_none()
    nodes = get_spec().speculative_num_draft_tokens if speculative else None

    def logprobs() -> None:
        if not served.deterministic:
            lm_head.warm_up(scheduler.tp_worker.model_runner.model)
            records.warm_up(vocab_size, device, speculative)

    features = {
        "logprob_conflict": (logprobs, "Scoring and logprob arrays are off"),
        "guidance_conflict": (lambda: guidance.warm_up(vocab_size, device), "Guidance is off"),
        "budget_conflict": (lambda: budgets.warm_up(vocab_size, nodes), "Thinking budgets are off"),
    }
    conflicts = {name: getattr(served, name) or _failure(*x) for name, x in features.items()}
    runtime.capabilities = dataclasses.replace(served, **_on_any_rank(conflicts))
    packing = runtime.packing
    cause = packing.conflict or _failure(packing.warm_up, "Short items are not packed")
    packing.conflict = _on_any_rank({"packs": cause})["packs"]
    if runtime.remasking is not None:
        cause = _failure(runtime.remasking.warm_up, "Remasking runs in plain PyTorch")
        if _on_any_rank({"remasking": cause})["remasking"]:
            kernels.KERNEL_DEVICES.clear()


def _failure(warm_up: Callable[[], None], consequence: str) -> str | None:
    """Run `warm_up`, and return the cause for its feature's refusals if it fails."""
    try:
        warm_up()
    except Exception:
        logger.warning("A kernel of sglang-ext failed. %s.", consequence, exc_info=True)
        return _CAUSE
    return None


def _on_any_rank(causes: dict[str, Any]) -> dict[str, Any]:
    """Return each cause that any rank has, since all ranks must treat a request alike."""
    world = get_world_group()
    # An elastic rank may start while the others serve, and so cannot ask them.
    if world.world_size == 1 or get_exec().moe.elastic_ep_backend:
        return causes
    ranks = world.all_gather_object(causes)
    return {name: next((rank[name] for rank in ranks if rank[name]), None) for name in causes}
