"""Writes a workload's data under DIR, in a folder for each writer or layout.

tpch    lineitem by four writers with their defaults; arrow-rs/ has the other tables too
events  5M rows with nulls, skew, long strings and a struct, in three encodings
shapes  shapes/ has a table of 10,000 files, one of 1,000 columns, and one of 1,000 rows
tables  tables/ has 3,000 files in Hive folders, a file of 2,000 columns and one of 4,000 row groups
footer  footer.parquet has 1,000 columns in 100 row groups
star    star/ has 6M sales with nullable, skewed keys, their returns, and seven dimensions
web     web/ has 4M page views in 67 columns, with hashed ids and many different strings
nested  nested/ has 2M sessions with lists, maps and a categorical, and 200,000 embeddings
"""

import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from draws import GROUP_ROWS
from nested import nested
from star import star
from suite import parser
from web import web


def place(root: Path, *parts: str) -> Path:
    path = root.joinpath(*parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def tpch(root: Path, scale: float) -> None:
    writers = ("arrow-rs", "duckdb", "polars", "pyarrow")
    source, by_duckdb, by_polars, by_pyarrow = (place(root, w, "lineitem.parquet") for w in writers)
    generator = Path(sys.executable).with_name("tpchgen-cli")
    subprocess.run([generator, "parquet", "-s", f"{scale:g}", "-o", source.parent], check=True)
    duckdb.read_parquet(str(source)).write_parquet(str(by_duckdb))
    pl.scan_parquet(source).sink_parquet(by_polars)
    reader = pq.ParquetFile(source)
    with pq.ParquetWriter(by_pyarrow, reader.schema_arrow) as writer:
        for batch in reader.iter_batches(GROUP_ROWS):
            writer.write_batch(batch)


def event_rows(first: int, count: int) -> pa.Table:
    rng, ids = np.random.default_rng(first), np.arange(first, first + count)

    def skewed(words: list[str], null_share: float = 0) -> pa.Array:
        weights = 1 / np.arange(1, len(words) + 1) ** 1.5
        picks = rng.choice(len(words), count, p=weights / weights.sum())
        return pa.array(words).take(pa.array(picks, mask=rng.random(count) < null_share))

    def digits(limit: int) -> pa.Array:
        return pa.array(rng.integers(limit, size=count)).cast(pa.string())

    kinds = ["view", "scroll", "click", "search", "login", "purchase", "share", "refund"]
    sections = ["home", "search", "product", "cart", "help", "account", "checkout", "returns"]
    countries = ["US", "IN", "BR", "DE", "GB", "JP", "FR", "NG", "MX", "KR", "SE", "NZ", "IS"]
    phrases = [f"{a} {b}" for a in ("cache", "db", "auth", "queue") for b in ("ok", "slow", "down")]
    kind = skewed(kinds)
    device = {
        "os": skewed(["android", "ios", "windows", "macos", "linux", "tizen"]),
        "version": pa.array(rng.integers(1, 40, count, dtype=np.int32)),
    }
    join = pc.binary_join_element_wise
    steps = [part for _ in range(6) for part in (skewed(phrases), digits(100_000))]
    # An event every half second, which arrives up to a minute late.
    micros = 1_735_689_600_000_000 + ids * 500_000 - rng.integers(60_000_000, size=count)
    is_free = pc.not_equal(kind, "purchase").to_numpy(zero_copy_only=False)
    columns = {
        "event_id": ids,
        "ts": pa.array(micros, pa.timestamp("us")),
        "user_id": rng.zipf(1.2, count) % 1_000_000,
        "trace_id": join(digits(1 << 62), pa.array(ids).cast(pa.string()), "-"),
        "kind": kind,
        "country": skewed(countries, 0.1),
        "status": skewed(["200", "304", "302", "404", "403", "500", "503"]).cast(pa.int32()),
        "latency_ms": pa.array(rng.lognormal(4, 1, count), mask=rng.random(count) < 0.02),
        "score": rng.standard_normal(count, dtype=np.float32),
        "amount": pa.array(rng.exponential(60, count).round(2), mask=is_free),
        "is_bot": rng.random(count) < 0.01,
        "url": join("https://shop.example", skewed(sections), digits(200_000), "/"),
        "message": join(*steps, " "),
        "device": pa.StructArray.from_arrays(
            device.values(), list(device), mask=pa.array(rng.random(count) < 0.05)
        ),
    }
    return pa.table(columns)


def events(root: Path, scale: float) -> None:
    rows, schema = round(5_000_000 * scale), event_rows(0, 1).schema
    encodings = {
        "DELTA_BINARY_PACKED": "event_id ts user_id status device.version",
        "BYTE_STREAM_SPLIT": "latency_ms score amount",
        "DELTA_LENGTH_BYTE_ARRAY": "trace_id message",
        "DELTA_BYTE_ARRAY": "kind country url device.os",
    }
    plain = {"compression": "zstd", "use_dictionary": False}
    by_column = {name: code for code, names in encodings.items() for name in names.split()}
    layouts = {
        "snappy": {},
        "zstd-plain": plain,
        "delta-v2": plain | {"data_page_version": "2.0", "column_encoding": by_column},
    }
    with ExitStack() as stack:
        writers = [
            stack.enter_context(
                pq.ParquetWriter(place(root, name, "events.parquet"), schema, **how)
            )
            for name, how in layouts.items()
        ]
        for first in range(0, rows, GROUP_ROWS):
            group = event_rows(first, min(GROUP_ROWS, rows - first))
            for writer in writers:
                writer.write_table(group)


def write_wide(path: Path, groups: int, group_rows: int, width: int = 1000) -> None:
    """Columns c0, c1 and so on, which are integers, floats and strings in turn."""
    rng, types = np.random.default_rng(0), [pa.int64(), pa.float64(), pa.string()]
    schema = pa.schema((f"c{n}", types[n % 3]) for n in range(width))
    with pq.ParquetWriter(path, schema) as writer:
        for _ in range(groups):
            columns = [pa.array(rng.integers(1000, size=group_rows)).cast(t) for t in schema.types]
            writer.write_table(pa.table(columns, schema=schema))


def shapes(root: Path, scale: float) -> None:
    files, rows = max(1, round(10_000 * scale)), 200
    for first in range(0, files, 1000):
        some = event_rows(first * rows, min(1000, files - first) * rows)
        for nth in range(some.num_rows // rows):
            path = place(root, "shapes", "many_files", f"{first + nth:05}.parquet")
            pq.write_table(some.slice(nth * rows, rows), path)
    write_wide(place(root, "shapes", "many_columns.parquet"), max(1, round(10 * scale)), 20_000)
    pq.write_table(event_rows(0, 1000), place(root, "shapes", "few_rows.parquet"))


def tables(root: Path, scale: float) -> None:
    days, rows = max(1, round(100 * scale)), 500
    for day in range(days):
        some = event_rows(day * 30 * rows, 30 * rows)
        for shard in range(30):
            path = place(root, "tables", "hive", f"day={day}", f"shard={shard}", "0.parquet")
            pq.write_table(some.slice(shard * rows, rows), path)
    write_wide(place(root, "tables", "very_wide.parquet"), max(1, round(5 * scale)), 10_000, 2000)
    groups = event_rows(0, 40 * days * rows)
    pq.write_table(groups, place(root, "tables", "many_groups.parquet"), row_group_size=rows)


def footer(root: Path, scale: float) -> None:
    write_wide(place(root, "footer.parquet"), max(1, round(100 * scale)), 10)


def main() -> None:
    makers: list[Callable[[Path, float], None]]
    makers = [tpch, events, shapes, tables, footer, star, web, nested]
    workloads = {make.__name__: make for make in makers}
    options = parser(__doc__)
    options.add_argument("workload", choices=workloads)
    options.add_argument("dir", type=Path, metavar="DIR")
    options.add_argument("scale", type=float, nargs="?", default=1)
    args = options.parse_args()
    workloads[args.workload](args.dir, args.scale)


if __name__ == "__main__":
    main()
