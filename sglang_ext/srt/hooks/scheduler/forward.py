"""The scheduler's launch of a batch, and the head within it."""

from functools import partial
from typing import Any

from torch import Tensor

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import LogprobResult, ScheduleBatch, Scheduler
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers import metrics
from sglang_ext.srt.managers.scheduler.logprobs import lm_head, prompt_logprobs
from sglang_ext.srt.managers.scheduler.req_state import logprobs_of, wanted_from
from sglang_ext.srt.managers.scheduler.runtime import Runtime, Step


def prepare_prefill(original: Original, batch: ScheduleBatch) -> None:
    """Have SGLang bring the rows that we score to its head, for this one pass."""
    for req in filter(logprobs_of, batch.reqs):
        req.logprob_start_len = start = wanted_from(req)
        api.forget_candidate_rows(req)
        if start >= 0:
            req.ext_state.logprobs.weights.add(Runtime.current.weights.label)
            req.ext_state.logprobs.weight_version = api.get_serving().weight_version
        batch.return_logprob |= 0 <= start < req.extend_end
    original(batch)


def run_batch(
    original: Original, scheduler: Scheduler, batch: ScheduleBatch, *args: Any, **kwargs: Any
) -> Any:
    runtime = Runtime.current
    if not any(plan := runtime.plan(batch)):
        return original(scheduler, batch, *args, **kwargs)
    theirs = batch.return_logprob and any(req.return_logprob for req in batch.reqs)
    step = Step(plan, runtime.capabilities.deterministic, theirs, runtime.capabilities.pipelined)
    result = step.run(original, scheduler, batch, *args, **kwargs)
    result.ext_step, batch.return_logprob = step, theirs
    if step.pipelined:
        batch.ext_step = step
    api.wrap_delayed_sample(result, lambda sample: partial(step.run, sample))
    return result


def run_model(
    original: Original, runner: Any, forward_batch: Any, *args: Any, **kwargs: Any
) -> Any:
    """A draft model takes a pack for one prompt, and nothing reads its drafts."""
    step = Step.current
    if step is None or (packs := step.plan.packs) is None or runner is not packs.packing.runner:
        return original(runner, forward_batch, *args, **kwargs)
    return packs.forward(partial(original, runner, forward_batch, *args, **kwargs), forward_batch)


def input_logprobs(original: Original, processor: Any, **call: Any) -> tuple[LogprobResult, Tensor]:
    step = Step.current
    if step is None or (prompts := step.plan.prompts) is None or step.prompts_scored:
        return original(processor, **call)
    step.prompts_scored = True
    states, head, metadata = call["pruned_states"], call["lm_head"], call["logits_metadata"]
    get_logits, groups = call["get_logits_fn"], prompts.groups(states)
    others = step.plan.negatives.pair(states) if step.plan.negatives else None

    owner = get_logits.__self__
    mixes_capped = others is not None and owner.final_logit_softcapping
    needs_logits = mixes_capped or prompts.shares_batch or step.deterministic
    fuses = not needs_logits and lm_head.is_fusable(owner, head)
    if api.get_parallel().attn_tp_rank == 0:
        path = "chunks" if not fuses else "packed" if step.plan.packs else "fused"
        metrics.add("scored_tokens_total", sum(len(group.rows) for group in groups), path=path)
    if fuses:
        step.add(prompt_logprobs.score_fused(groups, states, others, owner, head))
        sampled = states[call["sample_indices"]]
        return LogprobResult(), get_logits(sampled, head, metadata, use_logits_buffer=False)

    reader = prompt_logprobs.ChunkReader(groups, others, get_logits, exact=step.deterministic)
    call["get_logits_fn"] = reader
    if not prompts.shares_batch:
        call["logits_metadata"] = prompt_logprobs.without_rows(metadata)
    result = original(processor, **call)
    step.add(reader.results())
    return result
