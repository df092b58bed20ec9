"""The queries and the files that the targets are stated for."""

from pathlib import Path

from host import HERE, HSCAN, Job, Stopped
from suite import read_queries

LAYOUTS = {"arrow-rs": "Snappy", "polars": "zstd"}
"""The layouts of `hscan bench data`, with their codecs."""

QUERIES = read_queries(HERE / "scan.sql", "")
SELECTIVE = [name for name in QUERIES if not name.startswith("wide_")]
TPCH = [f"q{number}" for number in range(1, 23)]

PEERS = {"duckdb": "DuckDB", "polars": "Polars"}


def lineitem(folder: Path) -> Path:
    return folder / "lineitem.parquet"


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
