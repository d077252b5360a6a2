"""The join of two texts, and the turns of a conversation, on each kind of tokenizer."""

from types import SimpleNamespace

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.checkpoints import llama2_tokenizer
from support.harness import GPT2
from support.templates import assistant, template, user

from sglang_ext.api.scoring import parse_item, parse_request
from sglang_ext.srt.managers.tokenizer.chats import Chats
from sglang_ext.srt.managers.tokenizer.encoder import ItemEncoder
from sglang_ext.tokenization import joins

WORDS = ["Paris", "Answer", " is", "ab", "a", " ", "  ", "\n", '["', '"]', "]\n", ": ", ".", "42"]
TEXTS = st.lists(st.sampled_from([*WORDS, "é", "日本", "😀"]), min_size=2, max_size=8).map("".join)
LOADERS = {
    "byte level": lambda: transformers.AutoTokenizer.from_pretrained(GPT2),
    "SentencePiece": lambda: llama2_tokenizer(legacy=False),
    "legacy SentencePiece": llama2_tokenizer,
    "appends EOS": lambda: transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"),
    "appends EOS, in Python": transformers.ByT5Tokenizer,
}


@pytest.fixture(scope="module", params=LOADERS)
def tokenizer(request):
    return LOADERS[request.param]()


def split(tokenizer, context, continuation):
    config = SimpleNamespace(hf_text_config=0, context_len=1024)
    encoder = ItemEncoder(SimpleNamespace(tokenizer=tokenizer, model_config=config), None)
    item = {"context": context, "continuation": continuation}
    request = parse_request({"items": [item]})
    runs, _ = encoder.encode(*parse_item(item), request)
    assert encoder.with_cache([item]).encode(*parse_item(item), request) == (runs, None)
    return tuple(run.tolist() for run in runs)


def spelled(tokenizer, ids):
    """As they read after a word."""
    word = tokenizer.encode("a", add_special_tokens=False)
    return tokenizer.decode(word + ids, clean_up_tokenization_spaces=False)[1:]


@settings(max_examples=400)
@given(text=TEXTS, share=st.floats(0, 1))
@example('x = ["]\n', 0.8)
@example("Answer: yes", 0.25)
@example("Paris.", 0.3)
@example("The capital of France is Paris", 0.82)
def test_the_scored_tokens_spell_the_continuation(tokenizer, text, share):
    is_t5 = tokenizer.name_or_path.endswith("t5-small")
    if is_t5:  # it knows few characters, and one kind of white space
        text = " ".join(text.encode("ascii", "ignore").decode().split())
    cut = 1 + int(share * (len(text) - 2))
    context, continuation = text[:cut], text[cut:]
    if not (kept := context.rstrip()) or not continuation:
        return
    before, scored = split(tokenizer, context, continuation)
    assert spelled(tokenizer, scored) == text[len(kept) :]
    has_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    assert before == [tokenizer.bos_token_id] * has_bos + tokenizer.encode(
        kept, add_special_tokens=False
    ) or spelled(tokenizer, before[has_bos:]) in (kept, " " + kept)
    assert tokenizer.eos_token_id not in before + scored

    # Where cutting the texts' own encoding at the context's length is right, that is the answer.
    whole, length = tokenizer.encode(text), len(tokenizer.encode(kept))
    if spelled(tokenizer, whole[length:]) == text[len(kept) :]:
        assert (before, scored) == (whole[:length], whole[length:])


def test_the_tokens_of_a_span(tokenizer):
    """Python tokenizers give no offsets, and a character may take several tokens."""
    messages = [user("Paris"), assistant("is a"), user("a"), assistant("Answer")]
    text = tokenizer.apply_chat_template(messages, chat_template=template("plain"), tokenize=False)
    ids, tokens_of = Chats(None, None, tokenizer)._encode(text)
    start = text.index("is a")
    span = tokens_of(start, start + len("is a</s>"))
    assert spelled(tokenizer, ids[span.start : span.stop]).replace(" ", "") == "isa</s>"


@pytest.mark.parametrize("unit", ["Paris is  a b.\n\n", "ab" * 200 + " ", "é日本"])
def test_a_long_text_gets_the_tokens_of_the_whole(tokenizer, unit, monkeypatch):
    monkeypatch.setattr(joins, "_BATCH_CHARACTERS", 1001)
    monkeypatch.setattr(joins, "_OVERLAP", 64)
    text = unit * (9000 // len(unit))
    assert joins.TextEncoder(tokenizer).plain(text) == tokenizer.encode(
        text, add_special_tokens=False
    )
