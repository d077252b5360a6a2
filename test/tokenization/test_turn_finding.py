"""TurnFinder in the templates of real models, against the masks of TRL's training templates."""

import contextlib
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.templates import CALLS, assistant, user
from transformers.utils.chat_template_utils import render_jinja_template

from sglang_ext.tokenization.turns import TurnFinder

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
THOUGHTS = {"reasoning_content": "A-thought", "thinking": "A-thought"}
CHATS = [
    [user("U-1"), assistant("<b>A-1"), user("U-2"), assistant("A-2")],
    [user("U-1"), assistant("A-1", **THOUGHTS), user("U-2"), assistant("A-2", **THOUGHTS)],
    [user("U-1"), assistant("", tool_calls=CALLS),
     {"role": "tool", "name": "add", "content": "U-2"},
     assistant("A-1"), user("U-3"), assistant("A-2")],
]  # fmt: skip


def rendered(messages, **keywords):
    try:
        return render_jinja_template([messages], bos_token="<s>", eos_token="</s>", **keywords)
    except Exception as error:
        raise ValueError(error) from error


def turns_of(template, messages):
    def render(messages, prompted, chat_template=template, **own):
        options = {"chat_template": chat_template, "add_generation_prompt": prompted}
        return rendered(messages, **options, **own)[0][0]

    turns = TurnFinder(messages, render, template)
    return turns.text, [turns.span(i) for i, m in enumerate(messages) if m["role"] == "assistant"]


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "llama3_1", "deepseekv3", "gemma3", "smollm2", "glm4moe"]
)
def test_the_spans_are_trls(name):
    template, compared = (FOLDER / f"{name}_training.jinja").read_text(), 0
    for messages in CHATS:
        with contextlib.suppress(ValueError):  # not every model takes tools
            _, [spans] = rendered(messages, chat_template=template, return_assistant_tokens_mask=1)
            assert turns_of(template, messages)[1] == spans
            compared += 1
    assert compared >= 2


def test_no_template_leads_to_a_wrong_turn():
    """A turn that is found holds its own text, and no other message's. Few are not found."""
    found = lost = 0
    for path in FOLDER.glob("*.jinja"):
        for messages in CHATS:
            with contextlib.suppress(ValueError):
                text, spans = turns_of(path.read_text(), messages)
                lost += None in spans
                found += None not in spans
                answers = [m["content"] for m in messages if m["role"] == "assistant"]
                for span, answer in zip(spans, answers, strict=True):
                    if span and answer in text:
                        assert answer in text[slice(*span)], path.name
                        assert "U-" not in text[slice(*span)], path.name
    assert found > 300 and lost < found / 15
