"""Limits, and the preview in a notebook."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pytest

import hybrid_scan as hs


def ids(result: hs.Result) -> Any:
    return result.to_arrow()["id"].to_pylist()


@pytest.mark.parametrize("limit", [0, 1, 450, 10**30])
def test_a_limit_counts_the_rows_that_pass(hive: Path, limit: int) -> None:
    expected = list(range(3, 12_000, 10))[:limit]
    assert ids(hs.read_parquet(hive, filters="name = 'n3'", limit=limit)) == expected
    assert ids(hs.read_parquet(hive, filters="name = 'n3'").head(limit)) == expected
    any_rows = ids(hs.read_parquet(hive, filters="name = 'n3'", limit=limit, ordered=False))
    assert len(set(any_rows)) == len(any_rows) == len(expected)
    query = "SELECT id FROM t WHERE name = 'n3' ORDER BY id"
    assert pa.table(hs.sql(query, {"t": hive}, limit=limit))["id"].to_pylist() == expected


def test_head_reads_little_and_leaves_the_result_whole(large: Path) -> None:
    result = hs.read_parquet(large, threads=2)
    head = result.head()
    assert ids(head) == ids(head.head(20)) == list(range(10))
    assert head.metrics["bytes_scanned"] < large.stat().st_size / 10
    assert result.to_arrow().num_rows == 600_000
    assert hs.sql("EXPLAIN SELECT 1").head(1).to_arrow().num_rows == 1
    with pytest.raises(ValueError, match="negative"):
        result.head(-1)


def test_the_preview_is_short_and_escaped(file: Path) -> None:
    shown = hs.read_parquet(file)._repr_html_()
    assert shown.count("<tr>") == 11
    assert "the first 10 rows" in shown
    far = pa.array([2**60], pa.timestamp("us"))
    rows = pa.table({"<b>": ["<script>" + "x" * 1000], "far": far})
    shown = hs.sql("SELECT * FROM t", {"t": rows})._repr_html_()
    assert "&lt;b&gt;" in shown
    assert "&lt;script&gt;" in shown
    assert len(shown) < 500
