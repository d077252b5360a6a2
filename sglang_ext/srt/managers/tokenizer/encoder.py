"""A scoring item, or a prompt, as token ids."""

import copy
from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sglang_ext.api import limits
from sglang_ext.api.errors import Code, ItemError
from sglang_ext.api.limits import MAX_TEXT_BYTES
from sglang_ext.api.scoring import Item, Messages, Part, ScoreRequest, TokenIds
from sglang_ext.srt.compat.api import TemplateManager, TokenizerManager
from sglang_ext.srt.managers.tokenizer.chats import ChatOptions, Chats
from sglang_ext.tokenization.joins import TextEncoder

# Finding the turns renders the messages before each, so its cost grows with their square.
MAX_MESSAGES = 1024
# Tokenizing takes some 300 bytes of memory for each of a text's. No real text that fits the window
# has more bytes than this for each token, and a short one is not worth refusing.
_BYTES_PER_TOKEN, _ALWAYS_TOKENIZED = 16, 2**20
_MOST_CHAT_BYTES = 2**21  # under `tokenize_only`
_NO_CHAT, _NOT_IDS = ChatOptions(), (str, list)

# An item's ids in an even number of runs: one of context, one that is scored, and so on.
Runs = Sequence[TokenIds]


class Images(NamedTuple):
    data: list[Any]
    end: int  # their placeholders, which are not expanded yet, lie before this token
    as_ids: bool = False  # the context was given as ids


class Context(NamedTuple):
    """Final ids, or a text whose last tokens still depend on the continuation."""

    value: str | TokenIds
    moved: str = ""  # white space that goes to the continuation
    images: list[Any] | None = None
    templated: bool = False  # it has its special tokens already


class ItemEncoder:
    """A tokenizer manager holds it as `ext_encoder`."""

    def __init__(self, manager: TokenizerManager, templates: TemplateManager) -> None:
        self.manager, self.templates, config = manager, templates, manager.model_config
        self.most_bytes = max(_ALWAYS_TOKENIZED, _BYTES_PER_TOKEN * config.context_len)

    def with_cache(self, items: list[Any]) -> "ItemEncoder":
        """Return a copy that has tokenized the items' pairs of texts in bulk, up to a limit."""
        texts, total = [], 0
        for item in items if self.manager.tokenizer is not None else ():
            if type(item) is dict and type(continuation := item.get("continuation")) is str:
                context = context if type(context := item.get("context")) is str else ""
                # A lone surrogate would fail the whole batch. Its item is refused later.
                whole = (context + continuation).encode(errors="replace")
                total += len(whole) * (fits := len(whole) < _ALWAYS_TOKENIZED)
                if fits and total <= limits.MAX_TOKENS:
                    texts += [(text := whole.decode()), text[: len(context)].rstrip()]
        if not texts:
            return self
        other = copy.copy(self)
        other.texts = self.texts.with_cache(texts)
        return other

    def encode(
        self, context: Part, continuation: Part, item: Item, request: ScoreRequest
    ) -> tuple[Runs, Images | None]:
        as_ids, images, options = not isinstance(context, _NOT_IDS), item.image_data, _NO_CHAT
        if as_ids and not isinstance(continuation, _NOT_IDS):
            before, after = self._or_start(context), continuation
        else:
            if type(context) is list or type(continuation) is list:
                options = _chat_options(item, request)
            # Only plain text can be tokenized a slice at a time.
            most = (
                _MOST_CHAT_BYTES if list in map(type, (context, continuation)) else MAX_TEXT_BYTES
            )
            may_be_long = request.tokenize_only or request.max_tokens
            most = max(most, self.most_bytes) if may_be_long else self.most_bytes
            self._check_size(most, context, continuation, *filter(None, options))
            if type(continuation) is list:
                before_turns = context if type(context) is list else []
                return self._conversation(before_turns, continuation, options, request)
            head = self._context(context, options)
            before, after = map(_packed, self._join(head, continuation))
            images = images or head.images
        if len(after) and after[0] == before[0] and not len(context):  # it has its own BOS
            after = after[1:]
        return (before, after), Images(images, len(before), as_ids) if images else None

    def negative(self, item: Item, request: ScoreRequest) -> np.ndarray:
        options = _chat_options(item, request)
        self._check_size(self.most_bytes, item.negative_context, *filter(None, options))
        context = self._context(item.negative_context, options)
        return self._without_images(context)

    def prompt(self, prompt: Part, chat: ChatOptions = _NO_CHAT) -> np.ndarray:
        """Return the ids that SGLang's own routes would give a prompt, or BOS if it is empty."""
        self._check_size(self.most_bytes, prompt)
        if isinstance(prompt, list):
            return self._without_images(self._generation_prompt(prompt, chat))
        if isinstance(prompt, str):
            prompt = self.texts.tokenizer.encode(prompt) if prompt else []
        return self._without_images(Context(prompt))

    def _check_size(self, most: int, *parts: object) -> None:
        """Refuse texts or messages that are far too long, before they are tokenized."""
        size = sum([limits.size(part, 1, limits.MAX_BODY_BYTES) for part in parts])
        if size > most:
            cause = f"has some {size} bytes or ids, and the limit is {most}"
            if most != self.most_bytes:
                raise ItemError(cause, Code.TOO_LARGE)
            window = self.manager.model_config.context_len
            raise ItemError(f"{cause}, for the context window of {window}", Code.TOO_LONG)

    def _conversation(
        self, context: Messages, continuation: Messages, options: ChatOptions, request: ScoreRequest
    ) -> tuple[Runs, Images | None]:
        messages = context + continuation
        if len(messages) > MAX_MESSAGES:
            raise ValueError(f"has {len(messages)} messages, and the limit is {MAX_MESSAGES}")
        scored = [i for i, m in enumerate(continuation, len(context)) if _is_assistant(m)]
        if not scored:
            raise ValueError('has no message with the role "assistant" to score')
        if not (scored := [index for index in scored if messages[index].get("weight", 1) != 0]):
            raise ItemError("has only answers with a weight of 0", Code.EMPTY)
        scored = scored if request.scored_turns == "all" else scored[-1:]
        found = self.chats.conversation(messages, scored, options)
        ids, turns = array("q", found.ids), found.turns
        cuts = [cut for _, turn in turns for cut in (turn.start, turn.stop)]
        runs = [ids[start:stop] for start, stop in pairwise([0, *cuts, len(ids), len(ids)])]
        later = (turn.start for index, turn in turns if index > found.last_image)
        return runs, Images(found.images, next(later, len(ids))) if found.images else None

    def _context(self, context: Part, options: ChatOptions) -> Context:
        if isinstance(context, str):
            kept = context.rstrip()
            return Context(kept, context[len(kept) :]) if context else Context([])
        if not isinstance(context, list):
            return Context(context)
        if _is_assistant(context[-1]):
            return Context(*self.chats.unfinished(context, options), templated=True)
        return self._generation_prompt(context, options)

    def _generation_prompt(self, messages: Messages, options: ChatOptions) -> Context:
        prompt = self.chats.prompt(messages, options)
        ids = prompt.input_ids
        if ids is None:
            ids = self.texts.with_bos(self.texts.plain(prompt.text))
        return Context(ids, images=prompt.image_data)

    def _join(self, head: Context, continuation: str | TokenIds) -> tuple[TokenIds, TokenIds]:
        if not isinstance(continuation, str):
            return self._alone(head), continuation
        texts = self.texts
        if isinstance(head.value, str):
            own, after = texts.split(head.value, head.moved + continuation)
            before = self._or_start(own if head.templated else texts.with_bos(own))
            return before, after if continuation else []
        before = self._or_start(head.value)
        opens = len(before) == 1 and before[0] == self._start_token
        return before, (texts.plain if opens else texts.following)(continuation)

    def _alone(self, context: Context) -> TokenIds:
        if not isinstance(context.value, str):
            return self._or_start(context.value)
        ids = self.texts.plain(context.value + context.moved)
        return self._or_start(ids if context.templated else self.texts.with_bos(ids))

    def _without_images(self, context: Context) -> np.ndarray:
        if context.images:
            raise ValueError("the unconditional stream cannot have images")
        return np.asarray(self._alone(context), np.int64)

    def _or_start(self, ids: TokenIds) -> TokenIds:
        """Replace an empty context with BOS, or else EOS."""
        if len(ids):
            return ids
        if self._start_token is None:
            raise ValueError("the context is empty, and the model has no BOS or EOS to stand in")
        return array("q", [self._start_token])

    @cached_property
    def texts(self) -> TextEncoder:
        if self.manager.tokenizer is None:
            raise ValueError("this server has no tokenizer (--skip-tokenizer-init): send token ids")
        return TextEncoder(self.manager.tokenizer)

    @cached_property
    def chats(self) -> Chats:
        return Chats(self.manager, self.templates, self.texts.tokenizer)

    @cached_property
    def _start_token(self) -> int | None:
        for source in self.manager.tokenizer, self.manager.model_config.hf_text_config:
            for name in "bos_token_id", "eos_token_id":
                if (token := getattr(source, name, None)) is not None:
                    return int(np.ravel(token)[0])
        return None


def _packed(ids: Any) -> TokenIds:
    return array("q", ids) if isinstance(ids, list) else ids


def _is_assistant(message: dict[str, Any]) -> bool:
    return message.get("role") == "assistant"


def _chat_options(item: Item, request: ScoreRequest) -> ChatOptions:
    tools, keywords = item.tools, item.chat_template_kwargs
    return ChatOptions(
        request.tools if tools is None else tools,
        request.chat_template_kwargs if keywords is None else keywords,
    )
