"""Iceberg tables, against pyiceberg's own reader."""

import datetime as dt
import json
import struct
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_scan as hs
from lakes import FILTERS, assert_reads, deletion_vector, framed, on_both_devices, rows

pytest.importorskip("pyiceberg", reason="pyiceberg is not installed")

from pyiceberg import manifest, transforms, types
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table import Table
from pyiceberg.typedef import Record


def new_table(folder: Path, schema: pa.Schema) -> Table:
    catalog = SqlCatalog("test", uri=f"sqlite:///{folder}/catalog.db", warehouse=f"file://{folder}")
    catalog.create_namespace("n")
    return catalog.create_table("n.t", schema)


def check(table: Table, device: hs.Device, filters: list[str], snapshot: int | None = None) -> None:
    read = partial(hs.read_iceberg, table, snapshot_id=snapshot, device=device)
    assert_reads(read, table.scan(snapshot_id=snapshot).to_arrow(), filters)


def add_file(table: Table, path: Path, **facts: Any) -> None:
    """Commits a file as pyiceberg itself would not: of deletes, say, or with any partition."""
    known: dict[str, Any] = {
        "content": DataFileContent.DATA,
        "file_format": FileFormat.PARQUET,
        "partition": Record(),
        "record_count": 1,
    } | facts
    file = DataFile.from_args(file_path=str(path), file_size_in_bytes=path.stat().st_size, **known)
    kind = manifest.ManifestContent(int(file.content != DataFileContent.DATA))
    with (
        mock.patch.object(manifest.ManifestWriterV2, "content", return_value=kind),
        table.transaction() as transaction,
        transaction.update_snapshot().fast_append() as append,
    ):
        append.append_data_file(file)


def data_files(table: Table) -> list[str]:
    """In the order of their ids."""
    paths = [task.file.file_path for task in table.scan().plan_files()]
    return sorted(paths, key=lambda path: pq.read_table(path)["id"][0].as_py())


@pytest.fixture(scope="module")
def history(tmp_path_factory: pytest.TempPathFactory) -> Table:
    """Seven snapshots, under three partitionings and two schemas."""
    table = new_table(tmp_path_factory.mktemp("iceberg"), rows([1]).schema)
    table.append(rows(range(200)))
    with table.update_spec() as spec:
        spec.add_identity("part")
    table.append(rows(range(200, 400)))
    table.delete("id > 20 and id < 40")
    with table.update_spec() as spec:
        spec.remove_field("part")
        spec.add_field("id", transforms.BucketTransform(2), "bucket")
        spec.add_field("at", transforms.DayTransform(), "at_day")
    table.append(rows(range(400, 430)))
    with table.update_schema() as schema:
        schema.update_column("small", types.LongType())
        schema.rename_column("point.y", "why")
        schema.rename_column("items.element.a", "first")
        schema.add_column(("items", "element", "c"), types.LongType())
        schema.delete_column("name")
    with table.update_schema() as schema:
        # A new column with an old name, and an old column with a new one.
        schema.add_column("name", types.StringType())
        schema.rename_column("small", "wide")
    table.delete("id = 410")
    # A compaction, which first deletes every file.
    table.overwrite(table.scan().to_arrow())
    assert len(table.snapshots()) == 7
    return table


@pytest.fixture
def plain(tmp_path: Path) -> Table:
    """Three files of a hundred ids."""
    table = new_table(tmp_path, rows([1]).schema)
    for start in range(0, 300, 100):
        table.append(rows(range(start, start + 100)))
    return table


@on_both_devices
@pytest.mark.parametrize("snapshot", range(7))
def test_every_snapshot(history: Table, snapshot: int, device: hs.Device) -> None:
    check(history, device, FILTERS, history.snapshots()[snapshot].snapshot_id)


def test_columns_and_tuples(history: Table) -> None:
    filters = [("wide", "in", [5, 25, 401]), ("day", "<", dt.date(2024, 1, 3))]
    result = hs.read_iceberg(history, ["wide", "name", "id"], filters)
    assert result.to_arrow().to_pylist() == [{"wide": 5, "name": None, "id": 5}]
    assert hs.read_iceberg(history, ["id"], "id < 0").to_arrow().column_names == ["id"]
    with pytest.raises(hs.MissingColumnError, match="small"):
        hs.read_iceberg(history, ["small"])
    with pytest.raises(hs.QueryError, match="no snapshot 1"):
        hs.read_iceberg(history, snapshot_id=1)
    with pytest.raises(TypeError, match="pyiceberg"):
        hs.read_iceberg(history.location())  # type: ignore[arg-type]


def test_names_that_have_changed_places(plain: Table) -> None:
    plain.append(rows([7]).set_column(8, "small", pa.array([5000], pa.int32())))
    before = plain.snapshots()[-1].snapshot_id
    for old, new in (("id", "other"), ("small", "id"), ("other", "small")):
        with plain.update_schema() as schema:
            schema.rename_column(old, new)
    check(plain, "cpu", ["id = 5000", "small = 7"])
    check(plain, "cpu", ["small = 5000", "id = 7"], before)


def test_manifests_skip_files(plain: Table) -> None:
    for path in data_files(plain)[::2]:
        Path(path.removeprefix("file://")).unlink()
    for where in (
        "id BETWEEN 100 AND 199",
        "id = 150 OR small = 151",
        "id IN (100, 110, 120, 130, 140)",
        "at = TIMESTAMPTZ '2024-01-01T00:00:00.000199Z'",
        "price = CAST('12345678901234567.199' AS DECIMAL(22, 3))",
    ):
        assert hs.read_iceberg(plain, filters=where).to_arrow().num_rows > 0
    with pytest.raises(hs.MissingFileError):
        hs.read_iceberg(plain).to_arrow()


def test_each_read_sees_the_table_as_it_is(tmp_path: Path) -> None:
    table = new_table(tmp_path, rows([1]).schema)
    for count in range(3):
        assert hs.read_iceberg(table).to_arrow().num_rows == count
        table.append(rows([count]))


@on_both_devices
def test_files_from_a_hive_table(tmp_path: Path, device: hs.Device) -> None:
    """They have no ids, and lack their partition columns. Later files have both."""
    columns = ["id", "part", "day", "point"]
    table = new_table(tmp_path, rows([1]).select(columns).schema)
    with table.transaction() as transaction:
        mapping = table.schema().name_mapping.model_dump_json()
        transaction.set_properties({"schema.name-mapping.default": mapping})
    with table.update_spec() as spec:
        spec.add_identity("part")
        spec.add_identity("day")
    for number, part in enumerate(["a", None]):
        path = tmp_path / f"{number}%20.parquet"
        pq.write_table(rows([number]).select(["id", "point"]), path)
        add_file(table, path, partition=Record(part, 19723 + number))
    with table.update_spec() as spec:
        spec.remove_field("part")
    table.append(rows(range(2, 9)).select(columns))
    with table.update_schema() as schema:
        schema.rename_column("point.y", "why")
    check(table, device, ["part = 'a'", "part IS NULL", "day > DATE '2024-01-01'", "point.x = 1"])
    first = hs.read_iceberg(table, filters="id = 0").to_arrow().to_pylist()
    assert first == [
        {"id": 0, "part": "a", "day": dt.date(2024, 1, 1), "point": {"x": 0, "why": "y0"}}
    ]


def delete_positions(table: Table, path: Path, deleted: list[tuple[str, int]]) -> None:
    files, positions = zip(*deleted, strict=True)
    pq.write_table(pa.table({"file_path": files, "pos": positions}), path)
    add_file(table, path, content=DataFileContent.POSITION_DELETES)


@on_both_devices
def test_position_deletes(plain: Table, tmp_path: Path, device: hs.Device) -> None:
    first, second, third = data_files(plain)
    delete_positions(plain, tmp_path / "a.parquet", [(first, 0), (first, 64), (second, 50)])
    delete_positions(plain, tmp_path / "b.parquet", [(first, 64), (first, 99)])

    blob = framed(deletion_vector([1, 2, 3]))
    entry = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
    entry |= {"offset": 4, "length": len(blob), "properties": {"referenced-data-file": third}}
    footer, puffin = json.dumps({"blobs": [entry]}).encode(), tmp_path / "c.puffin"
    puffin.write_bytes(b"PFA1".join([b"", blob, footer + struct.pack("<II", len(footer), 0), b""]))
    add_file(plain, puffin, content=DataFileContent.POSITION_DELETES, file_format=FileFormat.PUFFIN)

    assert plain.scan().to_arrow().num_rows == 300 - 4 - 3
    check(plain, device, FILTERS)


def test_a_delete_past_the_end(plain: Table, tmp_path: Path) -> None:
    delete_positions(plain, tmp_path / "a.parquet", [(data_files(plain)[0], 100)])
    with pytest.raises(hs.InvalidFileError, match="row 100 is said to be deleted"):
        hs.read_iceberg(plain).to_arrow()


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"content": DataFileContent.EQUALITY_DELETES, "equality_ids": [1]}, "equality deletes"),
        ({"file_format": FileFormat.ORC}, "only Parquet"),
        ({"key_metadata": b"key"}, "encrypted"),
    ],
)
def test_unsupported_files(plain: Table, tmp_path: Path, facts: Any, message: str) -> None:
    pq.write_table(pa.table({"id": [1]}), tmp_path / "a.parquet")
    add_file(plain, tmp_path / "a.parquet", **facts)
    with pytest.raises(hs.InvalidFileError, match=message):
        hs.read_iceberg(plain)


def test_an_initial_default_is_refused_where_it_is_read(plain: Table) -> None:
    with plain.update_schema() as schema:
        schema.add_column("new", types.LongType(), default_value=5)
    with pytest.raises(hs.QueryError, match="new has an initial default"):
        hs.read_iceberg(plain)
    assert hs.read_iceberg(plain, ["id"]).to_arrow().num_rows == 300


def test_its_folder_is_not_listed(plain: Table) -> None:
    with pytest.raises(hs.InvalidFileError, match="read_iceberg"):
        hs.read_parquet(plain.location())
