#!/usr/bin/env python3
"""Rewrite DIR/arrow-rs/lineitem.parquet with other writers, or time DuckDB and Polars on each."""

import argparse
import json
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import duckdb
import polars as pl
import pyarrow.parquet as pq  # type: ignore[import-untyped, unused-ignore]

FILE = "lineitem.parquet"
SOURCE = "arrow-rs"

# Runs a query and returns its number of rows.
Engine = Callable[[str], int]


def write_duckdb(source: Path, target: Path) -> None:
    duckdb.connect().read_parquet(str(source)).write_parquet(str(target))


def write_polars(source: Path, target: Path) -> None:
    pl.scan_parquet(source).sink_parquet(target)


def write_pyarrow(source: Path, target: Path) -> None:
    file = pq.ParquetFile(source)
    with pq.ParquetWriter(target, file.schema_arrow) as writer:
        # Each batch becomes a row group, so this is PyArrow's default size for one.
        for batch in file.iter_batches(batch_size=1024 * 1024):
            writer.write_batch(batch)


WRITERS = {"duckdb": write_duckdb, "polars": write_polars, "pyarrow": write_pyarrow}


def write_layout(root: Path, writer: str) -> None:
    target = root / writer / FILE
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        unfinished = target.with_suffix(".partial")
        WRITERS[writer](root / SOURCE / FILE, unfinished)
        unfinished.rename(target)
    print(f"{target}: {target.stat().st_size / 1e6:.1f} MB", flush=True)


def open_duckdb(path: Path) -> Engine:
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    db.execute("SET parquet_metadata_cache = true")
    db.read_parquet(str(path)).create_view("lineitem")
    return lambda sql: sum(batch.num_rows for batch in db.sql(sql).to_arrow_reader())


def open_polars(path: Path) -> Engine:
    context = pl.SQLContext(lineitem=pl.scan_parquet(path))
    return lambda sql: (
        context.execute(sql, eager=False).collect(engine="streaming").height
    )


def measure(engine: Engine, sql: str, runs: int) -> tuple[int, float]:
    """The rows and the median milliseconds, after a run that warms the caches."""
    rows = engine(sql)
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        engine(sql)
        times.append((time.perf_counter() - start) * 1e3)
    return rows, statistics.median(times)


def time_peers(root: Path, suite: Path, runs: int, output: Path | None) -> None:
    _, *parts = re.split(r"^-- name: *(\S+)$", suite.read_text(), flags=re.MULTILINE)
    results: list[dict[str, object]] = []
    print(f"{'data':10}{'query':15}{'engine':8}{'rows':>11}{'ms':>10}")
    for layout in (SOURCE, *WRITERS):
        path = root / layout / FILE
        engines = {"duckdb": open_duckdb(path), "polars": open_polars(path)}
        for query, text in zip(parts[::2], parts[1::2], strict=True):
            for name, engine in engines.items():
                line = f"{layout:10}{query:15}{name:8}"
                try:
                    rows, ms = measure(engine, text.partition(";")[0], runs)
                except pl.exceptions.PolarsError as error:
                    print(line, "refused:", str(error).partition("\n")[0])
                    continue
                print(f"{line}{rows:11}{ms:10.1f}", flush=True)
                data = str(path.parent)
                results.append(
                    {
                        "data": data,
                        "query": query,
                        "engine": name,
                        "rows": rows,
                        "ms": ms,
                    }
                )
        # Written for each layout, since a time limit may end the process.
        if output:
            versions = {"duckdb": duckdb.__version__, "polars": pl.__version__}
            report = {"versions": versions, "runs": runs, "results": results}
            output.write_text(json.dumps(report, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["write", "time"])
    parser.add_argument("root", type=Path, metavar="DIR")
    parser.add_argument(
        "--queries", type=Path, default=Path(__file__).with_name("scan.sql")
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if args.action == "write":
        with ThreadPoolExecutor(len(WRITERS)) as pool:
            list(pool.map(partial(write_layout, args.root), WRITERS))
    else:
        time_peers(args.root, args.queries, args.runs, args.json)


if __name__ == "__main__":
    main()
