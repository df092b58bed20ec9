"""Sharing row groups among tasks, and cutting a task's rows into blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa


class RowGroup(NamedTuple):
    file: int
    position: int
    rows: int
    size: int
    """The stored bytes of the columns that are read."""


def balance(groups: Sequence[RowGroup], count: int) -> list[list[RowGroup]]:
    """Cuts `groups` into `count` runs of about equal size, or one for each if they are fewer.

    Runs are consecutive, so that tasks keep file order and few of them open each file. No row
    groups make one empty run, since a dataset needs a block to have a schema.
    """
    runs: list[list[RowGroup]] = []
    start, left = 0, sum(group.size for group in groups)
    for remaining in range(min(count, len(groups)), 1, -1):
        end, size = start + 1, groups[start].size
        while end <= len(groups) - remaining and size + groups[end].size / 2 <= left / remaining:
            end, size = end + 1, size + groups[end].size
        runs.append(list(groups[start:end]))
        start, left = end, left - size
    return [*runs, list(groups[start:])]


def in_blocks(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, rows: int
) -> Iterator[pa.Table]:
    """Contiguous tables of `rows` rows, then the rest; at least one.

    Ray runs a lost task again and discards as many blocks as it already has, so blocks must not
    depend on where the scan happened to end its batches.
    """
    held: list[pa.RecordBatch] = []
    room, is_first = rows, True
    for batch in batches:
        while batch.num_rows >= room:
            yield pa.Table.from_batches([*held, batch.slice(0, room)], schema).combine_chunks()
            batch, held, room, is_first = batch.slice(room), [], rows, False
        if batch.num_rows:
            held.append(batch)
            room -= batch.num_rows
    if held or is_first:
        yield pa.Table.from_batches(held, schema).combine_chunks()
