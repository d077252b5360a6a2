"""An item as one sequence of token ids, and the positions in it that are scored."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sglang_ext.api import calls
from sglang_ext.api.scoring import Item, Messages, ScoreRequest
from sglang_ext.srt.compat.api import TemplateManager, TokenizerManager
from sglang_ext.srt.managers.tokenizer.chats import ChatOptions, Chats
from sglang_ext.tokenization.joins import Ids, Texts

# Finding the turns renders the messages before each, so its cost grows with their square.
MAX_MESSAGES = 1024
# Tokenizing takes some 300 bytes of memory for each of a text's. No real text that fits the window
# has more bytes than this for each token, and a short one is not worth refusing.
_BYTES_PER_TOKEN, _ALWAYS_TOKENIZED = 16, 2**20
_NO_CHAT = ChatOptions()


class Encoded(NamedTuple):
    ids: np.ndarray
    positions: np.ndarray  # ascending, and above 0
    images: list[Any] | None = None  # their placeholders in `ids` are not expanded yet
    images_end: int = 0  # no placeholder lies here or later
    given_as_ids: bool = False


class Context(NamedTuple):
    """Final ids, or a text whose last tokens still depend on the continuation."""

    value: Ids | np.ndarray | str
    moved: str = ""  # white space that goes to the continuation
    images: list[Any] | None = None
    templated: bool = False  # it has its special tokens already


class ItemEncoder:
    def __init__(self, manager: TokenizerManager, templates: TemplateManager) -> None:
        self.manager, self.templates = manager, templates

    def check_size(self, *parts: object) -> None:
        """Refuse texts or messages that are far too long, before they are tokenized."""
        window, limit = self.manager.model_config.context_len, self._most_bytes
        if (
            size := sum(calls.size(part, image_unit=calls.MAX_BODY_BYTES) for part in parts)
        ) > limit:
            raise ValueError(
                f"has some {size} bytes or ids, and the limit is {limit}, for the context window "
                f"of {window}"
            )

    def encode(self, item: Item, request: ScoreRequest) -> Encoded:
        context, continuation = item.context, item.continuation
        if item.messages is not None:
            return self._conversation([], item.messages, item, request)
        if isinstance(continuation, list):
            before = context if isinstance(context, list) else []
            return self._conversation(before, continuation, item, request)
        assert continuation is not None
        head = self._context(context, _chat_options(item, request))
        if not isinstance(continuation, str):
            first, second = self._alone(head), continuation
        else:
            first, second = (np.asarray(x, np.int64) for x in self._join(head, continuation))
        ids = np.concatenate([first, second])
        return Encoded(
            ids, np.arange(len(first), len(ids)), item.image_data or head.images, len(first),
            isinstance(context, np.ndarray),
        )  # fmt: skip

    def text_pairs(
        self, contexts: list[Any], continuations: list[str], most: int
    ) -> tuple[list[Ids], list[Ids]]:
        """`encode` for many texts. Raises ValueError or TypeError where it cannot do as well."""
        if not set(map(type, contexts)) <= {str, type(None)}:
            raise TypeError
        wholes = [(a or "") + b for a, b in zip(contexts, continuations, strict=True)]
        sizes = [len(text.encode()) for text in wholes]
        if max(sizes) + 2 > self._most_bytes or sum(sizes) > most:
            raise ValueError
        heads = [self._context(context or "", _NO_CHAT) for context in contexts]
        own = (head.value for head in heads if isinstance(head.value, str))
        texts = self.texts.knowing([*wholes, *own])
        pairs = [self._join(*pair, texts) for pair in zip(heads, continuations, strict=True)]
        return [first for first, _ in pairs], [second for _, second in pairs]

    def id_contexts(self, contexts: list[Any]) -> list[Any]:
        """These, with a token in place of each that is empty."""
        return [x if x is not None and len(x) else self._stand_in(x) for x in contexts]

    def _stand_in(self, empty: object) -> Ids:
        if not (empty is None or isinstance(empty, str | list)):
            raise TypeError
        return self._or_start([])

    def _join(
        self, head: Context, continuation: str, texts: Texts | None = None
    ) -> tuple[Any, Ids]:
        texts = texts or self.texts
        if isinstance(head.value, str):
            own, after = texts.split(head.value, head.moved + continuation)
            first = self._or_start(own if head.templated else texts.led(own))
            return first, after if continuation else []
        first = self._or_start(head.value)
        opens = len(first) == 1 and first[0] == self._start_token
        return first, (texts.plain if opens else texts.following)(continuation)

    def negative(self, item: Item, request: ScoreRequest) -> np.ndarray:
        assert item.negative_context is not None
        self.check_size(item.negative_context)
        context = self._context(item.negative_context, _chat_options(item, request))
        return self._without_images(context)

    def prompt(
        self, prompt: str | np.ndarray | Messages, chat: ChatOptions | None = None
    ) -> np.ndarray:
        """The ids that SGLang's own routes would give it, never empty."""
        self.check_size(prompt)
        if isinstance(prompt, list):
            return self._without_images(self._asked(prompt, chat or ChatOptions()))
        if isinstance(prompt, str):
            return self._filled(self.texts.tokenizer.encode(prompt) if prompt else [])
        return self._filled(prompt)

    def _conversation(
        self, context: Messages, continuation: Messages, item: Item, request: ScoreRequest
    ) -> Encoded:
        messages = context + continuation
        if len(messages) > MAX_MESSAGES:
            raise ValueError(f"has {len(messages)} messages, and the limit is {MAX_MESSAGES}")
        scored = [i for i, m in enumerate(continuation, len(context)) if _is_assistant(m)]
        if not scored:
            raise ValueError('has no message with the role "assistant" to score')
        scored = scored if request.scored_turns == "all" else scored[-1:]
        found = self.chats.conversation(messages, scored, _chat_options(item, request))
        later = (turn.start for index, turn in found.turns.items() if index > found.last_image)
        positions = np.concatenate([np.arange(t.start, t.stop) for t in found.turns.values()])
        ids = np.array(found.ids, np.int64)
        return Encoded(ids, positions, found.images, next(later, len(ids)))

    def _context(self, context: str | np.ndarray | Messages, options: ChatOptions) -> Context:
        if isinstance(context, np.ndarray):
            return Context(context)
        if isinstance(context, str):
            kept = context.rstrip()
            return Context(kept, context[len(kept) :]) if context else Context([])
        if _is_assistant(context[-1]):
            return Context(*self.chats.unfinished(context, options), templated=True)
        return self._asked(context, options)

    def _asked(self, messages: Messages, options: ChatOptions) -> Context:
        prompt = self.chats.prompt(messages, options)
        ids = prompt.input_ids
        if ids is None:
            ids = self.texts.led(self.texts.plain(prompt.text))
        return Context(ids, images=prompt.image_data)

    def _alone(self, context: Context) -> np.ndarray:
        if not isinstance(context.value, str):
            return self._filled(context.value)
        ids = self.texts.plain(context.value + context.moved)
        return self._filled(ids if context.templated else self.texts.led(ids))

    def _without_images(self, context: Context) -> np.ndarray:
        if context.images:
            raise ValueError("the unconditional stream cannot have images")
        return self._alone(context)

    def _filled(self, ids: Ids | np.ndarray) -> np.ndarray:
        return np.asarray(self._or_start(ids), np.int64)

    def _or_start(self, ids: Any) -> Any:
        if len(ids):
            return ids
        if self._start_token is None:
            raise ValueError(
                "the context is empty, and the model has no BOS or EOS token to stand in"
            )
        return [self._start_token]

    @property
    def _most_bytes(self) -> int:
        return max(_ALWAYS_TOKENIZED, _BYTES_PER_TOKEN * self.manager.model_config.context_len)

    @cached_property
    def texts(self) -> Texts:
        if self.manager.tokenizer is None:
            raise ValueError("this server has no tokenizer (--skip-tokenizer-init): send token ids")
        return Texts(self.manager.tokenizer)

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


def _is_assistant(message: dict[str, Any]) -> bool:
    return message.get("role") == "assistant"


def _chat_options(item: Item, request: ScoreRequest) -> ChatOptions:
    return ChatOptions(
        request.tools if item.tools is None else item.tools,
        request.chat_template_kwargs
        if item.chat_template_kwargs is None
        else item.chat_template_kwargs,
    )
