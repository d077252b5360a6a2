"""`sglang-ext score` into a folder: one worker's share of the input files."""

import asyncio
import itertools
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress

from tqdm import tqdm

from sglang_ext.cli.engine import Target
from sglang_ext.client.client import Client, check_model
from sglang_ext.data.read import Input
from sglang_ext.data.score import Scoring, check_kept, scored
from sglang_ext.data.witness import Witness, check_labels
from sglang_ext.data.write import Writing, announcement, folder, resume
from sglang_ext.data.write.writer import Record, ScoreTotals


class Worker:
    def __init__(self, source: Input, target: Target, scoring: Scoring, writing: Writing) -> None:
        assert writing.output
        self.source, self.target, self.scoring, self.writing = source, target, scoring, writing
        self.blank = scoring.blank(source.layout)
        self.options = resume.as_flags(scoring, source.layout)
        self.folder, self.totals = folder.Folder(writing.output, source.files), ScoreTotals(source)
        self.first: Record | None = None  # of a finished file, which all others must match
        self.written = set[str]()
        self.has_met_others = False

    def run(self) -> ScoreTotals:
        finished, (index, count) = self.folder.finished(), self.writing.shard or (0, 1)
        names, todo = set(finished), []
        for file in self.source.files[index::count]:
            if self.folder.targets[file] in names:
                self._hold(record := self.folder.own_record(file, self.writing.resume))
                if self.writing.resume:
                    self.totals.merge(record["totals"])
                    continue
            todo.append(file)
        earlier = self._one_of(finished)
        if todo or (earlier and self.target.url):
            # A finished run checks its server, if that is there.
            with suppress(*() if todo else [ConnectionError]), ExitStack() as stack:
                self._score(self.source.only(todo), earlier, stack)
        return self.totals

    def _score(self, source: Input, earlier: tuple[str, Record] | None, stack: ExitStack) -> None:
        """All files are one stream, so that the model has work while one of them is closed."""
        rows = source.up_to_failure(source.read())
        for first in (peeked := list(itertools.islice(rows, 1))):
            if source.ends_run(first):
                raise first.failure
            if first.error is None:
                print(announcement(first), file=sys.stderr)
        client = self.target.connect(None, stack)
        client.describe()
        self._score_again(earlier, client)
        stream = itertools.chain(peeked, rows)
        calls = scored(stream, client, self.scoring, Witness(), self.target.concurrency)
        files = folder.by_file(stack.enter_context(closing(calls)), len(source.files))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="sglang-ext-"))
        bar = stack.enter_context(tqdm(source.files, unit=" files", leave=False))
        for number, (file, parts) in enumerate(zip(bar, files, strict=True), 1):
            run = {"model": client.model, "loaded": self.target.loaded, "options": self.options}
            own, totals = source.only([file]), ScoreTotals(source)
            shard = folder.Shard(scratch, own, self.blank, resume.new_record(run))
            for part in source.until_failure(parts):
                client.backend.run(asyncio.to_thread(shard.write, part))
                totals.write(part)
            whole = client.backend.run(asyncio.to_thread(shard.close, totals.counts()))
            if number.bit_count() == 1:  # a listing for every file would take quadratic time
                self._meet_others(client)
            client.backend.run(asyncio.to_thread(self.folder.publish, whole, file))
            self.written.add(self.folder.targets[file])
            self.totals.merge(totals.counts())
        self._meet_others(client)

    def _meet_others(self, client: Client) -> None:
        """Workers that start together find no finished file at first, so they look again."""
        if not self.has_met_others:
            others = (name for name in self.folder.finished() if name not in self.written)
            self._score_again(self._one_of(others), client)

    def _one_of(self, names: Iterable[str]) -> tuple[str, Record] | None:
        """Return a finished file with its record, one with results if there is any."""
        found = None
        for name in names:
            if record := self.folder.record(name):
                self._hold(record)
                found = name, record
                if record["totals"]["items"]:
                    break
        return found

    def _hold(self, record: Record) -> None:
        """Refuse a finished file of other options, or of another model than the rest."""
        resume.check_options(record, self.options)
        self.target.check_loaded(record["loaded"])
        self.first = self.first or record
        if not self.target.any_model:
            self._check_models(self.first["model"], record["model"])

    def _score_again(self, finished: tuple[str, Record] | None, client: Client) -> None:
        if finished is None or not client.same_model:
            return
        assert client.model
        name, record = finished
        rows = self.folder.sample(name, record, self.source, type(self.blank))
        self._check_models(record["model"], client.model)
        check_kept(rows, client, self.scoring)
        check_labels(record["model"], client.weights)
        self.has_met_others = bool(rows)

    @staticmethod
    def _check_models(earlier: Record, now: Record) -> None:
        check_model({key: x for key, x in earlier.items() if key != "weights"}, now)
        check_labels(earlier, now.get("weights", ()))
