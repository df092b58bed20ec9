"""Times selective reads of TPC-H lineitem against pandas, Polars, Ray Data and the bare Rust scan.

python bench.py lineitem.parquet --hscan ../target/release/hscan --ray
python bench.py lineitem.parquet --embeddings documents.parquet
"""

import argparse
import datetime
import operator
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

import hybrid_scan
import hybrid_scan.polars
import loopback


class Case(NamedTuple):
    name: str
    columns: list[str] | None
    filters: list[tuple[str, str, Any]]
    where: str
    """The same filter in SQL."""


COMPARE = {"==": operator.eq, "<": operator.lt, ">=": operator.ge}
CASES = [
    Case("one order", None, [("l_orderkey", "==", 3000001)], "l_orderkey = 3000001"),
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


def expression(col: Callable[[str], Any], case: Case) -> Any:
    """The filter, made of a library's columns."""
    terms = (COMPARE[name](col(column), value) for column, name, value in case.filters)
    return reduce(operator.and_, terms)


def against_polars(path: str, runs: int, case: Case) -> tuple[Timing, Timing]:
    def read(scan: Callable[[str], Any]) -> Any:
        return scan(path).filter(expression(pl.col, case)).select(case.columns or "*").collect()

    ours = partial(hybrid_scan.polars.scan_parquet, device="cpu")
    return measure(partial(read, pl.scan_parquet), runs), measure(partial(read, ours), runs)


def write_embeddings(path: str, rows: int = 200_000, width: int = 256) -> None:
    values = np.random.default_rng(0).standard_normal(rows * width, "float32")
    lists = pa.ListArray.from_arrays(np.arange(rows + 1, dtype="int32") * width, values)
    pq.write_table(pa.table({"embedding": lists}), path)


def embeddings(path: str, runs: int) -> Iterator[str]:
    """The whole column `embedding`, in each library's own table and as a matrix."""

    def ours() -> hybrid_scan.Result:
        return hybrid_scan.read_parquet(path, ["embedding"], device="cpu")

    def theirs() -> Any:
        return pl.read_parquet(path, columns=["embedding"])

    def their_matrix() -> Any:
        lists = theirs()["embedding"]
        return lists.list.to_array(len(lists[0])).to_numpy()

    if not np.array_equal(their_matrix(), ours().to_numpy()["embedding"]):
        raise SystemExit("Polars and hybrid_scan give different embeddings")
    matrix = measure(their_matrix, runs), measure(lambda: ours().to_numpy()["embedding"], runs)
    own = measure(theirs, runs), measure(lambda: ours().to_arrow(), runs)
    return lines("Polars", {"embeddings": own, "embeddings, to NumPy": matrix}.items())


def against_hscan(hscan: str, path: str, runs: int, case: Case) -> tuple[Timing, Timing]:
    """Python's time includes opening the table and keeping the rows, which hscan's does not."""
    query = f"SELECT {', '.join(case.columns or '*')} FROM t WHERE {case.where}"
    command = [hscan, "--table", f"t={path}", "--device", "cpu", "--format", "none", "--timing"]
    command += ["-c", query] * (runs + 1)
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    found = re.findall(r"(\d+) rows in ([\d.]+) ms", report)[1:]
    rust = Timing(int(found[0][0]), statistics.median(float(line[1]) for line in found))

    def ours() -> Any:
        return hybrid_scan.read_parquet(path, case.columns, case.filters, device="cpu").to_arrow()

    return rust, measure(ours, runs)


def against_ray(path: str, runs: int, case: Case) -> tuple[Timing, Timing]:
    import ray
    from ray.data.expressions import col

    import hybrid_scan.ray

    predicate = expression(col, case)

    def theirs() -> Any:
        # Ray pushes the filter and the columns into its read.
        dataset = ray.data.read_parquet(path).filter(expr=predicate)
        dataset = dataset.select_columns(case.columns) if case.columns else dataset
        return dataset.materialize().count()

    def ours() -> Any:
        return hybrid_scan.ray.read_parquet(path, case.columns, case.filters).materialize().count()

    return measure(theirs, runs), measure(ours, runs)


def lines(other: str, timings: Iterable[tuple[str, tuple[Timing, Timing]]]) -> Iterator[str]:
    yield f"\n| read | rows | {other}, ms | hybrid_scan, ms | speedup |\n|---|--:|--:|--:|--:|"
    for name, ((expected, theirs), (rows, ours)) in timings:
        if rows != expected:
            raise SystemExit(f"{name}: {other} gives {expected} rows, and hybrid_scan {rows}")
        yield f"| {name} | {rows} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} |"


def table(other: str, compare: Callable[[Case], tuple[Timing, Timing]]) -> Iterator[str]:
    return lines(other, ((case.name, compare(case)) for case in CASES))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="lineitem, as a file or a folder")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--hscan", help="also compare with this binary")
    parser.add_argument("--ray", action="store_true", help="also compare on a two-node cluster")
    parser.add_argument("--embeddings", help="also read these, which are written if absent")
    args = parser.parse_args(arguments)
    path = os.path.abspath(args.path)

    print(*table("Polars", partial(against_polars, path, args.runs)), sep="\n")
    if args.embeddings:
        if not os.path.exists(args.embeddings):
            write_embeddings(args.embeddings)
        print(*embeddings(args.embeddings, args.runs), sep="\n")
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
