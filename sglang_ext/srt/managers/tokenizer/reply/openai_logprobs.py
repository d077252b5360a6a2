"""Tokens in OpenAI's logprob fields: their text, their bytes, and their offsets."""

from collections.abc import Iterable, Sequence
from typing import Any

from sglang_ext.srt.compat.api import ReqState
from sglang_ext.srt.managers.tokenizer.req_state import received
from sglang_ext.srt.managers.tokenizer.spelling import Offsets, Spelling, prompt_offsets

Entry = tuple[float | None, int, str]  # SGLang's logprob, id and text


class _Placed(tuple[Any, ...]):
    """An entry that knows its `text_offset`. It outlasts SGLang's slicing of a stream's lists."""

    offset: int

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def respell(state: ReqState, spelling: Spelling) -> None:
    """Give the new entries of SGLang's lists their text. Decoded alone, they may lose a space."""
    held, route = received(state), state.obj.ext_route
    # A completion has no field for bytes, so SGLang shows a part of a character as Latin-1.
    text = spelling.reversible if route.completes else spelling.text

    def spelled(entries: Iterable[Entry]) -> list[Entry]:
        return [(logprob, token, text(token)) for logprob, token, _ in entries]

    for side in "input", "output":
        own, tops = (getattr(state, f"{side}_{kind}_logprobs") for kind in ("token", "top"))
        done, held.spelled[side] = held.spelled.get(side, 0), len(own)
        tops[done:] = [row and spelled(row) for row in tops[done:]]
        new = spelled(own[done:])
        if route.completes and new and (side == "output" or route.echoes):
            new = _placed(new, _offsets(state, spelling, side, [token for _, token, _ in new]))
        own[done:] = new


def _offsets(state: ReqState, spelling: Spelling, side: str, ids: list[int]) -> Iterable[int]:
    held = received(state)
    if held.offsets is None:
        skips = state.obj.sampling_params.get("skip_special_tokens", True)
        held.offsets = Offsets(spelling, skips)
    if side == "output":
        return map(held.offsets.next, ids)
    echo = state.obj.text or spelling.tokenizer.decode(ids, skip_special_tokens=True)
    held.offsets.characters = len(echo)
    return prompt_offsets(spelling, echo, ids)


def _placed(entries: list[Entry], offsets: Iterable[int]) -> list[Any]:
    placed = list(map(_Placed, entries))
    for entry, offset in zip(placed, offsets, strict=True):
        entry.offset = offset
    return placed


def complete(fields: Any, entries: list[Entry], tops: list[list[Entry] | None]) -> None:
    """Fill in the `logprobs` of a completion."""
    fields.text_offset = [getattr(entry, "offset", -1) for entry in entries]
    for shown, row in zip(fields.top_logprobs, tops, strict=True):
        if row and len(shown) < len(row):  # two tokens have one text: keep the likelier
            shown.update((text, logprob) for logprob, _, text in reversed(row))


def set_bytes(
    shown: Sequence[Any], entries: list[Entry], tops: list[Any] | None, spelling: Spelling
) -> None:
    """Fill in the logprobs of a chat reply or a response. SGLang may have merged two tokens."""
    for place, (one, (_, token, _)) in enumerate(zip(shown, entries, strict=True)):
        one.bytes = list(spelling.raw(token))
        if one.top_logprobs and tops:
            kind = type(one.top_logprobs[0])
            one.top_logprobs = [
                kind(token=text, logprob=logprob, bytes=list(spelling.raw(top)))
                for logprob, top, text in tops[place]
            ]
