"""Choosing a token: guidance, SGLang's penalties and masks, the budget, the draw, logprobs."""

from typing import Any

from torch import Tensor

from sglang_ext.srt.compat.api import LogitsProcessorOutput, Sampler, finish_logits, is_all_greedy
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.scheduler.runtime import Runtime, Step


def guide(
    original: Original, runner: Any, output: Any, forward_batch: Any, **kwargs: Any
) -> Tensor:
    if (step := Step.current) is not None:
        step.input_ids = forward_batch.input_ids
    if step is None or (mix := step.plan.mix) is None:
        return original(runner, output, forward_batch, **kwargs)
    mix.before_sampling(output.next_token_logits)
    tokens = original(runner, output, forward_batch, **kwargs)
    return mix.after_sampling(tokens, Runtime.current.scheduler.future_map)


def sample(
    original: Original,
    sampler: Sampler,
    output: LogitsProcessorOutput,
    sampling_info: Any,
    return_logprob: bool,
    top_ks: list[int] | None,
    candidates: list[list[int] | None] | None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    def draw(with_logprobs: bool) -> Tensor:
        lists = top_ks or [], candidates or []
        return original(sampler, output, sampling_info, with_logprobs, *lists, *args, **kwargs)

    if (step := Step.current) is None:
        return draw(return_logprob)
    budgets, outputs, logits = step.plan.budgets, step.plan.outputs, output.next_token_logits
    if budgets or outputs:
        sampling_info = finish_logits(sampler, logits, sampling_info)
    if budgets:
        step.add(budgets.prepare())
        budgets.force(logits, step.input_ids)
    if outputs is None or step.deterministic:  # there, `exact_logprobs` takes SGLang's own
        return draw(step.sglang_logprobs or outputs is not None)
    if not is_all_greedy(sampling_info):  # sampling overwrites its logits
        output.next_token_logits = logits.clone()
    tokens = draw(step.sglang_logprobs)
    step.add(outputs.record(logits, tokens))
    return tokens


def exact_logprobs(original: Original, processor: Any, logprobs: Tensor, *args: Any) -> Any:
    result = original(processor, logprobs, *args)
    if (step := Step.current) is not None and step.deterministic and step.plan.outputs:
        step.add(step.plan.outputs.record_exact(logprobs, tokens=args[-1]))
    return result
