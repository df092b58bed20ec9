"""Partitioned, evolving tables from three writers: every row that was written comes back."""

import datetime as dt
import random
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_scan as hs

Row = dict[str, Any]

# The values that a partition column may have. In each list, one keeps text from being a number.
KEYS: list[list[Any]] = [
    ["a@b.com", "x:y", "1+1", "a,b", "k=v", "r&d", "o'hara", "é ü", "50%", "%41", "a/b", "[1]"],
    ["007", "7", "NULL", "-0", "1e3"],
    [1, 2, 9, 10, 12, -3],
    [dt.date(2026, 1, 31), dt.date(1999, 12, 1), dt.date(2026, 10, 2)],
    [True, False],
]
ENDINGS = [".parquet", ".parquet", ".parq", ".pq", ".PARQUET", "", ".snappy.parquet"]


def write(writer: str, rows: pa.Table, keys: list[str], folder: Path) -> None:
    if writer == "pyarrow":
        pq.write_to_dataset(rows, folder, partition_cols=keys)
    elif writer == "polars":
        pl.DataFrame(rows).write_parquet(folder, partition_by=keys)
    else:
        relation = duckdb.connect().from_arrow(rows)
        relation.write_parquet(str(folder), partition_by=keys)


def generation(rng: random.Random, first: int, keys: dict[str, list[Any]]) -> pa.Table:
    """Rows with their own choice of types, spellings and columns."""
    ids = list(range(first, first + 40))
    amount_type = rng.choice([pa.int32(), pa.int64(), pa.float32(), pa.float64()])
    item = [("a", pa.int64()), ("b", pa.string())][: rng.choice([1, 2])]
    items = rng.choice([pa.list_, pa.large_list])(pa.struct(item))
    columns = {
        "id": pa.array(ids),
        "amount" if first == 0 else rng.choice(["amount", "Amount"]): pa.array(
            [None if i % 7 == 0 else i % 10 for i in ids], amount_type
        ),
        "items": pa.array([[{"a": i, "b": f"b{i}"}] * (i % 3) for i in ids], items),
    }
    if rng.random() < 0.5:
        columns["late one"] = pa.array([f"s{i}" for i in ids])
    for key, values in keys.items():
        # Every value occurs, so that the type that they print back as is the same for each seed.
        picks = [*values, None, *rng.choices(values, k=len(ids))][: len(ids)]
        columns[key] = pa.array(rng.sample(picks, len(picks)))
    return pa.table(columns)


def make_table(rng: random.Random, root: Path, staging: Path) -> tuple[list[str], list[Row]]:
    """Writes three generations into one table. Returns its keys and its rows."""
    keys = dict(zip(["k", "the key"], rng.sample(KEYS, rng.choice([1, 2])), strict=False))
    written: list[Row] = []
    for number, writer in enumerate(rng.sample(["pyarrow", "duckdb", "polars"], 3)):
        rows = generation(rng, 40 * number, keys)
        write(writer, rows, list(keys), staging / writer)
        for index, file in enumerate(sorted((staging / writer).rglob("*.parquet"))):
            folder = root / file.parent.relative_to(staging / writer) / rng.choice(["", "", "old"])
            folder.mkdir(parents=True, exist_ok=True)
            file.rename(folder / f"{writer} [{index}]{rng.choice(ENDINGS)}")
            (folder / rng.choice(["_SUCCESS", "README", "notes.txt", ".a.crc"])).write_text("other")
        written += rows.to_pylist()
    return list(keys), written


def plain(rows: list[Row]) -> list[Row]:
    """Rows by id, without the nulls that stand for a column or a field that a file lacks."""

    def without_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {k.lower(): without_nulls(v) for k, v in value.items() if v is not None}
        return [without_nulls(v) for v in value] if isinstance(value, list) else value

    return sorted(without_nulls(rows), key=lambda row: row["id"])


def literal(value: Any) -> str:
    if isinstance(value, int):
        return str(value)
    return "'" + str(value).replace("'", "''") + "'"


@pytest.mark.parametrize("seed", range(12))
def test_the_rows_that_were_written_come_back(seed: int, tmp_path: Path) -> None:
    rng, root = random.Random(seed), tmp_path / "table"
    keys, written = make_table(rng, root, tmp_path)
    written = plain(written)

    def sql(where: str) -> list[Row]:
        result = hs.sql(f"SELECT * FROM t WHERE {where}", tables={"t": root})
        return plain(result.to_arrow().to_pylist())

    def read(paths: Any, filters: Any = None) -> list[Row]:
        return plain(hs.read_parquet(paths, filters=filters).to_arrow().to_pylist())

    assert sql("true") == read(root) == written
    small = [row for row in written if row.get("amount", 9) < 3]
    assert sql("amount < 3") == read(root, [("amount", "<", 3)]) == small
    for key in keys:
        assert sql(f'"{key}" IS NULL') == [row for row in written if key not in row]
        values = sorted({row[key] for row in written if key in row})
        for value in rng.sample(values, min(4, len(values))):
            expected = [row for row in written if row.get(key) == value]
            assert (
                sql(f'"{key}" = {literal(value)}') == read(root, [(key, "==", value)]) == expected
            )
        bounds = hs.sql(f'SELECT min("{key}") a, max("{key}") b FROM t', tables={"t": root})
        assert bounds.to_arrow().to_pylist() == [{"a": values[0], "b": values[-1]}]


def test_a_list_of_files_has_their_partition_columns(hive: Path) -> None:
    files = [hive / "year=2021" / "0.parquet", hive / "year=2020" / "0.parquet"]
    assert hs.read_parquet(files).to_arrow()["year"].unique().to_pylist() == [2021, 2020]


def test_pandas_categoricals_of_many_labels(tmp_path: Path) -> None:
    for name in "ab":
        labels = pd.Categorical([f"{name}{n:02}" for n in range(100)])
        pd.DataFrame({"c": labels}).to_parquet(tmp_path / f"{name}.parquet")
    result = hs.sql("SELECT c FROM t GROUP BY c ORDER BY c", tables={"t": tmp_path})
    assert result.to_arrow()["c"].to_pylist() == [f"{a}{n:02}" for a in "ab" for n in range(100)]
    assert hs.read_parquet(tmp_path).to_pandas()["c"].nunique() == 200


def test_seconds_keep_their_time_zone(tmp_path: Path) -> None:
    at = pa.array([1767225600], pa.timestamp("s", "Asia/Tokyo"))
    pq.write_table(
        pa.table({"at": at, "times": pa.ListArray.from_arrays([0, 1], at)}), tmp_path / "a"
    )
    hours = "SELECT date_part('hour', t.at) h, date_part('hour', times[1]) g FROM t"
    result = hs.sql(hours, tables={"t": tmp_path})
    assert result.to_arrow().to_pylist() == [{"h": 9, "g": 9}]
