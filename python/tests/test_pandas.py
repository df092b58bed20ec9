"""Frames whose stored pandas metadata does not describe the rows that are read."""

from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import hybrid_scan as hs


def test_taken_rows_get_no_other_rows_labels(tmp_path: Path) -> None:
    path = tmp_path / "a.parquet"
    pd.DataFrame({"a": range(3)}, index=pd.RangeIndex(10, 16, 2, name="k")).to_parquet(path)
    frame = hs.take(path, [2, 1, 0]).to_pandas()
    assert (list(frame.a), list(frame.index), frame.index.name) == ([2, 1, 0], [0, 1, 2], None)


def test_decimals_become_the_nearest_floats(tmp_path: Path) -> None:
    values = pa.array([Decimal("1.15"), Decimal("-4.35")], pa.decimal128(15, 2))
    pq.write_table(pa.table({"d": values}), tmp_path / "a.parquet")
    assert list(hs.read_parquet(tmp_path).to_pandas(decimals="float").d) == [1.15, -4.35]


def test_a_nullable_dtype_widens_with_its_column(tmp_path: Path) -> None:
    first = {"a": pd.array([1], dtype="Int32"), "b": pd.array([1], dtype="Int8")}
    pd.DataFrame(first).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"a": [1.5], "b": [1000]}).to_parquet(tmp_path / "2.parquet")
    frame = hs.read_parquet(tmp_path).to_pandas()
    assert frame.to_dict("list") == {"a": [1, 1.5], "b": [1, 1000]}
