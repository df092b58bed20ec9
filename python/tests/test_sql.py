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
