"""What `sql` does that a bare DataFusion session would not."""

import datetime as dt
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_scan as hs


@pytest.mark.parametrize(
    "query",
    [
        "FROM t",
        "SELECT * FROM (FROM t)",
        "WITH u AS (FROM t) FROM u",
        "(FROM t) UNION (FROM t)",
        "SELECT * FROM t WHERE id IN (FROM t)",
    ],
)
def test_a_bare_from_has_every_column(query: str) -> None:
    rows = pa.table({"id": [1, 2, 3]})
    assert hs.sql(query, {"t": rows}).to_arrow().sort_by("id").to_pydict() == rows.to_pydict()


def test_a_sample_is_refused(file: Path) -> None:
    with pytest.raises(hs.QueryError, match="TABLESAMPLE"):
        hs.sql("SELECT id FROM t TABLESAMPLE (10 PERCENT)", {"t": file})


def test_an_instant_is_found_in_any_zone(tmp_path: Path) -> None:
    hours = [dt.datetime(2026, 3, 1, hour, tzinfo=dt.timezone.utc) for hour in range(24)]
    times = pa.array(hours, pa.timestamp("us", "America/Chicago"))
    pq.write_table(pa.table({"id": range(24), "x": times}), tmp_path / "a.parquet")
    query = "SELECT id FROM t WHERE x = TIMESTAMPTZ '2026-03-01T06:00:00Z'"
    assert hs.sql(query, {"t": tmp_path}).to_arrow().to_pydict() == {"id": [6]}


def test_from_a_location(hive: Path, file: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    result = hs.sql(f"SELECT id FROM '{hive}' WHERE year = 2021 AND id % 1000 = 1 ORDER BY id")
    assert result.to_arrow().to_pydict() == {"id": [3001, 4001, 5001]}
    assert result.metrics["files_opened"] == 3
    monkeypatch.setenv("HOME", str(file.parent))
    assert hs.sql("SELECT id FROM '~/data.parquet'").to_arrow().num_rows == 4000
    with pytest.raises(hs.MissingFileError):
        hs.sql("FROM '~/absent.parquet'")


@pytest.mark.parametrize(
    ("name", "query"),
    [
        ("Orders", "SELECT Orders.id FROM Orders"),
        ("Orders", 'SELECT id FROM "Orders"'),
        ("Été", "SELECT id FROM Été"),
        ("My sales.2026", 'SELECT id FROM "My sales.2026"'),
    ],
)
def test_tables_go_by_the_names_that_they_were_given(name: str, query: str, file: Path) -> None:
    assert hs.sql(query, {name: file}).to_arrow().num_rows == 4000
    assert hs.sql(query, {name: pa.table({"id": [1]})}).to_arrow().num_rows == 1


def test_names_that_differ_only_in_case_are_refused(file: Path) -> None:
    with pytest.raises(hs.QueryError, match="Orders and orders"):
        hs.sql("FROM Orders", {"Orders": file, "orders": file})
