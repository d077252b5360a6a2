"""TurnFinder in every template that TRL ships, against transformers' assistant mask."""

import contextlib
import re

import pytest
from support.templates import CALLS, TRL_TEMPLATES, assistant, user
from transformers.utils.chat_template_utils import render_jinja_template

from sglang_ext.tokenization.turns import TurnFinder

NAMES = sorted(path.name[:-15] for path in TRL_TEMPLATES.glob("*_training.jinja"))
THOUGHTS = {"reasoning_content": "A-thought", "thinking": "A-thought"}
CALL = assistant("", tool_calls=[CALLS[0] | {"id": "abcdefghi"}])
ANSWER = {"role": "tool", "name": "add", "tool_call_id": "abcdefghi", "content": "U-4"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number"}}}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": SCHEMA}}
]
CHATS = {
    "two answers": [{"role": "system", "content": "U-0"}, user("U-1"), assistant("<b>A-1"),
                    user("U-2"), assistant("A-2")],
    "thoughts": [user("U-1"), assistant("A-1", **THOUGHTS),
                 user("U-2"), assistant("A-2", **THOUGHTS)],
    "the user last": [user("U-1"), assistant("A-1"), user("U-2")],
    "a call last": [user("U-1"), CALL],
    "tools": [user("U-1"), CALL, ANSWER, assistant("A-1"), user("U-3"), assistant("A-2")],
}  # fmt: skip
# These write a message's thought although thinking is off. We score it, and TRL's variant does not.
UNASKED_THOUGHTS = {("laguna", "thoughts"), ("laguna_v2", "thoughts")}


def rendered(messages, **keywords):
    try:
        return render_jinja_template([messages], bos_token="<s>", eos_token="</s>", **keywords)
    except Exception as error:
        raise ValueError(error) from error


def found_in(template, messages, tools):
    """The text, and each answer's spans."""

    def render(messages, prompted, chat_template=template, **own):
        options = {"chat_template": chat_template, "add_generation_prompt": prompted}
        return rendered(messages, tools=tools, **options, **own)[0][0]

    turns = TurnFinder(messages, render, template)
    answers = (index for index, turn in enumerate(messages) if turn["role"] == "assistant")
    return turns.text + turns.ending, list(map(turns.spans, answers))


def scored(text, spans):
    return "".join(text[start:stop] for start, stop in spans)


@pytest.mark.parametrize("name", NAMES)
def test_the_scored_text_is_a_trainers(name):
    """TRL trains with a variant that marks the answers. A server has it, or the model's own."""
    marked, own = ((TRL_TEMPLATES / f"{name}{end}.jinja").read_text() for end in ("_training", ""))
    own = re.sub(
        r"(\{%-? *)(end)?generation", lambda m: m[1] + ("endif" if m[2] else "if true"), own
    )
    compared = 0
    for kind, messages in CHATS.items():
        tools = TOOLS if CALL in messages else None
        for template in marked, own:
            with contextlib.suppress(ValueError):  # not every model takes tools, or a system turn
                options = {"chat_template": marked, "return_assistant_tokens_mask": True}
                [expected], [mask] = rendered(messages, tools=tools, **options)
                text, spans = found_in(template, messages, tools)
                assert all(spans), kind
                # Some variants write another text, such as one that keeps earlier thoughts.
                if expected.startswith(text.rstrip()) and (name, kind) not in UNASKED_THOUGHTS:
                    assert scored(text, sum(spans, [])) == scored(expected, mask), kind  # noqa: RUF017
                    compared += 1
    assert compared >= 2 or name == "llava_next"  # it takes only lists of parts


def test_no_template_leads_to_a_wrong_turn():
    """A turn holds its own text, and no other message's, also in templates with no variant."""
    found = lost = 0
    for path in TRL_TEMPLATES.glob("*.jinja"):
        for messages in CHATS.values() if "training" not in path.name else ():
            with contextlib.suppress(ValueError):
                text, turns = found_in(
                    path.read_text(), messages, TOOLS if CALL in messages else None
                )
                found, lost = found + all(turns), lost + (not all(turns))
                answers = [m["content"] for m in messages if m["role"] == "assistant"]
                for spans, answer in zip(turns, answers, strict=True):
                    if spans and answer in text:
                        assert answer in scored(text, spans), path.name
                        assert "U-" not in scored(text, spans), path.name
    assert found > 500 and not lost
