"""Iceberg tables: pyiceberg plans the read, and the files that it lists are ours to scan."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import _arguments, _native
from ._arguments import READ_SETTINGS, Device, Filters, Settings, StorageOptions
from ._result import Result

if TYPE_CHECKING:
    from pyiceberg.table import Table

__all__ = ["read_iceberg"]


def read_iceberg(
    table: Table,
    columns: Iterable[str] | None = None,
    filters: Filters | None = None,
    *,
    snapshot_id: int | None = None,
    device: Device = "auto",
    ordered: bool = True,
    threads: int | None = None,
    memory_limit: int | None = None,
    settings: Settings | None = None,
    storage_options: StorageOptions | None = None,
) -> Result:
    """Plans one scan of a pyiceberg table. No data file is read until it is consumed.

    Args:
        snapshot_id: The snapshot to read, with the schema that it had. The default is the current
            one of `table`, with the current schema.
        storage_options: How to reach the data files. The default is what the table's own `s3.*`
            properties say, and then the environment.

    The other arguments are those of `read_parquet`.
    """
    # Here, so that the package needs no pyiceberg.
    from . import _iceberg

    names, predicate = _arguments.column_names(columns), _arguments.native_filter(filters)
    options = _iceberg.storage_options(table, storage_options)
    session = _arguments.session(READ_SETTINGS, device, threads, memory_limit, settings, options)
    scans = _iceberg.scans(session, table, snapshot_id, names, predicate, ordered)
    return Result(functools.reduce(_native.Scan.followed_by, scans).query())
