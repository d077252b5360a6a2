"""A comparison is two streams, zipped: the reference scores each row, and then the other model.

Two Engines never run together: the reference's results wait in a temporary file. Beside a server,
rows go straight from one model to the other.
"""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
from tqdm import tqdm

from sglang_ext.api.errors import Code
from sglang_ext.api.results import Score
from sglang_ext.cli.compare import kl
from sglang_ext.cli.compare.html import ALTERNATIVES, KlPage
from sglang_ext.cli.compare.models import Model
from sglang_ext.cli.engine import Target
from sglang_ext.data.read import Input
from sglang_ext.data.rows import Row
from sglang_ext.data.score import Scoring
from sglang_ext.data.witness import Witness
from sglang_ext.data.write import Output, Writing, resume

# For the lower bound, where a head cannot be had.
_DEFAULT_TOP_K = 100
_OTHER_TOKENS = (
    "the two models make different tokens of it, so their tokenizers or chat templates differ"
)


@dataclass(frozen=True)
class Comparing:
    """The command's options for comparing, under the names of its flags."""

    top_k: int | None = None  # of a lower bound. None asks for the exact KL.
    stride: int | None = None
    window: int | None = None
    max_tokens: int | None = None
    head_device: str | None = None


def compare(
    source: Input, first: Target, second: Target, comparing: Comparing, writing: Writing
) -> kl.KlTotals:
    stride, turns = comparing.stride, source.layout.scored_turns
    options = resume.as_flags(source.layout) | {"--stride": stride, "--window": comparing.window}
    options["--max-tokens"] = comparing.max_tokens
    with ExitStack() as stack:
        output = Output(writing, source, kl.BLANK, totals := kl.KlTotals(stack), stack)
        earlier = output.record or {"options": {}}
        resume.check_options(earlier, options)
        rows = map(_without_candidates, output.remaining({}))
        kept, device = list(map(_without_candidates, output.sample)), comparing.head_device
        witnesses = Witness(kept, "reference_logprobs"), Witness(kept, "other_logprobs")
        reference = Model(first, earlier.get("reference"), witnesses[0], device)
        other = Model(second, earlier.get("model"), witnesses[1], device)
        if len({reference.checksum, other.checksum} - {None}) > 1:
            raise ValueError(f"{first.model} and {second.model} have different tokenizers")
        bound = totals.bound = comparing.top_k or earlier["options"].get("--top-k")
        if not (output.first or writing.html) and bound == earlier["options"].get("--top-k", 0):
            output.write([], earlier, None)  # finished, so no model need load
            return totals

        engines = stack.enter_context(ExitStack())
        reference.start(engines, wants_head=bound is None)
        k = min(bound or _DEFAULT_TOP_K, reference.vocab_size)
        resume.check_options(earlier, {"--top-k": None if reference.head else k})
        # Both models must see the same contexts.
        window = stride and reference.client.window(comparing.window)
        scoring = Scoring(input_ids=True, scored_turns=turns, stride=stride, window=window)
        scoring = replace(scoring, max_tokens=comparing.max_tokens)
        scored = reference.stream(rows, scoring, max(k, ALTERNATIVES), background=True)
        engines.callback(scored.close)
        firsts = source.up_to_failure(itertools.chain.from_iterable(scored))
        if not (first.url or second.url):
            file = stack.enter_context(tempfile.TemporaryFile())
            firsts = _spooled(tqdm(firsts, "reference", output.count, leave=False), reference, file)
            engines.close()

        other.start(engines, wants_head=reference.head is not None)
        totals.bound = options["--top-k"] = None if other.head else k
        resume.check_options(earlier, options)
        firsts, copies = itertools.tee(firsts)
        copies = (_for_other(row, other, k) for row in copies)
        seconds = engines.enter_context(closing(other.stream(copies, scoring, ALTERNATIVES)))
        pages = [KlPage(writing.html, output, other.client, stack)] if writing.html else []
        run = {"reference": reference.client.model, "loaded": None, "options": options}
        compared = (_compared(firsts, call, reference, other, k) for call in seconds)
        output.write(compared, run, other.client, *pages)
    return totals


def _without_candidates(row: Row) -> Row:
    for item in row.items.values():
        item.pop("candidate_ids", None)
    return row


def _spooled(rows: Iterable[Row], model: Model, file: IO[bytes]) -> Iterator[Row]:
    """Store all rows now, and return an iterator that reads them back."""
    count = 0
    for row in rows:
        row.results = {name: model.compact(result) for name, result in row.results.items()}
        pickle.dump(row, file)
        count += 1
    file.seek(0)
    return (pickle.load(file) for _ in range(count))


def _for_other(row: Row, other: Model, k: int) -> Row:
    """Return a copy with no results. For a lower bound, it asks for the reference's top k."""
    items = dict(row.items)
    for name, result in row.results.items() if other.head is None else ():
        top_ids = result.top_ids[:, :k]
        items[name] = items[name] | {"candidate_ids": top_ids * (top_ids < other.vocab_size)}
    return replace(row, items=items, results={})


def _compared(
    firsts: Iterator[Row], rows: list[Row], reference: Model, other: Model, k: int
) -> list[Row]:
    """Return the other model's rows, with comparisons in place of its scores."""
    places: list[tuple[Row, str]] = []
    pairs: list[tuple[Score, Score]] = []
    for row, first in zip(rows, firsts, strict=False):
        own = {name: (first.results[name], score) for name, score in row.results.items()}
        alike = all(np.array_equal(a.input_ids, b.input_ids) for a, b in own.values())
        if not alike or (row.error_code == Code.CANDIDATE_COUNT):
            row.error, row.ends_run = _OTHER_TOKENS, True
            continue
        places += [(row, name) for name in own]
        pairs += own.values()
    for (row, name), found in zip(places, kl.compare(pairs, reference, other, k), strict=True):
        row.results[name] = found
    return rows
