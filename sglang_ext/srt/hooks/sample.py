"""Where tokens are chosen: the sampler, and a speculative step's verification."""

import copy
from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import Sampler
from torch import Tensor

from sglang_ext.srt.hooks import Original
from sglang_ext.srt.layers.logprobs.records import Accepted
from sglang_ext.srt.managers.output_logprobs import Plan
from sglang_ext.srt.managers.step import Step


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

    step, logits = Step.current, logits_output.next_token_logits
    plan = Plan.of(step, logits.device)
    if step is None or plan is None:
        return choose(return_logprob)
    if step.deterministic:
        return choose(True)  # `exact_logprobs` takes SGLang's own

    # Logprobs follow custom processors, and sampling then overwrites its logits.
    if sampling_info.has_custom_logit_processor or not sampling_info.is_all_greedy:
        logits = sampler._preprocess_logits(logits, sampling_info)
        sampling_info = copy.copy(sampling_info)
        sampling_info.has_custom_logit_processor = False
        logits_output.next_token_logits = logits.clone()
    # Until their prefill is over, our requests still look to SGLang as if they wanted its logprobs.
    tokens = choose(return_logprob and (plan.leaves_some or not step.is_prefill))
    plan.record(step, logits, tokens)
    return tokens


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
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, lengths, rows = original(verify_input, batch, logits_output, *args, **kwargs)
    step = Step.current
    if step is not None and (plan := Plan.of(step, tokens.device)):
        plan.record(step, logits_output.next_token_logits, tokens, Accepted(rows, lengths))
    return tokens, lengths, rows
