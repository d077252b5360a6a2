"""`--stride`: an item that is longer than the window, as several that fit."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sglang_ext import wire
from sglang_ext.cli.lines import Line
from sglang_ext.client import Score
from sglang_ext.evaluation.served import Ids, Served
from sglang_ext.protocol import Item


def spans(context: int, total: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(first, start, stop): tokens start to stop are scored, and see the tokens from first on.

    The first span scores all that fits, and each later one `stride` tokens at a full window's end.
    """
    start = context
    while start < total:
        stop = min(total, window + 1 if start <= window else start + stride)
        yield max(0, stop - window - 1), start, stop
        start = stop


def cut(served: Served, lines: Sequence[Line], window: int, stride: int) -> list[list[Line]]:
    """Each line's windows. An item that fits, or has a chat as its context, stays as it is."""
    items = [Item.model_validate(line.item) for line in lines]
    return [
        [line] if ids is None else _windows(line, item, *ids, window, stride)
        for line, item, ids in zip(lines, items, _encode(served, items), strict=True)
    ]


def join(parts: Sequence[Score]) -> Score:
    if len(parts) == 1:
        return parts[0]
    arrays = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name, value in vars(parts[0]).items()
        if isinstance(value, np.ndarray)
    }
    return Score(
        **arrays,
        sum_logprob=max(sum(part.sum_logprob for part in parts), wire.LOWEST),
        is_greedy=all(part.is_greedy for part in parts),
        weight_version=parts[-1].weight_version,
    )


def _windows(
    line: Line, item: Item, context: Ids, continuation: Ids, window: int, stride: int
) -> list[Line]:
    # An empty context stands for one token, which the server chooses.
    offset, hidden = max(len(context), 1), int(not context)
    if offset + len(continuation) <= window + 1 or not continuation:
        return [line]
    if item.negative_context is not None:
        raise ValueError(f"{line.name}: --stride cannot cut an item with a negative_context")
    if item.candidate_ids is not None and len(item.candidate_ids) != len(continuation):
        raise ValueError(
            f"{line.name}: candidate_ids: has {len(item.candidate_ids)} lists, for a "
            f"continuation of {len(continuation)} tokens"
        )
    ids, windows = np.array([0] * hidden + context + continuation), []
    for first, start, stop in spans(offset, len(ids), window, stride):
        part: dict[str, Any] = {
            "context": ids[max(first, hidden) : start],
            "continuation": ids[start:stop],
        }
        if item.candidate_ids is not None:
            part["candidate_ids"] = item.candidate_ids[start - offset : stop - offset]
        windows.append(line._replace(item=part))
    return windows


def _encode(served: Served, items: Sequence[Item]) -> Iterator[tuple[Ids, Ids] | None]:
    """The ids that the server would give each item, from two requests to its tokenizer."""
    with_special, without = set(), set()
    for item in items:
        context, continuation = item.context, item.continuation
        if isinstance(context, str) and context:
            if isinstance(continuation, str):
                with_special |= {context.rstrip(), context + continuation}
            else:
                with_special.add(context)
        elif isinstance(continuation, str):
            without.add(continuation)
    special = dict(zip(with_special, served.encode([*with_special], True), strict=True))
    plain = dict(zip(without, served.encode([*without], False), strict=True))

    for item in items:
        context, continuation = item.context, item.continuation
        if isinstance(context, list):
            yield None
        elif isinstance(context, str) and context and isinstance(continuation, str):
            own, whole = special[context.rstrip()], special[context + continuation]
            yield whole[: len(own)], whole[len(own) :]
        else:
            yield (
                special[context] if isinstance(context, str) and context else [*map(int, context)],
                plain[continuation] if isinstance(continuation, str) else continuation.tolist(),
            )
