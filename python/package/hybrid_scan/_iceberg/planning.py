"""Asking pyiceberg which files a filter leaves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyiceberg import expressions, types
from pyiceberg.expressions import AlwaysTrue, And, BooleanExpression, Or
from pyiceberg.schema import Schema
from pyiceberg.table import DataScan, FileScanTask, ManifestGroupPlanner, Table

from .. import _native
from .._result import to_table
from ..errors import InvalidFileError
from .manifests import manifests

_Term = tuple[str, str, _native.Batches | None]

_TESTS: dict[str, Any] = {
    "==": expressions.EqualTo,
    "<": expressions.LessThan,
    "<=": expressions.LessThanOrEqual,
    ">": expressions.GreaterThan,
    ">=": expressions.GreaterThanOrEqual,
    "in": expressions.In,
    "is null": expressions.IsNull,
    "is not null": expressions.NotNull,
}
# The types that pyiceberg compares as the scan does, which it does not for NaN. Some have the type
# that it takes their values as.
_COMPARED: dict[type[types.IcebergType], pa.DataType | None] = {
    types.BooleanType: None,
    types.IntegerType: None,
    types.LongType: None,
    types.DecimalType: None,
    types.StringType: None,
    types.DateType: pa.int32(),
    types.TimestampType: pa.int64(),
    types.TimestamptzType: pa.int64(),
}


def row_filter(
    outline: Sequence[Sequence[Sequence[_Term]]], read: Schema, current: Schema
) -> BooleanExpression:
    """A filter that passes at least the rows of `outline`, which is over the schema that is `read`.

    pyiceberg takes its names to be those of the `current` schema, whichever snapshot it plans.
    """
    fields = {field.name: field for field in read.fields}

    def test(name: str, operator: str, operands: _native.Batches | None) -> Any:
        field = fields[name]
        kind, is_current = type(field.field_type), current.find_column_name(field.field_id) == name
        if (
            kind not in _COMPARED
            or not is_current
            or current.find_field(name).field_id != field.field_id
        ):
            return AlwaysTrue()
        if operands is None:
            return _TESTS[operator](name)
        column = to_table(operands).column(0)
        if column.null_count:
            return AlwaysTrue()
        values = column.cast(_COMPARED[kind] or column.type).to_pylist()
        return _TESTS[operator](name, values if operator == "in" else values[0])

    def joined(join: Any, parts: list[Any]) -> Any:
        return join(*parts) if len(parts) > 1 else parts[0] if parts else AlwaysTrue()

    found: BooleanExpression = joined(
        And,
        [
            joined(Or, [joined(And, [test(*term) for term in terms]) for terms in alternatives])
            for alternatives in outline
        ],
    )
    return found


def plan_files(table: Table, scan: DataScan) -> list[FileScanTask]:
    """The same as `scan.plan_files()`."""
    try:
        if table.catalog.supports_server_side_planning():
            return list(scan.plan_files())
        planner = ManifestGroupPlanner(table.metadata, table.io, scan.row_filter)
        return list(planner.plan_files(manifests(table, scan)))
    except (ValueError, NotImplementedError) as error:
        # This is how it refuses equality deletes.
        raise InvalidFileError(f"{table.metadata_location}: {error}") from error
