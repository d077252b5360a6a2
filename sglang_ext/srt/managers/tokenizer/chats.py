"""Chat messages as token ids, through the model's template."""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import jinja2

from sglang_ext.api.scoring import Messages
from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import GenerateReqInput, TokenizerManager
from sglang_ext.tokenization.joins import Ids
from sglang_ext.tokenization.messages import fitted
from sglang_ext.tokenization.turns import Render, TurnFinder

_ROLES = "system", "developer", "user", "assistant", "tool", "function", "ipython"
_TEXT_PARTS, _IMAGE_PARTS = ("text", "input_text"), ("image_url", "input_image")
_END = "\U000f0000"  # a private character, which marks where a turn breaks off


class ChatOptions(NamedTuple):
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class Conversation(NamedTuple):
    ids: Ids
    turns: list[tuple[int, range]]  # each scored run of positions, with its message
    images: list[Any]
    last_image: int  # the message that holds it


class Chats:
    def __init__(
        self, manager: TokenizerManager, templates: api.TemplateManager, tokenizer: Any
    ) -> None:
        self.manager, self.templates, self.tokenizer = manager, templates, tokenizer

    def prompt(self, messages: Messages, options: ChatOptions) -> GenerateReqInput:
        """Return the request that the chat route would make."""
        chat = self._checked(messages, options)
        try:
            prompt, _ = self._route._convert_to_internal_request(chat)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template failed: {error}") from error
        if prompt.video_data or prompt.audio_data:
            raise ValueError("video and audio are not supported in scoring")
        return prompt

    def unfinished(self, messages: Messages, options: ChatOptions) -> tuple[str, str, list[Any]]:
        """Return the text up to where the last message breaks off, its white space, and the images.

        The white space at that message's end comes apart, since a template may trim it.
        """
        (plain, images), render = self._plain(messages), self._renderer(options)
        plain[-1]["content"] = plain[-1].get("content") or ""
        plain = fitted(plain, render)
        if plain[-1].get("tool_calls"):
            raise ValueError("an assistant message with tool calls cannot be continued")
        holder, key = plain[-1], "content"
        if isinstance(holder[key], list):
            if not holder[key] or "text" not in holder[key][-1]:
                holder[key].append({"type": "text", "text": ""})
            holder, key = holder[key][-1], "text"
        written, kept = holder[key], holder[key].rstrip()
        holder[key] = kept + _END
        text, found, _ = render(plain, False).rpartition(_END)
        if not found:
            raise ValueError("the last turn cannot be located in the chat template's text")
        return text, written[len(kept) :], [image for _, image in images]

    def conversation(
        self, messages: Messages, scored: list[int], options: ChatOptions
    ) -> Conversation:
        """The template sees messages and tools as a trainer would hand them over.

        The chat route would drop keys that it does not know, and add some of its own.
        """
        (plain, images), render = self._plain(messages), self._renderer(options)
        own = (options.chat_template_kwargs or {}).get("chat_template")
        own = own or self._route.default_chat_template_kwargs.get("chat_template")
        template = self.tokenizer.get_chat_template(own, options.tools)
        turns = TurnFinder(fitted(plain, render), render, template)
        ids, tokens_of = self._encode(turns.text + turns.ending * (len(plain) - 1 in scored))
        found, stop = [], 1  # the first token has nothing to be predicted from
        for index in scored:
            runs = [tokens_of(*span) for span in turns.spans(index)]
            if not runs or not all(runs) or runs[-1].stop <= stop:
                raise ValueError(
                    f"the assistant turn of message {index} cannot be located in the chat "
                    "template's text"
                )
            for run in runs:
                found.append((index, range(max(stop, run.start), stop := run.stop)))
        if {index for index, _ in images}.intersection(scored):
            raise ValueError("a scored turn cannot hold an image")
        return Conversation(ids, found, [i for _, i in images], images[-1][0] if images else -1)

    def _encode(self, text: str) -> tuple[Ids, Callable[[int, int], range]]:
        """Return the ids, and a function that gives the tokens which hold a span of characters."""
        if not getattr(self.tokenizer, "is_fast", False):

            def encode(stop: int) -> Ids:
                return self.tokenizer.encode(text[:stop], add_special_tokens=False)

            ids = encode(len(text))
            return ids, lambda a, b: range(len(commonprefix([encode(a), ids])), len(encode(b)))
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ends = [end for _, end in encoded["offset_mapping"]]

        def tokens_of(start: int, stop: int) -> range:
            last = min(bisect_left(ends, stop), len(ends) - 1)
            return range(bisect_right(ends, start), bisect_right(ends, ends[last]))

        return encoded["input_ids"], tokens_of

    def _renderer(self, options: ChatOptions) -> Render:
        route = self._route
        if (
            self.templates.chat_template_name
            or self.templates.python_chat_template
            or route.chat_encoding_spec
            or route._prompt_text_round_trip_is_lossy
            or not self.tokenizer.chat_template
        ):
            raise ValueError(
                "assistant turns need a Jinja chat template, and this server uses none: "
                "see --chat-template"
            )
        # SGLang decides whether a request may bring a template of its own.
        self._checked([{"role": "user", "content": ""}], options._replace(tools=None))
        keywords = route.default_chat_template_kwargs | (options.chat_template_kwargs or {})

        def render(messages: Messages, prompted: bool, **own: Any) -> str:
            try:
                return self.tokenizer.apply_chat_template(
                    messages, tools=options.tools or None, add_generation_prompt=prompted,
                    continue_final_message=False, tokenize=False, **keywords | own,
                )  # fmt: skip
            except Exception as error:  # a template is a program, and may raise anything
                raise ValueError(f"the chat template failed: {error}") from error

        return render

    def _plain(self, messages: Messages) -> tuple[Messages, list[tuple[int, Any]]]:
        """Return the messages as the template reads them, and each image with its message."""
        plain, images = [], []
        form = self.templates.jinja_template_content_format
        for index, message in enumerate(copy.deepcopy(messages)):
            own: list[Any] = []
            try:
                expected = _count_images(message)
                if isinstance(message.get("content"), list):
                    parts = api.process_content_for_template_format(message, form, own, [], [], [])
                    message["content"] = api.normalize_tool_content(
                        message["role"], parts["content"]
                    )
            except ValueError as error:
                raise ValueError(f"message {index}: {error}") from error
            if len(own) != expected:
                raise ValueError(f"message {index}: this model's chat template takes no images")
            plain.append(message)
            images += [(index, image) for image in own]
        return plain, images

    def _checked(self, messages: Messages, options: ChatOptions) -> api.ChatCompletionRequest:
        chat = api.ChatCompletionRequest(
            messages=messages,
            tools=options.tools,
            chat_template_kwargs=copy.copy(options.chat_template_kwargs),
        )
        if problem := self._route._validate_request(chat):
            raise ValueError(problem)
        return chat

    @cached_property
    def _route(self) -> Any:
        return self.manager.serving_chat_class(self.manager, self.templates)


def _count_images(message: dict[str, Any]) -> int:
    """Refuses what SGLang or a template would silently leave out."""
    if message.get("role") not in _ROLES:
        raise ValueError(f"the role must be one of {', '.join(_ROLES)}")
    if isinstance(parts := message.get("content"), str | None):
        return 0
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise ValueError("the content must be text, or a list of parts")
    for part in parts:
        image = part.get("image_url")
        url = image.get("url") if isinstance(image, dict) else image
        value = part.get("text") if part.get("type") in _TEXT_PARTS else url
        if part.get("type") not in _TEXT_PARTS + _IMAGE_PARTS or not isinstance(value, str):
            raise ValueError('a part must be a "text" or an "image_url", as on the chat route')
    return sum(part["type"] in _IMAGE_PARTS for part in parts)
