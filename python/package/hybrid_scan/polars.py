"""A Polars `LazyFrame` whose columns, predicates and limit reach the scan."""

from __future__ import annotations

from collections.abc import Iterator

try:
    import polars as pl
    from polars.io.plugins import register_io_source
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "hybrid_scan.polars needs Polars: install hybrid-scan[polars]", name=error.name
    ) from error

from . import _arguments, _native
from ._arguments import READ_SETTINGS, Device, NativeFilter, Settings, StorageOptions
from ._inputs import Inputs, locate
from ._polars_filter import to_filter
from ._result import Result

__all__ = ["scan_parquet"]

# Polars keeps strings as views.
_SETTINGS: Settings = {
    **READ_SETTINGS,
    "datafusion.execution.parquet.schema_force_view_types": True,
}
_FRAME_ROWS = 100_000


def scan_parquet(
    paths: Inputs,
    *,
    device: Device = "auto",
    threads: int | None = None,
    memory_limit: int | None = None,
    settings: Settings | None = None,
    storage_options: StorageOptions | None = None,
) -> pl.LazyFrame:
    """A lazy frame of the rows that `hybrid_scan.read_parquet` returns for the same arguments."""
    session = _arguments.session(
        _SETTINGS, device, threads, memory_limit, settings, storage_options
    )
    locations = locate(session, paths)

    def plan(columns: list[str] | None, terms: NativeFilter) -> _native.Query:
        return _native.Scan.open(session, locations, columns, terms, True, False, False).query()

    whole = plan(None, None)
    schema = Result(whole).schema

    def read(
        columns: list[str] | None, predicate: pl.Expr | None, rows: int | None, size: int | None
    ) -> Iterator[pl.DataFrame]:
        # Polars counts `rows` before the predicate, and the scan would count them after it.
        terms = to_filter(predicate, schema) if predicate is not None and rows is None else None
        query = plan(columns, terms)
        stream = (query if rows is None else query.head(rows)).stream()
        while (batches := stream.gather(size or _FRAME_ROWS)) is not None:
            frame = pl.DataFrame(batches)
            yield frame if predicate is None else frame.filter(predicate)

    return register_io_source(
        read, schema=pl.DataFrame(whole.empty()).schema, validate_schema=True, is_pure=True
    )
