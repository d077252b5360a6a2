"""How a call is cut into packs, against the items themselves."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.packed import bulk_items

from sglang_ext.srt.managers.io_struct import PackLimits
from sglang_ext.srt.managers.tokenizer.scoring import packs
from sglang_ext.srt.managers.tokenizer.scoring.call import Sequences, bounds_of


def planned(items, tokens, longest=None):
    parts = [item[name] for item in items for name in ("context", "continuation")]
    runs = bounds_of(list(map(len, parts)))
    sequences = Sequences.of(np.concatenate(parts), runs, runs[::2])
    limits = PackLimits(tokens, longest or tokens, True)
    return sequences, packs.plan(sequences, np.arange(len(items)), limits)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(64, 200), st.integers(4, 150), st.integers(1, 8))
def test_each_scored_token_sees_its_own_item_and_no_other(seed, count, longest, room):
    items = bulk_items(seed, count, longest)
    size = room * max(len(item["context"] + item["continuation"]) for item in items)
    sequences, plan = planned(items, size)
    assert sorted(np.concatenate([pack.items for pack in plan])) == list(range(count))
    for pack in plan:
        ids, item = pack.request(sequences, None)
        layout = item.pack
        depths, ends, targets, places = (
            np.frombuffer(part, np.int32)
            for part in (layout.depths, layout.ends, layout.targets, item.positions)
        )
        assert len(ids) == item.length <= size and (np.diff(places) > 0).all()
        assert pack.common <= layout.root < places[0] and (ends[: layout.root] == len(ids)).all()
        expected = [
            items[index]["context"] + items[index]["continuation"][:stop]
            for index in pack.items
            for stop in range(1, len(items[index]["continuation"]) + 1)
        ]
        for place, target, sequence in zip(places, targets, expected, strict=True):
            seen = np.flatnonzero(ends[:place] >= place)
            assert [*ids[seen], target] == sequence and list(depths[seen]) == list(range(len(seen)))


def test_questions_stay_whole_and_a_family_has_its_root():
    items = [
        {"context": [family] * 100 + [question] * 41, "continuation": [choice, 1]}
        for question in range(10, 30)
        for family in (3, 4)
        for choice in range(4)
    ]
    _, plan = planned(items, 512)
    assert [(len(pack.items), pack.root, pack.common) for pack in plan] == [
        (32, 100, 100), (32, 100, 100), (16, 100, 100),
    ] * 2  # fmt: skip


def test_long_items_and_small_calls_are_left_out():
    short = [{"context": [3], "continuation": [4] * 9}] * 64
    long = [
        {"context": [3], "continuation": [4] * 513},
        {"context": [5] * 900, "continuation": [4]},
    ]
    assert [pack.items.tolist() for pack in planned(long + short, 4096)[1]] == [[*range(2, 66)]]
    assert not planned(long + short[1:], 4096)[1] and not planned(short, 4096, longest=8)[1]
