"""`Input`: the files of a data set, as one stream of rows with their items."""

import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

from sglang_ext.api.errors import Code
from sglang_ext.data.read import formats, images, items, templates
from sglang_ext.data.read.files import File
from sglang_ext.data.read.layouts import Layout
from sglang_ext.data.rows import Row, without_nulls


class Input:
    """With `skip_errors`, the output has a column for errors, which no row may have of its own."""

    def __init__(
        self,
        files: Sequence[File],
        reading: formats.Reading,
        layout: Layout,
        skip_errors: bool,
        limit: int | None = None,
    ) -> None:
        self.files, self.reading, self.layout = files, reading, layout
        self.skip_errors, self.limit, self.names_files = skip_errors, limit, len(files) > 1
        self.error_field = layout.error_field if skip_errors else None
        self._results = layout.results(layout.field)  # a row with no layout gets those of the last

    def only(self, files: Sequence[File]) -> "Input":
        part = copy.copy(self)
        part.files = files
        return part

    @property
    def title(self) -> str:
        first = os.path.basename(self.files[0].name)
        return first if len(self.files) == 1 else f"{first} and {len(self.files) - 1} more"

    def read(self, preview: bool = False) -> Iterator[Row]:
        """Yield every row. Errors come as rows too, so that the rows before them can be scored.

        A preview leaves out pipes, which can be read only once, and loads no image.
        """
        return itertools.islice(self._rows(preview), self.limit)

    def _rows(self, preview: bool) -> Iterator[Row]:
        for index, file in enumerate(self.files):
            if preview and file.is_pipe:
                continue
            name, folder = file.name if self.names_files else "", file.folder
            try:
                for row in formats.rows(file, self.reading, self.layout.columns):
                    row.name, row.file = f"{name}, {row.name}" if name else row.name, index
                    for key, value in file.partitions:
                        row.fields.setdefault(key, value)
                    yield self.prepared(row, folder, check_only=preview)
            except (ValueError, OSError) as error:
                yield Row(name, {}, str(error), ends_run=True, file=index)
                return

    def ends_run(self, row: Row) -> bool:
        goes_on = self.skip_errors or row.error_code == Code.EMPTY
        return row.error is not None and (row.ends_run or not goes_on)

    def up_to_failure(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the rows up to the first whose error ends the run, and that one too."""
        for row in rows:
            yield row
            if self.ends_run(row):
                return

    def until_failure(self, calls: Iterable[list[Row]]) -> Iterator[list[Row]]:
        """Yield scored rows, and raise the error of the first that ends the run."""
        for rows in calls:
            good = list(itertools.takewhile(lambda row: not self.ends_run(row), rows))
            if good:
                yield good
            if len(good) < len(rows):
                raise rows[len(good)].failure

    def prepared(self, row: Row, folder: str = "", check_only: bool = False) -> Row:
        """Give the row its items, with the images that lie in `folder`."""
        if self.with_items(row).error is None:
            images.load(row, folder, check_only)
        return row

    def with_items(self, row: Row) -> Row:
        """Give the row its items, or the error that says why it has none."""
        given = {k: without_nulls(v) for k, v in row.fields.items()} if row.types else row.fields
        try:
            if row.error is None and (plain := items.of_plain_text(given, self.layout)):
                (row.columns, row.items), self._results = plain, list(plain[1])
            elif row.error is None:
                choice = self.layout.choose(known := self.layout.known(given))
                self._results = self.layout.results(choice.scored)
                row.columns = choice.columns
                written = self.layout.template and templates.render(self.layout.template, given)
                row.items = items.items(known, choice, self.layout, written or None)
        except ValueError as error:
            row.error = str(error)
        row.items = row.items or {name: {} for name in self._results}
        if self.layout.error_field in given or not given.keys().isdisjoint(row.items):
            self._drop_earlier_results(row)
        return row

    def _drop_earlier_results(self, row: Row) -> None:
        """An output is valid input. Any other field with the name of a result would be lost."""
        error_field = self.layout.error_field
        taken = [name for name in row.items if not _is_result(row.fields.get(name))]
        if row.error:
            row.items, taken = {k: item for k, item in row.items.items() if k not in taken}, []
        if row.fields.keys() & row.items:
            dropped = *row.items, error_field
            row.fields = {key: value for key, value in row.fields.items() if key not in dropped}
        elif self.skip_errors and row.fields.get(error_field) is not None:
            taken.append(error_field)
        if taken:
            row.error = f'the result would replace its own "{taken[0]}": see --score-field'
            row.ends_run = True


def _is_result(value: object) -> bool:
    return value is None or (
        isinstance(value, dict)
        and bool(value.keys() & {"sum_logprob", "sum_logprobs", "top1_agrees"})
    )
