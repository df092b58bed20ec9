"""Random columns, as the star schema and the web analytics table share them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Integers = NDArray[np.int64]

GROUP_ROWS = 1 << 20
"""The size of pyarrow's own row groups."""

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def skewed(rng: np.random.Generator, size: int, count: int, power: float = 3) -> Integers:
    """`count` numbers below `size`. The higher `power` is, the more of them are small."""
    return (rng.random(count) ** power * size).astype(np.int64)


def scattered(rng: np.random.Generator, size: int, count: int, power: float = 3) -> Integers:
    """Like `skewed`, but the popular numbers lie all over the range."""
    large_prime = 15_485_863
    return skewed(rng, size, count, power) * large_prime % size


def hashed(numbers: Integers) -> Integers:
    """A different 64-bit id for each number, with no order or density left."""
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E37_79B9_7F4A_7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58_476D_1CE4_E5B9)
    return np.asarray(mixed ^ (mixed >> np.uint64(32)), np.uint64).astype(np.int64)


def with_nulls(rng: np.random.Generator, values: object, share: float) -> pa.Array:
    array = pa.array(values)
    return pc.if_else(rng.random(len(array)) < share, pa.scalar(None, array.type), array)


def choice(
    rng: np.random.Generator, options: Sequence[object], count: int, power: float = 1
) -> pa.Array:
    return pa.array(options).take(skewed(rng, len(options), count, power))


def text(*parts: object) -> pa.Array:
    """Joins constants and columns of any type into a column of strings."""
    columns = (p if isinstance(p, str) else pa.array(p).cast(pa.string()) for p in parts)
    return pc.binary_join_element_wise(*columns, "")


def words(numbers: Integers) -> pa.Array:
    """A made-up word for each number. They repeat after 343,000."""
    syllables, base = pa.array(SYLLABLES), len(SYLLABLES)
    return text(*(syllables.take(numbers // base**place % base) for place in range(3)))
