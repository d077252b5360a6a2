"""A call's items, checked against the model and turned into prompts for SGLang."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from sglang_ext.api.calls import MAX_ITEMS, MAX_TOKENS, MAX_VALUES
from sglang_ext.api.errors import TooLarge
from sglang_ext.api.params import Params, check_ids
from sglang_ext.api.scoring import Item, ScoreRequest, parse_request
from sglang_ext.srt.compat.api import TokenizerManager, held_back
from sglang_ext.srt.managers.io_struct import ScoredItem
from sglang_ext.srt.managers.tokenizer.encoder import Encoded, ItemEncoder
from sglang_ext.srt.managers.tokenizer.req_state import Origin
from sglang_ext.srt.managers.tokenizer.scoring import plain_items, score_images
from sglang_ext.srt.managers.tokenizer.scoring.sequences import Sequences

_PLAIN = Item.model_construct()


class Prompt(NamedTuple):
    """One item's share of a batched request."""

    item: int
    input_ids: np.ndarray
    logprob_start_len: int
    token_ids_logprob: list[int]
    origin: Origin
    image_fields: dict[str, Any] | None = None  # with them, it is a request of its own


class Prompts:
    """The whole call is checked, before any of it is scheduled."""

    def __init__(self, request: ScoreRequest, encoder: ItemEncoder) -> None:
        self.request, self.encoder = request, encoder
        self.manager: TokenizerManager = encoder.manager
        self.vocab_size = self.manager.model_config.vocab_size
        if not self.manager.is_generation:
            raise ValueError(
                "scoring needs a language model, and this server has an embedding model"
            )
        if request.top_k > self.vocab_size:
            raise ValueError(f"top_k: must not exceed the vocabulary's size, {self.vocab_size}")
        if request.return_hidden_states and request.guidance_scale != 1:
            raise ValueError("return_hidden_states cannot be combined with guidance_scale")
        # The values of each scored token, besides its candidates.
        self.width = request.top_k
        self.width += self.manager.model_config.hidden_size * request.return_hidden_states
        self._check_candidates(request.candidate_ids, "candidate_ids")
        shared = request.candidate_ids
        self.shared_candidates: list[int] = [] if shared is None else shared.tolist()
        self.params = Params.model_construct(
            logprob_arrays=True, prompt_temperature=request.temperature,
            return_entropy=request.return_entropy, return_ranks=request.return_ranks,
            guidance_scale=request.guidance_scale,
        )  # fmt: skip
        self.encoded: list[Encoded] = []
        self.built: list[Prompt] = []  # both stay empty where the items are read all at once
        self.tokens = self.values = 0

    @classmethod
    def of(cls, body: Any, encoder: ItemEncoder) -> "Prompts":
        if (items := plain_items.listed(body)) and len(items) <= MAX_ITEMS:
            with suppress(ValueError):
                prompts = cls(parse_request(body | {"items": items[:1]}), encoder)
                if prompts._read_plain(items):
                    return prompts
        prompts = cls(parse_request(body), encoder)
        prompts._encode_only() if prompts.request.tokenize_only else prompts._build()
        return prompts

    def __len__(self) -> int:
        return len(self.encoded) or len(self.sequences)

    def __getitem__(self, index: int) -> Prompt:
        if self.built:
            return self.built[index]
        return self._prompt(_PLAIN, Encoded(*self.sequences[index]), index)

    @cached_property
    def sequences(self) -> Sequences:
        return self.expanded_sequences()

    def expanded_sequences(self) -> Sequences:
        """With the tokens of the images that have been processed."""
        if not self.encoded:
            return self.sequences
        return Sequences.of([x.ids for x in self.encoded], [x.positions for x in self.encoded])

    def packable(self) -> list[np.ndarray]:
        """Sets of items that may share a request, whose results have one shape."""
        if not self.built:
            return [np.arange(len(self))]
        if self.request.guidance_scale != 1:
            return []
        owns = (item.candidate_ids for item in self.request.items)
        widths = np.array([0 if own is None else own.shape[1] for own in owns])
        is_text = np.array([not prompt.image_fields for prompt in self.built])
        return [np.flatnonzero(is_text & (widths == width)) for width in np.unique(widths)]

    def own_candidates(self, items: np.ndarray) -> bytes | None:
        """Of a pack's items, joined."""
        if not self.built:
            return None
        each = (self.built[index].origin.item for index in items)
        return b"".join(item.candidate_ids or b"" for item in each if item) or None

    def _read_plain(self, items: list[dict[str, Any]]) -> bool:
        request = self.request
        if request.guidance_scale != 1:
            return False
        if (sequences := plain_items.read(items, self.encoder, MAX_TOKENS)) is None:
            return False
        if not request.tokenize_only:
            width = self.width + len(self.shared_candidates)
            self.tokens, self.values = len(sequences.ids), len(sequences.positions) * width
            _check_size(self.tokens, self.values, 0)
            self._check_length(int(np.diff(sequences.bounds).max()), "")
        self.sequences = sequences
        return True

    def _encode_only(self) -> None:
        for index, item in enumerate(self.request.items):
            self.encoded.append(encoded := self._encode(item, f"items[{index}]"))
            if encoded.images:
                raise ValueError(f"items[{index}]: tokenize_only cannot be combined with images")

    def _build(self) -> None:
        for index, item in enumerate(self.request.items):
            self.encoded.append(encoded := self._encode(item, f"items[{index}]"))
            self.built.append(prompt := self._prompt(item, encoded, index))
            candidates = len(prompt.token_ids_logprob)
            candidates += 0 if item.candidate_ids is None else item.candidate_ids.shape[1]
            self.tokens += len(encoded.ids)
            self.values += len(encoded.positions) * (self.width + candidates)
            _check_size(self.tokens, self.values, index)

    def _encode(self, item: Item, name: str) -> Encoded:
        request = self.request
        try:
            if not request.tokenize_only:
                self.encoder.check_size(
                    item.context, item.continuation, item.messages, item.tools or request.tools,
                    item.chat_template_kwargs or request.chat_template_kwargs,
                )  # fmt: skip
            encoded = self.encoder.encode(item, request)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name}: {error}") from error
        if not len(encoded.positions):
            raise ValueError(f"{name}.continuation: is empty, and needs at least 1 token")
        first = encoded.positions[0]
        check_ids(encoded.ids[:first], self.vocab_size, f"{name}.context")
        check_ids(encoded.ids[first:], self.vocab_size, f"{name}.continuation")
        return encoded

    def _prompt(self, item: Item, encoded: Encoded, index: int) -> Prompt:
        name, request, params = f"items[{index}]", self.request, self.params
        self._check_length(len(encoded.ids), f"{name}: ")
        if request.guidance_scale != 1:
            negative = self._negative(item, encoded, f"{name}.negative_context")
            params = params.model_copy(update={"negative_prompt_ids": negative.tolist()})
        each, shared = None, self.shared_candidates
        if item.candidate_ids is not None:
            self._check_candidates(item.candidate_ids, f"{name}.candidate_ids")
            if len(item.candidate_ids) != len(encoded.positions):
                raise ValueError(
                    f"{name}.candidate_ids: has {len(item.candidate_ids)} lists, for a "
                    f"continuation of {len(encoded.positions)} tokens"
                )
            shared, each = [], item.candidate_ids.astype(np.int32).tobytes()
        ids, start, scored = _fed(encoded, each)
        origin, fields = Origin(params=params, item=scored), None
        if encoded.images:
            try:
                fields = score_images.request_fields(encoded, self.encoder)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from error
            origin = replace(origin, complete=partial(self._complete, index))
        return Prompt(index, ids, start, shared, origin, fields)

    def _complete(self, index: int, obj: Any, processed: list[int], media: Any) -> list[int]:
        """The prompt of an item whose images SGLang has just processed."""
        encoded = self.encoded[index] = score_images.expanded(self.encoded[index], processed, media)
        self._check_length(len(encoded.ids), "with its images, it ")
        ids, obj.logprob_start_len, scored = _fed(encoded, obj.ext_origin.item.candidate_ids)
        obj.ext_origin = replace(obj.ext_origin, item=scored)
        score_images.append_text(media, ids[len(processed) :].tolist())
        return ids.tolist()

    def _negative(self, item: Item, encoded: Encoded, name: str) -> np.ndarray:
        first = encoded.positions[0]
        if encoded.images and first < encoded.images_end:
            raise ValueError(f"{name}: under guidance, images must come before the scored turns")
        if item.negative_context is None:
            return encoded.ids[first - 1 : first]
        try:
            negative = self.encoder.negative(item, self.request)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
        check_ids(negative, self.vocab_size, name)
        self._check_length(len(negative) + len(encoded.ids) - first, f"{name}: ")
        return negative

    def _check_length(self, length: int, subject: str) -> None:
        window, admitted = self.manager.model_config.context_len, self.manager.max_req_input_len
        limit, reason = window + 1, f"the context window of {window}, plus one"
        if admitted is not None and admitted + held_back(self.manager) < window:
            limit, reason = admitted, "what the KV pool holds; see --max-total-tokens"
        if length > limit:
            raise ValueError(f"{subject}has {length} tokens, and the limit is {limit} ({reason})")

    def _check_candidates(self, ids: np.ndarray | None, name: str) -> None:
        if ids is not None:
            if not 1 <= ids.shape[-1] <= self.vocab_size:
                raise ValueError(f"{name}: a list must hold 1 to {self.vocab_size} ids")
            check_ids(ids, self.vocab_size, name)


def _fed(encoded: Encoded, candidate_ids: bytes | None) -> tuple[np.ndarray, int, ScoredItem]:
    """The ids before the last scored token, the first row that scores, and what says the rest."""
    ids, positions = encoded.ids, encoded.positions
    first, last = int(positions[0]), int(positions[-1])
    length = max(last, encoded.images_end) if encoded.images else last
    is_run = length - first + 1 == len(positions)
    listed = None if is_run else positions.astype(np.int32).tobytes()
    return ids[:length], first - 1, ScoredItem(int(ids[last]), length, candidate_ids, listed)


def _check_size(tokens: int, values: int, index: int) -> None:
    for count, limit, what in (
        (tokens, MAX_TOKENS, "tokens"),
        (values, MAX_VALUES, "values (scored tokens x (top_k + candidates + hidden size))"),
    ):
        if count > limit:
            raise TooLarge(f"items[{index}]: takes the call past its limit of {limit} {what}")
