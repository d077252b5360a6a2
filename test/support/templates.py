"""Chat templates that are hard to find turns in, and transformers' account of those turns.

`GEN` and `END` enclose what a trainer scores. The server gets each template without them.
"""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"

_SKELETON = (
    "{{ bos_token }}{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}assistant:{{ '\\n' }}GEN TURN END"
    "{% else %}{{ m.role }}:\n{{ m.content }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '\\n' }}PROMPT{% endif %}"
)
_LATEST = "{% if 'user' not in messages[loop.index:] | map(attribute='role') | list %}"
_REWRITTEN = (
    _LATEST + "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}</s>"
)
_CALLS = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}"


def _template(turn, prompt=""):
    return _SKELETON.replace(" TURN ", turn).replace("PROMPT", prompt)


MARKED = {
    "plain": _template("{{ m.content }}" + _CALLS + "</s>"),
    "trims": _template("{{ m.content | trim }}" + _CALLS + "</s>"),
    "rewrites": _template(_REWRITTEN.replace("</s>", _CALLS + "</s>")),
    "opens the thought": _template(_REWRITTEN, "<think>").replace(
        "GEN" + _LATEST + "<think>", _LATEST + "<think>{% endif %}GEN" + _LATEST
    ),
    "ends the last turn its own way": _template(
        "{{ m.content }}{{ '<unk>' if loop.last and not add_generation_prompt else '</s>' }}"
    ),
    "leaves the last turn open": _template(
        "{{ m.content }}{{ '</s>' if add_generation_prompt or not loop.last }}"
    ),
}


def template(name):
    return MARKED[name].replace("GEN", "").replace("END", "")


def trained_on(tokenizer, name, messages, **keywords):
    """The ids of a conversation, and the positions in its assistant mask."""
    marked = MARKED[name].replace("GEN", "{% generation %}").replace("END", "{% endgeneration %}")
    encoded = tokenizer.apply_chat_template(
        messages, chat_template=marked, return_assistant_tokens_mask=True, **keywords
    )
    return encoded["input_ids"], np.flatnonzero(encoded["assistant_masks"])


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 2}}}]
