"""Cutting a task's rows into blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa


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
