"""Records that requests read from tapes when they like, against a list kept token by token."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ext.srt.managers.tape import OutputRecords, Tape


@settings(max_examples=200)
@given(st.data(), st.sampled_from([None, np.array([0, 2])]))
def test_a_request_gets_the_records_of_the_tokens_that_it_kept(data, columns):
    own = slice(None) if columns is None else columns
    output = OutputRecords(4 * (3 if columns is None else 2), 1.0)
    kept, serial = [], itertools.count()
    for width in data.draw(st.lists(st.sampled_from([1, 3]), min_size=1, max_size=4)):
        tape, row = Tape(2, width, 3, pinned=False), data.draw(st.integers(0, 1))
        output.follow(tape, row, columns)
        for step in range(data.draw(st.integers(1, 5))):
            tape.array[step].flat = list(itertools.islice(serial, 6 * width))
            tape.positions.append([len(kept) if other == row else 99 for other in range(2)])
            count = data.draw(st.sampled_from([width, width, 1, 0]))
            kept += [record[own].tobytes() for record in tape.array[step, row, :count]]
            if data.draw(st.booleans()):
                due = b"".join(kept[output.sent :])
                assert output.data[: len(due)] == due
                del output.data[: len(due)]
                output.sent = len(kept)
    assert output.data.startswith(b"".join(kept[output.sent :]))


def test_a_step_of_any_size_has_a_tape():
    assert Tape(300, 4, 2053, pinned=False).buffer.shape == (1, 300, 4, 2053)
