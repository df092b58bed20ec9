"""The queries and the files that the targets are stated for."""

from pathlib import Path

from host import HERE, HSCAN, Job, Stopped
from suite import read_queries

LAYOUTS = {"arrow-rs": "Snappy", "polars": "zstd"}
"""The layouts of `hscan bench data`, with their codecs."""

QUERIES = read_queries(HERE / "scan.sql", "")
SELECTIVE = {name: sql for name, sql in QUERIES.items() if not name.startswith("wide_")}
TPCH = read_queries(HERE / "tpch.sql", "")

AGGREGATES_FILE = HERE / "aggregates.sql"
FEW_GROUPS = read_queries(
    AGGREGATES_FILE, "^(totals|count_where|by_(mode|flags|day|year)|conditional|distinct_values)$"
)
"""Its queries of one table that keep under 10,000 groups, or distinct values, at any scale."""
FEW_GROUPS_IN_TPCH = ["q1", "q6"]

PEERS = {"duckdb": "DuckDB", "polars": "Polars"}


def lineitem(folder: Path) -> Path:
    return folder / "lineitem.parquet"


def whole_queries(scale: float) -> dict[str, str]:
    """The aggregates with few groups, and TPC-H with Q11's fraction scaled as `hscan` scales it."""
    q11 = TPCH["q11"].replace("0.0001", f"{0.0001 / scale:.12f}")
    return FEW_GROUPS | TPCH | {"q11": q11}


def generate(job: Job, layout: str, scale: float | None = None) -> Path:
    """The folder of a layout's tables. Those that are not there yet are written."""
    scale = scale or job.options.scale
    folder = job.options.data / f"sf{scale:g}" / layout
    # What an interrupted run has left can be gigabytes.
    for leftover in folder.glob("*.partial"):
        leftover.unlink()
    flags = [f"--scale={scale}", f"--layout={layout}"]
    if job.execute(HSCAN, "bench", "data", *flags, folder).status:
        raise Stopped(f"failed: there is no data in the {layout} layout")
    return folder


def generate_all(job: Job) -> list[Path]:
    return [generate(job, layout) for layout in LAYOUTS]
