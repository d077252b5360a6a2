"""A budget in the tokenizer manager: its markers as ids, and the state that the prompt leaves."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from sglang_ext.params import Params, check_ids
from sglang_ext.srt.compat.api import (
    ReasoningParser,
    ReqState,
    TokenizedGenerateReqInput,
    TokenizerManager,
    get_request_reasoning_end_token_ids,
    get_request_reasoning_in_grammar,
    get_serving,
)
from sglang_ext.srt.layers.thinking import Rules, State
from sglang_ext.srt.layers.thinking.rules import CLOSED
from sglang_ext.srt.managers.io_struct import BudgetRequest
from sglang_ext.srt.managers.tokenizer.req_state import Origin, received

_GRAMMARS = "json_schema", "regex", "ebnf", "structural_tag"


def resolve(
    params: Params, origin: Origin, request: TokenizedGenerateReqInput, manager: TokenizerManager
) -> BudgetRequest | None:
    if params.thinking_token_budget < 0:
        return None
    sampling = request.sampling_params
    if (sampling.beam_width or 1) > 1 or request.session_params is not None:
        name = "beam_width" if request.session_params is None else "session_params"
        raise ValueError(f"thinking_token_budget cannot be combined with {name}")
    markers = _Markers(manager, sampling.custom_params)
    rules = markers.rules(params)
    prompt = request.input_ids or ()
    state = rules.after_prompt(prompt)
    is_over = state is not None and state.spent == CLOSED and origin.continues_turn
    assumed_open = request.require_reasoning and markers.detector is not None
    if assumed_open and not is_over and (state is None or state.spent == CLOSED):
        state = State(spent=0)
    elif state is None:
        state, _ = rules.replay(State(), prompt[-len(rules.start) :])

    if grammar := next((name for name in _GRAMMARS if getattr(sampling, name)), None):
        end, close = rules.ends[0], rules.close
        deferred = assumed_open and not get_request_reasoning_in_grammar(sampling.custom_params)
        if not deferred or end != markers.parser_end():
            raise ValueError(
                f"thinking_token_budget with {grammar} needs SGLang to defer the grammar to "
                "thinking_end: --reasoning-parser, require_reasoning and the parser's end marker"
            )
        if _find(close, end) != len(close) - len(end):
            raise ValueError(
                f"with {grammar}, thinking_close must end with the ids of thinking_end"
            )
        # The grammar sees only the output, and owns all of it after the first end marker.
        rules, state = dataclasses.replace(rules, start=[]), State(spent=state.spent)
    return BudgetRequest(rules.budget, rules.start, rules.ends, rules.close, state)


def count_closes(state: ReqState, new_tokens: Sequence[int]) -> None:
    """Replay the output here, so that the device reports nothing and the scheduler does no work."""
    if (asked := state.obj.ext_asked.message.budget) is not None:
        held, rules = received(state), Rules(asked.budget, asked.start, asked.ends, asked.close)
        held.budget, forced = rules.replay(held.budget or State(*asked.state), new_tokens)
        held.forced += forced


class _Markers:
    def __init__(self, manager: TokenizerManager, custom_params: dict[str, Any]) -> None:
        self.tokenizer, self.vocab_size = manager.tokenizer, manager.model_config.vocab_size
        self.custom_params = custom_params
        parser = get_serving().reasoning_parser
        self.detector = _detector(parser, manager) if parser and self.tokenizer else None

    def parser_end(self) -> list[int] | None:
        chosen = get_request_reasoning_end_token_ids(self.custom_params, vocab_size=self.vocab_size)
        return self.detector and (chosen or self.detector.get_think_end_token_ids(self.tokenizer))

    def rules(self, params: Params) -> Rules:
        start = params.thinking_start or getattr(self.detector, "think_start_token", None)
        end = params.thinking_end or self.parser_end()
        start_ids = self._ids(start or self._single("<think>", "thinking_start"), "thinking_start")
        end_ids = self._ids(end or self._single("</think>", "thinking_end"), "thinking_end")
        close = self._close(params.thinking_close, end_ids) if params.thinking_close else end_ids
        exits = params.thinking_exits
        if exits is None:
            exits = [tool] if (tool := getattr(self.detector, "tool_start_token", None)) else []
        ends = [end_ids, *(self._ids(marker, "thinking_exits") for marker in exits)]
        return Rules(min(params.thinking_token_budget, 2**31), start_ids, ends, close)

    def _close(self, marker: str | list[int], end: list[int]) -> list[int]:
        close = self._ids(marker, "thinking_close")
        if _find(close, end) < 0 and not (
            self.tokenizer and self.tokenizer.decode(end) in self.tokenizer.decode(close)
        ):
            raise ValueError("thinking_close must contain the end marker")
        return close

    def _single(self, text: str, name: str) -> list[int]:
        ids = self.tokenizer.encode(text, add_special_tokens=False) if self.tokenizer else []
        if len(ids) != 1:
            raise ValueError(
                f"thinking_token_budget needs {name} or --reasoning-parser, since this model has "
                f"no token {text}"
            )
        return ids

    def _ids(self, marker: str | list[int], name: str) -> list[int]:
        if isinstance(marker, str):
            if self.tokenizer is None:
                raise ValueError(f"{name}: this server has no tokenizer: send token ids")
            marker = list(self.tokenizer.encode(marker, add_special_tokens=False))
        if not marker:
            raise ValueError(f"{name}: has no tokens")
        if max(marker) >= self.vocab_size:  # no id is negative, and numpy is slow on so few
            check_ids(np.array(marker), self.vocab_size, name)
        return marker


@cache
def _detector(parser: str, manager: TokenizerManager) -> Any:
    return ReasoningParser(parser, stream_reasoning=False, tokenizer=manager.tokenizer).detector


def _find(ids: Sequence[int], part: Sequence[int]) -> int:
    return next((at for at in range(len(ids)) if ids[at : at + len(part)] == part), -1)
