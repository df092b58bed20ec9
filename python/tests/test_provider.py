"""The table for the `datafusion` package."""

import importlib.metadata
from pathlib import Path
from typing import Any

import pyarrow as pa
import pytest

import hybrid_scan as hs
from children import run_python
from hybrid_scan import _native


def through_ffi(table: hs.TableProvider, query: str) -> Any:
    host = getattr(_native, "query_through_ffi", None)
    if host is None:
        pytest.skip("the wheel was built without its ci feature")
    return pa.table(host(table, query)).to_pylist()


@pytest.mark.parametrize(
    "query",
    [
        "SELECT name, id FROM t WHERE id % 1000 = 7 AND year > 2021 ORDER BY id",
        "SELECT count(*) AS n FROM t",
        "SELECT count(*) AS n FROM t WHERE upper(name) = 'N3'",
        "SELECT count(*) AS n FROM (SELECT id FROM t WHERE name = 'n3' LIMIT 450)",
        "SELECT id FROM t WHERE year = 1999",
        "SELECT a.year, sum(b.id) AS s FROM t a JOIN t b ON a.id = b.id + 1 GROUP BY 1 ORDER BY 1",
    ],
)
def test_answers(hive: Path, query: str) -> None:
    expected = hs.sql(query, {"t": hive}).to_arrow().to_pylist()
    assert through_ffi(hs.TableProvider(hive), query) == expected


def test_columns_and_filters_reach_the_scan(file: Path) -> None:
    [*_, plan] = through_ffi(hs.TableProvider(file), "EXPLAIN SELECT name FROM t WHERE id = 5")
    scan = plan["plan"].split("HybridScanExec")[1]
    assert "projection=[name]" in scan
    assert "id@0 = 5" in scan
    assert "FilterExec" not in plan["plan"]


def test_a_scan_has_the_tables_own_store(file: Path) -> None:
    table = hs.TableProvider(file.read_bytes())
    assert through_ffi(table, "SELECT max(id) AS m FROM t WHERE small = 2") == [{"m": 3999}]


def test_the_package_loads_it_or_is_refused(file: Path) -> None:
    code = """
import sys, datafusion, hybrid_scan as hs
ctx = datafusion.SessionContext()
try:
    ctx.register_table("t", hs.TableProvider(sys.argv[1]))
    print(ctx.sql("SELECT name FROM t WHERE id = 1").to_pylist()[0]["name"])
except ImportError as error:
    print(error)
"""
    version, shown = importlib.metadata.version("datafusion"), run_python(code, file)
    if version.startswith(f"{_native.DATAFUSION}."):
        assert shown == "o'hara\n"
    else:
        assert f"{version} cannot load this table, which needs datafusion" in shown
