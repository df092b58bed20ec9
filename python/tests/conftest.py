import datetime as dt
import random
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture(scope="session")
def table() -> pa.Table:
    """Many types, with nulls, NaNs, and names and values that would break SQL text."""
    ids = range(4000)
    nan, start = float("nan"), dt.datetime(2024, 1, 1)
    return pa.table(
        {
            "id": ids,
            "small": pa.array([None if i % 11 == 0 else i % 7 for i in ids], pa.int8()),
            "huge": pa.array([2**63 + i for i in ids], pa.uint64()),
            "ratio": [[0.5, None, -1.5, 2.5, float("inf")][i % 5] for i in ids],
            "odd": [[nan, -nan, 1.0, 3.0, None][i % 5] for i in ids],
            "name": [None if i % 13 == 0 else ["ab", "o'hara", "é", ""][i % 4] for i in ids],
            "price": pa.array(
                [None if i % 17 == 0 else Decimal(i % 100) / 100 for i in ids], pa.decimal128(15, 2)
            ),
            "day": [start.date() + dt.timedelta(days=i % 300) for i in ids],
            "at": pa.array([1704067200 * 10**9 + 250 * i for i in ids], pa.timestamp("ns")),
            "zoned": pa.array([1704067200_000 + 1000 * i for i in ids], pa.timestamp("ms", "UTC")),
            "flag": [i % 3 == 0 for i in ids],
            "blob": [bytes([i % 5, 0]) for i in ids],
            "tags": [[i, i + 1][: i % 3] for i in ids],
            'A.b "c"': [i % 9 for i in ids],
        }
    )


@pytest.fixture(scope="session")
def file(tmp_path_factory: pytest.TempPathFactory, table: pa.Table) -> Path:
    path = tmp_path_factory.mktemp("file") / "data.parquet"
    pq.write_table(table, path, row_group_size=500, write_page_index=True)
    return path


@pytest.fixture(scope="session")
def hive(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Twelve files of five row groups, whose ids ascend in the order of their paths."""
    root = tmp_path_factory.mktemp("hive")
    for part in range(12):
        folder = root / f"year={2020 + part // 3}"
        folder.mkdir(exist_ok=True)
        ids = range(1000 * part, 1000 * (part + 1))
        rows = pa.table({"id": ids, "name": [f"n{i % 10}" for i in ids]})
        pq.write_table(rows, folder / f"{part % 3}.parquet", row_group_size=200)
    (root / "_SUCCESS").touch()
    return root


@pytest.fixture(scope="session")
def large(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Ids from 0 to 599,999 in 60 row groups, with enough bytes to be read in many pieces."""
    path, rows = tmp_path_factory.mktemp("large") / "large.parquet", 600_000
    noise = pa.py_buffer(random.Random(1).randbytes(8 * rows))
    data = {"id": range(rows), "noise": pa.Array.from_buffers(pa.int64(), rows, [None, noise])}
    pq.write_table(
        pa.table(data), path, row_group_size=10_000, compression="none", use_dictionary=False
    )
    return path
