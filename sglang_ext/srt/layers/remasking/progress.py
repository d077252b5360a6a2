"""How far each request has come, as a table on the device, and the rows of a forward pass.

A row is one block of one request. A block is *stored* by a pass that sees all of its tokens, and
so leaves their keys and values in the cache. A request's rows are its blocks that wait to be
stored, and then the block that it denoises. A row attends to the rows before it in the same pass,
so storing a block takes no pass of its own if there is a row to spare.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

# The int32 columns of a request. The first three count blocks.
STORED = 0
BLOCK = 1  # the block that it denoises
END = 2  # the block at which it stops; 0 for a slot with no request
STEP = 3  # within the block, from 0
MASKS = 4  # left in the block
TAKEN = 5  # steps over all blocks
HEAD = 6
# After the head, each place of the block has these words, from the step that last fixed it.
TOKEN, LOGPROB, FIXED_AT = range(3)
PLACE_WORDS = 3

UNKNOWN = -1  # a token that is still masked. A prompt may hold the mask's own id.
PADDING = 0  # the slot of rows that nobody needs

Table = TypeVar("Table", Tensor, np.ndarray)


class Rows(NamedTuple):
    """The inputs of a pass. All are int64, unless they say otherwise."""

    slots: Tensor  # [R]
    lengths: Tensor  # [R], to the end of the row's block
    steps: Tensor  # [R]
    input_ids: Tensor  # [R, L]
    positions: Tensor  # [R, L]
    cells: Tensor  # [R, L], in the KV pool
    masked: Tensor  # bool [R, L]
    settings: Tensor  # float32 [R, settings.WORDS]


def wanted_rows(progress: Table) -> Table:
    return (progress[:, BLOCK] - progress[:, STORED] + 1) * (progress[:, BLOCK] < progress[:, END])


def shared_rows(wanted: Table, rows: int) -> Table:
    """Return each request's share of `rows`: one each, and the rest in the order of slots."""
    first = wanted.clip(max=1)
    more = wanted - first
    return first + (rows - first.sum() - more.cumsum(0) + more).clip(min=0).clip(max=more)
