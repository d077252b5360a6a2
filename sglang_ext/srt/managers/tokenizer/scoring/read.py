"""Step 1: a call's body as flat arrays. Every item is checked before any is scheduled."""

from array import array
from typing import Any, NamedTuple

import numpy as np

from sglang_ext.api.errors import Code, ItemError, TooLarge
from sglang_ext.api.limits import MAX_TOKENS, MAX_VALUES
from sglang_ext.api.params import unknown_token
from sglang_ext.api.scoring import PLAIN_ITEM, Item, ScoreRequest, decode, parse_item, parse_request
from sglang_ext.srt.compat.api import TokenizerManager, get_disagg, held_back
from sglang_ext.srt.managers.tokenizer.encoder import Images, ItemEncoder, Runs
from sglang_ext.srt.managers.tokenizer.scoring.call import Call, Sequences, bounds_of

# It holds the place of an item that has failed, so that no array needs a case for those.
_STAND_IN = array("q", [2]), array("q", [2])
_VALUES = f"{MAX_VALUES} values (scored tokens x (top_k + candidates + hidden size))"


class LengthLimit(NamedTuple):
    tokens: int
    reason: str
    code: Code

    @classmethod
    def of(cls, manager: TokenizerManager) -> "LengthLimit":
        window, admitted = manager.model_config.context_len, manager.max_req_input_len
        if admitted is not None and admitted + held_back(manager) < window:
            return cls(admitted, "what the KV pool holds; see --max-total-tokens", Code.TOO_LARGE)
        return cls(window + 1, f"the context window of {window}, plus one", Code.TOO_LONG)

    def check(self, length: int, subject: str = "") -> None:
        if length > self.tokens:
            cause = f"{subject}has {length} tokens, and the limit is {self.tokens} ({self.reason})"
            raise ItemError(cause, self.code)


def read(body: object, encoder: ItemEncoder) -> Call:
    """`body` is a call's fields, or their JSON in a bytearray."""
    options = parse_request(decode(body) if isinstance(body, bytearray) else body)
    config = encoder.manager.model_config
    _check_options(options, encoder.manager)
    call = Call(options, [None] * len(options.items))
    ids, lengths, counts = _read_items(call, encoder.with_cache(options.items))
    run_bounds = bounds_of(lengths)
    call.sequences = Sequences.of(ids, run_bounds, run_bounds[bounds_of(counts)])
    _check_tokens(call, ids, config.vocab_size)
    values = 0 if options.tokenize_only else _count_values(call, config.hidden_size)
    call.reply_bytes = 8 * values + 32 * len(ids)
    return call


def _check_options(options: ScoreRequest, manager: TokenizerManager) -> None:
    vocab_size = manager.model_config.vocab_size
    if not manager.is_generation:
        raise ValueError("scoring needs a language model, and this server has an embedding model")
    if get_disagg().disaggregation_mode == "decode" and not options.tokenize_only:
        raise ValueError("a decode server cannot score: send the call straight to a prefill server")
    if options.return_text and not (options.tokenize_only and manager.tokenizer is not None):
        raise ValueError("return_text needs tokenize_only, and a server with a tokenizer")
    if options.top_k > vocab_size:
        raise ValueError(f"top_k: must not exceed the vocabulary's size, {vocab_size}")
    if options.return_hidden_states and options.guidance_scale != 1:
        raise ValueError("return_hidden_states cannot be combined with guidance_scale")
    if options.candidate_ids is not None:
        try:
            _check_candidates(options.candidate_ids, vocab_size)
        except ItemError as error:
            raise ValueError(str(error)) from None


def _read_items(call: Call, encoder: ItemEncoder) -> tuple[np.ndarray, list[int], list[int]]:
    """Return the ids of all items, the length of each run of them, and each item's run count."""
    limit, ids = LengthLimit.of(encoder.manager), array("q")
    lengths, counts, total, negatives = list[int](), [], 0, 0
    for index, given in enumerate(call.options.items):
        if not call.options.max_tokens and (own := _append_plain_ids(ids, given, limit.tokens)):
            total += own[0] + own[1]
        else:
            runs, length = _read_item(call, index, encoder, limit)
            ids.frombytes(b"".join(runs))
            own = tuple(map(len, runs))
            total, negatives = total + length, negatives + len(call.negatives.get(index, ()))
        lengths += own
        counts.append(len(own))
        # One item alone may be longer, under `tokenize_only`.
        if (total > MAX_TOKENS or negatives > MAX_TOKENS) and index:
            raise TooLarge(f"items[{index}]: takes the call past its limit of {MAX_TOKENS} tokens")
    return np.frombuffer(ids, np.int64), lengths, counts


def _append_plain_ids(ids: Any, item: Any, most: int) -> tuple[int, ...]:
    """Return the two lengths of an item that is only lists of ids. Any other is left for later.

    Without this shortcut, items of 8 tokens take a tenth longer to score.
    """
    if type(item) is not dict or len(item) != 2:
        return ()
    before, after = item.get("context"), item.get("continuation")
    if type(before) is type(after) is list and before and 0 < len(after) <= most - len(before):
        try:
            ids.fromlist(before + after)  # appends all, or nothing
        except (TypeError, OverflowError):
            return ()
        return len(before), len(after)
    return ()


def _read_item(
    call: Call, index: int, encoder: ItemEncoder, limit: LengthLimit
) -> tuple[Runs, int]:
    """Return an item's runs, and its tokens. Those count even if it fails, since they took time."""
    options, length = call.options, 0
    try:
        context, continuation, item = parse_item(options.items[index])
        runs, images = encoder.encode(context, continuation, item, options)
        length = sum(map(len, runs))
        if not len(runs[1]):
            raise ItemError("is empty, and needs at least 1 token", Code.EMPTY, "continuation")
        if options.max_tokens:
            runs = _first(options.max_tokens, runs, images)
        if length > limit.tokens and not options.tokenize_only:
            limit.check(sum(map(len, runs)))
        if images:
            call.images[index] = _checked_images(images, runs, options, encoder.manager)
        if item is not PLAIN_ITEM and not options.tokenize_only:
            _read_extras(call, index, item, runs, encoder)
    except (ValueError, RecursionError) as error:
        call.fail(index, error if isinstance(error, ItemError) else ItemError(str(error)))
        runs = _STAND_IN
    return runs, length


def _first(count: int, runs: Runs, images: Images | None) -> Runs:
    """Return the runs up to the scored token of this number."""
    for index in range(1, len(runs), 2):
        if count <= len(runs[index]):
            runs = [*runs[:index], runs[index][:count]]
            break
        count -= len(runs[index])
    if images and images.end > sum(map(len, runs)):
        raise ItemError("max_tokens would cut off an image")
    return runs


def _checked_images(
    images: Images, runs: Runs, options: ScoreRequest, manager: TokenizerManager
) -> Images:
    if options.tokenize_only:
        raise ItemError("tokenize_only cannot be combined with images")
    if manager.mm_processor is None:
        raise ItemError("this model takes no images", Code.BAD_IMAGE)
    if options.guidance_scale != 1 and len(runs[0]) < images.end:
        raise ItemError("under guidance, images must come before the scored turns")
    return images


def _read_extras(call: Call, index: int, item: Item, runs: Runs, encoder: ItemEncoder) -> None:
    """Note an item's own candidates and its negative context."""
    vocab_size = encoder.manager.model_config.vocab_size
    if (candidates := item.candidate_ids) is not None:
        _check_candidates(candidates, vocab_size)
        if len(candidates) != (scored := sum(map(len, runs[1::2]))):
            cause = f"has {len(candidates)} lists, for a continuation of {scored} tokens"
            raise ItemError(cause, Code.CANDIDATE_COUNT, "candidate_ids")
        call.candidates[index] = candidates.astype(np.int32)
    if item.negative_context is not None and call.options.guidance_scale != 1:
        try:
            call.negatives[index] = negative = encoder.negative(item, call.options)
            if unknown := unknown_token(negative, vocab_size):
                raise ItemError(unknown, Code.UNKNOWN_TOKEN)
            LengthLimit.of(encoder.manager).check(len(negative) + sum(map(len, runs[1:])))
        except ValueError as error:
            code = error.code if isinstance(error, ItemError) else Code.INVALID
            raise ItemError(str(error), code, "negative_context") from error


def _check_candidates(ids: np.ndarray, vocab_size: int) -> None:
    if not 1 <= ids.shape[-1] <= vocab_size:
        raise ItemError(f"a list must hold 1 to {vocab_size} ids", field="candidate_ids")
    if cause := unknown_token(ids, vocab_size):
        raise ItemError(cause, Code.UNKNOWN_TOKEN, "candidate_ids")


def _check_tokens(call: Call, ids: np.ndarray, vocab_size: int) -> None:
    """Find the ids outside the vocabulary, and the booleans that have become 0 or 1."""
    bounds, starts = call.sequences.bounds, call.sequences.starts

    def items_with(is_suspect: np.ndarray) -> list[int]:
        return np.unique(bounds.searchsorted(np.flatnonzero(is_suspect), "right") - 1).tolist()

    for index in items_with(ids.view(np.uint64) >= vocab_size):
        parts = np.split(ids[bounds[index] : bounds[index + 1]], [starts[index] + 1])
        for name, part in zip(("context", "continuation"), parts, strict=True):
            if cause := unknown_token(part, vocab_size):
                call.fail(index, ItemError(cause, Code.UNKNOWN_TOKEN, name))
    for index in items_with(ids <= 1):
        for name in "context", "continuation":
            given = call.options.items[index].get(name)
            if isinstance(given, (list, tuple)) and bool in map(type, given):
                call.fail(index, ItemError("must be a list of token ids", field=name))


def _count_values(call: Call, hidden_size: int) -> int:
    options, shared = call.options, call.options.candidate_ids
    widths = np.full(len(call.results), 0 if shared is None else len(shared))
    widths[list(call.candidates)] = [own.shape[1] for own in call.candidates.values()]
    widths += options.top_k + hidden_size * options.return_hidden_states
    values = widths * call.sequences.scored
    for index in np.flatnonzero(values > MAX_VALUES).tolist():
        call.fail(index, ItemError(f"is past the limit of {_VALUES}", Code.TOO_LARGE))
    values[list(call.failed)] = 0
    if (index := values.cumsum().searchsorted(MAX_VALUES, "right")) < len(values):
        raise TooLarge(f"items[{index}]: takes the call past its limit of {_VALUES}")
    return int(values.sum())
