"""Output records in host memory: a batch's steps on a tape, and each request's share of it.

At each step the scheduler only notes each request's position. A request reads its row of the tape
when its tokens are sent, or when the batch moves on to another tape.
"""

from dataclasses import dataclass

import numpy as np
import torch

_MOST_STEPS, _MOST_WORDS = 128, 1 << 19


class Tape:
    """Room for the records of some steps, [steps, requests, width, words]. The GPU writes here."""

    def __init__(self, requests: int, width: int, words: int, pinned: bool) -> None:
        steps = max(1, min(_MOST_STEPS, _MOST_WORDS // (requests * width * words)))
        self.buffer = torch.empty(
            steps, requests, width, words, dtype=torch.int32, device="cpu", pin_memory=pinned
        )
        self.array, self.steps, self.width = self.buffer.numpy(), steps, width
        self.launched = 0
        # For each step that has arrived, the output position at which each request's slots begin.
        self.positions: list[list[int]] = []


@dataclass(slots=True)
class _Reader:
    tape: Tape
    row: int
    columns: np.ndarray | None  # the request's own words, where a neighbour asked for more
    step: int = 0  # the first that is unread


class OutputRecords:
    """One record per output token (see `layers.logprobs.records`), less those already sent."""

    def __init__(
        self, record_bytes: int, temperature: float, data: bytearray | None = None, sent: int = 0
    ) -> None:
        self.record_bytes, self.temperature, self.sent = record_bytes, temperature, sent
        self._data = bytearray() if data is None else data
        self._reader: _Reader | None = None

    @property
    def data(self) -> bytearray:
        self._catch_up()
        return self._data

    def follow(self, tape: Tape, row: int, columns: np.ndarray | None) -> None:
        self._catch_up()
        self._reader = _Reader(tape, row, columns)

    def _catch_up(self) -> None:
        """Write every slot of each unread step at that step's position.

        Whatever SGLang dropped (rejected drafts, a retracted step, a middle chunk's token) lies
        beyond the output's end, and is overwritten or never sent.
        """
        reader = self._reader
        if reader is None or reader.step == len(reader.tape.positions):
            return
        tape, row, first = reader.tape, reader.row, reader.step
        unread, reader.step = tape.positions[first:], len(tape.positions)
        own = tape.array[first : reader.step, row]
        records = (own if reader.columns is None else own[..., reader.columns]).tobytes()
        size = tape.width * self.record_bytes
        if unread[-1][row] - unread[0][row] == (len(unread) - 1) * tape.width:
            unread, size = unread[:1], len(records)  # nothing was dropped, so one write does
        for step, positions in enumerate(unread):
            if (start := (positions[row] - self.sent) * self.record_bytes) >= 0:
                self._data[start:] = records[step * size : (step + 1) * size]
