"""Parquet scans that filter before they decode, on the GPU or the CPU."""

from ._arguments import Device, Filters, StorageOptions
from ._device import DeviceBatch, DeviceColumn
from ._footer import probe_bloom_filter, read_metadata, read_schema
from ._gpu import set_gpu_memory_limit
from ._native import __version__
from ._provider import TableProvider
from ._read import read_parquet, sql, take
from ._result import Result, SkippedFile
from .errors import (
    AccessDeniedError,
    DeviceError,
    HybridScanError,
    InvalidFileError,
    MemoryLimitError,
    MissingColumnError,
    MissingFileError,
    QueryError,
    RowIndexError,
    StorageError,
)
from .iceberg import read_iceberg

__all__ = [
    "AccessDeniedError",
    "Device",
    "DeviceBatch",
    "DeviceColumn",
    "DeviceError",
    "Filters",
    "HybridScanError",
    "InvalidFileError",
    "MemoryLimitError",
    "MissingColumnError",
    "MissingFileError",
    "QueryError",
    "Result",
    "RowIndexError",
    "SkippedFile",
    "StorageError",
    "StorageOptions",
    "TableProvider",
    "__version__",
    "probe_bloom_filter",
    "read_iceberg",
    "read_metadata",
    "read_parquet",
    "read_schema",
    "set_gpu_memory_limit",
    "sql",
    "take",
]
