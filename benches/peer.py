"""Runs a query in DuckDB or Polars, with the flags and the timing lines of `hscan`.

The race starts it, so that each engine has a process of its own, whose memory can be measured.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from suite import Tables, parser, timed

UNSUPPORTED = 3
"""The exit status for SQL that Polars does not accept."""


def pattern(table: Path) -> str:
    return str(table / "**" / "*.parquet" if table.is_dir() else table)


def is_hive(table: Path) -> bool:
    return any(table.glob("*=*"))


def with_duckdb(tables: Tables) -> Callable[[str], int]:
    import duckdb
    import pyarrow  # noqa: F401 (DuckDB would otherwise import it within the first query)

    db = duckdb.connect().execute("SET parquet_metadata_cache = true")
    for name, table in tables.items():
        db.read_parquet(pattern(table), hive_partitioning=is_hive(table)).create_view(name)
    return lambda sql: sum(batch.num_rows for batch in db.sql(sql).to_arrow_reader(122_880))


def with_polars(tables: Tables) -> Callable[[str], int]:
    import polars as pl

    def scan(table: Path) -> pl.LazyFrame:
        return pl.scan_parquet(pattern(table), hive_partitioning=is_hive(table))

    context = pl.SQLContext({name: scan(table) for name, table in tables.items()})

    def run(sql: str) -> int:
        try:
            return context.execute(sql).collect(engine="streaming").height
        except pl.exceptions.PolarsError as error:
            print(error, file=sys.stderr)
            sys.exit(UNSUPPORTED)

    return run


def main() -> None:
    engines = {"duckdb": with_duckdb, "polars": with_polars}
    options = parser(__doc__)
    options.add_argument("engine", choices=engines)
    options.add_argument("--table", action="append", default=[], metavar="NAME=PATH")
    options.add_argument("-c", action="append", default=[], metavar="SQL")
    args = options.parse_args()
    pairs = (table.split("=", 1) for table in args.table)
    run = engines[args.engine]({name: Path(path) for name, path in pairs})
    for sql in args.c:
        rows, ms = timed(partial(run, sql))
        print(f"{rows} rows in {ms:.3f} ms", file=sys.stderr)


if __name__ == "__main__":
    main()
