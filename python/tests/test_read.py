import datetime as dt
import json
import shutil
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_scan as hs


def ids(result: hs.Result) -> Any:
    return result.to_arrow()["id"].to_pylist()


def test_whole_file(file: Path) -> None:
    ours, theirs = hs.read_parquet(file).to_arrow(), pq.read_table(file)
    ours.validate(full=True)
    assert ours.schema == theirs.schema == hs.read_schema(file)
    # NaN is not equal to itself.
    assert ours.drop_columns("odd") == theirs.drop_columns("odd")


def test_columns(file: Path) -> None:
    columns = ['A.b "c"', "tags", "id"]
    assert hs.read_parquet(file, columns).to_arrow() == pq.read_table(file, columns=columns)
    assert hs.read_parquet(file, [], "id < 7").to_arrow().shape == (7, 0)
    with pytest.raises(hs.MissingColumnError, match="absent"):
        hs.read_parquet(file, ["id", "absent"])
    kept = hs.read_parquet(file, ["absent", "id"], ignore_missing_columns=True)
    assert kept.schema.names == ["id"]
    with pytest.raises(TypeError):
        hs.read_parquet(file, "id")


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_rows_come_in_file_order(large: Path, threads: int) -> None:
    filters = [("noise", ">", 2**62)]
    result = hs.read_parquet(large, filters=filters, threads=threads)
    expected = pq.read_table(large, filters=filters)
    assert result.to_arrow() == expected
    assert pa.table(result) == expected
    assert pa.Table.from_batches(result.to_batches()) == expected
    unordered = hs.read_parquet(large, filters=filters, threads=threads, ordered=False)
    assert unordered.to_arrow().sort_by("id") == expected


def test_lists_folders_and_globs(hive: Path) -> None:
    assert ids(hs.read_parquet(hive)) == list(range(12_000))
    assert ids(hs.read_parquet(hive / "year=2021" / "[01].parquet")) == list(range(3000, 5000))
    listed = [hive / "year=2022" / "1.parquet", hive / "year=2020"]
    assert ids(hs.read_parquet(listed)) == [*range(7000, 8000), *range(3000)]


@pytest.mark.parametrize("year", [2021, "2021"])
def test_hive_partitions_are_pruned(hive: Path, year: object) -> None:
    result = hs.read_parquet(hive, filters=[("year", "==", year), ("name", "==", "n3")])
    frame = result.to_pandas()
    assert list(frame["id"]) == list(range(3003, 6000, 10))
    assert set(frame["year"]) == {2021}
    assert (result.metrics["files_opened"], result.metrics["files_pruned"]) == (3, 0)
    none = hs.read_parquet(hive, filters=[("year", "==", "1999")]).to_arrow()
    assert (none.num_rows, none.schema) == (0, result.schema)


@pytest.mark.parametrize("value", ["1", "A"])
def test_a_null_partition(value: str, tmp_path: Path) -> None:
    for key in (value, "__HIVE_DEFAULT_PARTITION__"):
        (tmp_path / f"key={key}").mkdir()
        pq.write_table(pa.table({"id": [0]}), tmp_path / f"key={key}" / "a.parquet")
    for result in (hs.read_parquet(tmp_path), hs.sql("FROM t ORDER BY key", {"t": tmp_path})):
        for frame in (
            result.to_pandas(),
            result.to_arrow().to_pandas(),
            pa.table(result).to_pandas(),
        ):
            assert list(frame["key"].isna()) == [False, True]


@pytest.mark.parametrize("zone", ["UTC", "America/Chicago", "Asia/Tokyo"])
def test_the_last_second_of_the_calendar(zone: str, tmp_path: Path) -> None:
    last = dt.datetime(9999, 12, 31, 23, 59, 59, tzinfo=dt.timezone.utc)
    at = pa.array([last, None], pa.timestamp("us", "UTC")).cast(pa.timestamp("us", zone))
    inside = pa.StructArray.from_arrays([at], ["at"])
    listed = pa.ListArray.from_arrays([0, 1, 2], inside)
    rows = pa.table({"at": at, "inside": inside, "listed": listed})
    # As fastparquet describes a zoned column.
    stored = {"name": "at", "pandas_type": "datetimetz", "numpy_type": f"datetime64[ns, {zone}]"}
    described = {"index_columns": [], "columns": [stored | {"metadata": {"timezone": zone}}]}
    for metadata in (None, {"pandas": json.dumps(described)}):
        pq.write_table(rows.replace_schema_metadata(metadata), tmp_path / "a.parquet")
        frame = hs.read_parquet(tmp_path).to_pandas()
        assert str(frame["at"].dtype) == f"datetime64[us, {zone}]"
        assert frame["at"].dt.tz_convert("UTC")[0] == last
        assert frame["inside"][0] == frame["listed"][0][0] == {"at": last}


def test_schemas_are_merged(tmp_path: Path) -> None:
    pq.write_table(pa.table({"id": pa.array([1], pa.int32())}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"id": [2], "new": ["x"]}), tmp_path / "b.parquet")
    assert hs.read_parquet(tmp_path).to_arrow() == pa.table({"id": [1, 2], "new": [None, "x"]})


def test_an_overwritten_file_is_read_afresh(tmp_path: Path) -> None:
    for value in (1, 2):
        pq.write_table(pa.table({"id": [value]}), tmp_path / "a.parquet")
        assert ids(hs.read_parquet(tmp_path, filters=[("id", "==", value)])) == [value]


def test_unreadable_files(hive: Path, tmp_path: Path) -> None:
    root = shutil.copytree(hive, tmp_path / "copy")
    damaged, absent = root / "year=2020" / "1.parquet", tmp_path / "absent.parquet"
    damaged.write_bytes(damaged.read_bytes()[:-20])
    with pytest.raises(hs.InvalidFileError, match=r"1\.parquet"):
        hs.read_parquet(root)
    result = hs.read_parquet([root, absent], filters="id < 2500", skip_unreadable=True)
    assert ids(result) == [*range(1000), *range(2000, 2500)]
    assert result.schema.names == ["id", "name", "year"]
    assert {entry.path for entry in result.skipped_files} == {str(damaged), str(absent)}
    with pytest.raises(FileNotFoundError, match="no Parquet file can be read"):
        hs.read_parquet(damaged, skip_unreadable=True)


def test_categoricals(file: Path) -> None:
    filters = [("name", "!=", "ab")]
    frame = hs.read_parquet(file, ["name", "id"], filters, categoricals=True).to_pandas()
    assert isinstance(frame["name"].dtype, pd.CategoricalDtype)
    assert list(frame["name"]) == list(pd.read_parquet(file, filters=filters)["name"])


@pytest.mark.parametrize("filters", [None, [("small", "==", 2)], [("id", "<", 0)]])
def test_to_pandas(file: Path, filters: Any) -> None:
    result = hs.read_parquet(file, filters=filters)
    pd.testing.assert_frame_equal(result.to_pandas(), pd.read_parquet(file, filters=filters))
    arrow = pd.read_parquet(file, filters=filters, dtype_backend="pyarrow").drop(columns="odd")
    ours = result.to_pandas(dtype_backend="pyarrow").drop(columns="odd")
    pd.testing.assert_frame_equal(ours, arrow)


def test_decimals_as_floats(file: Path) -> None:
    prices = hs.read_parquet(file, ["price"]).to_pandas(decimals="float")["price"]
    pd.testing.assert_series_equal(prices, pd.read_parquet(file)["price"].astype("float64"))


def test_a_frame_round_trips(table: pa.Table, tmp_path: Path) -> None:
    frame = table.select(["name", "price", "small", "id"]).to_pandas()
    frame = frame.astype({"small": "Int8", "name": "category"}).set_index("id")
    frame.to_parquet(tmp_path / "frame.parquet")
    pd.testing.assert_frame_equal(hs.read_parquet(tmp_path).to_pandas(), frame)


def test_other_libraries_read_the_stream(file: Path) -> None:
    columns, filters = ["id", "name", "price"], [("small", "==", 2)]
    result = hs.read_parquet(file, columns, filters)
    expected = pq.read_table(file, columns=columns, filters=filters)
    assert pl.DataFrame(result).rows() == pl.DataFrame(expected).rows()
    assert duckdb.from_arrow(result).fetchall() == duckdb.from_arrow(expected).fetchall()


def test_results_are_not_copied_into_pyarrow(large: Path) -> None:
    before = pa.total_allocated_bytes()
    table = hs.read_parquet(large).to_arrow()
    assert pa.total_allocated_bytes() - before < table.nbytes / 100


def test_metrics(file: Path) -> None:
    result = hs.read_parquet(file, ["name"], [("id", "==", 1234)])
    assert result.metrics == {}
    result.to_arrow()
    assert (result.metrics["row_groups_pruned_statistics"], result.metrics["output_rows"]) == (7, 1)


def test_sql(file: Path, table: pa.Table) -> None:
    labels = pa.table({"small": pa.array([1, 2], pa.int8()), "label": ["one", "two"]})
    query = "SELECT label, count(*) AS n FROM t JOIN labels USING (small) GROUP BY 1 ORDER BY 1"
    result = hs.sql(query, {"t": file, "labels": labels})
    counts = [table["small"].to_pylist().count(value) for value in (1, 2)]
    assert result.to_arrow().to_pydict() == {"label": ["one", "two"], "n": counts}
    assert pa.table(result) == result.to_arrow()
    assert result.metrics["row_groups"] == 8
    names = hs.sql("SELECT name FROM t WHERE id = 1", {"t": hs.read_parquet(file)})
    assert list(names.to_pandas()["name"]) == ["o'hara"]
    names = hs.sql("SELECT name FROM t WHERE id = 1", {"t": [file]})
    assert list(names.to_pandas()["name"]) == ["o'hara"]
    with pytest.raises(hs.QueryError):
        hs.sql("CREATE TABLE t AS SELECT 1")


@pytest.mark.parametrize("indices", [[3999, 3, 3, 700], range(0, 4000, 9), []])
def test_take(file: Path, indices: Any) -> None:
    columns = ["name", "tags", "id"]
    expected = pq.read_table(file, columns=columns).take(pa.array(indices, pa.int64()))
    assert hs.take(file, indices, columns).to_arrow() == expected


def test_take_refuses_bad_indices(file: Path) -> None:
    for index in (-1, 4000):
        with pytest.raises(IndexError):
            hs.take(file, [index])
    floats: Any = [1.0]
    with pytest.raises(TypeError):
        hs.take(file, floats)


def test_metadata(file: Path) -> None:
    ours, theirs = hs.read_metadata(file), pq.read_metadata(file)
    assert (ours["num_rows"], ours["created_by"]) == (theirs.num_rows, theirs.created_by)
    assert list(ours["key_value_metadata"]) == ["ARROW:schema"]
    assert [leaf["column"] for leaf in ours["columns"]] == [leaf.path for leaf in theirs.schema]
    assert [group["num_rows"] for group in ours["row_groups"]] == [500] * 8
    for leaf in (0, 1, 5, 6, 7):
        chunk, expected = ours["row_groups"][3]["columns"][leaf], theirs.row_group(3).column(leaf)
        assert chunk["compressed_bytes"] == expected.total_compressed_size
        for key in ("min", "max", "null_count"):
            assert chunk[key] == getattr(expected.statistics, key)


def test_bloom_probe(file: Path, tmp_path: Path) -> None:
    path, options = tmp_path / "bloom.parquet", {"key": {"ndv": 100, "fpp": 0.0001}}
    keys = pa.table({"key": [f"k{i}" for i in range(300)]})
    pq.write_table(keys, path, row_group_size=100, bloom_filter_options=options)
    assert hs.probe_bloom_filter(path, "key", "k150") == [False, True, False]
    assert hs.probe_bloom_filter(file, "id", 5) == [None] * 8
