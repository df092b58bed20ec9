"""From a pyiceberg table to scans of its files."""

from __future__ import annotations

import datetime
import os
import re
from collections import defaultdict
from typing import Any

import pyarrow as pa

try:
    from pyiceberg.manifest import DataFile, FileFormat
    from pyiceberg.table import Table
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "reading Iceberg tables needs pyiceberg: install hybrid-scan[iceberg]", name=error.name
    ) from error

from .. import _native
from .._arguments import NativeFilter, StorageOptions
from ..errors import InvalidFileError, MissingColumnError, QueryError
from .columns import Constants, arrow_schema, refuse_defaults
from .deletes import deleted_rows
from .planning import plan_files, row_filter

# Our storage option for each of a table's properties. Of two for one option, the later counts.
_OPTIONS = {
    f"{prefix}.{name}": f"aws_{name.replace('-', '_')}"
    for prefix in ("client", "s3")
    for name in ("access-key-id", "secret-access-key", "session-token", "region", "endpoint")
} | {
    "s3.anonymous": "aws_skip_signature",
    "s3.force-virtual-addressing": "aws_virtual_hosted_style_request",
}
_LOCAL = "file:///"
_URL = re.compile(r"(?P<scheme>[a-zA-Z][\w+.-]*):(?://(?P<host>[^/]*))?(?P<path>/.*)", re.DOTALL)


def storage_options(table: Table, given: StorageOptions | None) -> StorageOptions:
    """Those that are `given`, or else the table's own. A mix could send its keys elsewhere."""
    if not isinstance(table, Table):
        raise TypeError(f"expected a table that pyiceberg has loaded, not {table!r}")
    if given is not None:
        return given
    known = table.io.properties
    return {option: known[name] for name, option in _OPTIONS.items() if name in known}


def _store_and_path(location: str) -> tuple[str, str]:
    """Iceberg's locations look like URLs, but nothing in them is escaped."""
    url = _URL.fullmatch(location)
    if url is None:
        return _LOCAL, os.path.abspath(location)
    scheme = {"s3a": "s3", "s3n": "s3"}.get(url["scheme"], url["scheme"])
    return f"{scheme}://{url['host'] or ''}/", url["path"]


def _check_readable(file: DataFile) -> None:
    if file.file_format != FileFormat.PARQUET:
        kind = file.file_format.name
        raise InvalidFileError(f"{file.file_path}: it is {kind}, and only Parquet is supported")
    if file.key_metadata is not None:
        raise InvalidFileError(f"{file.file_path}: encrypted Iceberg files are not supported")


def scans(
    session: _native.Session,
    table: Table,
    snapshot_id: int | None,
    columns: list[str] | None,
    predicate: NativeFilter,
    is_ordered: bool,
) -> list[_native.Scan]:
    """At least one. The files of each are in one store, and lack the same partition columns."""
    if snapshot_id is not None and table.snapshot_by_id(snapshot_id) is None:
        raise QueryError(f"the table has no snapshot {snapshot_id}")
    planner = table.scan(snapshot_id=snapshot_id)
    schema = planner.projection()
    fields = arrow_schema(schema, table.name_mapping())
    columns = fields.names if columns is None else columns
    if missing := set(columns).difference(fields.names):
        raise MissingColumnError(f"the table has no column {min(missing)}, only {fields.names}")
    tested, outline = _native.Scan.outline(session, fields.empty_table(), predicate)
    names = {*columns, *tested}
    used = [field for field in schema.fields if field.name in names]
    refuse_defaults(used)

    tasks = plan_files(
        table, planner.update(row_filter=row_filter(outline, schema, table.schema()))
    )
    for task in tasks:
        _check_readable(task.file)
    # A footer is cached under its file's time, which no manifest has.
    snapshot = planner.snapshot()
    seconds = snapshot.timestamp_ms / 1000 if snapshot else 0
    time = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).isoformat()
    constants = Constants(table, used, fields)
    groups: dict[tuple[str, tuple[str, ...]], list[Any]] = defaultdict(list)
    for task, deleted in zip(tasks, deleted_rows(table.io, tasks), strict=True):
        (store, path), values = _store_and_path(task.file.file_path), constants.of(task.file)
        size = task.file.file_size_in_bytes
        entry = (path, size, time, None, None, list(values.values()), 0, deleted)
        groups[store, tuple(values)].append((entry, None))

    found = []
    for (store, keys), parts in (groups or {(_LOCAL, ()): []}).items():
        order = [*(field.name for field in used if field.name not in keys), *keys]
        layout = (store, pa.schema(map(fields.field, order)).empty_table(), len(keys), True)
        found.append(_native.Scan.of_parts(session, layout, parts, columns, predicate, is_ordered))
    return found
