"""Position deletes and deletion vectors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.io import FileIO
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table import FileScanTask
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.puffin import PuffinFile

from ..errors import InvalidFileError


def deleted_rows(io: FileIO, tasks: Sequence[FileScanTask]) -> list[bytes]:
    """For each task, the positions of its deleted rows as integers of 8 bytes."""
    files = list({file for task in tasks for file in task.delete_files})
    with ThreadPoolExecutor() as pool:
        read = dict(zip(files, pool.map(functools.partial(_read, io), files), strict=True))
    return [
        b"".join(read[file].get(task.file.file_path, b"") for file in task.delete_files)
        for task in tasks
    ]


def _read(io: FileIO, file: DataFile) -> dict[str, bytes]:
    """The positions that a delete file has for each data file."""
    name = file.file_path
    if file.content != DataFileContent.POSITION_DELETES:
        raise InvalidFileError(f"{name}: equality deletes are not supported")
    if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
        raise InvalidFileError(f"{name}: deletes in {file.file_format.name} are not supported")
    with io.new_input(name).open() as stream:
        contents = stream.read()
    try:
        if file.file_format == FileFormat.PUFFIN:
            vectors = deletion_vectors_from_puffin_file(PuffinFile(contents))
            return {own.referenced_data_file: _packed(own.to_vector()) for own in vectors}
        rows = pq.read_table(pa.BufferReader(contents), columns=["file_path", "pos"])
        grouped = rows.group_by("file_path", use_threads=False).aggregate([("pos", "list")])
        pairs = zip(grouped["file_path"], grouped["pos_list"], strict=True)
        return {path.as_py(): _packed(pa.chunked_array([own.values])) for path, own in pairs}
    except (ValueError, pa.ArrowException) as error:
        raise InvalidFileError(f"{name}: {error}") from error


def _packed(positions: pa.ChunkedArray) -> bytes:
    if positions.null_count:
        raise ValueError("a deleted position is null")
    array = pc.cast(positions, pa.uint64()).combine_chunks()
    return bytes(array.buffers()[1].slice(8 * array.offset, 8 * len(array))) if len(array) else b""
