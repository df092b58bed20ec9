"""Prints a hash of an Arrow stream that ignores the rows' order and the last digits of floats."""

import sys

import polars as pl
import pyarrow as pa

if __name__ == "__main__":
    frames = map(pl.DataFrame, pa.ipc.open_stream(sys.stdin.buffer))
    hashes = (frame.cast({pl.Float64: pl.Float32}).hash_rows().sum() for frame in frames)
    print(sum(map(int, hashes)) % 2**64)
