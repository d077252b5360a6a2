"""Candidates for each position of a `/generate` prompt, under miles' name or SGLang 1.0's."""

from itertools import chain
from typing import Any

import numpy as np

from sglang_ext.api.limits import MAX_VALUES
from sglang_ext.api.params import check_ids
from sglang_ext.srt.compat.api import GenerateReqInput, TokenizedGenerateReqInput
from sglang_ext.srt.managers.tokenizer.req_state import Listed, Rows

# The first has a list for each token of the prompt, and the second for each scored one.
POSITIONS, ROWS = "token_ids_logprob_positions", "token_ids_logprob_rows"


def given(body: Any) -> list[Listed]:
    """Return the body's candidates, unless SGLang's request has a field that takes them."""
    fields = body if isinstance(body, dict) else {}
    found = [
        Listed(name, fields[name]) for name in (POSITIONS, ROWS) if fields.get(name) is not None
    ]
    is_sglangs = ROWS in GenerateReqInput.__dataclass_fields__ and fields.get(POSITIONS) is None
    return [] if is_sglangs else found


def check_batch(obj: GenerateReqInput) -> None:
    if (listed := obj.ext_route.candidates) is None or obj.is_single:
        return
    if listed.field == ROWS or obj.parallel_sample_num > 1:
        raise ValueError(f"{listed.field} cannot be combined with n, or {ROWS} with a batch")
    if not isinstance(listed.lists, list) or len(listed.lists) != obj.batch_size:
        raise ValueError(f"{POSITIONS} must have an entry for each of {obj.batch_size} prompts")


def resolve(obj: GenerateReqInput, request: TokenizedGenerateReqInput, config: Any) -> Rows | None:
    """Return the candidates as a padded array, or None if SGLang should score them."""
    is_sglangs = obj.ext_route.candidates is None
    field, lists = obj.ext_route.candidates or (ROWS, getattr(request, ROWS, None))
    if lists is None:
        return None
    start, length = request.logprob_start_len, len(request.input_ids or ())
    if not request.return_logprob or not 0 <= start < length:
        raise ValueError(f"{field} needs return_logprob, and a logprob_start_len in the prompt")
    for name, used in {
        "token_ids_logprob": request.token_ids_logprob is not None,
        "session_params": request.session_params is not None,
        "an encoder-decoder model": config.is_encoder_decoder,
    }.items():
        if used:
            raise ValueError(f"{field} cannot be combined with {name}")
    scored = length - start - 1
    count = length if field == POSITIONS else scored
    if not isinstance(lists, list) or len(lists) != count or set(map(type, lists)) - {list}:
        raise ValueError(f"{field} must be {count} lists of token ids")
    lists = lists[count - scored :]
    lengths = np.fromiter(map(len, lists), np.int64, scored)
    width = int(lengths.max(initial=1))
    if scored * (width + request.top_logprobs_num) > MAX_VALUES:
        if is_sglangs:
            return None
        raise ValueError(
            f"{field} asks for up to {width} values at each of {scored} tokens, and the limit is "
            f"{MAX_VALUES} values"
        )
    ids = np.zeros((scored, width), np.int32)
    ids[np.arange(width) < lengths[:, None]] = _flat(lists, config.vocab_size, field)
    return Rows(field, ids, lengths, is_sglangs)


def _flat(lists: list[list[Any]], vocab_size: int, field: str) -> np.ndarray:
    flat = list(chain.from_iterable(lists))
    if set(map(type, flat)) - {int} or max(map(abs, flat), default=0) >= 2**63:
        raise ValueError(f"{field} must hold token ids")
    check_ids(ids := np.array(flat, np.int64), vocab_size, field)
    return ids
