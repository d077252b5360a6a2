"""The quick way to read a large call whose items are only texts or ids.

It gives up on anything else, and on any fault. The call is then read item by item, which names it.
"""

import itertools
from array import array
from typing import Any

import numpy as np

from sglang_ext.api import wire
from sglang_ext.srt.managers.tokenizer.encoder import ItemEncoder
from sglang_ext.srt.managers.tokenizer.scoring.packs import MIN_ITEMS
from sglang_ext.srt.managers.tokenizer.scoring.sequences import Sequences

_FIELDS = {"context", "continuation"}


def listed(body: object) -> list[dict[str, Any]] | None:
    """The body's items, if they are many and have no other fields."""
    items = body.get("items") if isinstance(body, dict) else None
    if not isinstance(items, list) or len(items) < MIN_ITEMS or set(map(type, items)) != {dict}:
        return None
    return items if set().union(*items) <= _FIELDS else None


def read(items: list[dict[str, Any]], encoder: ItemEncoder, most: int) -> Sequences | None:
    """`most` bounds the call's tokens."""
    contexts: list[Any] = [item.get("context") for item in items]
    continuations: list[Any] = [item.get("continuation") for item in items]
    try:
        if all(type(part) is str for part in continuations):
            contexts, continuations = encoder.text_pairs(contexts, continuations, most)
        else:
            contexts, continuations = (
                encoder.id_contexts(_decoded(contexts)),
                _decoded(continuations),
            )
        parts = list(itertools.chain.from_iterable(zip(contexts, continuations, strict=True)))
        lengths = np.fromiter(map(len, parts), np.int64, len(parts))
        if lengths.sum() > most or not lengths.all():
            return None
        ids = _joined(parts, lengths)
    except (TypeError, ValueError, OverflowError):
        return None
    if ids.min() < 0 or ids.max() >= encoder.manager.model_config.vocab_size:
        return None
    return Sequences.of_pairs(ids, lengths[::2], lengths[1::2])


def _decoded(parts: list[Any]) -> list[Any]:
    return [wire.decode(part) if type(part) is dict else part for part in parts]


def _joined(parts: list[Any], lengths: np.ndarray) -> np.ndarray:
    kinds = set(map(type, parts))
    if not kinds <= {list, np.ndarray}:
        raise TypeError
    if kinds == {list}:
        joined = array("q")
        for part in parts:
            joined.fromlist(part)
        ids = np.frombuffer(joined, np.int64)
    else:
        arrays = list(map(np.asarray, parts))
        if any(part.ndim != 1 or part.dtype.kind not in "iu" for part in arrays):
            raise TypeError
        ids = np.concatenate(arrays, dtype=np.int64, casting="unsafe")
    # A boolean has become 0 or 1.
    owners = np.unique(lengths.cumsum().searchsorted(np.flatnonzero(ids <= 1), "right"))
    if any(bool in map(type, part) for part in map(parts.__getitem__, owners.tolist())):
        raise TypeError
    return ids
