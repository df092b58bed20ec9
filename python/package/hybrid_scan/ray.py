"""A Ray Data datasource: prune on the driver, scan on the workers."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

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
from ._arguments import READ_SETTINGS, Device, Filters, Locations, NativeFilter, Settings
from ._gpu import set_gpu_memory_limit
from ._result import Result, SkippedFile, to_table
from ._tasks import in_blocks

__all__ = ["ScanReport", "read_parquet"]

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
    """Learns what one `read_parquet` did. Pass it as `report`, and ask once the dataset has run.

    Attributes:
        files: The files that Hive partition pruning left.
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
class _Job:
    """What every task of a read is sent."""

    layout: tuple[str, pa.Table, int]
    columns: list[str]
    predicate: NativeFilter
    device: Device
    threads: int
    memory_limit: int | None
    gpu_memory: int | None
    settings: Settings
    ledger: Any

    def run(self, task: int, parts: list[tuple[Any, list[int]]]) -> Iterator[pa.Table]:
        # A setting can only lower the limit of the worker's process.
        if self.gpu_memory is not None and self.gpu_memory > _DEFAULT_GPU_MEMORY:
            set_gpu_memory_limit(self.gpu_memory)
        session = _arguments.session(
            READ_SETTINGS, self.device, self.threads, self.memory_limit, self.settings
        )
        scan = _native.Scan.of_row_groups(session, self.layout, parts, self.columns, self.predicate)
        result = Result(scan.query())
        yield from in_blocks(result.to_batches(), result.schema, _BLOCK_ROWS)
        if self.ledger is not None:
            node = ray.get_runtime_context().get_node_id()
            ray.get(self.ledger.record.remote(task, node, result.metrics))


class _HybridScanDatasource(Datasource):  # type: ignore[misc]
    def __init__(self, job: _Job, schema: pa.Schema, runs: list[tuple[list[Any], int]]) -> None:
        super().__init__()
        self._job, self._schema, self._runs = job, schema, runs

    def get_name(self) -> str:
        return "HybridScan"

    def estimate_inmemory_data_size(self) -> int | None:
        # How many rows pass is unknown, and a guess that is too high makes Ray split blocks.
        return None

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        tasks = []
        for index, (parts, rows) in enumerate(self._runs):
            is_counted = self._job.predicate is None
            metadata = BlockMetadata(
                num_rows=rows if is_counted else None,
                size_bytes=None,
                input_files=tuple(self._job.layout[0] + entry[0] for entry, _ in parts),
                exec_stats=None,
            )
            read = functools.partial(self._job.run, index, parts)
            tasks.append(ReadTask(read, metadata, self._schema, per_task_row_limit))
        return tasks


def _task_count(size: int, num_cpus: float, num_gpus: float) -> int:
    """Whole rounds of as many tasks as the cluster runs at once."""
    cluster = ray.cluster_resources()
    wanted = {"CPU": num_cpus, "GPU": num_gpus}
    fit = (cluster.get(name, 0) / each for name, each in wanted.items() if each)
    slots = max(int(min(fit, default=1)), 1)
    return slots * max(math.ceil(size / _TASK_BYTES / slots), 1)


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
    ray_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dataset of the rows that `hybrid_scan.read_parquet` returns for the same arguments.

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
    if device == "gpu" and not num_gpus:
        raise ValueError("device='gpu' needs num_gpus, so that Ray reserves one for each task")
    if tasks is not None and tasks < 1:
        raise ValueError(f"tasks must be positive, not {tasks}")
    merged: dict[str, str | int | bool] = {
        "datafusion.execution.parquet.enable_rle_to_dictionary": categoricals,
        **({} if gpu_memory is None else {"hybrid_scan.gpu_memory_limit": gpu_memory}),
        **(settings or {}),
    }
    session = _arguments.session(READ_SETTINGS, device, None, memory, merged)
    scan = _native.Scan.open(
        session, locations, names, predicate, True, ignore_missing_columns, skip_unreadable
    )
    pruned, planned = scan.prune(), Result(scan.query(), scan.skipped)
    files, row_groups, left, size = pruned.counts()

    if not ray.is_initialized():
        ray.init()
    runs = pruned.split(tasks or _task_count(size, num_cpus, num_gpus))
    if report is not None:
        report.files, report.row_groups = files, row_groups
        report.row_groups_pruned = row_groups - left
        report.skipped_files = planned.skipped_files
        # On the driver's node, since it must outlive any worker's.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        report._ledger = ray.remote(_Ledger).options(num_cpus=0, label_selector=here).remote()

    store, table, partition_columns = scan.layout()
    # A pandas index describes one whole file, not the blocks of a dataset.
    schema, table = planned.schema.remove_metadata(), to_table(table).replace_schema_metadata()
    job = _Job(
        layout=(store, table, partition_columns),
        columns=schema.names,
        predicate=predicate,
        device=device if num_gpus else "cpu",
        threads=max(int(num_cpus), 1),
        memory_limit=None if memory is None else max(memory // 2, 1),
        gpu_memory=gpu_memory,
        settings=merged,
        ledger=None if report is None else report._ledger,
    )
    return ray.data.read_datasource(
        _HybridScanDatasource(job, schema, runs),
        num_cpus=num_cpus,
        num_gpus=num_gpus,
        memory=memory,
        # Otherwise Ray cuts the tasks' output into hundreds of blocks, however small it is.
        **{"override_num_blocks": len(runs), **(ray_options or {})},
    )
