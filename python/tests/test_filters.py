import datetime as dt
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_scan as hs

INSTANT = dt.datetime(2024, 1, 1, microsecond=100)
OPERANDS = {
    "id": 1234,
    "small": 3,
    "ratio": 0.5,
    "odd": 2.0,
    "name": "o'hara",
    "price": Decimal("0.25"),
    "day": dt.date(2024, 3, 1),
    "at": INSTANT,
    "zoned": dt.datetime(2024, 1, 1, 0, 30, tzinfo=dt.timezone.utc),
    "blob": b"\x02\x00",
    'A.b "c"': 4,
}


def ids(file: Path, filters: Any) -> Any:
    return hs.read_parquet(file, ["id"], filters).to_arrow()["id"].to_pylist()


def expected(file: Path, filters: Any) -> Any:
    """Filters in memory, since pyarrow's pruning overlooks NaNs."""
    return pq.read_table(file).filter(pq.filters_to_expression(filters))["id"].to_pylist()


@pytest.mark.parametrize("column", OPERANDS)
@pytest.mark.parametrize("operator", ["==", "!=", "<", "<=", ">", ">=", "in", "not in"])
def test_each_operator_on_each_type(file: Path, column: str, operator: str) -> None:
    value = OPERANDS[column]
    filters = [(column, operator, [value] if "in" in operator else value)]
    assert ids(file, filters) == expected(file, filters)


@pytest.mark.parametrize(
    "filters",
    [
        [("id", ">", 100), ("small", "=", 2), ("flag", "==", True)],
        [[("id", "<", 10), ("small", "!=", 2)], [("name", "==", "é")]],
        [("small", "in", {1, 2, None})],
        [("small", "not in", (1, None))],
        [("name", "in", pa.nulls(1, pa.string()))],
        [("name", "not in", pa.nulls(1, pa.string()))],
        [("small", "<", 1000)],
        [("id", "<", 10.5)],
        [("id", "==", np.int32(7))],
        [("id", "in", np.arange(0, 4000, 7))],
        [("odd", "in", [float("nan")])],
        [("name", "==", "x' OR '1' = '1")],
    ],
)
def test_combinations(file: Path, filters: Any) -> None:
    assert ids(file, filters) == expected(file, filters)


def test_spellings_that_pyarrow_lacks(file: Path) -> None:
    assert ids(file, [("id", "not_in", range(2, 4000))]) == [0, 1]
    assert ids(file, [("huge", "==", 2**63 + 5)]) == [5]
    assert ids(file, [("id", "in", pa.array([9, 3]))]) == [3, 9]
    assert ids(file, [("id", "in", [])]) == []
    assert ids(file, [("id", "not in", [])]) == ids(file, []) == list(range(4000))
    assert ids(file, [("price", "==", 0.05)]) == expected(file, [("price", "==", Decimal("0.05"))])
    assert ids(file, [("day", "==", "2024-01-03")]) == list(range(2, 4000, 300))


def test_sql_predicate(file: Path) -> None:
    same = [("name", "==", "o'hara"), ("id", ">=", 10), ("id", "<=", 900)]
    assert ids(file, "name LIKE 'o''%' AND id BETWEEN 10 AND 900") == expected(file, same)


@pytest.mark.parametrize(
    "filters",
    [
        [("id", "~", 1)],
        [("id", "==")],
        [(1, "==", 1)],
        ("id", "==", 1),
        [("id", "in", "abc")],
        [("id", "in", 1)],
        [("id", "in", [1, "a"])],
        [("id", "==", None)],
        [("id", "<", float("nan"))],
        [("id", "==", [1])],
        [("id", "==", object())],
        [("id", "==", 2**70)],
        [[]],
        [("id", "==", 1), [("id", "==", 2)]],
        7,
    ],
)
def test_a_bad_tuple_fails_before_any_io(tmp_path: Path, filters: Any) -> None:
    with pytest.raises(ValueError, match=r"filter|operator|compares|collection|expected"):
        hs.read_parquet(tmp_path / "absent.parquet", filters=filters)


@pytest.mark.parametrize("filters", ["id +", "id + 1", "nonsense(id)", "id = 1; DROP TABLE t"])
def test_bad_sql(file: Path, filters: str) -> None:
    with pytest.raises(hs.QueryError):
        hs.read_parquet(file, filters=filters)


def test_a_column_name_is_never_parsed(file: Path) -> None:
    for name in ("ID", "id + 0", "t.id"):
        with pytest.raises(hs.MissingColumnError):
            hs.read_parquet(file, filters=[(name, "==", 1)])
