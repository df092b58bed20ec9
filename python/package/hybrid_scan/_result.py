"""What a read returns."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from . import _native, _numpy, _pandas, _preview
from ._device import DeviceBatch

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray


class SkippedFile(NamedTuple):
    """A location that `skip_unreadable` left out."""

    path: str
    reason: str


def to_table(batches: _native.Batches) -> pa.Table:
    return pa.RecordBatchReader.from_stream(batches).read_all()


class Result:
    """A planned read. It holds no rows, and runs each time that something consumes it.

    Pass it to anything that reads an Arrow C stream, such as `pyarrow.table`, `polars.DataFrame`
    or a DuckDB query.
    """

    def __init__(self, query: _native.Query, skipped: Iterable[tuple[str, str]] = ()) -> None:
        self._query = query
        self.skipped_files = [SkippedFile(*entry) for entry in skipped]

    @property
    def schema(self) -> pa.Schema:
        """The names and types of the columns."""
        return pa.RecordBatchReader.from_stream(self._query.empty()).schema

    @property
    def metrics(self) -> dict[str, int]:
        """The scan's counters in the latest run. Empty before the first."""
        return self._query.metrics()

    def head(self, rows: int = 10) -> Result:
        """A result of only the first `rows`, which reads no more than it takes to find them."""
        if operator.index(rows) < 0:
            raise ValueError(f"a limit cannot be negative, as {rows} is")
        return type(self)(self._query.head(min(rows, sys.maxsize)), self.skipped_files)

    def to_arrow(self) -> pa.Table:
        """All the rows, in the buffers that they were decoded into."""
        return to_table(self._query.collect())

    def to_batches(self) -> Iterator[pa.RecordBatch]:
        """The rows as they are decoded. Dropping the iterator stops the scan."""
        for batches in self._query.stream():
            yield from pa.RecordBatchReader.from_stream(batches)

    def to_pandas(
        self,
        *,
        dtype_backend: _pandas.DtypeBackend = "numpy",
        decimals: _pandas.Decimals = "object",
    ) -> pd.DataFrame:
        """All the rows as a frame.

        Args:
            dtype_backend: "numpy" for the dtypes of `pandas.read_parquet`, or "pyarrow" for
                Arrow dtypes, which need no copy.
            decimals: "object" keeps decimals exact, and "float" makes them `float64`.
        """
        _pandas.check_options(dtype_backend, decimals)
        return _pandas.to_pandas(self.to_arrow(), dtype_backend, decimals)

    def to_numpy(self) -> dict[str, NDArray[Any]]:
        """Each column as a writable array. Lists of one length, as embeddings are, add a dimension.

        The columns must be numbers or booleans, with no nulls.
        """
        _numpy.check_types(self.schema)
        table = self.to_arrow()
        return {name: _numpy.to_numpy(name, table.column(name)) for name in table.column_names}

    def to_device_batches(self) -> Iterator[DeviceBatch]:
        """The rows in file order, decoded on a GPU and left there."""
        return map(DeviceBatch, self._query.on_device())

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        return self._query.export()

    def __repr__(self) -> str:
        columns = ", ".join(f"{field.name}: {field.type}" for field in self.schema)
        return f"<hybrid_scan.Result {columns}>"

    def _repr_html_(self) -> str:
        return _preview.to_html(self.head(_preview.ROWS + 1).to_arrow())


class TakenRows(Result):
    """The result of `take`, whose rows are not in the order of their files."""

    def to_arrow(self) -> pa.Table:
        return _pandas.without_range_index(super().to_arrow())
