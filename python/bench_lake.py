"""Times selective reads of TPC-H lineitem in 1,000 files, as a Delta and as an Iceberg table.

python bench_lake.py lineitem.parquet /tmp/lake

The tables are built in the folder on the first run. Each reader is given the Delta table's path,
or a loaded pyiceberg table, and returns all the rows. Install polars-iceberg too, which Polars
plans faster with.
"""

import argparse
import datetime
import operator
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import deltalake
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import expressions
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import Table

import hybrid_scan

FILES = 1000
KEY = ["l_orderkey", "l_linenumber"]
OPERATORS: dict[str, tuple[Any, Any]] = {
    "==": (operator.eq, expressions.EqualTo),
    "<": (operator.lt, expressions.LessThan),
    ">=": (operator.ge, expressions.GreaterThanOrEqual),
}


class Case(NamedTuple):
    name: str
    columns: list[str] | None
    filters: list[tuple[str, str, Any]]


CASES = [
    Case("one order", None, [("l_orderkey", "==", 3_000_001)]),
    Case("key range", None, [("l_orderkey", "<", 60_000)]),
    Case("one part", None, [("l_partkey", "==", 1234)]),
    Case(
        "one week",
        [*KEY, "l_extendedprice", "l_discount"],
        [
            ("l_shipdate", ">=", datetime.date(1995, 3, 1)),
            ("l_shipdate", "<", datetime.date(1995, 3, 8)),
        ],
    ),
    Case(
        "two strings",
        [*KEY, "l_extendedprice", "l_comment"],
        [("l_shipmode", "==", "AIR"), ("l_shipinstruct", "==", "NONE")],
    ),
]


def pieces(source: Path) -> Iterator[pa.Table]:
    rows = pq.read_table(source)
    plain = [pa.string() if pa.types.is_string_view(own) else own for own in rows.schema.types]
    schema = pa.schema(zip(rows.column_names, plain, strict=True))
    for index in range(FILES):
        yield rows[index * len(rows) // FILES : (index + 1) * len(rows) // FILES].cast(schema)


def delta_table(source: Path, folder: Path) -> str:
    """One commit for each file, with the checkpoints that the writer makes."""
    if not folder.exists():
        for piece in pieces(source):
            deltalake.write_deltalake(folder, piece, mode="append")
    return str(folder)


def iceberg_table(source: Path, folder: Path) -> Table:
    """One commit of all the files."""
    folder.mkdir(parents=True, exist_ok=True)
    catalog = SqlCatalog("bench", uri=f"sqlite:///{folder}/catalog.db", warehouse=folder.as_uri())
    if not catalog.table_exists("tpch.lineitem"):
        catalog.create_namespace("tpch")
        table = catalog.create_table("tpch.lineitem", next(pieces(source)).schema)
        ids = [{"PARQUET:field_id": str(field.field_id)} for field in table.schema().fields]
        paths = [str(folder / f"{index:04}.parquet") for index in range(FILES)]
        for path, piece in zip(paths, pieces(source), strict=True):
            schema = pa.schema(map(pa.Field.with_metadata, piece.schema, ids))
            pq.write_table(
                piece.cast(schema), path, compression="zstd", store_decimal_as_integer=True
            )
        table.add_files(paths)
    return catalog.load_table("tpch.lineitem")


def with_polars(scan: Callable[[], Any], case: Case) -> Any:
    tests = [OPERATORS[test][0](pl.col(name), value) for name, test, value in case.filters]
    return scan().filter(*tests).select(case.columns or pl.all()).collect()


def with_deltalake(path: str, case: Case) -> pa.Table:
    return deltalake.DeltaTable(path).to_pyarrow_table(columns=case.columns, filters=case.filters)


def with_pyiceberg(table: Table, case: Case) -> pa.Table:
    tests = [OPERATORS[test][1](name, value) for name, test, value in case.filters]
    return table.scan(reduce(expressions.And, tests), tuple(case.columns or "*")).to_arrow()


def with_ours(read: Callable[..., hybrid_scan.Result], table: Any, case: Case) -> pa.Table:
    return read(table, case.columns, case.filters, device="cpu").to_arrow()


def measure(read: Callable[[], Any], runs: int) -> tuple[Any, float, float]:
    """The sorted rows, and the milliseconds of the first run and the median of `runs` more."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        rows = read()
        times.append(1000 * (time.perf_counter() - start))
    frame = pl.DataFrame(rows)
    return frame.select(sorted(frame.columns)).sort(KEY), times[0], statistics.median(times[1:])


def race(title: str, readers: dict[str, Callable[[Case], Any]], runs: int) -> None:
    """The first reader is ours. Each cell has the median, and the first run in brackets."""
    print(f"\n| {title}, ms | rows | {' | '.join(readers)} | best peer / ours |")
    print("|---" * (len(readers) + 3) + "|")
    for case in CASES:
        results = [measure(partial(read, case), runs) for read in readers.values()]
        (rows, _, ours), peers = results[0], results[1:]
        if not all(rows.equals(theirs) for theirs, _, _ in peers):
            raise SystemExit(f"{title}, {case.name}: the readers' rows differ")
        cells = " | ".join(f"{median:.1f} ({first:.0f})" for _, first, median in results)
        best = min(median for _, _, median in peers)
        print(f"| {case.name} | {len(rows):,} | {cells} | {best / ours:.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lineitem", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    delta = delta_table(arguments.lineitem, folder / "delta")
    iceberg = iceberg_table(arguments.lineitem, folder / "iceberg")
    readers: dict[str, Callable[[Case], Any]] = {
        "hybrid_scan": partial(with_ours, hybrid_scan.read_parquet, delta),
        "Polars": partial(with_polars, partial(pl.scan_delta, delta)),
        "deltalake": partial(with_deltalake, delta),
    }
    race("Delta", readers, arguments.runs)
    readers = {
        "hybrid_scan": partial(with_ours, hybrid_scan.read_iceberg, iceberg),
        "Polars": partial(with_polars, partial(pl.scan_iceberg, iceberg)),
        "pyiceberg": partial(with_pyiceberg, iceberg),
    }
    race("Iceberg", readers, arguments.runs)


if __name__ == "__main__":
    main()
