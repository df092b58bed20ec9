"""A table's columns: how to find each in a file, and its value in a file that lacks it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import pyarrow as pa
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table
from pyiceberg.table.name_mapping import MappedField, NameMapping
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import BinaryType, ListType, MapType, NestedField, StringType, StructType

from ..errors import InvalidFileError, QueryError

_ID_KEY = "PARQUET:field_id"
_STORED_NAMES_KEY = "hybrid_scan:stored_names"


def arrow_schema(schema: Schema, mapping: NameMapping | None) -> pa.Schema:
    """Each field has its id and, for files with no ids, the names that `mapping` gives it."""
    names = None if mapping is None else _names_by_id(mapping.root)
    return pa.schema([_arrow_field(field, names) for field in schema.fields])


def _names_by_id(fields: Iterable[MappedField]) -> dict[int | None, list[str]]:
    names: dict[int | None, list[str]] = {}
    for field in fields:
        names |= {field.field_id: field.names} | _names_by_id(field.fields)
    return names


def _arrow_field(field: NestedField, names: dict[int | None, list[str]] | None) -> pa.Field:
    """It is nullable, since a file that was added to the table may store it so."""
    own = field.field_type
    if isinstance(own, StructType):
        arrow = pa.struct([_arrow_field(inner, names) for inner in own.fields])
    elif isinstance(own, ListType):
        arrow = pa.large_list(_arrow_field(own.element_field, names))
    elif isinstance(own, MapType):
        key = _arrow_field(own.key_field, names).with_nullable(False)
        arrow = pa.map_(key, _arrow_field(own.value_field, names))
    elif isinstance(own, StringType):
        arrow = pa.string()
    elif isinstance(own, BinaryType):
        arrow = pa.binary()
    else:
        arrow = schema_to_pyarrow(own)
    metadata = {_ID_KEY: str(field.field_id)}
    if names is not None:
        stored = names.get(field.field_id, [])
        if any("\n" in name for name in stored):
            raise QueryError(f"a mapped name with a line break is not supported: {stored}")
        metadata[_STORED_NAMES_KEY] = "\n".join(stored)
    return pa.field(field.name, arrow, metadata=metadata)


def _with_inner_fields(columns: Sequence[NestedField]) -> dict[int, NestedField]:
    return index_by_id(StructType(*columns))


def refuse_defaults(columns: Sequence[NestedField]) -> None:
    """Older files would give null for such a field."""
    for field in _with_inner_fields(columns).values():
        if field.initial_default is not None:
            raise QueryError(f"{field.name} has an initial default, which is not supported")


class Constants:
    """A file that was added from a Hive table lacks the columns that it is partitioned by."""

    def __init__(self, table: Table, columns: Sequence[NestedField], schema: pa.Schema) -> None:
        self._schema = schema
        self._names = {column.field_id: column.name for column in columns}
        read = _with_inner_fields(columns)
        # By spec: the position in a file's partition of each field that is there unchanged.
        self._positions = {
            spec_id: {
                key.source_id: position
                for position, key in enumerate(spec.fields)
                if isinstance(key.transform, IdentityTransform) and key.source_id in read
            }
            for spec_id, spec in table.specs().items()
        }

    def of(self, file: DataFile) -> dict[str, str | None]:
        """As text, by column. If a manifest cannot tell that the file has one, either will do."""
        values = {}
        for field_id, position in self._positions[file.spec_id].items():
            if field_id in (file.column_sizes or ()) or field_id in (file.value_counts or ()):
                continue
            if field_id not in self._names:
                cause = "a struct's field that only its partition has is not supported"
                raise InvalidFileError(f"{file.file_path}: {cause}")
            field = self._schema.field(self._names[field_id])
            try:
                value = pa.scalar(file.partition[position], field.type)
                values[field.name] = value.cast(pa.string()).as_py()
            except pa.ArrowException as error:
                cause = f"its partition value for {field.name} is not supported: {error}"
                raise InvalidFileError(f"{file.file_path}: {cause}") from error
        return values
