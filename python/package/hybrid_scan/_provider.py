"""A table for the `datafusion` package."""

from __future__ import annotations

import sys
from typing import Any

from . import _arguments, _native
from ._arguments import Device, Settings, StorageOptions
from ._inputs import Inputs, locate


class TableProvider:
    """A table for `datafusion.SessionContext.register_table`, whose scans get a query's columns,
    filters and limit. The arguments are those of `read_parquet`."""

    def __init__(
        self,
        paths: Inputs,
        *,
        device: Device = "auto",
        threads: int | None = None,
        memory_limit: int | None = None,
        settings: Settings | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        session = _arguments.session({}, device, threads, memory_limit, settings, storage_options)
        self._provider = _native.Provider(session, locate(session, paths))

    def __datafusion_table_provider__(self, session: Any = None) -> object:
        # The structs differ from one major version to the next, and not every release checks.
        theirs, ours = (
            getattr(sys.modules.get("datafusion"), "__version__", None),
            _native.DATAFUSION,
        )
        if theirs is not None and theirs.split(".")[0] != str(ours):
            raise ImportError(
                f"datafusion {theirs} cannot load this table, which needs datafusion {ours}. "
                "Use hybrid_scan.sql, or pass a read_parquet result to SessionContext.from_arrow"
            )
        get_codec = getattr(session, "__datafusion_logical_extension_codec__", None)
        return self._provider.export(session if get_codec is None else get_codec())
