"""Arrow tables as pandas frames."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import pyarrow as pa

if TYPE_CHECKING:
    import pandas as pd

DtypeBackend: TypeAlias = Literal["numpy", "pyarrow"]
Decimals: TypeAlias = Literal["object", "float"]

# 0001-01-02 and 9999-12-31, in seconds since 1970.
_SECOND_DAY, _LAST_DAY = -62_135_510_400, 253_402_214_400


def check_options(dtype_backend: DtypeBackend, decimals: Decimals) -> None:
    if dtype_backend not in ("numpy", "pyarrow"):
        raise ValueError(f"dtype_backend is 'numpy' or 'pyarrow', not {dtype_backend!r}")
    if decimals not in ("object", "float"):
        raise ValueError(f"decimals is 'object' or 'float', not {decimals!r}")


def to_pandas(table: pa.Table, dtype_backend: DtypeBackend, decimals: Decimals) -> pd.DataFrame:
    import numpy as np
    import pandas as pd

    table = _with_merged_dtypes(_without_stored_time_units(table))
    metadata = table.schema.pandas_metadata or {}
    index = [name for name in metadata.get("index_columns", ()) if isinstance(name, str)]
    declared = {each.get("field_name"): each["numpy_type"] for each in metadata.get("columns", ())}
    data_columns = [(at, field) for at, field in enumerate(table.schema) if field.name not in index]

    if dtype_backend == "numpy":
        for at, field in data_columns:
            column = table.column(at)
            if pa.types.is_nested(field.type) and any(map(_has_extreme_instant, column.chunks)):
                table = table.set_column(at, field.name, column.cast(_in_utc(field.type)))

    # Making a Decimal is slow, so each distinct value is made once and its rows share it.
    distinct = {}
    for position, (at, field) in enumerate(data_columns):
        if not pa.types.is_decimal(field.type):
            continue
        if declared.get(field.name, "object") != "object":
            continue
        if decimals == "float":
            table = table.set_column(at, field.name, _as_floats(table.column(at)))
        elif dtype_backend == "numpy" and table.num_rows and field.type.byte_width >= 16:
            encoded = table.column(at).combine_chunks().dictionary_encode(null_encoding="encode")
            distinct[position] = encoded.dictionary.to_numpy(zero_copy_only=False)
            table = table.set_column(at, field.name, encoded.indices)

    def arrow_dtype(data_type: pa.DataType) -> pd.ArrowDtype | None:
        return None if pa.types.is_dictionary(data_type) else pd.ArrowDtype(data_type)

    frame = table.to_pandas(types_mapper=arrow_dtype if dtype_backend == "pyarrow" else None)
    for position, values in distinct.items():
        frame.isetitem(position, np.take(values, frame.iloc[:, position].to_numpy()))
    return frame


def without_range_index(table: pa.Table) -> pa.Table:
    """A stored `RangeIndex` labels rows by position, which is wrong for rows in another order."""
    metadata = table.schema.pandas_metadata
    if not metadata:
        return table
    columns = metadata.get("index_columns", ())
    metadata["index_columns"] = [name for name in columns if isinstance(name, str)]
    return _with_metadata(table, metadata)


def _with_metadata(table: pa.Table, metadata: dict[str, Any]) -> pa.Table:
    return table.replace_schema_metadata({**table.schema.metadata, b"pandas": json.dumps(metadata)})


def _as_floats(decimals: pa.ChunkedArray) -> pa.ChunkedArray:
    """pyarrow's own cast multiplies by an inexact power of ten, and so misses 1.15."""
    import pyarrow.compute as pc

    own = decimals.type
    whole = getattr(pa, f"decimal{own.bit_width}")(own.precision, 0)
    unscaled = pa.chunked_array([chunk.view(whole) for chunk in decimals.chunks], whole)
    return pc.divide(unscaled.cast(pa.float64()), 10.0**own.scale)


def _with_merged_dtypes(table: pa.Table) -> pa.Table:
    """The metadata is the first file's, and another file may have widened a nullable number."""
    metadata = table.schema.pandas_metadata or {}
    types = {field.name: field.type for field in table.schema}
    for column in metadata.get("columns", ()):
        merged = types.get(column.get("field_name"), pa.null())
        if not re.fullmatch(r"(U?Int|Float)\d+", column["numpy_type"]):
            continue
        if pa.types.is_integer(merged):
            sign = "U" if pa.types.is_unsigned_integer(merged) else ""
            column["numpy_type"] = f"{sign}Int{merged.bit_width}"
        elif pa.types.is_floating(merged):
            column["numpy_type"] = f"Float{max(merged.bit_width, 32)}"
        else:
            column["numpy_type"] = "object"
    return _with_metadata(table, metadata) if metadata else table


def _without_stored_time_units(table: pa.Table) -> pa.Table:
    """pyarrow casts a zoned column to the unit that its pandas metadata names, if that names the
    zone too. fastparquet's does, and says nanoseconds, which end in the year 2262."""
    metadata = table.schema.pandas_metadata or {}
    columns = metadata.get("columns", ())
    zoned = [each for each in columns if re.match(r"datetime64\[\w+,", each["numpy_type"])]
    if not zoned:
        return table
    for column in zoned:
        # What pyarrow itself writes, and then ignores.
        column["numpy_type"] = "datetime64[ns]"
    return _with_metadata(table, metadata)


def _has_extreme_instant(array: pa.Array) -> bool:
    """Whether it has an instant whose local time Python's `datetime` may not hold."""
    if pa.types.is_struct(array.type):
        return any(map(_has_extreme_instant, array.flatten()))
    if pa.types.is_nested(array.type):
        return _has_extreme_instant(array.values)
    if not pa.types.is_timestamp(array.type) or not array.type.tz or array.type.unit == "ns":
        return False
    import pyarrow.compute as pc

    ends = pc.min_max(array.cast(pa.timestamp("s"), safe=False).cast(pa.int64())).as_py()
    return ends["min"] is not None and not _SECOND_DAY <= ends["min"] <= ends["max"] < _LAST_DAY


def _in_utc(data_type: pa.DataType) -> pa.DataType:
    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(_in_utc(field.type))

    if pa.types.is_timestamp(data_type) and data_type.tz:
        return pa.timestamp(data_type.unit, "UTC")
    if pa.types.is_struct(data_type):
        return pa.struct(map(inner, data_type))
    if pa.types.is_map(data_type):
        return pa.map_(inner(data_type.key_field), inner(data_type.item_field))
    if pa.types.is_nested(data_type):
        return pa.large_list(inner(data_type.value_field))
    return data_type
