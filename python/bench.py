"""Times selective reads of TPC-H lineitem against pandas, Ray Data and the bare Rust scan.

python bench.py lineitem.parquet --hscan ../target/release/hscan --ray
"""

import argparse
import datetime
import operator
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from functools import partial, reduce
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

import hybrid_scan
import loopback


class Case(NamedTuple):
    name: str
    columns: list[str] | None
    filters: list[tuple[str, str, Any]]
    where: str
    """The same filter in SQL."""


CASES = [
    Case("one part", None, [("l_partkey", "==", 1234)], "l_partkey = 1234"),
    Case(
        "one week",
        None,
        [
            ("l_shipdate", ">=", datetime.date(1995, 3, 1)),
            ("l_shipdate", "<", datetime.date(1995, 3, 8)),
        ],
        "l_shipdate >= DATE '1995-03-01' AND l_shipdate < DATE '1995-03-08'",
    ),
    Case(
        "two strings",
        ["l_orderkey", "l_extendedprice", "l_discount", "l_comment"],
        [("l_shipmode", "==", "AIR"), ("l_shipinstruct", "==", "NONE")],
        "l_shipmode = 'AIR' AND l_shipinstruct = 'NONE'",
    ),
    Case("key range", None, [("l_orderkey", "<", 60000)], "l_orderkey < 60000"),
]


class Timing(NamedTuple):
    rows: int
    milliseconds: float


def measure(read: Callable[[], Sized | int], runs: int) -> Timing:
    """The median of `runs`, after one that warms the caches. `read` gives rows, or their count."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        rows = read()
        times.append(1000 * (time.perf_counter() - start))
        count = rows if isinstance(rows, int) else len(rows)
        del rows
    return Timing(count, statistics.median(times[1:]))


def against_pandas(path: str, runs: int, case: Case) -> tuple[Timing, Timing]:
    def ours() -> Any:
        return hybrid_scan.read_parquet(path, case.columns, case.filters, device="cpu").to_pandas()

    theirs = partial(pd.read_parquet, path, columns=case.columns, filters=case.filters)
    return measure(theirs, runs), measure(ours, runs)


def against_hscan(hscan: str, path: str, runs: int, case: Case) -> tuple[Timing, Timing]:
    """Python's time includes opening the table and keeping the rows, which hscan's does not."""
    query = f"SELECT {', '.join(case.columns or '*')} FROM t WHERE {case.where}"
    command = [hscan, "--table", f"t={path}", "--device", "cpu", "--format", "none", "--timing"]
    command += ["-c", query] * (runs + 1)
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    lines = re.findall(r"(\d+) rows in ([\d.]+) ms", report)[1:]
    rust = Timing(int(lines[0][0]), statistics.median(float(line[1]) for line in lines))

    def ours() -> Any:
        return hybrid_scan.read_parquet(path, case.columns, case.filters, device="cpu").to_arrow()

    return rust, measure(ours, runs)


def against_ray(path: str, runs: int, case: Case) -> tuple[Timing, Timing]:
    import ray
    from ray.data.expressions import col

    import hybrid_scan.ray

    compare = {"==": operator.eq, "<": operator.lt, ">=": operator.ge}
    terms = (compare[name](col(column), value) for column, name, value in case.filters)
    predicate = reduce(operator.and_, terms)

    def theirs() -> Any:
        # Ray pushes the filter and the columns into its read.
        dataset = ray.data.read_parquet(path).filter(expr=predicate)
        dataset = dataset.select_columns(case.columns) if case.columns else dataset
        return dataset.materialize().count()

    def ours() -> Any:
        return hybrid_scan.ray.read_parquet(path, case.columns, case.filters).materialize().count()

    return measure(theirs, runs), measure(ours, runs)


def table(other: str, compare: Callable[[Case], tuple[Timing, Timing]]) -> Iterator[str]:
    yield f"\n| read | rows | {other}, ms | hybrid_scan, ms | speedup |\n|---|--:|--:|--:|--:|"
    for case in CASES:
        (expected, theirs), (rows, ours) = compare(case)
        if rows != expected:
            raise SystemExit(f"{case.name}: {other} gives {expected} rows, and hybrid_scan {rows}")
        yield f"| {case.name} | {rows} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="lineitem, as a file or a folder")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--hscan", help="also compare with this binary")
    parser.add_argument("--ray", action="store_true", help="also compare on a two-node cluster")
    args = parser.parse_args(arguments)
    path = os.path.abspath(args.path)
    if pa.string_view() in hybrid_scan.read_schema(path).types:
        parser.error("pyarrow cannot filter this file's string views; use another writer's file")

    print(*table("pandas", partial(against_pandas, path, args.runs)), sep="\n")
    if args.hscan:
        print(*table("hscan", partial(against_hscan, args.hscan, path, args.runs)), sep="\n")
    if args.ray:
        with loopback.ray_cluster(2, max((os.cpu_count() or 2) // 2, 1), store_bytes=1 << 30):
            print(*table("Ray Data", partial(against_ray, path, args.runs)), sep="\n")


if __name__ == "__main__":
    main()
