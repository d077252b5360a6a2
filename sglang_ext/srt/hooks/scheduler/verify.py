"""A speculative step: pairs are mixed, budgets mask, SGLang verifies, and we read what it kept.

Both halves of a guided pair verify the leader's drafts, and keep what the leader keeps.

SGLang offers this seam as one function (`accept_tree`), or as the two halves of a `VerifyStep`.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from torch import Tensor

from sglang_ext.srt.compat.api import LogitsProcessorOutput, ScheduleBatch, Scheduler
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.layers.logprobs.scan.records import Accepted
from sglang_ext.srt.layers.thinking import DraftTree
from sglang_ext.srt.managers.scheduler.runtime import Runtime, Step
from sglang_ext.srt.managers.scheduler.thinking import Budgets


def share_drafts(
    original: Original, batch: ScheduleBatch, root: Any, *tree: Tensor | None, **kwargs: Any
) -> Any:
    """The root is shared too: a shadow that was prefilled apart drew a first token of its own."""
    if (step := Step.current) is not None and (mix := step.plan.mix):
        root.bonus_tokens = mix.shared(root.bonus_tokens)
        tree = tuple(x if x is None or not x.numel() else mix.shared(x) for x in tree)
    return original(batch, root, *tree, **kwargs)


def share_ngrams(original: Original, worker: Any, batch: ScheduleBatch) -> tuple[np.ndarray, ...]:
    tree = original(worker, batch)
    if (step := Step.current) is not None and (mix := step.plan.mix):
        return tuple(part.reshape(mix.requests, -1)[mix.sources].ravel() for part in tree)
    return tree


def _keep(step: Step, nodes: int, logits: Tensor, tokens: Tensor, accepted: Accepted) -> None:
    if step.plan.budgets:
        step.plan.budgets.commit(nodes, *accepted)
    if step.plan.outputs:
        step.add(step.plan.outputs.record(logits, tokens.flatten(), accepted))


def accept_tree(
    original: Original,
    drafts: Any,
    batch: ScheduleBatch,
    output: LogitsProcessorOutput,
    mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    if (step := Step.current) is None:
        return original(drafts, batch, output, mask, *args, **kwargs)
    logits, nodes, mix = output.next_token_logits, drafts.draft_token_num, step.plan.mix
    if mix:
        mix.mix_pairs(logits, nodes)
    if step.plan.budgets:
        step.add(step.plan.budgets.prepare())
        mask = _LastMask(mask, step.plan.budgets, drafts)
    tokens, lengths, rows = original(drafts, batch, output, mask, *args, **kwargs)
    if mix:
        tokens, lengths, rows = mix.shared_accept(tokens, lengths, rows)
    _keep(step, nodes, logits, tokens, Accepted(rows, lengths))
    return tokens, lengths, rows


class _LastMask(NamedTuple):
    """Passed as the grammar's mask, which SGLang applies last: nothing can mask a forced token."""

    grammar: Any
    budgets: Budgets
    drafts: Any

    def apply(self, logits: Tensor) -> None:
        if self.grammar is not None:
            self.grammar.apply(logits)
        tree = DraftTree(self.drafts.retrieve_next_token, self.drafts.retrieve_next_sibling)
        self.budgets.force_drafts(logits, self.drafts.draft_token, tree)


def keep_logits(original: Original, scheduler: Scheduler, batch: ScheduleBatch) -> None:
    """Unless a stage edits them, SGLang may shard a verify's logits, or accept within a graph.

    The stage that we claim does nothing unless SGLANG_SANITIZE_NAN_LOGITS is set.
    """
    if Runtime.current.remasking:
        return  # it samples by itself, and its batches carry no settings
    original(scheduler, batch)
    step, info = Step.current, batch.sampling_info
    reads = step and (step.plan.mix or step.plan.budgets or step.plan.outputs)
    if reads and not batch.spec_algorithm.is_none():
        info.facts = msgspec.structs.replace(info.facts, sanitize=True)


def adjust(
    original: Original, verify: Any, output: LogitsProcessorOutput, **kwargs: Any
) -> tuple[Tensor, Any]:
    if (step := Step.current) is not None and step.plan.mix:
        step.plan.mix.mix_pairs(output.gather_vocab_shard(), verify.rows.width)
    logits, sampling_info = original(verify, output, **kwargs)
    if step is not None and step.plan.budgets:
        rows = verify.rows
        tree = DraftTree(rows.next_child, rows.next_sibling)
        if rows.is_block:
            tree = DraftTree.chains(len(rows.draft_tokens), rows.width, logits.device)
        step.add(step.plan.budgets.prepare())
        step.plan.budgets.force_drafts(logits, rows.draft_tokens, tree)
    return logits, sampling_info


def commit(
    original: Original, verify: Any, accept: Any, *, logits_output: LogitsProcessorOutput
) -> Any:
    accept = original(verify, accept, logits_output=logits_output)
    if (step := Step.current) is not None:
        if step.plan.mix:
            kept = step.plan.mix.shared_accept(
                accept.tokens, accept.accept_lens, accept.accept_index
            )
            accept = type(accept)(*kept)
        accepted = Accepted(accept.accept_rows(), accept.accept_lens)
        _keep(step, verify.rows.width, logits_output.next_token_logits, accept.tokens, accepted)
    return accept
