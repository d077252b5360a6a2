"""The rules of `pairs`, applied to SGLang's queue and batches."""

from collections import Counter
from collections.abc import Callable

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import AddReqResult, PrefillAdder, Req, ScheduleBatch, Scheduler
from sglang_ext.srt.managers.scheduler.guidance.admission import PairAdder, is_scored, negative_ids
from sglang_ext.srt.managers.scheduler.guidance.pairs import Pairs

# A leader that is turned away this often, with only its shadow in the way, will never fit.
_MOST_LONE_TRIES = 3


class PairScheduler(Pairs[Req]):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(self._free)
        self.scheduler = scheduler
        self._lone_tries: Counter[str] = Counter()

    def add(
        self, leader: Req, adder: PrefillAdder, add: Callable[[Req], AddReqResult]
    ) -> AddReqResult:
        both = PairAdder(self.scheduler, adder, add)
        # Loading the shadow's prefix from the host must not evict the leader's.
        with adder._lock_node(leader.last_node):
            self.admit(leader, both)
        skipped = both.verdict == AddReqResult.CONTINUE and leader not in adder.can_run_list[-1:]
        # SGLang takes back the Mamba state of a request that it skips only if the pass ends there.
        return AddReqResult.OTHER if skipped and leader.kv.holds_mamba else both.verdict

    def is_mid_prefill(self) -> bool:
        return bool(self.waiting) or self.scheduler.chunked_req in self.shadows

    def lead_the_queue(self, queue: list[Req]) -> None:
        """Move leaders whose shadows have started to the front: room was counted for them."""
        if self.waiting:
            queue.sort(key=lambda req: req not in self.waiting)

    def settle(self, batch: ScheduleBatch) -> list[Req]:
        """Before `batch` decodes, take split pairs out of it. Returns the leaders to requeue."""
        split = self.split(set(batch.reqs))
        if not split:
            return []
        retracted, last_step = [], self.scheduler._reqs_finishing_inflight(batch)
        for leader in split:
            if is_scored(leader) or leader in last_step:
                continue
            if leader in self.waiting and len(batch.reqs) == 1:
                self._count_lone_try(leader)
            self.end(leader)
            if leader.kv.holds_kv and not leader.finished():
                api.retract(leader, self.scheduler)
                retracted.append(leader)
        batch.filter_batch(reqs_to_exclude=retracted)
        batch.batch_is_full = False
        return retracted

    def has_stalled(self, batch: ScheduleBatch) -> bool:
        """Whether `batch` is one pair that has room, and no new token since it was admitted.

        SGLang's forced retraction always spares one request, and must spare such a pair too.
        """
        if len(batch.reqs) != 2:
            return False
        shadow, leader = self.together(batch.reqs)
        if leader not in self.shadows or self.shadows[leader] is not shadow:
            return False
        resumed_at = len(shadow.origin_input_ids) - len(negative_ids(leader))
        return len(leader.output_ids) == resumed_at and batch.check_decode_mem()

    def after_result(self, batch: ScheduleBatch) -> None:
        for leader in [leader for leader in self.shadows if leader.finished()]:
            self.end(leader)
        if batch.forward_mode.is_extend():
            # A shadow's prompt is cached by now. If it was prefilled apart from its leader, its
            # first token on the host is not the one that it feeds, and would poison the cache.
            for shadow in self.shadows.values():
                shadow.skip_radix_cache_insert |= len(shadow.output_ids) > 0

    def restart_queued(self) -> None:
        """End the shadows of queued leaders, whose results may come from outdated weights."""
        for leader in list(self.waiting):
            self.end(leader)

    def _count_lone_try(self, leader: Req) -> None:
        self._lone_tries = Counter({leader.rid: self._lone_tries[leader.rid] + 1})
        if self._lone_tries[leader.rid] == _MOST_LONE_TRIES:
            self._lone_tries.clear()
            leader.ext_state.guided = False
            leader.set_finish_with_abort(
                "guidance needs the prompt and the negative prompt in memory together, and this "
                "server admits only one of them"
            )

    def _free(self, shadow: Req) -> None:
        if self.scheduler.chunked_req is shadow:
            self.scheduler._pending_chunked_abort_req = shadow
        elif not shadow.finished():
            api.discard(shadow, self.scheduler)
