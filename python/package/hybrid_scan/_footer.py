"""Questions that need no data page."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from . import _arguments, _native
from ._arguments import READ_SETTINGS, StorageOptions
from ._inputs import Input, Inputs, locate_one
from ._read import read_parquet
from ._result import to_table


def _open(path: Input, storage_options: StorageOptions | None) -> _native.File:
    session = _arguments.session(READ_SETTINGS, storage_options=storage_options)
    return _native.File(session, locate_one(session, path))


def read_schema(paths: Inputs, *, storage_options: StorageOptions | None = None) -> pa.Schema:
    """The schema that `read_parquet` gives: that of all the files merged, then Hive columns."""
    return read_parquet(paths, storage_options=storage_options).schema


def read_metadata(path: Input, *, storage_options: StorageOptions | None = None) -> dict[str, Any]:
    """A file's footer as plain dicts and lists.

    Beside facts of the whole file it has `key_value_metadata`, `columns` with a dict for each
    leaf column, and `row_groups`, whose own `columns` have each chunk's sizes and statistics.
    """
    file = _open(path, storage_options)
    [summary], pairs, leaves, chunks = (to_table(each).to_pylist() for each in file.describe())
    bounds = [to_table(each).to_pylist() for each in file.bounds()]
    groups = [{"num_rows": 0, "columns": []} for _ in range(summary["row_groups"])]
    group: dict[str, Any]
    for chunk in chunks:
        index = chunk.pop("row_group")
        group = groups[index]
        group["num_rows"] = chunk.pop("num_rows")
        chunk["encodings"] = chunk["encodings"].split(",")
        group["columns"].append(chunk | bounds[len(group["columns"])][index])
    return {
        **summary,
        "key_value_metadata": {pair["key"]: pair["value"] for pair in pairs},
        "columns": leaves,
        "row_groups": groups,
    }


def probe_bloom_filter(
    path: Input, column: str, value: object, *, storage_options: StorageOptions | None = None
) -> list[bool | None]:
    """For each row group, whether its bloom filter for `column`, a dotted path, may hold `value`.

    `False` is certain. `None` means that the row group has no filter that can tell.
    """
    operand = _arguments.operands([value])
    return _open(path, storage_options).probe(column, operand)
