"""`hybrid_scan.polars` gives what Polars alone gives, and reads less."""

import datetime as dt
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

from hybrid_scan import _native
from hybrid_scan.polars import scan_parquet

c = pl.col
START = dt.datetime(2024, 1, 1)

# The scan returns just the rows of these.
PUSHED = [
    c("id") == 77,
    (c("id") < 5) | (c("id") >= 3990) & (c("small") != 2),
    ~((c("id") > 5) & (c("small") < 6)),
    c("id").is_between(10, 20, closed="left"),
    ~c("id").is_between(10, 3980),
    c("id").is_in([5, 700, 9000]),
    c("huge") > 2**63 + 3990,
    c("small").is_null(),
    c("name").is_not_null() & (c('A.b "c"') == 4),
    c("name") == "o'hara",
    c("name").is_in(["é", None]),
    c("blob") == b"\x01\x00",
    c("flag"),
    ~c("flag"),
    c("price") < Decimal("0.05"),
    c("day") >= dt.date(2024, 10, 1),
    c("zoned") < START.replace(second=9, tzinfo=dt.timezone.utc),
    c("odd") < 2,
    c("odd") != 1,
    c("odd") > 2,
    ~(c("odd") < 3),
    c("ratio") >= 2.5,
    c("name").str.starts_with("o'"),
    c("name").str.ends_with("b"),
    c("name").str.contains("_", literal=True),
]
# Polars does some or all of the work on these.
LEFT = [
    c("odd") == float("nan"),
    c("odd").is_in([float("nan"), 1.0]),
    c("ratio") < float("inf"),
    c("small") == pl.lit(None),
    c("small").ne_missing(2),
    c("small") < 1000,
    ~c("name").is_in(["ab"]),
    c("name").is_in(["ab", None], nulls_equal=True),
    c("price") < Decimal("0.055"),
    c("day") > START.replace(hour=1),
    c("at") < START.replace(microsecond=3),
    c("zoned").dt.convert_time_zone("Asia/Tokyo").dt.hour() == 9,
    c("ratio").cast(pl.Int8, strict=False) == 2,
    (c("id") < 100) & (c("id") % 7 == 0),
    (c("id") < 100) | (c("id") % 7 == 0),
    ~((c("id") < 100) & (c("id") % 7 == 0)),
    c("tags").list.len() == 2,
    c("id").map_elements(lambda value: bool(value == 3), return_dtype=pl.Boolean),
]


@pytest.fixture
def scanned(monkeypatch: pytest.MonkeyPatch) -> list[pa.Table]:
    """What the scan hands to Polars."""
    tables, make_frame = [], pl.DataFrame.__init__

    def record(frame: Any, data: Any = None, *more: Any, **named: Any) -> None:
        if isinstance(data, _native.Batches):
            tables.append(pa.table(data))
        make_frame(frame, data, *more, **named)

    monkeypatch.setattr(pl.DataFrame, "__init__", record)
    return tables


@pytest.mark.parametrize("number", range(len(PUSHED + LEFT)))
def test_predicates(number: int, file: Path, scanned: list[pa.Table]) -> None:
    predicate = (PUSHED + LEFT)[number]
    expected = pl.read_parquet(file).filter(predicate)
    assert_frame_equal(scan_parquet(file).filter(predicate).collect(), expected)
    if number < len(PUSHED):
        assert sum(map(len, scanned)) == expected.height


def test_columns_and_limits(file: Path, scanned: list[pa.Table]) -> None:
    assert scan_parquet(file).select("name", "id").head(3).collect()["id"].to_list() == [0, 1, 2]
    assert sum(map(len, scanned)) == 3
    assert set(scanned[-1].column_names) == {"name", "id"}


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_queries(file: Path, engine: Any) -> None:
    def queries(frame: pl.LazyFrame) -> Iterator[pl.LazyFrame]:
        yield frame
        yield frame.head(10).filter(c("id") > 6)
        yield frame.filter(c("id") > 6).head(10)
        yield frame.filter(c("id") < 0).select("name")
        yield frame.select(pl.len())
        yield frame.slice(1000, 3).select("tags")
        yield frame.filter(c("small") == 1).sort("id", descending=True).head(2)
        yield frame.head(2).join(frame.select("id", other="name"), on="id").sort("id")

    for ours, theirs in zip(
        queries(scan_parquet(file)), queries(pl.scan_parquet(file)), strict=True
    ):
        assert_frame_equal(ours.collect(engine=engine), theirs.collect())


def test_partitions(hive: Path, scanned: list[pa.Table]) -> None:
    found = scan_parquet(hive).filter(c("year") == 2021, c("name") == "n3").collect()
    assert found["id"].to_list() == list(range(3003, 6000, 10))
    assert sum(map(len, scanned)) == 300


def test_categoricals_and_enums(tmp_path: Path) -> None:
    labels = ["low", "high", None, "medium"]
    types = {"cat": pl.Categorical, "enum": pl.Enum(["low", "medium", "high"])}
    frame = pl.DataFrame({"cat": labels, "enum": labels}, schema=types)
    frame.write_parquet(tmp_path / "a.parquet")
    for name in types:
        for predicate in (c(name) == "low", c(name) > "low", c(name).is_in(["high"])):
            found = scan_parquet(tmp_path).filter(predicate).collect()
            assert found.rows() == frame.filter(predicate).rows()
