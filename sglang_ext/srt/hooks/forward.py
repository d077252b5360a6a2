"""The scheduler's launch of a batch, and the head within it."""

import dataclasses
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.logprob_processor import LogprobResult
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.utils import is_pin_memory_available
from torch import Tensor

from sglang_ext.srt.hooks import Original
from sglang_ext.srt.hooks.runtime import Runtime
from sglang_ext.srt.managers import heads, scoring
from sglang_ext.srt.managers.guidance import mixing
from sglang_ext.srt.managers.state import logprobs_of
from sglang_ext.srt.managers.step import Step, Unpruned

_INDICES = "sample_indices", "input_logprob_indices", "token_to_seq_idx"


def prepare_prefill(original: Original, batch: ScheduleBatch) -> None:
    """Spare SGLang its list of the scored tokens, where no result of its own needs them."""
    reqs = batch.reqs
    ours = batch.return_logprob and all(logprobs_of(req) or not req.return_logprob for req in reqs)
    if not ours or batch.model_config.is_encoder_decoder:
        original(batch)
        return
    batch.return_logprob = False
    original(batch)
    batch.return_logprob = True
    batch.top_logprobs_nums = [req.logprob.top_logprobs_num for req in reqs]
    batch.token_ids_logprobs = [req.logprob.token_ids_logprob for req in reqs]
    batch.extend_input_logprob_token_ids = torch.zeros(
        sum(batch.extend_lens) - sum(batch.extend_logprob_start_lens),
        dtype=torch.int64,
        pin_memory=is_pin_memory_available(batch.device),
    )


def run_batch(
    original: Original, scheduler: Scheduler, batch: ScheduleBatch, *args: Any, **kwargs: Any
) -> Any:
    if not Runtime.current.involves_us(batch.reqs):
        return original(scheduler, batch, *args, **kwargs)
    step = Runtime.current.launch(batch)
    result = step.run(original, scheduler, batch, *args, **kwargs)
    result.ext = step
    if result.delay_sample_func is not None:
        result.delay_sample_func = partial(step.run, result.delay_sample_func)
    if batch.return_logprob and step.is_prefill:
        _take_over(batch, result)
    return result


def _take_over(batch: ScheduleBatch, result: Any) -> None:
    """After a prefill, hide from SGLang the logprobs that are ours.

    A request whose prompt is scored looks as if it never asked for that, so it may use the prefix
    cache after a retraction. If its output is ours too, it looks as if it asked for nothing.
    """
    starts = result.extend_logprob_start_len_per_req = list(result.extend_logprob_start_len_per_req)
    for row, req in enumerate(batch.reqs):
        if (ours := logprobs_of(req)) is not None:
            starts[row] = result.extend_input_len_per_req[row]
            if req.extend_end >= len(req.origin_input_ids):
                req.logprob_start_len = -1
                req.return_logprob &= ours.output is None
    batch.return_logprob = any(req.return_logprob for req in batch.reqs)


def prune(
    original: Original, processor: Any, hidden: Tensor, before_norm: Any, aux: Any, metadata: Any
) -> Any:
    """Keep only the sampled rows for now: SGLang picks the others through lists of tokens."""
    step, run = Step.current, partial(original, processor, hidden, before_norm, aux)
    if step is None or step.prompts_scored or not metadata.extend_return_logprob:
        return run(metadata)
    step.unpruned = Unpruned(hidden, partial(run, metadata))
    return run(dataclasses.replace(metadata, extend_return_logprob=False))


def input_logprobs(original: Original, processor: Any, **call: Any) -> tuple[LogprobResult, Tensor]:
    step = Step.current
    if step is None or step.unpruned is None:
        return original(processor, **call)
    unpruned, step.unpruned, step.prompts_scored = step.unpruned, None, True
    head, metadata = call["lm_head"], call["logits_metadata"]
    get_logits, row_counts = call["get_logits_fn"], metadata.extend_logprob_pruned_lens_cpu
    states = unpruned.last_rows(metadata.extend_seq_lens_cpu, row_counts)
    groups = scoring.plan(step.reqs, row_counts, processor.vocab_size, states.device)
    shadows = Runtime.current.pairs.shadows
    negatives = mixing.negatives(step, shadows, row_counts, states) if shadows else None
    # A request from a front end without our hooks needs SGLang's lists.
    only_ours = all(
        logprobs_of(req) or not req.return_logprob or n == 0
        for req, n in zip(step.reqs, row_counts, strict=False)
    )

    owner = get_logits.__self__
    linear = negatives is None or not owner.final_logit_softcapping
    if only_ours and linear and not step.deterministic and heads.is_fusable(owner, head):
        scoring.score_fused(step, groups, states, negatives, owner, head)
        sampled = get_logits(call["pruned_states"], head, metadata, use_logits_buffer=False)
        return LogprobResult(), sampled

    call["pruned_states"], _, _, *indices = unpruned.prune()
    call.update(zip(_INDICES, indices, strict=True))
    reader = call["get_logits_fn"] = scoring.ChunkReader(step, groups, negatives, get_logits)
    if only_ours:
        call["logits_metadata"] = scoring.without_rows(metadata)
    result = original(processor, **call)
    reader.finish()
    return result
