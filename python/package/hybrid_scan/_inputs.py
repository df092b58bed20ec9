"""Paths, bytes and open files as the locations of a table."""

from __future__ import annotations

import io
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias

import pyarrow as pa

from . import _arguments, _native
from ._arguments import Location


class SeekableFile(Protocol):
    """A file that is open to read bytes."""

    def read(self, size: int, /) -> bytes: ...
    def seek(self, offset: int, whence: int = ..., /) -> int: ...
    def tell(self) -> int: ...


Input: TypeAlias = Location | bytes | bytearray | memoryview | SeekableFile
Inputs: TypeAlias = Input | Iterable[Input]

_BUFFERS = (bytes, bytearray, memoryview, pa.Buffer)

# A file has one position, however many reads have been planned of it.
_LOCKS: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()
_MAKING_A_LOCK = threading.Lock()


def _is_given(item: object) -> bool:
    is_path = isinstance(item, str | os.PathLike)
    return not is_path and (isinstance(item, _BUFFERS) or hasattr(item, "read"))


def locate(session: _native.Session, inputs: Inputs) -> list[str]:
    """Locations that `session` can read."""
    items: Any = inputs
    listed = [items] if _is_given(items) or isinstance(items, str | os.PathLike) else list(items)
    if not any(map(_is_given, listed)):
        return _arguments.locations(listed)
    if not all(map(_is_given, listed)):
        raise TypeError("one table cannot have both paths and bytes or open files")
    files = [bytes(item) if isinstance(item, _BUFFERS) else _by_range(item) for item in listed]
    return session.register_inputs(files)


def locate_one(session: _native.Session, item: Input) -> str:
    return locate(session, [item])[0]


def _by_range(file: Any) -> tuple[int, Callable[[int, int], bytes]]:
    """The size of a file, and a function that reads part of it and leaves its position alone."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file is open as text: open it with mode 'rb'")
    if not hasattr(file, "seek") or not getattr(file, "seekable", lambda: True)():
        raise TypeError("the file cannot seek, and Parquet is read from its end: pass file.read()")
    with _MAKING_A_LOCK:
        lock = _LOCKS.setdefault(id(file), threading.Lock())

    def read(offset: int, length: int) -> bytes:
        parts = []
        with lock:
            before = file.tell()
            file.seek(offset)
            # A raw file may give less than it is asked for.
            while length > 0 and (part := file.read(length)):
                parts.append(part)
                length -= len(part)
            file.seek(before)
        return b"".join(parts)

    with lock:
        before = file.tell()
        file.seek(0, os.SEEK_END)
        size = file.tell()
        file.seek(before)
    return size, read
