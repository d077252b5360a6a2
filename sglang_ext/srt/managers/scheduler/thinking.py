"""Thinking budgets in a batch: which rows have one, and the table that forces their closes."""

from itertools import accumulate

import numpy as np
from torch import Tensor

from sglang_ext.srt.compat.api import ScheduleBatch
from sglang_ext.srt.layers.device import to_device
from sglang_ext.srt.layers.thinking import BudgetTable, DraftTree, Rules, State


class Budgets:
    """`jobs` are those of `BudgetTable`, and `fresh` has the words of each slot that starts now."""

    def __init__(
        self, table: BudgetTable, jobs: list[tuple[int, int, int]], fresh: dict[int, np.ndarray]
    ) -> None:
        self.table, self.jobs, self.fresh = table, jobs, fresh
        self._uploaded: dict[int, Tensor] = {}  # the jobs, by the nodes that a request has

    @classmethod
    def of(cls, batch: ScheduleBatch, table: BudgetTable) -> "Budgets | None":
        prefills, jobs, fresh = batch.forward_mode.is_extend(), [], {}
        ends = list(accumulate(batch.extend_lens)) if prefills else None
        decoding = set(batch.decoding_reqs or ()) if prefills else ()
        for row, req in enumerate(batch.reqs):
            asked = req.ext_state and req.ext_state.asked.budget
            if asked is None or req.ext_state.refusal or (prefills and req is batch.chunked_req):
                continue
            slot = req.kv.req_pool_idx
            if ends is None or req in decoding:
                jobs.append((row, slot, row if ends is None else ends[row] - 1))
            else:
                jobs.append((row, slot, -1))
                # Built anew, a slot keeps nothing of a retracted step or a former request.
                rules = Rules(asked.budget, asked.start, asked.ends, asked.close)
                fresh[slot] = rules.words(rules.replay(State(*asked.state), req.output_ids)[0])
        return cls(table, jobs, fresh) if jobs else None

    def force(self, logits: Tensor, input_ids: Tensor) -> None:
        if self.fresh:
            words = self.table.words
            slots, fresh = np.array(list(self.fresh)), np.stack(list(self.fresh.values()))
            words[to_device(slots, words.device)] = to_device(fresh, words.device)
        self.table.force(logits, input_ids, self._jobs(1))

    def force_drafts(self, logits: Tensor, drafts: Tensor, tree: DraftTree) -> None:
        self.table.force(logits, drafts.flatten(), self._jobs(tree.first_child.shape[1]), tree)

    def commit(self, nodes: int, accept_index: Tensor, lengths: Tensor) -> None:
        self.table.commit(self._jobs(nodes), accept_index, lengths)

    def _jobs(self, nodes: int) -> Tensor:
        """Made at first use, which is on the stream of the forward pass."""
        if nodes not in self._uploaded:
            jobs = np.array(self.jobs) * [1, 1, nodes]
            self._uploaded[nodes] = to_device(jobs, self.table.words.device)
        return self._uploaded[nodes]
