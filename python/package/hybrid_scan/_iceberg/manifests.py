"""A table's manifests, kept between reads. Parsing them and testing each entry is otherwise most of
a selective query's time. None ever changes.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from pyiceberg import expressions, types
from pyiceberg.expressions.visitors import bind
from pyiceberg.io import FileIO
from pyiceberg.manifest import ManifestContent, ManifestEntry, ManifestFile
from pyiceberg.table import DataScan, Table

# A snapshot of up to this many files is kept, at a few kilobytes a file.
_KEPT_FILES = 50_000
# The types whose bounds are integers, and the fewest bytes that one has. A timestamp with fewer was
# written as a date.
_WIDTHS: dict[type[types.IcebergType], int] = {
    types.IntegerType: 4,
    types.LongType: 4,
    types.DateType: 4,
    types.TimestampType: 8,
    types.TimestamptzType: 8,
}
_FROM = (
    expressions.BoundEqualTo,
    expressions.BoundGreaterThan,
    expressions.BoundGreaterThanOrEqual,
)
_UP_TO = (expressions.BoundEqualTo, expressions.BoundLessThan, expressions.BoundLessThanOrEqual)


class _Range(NamedTuple):
    """Where a column's value is in every row that passes, with both ends."""

    field_id: int
    width: int
    low: float
    high: float


def _ranges(test: Any) -> Iterator[_Range]:
    if isinstance(test, expressions.And):
        yield from _ranges(test.left)
        yield from _ranges(test.right)
    elif isinstance(test, _FROM + _UP_TO):
        field, value = test.term.ref().field, test.literal.value
        if width := _WIDTHS.get(type(field.field_type)):
            low = value if isinstance(test, _FROM) else -math.inf
            high = value if isinstance(test, _UP_TO) else math.inf
            yield _Range(field.field_id, width, low, high)


class _Manifest:
    def __init__(self, file: ManifestFile) -> None:
        self.file = file
        self._entries: list[ManifestEntry] | None = None
        self._bounds: dict[tuple[int, int], list[tuple[float, float]]] = {}

    def entries(self, io: FileIO, ranges: list[_Range]) -> list[ManifestEntry]:
        """The live ones, less those of data files that have no value in one of `ranges`."""
        if self._entries is None:
            self._entries = self.file.fetch_manifest_entry(io, discard_deleted=True)
        entries = self._entries
        if self.file.content != ManifestContent.DATA:
            return entries
        left = list(range(len(entries)))
        for field_id, width, low, high in ranges:
            if (field_id, width) not in self._bounds:
                self._bounds[field_id, width] = [_bounds(own, field_id, width) for own in entries]
            bounds = self._bounds[field_id, width]
            left = [at for at in left if bounds[at][0] <= high and low <= bounds[at][1]]
        return [entries[at] for at in left]


def _bounds(entry: ManifestEntry, field_id: int, width: int) -> tuple[float, float]:
    def bound(stated: dict[int, bytes] | None, unknown: float) -> float:
        own = (stated or {}).get(field_id, b"")
        return int.from_bytes(own, "little", signed=True) if len(own) >= width else unknown

    file = entry.data_file
    return bound(file.lower_bounds, -math.inf), bound(file.upper_bounds, math.inf)


class _Narrowed:
    """Stands for a `ManifestFile` while pyiceberg plans one scan."""

    def __init__(self, manifest: _Manifest, ranges: list[_Range]) -> None:
        self._manifest, self._ranges = manifest, ranges

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manifest.file, name)

    def fetch_manifest_entry(self, io: FileIO, discard_deleted: bool = True) -> list[ManifestEntry]:
        if not discard_deleted:
            return self._manifest.file.fetch_manifest_entry(io, discard_deleted)
        return self._manifest.entries(io, self._ranges)


# For each loaded table: the manifest list that was read last, and its manifests by their paths.
_kept: weakref.WeakKeyDictionary[FileIO, tuple[str, dict[str, _Manifest]]]
_kept = weakref.WeakKeyDictionary()


def manifests(table: Table, scan: DataScan) -> list[Any]:
    """Those of the scan's snapshot, for pyiceberg to plan it with."""
    snapshot = scan.snapshot()
    if snapshot is None:
        return []
    listed, known = _kept.get(table.io, ("", {}))
    if listed != snapshot.manifest_list:
        files = snapshot.manifests(table.io)
        counts = ((own.added_files_count or 0) + (own.existing_files_count or 0) for own in files)
        if sum(counts) > _KEPT_FILES:
            return files
        known = {own.manifest_path: known.get(own.manifest_path) or _Manifest(own) for own in files}
        _kept[table.io] = (snapshot.manifest_list, known)
    ranges = list(_ranges(bind(table.schema(), scan.row_filter, case_sensitive=True)))
    return [_Narrowed(manifest, ranges) for manifest in known.values()]
