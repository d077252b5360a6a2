"""On a route that takes messages: the part of the prompt that belongs to the turn being written."""

from collections.abc import Sequence
from functools import lru_cache
from os.path import commonprefix
from typing import Any

import orjson

from sglang_ext.srt.managers.tokenizer.chats import ChatOptions
from sglang_ext.srt.managers.tokenizer.encoder import ItemEncoder


def prefill(request: Any) -> str | None:
    """Return the text of the assistant's message that the request continues, if any."""
    if not getattr(request, "continue_final_message", False):
        return None
    last = request.messages[-1]
    return last.content if last.role == "assistant" and isinstance(last.content, str) else None


def tokens(prompt: Sequence[int], request: Any, encoder: ItemEncoder) -> Sequence[int]:
    """Return what the template writes after the last message, and the prefill."""
    try:
        header = _header_length(encoder, orjson.dumps(request.chat_template_kwargs))
    except (ValueError, TypeError):  # this template takes no lone question
        return prompt
    length = header + len(encoder.texts.plain(prefill(request) or ""))
    return prompt[max(0, len(prompt) - length) :]


@lru_cache(maxsize=32)
def _header_length(encoder: ItemEncoder, template_kwargs: bytes) -> int:
    """The prompts of two different questions end alike."""
    options = ChatOptions(None, orjson.loads(template_kwargs))
    prompts = (encoder.prompt([{"role": "user", "content": text}], options) for text in "xy")
    return len(commonprefix([ids[::-1].tolist() for ids in prompts]))
