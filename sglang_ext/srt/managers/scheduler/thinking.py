"""Thinking budgets in a batch: which rows have one, and the table that forces their closes."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import msgspec
import numpy as np
from torch import Tensor

from sglang_ext.srt.compat.api import Req, ScheduleBatch
from sglang_ext.srt.layers.device import to_device
from sglang_ext.srt.layers.thinking import BudgetTable, DraftTree, LoopWatch, State
from sglang_ext.srt.managers.scheduler.capabilities import Capabilities
from sglang_ext.srt.managers.scheduler.req_state import Result

logger = logging.getLogger(__name__)


def accept(req: Req, capabilities: Capabilities) -> str | None:
    """Set up a request's budget. Return why it is refused, or None."""
    state, asked = req.ext_state, req.ext_state.asked.budget
    conflict = capabilities.budget_conflict
    if asked.loop_repeats and capabilities.pipelined:
        return "thinking_loop_repeats cannot be combined with --pp-size"
    if conflict and not asked.optional:
        return f"{asked.key} cannot be combined with {conflict}"
    if conflict:
        logger.warning("%s is not enforced: it cannot be combined with %s", asked.key, conflict)
        state.asked = msgspec.structs.replace(state.asked, budget=None)
    elif asked.loop_repeats:
        start = State(*asked.state)
        state.loops = LoopWatch(asked.rules(), start, req.origin_input_ids, asked.loop_repeats)
    return None


class Budgets:
    """A batch's budgets: `jobs` for `BudgetTable`, and the words of each `fresh` slot."""

    def __init__(self, table: BudgetTable) -> None:
        self.table = table
        self.jobs: list[tuple[int, int, int]] = []
        self.fresh: dict[int, np.ndarray] = {}
        self.watched: list[Req] = []  # decoding requests that asked us to end their loops
        self._uploaded: dict[int, Tensor] = {}  # the jobs, by the nodes that a request has

    @classmethod
    def of(cls, batch: ScheduleBatch, table: BudgetTable) -> "Budgets | None":
        prefills, budgets = batch.forward_mode.is_extend(), cls(table)
        ends = list(accumulate(batch.extend_lens)) if prefills else None
        decoding = set(batch.decoding_reqs or ()) if prefills else ()
        for row, req in enumerate(batch.reqs):
            asked = req.ext_state and req.ext_state.asked.budget
            if asked is None or req.ext_state.refusal or (prefills and req is batch.chunked_req):
                continue
            slot = req.kv.req_pool_idx
            if ends is None or req in decoding:
                budgets.jobs.append((row, slot, row if ends is None else ends[row] - 1))
                if req.ext_state.loops:
                    budgets.watched.append(req)
                if req.ext_state.has_new_slot:  # the step itself reads the last token
                    budgets.fresh[slot] = _words(req, req.output_ids[:-1])
                    req.ext_state.has_new_slot = False
            else:
                budgets.jobs.append((row, slot, -1))
                budgets.fresh[slot] = _words(req, req.output_ids)
        return budgets if budgets.jobs else None

    def prepare(self) -> list[Result]:
        """Before a step's `force`, start new slots and cut loops. The result notes the cuts."""
        if self.fresh:
            words = self.table.words
            slots, fresh = np.array(list(self.fresh)), np.stack(list(self.fresh.values()))
            words[to_device(slots, words.device)] = to_device(fresh, words.device)
            self.fresh.clear()
        reqs = [req for req in self.watched if req.ext_state.loops.loops(req.output_ids)]
        if not reqs:
            return []
        slots = np.array([req.kv.req_pool_idx for req in reqs])
        self.table.cut(to_device(slots, self.table.words.device))
        return [Result(partial(_note_cuts, reqs), {})]

    def force(self, logits: Tensor, input_ids: Tensor) -> None:
        self.table.force(logits, input_ids, self._jobs(1))

    def force_drafts(self, logits: Tensor, drafts: Tensor, tree: DraftTree) -> None:
        self.table.force(logits, drafts.flatten(), self._jobs(tree.first_child.shape[1]), tree)

    def commit(self, nodes: int, accept_index: Tensor, lengths: Tensor) -> None:
        self.table.commit(self._jobs(nodes), accept_index, lengths)

    def _jobs(self, nodes: int) -> Tensor:
        """Return the jobs on the device, uploaded at first use: on the forward pass's stream."""
        if nodes not in self._uploaded:
            jobs = np.array(self.jobs) * [1, 1, nodes]
            self._uploaded[nodes] = to_device(jobs, self.table.words.device)
        return self._uploaded[nodes]


def _words(req: Req, output: Sequence[int]) -> np.ndarray:
    """Return a slot's words, built anew: nothing stays of a retracted step or a former request."""
    asked, watch = req.ext_state.asked.budget, req.ext_state.loops
    rules = asked.rules()
    if watch is None:
        return rules.words(rules.replay(State(*asked.state), output)[0])
    return rules.words(watch.replay(output, len(output))[0])


def _note_cuts(reqs: list[Req], _: object) -> None:
    for req in reqs:
        req.ext_state.loops.cut_at(len(req.output_ids))
