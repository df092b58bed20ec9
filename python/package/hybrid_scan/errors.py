"""The exceptions of a scan. Each is also the built-in one that a caller would expect."""


class HybridScanError(Exception):
    """The base of all the others."""


class QueryError(HybridScanError, ValueError):
    """A query, a filter or a setting cannot be planned or evaluated."""


class MissingColumnError(QueryError):
    """No file has a column that was named."""


class RowIndexError(HybridScanError, IndexError):
    """A table has no row at a position."""


class InvalidFileError(HybridScanError, ValueError):
    """A file is not Parquet, is damaged, or has a schema that conflicts with the others'."""


class StorageError(HybridScanError, OSError):
    """A file could not be fetched, or it changed during the read."""


class MissingFileError(StorageError, FileNotFoundError):
    """There is no Parquet file at a location."""


class AccessDeniedError(StorageError, PermissionError):
    """The store refused the credentials, or the file system the user."""


class DeviceError(HybridScanError, RuntimeError):
    """A GPU was required and there is none, or it failed."""


class MemoryLimitError(HybridScanError, MemoryError):
    """The work does not fit the memory limit."""
