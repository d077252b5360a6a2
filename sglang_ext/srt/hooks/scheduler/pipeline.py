"""Under `--pp-size`, the last stage has the head, and the first one replies.

Every stage makes the same plan. Our results travel round the stages beside the sampled tokens.
"""

from typing import Any

from sglang_ext.srt.compat.api import ScheduleBatch, Scheduler
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.scheduler.req_state import Result

_PREFIX = "ext_result."


def send(
    original: Original, scheduler: Scheduler, result: Any, batch: ScheduleBatch
) -> dict[str, Any]:
    tensors = original(scheduler, result, batch)
    for index, ours in enumerate(batch.ext_step.results if batch.ext_step else ()):
        for name, tensor in ours.tensors.items():
            tensors[f"{_PREFIX}{index}.{name}"] = tensor.contiguous()
    return tensors


def receive(
    original: Original, scheduler: Scheduler, batch: ScheduleBatch, metadata: Any, outputs: Any
) -> Any:
    """This runs on SGLang's copy stream, which it waits for before it reads the result."""
    result = original(scheduler, batch, metadata, outputs)
    if step := batch.ext_step:
        result.ext_step, batch.ext_step, step.results = step, None, []
        for index, store in enumerate(step.plan.stores()):
            prefix = f"{_PREFIX}{index}."
            names = [name for name in outputs.tensors if name.startswith(prefix)]
            step.copy(Result(store, {name.removeprefix(prefix): outputs[name] for name in names}))
    return result


def can_skip(original: Original, batch: ScheduleBatch | None) -> bool:
    """SGLang may send nothing back for a prompt's middle chunk."""
    return not (batch and batch.ext_step) and original(batch)
