"""Documents into windows, items into calls, and tokens into characters."""

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.utils import get_rolling_token_windows
from support.harness import GPT2

from sglang_ext.api import calls
from sglang_ext.cli.pieces import Pieces
from sglang_ext.cli.stride import spans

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


@given(
    sizes=st.lists(st.tuples(st.integers(1, 3_000_000), st.integers(1, 2000)), max_size=4),
    width=st.sampled_from([1, 21, 1025]),
)
def test_calls_keep_the_order_and_stay_below_a_servers_limits(sizes, width):
    items = [size for size, count in sizes for _ in range(count)]
    found = list(calls.split(items, int, width))
    assert [item for call in found for item in call] == items
    for call in (call for call in found if len(call) > 1):
        assert len(call) <= 4096 and sum(call) <= 2e6 and sum(call) * width <= 16e6


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def tokenizer(request):
    """GPT-2's, and one that drops a first space and spells in bytes, as Llama 2's does."""
    if request.param == "byte level":
        return transformers.AutoTokenizer.from_pretrained(GPT2).backend_tokenizer
    words = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({w: i for i, w in enumerate(words)}, [], byte_fallback=True)
    built, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    built.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    built.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return built


@given(text=st.text("ab \nの日本語я😀é\ufffd", max_size=30))
def test_the_pieces_spell_the_text(tokenizer, text):
    ids = tokenizer.encode(text).ids
    pieces = Pieces(tokenizer.decode_batch, tokenizer.encode("a").ids)
    pieces.learn([ids], [])
    found = list(pieces.split(ids))
    assert "".join(piece for _, piece in found) == text
    assert [position for run, _ in found for position in run] == list(range(len(ids)))
