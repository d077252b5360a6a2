"""The rows of each pass, twin and kernels, against requests that are followed in plain Python."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.devices import use_kernels

from sglang_ext.srt.layers.remasking import Arrival, Canvas, Settings
from sglang_ext.srt.layers.remasking import progress as column
from sglang_ext.srt.layers.remasking.settings import upload
from sglang_ext.srt.managers.scheduler.remasking.forecast import Forecast

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
SLOTS, MASK = 5, 3


class Request:
    def __init__(self, slot, block, rng):
        known = [rng.randrange(9) for _ in range(rng.randint(1, 3 * block))]
        cached, length = rng.randint(0, len(known) // block), len(known) + rng.randint(0, 2 * block)
        options = Settings("sequential", block, 0.5, 0.5, 1.0, 0, 1.0, rng.getrandbits(63))
        self.arrival = Arrival(slot, known, cached * block, length, rng.randrange(3), options)
        total = max(-(-length // block), len(known) // block + 1) * block
        self.tokens, self.size = known + [None] * (total - len(known)), block
        self.stored, self.step, self.taken = cached, 0, self.arrival.taken

    def wanted(self):
        """Its blocks that are not stored, up to the first with a mask."""
        if None not in self.tokens:
            return []
        return list(range(self.stored, self.tokens.index(None) // self.size + 1))


def planned(requests, count):
    running = [(slot, each.wanted()) for slot, each in sorted(requests.items()) if each.wanted()]
    rows, spare = [], count - len(running)
    for slot, blocks in running:
        given = blocks[: 1 + max(spare, 0)]
        rows, spare = rows + [(slot, index) for index in given], spare - len(given) + 1
    return rows[:count]


@pytest.mark.parametrize("kernels", [False, True])
@settings(max_examples=8, deadline=None, derandomize=True)
@given(block=st.sampled_from([1, 4, 6, 32]), seed=st.integers(0, 999))
def test_passes_store_and_denoise_each_block_in_turn(kernels, block, seed):
    rng, table = random.Random(seed), torch.arange(SLOTS * 7 * block).int().view(SLOTS, -1)
    canvas, requests = Canvas(table.to(DEVICE), block, MASK, SLOTS + 3), {}
    with pytest.MonkeyPatch.context() as patch:
        use_kernels(patch, kernels)
        for _ in range(12):
            slot = rng.randrange(1, SLOTS)
            if slot not in requests:
                requests[slot] = Request(slot, block, rng)
                canvas.join([requests[slot].arrival])
            elif rng.random() < 0.3:
                del requests[slot]
                canvas.leave([slot])
            check_pass(canvas, requests, max(1, len(requests) + rng.randint(-1, 3)), rng)


def check_pass(canvas, requests, count, rng):
    rows, block, plan = canvas.lay_out(count), canvas.block, planned(requests, count)
    records, fixed = torch.tensor([-1, 0]).int().repeat(count, block, 1), []
    assert rows.slots.tolist() == [slot for slot, _ in plan] + [0] * (count - len(plan))
    assert not rows.masked[len(plan) :].any()
    for row, (slot, index) in enumerate(plan):
        request, span = requests[slot], range(index * block, index * block + block)
        ids = [request.tokens[at] for at in span]
        assert rows.input_ids[row].tolist() == [MASK if x is None else x for x in ids]
        assert rows.masked[row].tolist() == [x is None for x in ids]
        assert (rows.positions[row].tolist(), rows.lengths[row]) == (list(span), span.stop)
        assert torch.equal(rows.cells[row].int(), canvas.table[slot, span.start : span.stop])
        expected = upload([request.arrival.settings], DEVICE)[0]
        assert torch.equal(rows.settings[row].view(torch.int32), expected.view(torch.int32))
        if not (masks := [place for place, x in enumerate(ids) if x is None]):
            request.stored += 1
            continue
        assert rows.steps[row] == request.step
        places = rng.sample(masks, rng.choice([1, len(masks), rng.randint(1, len(masks))]))
        request.step = request.step + 1 if len(places) < len(masks) else 0
        request.taken += 1
        for place in places:
            token, logprob = rng.randrange(9), rng.randrange(-99, 99)
            request.tokens[span[place]], records[row, place] = token, torch.tensor([token, logprob])
            fixed.append((slot, place, [token, logprob, request.taken]))

    canvas.advance(rows, records.to(DEVICE))
    progress = canvas.progress.cpu()
    for slot, place, words in fixed:
        assert progress[slot, column.HEAD :].view(block, -1)[place].tolist() == words
    for slot, request in requests.items():
        if blocks := request.wanted():
            masks = request.tokens[: (blocks[-1] + 1) * block].count(None)
            head = request.stored, blocks[-1], len(request.tokens) // block, request.step, masks
            assert progress[slot, : column.HEAD].tolist() == [*head, request.taken]


def heads(*rows):
    """Of slots 1 on, from their stored blocks, block, end, step and masks."""
    return np.array([[0] * column.HEAD, *([*row, 0] for row in rows)])


@pytest.mark.parametrize(
    ("known", "flying", "graphs", "expected"),
    [
        ([(0, 5, 9, 0, 4)], [], (), 6),  # a whole prompt
        ([(0, 50, 90, 0, 4)], [], (), 16),
        ([(0, 5, 9, 0, 4)], [], (1, 2, 4, 8), 8),
        ([(0, 5, 9, 0, 4)], [4], (), 2),  # the rest of it
        ([(5, 5, 9, 1, 3)], [1], (), 1),
        ([(5, 5, 9, 3, 1)], [1], (), 2),  # the block is about to end
        ([(8, 8, 9, 3, 1)], [1], (), 0),  # and the request with it
        ([(0, 5, 9, 0, 4)], [6, 1, 1, 1], (), 2),
        ([(0, 5, 9, 0, 4)], [6, 1, 1, 1, 2], (), 1),
        ([(7, 7, 9, 3, 1)], [1, 2, 1, 1, 1], (), 0),
        ([(7, 7, 9, 3, 1)], [1, 1, 1, 1, 1], (), 1),  # one pass only stored
        ([(0, 5, 9, 0, 4)], [], (1, 2), 2),  # a graph beats more rows
        ([(5, 5, 9, 0, 4)] * 3, [3], (1, 2), 3),  # unless it leaves out a request
    ],
)
def test_the_forecast_of_rows(known, flying, graphs, expected):
    forecast = Forecast(len(known) + 1, 4, 16, graphs)
    forecast.allowed[:], forecast.guess[:] = 4, heads(*known)
    for rows in flying:
        forecast.follow(True, rows)
    assert forecast.rows() == expected


def test_the_forecast_learns_how_often_blocks_end_early():
    forecast, before = Forecast(9, 4, 16, ()), heads(*[(5, 5, 9, 0, 4)] * 8)
    forecast.allowed[:], forecast.guess[:] = 4, before
    forecast.follow(True, 8)
    assert forecast.rows() == 8
    after = before.copy()
    after[1:, column.TAKEN] += 1
    after[1:3, column.BLOCK] += 1
    forecast.learn(before, after)
    assert forecast.rows() == 10  # two blocks wait to be stored
    forecast.follow(True, 10)
    assert forecast.rows() == 10  # and two more probably will


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_pass_makes_no_host_sync():
    canvas = Canvas(torch.zeros(SLOTS, 64, dtype=torch.int32, device=DEVICE), 4, MASK, 2)
    canvas.warm_up(1000)
    logits, request = torch.randn(8, 1000, device=DEVICE), Request(1, 4, random.Random(0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        canvas.join([request.arrival])
        for _ in range(20):
            canvas.step(canvas.lay_out(2), logits)
        canvas.leave([2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert canvas.progress[1, column.BLOCK] == len(request.tokens) // 4
