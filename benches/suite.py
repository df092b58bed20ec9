"""Query files, data folders and timing, as the benchmark scripts share them."""

import argparse
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Tables = dict[str, Path]


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def read_queries(path: Path, only: str) -> dict[str, str]:
    """The first statement after each `-- name:` line whose name matches `only`."""
    queries = {}
    for block in re.split(r"^-- name: *", path.read_text(), flags=re.MULTILINE)[1:]:
        heading, _, text = block.partition("\n")
        if re.search(only, name := heading.split()[0]):
            queries[name] = text.partition(";")[0].strip()
    if not queries:
        raise SystemExit(f"{path} has no query that matches '{only}'")
    return queries


def files_of(table: Path) -> list[Path]:
    return sorted(table.rglob("*.parquet")) if table.is_dir() else [table]


def find_tables(folder: Path) -> Tables:
    """Each Parquet file in `folder` is a table, and so is each folder that holds some."""
    entries = sorted(folder.iterdir())
    tables = {p.stem: p for p in entries if (files_of(p) if p.is_dir() else p.suffix == ".parquet")}
    if not tables:
        raise SystemExit(f"{folder} has no Parquet files")
    return tables


def evict(tables: Tables) -> None:
    """Drops the tables' contents from the page cache. Folders and inodes stay cached."""
    for table in tables.values():
        for path in files_of(table):
            with path.open("rb") as file:
                os.fdatasync(file)  # Dirty pages would stay.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(call: Callable[[], T]) -> tuple[T, float]:
    """What `call` returns, and the milliseconds that it took."""
    start = time.perf_counter()
    result = call()
    return result, (time.perf_counter() - start) * 1e3


def warm_median(call: Callable[[], object], runs: int) -> float:
    call()
    return statistics.median(timed(call)[1] for _ in range(runs))
