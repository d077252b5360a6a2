"""A budget in the tokenizer manager: its markers as ids, and the state that the prompt leaves."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import cache, lru_cache
from os.path import commonprefix
from typing import Any

import numpy as np
import orjson

from sglang_ext.api.params import THINKING_KEYS, Params, check_ids
from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import TokenizedGenerateReqInput, TokenizerManager
from sglang_ext.srt.layers.thinking import Rules, State
from sglang_ext.srt.layers.thinking.rules import CLOSED
from sglang_ext.srt.managers.io_struct import BudgetRequest
from sglang_ext.srt.managers.tokenizer.chats import ChatOptions
from sglang_ext.srt.managers.tokenizer.encoder import ItemEncoder
from sglang_ext.srt.managers.tokenizer.req_state import RouteInfo

logger = logging.getLogger(__name__)
_UNLIMITED, _ANTHROPIC = 2**31, "thinking.budget_tokens"
_GRAMMARS = "json_schema", "regex", "ebnf", "structural_tag"


def resolve(
    params: Params, route: RouteInfo, request: TokenizedGenerateReqInput, manager: TokenizerManager
) -> BudgetRequest | None:
    """Anthropic's `budget_tokens` alone is no reason to refuse what stock SGLang serves."""
    budget, hint = params.thinking_token_budget, route.budget_tokens
    if budget >= 0 or params.thinking_loop_repeats:
        key = "thinking_token_budget" if budget >= 0 else "thinking_loop_repeats"
    elif hint is not None:
        key = _ANTHROPIC
    else:
        return None
    budget = min(budget if budget >= 0 else _UNLIMITED, hint or _UNLIMITED, _UNLIMITED)
    optional = THINKING_KEYS.isdisjoint(params.model_fields_set)
    try:
        markers = _Markers(manager, request.sampling_params.custom_params, key)
        rules, state = _start(markers.rules(params, budget), markers, route, request)
    except ValueError as error:
        if not optional:
            raise
        logger.warning("%s is not enforced: %s", key, error)
        return None
    return BudgetRequest(
        rules.budget, rules.start, rules.ends, rules.close, state, key,
        params.thinking_loop_repeats, optional,
    )  # fmt: skip


def _start(
    rules: Rules, markers: "_Markers", route: RouteInfo, request: TokenizedGenerateReqInput
) -> tuple[Rules, State]:
    """Return the rules of the output, and the state in which it begins."""
    sampling, key = request.sampling_params, markers.key
    if (sampling.beam_width or 1) > 1 or request.session_params is not None:
        name = "beam_width" if request.session_params is None else "session_params"
        raise ValueError(f"{key} cannot be combined with {name}")
    prompt, prefill = request.input_ids or (), _prefill(route.chat)
    if route.chat is not None:
        prompt = _open_turn(prompt, route.chat, markers.encoder)
    state = rules.after_prompt(prompt)
    is_over = state is not None and state.spent == CLOSED and prefill is not None
    assumed_open = request.require_reasoning and markers.detector is not None
    if assumed_open and not is_over and (state is None or state.spent == CLOSED):
        state = State(spent=0)
    elif state is None:
        state, _ = rules.replay(State(), prompt[-len(rules.start) :])

    if (grammar := next((name for name in _GRAMMARS if getattr(sampling, name)), None)) is None:
        return rules, state
    # JSON holds no thought, and neither does a turn in which SGLang's parser expects none.
    thinking_is_off = route.chat is not None and markers.detector and not assumed_open
    if not (state.spent == CLOSED and (grammar == "json_schema" or thinking_is_off)):
        end, close = rules.ends[0], rules.close
        deferred = assumed_open and not api.get_request_reasoning_in_grammar(sampling.custom_params)
        if not deferred or end != markers.parser_end():
            raise ValueError(
                f"{key} with {grammar} needs SGLang to defer the grammar to thinking_end: "
                "--reasoning-parser, require_reasoning and the parser's end marker"
            )
        if _find(close, end) != len(close) - len(end):
            raise ValueError(
                f"with {grammar}, thinking_close must end with the ids of thinking_end"
            )
    # The grammar sees only the output, and owns all of it after the first end marker.
    return dataclasses.replace(rules, start=[]), State(spent=state.spent)


class _Markers:
    def __init__(
        self, manager: TokenizerManager, custom_params: dict[str, Any] | None, key: str
    ) -> None:
        self.tokenizer, self.vocab_size = manager.tokenizer, manager.model_config.vocab_size
        self.custom_params, self.key, self.encoder = custom_params, key, manager.ext_encoder
        parser = api.get_serving().reasoning_parser
        has_parser = parser and self.tokenizer is not None
        self.detector = _detector(parser, manager) if has_parser else None

    def parser_end(self) -> list[int] | None:
        chosen = api.get_request_reasoning_end_token_ids(
            self.custom_params, vocab_size=self.vocab_size
        )
        return self.detector and (chosen or _end_ids(self.detector, self.tokenizer))

    def rules(self, params: Params, budget: int) -> Rules:
        start = params.thinking_start or getattr(self.detector, "think_start_token", None)
        end = params.thinking_end or self.parser_end()
        start_ids = self._ids(start or self._single("<think>", "thinking_start"), "thinking_start")
        end_ids = self._ids(end or self._single("</think>", "thinking_end"), "thinking_end")
        close = self._ids(params.thinking_close or end_ids, "thinking_close")
        exits = params.thinking_exits
        if exits is None:
            exits = [tool] if (tool := getattr(self.detector, "tool_start_token", None)) else []
        ends = [end_ids, *(self._ids(marker, "thinking_exits") for marker in exits)]
        rules = Rules(budget, start_ids, ends, close)  # it checks their lengths
        self._check_close(close, end_ids)
        return rules

    def _check_close(self, close: list[int], end: list[int]) -> None:
        if _find(close, end) < 0 and not (
            self.tokenizer and self.tokenizer.decode(end) in self.tokenizer.decode(close)
        ):
            raise ValueError("thinking_close must contain the end marker")

    def _single(self, text: str, name: str) -> list[int]:
        ids = _marker_ids(self.tokenizer, text) if self.tokenizer is not None else []
        if len(ids) != 1:
            raise ValueError(
                f"{self.key} needs {name} or --reasoning-parser, since this model has no token "
                f"{text}"
            )
        return ids

    def _ids(self, marker: str | list[int], name: str) -> list[int]:
        if isinstance(marker, str):
            if self.tokenizer is None:
                raise ValueError(f"{name}: this server has no tokenizer: send token ids")
            marker = _marker_ids(self.tokenizer, marker)
        if not marker:
            raise ValueError(f"{name}: has no tokens")
        if max(marker) >= self.vocab_size:  # no id is negative, and numpy is slow on so few
            check_ids(np.array(marker), self.vocab_size, name)
        return marker


@cache
def _detector(parser: str, manager: TokenizerManager) -> Any:
    return api.ReasoningParser(parser, stream_reasoning=False, tokenizer=manager.tokenizer).detector


@cache
def _end_ids(detector: Any, tokenizer: Any) -> list[int]:
    return detector.get_think_end_token_ids(tokenizer)


@lru_cache(maxsize=256)
def _marker_ids(tokenizer: Any, text: str) -> list[int]:
    """Tokenizing its markers would double the time that a request takes here."""
    return list(tokenizer.encode(text, add_special_tokens=False))


def _find(ids: Sequence[int], part: Sequence[int]) -> int:
    return next((at for at in range(len(ids)) if ids[at : at + len(part)] == part), -1)


def _prefill(request: Any) -> str | None:
    """Return the text of the assistant's message that the request continues, if any."""
    if not getattr(request, "continue_final_message", False):
        return None
    last = request.messages[-1]
    return last.content if last.role == "assistant" and isinstance(last.content, str) else None


def _open_turn(prompt: Sequence[int], request: Any, encoder: ItemEncoder) -> Sequence[int]:
    """Return what the template writes after the last message, and the prefill."""
    try:
        header = _header_length(encoder, orjson.dumps(request.chat_template_kwargs))
    except (ValueError, TypeError):  # this template takes no lone question
        return prompt
    length = header + len(encoder.texts.plain(_prefill(request) or ""))
    return prompt[max(0, len(prompt) - length) :]


@lru_cache(maxsize=32)
def _header_length(encoder: ItemEncoder, template_kwargs: bytes) -> int:
    """The prompts of two different questions end alike."""
    options = ChatOptions(None, orjson.loads(template_kwargs))
    prompts = (encoder.prompt([{"role": "user", "content": text}], options) for text in "xy")
    return len(commonprefix([ids[::-1].tolist() for ids in prompts]))
