"""Rewrites a Parquet file with the defaults of DuckDB, Polars or PyArrow."""

import argparse
from pathlib import Path


def write_duckdb(source: Path, target: Path) -> None:
    import duckdb

    duckdb.connect().read_parquet(str(source)).write_parquet(str(target))


def write_polars(source: Path, target: Path) -> None:
    import polars as pl

    pl.scan_parquet(source).sink_parquet(target)


def write_pyarrow(source: Path, target: Path) -> None:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(source)
    with pq.ParquetWriter(target, file.schema_arrow) as writer:
        # Each batch becomes a row group, so this is PyArrow's default size for one.
        for batch in file.iter_batches(batch_size=1024 * 1024):
            writer.write_batch(batch)


WRITERS = {"duckdb": write_duckdb, "polars": write_polars, "pyarrow": write_pyarrow}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("writer", choices=WRITERS)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    args = parser.parse_args()
    args.target.parent.mkdir(exist_ok=True)
    # Only a whole file gets its name, so one that is there can be reused.
    unfinished = args.target.with_suffix(".partial")
    WRITERS[args.writer](args.source, unfinished)
    unfinished.rename(args.target)


if __name__ == "__main__":
    main()
