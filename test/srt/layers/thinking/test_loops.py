"""Loops in a thought, against the rule in plain Python."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.devices import use_kernels
from support.looping import ends_in_a_loop, first_loop

from sglang_ext.srt.layers.thinking import BudgetTable, LoopWatch, Rules, State
from sglang_ext.srt.layers.thinking.loops import Repeats

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
START, END, CLOSE = 7, 8, [9, 8, 6]
runs = st.tuples(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 40))
texts = st.lists(runs, max_size=4).map(lambda parts: [t for run, n in parts for t in run * n][:300])


@settings(max_examples=150)
@given(texts, st.integers(3, 9), st.integers(1, 70))
def test_a_loop_is_found_wherever_it_ends(text, count, piece):
    repeats = Repeats(count)
    found = [f for at in range(0, len(text), piece) for f in repeats.read(text[at : at + piece])]
    assert found == [ends_in_a_loop(text[: n + 1], count) for n in range(len(text))]


@pytest.mark.parametrize(("length", "loops"), [(512, True), (513, False)])
def test_the_longest_run(length, loops):
    found = Repeats(3).read(list(range(length)) * 3)
    assert np.flatnonzero(found).tolist() == [3 * length - 1] * loops


@pytest.mark.parametrize("kernels", [False, True])
def test_the_device_closes_where_the_host_replays_it(kernels, monkeypatch):
    use_kernels(monkeypatch, kernels)
    check_decoding([1] * 60, [1] * 30, 3, 1)


@settings(max_examples=60)
@given(texts, texts, st.integers(3, 5), st.integers(0, 1))
def test_only_a_loop_is_closed_and_in_time(monkeypatch, opening, wishes, count, lag):
    use_kernels(monkeypatch, False)
    check_decoding(opening, wishes, count, lag)


def check_decoding(opening, wishes, count, lag):
    """Step by step. Under overlap scheduling, the host lags by a step."""
    rules, start = Rules(2**31, [START], [[END]], CLOSE), State(spent=len(opening))
    watch, table = LoopWatch(rules, start, [START, *opening], count), BudgetTable(1, DEVICE)
    table.words[0] = torch.from_numpy(rules.words(start))
    output, jobs = wishes[:1], torch.zeros(1, 3, dtype=torch.int64, device=DEVICE)
    for wish in wishes[1:]:
        if watch.loops(output[: len(output) - lag]):
            table.cut(jobs[0, :1])
            watch.cut_at(len(output))
        logits = (torch.arange(10, device=DEVICE) == wish).float()[None]
        table.force(logits, torch.tensor(output[-1:], device=DEVICE), jobs)
        assert list(watch.replay(output, len(output))[0]) == table.words[0, :4].tolist()
        output.append(int(logits.argmax()))
    due, closes = first_loop(opening, wishes, count), watch.replay(output, len(output))[1]
    if CLOSE[0] in output:
        at = output.index(CLOSE[0])
        assert due <= at <= due + 64 and closes == 1
        assert output == (wishes[:at] + CLOSE + wishes[at + 3 :])[: len(wishes)]
    else:
        assert output == wishes and closes == 0 and (due is None or due + 20 > len(wishes))
