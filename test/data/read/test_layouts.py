"""Rows of data sets, and the items that they stand for."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.templates import CALLS, TOOLS, assistant, user
from trl.data_utils import extract_prompt

from sglang_ext.data.read import Input
from sglang_ext.data.read import items as reading
from sglang_ext.data.read.formats import Reading
from sglang_ext.data.read.layouts import Layout
from sglang_ext.data.rows import Row

Q, A, B = user("q"), assistant("a"), assistant("b")
SYSTEM = {"role": "system", "content": "s"}


def line(row, skip_errors=False, field=(), **layout):
    return Input([], Reading(), Layout(tuple(field), **layout), skip_errors).with_items(
        Row("line 1", row)
    )


def item(context, continuation, **more):
    return ({"context": context} if context else {}) | {"continuation": continuation, **more}


def pair(context, chosen, rejected):
    return {"chosen_score": item(context, chosen), "rejected_score": item(context, rejected)}


@pytest.mark.parametrize(
    ("row", "items"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, pair("q", "a", "b")),
        ({"chosen": "a", "rejected": "b"}, pair(None, "a", "b")),
        ({"Prompt": "q", "CHOSEN": "a", "rejected": "b"}, pair("q", "a", "b")),
        ({"Prompt": "x", "prompt": "q", "chosen": "a", "rejected": "b"}, pair("q", "a", "b")),
        ({"question": "q", "input": "", "chosen": "a", "rejected": "b"}, pair("q", "a", "b")),
        ({"prompt": "q", "chosen": json.dumps([A]), "rejected": repr([B])}, pair([Q], [A], [B])),
        ({"chosen": "It is", "rejected": "It is not"}, pair("It i", "s", "s not")),
        ({"chosen": [Q, A, Q, A], "rejected": [Q, B, Q, A]}, pair([Q], [A, Q, A], [B, Q, A])),
        ({"prompt": [Q], "chosen": [A], "rejected": [B]}, pair([Q], [A], [B])),
        ({"prompt": [Q], "chosen": "a", "rejected": "b"}, pair([Q], [A], [B])),
        ({"prompt": "q", "chosen": [A], "rejected": B}, pair([Q], [A], [B])),
        ({"prompt": [Q], "chosen": [Q, A], "rejected": [Q, B]}, pair([Q], [A], [B])),
        ({"prompt": [Q, A], "chosen": "x", "rejected": "y"}, pair([Q, A], "x", "y")),
        (
            {"prompt": "unused", "chosen": [Q, A, Q, A], "rejected": [Q, A, Q, B], "messages": [Q]},
            pair([Q, A, Q], [A], [B]),
        ),
        (
            {"conversations": [{"from": "human", "value": "q"}], "chosen": "a", "rejected": "b"},
            pair([Q], [A], [B]),
        ),
    ],
)
def test_preference_pairs(row, items):
    assert line(row).items == items


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "t", "messages": [Q, A], "tools": 5, "image": "a.png"}, item(None, "t")),
        ({"context": [Q], "continuation": "a"}, item([Q], "a")),
        ({"prompt": "q", "continuation": "a"}, item("q", "a")),
        ({"prompt": "q", "context": float("nan"), "continuation": "a"}, item("q", "a")),
        ({"prompt": "q", "system": "s", "Text": json.dumps([A])}, item(None, json.dumps([A]))),
        ({"prompt": "q", "completion": '[{"role": "cook"}]'}, item("q", '[{"role": "cook"}]')),
        ({"prompt": "q", "messages": [A]}, item([Q], [A])),
        ({"prompt": "q", "context": "c", "messages": [Q, A]}, item(None, [Q, A])),
        ({"text": None, "prompt": "q", "completion": "a"}, item("q", "a")),
        ({"prompt": [Q], "completion": [A, Q, B]}, item([Q], [A, Q, B])),
        ({"messages": [Q, A], "tools": json.dumps(TOOLS)}, item(None, [Q, A], tools=TOOLS)),
        ({"text": "", "messages": json.dumps([Q, A])}, item(None, [Q, A])),
        ({"messages": [json.dumps(Q), json.dumps(A)]}, item(None, [Q, A])),
        (
            {
                "system": "s",
                "conversations": [
                    {"from": "human", "value": "q"},
                    {"from": "function_call", "value": json.dumps(CALLS[0]["function"])},
                    {"from": "observation", "value": "4"},
                    {"from": "gpt", "value": "a"},
                ],
            },
            item(
                [SYSTEM],
                [
                    Q,
                    {"role": "assistant", "tool_calls": CALLS},
                    {"role": "tool", "content": "4"},
                    A,
                ],
            ),
        ),
    ],
)
def test_rows_of_one_item(row, expected):
    assert line(row).items == {"score": expected}


@given(st.lists(st.text("ab ", max_size=6), min_size=2, max_size=2))
def test_a_pair_with_no_prompt_is_split_as_in_trl(texts):
    row = {"chosen": f"Q{texts[0]}.", "rejected": f"Q{texts[1]}!"}
    assert line(row).items == pair(*extract_prompt(row).values())


def test_flags_choose_and_name():
    row = {"prompt": "q", "chosen": "a", "rejected": "b", "topic": "t", "score": 0.5}
    assert "--score-field" in line(row, field=["chosen"]).error
    assert line(row, field=["chosen"], context_field="", score_field="x").items == {
        "x": item(None, "a")
    }
    found = line(row, field=["chosen"], score_field="ref")
    assert (found.items, found.fields, found.error) == ({"ref": item("q", "a")}, row, None)
    assert line(row, field=["chosen", "rejected"]).items == pair("q", "a", "b")
    assert list(line(row, score_field="ref").items) == ["chosen_ref", "rejected_ref"]
    assert line(row, context_field="topic").items == pair("t", "a", "b")
    assert 'no "question"' in line(row, context_field="question").error
    whole = {"chosen": [Q, A, Q, A], "rejected": [Q, B]}
    assert line(whole, scored_turns="all").items == pair(None, *whole.values())


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": None}, "rejected: must be text"),
        ({"prompt": [1, 2], "completion": [A]}, "messages need a context of messages"),
        ({"messages": [Q, A], "tools": "add"}, "tools: is text that is not JSON"),
        ({"context": "c", "prompt": "q", "completion": "a"}, 'both "context" and "prompt"'),
        ({"instruction": "i", "input": "x", "chosen": "a", "rejected": "b"}, "has both"),
        ({"prompt": "q", "completion": json.dumps([A])[:-1]}, "looks like chat messages"),
        ({"messages": "hello"}, "messages: must be chat messages"),
        ({"messages": [user([{"type": "image"}]), A]}, "more places for an image"),
        ({"messages": [user("<image>"), A], "images": ["a", "b"]}, "more images"),
    ],
)
def test_a_bad_row_is_named(row, words):
    assert words in line(row).error


@pytest.mark.parametrize(
    ("row", "items"),
    [
        ({"messages": [Q, A]}, {"score": item([SYSTEM], [Q, A])}),
        ({"prompt": [Q], "chosen": "a", "rejected": "b"}, pair([SYSTEM, Q], [A], [B])),
        ({"chosen": [Q, A], "rejected": [Q, B]}, pair([SYSTEM, Q], [A], [B])),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, pair([SYSTEM, Q], [A], [B])),
        ({"context": [Q], "continuation": "a"}, {"score": item([SYSTEM, Q], "a")}),
    ],
)
def test_a_system_column_opens_any_conversation(row, items):
    assert line(row | {"system": "s"}).items == items
    for missing in None, "", float("nan"):
        assert line(row | {"system": missing}).items == line(row).items != items


def test_a_conversation_keeps_its_own_system_turn():
    own = [SYSTEM, Q, A]
    assert line({"system": "other", "messages": own}).items == {"score": item(None, own)}


def test_a_column_for_errors_is_ours_only_beside_a_result():
    own = {"text": "a", "score_error": "mine"}
    assert (line(own).fields, line(own).error) == (own, None)
    assert 'would replace its own "score_error"' in line(own, skip_errors=True).error
    earlier = line(own | {"score": None}, skip_errors=True)
    assert (earlier.fields, earlier.error) == ({"text": "a"}, None)


@given(
    st.dictionaries(
        st.sampled_from(
            ["id", "text", "Prompt", "prompt", "context", "completion", "chosen", "rejected",
             "question", "system", "negative_context", "tools", "images", "continuation"]
        ),
        st.sampled_from(["a", "a b", " a c", "é", "", " ", "\ud800", json.dumps([A]), None, 5]),
    ),
    st.sampled_from([(), ("chosen",), ("chosen", "rejected")]),
)  # fmt: skip
@settings(max_examples=2000)
def test_plain_text_is_read_as_any_row_is(row, field):
    layout = Layout(field)
    if plain := reading.of_plain_text(row, layout):
        choice = layout.choose(known := layout.known(row))
        assert plain == (choice.columns, reading.items(known, choice, layout))
    assert reading.of_plain_text({"id": 1, "Prompt": "q", "chosen": "a", "rejected": "b"}, layout)


def choices(context, *texts):
    return {"choice_score": ({"context": context} if context else {}) | {"choices": list(texts)}}


@pytest.mark.parametrize(
    ("row", "layout", "items"),
    [
        ({"q": "x", "text": "a"}, {"template": "{{ q }}:"}, {"score": item("x:", "a")}),
        ({"prompt": "q", "completion": "a"}, {"template": ""}, {"score": item(None, "a")}),
        (
            {"a b": "x", "completion": "a", "system": "s"},
            {"template": "{{ row['a b'] }}"},
            {"score": item("x", "a")},
        ),
        ({"chosen": "ab", "rejected": "ac"}, {"template": "q"}, pair("q", "ab", "ac")),
        (
            {"x": None, "text": "a"},
            {"template": "{% if x %}{{ x }}{% endif %}q"},
            {"score": item("q", "a")},
        ),
        (
            {"x": json.dumps([Q]), "text": "a"},
            {"template": "{{ x }}"},
            {"score": item(json.dumps([Q]), "a")},
        ),
        (
            {"prompt": "q", "completion": "a", "system": "s"},
            {"chat": True},
            {"score": item([SYSTEM, Q], "a")},
        ),
        ({"question": "q"}, {"choices": ' a,"b,c"'}, choices("q", " a", "b,c")),
        ({"text": "q"}, {"choices": ["a"], "chat": True}, choices([Q], "a")),
        ({"messages": [Q]}, {"choices": "a,b"}, choices([Q], "a", "b")),
        ({"prompt": "q", "x": '["a", "b"]'}, {"choices_field": "x"}, choices("q", "a", "b")),
        ({"X": "['a', 'b']"}, {"choices_field": "x", "template": ""}, choices(None, "a", "b")),
    ],
)
def test_templates_chat_and_choices(row, layout, items):
    found = line(row, **layout)
    assert (found.error, found.items) == (None, items)


@given(st.text("{}%#\"' x7*\n", max_size=20))
def test_a_cells_text_stays_text(cell):
    found = line({"x": cell, "text": "a"}, template="<{{ x }}>")
    assert found.items["score"]["context"] == f"<{cell}>"


@pytest.mark.parametrize(
    ("row", "layout", "cause"),
    [
        ({"text": "a"}, {"template": "{{ q }}"}, "'q' is undefined; the columns are: text"),
        ({"text": "a", "q": None}, {"template": "{{ q }}"}, "would write a null"),
        ({"text": "a"}, {"template": "{{ text.__class__.__mro__ }}"}, "unsafe"),
        ({"text": "a"}, {"template": "{{ 1 / 0 }}"}, "division by zero"),
        ({"text": "a"}, {"chat": True}, "--chat needs a context"),
        ({"id": 1}, {"choices": "a,b"}, "has no context for its choices"),
        ({"prompt": "q"}, {"choices_field": "x"}, 'has no "x"'),
        ({"prompt": "q", "x": [1, 2]}, {"choices_field": "x"}, "must be a list of texts"),
        ({"prompt": "q", "x": "['a' 'b']"}, {"choices_field": "x"}, "must be a list of texts"),
    ],
)
def test_a_row_that_fits_no_template_or_choices(row, layout, cause):
    assert cause in line(row, **layout).error


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"template": "judge.jinja"}, "no file is named"),
        ({"template": "{{ a"}, "--template: line 1"),
        ({"template": "a", "context_field": "b"}, "at most one"),
        ({"choices": "a,,b"}, "none of them empty"),
        ({"choices": "a", "field": "b"}, "at most one"),
    ],
)
def test_options_that_fit_no_row(layout, cause):
    with pytest.raises(ValueError, match=cause):
        Layout(**layout)


@pytest.mark.parametrize("end", ["", "\n", "\r\n\r\n", "\n  \n\t\n"])
def test_a_template_file_ends_with_its_last_text(tmp_path, end):
    (path := tmp_path / "t.jinja").write_bytes(f"{{{{ q }}}}\n\nA: {end}".encode())
    found = line({"q": "x", "text": "a"}, template=str(path))
    assert found.items == {"score": item("x\n\nA: ", "a")}
    path.write_text(end)
    with pytest.raises(ValueError, match="is empty"):
        line({"text": "a"}, template=str(path))
