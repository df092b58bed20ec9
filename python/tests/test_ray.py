import os
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import loopback

ray = pytest.importorskip("ray", reason="Ray is not installed")

import ray_transform  # noqa: E402

import hybrid_scan as hs  # noqa: E402
from hybrid_scan.ray import ScanReport, read_iceberg, read_parquet  # noqa: E402
from lakes import assert_same, rows  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def cluster() -> Iterator[Any]:
    with loopback.ray_cluster(nodes=2, cpus_each=1) as started:
        ray.data.DataContext.get_current().execution_options.preserve_order = True
        # Workers can import the wheel, but not the example.
        ray.cloudpickle.register_pickle_by_value(ray_transform)
        yield started


def collect(dataset: Any) -> pa.Table:
    return pa.concat_tables(ray.get(dataset.materialize().to_arrow_refs()))


def test_two_nodes_equal_one_process(hive: Path) -> None:
    filters = [("year", "!=", "2020"), ("id", "<", 10_100), ("name", "in", ["n1", "n7"])]
    report = ScanReport()
    ours = collect(read_parquet(hive, filters=filters, tasks=6, report=report))
    assert ours.to_pydict() == hs.read_parquet(hive, filters=filters).to_arrow().to_pydict()
    assert ours.num_rows == 1420
    assert (report.files, report.row_groups, report.row_groups_pruned) == (9, 45, 9)
    assert len({node for node, _ in report.tasks()}) == 2
    assert {metrics["row_groups"] for _, metrics in report.tasks()} <= {5, 6, 7}
    assert (report.totals()["row_groups"], report.totals()["output_rows"]) == (36, 1420)


def test_types_and_sql_filters(file: Path) -> None:
    columns = ["price", "tags", "zoned", "name", 'A.b "c"']
    ours = collect(read_parquet(file, columns, "small = 2", memory=64 << 20))
    assert ours == pq.read_table(file, columns=columns, filters=[("small", "==", 2)])


def test_everything_pruned(file: Path) -> None:
    dataset = read_parquet(file, ["id", "name"], "id < 0")
    assert (dataset.schema().names, dataset.count()) == (["id", "name"], 0)


def test_files_with_different_schemas(tmp_path: Path) -> None:
    pq.write_table(pa.table({"id": pa.array([1], pa.int32())}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"id": [2], "new": ["x"]}), tmp_path / "b.parquet")
    (tmp_path / "c.parquet").write_text("not Parquet")
    report = ScanReport()
    where = "id < 5000000000 AND new IS NULL"
    dataset = read_parquet(tmp_path, filters=where, skip_unreadable=True, report=report)
    assert dataset.take_all() == [{"id": 1, "new": None}]
    assert [Path(entry.path).name for entry in report.skipped_files] == ["c.parquet"]


def test_a_copy_of_a_file_is_the_same_file(tmp_path: Path) -> None:
    path, copy = tmp_path / "a.parquet", tmp_path / "copy"
    plain = {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"id": [1, 2]}), path, **plain)
    first, second, size = read_parquet(path), read_parquet(path), path.stat().st_size
    # As on another node, it has its own inode and time.
    shutil.copyfile(path, copy)
    os.utime(copy, (0, 1))
    copy.replace(path)
    assert collect(first)["id"].to_pylist() == [1, 2]

    pq.write_table(pa.table({"id": [3, 4]}), path, **plain)
    assert path.stat().st_size == size
    with pytest.raises(Exception, match="the file changed"):
        second.materialize()


def test_every_task_reads_one_version_of_a_delta_table(tmp_path: Path) -> None:
    from test_delta import delete_by_vectors, deltalake, theirs

    for start in range(0, 400, 100):
        deltalake.write_deltalake(tmp_path, rows(range(start, start + 100)), mode="append")
    delete_by_vectors(tmp_path, [0, 1, 64])
    dataset, expected = read_parquet(tmp_path, tasks=3), theirs(tmp_path)
    deltalake.write_deltalake(tmp_path, rows([1000]), mode="overwrite")
    assert dataset.count() == expected.num_rows
    assert_same(collect(dataset), expected)


def test_an_iceberg_table(tmp_path: Path) -> None:
    from test_iceberg import data_files, delete_positions, new_table

    table = new_table(tmp_path, rows([1]).schema)
    for start in range(0, 300, 100):
        table.append(rows(range(start, start + 100)))
    delete_positions(table, tmp_path / "deletes.parquet", [(data_files(table)[1], 5)])
    with table.update_schema() as schema:
        schema.rename_column("small", "renamed")
    report = ScanReport()
    dataset = read_iceberg(table, filters="renamed >= 100", tasks=2, report=report)
    assert_same(collect(dataset), table.scan("renamed >= 100").to_arrow())
    assert (report.files, report.totals()["output_rows"]) == (2, 199)


def test_limits_reach_the_tasks(large: Path) -> None:
    with pytest.raises(Exception, match="MemoryLimitError"):
        read_parquet(large, memory=200, tasks=1).materialize()
    with pytest.raises(ValueError, match="num_gpus"):
        read_parquet(large, device="gpu")


def test_a_worker_killed_mid_scan(large: Path, tmp_path: Path) -> None:
    marker = tmp_path / "killed"

    def die_once(block: pa.Table) -> pa.Table:
        # Ray fuses this with the read, so it runs in the scanning process, between two blocks.
        if block["id"][0].as_py() > 450_000 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    context, report = ray.data.DataContext.get_current(), ScanReport()
    # Small blocks leave the task before it dies, so the second attempt must match the first.
    usual, context.target_max_block_size = context.target_max_block_size, 1 << 20
    try:
        dataset = read_parquet(large, filters="noise % 10 <> 0", tasks=1, report=report)
        dataset = dataset.map_batches(die_once, batch_format="pyarrow", batch_size=None)
        dataset = dataset.materialize()
    finally:
        context.target_max_block_size = usual
    assert marker.exists()
    assert "ReadHybridScan->MapBatches" in dataset.stats()
    expected = hs.read_parquet(large, filters="noise % 10 <> 0").to_arrow()
    assert collect(dataset) == expected
    assert report.totals()["output_rows"] == expected.num_rows


def test_the_example(tmp_path: Path) -> None:
    source, target = tmp_path / "lineitem.parquet", tmp_path / "out"
    rows = pa.table({"l_extendedprice": range(1000), "l_discount": [0.5] * 1000})
    pq.write_table(rows, source, row_group_size=200)
    metrics = ray_transform.transform(str(source), str(target), "l_extendedprice < 600", 50)
    assert metrics["output_rows"] == 600
    assert sorted(pq.read_table(target)["revenue"].to_pylist()) == [i / 2 for i in range(600)]
    groups = [group for path in target.iterdir() for group in hs.read_metadata(path)["row_groups"]]
    assert {(each["num_rows"], each["columns"][0]["codec"]) for each in groups} == {(50, "ZSTD")}
