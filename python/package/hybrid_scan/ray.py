"""A Ray Data datasource: prune on the driver, scan on the workers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa

try:
    import ray
    from ray.data import Dataset, Datasource, ReadTask
    from ray.data.block import BlockMetadata
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "hybrid_scan.ray needs Ray Data: install hybrid-scan[ray]", name=error.name
    ) from error

from . import _arguments, _native
from ._arguments import (
    READ_SETTINGS,
    Device,
    Filters,
    Locations,
    NativeFilter,
    Settings,
    StorageOptions,
)
from ._gpu import set_gpu_memory_limit
from ._result import Result, SkippedFile, to_table
from ._tasks import in_blocks

if TYPE_CHECKING:
    from pyiceberg.table import Table

__all__ = ["ScanReport", "read_iceberg", "read_parquet"]

_BLOCK_ROWS = 128 * 1024
# The stored bytes that a task aims to stay under, which bounds what a lost worker repeats.
_TASK_BYTES = 256 << 20
_DEFAULT_GPU_MEMORY = 4 << 30


class _Ledger:
    """Keeps one entry for each task, so that a task that is run again counts once."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[str, dict[str, int]]] = {}

    def record(self, task: int, node: str, metrics: dict[str, int]) -> None:
        self._entries[task] = (node, metrics)

    def entries(self) -> dict[int, tuple[str, dict[str, int]]]:
        return self._entries


class ScanReport:
    """Learns what one read did. Pass it as `report`, and ask once the dataset has run.

    Attributes:
        files: The files that partition values, or a table's log, left.
        row_groups: Their row groups.
        row_groups_pruned: Those that the driver ruled out, which no task sees.
        skipped_files: What `skip_unreadable` left out.
    """

    def __init__(self) -> None:
        self.files = self.row_groups = self.row_groups_pruned = 0
        self.skipped_files: list[SkippedFile] = []
        self._ledger: Any = None

    def tasks(self) -> list[tuple[str, dict[str, int]]]:
        """The node and the scan metrics of each task that has finished."""
        entries = {} if self._ledger is None else ray.get(self._ledger.entries.remote())
        return [entries[task] for task in sorted(entries)]

    def totals(self) -> dict[str, int]:
        """The scan metrics, summed over the tasks."""
        totals: Counter[str] = Counter()
        for _, metrics in self.tasks():
            totals.update(metrics)
        return dict(totals)


@dataclass(frozen=True)
class _Options:
    """The arguments of a read that say how its tasks run."""

    device: Device
    num_cpus: float
    num_gpus: float
    memory: int | None
    gpu_memory: int | None
    tasks: int | None
    settings: Settings
    storage_options: StorageOptions | None = field(repr=False)

    def __post_init__(self) -> None:
        if self.device == "gpu" and not self.num_gpus:
            raise ValueError("device='gpu' needs num_gpus, so that Ray reserves one for each task")
        if self.tasks is not None and self.tasks < 1:
            raise ValueError(f"tasks must be positive, not {self.tasks}")

    def _session(self, device: Device, threads: int | None, memory: int | None) -> _native.Session:
        limit = {} if self.gpu_memory is None else {"hybrid_scan.gpu_memory_limit": self.gpu_memory}
        settings = {**limit, **self.settings}
        return _arguments.session(
            READ_SETTINGS, device, threads, memory, settings, self.storage_options
        )

    def driver_session(self) -> _native.Session:
        return self._session(self.device, None, self.memory)

    def task_session(self) -> _native.Session:
        # A setting can only lower the limit of the worker's process.
        if self.gpu_memory is not None and self.gpu_memory > _DEFAULT_GPU_MEMORY:
            set_gpu_memory_limit(self.gpu_memory)
        return self._session(
            self.device if self.num_gpus else "cpu",
            max(int(self.num_cpus), 1),
            None if self.memory is None else max(self.memory // 2, 1),
        )


@dataclass(frozen=True)
class _Task:
    """What a worker is sent. It names its files, so all tasks read one version of a table."""

    number: int
    layout: tuple[str, pa.Table, int, bool]
    parts: list[Any]
    rows: int
    """Those that the filter is applied to."""
    columns: list[str]
    predicate: NativeFilter
    options: _Options
    ledger: Any

    def run(self) -> Iterator[pa.Table]:
        scan = _native.Scan.of_parts(
            self.options.task_session(), self.layout, self.parts, self.columns, self.predicate, True
        )
        result = Result(scan.query())
        yield from in_blocks(result.to_batches(), result.schema, _BLOCK_ROWS)
        if self.ledger is not None:
            node = ray.get_runtime_context().get_node_id()
            ray.get(self.ledger.record.remote(self.number, node, result.metrics))


class _HybridScanDatasource(Datasource):  # type: ignore[misc]
    def __init__(self, tasks: list[_Task], schema: pa.Schema) -> None:
        super().__init__()
        self._tasks, self._schema = tasks, schema

    def get_name(self) -> str:
        return "HybridScan"

    def estimate_inmemory_data_size(self) -> int | None:
        # How many rows pass is unknown, and a guess that is too high makes Ray split blocks.
        return None

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        tasks = []
        for task in self._tasks:
            metadata = BlockMetadata(
                num_rows=task.rows if task.predicate is None else None,
                size_bytes=None,
                input_files=tuple(task.layout[0] + entry[0] for entry, _ in task.parts),
                exec_stats=None,
            )
            tasks.append(ReadTask(task.run, metadata, self._schema, per_task_row_limit))
        return tasks


def _task_count(size: int, num_cpus: float, num_gpus: float) -> int:
    """Whole rounds of as many tasks as the cluster runs at once."""
    cluster = ray.cluster_resources()
    wanted = {"CPU": num_cpus, "GPU": num_gpus}
    fit = (cluster.get(name, 0) / each for name, each in wanted.items() if each)
    slots = max(int(min(fit, default=1)), 1)
    return slots * max(math.ceil(size / _TASK_BYTES / slots), 1)


def _dataset(
    scans: list[_native.Scan],
    predicate: NativeFilter,
    options: _Options,
    report: ScanReport | None,
    ray_options: Mapping[str, Any] | None,
) -> Dataset:
    """The rows of `scans`, which have the same columns, in turn."""
    pruned, planned = [scan.prune() for scan in scans], Result(scans[0].query(), scans[0].skipped)
    counts = [own.counts() for own in pruned]
    files, row_groups, left, size = map(sum, zip(*counts, strict=True))

    if not ray.is_initialized():
        ray.init()
    if report is not None:
        report.files, report.row_groups = files, row_groups
        report.row_groups_pruned = row_groups - left
        report.skipped_files = planned.skipped_files
        # On the driver's node, since it must outlive any worker's.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        report._ledger = ray.remote(_Ledger).options(num_cpus=0, label_selector=here).remote()

    # A pandas index describes one whole file, not the blocks of a dataset.
    schema, ledger = planned.schema.remove_metadata(), None if report is None else report._ledger
    wanted = options.tasks or _task_count(size, options.num_cpus, options.num_gpus)
    tasks: list[_Task] = []
    for scan, own, (*_, own_size) in zip(scans, pruned, counts, strict=True):
        store, table, partition_columns, is_mapped = scan.layout()
        layout = (store, to_table(table).replace_schema_metadata(), partition_columns, is_mapped)
        for parts, rows in own.split(wanted * own_size // size if size else wanted):
            tasks.append(
                _Task(len(tasks), layout, parts, rows, schema.names, predicate, options, ledger)
            )
    return ray.data.read_datasource(
        _HybridScanDatasource(tasks, schema),
        num_cpus=options.num_cpus,
        num_gpus=options.num_gpus,
        memory=options.memory,
        # Otherwise Ray cuts the tasks' output into hundreds of blocks, however small it is.
        **{"override_num_blocks": len(tasks), **(ray_options or {})},
    )


def read_parquet(
    paths: Locations,
    columns: Iterable[str] | None = None,
    filters: Filters | None = None,
    *,
    device: Device = "auto",
    ignore_missing_columns: bool = False,
    skip_unreadable: bool = False,
    categoricals: bool = False,
    num_cpus: float = 1,
    num_gpus: float = 0,
    memory: int | None = None,
    gpu_memory: int | None = None,
    tasks: int | None = None,
    report: ScanReport | None = None,
    settings: Settings | None = None,
    storage_options: StorageOptions | None = None,
    ray_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dataset of the rows that `hybrid_scan.read_parquet` returns for the same arguments.

    Of a Delta table, every task reads the version that was the newest at this call.

    Args:
        num_cpus: The CPUs that a task reserves, and the threads that it scans with.
        num_gpus: The GPUs that a task reserves. With none it stays on the CPU.
        memory: The bytes that a task reserves. Its pages in flight may take half.
        gpu_memory: The bytes of each GPU's memory that a task may use.
        tasks: How many tasks to make, at most one for each row group.
        report: Receives what was pruned and each task's scan metrics.
        ray_options: More arguments for `ray.data.read_datasource`, such as `concurrency`.
    """
    locations = _arguments.locations(paths)
    names, predicate = _arguments.column_names(columns), _arguments.native_filter(filters)
    merged = {
        "datafusion.execution.parquet.enable_rle_to_dictionary": categoricals,
        **(settings or {}),
    }
    options = _Options(
        device, num_cpus, num_gpus, memory, gpu_memory, tasks, merged, storage_options
    )
    session = options.driver_session()
    scan = _native.Scan.open(
        session, locations, names, predicate, True, ignore_missing_columns, skip_unreadable
    )
    return _dataset([scan], predicate, options, report, ray_options)


def read_iceberg(
    table: Table,
    columns: Iterable[str] | None = None,
    filters: Filters | None = None,
    *,
    snapshot_id: int | None = None,
    device: Device = "auto",
    num_cpus: float = 1,
    num_gpus: float = 0,
    memory: int | None = None,
    gpu_memory: int | None = None,
    tasks: int | None = None,
    report: ScanReport | None = None,
    settings: Settings | None = None,
    storage_options: StorageOptions | None = None,
    ray_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dataset of the rows that `hybrid_scan.read_iceberg` returns for the same arguments.

    The others are those of `read_parquet` here. Only the driver needs pyiceberg.
    """
    from . import _iceberg

    names, predicate = _arguments.column_names(columns), _arguments.native_filter(filters)
    storage_options = _iceberg.storage_options(table, storage_options)
    options = _Options(
        device, num_cpus, num_gpus, memory, gpu_memory, tasks, settings or {}, storage_options
    )
    scans = _iceberg.scans(options.driver_session(), table, snapshot_id, names, predicate, True)
    return _dataset(scans, predicate, options, report, ray_options)
