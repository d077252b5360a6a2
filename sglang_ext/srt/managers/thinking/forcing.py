"""Budgets within a step: which rows have one, and the table that forces their closes."""

from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from sglang.srt.managers.schedule_batch import ScheduleBatch
from torch import Tensor

from sglang_ext.srt.layers.thinking import BudgetTable, DraftTree, paths
from sglang_ext.srt.managers.step import Step, to_device


class Forcing:
    """A batch's budgets, as its launch finds them. Decoding reuses it for the same batch."""

    def __init__(self, step: Step, batch: ScheduleBatch, table: BudgetTable) -> None:
        self.table = table
        self.jobs: list[tuple[int, int, int]] = []
        self.fresh: dict[int, np.ndarray] = {}  # by slot
        ends = list(accumulate(batch.extend_lens)) if step.is_prefill else None
        decoding = set(batch.decoding_reqs or ()) if step.is_prefill else ()
        for row, req in enumerate(step.reqs):
            if req.ext is None or req.ext.thought is None or req is step.chunked:
                continue
            slot = req.kv.req_pool_idx
            if ends is None or req in decoding:
                self.jobs.append((row, slot, row if ends is None else ends[row] - 1))
            else:
                self.jobs.append((row, slot, -1))
                # Built anew, a slot keeps nothing of a retracted step or a former request.
                rules, state = req.ext.thought
                self.fresh[slot] = rules.words(rules.replay(state, req.output_ids)[0])
        self._tree_jobs: dict[int, Tensor] = {}
        self._requests = len(step.reqs)

    def __bool__(self) -> bool:
        return bool(self.jobs)

    def force(self, logits: Tensor, input_ids: Tensor) -> None:
        if self.fresh:
            self._fill_slots()
        self.table.force(logits, input_ids, self._jobs)

    def choose_greedily(self, logits: Tensor, input_ids: Tensor) -> Tensor:
        if self.fresh:
            self._fill_slots()
        return self.table.choose_greedily(logits, input_ids, self._jobs)

    def force_drafts(self, logits: Tensor, drafts: Any) -> None:
        """`drafts` is SGLang's input of a verification."""
        nodes = drafts.draft_token_num
        if nodes not in self._tree_jobs:
            jobs = np.array(self.jobs) * [1, 1, nodes]
            self._tree_jobs[nodes] = to_device(jobs, logits.device)
        tree = DraftTree(drafts.retrieve_next_token, drafts.retrieve_next_sibling)
        self.table.force(logits, drafts.draft_token, self._tree_jobs[nodes], tree)

    def commit(self, nodes: int, accept_index: Tensor, lengths: Tensor) -> None:
        self.table.commit(self._tree_jobs[nodes], accept_index, lengths)

    def amend(self, batch: ScheduleBatch, drafts: Any, verified: paths.Verified) -> None:
        paths.amend(self.table, self._slots(batch), drafts.draft_token, verified)

    def choose_paths(self, batch: ScheduleBatch, drafts: Any, logits: Tensor) -> paths.Verified:
        tree = DraftTree(drafts.retrieve_next_token, drafts.retrieve_next_sibling)
        slots, depth = self._slots(batch), drafts.max_tree_depth
        return paths.choose(self.table, slots, drafts.draft_token, tree, logits.argmax(1), depth)

    def _slots(self, batch: ScheduleBatch) -> Tensor:
        return batch.req_pool_indices if len(self.jobs) == self._requests else self._some_slots

    def _fill_slots(self) -> None:
        words = self.table.words
        fresh = to_device(np.stack(list(self.fresh.values())), words.device)
        words[to_device(np.array(list(self.fresh)), words.device)] = fresh

    @cached_property
    def _jobs(self) -> Tensor:
        """Made at first use, which is on the stream of the forward pass."""
        return to_device(np.array(self.jobs), self.table.words.device)

    @cached_property
    def _some_slots(self) -> Tensor:
        slots, jobs = np.full(self._requests, -1), np.array(self.jobs)
        slots[jobs[:, 0]] = jobs[:, 1]
        return to_device(slots, self.table.words.device)
