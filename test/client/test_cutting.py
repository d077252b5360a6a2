"""Documents into windows, and items into calls."""

from hypothesis import example, given
from hypothesis import strategies as st
from lm_eval.utils import get_rolling_token_windows

from sglang_ext.client import batching
from sglang_ext.client.windows import spans

SHAPES = st.integers(1, 9).flatmap(lambda w: st.tuples(st.just(w), st.integers(1, w)))


@given(length=st.integers(1, 40), shape=SHAPES)
def test_a_document_has_the_windows_of_lm_eval(length, shape):
    (window, stride), ids = shape, list(range(length + 1))
    ours = [(ids[a : c - 1], ids[b:c]) for a, b, c in spans(1, len(ids), window, stride)]
    assert ours == list(get_rolling_token_windows(ids[1:], 0, window, window - stride + 1))


@given(context=st.integers(1, 20), length=st.integers(1, 40), shape=SHAPES)
def test_each_token_is_scored_once_in_a_full_window(context, length, shape):
    window, stride = shape
    found = list(spans(context, context + length, window, stride))
    scored = [token for _, start, stop in found for token in range(start, stop)]
    assert scored == list(range(context, context + length))
    assert all(a < b and c - a == min(c, window + 1) for a, b, c in found)


SIZES = st.integers(1, 3_000_000) | st.integers(1, 50)


@given(
    sizes=st.lists(st.tuples(SIZES, st.integers(1, 2000)), max_size=4),
    width=st.sampled_from([1, 21, 1025]),
)
@example(sizes=[(1, 3000)], width=1)
def test_calls_keep_the_order_and_stay_within_their_limits(sizes, width):
    items = [size for size, count in sizes for _ in range(count)]
    found = list(batching.split(items, int, width))
    assert [item for call in found for item in call] == items
    for call in (call for call in found if len(call) > 1):
        assert len(call) <= 512 and sum(call) <= 2**20 and sum(call) * width <= 2**23


def test_calls_double_up_to_512_items():
    sizes = [len(call) for call in batching.split([1] * 1600, int)]
    assert sizes == [8, 16, 32, 64, 128, 256, 512, 512, 72]
