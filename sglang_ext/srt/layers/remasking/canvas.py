"""The running requests on the device, which go from block to block without the host."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_ext.srt.layers.device import has_kernels, power_of_two, to_device
from sglang_ext.srt.layers.remasking import progress as column
from sglang_ext.srt.layers.remasking import reference
from sglang_ext.srt.layers.remasking.progress import Rows
from sglang_ext.srt.layers.remasking.settings import IDLE, WORDS, Settings, upload
from sglang_ext.srt.layers.remasking.unmasker import Unmasker


class Arrival(NamedTuple):
    slot: int
    tokens: Sequence[int]  # the known tokens
    cached: int  # how many of them have their keys and values: whole blocks
    length: int  # it stops at this length, but not before one block
    taken: int  # earlier steps
    settings: Settings


class Canvas:
    """Tokens, settings and progress, by the slots of `table`, which lists their cells of KV."""

    def __init__(self, table: Tensor, block: int, mask_id: int, most_rows: int) -> None:
        self.table, self.block, self.mask_id = table, block, mask_id
        self.tokens = torch.zeros_like(table)
        self.progress = table.new_zeros(len(table), column.HEAD + block * column.PLACE_WORDS)
        self.settings = upload([IDLE] * len(table), table.device)
        zeros = partial(table.new_zeros, most_rows, dtype=torch.int64)
        per_row, per_token = (zeros(), zeros(), zeros()), (zeros(block), zeros(block), zeros(block))
        settings = self.settings.new_zeros(most_rows, WORDS)
        self._buffers = Rows(*per_row, *per_token, zeros(block).bool(), settings)
        self._rows: dict[int, Rows] = {}

    def join(self, arrivals: Sequence[Arrival]) -> np.ndarray:
        """Add requests, and return the first `HEAD` columns of their progress."""
        block, device = self.block, self.table.device
        slots, known, cached, length, taken = np.array(
            [(new.slot, len(new.tokens), new.cached, new.length, new.taken) for new in arrivals]
        ).T
        heads = np.zeros((len(arrivals), column.HEAD), np.int32)
        heads[:, column.STORED], heads[:, column.BLOCK] = cached // block, known // block
        heads[:, column.END] = np.maximum(-(-length // block), known // block + 1)
        heads[:, column.MASKS], heads[:, column.TAKEN] = block - known % block, taken
        fresh = np.concatenate([new.tokens[new.cached :] for new in arrivals]).astype(np.int32)

        where = to_device(slots.copy(), device)
        self.progress[where, : column.HEAD] = to_device(heads, device)
        self.settings[where] = upload([new.settings for new in arrivals], device)
        self.tokens.index_fill_(0, where, column.UNKNOWN)
        self.tokens.view(-1)[self.spans(slots, cached, known)] = to_device(fresh, device)
        return heads

    def spans(self, slots: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Tensor:
        """Return indices into the flattened table, for a run of positions in each slot."""
        sizes = stops - starts
        firsts = slots * self.table.shape[1] + stops - sizes.cumsum()
        return to_device(firsts.repeat(sizes) + np.arange(sizes.sum()), self.table.device)

    def leave(self, slots: Sequence[int]) -> None:
        self.progress.index_fill_(0, to_device(np.array(slots), self.table.device), 0)

    def rows(self, count: int) -> Rows:
        """Return the input buffers of a pass with `count` rows. `lay_out` fills them in."""
        if count not in self._rows:
            self._rows[count] = Rows._make(buffer[:count] for buffer in self._buffers)
        return self._rows[count]

    def lay_out(self, count: int) -> Rows:
        """Return the rows of the next pass."""
        tables, block = (self.progress, self.tokens, self.settings, self.table), self.block
        rows = self.rows(count)
        if not has_kernels(self.table.device):
            found = reference.lay_out(*tables, count, block, self.mask_id)
            for buffer, values in zip(rows, found, strict=True):
                buffer.copy_(values)
            return rows
        from sglang_ext.srt.layers.remasking.progress_kernels import lay_out_rows

        sizes = block, power_of_two(block), power_of_two(len(self.table))
        lay_out_rows[(count,)](*tables, *rows, *self.table.shape, self.mask_id, *sizes)
        return rows

    def step(self, rows: Rows, logits: Tensor) -> None:
        """Fix some tokens from the `logits` of a pass over `rows`."""
        unmask = Unmasker(rows.settings, self.mask_id)
        self.advance(rows, unmask(logits, rows.input_ids, rows.masked, rows.steps, rows.positions))

    def advance(self, rows: Rows, records: Tensor) -> None:
        if not has_kernels(self.table.device):
            reference.advance(self.progress, self.tokens, rows, records)
            return
        from sglang_ext.srt.layers.remasking.progress_kernels import advance_rows

        tensors = self.progress, self.tokens, rows.slots, rows.lengths, rows.masked, records
        sizes = self.table.shape[1], self.block, power_of_two(self.block)
        advance_rows[(len(records),)](*tensors, *sizes)

    def warm_up(self, vocab_size: int) -> None:
        """Compile the kernels, on a row of padding. Rows of logits may be aligned or not."""
        if has_kernels(self.table.device):
            logits = self.settings.new_zeros(self.block, vocab_size // 16 * 16 + 16)
            for start in 0, 1:
                self.step(self.lay_out(1), logits[:, start : start + vocab_size])
