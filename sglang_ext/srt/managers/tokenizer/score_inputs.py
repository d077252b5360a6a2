"""Contexts and continuations, as token ids."""

from functools import cached_property
from typing import Any

import jinja2
import numpy as np

from sglang_ext.protocol import Item, Messages, ScoreRequest
from sglang_ext.srt.compat.api import ChatCompletionRequest, TemplateManager, TokenizerManager


class ItemEncoder:
    def __init__(self, manager: TokenizerManager, templates: TemplateManager) -> None:
        self.manager, self.templates = manager, templates

    def encode(self, item: Item, request: ScoreRequest) -> tuple[np.ndarray, np.ndarray]:
        """The context's ids, never empty, and the continuation's."""
        context, continuation = item.context, item.continuation
        if isinstance(context, str) and context and isinstance(continuation, str) and continuation:
            context, continuation = self._split(context, continuation)
        if isinstance(continuation, str):
            continuation = self._text(continuation, special=False)
        return self.context(context, request), continuation

    def context(self, context: str | np.ndarray | Messages, options: Any = None) -> np.ndarray:
        """Its ids, never empty. Messages take `tools` and `chat_template_kwargs` from `options`."""
        if isinstance(context, str):
            context = self._text(context, special=True) if context else np.zeros(0, np.int64)
        elif isinstance(context, list):
            context = self._chat(context, options)
        return context if len(context) else np.array([self._start_token])

    def _split(self, context: str, continuation: str) -> tuple[np.ndarray, np.ndarray | str]:
        """Encode the two together, so that the boundary falls where the model would put it."""
        stripped = context.rstrip()
        own, whole = (
            self._text(stripped, special=True),
            self._text(context + continuation, special=True),
        )
        if len(whole) > len(own):
            return whole[: len(own)], whole[len(own) :]
        return own, context[len(stripped) :] + continuation

    def _text(self, text: str, special: bool) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=special), np.int64)

    def _chat(self, messages: Messages, request: Any) -> np.ndarray:
        chat = ChatCompletionRequest(
            messages=messages,
            tools=request.tools,
            chat_template_kwargs=request.chat_template_kwargs
            and dict(request.chat_template_kwargs),
        )
        if problem := self._chat_route._validate_request(chat):
            raise ValueError(problem)
        try:
            prompt, _ = self._chat_route._convert_to_internal_request(chat)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template failed: {error}") from error
        if prompt.contains_mm_input():
            raise ValueError("images, video and audio are not supported in a context")
        if prompt.input_ids is None:
            return self._text(prompt.text, special=True)
        return np.array(prompt.input_ids, np.int64)

    @property
    def _tokenizer(self) -> Any:
        if self.manager.tokenizer is None:
            raise ValueError("this server has no tokenizer (--skip-tokenizer-init): send token ids")
        return self.manager.tokenizer

    @cached_property
    def _chat_route(self) -> Any:
        return self._tokenizer and self.manager.serving_chat_class(self.manager, self.templates)

    @cached_property
    def _start_token(self) -> int:
        for source in self.manager.tokenizer, self.manager.model_config.hf_text_config:
            for name in "bos_token_id", "eos_token_id":
                if (token := getattr(source, name, None)) is not None:
                    return int(np.ravel(token)[0])
        raise ValueError("the context is empty, and the model has no BOS or EOS token to stand in")
