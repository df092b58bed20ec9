"""Arrow tables as pandas frames."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias

import pyarrow as pa

if TYPE_CHECKING:
    import pandas as pd

DtypeBackend: TypeAlias = Literal["numpy", "pyarrow"]
Decimals: TypeAlias = Literal["object", "float"]


def check_options(dtype_backend: DtypeBackend, decimals: Decimals) -> None:
    if dtype_backend not in ("numpy", "pyarrow"):
        raise ValueError(f"dtype_backend is 'numpy' or 'pyarrow', not {dtype_backend!r}")
    if decimals not in ("object", "float"):
        raise ValueError(f"decimals is 'object' or 'float', not {decimals!r}")


def to_pandas(table: pa.Table, dtype_backend: DtypeBackend, decimals: Decimals) -> pd.DataFrame:
    import numpy as np
    import pandas as pd

    metadata = table.schema.pandas_metadata or {}
    index = [name for name in metadata.get("index_columns", ()) if isinstance(name, str)]
    declared = {each.get("field_name"): each["numpy_type"] for each in metadata.get("columns", ())}
    data_columns = [(at, field) for at, field in enumerate(table.schema) if field.name not in index]

    # pandas wants nulls in the codes, and a null Hive partition value has its in the dictionary.
    for at, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            column = table.column(at)
            if any(chunk.dictionary.null_count for chunk in column.chunks):
                column = column.cast(field.type.value_type).dictionary_encode()
                table = table.set_column(at, field.name, column)

    # Making a Decimal is slow, so each distinct value is made once and its rows share it.
    distinct = {}
    for position, (at, field) in enumerate(data_columns):
        if not pa.types.is_decimal(field.type):
            continue
        if declared.get(field.name, "object") != "object":
            continue
        if decimals == "float":
            table = table.set_column(at, field.name, table.column(at).cast(pa.float64()))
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
