"""Estimates each query's floor: the time to read and decompress its pages, and decode nothing.

It counts the columns that the query names, in the row groups whose statistics allow the
comparisons that the WHERE clause joins by AND. `all` is for every such column, and bounds a reader
that decompresses them whole. `filter` is for the columns of the WHERE clause alone. A reader can go
below both, by skipping pages or parts of them. Only queries of one table are judged.
"""

import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from suite import files_of, find_tables, parser, positive, read_queries, warm_median

CORES = len(os.sched_getaffinity(0))


@dataclass
class Page:
    offset: int
    stored: int
    plain: int


@dataclass
class Chunk:
    file: Path
    column: str
    start: int
    size: int
    codec: str
    pages: list[Page]


class Thrift:
    """Enough of the compact protocol for page headers, which pyarrow does not expose."""

    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def varint(self) -> int:
        value = shift = 0
        while True:
            byte, self.at = self.data[self.at], self.at + 1
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                return value

    def integer(self) -> int:
        value = self.varint()
        return (value >> 1) ^ -(value & 1)

    def struct(self) -> dict[int, Any]:
        fields: dict[int, Any] = {}
        number = 0
        while True:
            (step, kind), self.at = divmod(self.data[self.at], 16), self.at + 1
            if kind == 0:
                return fields
            number = number + step if step else self.integer()
            if kind in (1, 2):
                fields[number] = kind == 1
            elif kind in (4, 5, 6):
                fields[number] = self.integer()
            elif kind == 8:
                length = self.varint()
                self.at += length
            elif kind == 12:
                fields[number] = self.struct()
            else:
                raise ValueError(f"a page header has a field of type {kind}")


def compressed_pages(data: bytes) -> Iterator[Page]:
    reader = Thrift(data)
    while reader.at < len(data):
        header = reader.struct()
        plain, stored, v2 = header[2], header[3], header.get(8, {})
        levels = v2.get(5, 0) + v2.get(6, 0)
        if v2.get(7, True) and plain > levels:
            yield Page(reader.at + levels, stored - levels, plain - levels)
        reader.at += stored


def read(file: Path, start: int, size: int) -> bytes:
    with file.open("rb", buffering=0) as source:
        return os.pread(source.fileno(), size, start)


def conjuncts(sql: str) -> list[str]:
    """The terms of the WHERE clause that AND joins outside brackets."""
    clause = re.search(r"\bWHERE\b(.*?)(\b(GROUP BY|ORDER BY|LIMIT)\b|$)", sql, re.DOTALL)
    terms, depth = [""], 0
    for token in re.findall(r"'[^']*'|\w+|.", clause[1] if clause else "", re.DOTALL):
        depth += (token == "(") - (token == ")")
        if depth == 0 and token == "OR":
            return []
        if depth == 0 and token == "AND" and not re.search(r"\bBETWEEN\b(?!.*\bAND\b)", terms[-1]):
            terms.append("")
        else:
            terms[-1] += token
    return [" ".join(term.split()) for term in terms]


def bounds(sql: str) -> Iterator[tuple[str, Any, Any]]:
    """A column, and the least and the greatest value that the query allows it, if any."""
    literal = r"(?:DATE |TIMESTAMP )?'[^']*'|-?\d[\d.]*"
    for term in conjuncts(sql):
        shape = rf"(\w+) (=|<=?|>=?|BETWEEN|IN) \(?((?:{literal})(?:(?:, | AND )(?:{literal}))*)\)?"
        if match := re.fullmatch(shape, term):
            select = "SELECT " + ", ".join(re.findall(literal, match[3]))
            values = duckdb.execute(select).fetchall()[0]
            low = None if "<" in match[2] else min(values)
            yield match[1], low, None if ">" in match[2] else max(values)


def kept_chunks(file: Path, sql: str, limits: list[tuple[str, Any, Any]]) -> Iterator[Chunk]:
    metadata, words = pq.read_metadata(file), set(re.findall(r"\w+", sql))
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = {c.path_in_schema: c for c in map(group.column, range(group.num_columns))}
        zones = [(chunks[name].statistics, low, high) for name, low, high in limits]
        if any(
            (low is not None and zone.max < low) or (high is not None and zone.min > high)
            for zone, low, high in zones
            if zone is not None and zone.has_min_max
        ):
            continue
        for path, chunk in chunks.items():
            if "SELECT *" in sql or words.issuperset(path.split(".")):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                size, codec = chunk.total_compressed_size, chunk.compression.lower()
                pages = [] if codec == "uncompressed" else compressed_pages(read(file, start, size))
                yield Chunk(file, path.split(".")[-1], start, size, codec, list(pages))


def decompress(chunks: list[Chunk]) -> None:
    for chunk in chunks:
        data = memoryview(read(chunk.file, chunk.start, chunk.size))
        if chunk.pages:
            codec = pa.Codec("lz4_raw" if chunk.codec == "lz4" else chunk.codec)
            for page in chunk.pages:
                codec.decompress(data[page.offset : page.offset + page.stored], page.plain)


def on_all_cores(pool: ThreadPoolExecutor, chunks: list[Chunk]) -> None:
    largest_first = sorted(chunks, key=lambda chunk: -chunk.size)
    list(pool.map(decompress, (largest_first[core::CORES] for core in range(CORES))))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("queries", type=Path)
    options.add_argument("dirs", type=Path, nargs="+", metavar="DIR")
    options.add_argument("--runs", type=positive, default=5)
    options.add_argument("--only", default="", metavar="REGEX")
    options.add_argument("--json", type=Path, metavar="FILE")
    args = options.parse_args()
    floors, pool = {}, ThreadPoolExecutor(CORES)
    print(f"{'':32}{'MB read':>10}{'MB plain':>10}{'all':>10}{'filter':>10}")
    for folder in args.dirs:
        tables = find_tables(folder)
        for query, sql in read_queries(args.queries, args.only).items():
            named = tables.keys() & set(re.findall(r"\w+", sql))
            if len(named) != 1:
                continue
            limits, files = list(bounds(sql)), files_of(tables[named.pop()])
            chunks = [chunk for file in files for chunk in kept_chunks(file, sql, limits)]
            filtered = set(re.findall(r"\w+", sql.partition("WHERE")[2]))
            parts = {"all_ms": chunks, "filter_ms": [c for c in chunks if c.column in filtered]}
            floor = {
                "stored_mb": sum(chunk.size for chunk in chunks) / 1e6,
                "plain_mb": sum(page.plain for chunk in chunks for page in chunk.pages) / 1e6,
            }
            for key, part in parts.items():
                floor[key] = warm_median(partial(on_all_cores, pool, part), args.runs)
            floors[name := f"{folder.name}/{query}"] = floor
            print(f"{name:32}" + "".join(f"{value:10.1f}" for value in floor.values()), flush=True)
    if args.json:
        args.json.write_text(json.dumps(floors, indent=1) + "\n")


if __name__ == "__main__":
    main()
