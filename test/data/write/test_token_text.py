"""Tokens into characters, for the page."""

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.harness import GPT2

from sglang_ext.data.write.token_text import TokenTexts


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
    pieces = TokenTexts(tokenizer.decode_batch, tokenizer.encode("a").ids)
    pieces.learn([ids], [])
    found = list(pieces.split(ids))
    assert "".join(piece for _, piece in found) == text
    assert [position for run, _ in found for position in run] == list(range(len(ids)))
