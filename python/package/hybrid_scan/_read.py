"""Reading rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import pyarrow as pa

from . import _arguments, _native
from ._arguments import READ_SETTINGS, ArrowStream, Device, Filters, Settings, StorageOptions
from ._inputs import Inputs, locate
from ._result import Result, TakenRows
from .errors import QueryError, RowIndexError


def read_parquet(
    paths: Inputs,
    columns: Iterable[str] | None = None,
    filters: Filters | None = None,
    *,
    limit: int | None = None,
    device: Device = "auto",
    ignore_missing_columns: bool = False,
    skip_unreadable: bool = False,
    categoricals: bool = False,
    ordered: bool = True,
    threads: int | None = None,
    memory_limit: int | None = None,
    settings: Settings | None = None,
    storage_options: StorageOptions | None = None,
) -> Result:
    """Plans one scan of some Parquet files. Only their footers are read until it is consumed.

    Args:
        paths: A file, folder, glob or URL, or a list of those in one store. Or bytes or a seekable
            file, or a list of those.
        columns: The columns to return, in this order. The filter may use others.
        filters: A SQL predicate, a list of `(column, operator, value)` that must all hold, or a
            list of such lists of which one must.
        limit: Return only so many of the rows that pass the filter.
        device: Where pages are decoded.
        ignore_missing_columns: Leave out those of `columns` that no file has.
        skip_unreadable: Leave out files that are missing or whose footer cannot be read, and
            list them in the result's `skipped_files`.
        categoricals: Return dictionary-encoded string and binary columns as dictionaries.
        ordered: Return rows in file order. Without it, threads can share a row group.
        threads: How many cores the scan may use. The default is all of them.
        memory_limit: Bytes for the pages in flight. Returned rows do not count.
        settings: Any `hybrid_scan.*` or `datafusion.*` settings.
        storage_options: Credentials and the like for this call, such as `aws_access_key_id`.
    """
    names, predicate = _arguments.column_names(columns), _arguments.native_filter(filters)
    defaults = {
        **READ_SETTINGS,
        "datafusion.execution.parquet.enable_rle_to_dictionary": categoricals,
    }
    session = _arguments.session(defaults, device, threads, memory_limit, settings, storage_options)
    locations = locate(session, paths)
    scan = _native.Scan.open(
        session, locations, names, predicate, ordered, ignore_missing_columns, skip_unreadable
    )
    result = Result(scan.query(), scan.skipped)
    return result if limit is None else result.head(limit)


def sql(
    query: str,
    tables: Mapping[str, Inputs | ArrowStream] | None = None,
    *,
    limit: int | None = None,
    device: Device = "auto",
    threads: int | None = None,
    memory_limit: int | None = None,
    settings: Settings | None = None,
    storage_options: StorageOptions | None = None,
) -> Result:
    """Plans a DataFusion query.

    `tables` gives each name its Parquet locations, or Arrow data, which is read into memory at
    once. The query may also name a location, as in `FROM 'a.parquet'`. The other arguments are
    those of `read_parquet`.
    """
    defaults = {"datafusion.optimizer.expand_views_at_output": True}
    session = _arguments.session(defaults, device, threads, memory_limit, settings, storage_options)
    spellings: dict[bytes, str] = {}
    for name, table in (tables or {}).items():
        if (first := spellings.setdefault(name.encode().lower(), name)) != name:
            raise QueryError(f"SQL would take the tables {first} and {name} for one: rename one")
        if isinstance(table, ArrowStream):
            session.register_arrow(name, table)
        else:
            session.register_parquet(name, locate(session, table))
    result = Result(session.sql(query))
    return result if limit is None else result.head(limit)


def take(
    paths: Inputs,
    indices: Iterable[int],
    columns: Iterable[str] | None = None,
    *,
    device: Device = "auto",
    settings: Settings | None = None,
    storage_options: StorageOptions | None = None,
) -> Result:
    """Plans a read of the rows at `indices`, in that order and as often as given.

    They count the rows that `read_parquet(paths)` returns, through all the files.
    """
    names = _arguments.column_names(columns)
    positions = pa.table({"index": indices if hasattr(indices, "__array__") else list(indices)})
    given = positions.column(0)
    if given.null_count or (len(given) and not pa.types.is_integer(given.type)):
        raise TypeError("indices must be integers, with no nulls")
    try:
        positions = positions.cast(pa.schema({"index": pa.uint64()}))
    except pa.ArrowInvalid as error:
        raise RowIndexError(f"an index is negative: {error}") from None
    session = _arguments.session(
        READ_SETTINGS, device, settings=settings, storage_options=storage_options
    )
    scan = _native.Scan.open(session, locate(session, paths), names, None, True, False, False)
    return TakenRows(_native.Query.take(scan, positions))
