"""`TableScorer`: an Arrow table in, and the same table with the command's result columns out."""

import dataclasses
import gc
import itertools
import uuid
from contextlib import closing
from functools import partial
from typing import Any, Self

import pyarrow as pa

from sglang_ext.client.client import Client
from sglang_ext.client.http import RETRIES
from sglang_ext.data.read import Input, formats
from sglang_ext.data.read.layouts import Layout
from sglang_ext.data.score import Scoring, scored
from sglang_ext.data.witness import Witness
from sglang_ext.data.write.parquet import ResultColumns
from sglang_ext.srt import engines


class TableScorer:
    """Scores with the server at `url`, or with an Engine that it starts for `model`.

    `options` are the command's flags for columns and scoring, such as `field` and `top_k`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        model: str | None = None,
        engine_options: dict[str, Any] | None = None,
        api_key: str | None = None,
        retries: int = RETRIES,
        concurrency: int = 8,
        any_model: bool = False,
        skip_errors: bool = False,
        **options: Any,
    ) -> None:
        self._arguments = {k: v for k, v in locals().items() if k not in ("self", "options")}
        self._arguments |= options
        if (url is None) == (model is None) or (engine_options and model is None):
            raise ValueError("give either url, or model with any engine_options")
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        names = [{field.name for field in dataclasses.fields(kind)} for kind in (Layout, Scoring)]
        if unknown := options.keys() - set.union(*names):
            raise TypeError(f"TableScorer has no option {', '.join(sorted(unknown))}")
        layout, scoring = ({k: options[k] for k in own & options.keys()} for own in names)
        self._source = Input([], formats.Reading(), Layout(**layout), skip_errors)
        self._scoring, self._concurrency = Scoring(**scoring), concurrency
        self._columns = ResultColumns(self._source, self._scoring.blank(self._source.layout))
        loading = {"log_level": "error"} | (engine_options or {})
        self._engine = None if model is None else engines.start(model_path=model, **loading)
        self._client, self._witness = Client(url or self._engine, api_key, retries), Witness()
        self._client.same_model = not any_model

    def __call__(self, table: pa.Table) -> pa.Table:
        if not isinstance(table, pa.Table):
            raise TypeError(
                f"TableScorer takes a pyarrow.Table, not {type(table).__name__}: give Ray "
                'batch_format="pyarrow", or datasets with_format("arrow") and batched=True'
            )
        source, done = self._source, []
        given = map(source.prepared, formats.arrow_rows(table.schema, table.to_batches(64)))
        calls = scored(given, self._client, self._scoring, self._witness, self._concurrency, False)
        with closing(calls):
            for row in itertools.chain.from_iterable(calls):
                if source.ends_run(row):
                    raise row.failure
                done.append(row)
        for name, column in self._columns.of(done, table.schema).items():
            kept = table.drop_columns(name) if name in table.column_names else table
            table = kept.append_column(name, column)
        return table

    def close(self) -> None:
        """End the Engine, if this scorer started one."""
        if self._engine is not None:
            self._engine.shutdown()
            self._engine = None
            gc.unfreeze()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """`datasets` reuses a result whose function pickles alike, but weights may have changed."""
        return partial(TableScorer, **self._arguments), (), {"_unique": uuid.uuid4().hex}
