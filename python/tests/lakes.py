"""What the tests of Delta and Iceberg tables share."""

import ctypes
import datetime as dt
import struct
import zlib
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pytest

import hybrid_scan as hs


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so")
    except OSError:
        return False
    return True


_needs_gpu = pytest.mark.skipif(not _has_driver(), reason="no GPU: run it under scripts/emulate")
on_both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=_needs_gpu)])

# Each is at the edge of a file's bounds, or tests what a log's statistics leave out.
FILTERS = [
    "id = 150",
    "id < 100 OR id >= 390",
    "id IN (5, 199, 200, 1000) AND part <> 'a'",
    "part = 'x=1/ü %'",
    "part IS NULL",
    "upper(part) = 'A' AND name IS NOT NULL",
    "day = DATE '2024-01-02'",
    "day > DATE '2024-01-01' OR id = 0",
    f"name = '{'n' * 70}199'",
    f"name > '{'n' * 70}'",
    "at = TIMESTAMPTZ '2024-01-01T00:00:00.000199Z'",
    "local > TIMESTAMP '2024-01-01T00:00:00.000390'",
    "price = CAST('12345678901234567.199' AS DECIMAL(22, 3))",
    "ratio > 1000",
    "ratio < 1",
    "flag AND point.x = 6",
]


def rows(ids: Iterable[int]) -> pa.Table:
    ids, start = list(ids), dt.datetime(2024, 1, 1)
    times = [start + dt.timedelta(microseconds=i) for i in ids]
    prices = [Decimal(12345678901234567000 + i) / 1000 for i in ids]
    item = pa.struct({"a": pa.int64(), "b": pa.string()})
    return pa.table(
        {
            "id": ids,
            "part": pa.array([["a", "x=1/ü %", None][i % 3] for i in ids], pa.string()),
            "day": [start.date() + dt.timedelta(days=i // 200) for i in ids],
            "name": pa.array([f"{'n' * 70}{i:03}" if i % 10 else None for i in ids], pa.string()),
            "at": pa.array(times, pa.timestamp("us", "UTC")),
            "local": times,
            "price": pa.array(prices, pa.decimal128(22, 3)),
            "ratio": [float("nan") if i % 50 == 7 else i / 10 for i in ids],
            "small": pa.array(ids, pa.int32()),
            "flag": [i % 2 == 0 for i in ids],
            "point": [{"x": i, "y": f"y{i}"} for i in ids],
            "items": pa.array([[{"a": i, "b": "b"}] * (i % 3) for i in ids], pa.list_(item)),
            "tags": pa.array([[("k", i)] for i in ids], pa.map_(pa.string(), pa.int64())),
        }
    )


def assert_same(ours: pa.Table, theirs: pa.Table, what: object = "") -> None:
    """In any order, and whatever the kinds of string and list. As text, so that NaN is NaN."""

    def lines(table: pa.Table) -> list[str]:
        return sorted(map(str, table.to_pylist()))

    assert ours.column_names == theirs.column_names, what
    assert lines(ours) == lines(theirs), what


def assert_reads(
    read: Callable[[Any, Any], hs.Result], theirs: pa.Table, filters: Iterable[str] = FILTERS
) -> None:
    """`read` takes columns and a filter. It gives `theirs`, and what each filter leaves."""
    assert_same(read(None, None).to_arrow(), theirs)
    for where in filters:
        expected = hs.sql(f"SELECT id FROM t WHERE {where}", {"t": theirs}).to_arrow()
        assert_same(read(["id"], where).to_arrow(), expected, where)


def deletion_vector(positions: Iterable[int]) -> bytes:
    """Up to 4,096 rows below 65,536, in the form that Delta and Iceberg share.

    That is a magic number and a 64-bit roaring bitmap, here of one array container.
    """
    values = sorted(positions)
    container = struct.pack(f"<IIHHI{len(values)}H", 12346, 1, 0, len(values) - 1, 16, *values)
    return struct.pack("<IQI", 1681511377, 1, 0) + container


def framed(vector: bytes) -> bytes:
    """As a file has it: between its length and its checksum."""
    return struct.pack(">I", len(vector)) + vector + struct.pack(">I", zlib.crc32(vector))
