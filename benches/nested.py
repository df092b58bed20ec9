"""Shop sessions full of lists and maps, and a table of embeddings, for nested.sql.

Lists and maps are NULL or empty in some rows, and what they hold is NULL now and then. Only the
embeddings have no NULLs, as is usual.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from draws import GROUP_ROWS, choice, hashed, scattered, skewed, text, with_nulls, words

SESSIONS, USERS, PRODUCTS, TAGS = 2_000_000, 400_000, 50_000, 200
DOCUMENTS, DIMENSIONS = 200_000, 256
FIRST_SECOND = 1_740_787_200
"""The first session is on 1 March 2025, and one follows each second."""

NULL_SHARE = 0.03
"""How often a value is NULL, at each level."""

LABELS = ["app", "locale", "theme", "plan", "origin", "experiment", "partner", "coupon"]
METRICS = ["load_ms", "paint_ms", "idle_ms", "scroll", "errors", "retries"]
COUNTRIES = ["US", "IN", "BR", "DE", "GB", "JP", "FR", "NG", "MX", "KR", "SE", "NZ", "IS"]
CHANNELS = ["direct", "search", "social", "email", "partner", "display", "video", "podcast"]

Maker = Callable[[int], pa.Array]
"""Draws so many values."""


def lists(rng: np.random.Generator, count: int, longest: int, elements: Maker) -> pa.Array:
    is_null = rng.random(count) < NULL_SHARE
    lengths = np.where(is_null, 0, rng.integers(longest + 1, size=count))
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, elements(int(offsets[-1])), mask=pa.array(is_null))


def maps(rng: np.random.Generator, count: int, keys: list[str], values: Maker) -> pa.Array:
    """No map has a key twice. The later a key is in `keys`, the fewer maps have it."""
    is_null = rng.random(count) < NULL_SHARE
    has = rng.random((count, len(keys))) < 0.8 * 0.7 ** np.arange(len(keys))
    has[is_null] = False
    offsets = np.append(0, np.cumsum(has.sum(axis=1))).astype(np.int32)
    names = pa.array(keys).take(has.nonzero()[1])
    return pa.MapArray.from_arrays(offsets, names, values(len(names)), mask=pa.array(is_null))


def structs(rng: np.random.Generator, **fields: pa.Array) -> pa.Array:
    is_null = rng.random(len(next(iter(fields.values())))) < NULL_SHARE
    return pa.StructArray.from_arrays(fields.values(), list(fields), mask=pa.array(is_null))


def session_rows(first: int, count: int) -> pa.Table:
    rng, ids = np.random.default_rng([4, first]), np.arange(first, first + count)

    def nullable(values: object) -> pa.Array:
        return with_nulls(rng, values, NULL_SHARE)

    def vocabulary(size: int) -> Maker:
        return lambda n: nullable(words(np.arange(size)).take(skewed(rng, size, n)))

    def integers(size: int) -> Maker:
        return lambda n: nullable(scattered(rng, size, n).astype(np.int32))

    def measures(n: int) -> pa.Array:
        return nullable(rng.lognormal(4, 1, n).round(1))

    def items(n: int) -> pa.Array:
        # Notes are all different, and are most of the column's bytes.
        note = text(words(skewed(rng, 5000, n)), " wrote in review ", rng.integers(1 << 62, size=n))
        quantity = nullable(1 + skewed(rng, 100, n, 6).astype(np.int32))
        return structs(rng, n=quantity, price=measures(n), note=nullable(note))

    channel = pa.array(skewed(rng, len(CHANNELS), count), pa.int8())
    columns = {
        "session_id": ids,
        "started_at": pa.array((FIRST_SECOND + ids) * 1_000_000, pa.timestamp("us")),
        "user_id": scattered(rng, USERS, count, 2),
        "country": nullable(choice(rng, COUNTRIES, count, 3)),
        "score": rng.random(count),
        # A pandas categorical is stored like this.
        "channel": pa.DictionaryArray.from_arrays(nullable(channel), CHANNELS),
        "tags": lists(rng, count, 6, vocabulary(TAGS)),
        "viewed": lists(rng, count, 10, integers(PRODUCTS)),
        "items": lists(rng, count, 4, items),
        "labels": maps(rng, count, LABELS, vocabulary(40)),
        "metrics": maps(rng, count, METRICS, measures),
        "clicks": lists(rng, count, 3, lambda n: lists(rng, n, 4, integers(2000))),
        "device": structs(rng, os=vocabulary(6)(count), fonts=lists(rng, count, 4, vocabulary(60))),
    }
    return pa.table(columns)


def embeddings(count: int) -> pa.Table:
    rng = np.random.default_rng(5)
    values = rng.standard_normal(count * DIMENSIONS, dtype=np.float32)
    offsets = np.arange(count + 1, dtype=np.int32) * DIMENSIONS
    columns = {
        "doc_id": hashed(np.arange(count)),
        "topic": rng.integers(100, size=count, dtype=np.int32),
        "embedding": pa.ListArray.from_arrays(offsets, values),
    }
    return pa.table(columns)


def nested(root: Path, scale: float) -> None:
    folder = root / "nested"
    folder.mkdir(parents=True, exist_ok=True)
    total = max(1, round(SESSIONS * scale))
    with pq.ParquetWriter(folder / "sessions.parquet", session_rows(0, 100).schema) as file:
        for first in range(0, total, GROUP_ROWS):
            file.write_table(session_rows(first, min(GROUP_ROWS, total - first)))
    pq.write_table(embeddings(max(1, round(DOCUMENTS * scale))), folder / "documents.parquet")
