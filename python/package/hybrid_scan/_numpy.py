"""Columns of numbers, and of lists of them, as NumPy arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pyarrow as pa

if TYPE_CHECKING:
    from numpy.typing import NDArray

_LISTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
_NUMBERS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)


def _is_list(data_type: pa.DataType) -> bool:
    return any(test(data_type) for test in _LISTS)


def check_types(schema: pa.Schema) -> None:
    if len(set(schema.names)) < len(schema):
        raise ValueError(f"two columns have one name: {schema.names}")
    for field in schema:
        inner = field.type
        while _is_list(inner):
            inner = inner.value_type
        if not any(test(inner) for test in _NUMBERS):
            raise TypeError(f"column {field.name} is {field.type}, not numbers")


def to_numpy(name: str, column: pa.ChunkedArray) -> NDArray[Any]:
    """A new array with a dimension for the rows, and one for each level of lists."""
    import numpy as np
    import pyarrow.compute as pc

    shape = [len(column)]
    while not column.null_count and _is_list(column.type):
        lengths = pc.min_max(pc.list_value_length(column)).as_py()
        if lengths["min"] != lengths["max"]:
            raise ValueError(f"column {name} is no tensor: its lists differ in length")
        shape.append(lengths["max"] or getattr(column.type, "list_size", 0))
        column = pa.chunked_array(
            [each.flatten() for each in column.chunks], column.type.value_type
        )
    if column.null_count:
        raise ValueError(f"column {name} is no tensor: it has nulls")
    chunks = column.chunks or [pa.array([], column.type)]
    values: NDArray[Any] = np.concatenate([each.to_numpy(zero_copy_only=False) for each in chunks])
    return values.reshape(shape)
