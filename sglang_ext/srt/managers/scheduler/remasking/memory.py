"""The running requests' share of the KV pool and of the prefix cache."""

from collections import deque

import numpy as np

from sglang_ext.srt.compat.api import Req, Scheduler, alloc_token_slots, release_finished
from sglang_ext.srt.layers.remasking import Canvas
from sglang_ext.srt.layers.remasking import progress as column

# Cells allocated at a time. The rest of `max_new_tokens` is reserved, and lent to the prefix cache.
_AHEAD = 256
_LOW = 3  # blocks
_WORTH_SHARING = 32  # tokens. A node of the prefix cache costs the host more than fewer would save.


class Memory:
    def __init__(self, scheduler: Scheduler, canvas: Canvas) -> None:
        self.scheduler, self.canvas = scheduler, canvas
        self.held = np.zeros(len(canvas.table), np.int64)  # blocks
        self.prompts: deque[Req] = deque()  # stored, and not yet in the prefix cache

    def join(self, req: Req) -> None:
        """Note what SGLang has given a new request: its cached prefix and one block."""
        self.held[req.kv.req_pool_idx] = req.kv.kv_allocated_len // self.canvas.block
        req.full_untruncated_fill_ids = req.origin_input_ids + req.output_ids

    def running_low(self, known: np.ndarray) -> int:
        """Return how many requests may have to grow within a few passes."""
        enough = np.minimum(known[:, column.BLOCK] + _LOW + 1, known[:, column.END])
        return int(np.count_nonzero(self.held < enough))

    def grow(self, known: np.ndarray, reqs: dict[int, Req], unread: int) -> None:
        """Allocate KV cells for the requests that the next pass could find short of them.

        Each `unread` pass may have taken a request one block further than is `known`.
        With none, the device is waiting, so the prefix cache is asked to evict little.
        """
        needed, ends = known[:, column.BLOCK] + 1 + unread, known[:, column.END]
        (slots,) = np.nonzero(self.held < np.minimum(needed, ends))
        if not slots.size:
            return
        block = self.canvas.block
        goals = np.minimum(needed + (_AHEAD // block if unread else _LOW - 1), ends)[slots]
        spans = self.canvas.spans(slots, self.held[slots] * block, goals * block)
        cells = alloc_token_slots(self.scheduler.tree_cache, len(spans))
        self.canvas.table.view(-1)[spans] = cells.to(self.canvas.table.dtype)
        self.held[slots] = goals
        for slot, length in zip(slots.tolist(), (goals * block).tolist(), strict=True):
            reqs[slot].kv.kv_allocated_len = reqs[slot].kv.kv_committed_len = length

    def stored(self, reqs: list[Req]) -> None:
        """Queue the prompts of requests that finished their first block, for the prefix cache."""
        if not self.scheduler.tree_cache.disable:
            self.prompts.extend(r for r in reqs if r.seqlen - r.prefix_len >= _WORTH_SHARING)

    def share_prompts(self, most: int) -> None:
        """Put up to `most` prompts into the prefix cache. A burst would keep the device waiting."""
        while self.prompts and most:
            req, block = self.prompts.popleft(), self.canvas.block
            whole = len(req.origin_input_ids) // block * block
            if req.ext_state.denoising and not req.finished() and whole > req.prefix_len:
                req.extend_end = whole
                self.scheduler.stash_chunked_request(req)
                most -= 1

    def release(self, reqs: list[Req]) -> None:
        """Free the KV of requests that have ended and been sent. Their last block is not stored."""
        if not reqs:
            return
        allocator = self.scheduler.token_to_kv_pool_allocator
        allocator.free_group_begin()
        for req in reqs:
            # The prefix cache takes whole blocks, up to this length.
            req.finished_len = min(req.finished_len or 0, len(req.output_ids) - 1)
            release_finished(req, self.scheduler)
        allocator.free_group_end()
