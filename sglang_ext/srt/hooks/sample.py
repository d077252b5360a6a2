"""Where tokens are chosen: the sampler, and a speculative step's verification.

The order is guidance, SGLang's penalties and masks, the budget, the draw, and then logprobs.
"""

import copy
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import SYNC_TOKEN_IDS_ACROSS_TP, Sampler
from sglang.srt.speculative.spec_utils import SIMULATE_ACC_LEN
from sglang.srt.utils.async_probe import sanitize_nan_logits
from torch import Tensor

from sglang_ext.srt.hooks import Original
from sglang_ext.srt.hooks.runtime import Launch, Runtime
from sglang_ext.srt.layers.logprobs.records import Accepted
from sglang_ext.srt.layers.thinking.paths import Verified
from sglang_ext.srt.managers.output_logprobs import Plan
from sglang_ext.srt.managers.step import Step
from sglang_ext.srt.managers.thinking.forcing import Forcing


def guide(
    original: Original, runner: Any, logits_output: LogitsProcessorOutput, forward_batch: Any
) -> Tensor:
    if (step := Launch.running()) is None:
        return original(runner, logits_output, forward_batch)
    step.input_ids = forward_batch.input_ids
    if step.mix is None:
        return original(runner, logits_output, forward_batch)
    step.mix.before_sampling(logits_output.next_token_logits)
    tokens = original(runner, logits_output, forward_batch)
    return step.mix.after_sampling(tokens, Runtime.current.scheduler.future_map)


def sample(
    original: Original,
    sampler: Sampler,
    logits_output: LogitsProcessorOutput,
    sampling_info: Any,
    return_logprob: bool,
    top_logprobs_nums: list[int] | None,
    token_ids_logprobs: list[list[int] | None] | None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    def choose(with_logprobs: bool) -> Tensor:
        lists = top_logprobs_nums or [], token_ids_logprobs or []
        return original(
            sampler, logits_output, sampling_info, with_logprobs, *lists, *args, **kwargs
        )

    step, logits = Launch.running(), logits_output.next_token_logits
    plan = Plan.of(step, logits.device)
    if step is None or (plan is None and step.forcing is None):
        return choose(return_logprob)
    # Until its prefill is over, a request with a scored prompt seems to want SGLang's logprobs.
    theirs = return_logprob and (plan is None or plan.leaves_some or not step.is_prefill)
    only_argmax = not theirs and _is_plain_argmax(step, logits, sampling_info)
    if sampling_info.has_custom_logit_processor or only_argmax or plan is not None:
        # Budgets and logprobs follow custom processors, and SGLang's repair of NaN.
        logits = sampler._preprocess_logits(logits, sampling_info)
    if sampling_info.has_custom_logit_processor:
        sampling_info = copy.copy(sampling_info)
        sampling_info.has_custom_logit_processor = False
    if step.forcing is not None:
        if only_argmax and plan is None:
            return step.forcing.choose_greedily(logits, step.input_ids)
        step.forcing.force(logits, step.input_ids)
    if plan is None or step.deterministic:
        return choose(return_logprob or plan is not None)  # `exact_logprobs` takes SGLang's own
    if only_argmax:
        return plan.choose_greedily(step, logits)

    if not sampling_info.is_all_greedy:  # sampling overwrites its logits
        logits_output.next_token_logits = logits.clone()
    tokens = choose(theirs)
    plan.record(step, logits, tokens)
    return tokens


def _is_plain_argmax(step: Step, logits: Tensor, sampling_info: Any) -> bool:
    """Whether SGLang's sampler would take an argmax and no more, on rows that are all requests'."""
    if not sampling_info.is_all_greedy or step.deterministic:
        return False
    synced = SYNC_TOKEN_IDS_ACROSS_TP or sampling_info.grammars
    masks = sampling_info.sampling_mask_batch_indices
    return not synced and masks is None and logits.shape[0] == len(step.reqs)


def exact_logprobs(original: Original, processor: Any, logprobs: Tensor, *args: Any) -> Any:
    result = original(processor, logprobs, *args)
    step = Step.current
    if step is not None and step.deterministic and (plan := Plan.of(step, logprobs.device)):
        plan.record_exact(step, logprobs, tokens=args[-1])
    return result


def verify(
    original: Original,
    verify_input: Any,
    batch: Any,
    logits_output: LogitsProcessorOutput,
    grammar_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    if (step := Launch.running()) is None:
        return original(verify_input, batch, logits_output, grammar_mask, *args, **kwargs)
    forcing, logits = step.forcing, logits_output.next_token_logits
    plan = Plan.of(step, logits.device)
    # Only logprobs need masked rows. But an amended path may end sooner than a masked one, and
    # seeded draws must not depend on whether a neighbour wants logprobs.
    if forcing is not None and plan is None and not (batch.return_logprob or step.deterministic):
        if grammar_mask is None and _verifies_by_argmax(batch.sampling_info):
            sanitize_nan_logits(logits, "verify")
            tokens, rows, lengths = forcing.choose_paths(batch, verify_input, logits)
        else:
            tokens, lengths, rows = original(
                verify_input, batch, logits_output, grammar_mask, *args, **kwargs
            )
            forcing.amend(batch, verify_input, Verified(tokens, rows, lengths))
        return tokens, lengths, rows

    mask = grammar_mask if forcing is None else _LastMask(grammar_mask, forcing, verify_input)
    tokens, lengths, rows = original(verify_input, batch, logits_output, mask, *args, **kwargs)
    if forcing is not None:
        forcing.commit(verify_input.draft_token_num, rows, lengths)
    if plan is not None:
        plan.record(step, logits, tokens, Accepted(rows, lengths))
    return tokens, lengths, rows


def _verifies_by_argmax(info: Any) -> bool:
    """Whether SGLang would compare the drafts with the raw logits' argmax, and do no more.

    On AMD cards it also makes its ranks agree.
    """
    if not info.is_all_greedy or SIMULATE_ACC_LEN > 0 or torch.version.hip:
        return False
    unpenalized = info.acc_additive_penalties is None and info.acc_scaling_penalties is None
    return unpenalized and info.logit_bias is None


class _LastMask(NamedTuple):
    """Passed as the grammar's mask, which SGLang applies last: nothing can mask a forced token."""

    grammar: Any
    forcing: Forcing
    drafts: Any

    def apply(self, logits: Tensor) -> None:
        if self.grammar is not None:
            self.grammar.apply(logits)
        self.forcing.force_drafts(logits, self.drafts)
