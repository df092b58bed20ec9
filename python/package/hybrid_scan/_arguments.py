"""Checking what callers pass, before any I/O, and putting it as the native module takes it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

import pyarrow as pa

from . import _native

Location: TypeAlias = str | os.PathLike[str]
Locations: TypeAlias = Location | Iterable[Location]
Device: TypeAlias = Literal["auto", "gpu", "cpu"]
Settings: TypeAlias = Mapping[str, str | int | bool]
StorageOptions: TypeAlias = Mapping[str, str | int | bool | None]
Term: TypeAlias = tuple[str, str, Any]
Filters: TypeAlias = str | Sequence[Term] | Sequence[Sequence[Term]]
NativeFilter: TypeAlias = str | list[list[tuple[str, str, pa.Table]]] | None

_OPERATORS = {name: name for name in ("==", "!=", "<", "<=", ">", ">=", "in", "not in")} | {
    "=": "==",
    "not_in": "not in",
}

# Reads give the types that pyarrow does, in batches that are few enough for Python to handle.
READ_SETTINGS: Settings = {
    "datafusion.execution.parquet.schema_force_view_types": False,
    "datafusion.execution.batch_size": 65536,
    "datafusion.execution.collect_statistics": False,
}


@runtime_checkable
class ArrowStream(Protocol):
    """A table or a reader of any library that speaks the Arrow C stream protocol."""

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object: ...


def location(path: Location) -> str:
    text = os.fspath(path)
    if not text:
        raise ValueError("the path is empty")
    return os.path.expanduser(text)


def locations(paths: Locations) -> list[str]:
    listed = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    if not listed:
        raise ValueError("there are no paths to read")
    return [location(path) for path in listed]


def column_names(columns: Iterable[str] | None) -> list[str] | None:
    if columns is None:
        return None
    names = list(columns)
    if isinstance(columns, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns is a list of names, not {columns!r}")
    if len(set(names)) < len(names):
        raise ValueError(f"columns has a name twice: {names}")
    return names


def session(
    defaults: Settings,
    device: Device | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    settings: Settings | None = None,
    storage_options: StorageOptions | None = None,
) -> _native.Session:
    for name, value in (("threads", threads), ("memory_limit", memory_limit)):
        if value is not None and value < 1:
            raise ValueError(f"{name} must be positive, not {value}")
    merged = {
        **defaults,
        "hybrid_scan.device": device,
        "datafusion.execution.target_partitions": threads,
        **(settings or {}),
    }
    for key, option in (storage_options or {}).items():
        if not isinstance(option, str | int | None):
            raise TypeError(f"the storage option {key} is a {type(option).__name__}, not a string")
    return _native.Session(_pairs(merged), memory_limit, _pairs(storage_options or {}))


def _pairs(values: Mapping[str, object]) -> list[tuple[str, str]]:
    return [
        (key, str(value).lower() if isinstance(value, bool) else str(value))
        for key, value in values.items()
        if value is not None
    ]


def native_filter(filters: Filters | None) -> NativeFilter:
    """SQL as it is, and tuples as an OR of ANDs whose operands are Arrow values."""
    if filters is None or isinstance(filters, str):
        return filters
    if not isinstance(filters, list | tuple):
        raise ValueError(f"filters is a SQL predicate or a list of tuples, not {filters!r}")
    if not filters:
        return None
    groups: Sequence[Any] = [filters] if _is_term(filters[0]) else filters
    for group in groups:
        if not isinstance(group, list | tuple) or not group:
            raise ValueError(f"expected a list of (column, operator, value), not {group!r}")
    return [[_term(term) for term in group] for group in groups]


def _is_term(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) > 0 and isinstance(item[0], str)


def _term(term: Any) -> tuple[str, str, pa.Table]:
    if not _is_term(term) or len(term) != 3:
        raise ValueError(f"a filter is (column, operator, value), not {term!r}")
    column, name, value = term
    if not isinstance(name, str) or name not in _OPERATORS:
        raise ValueError(f"{name!r} is not one of the operators {', '.join(_OPERATORS)}")
    operator = _OPERATORS[name]
    if operator in ("in", "not in"):
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            raise ValueError(f"{name!r} takes a collection of values, not {value!r}")
        return column, operator, operands(value)
    table = operands([value])
    only = table.column(0)[0]
    if not only.is_valid or (pa.types.is_floating(only.type) and math.isnan(only.as_py())):
        raise ValueError(f"nothing compares with {value!r}; use ({column!r}, 'in', [{value!r}])")
    return column, operator, table


def operands(values: Iterable[Any]) -> pa.Table:
    """Plain values as a table of one column."""
    items = values if isinstance(values, pa.Array | pa.ChunkedArray) else list(values)
    try:
        try:
            table = pa.table({"value": items})
        except OverflowError:
            table = pa.table({"value": pa.array(items, pa.uint64())})
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise ValueError(f"cannot filter by {values!r}: {error}") from error
    if pa.types.is_nested(table.field(0).type):
        raise ValueError(f"cannot filter by a value of type {table.field(0).type}")
    return table
