"""Rows by position across files, and columns as tensors."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_scan as hs

VECTORS = np.arange(300 * 4, dtype="float32").reshape(300, 4)


@pytest.fixture(scope="module")
def examples(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Three partitions of 100 rows."""
    root, ids = tmp_path_factory.mktemp("examples"), range(300)
    rows = pa.table(
        {
            "id": ids,
            "label": pa.array([i % 5 for i in ids], pa.uint8()),
            "vector": pa.array(list(VECTORS), pa.list_(pa.float32())),
            "fixed": pa.array(list(VECTORS), pa.list_(pa.float32(), 4)),
            "ragged": [[1.0] * (i % 3) for i in ids],
            "sparse": [i if i % 2 else None for i in ids],
            "name": [str(i) for i in ids],
        }
    )
    for part in range(3):
        (root / f"part={part}").mkdir()
        pq.write_table(rows.slice(100 * part, 100), root / f"part={part}/a.parquet", 40)
    return root


@pytest.mark.parametrize("indices", [[11_999, 0, 999, 1000, 0, 5200], [199, 200, 7000], []])
def test_take_across_files(hive: Path, indices: list[int]) -> None:
    result = hs.take(hive, np.array(indices, "int64"))
    rows = [{"id": i, "name": f"n{i % 10}", "year": 2020 + i // 3000} for i in indices]
    assert result.to_arrow().to_pylist() == rows
    assert result.metrics["files_opened"] == len({i // 1000 for i in indices})
    assert result.head(2).to_arrow().to_pylist() == rows[:2]
    assert hs.take(hive, indices, []).to_arrow().shape == (len(indices), 0)


def test_take_counts_through_a_list_in_its_order(hive: Path) -> None:
    files = [hive / "year=2021" / "0.parquet", hive / "year=2020" / "0.parquet"]
    assert hs.take(files, [1000, 1], ["id"]).to_numpy()["id"].tolist() == [0, 3001]
    with pytest.raises(hs.RowIndexError, match="there are 2000"):
        hs.take(files, [5, 2000])


def test_numpy(examples: Path) -> None:
    names = ["label", "vector", "fixed"]
    arrays = hs.read_parquet(examples, names, "id % 7 = 0").to_numpy()
    assert arrays["label"].dtype == "uint8"
    assert arrays["label"].tolist() == [i % 5 for i in range(0, 300, 7)]
    for name in ("vector", "fixed"):
        assert arrays[name].flags.writeable
        np.testing.assert_array_equal(np.from_dlpack(arrays[name]), VECTORS[::7], strict=True)
    none = hs.read_parquet(examples, names, "id < 0").to_numpy()
    assert [each.shape for each in none.values()] == [(0,), (0, 0), (0, 4)]


@pytest.mark.parametrize(
    ("name", "error"), [("ragged", ValueError), ("sparse", ValueError), ("name", TypeError)]
)
def test_what_is_no_tensor_is_refused(examples: Path, name: str, error: Any) -> None:
    with pytest.raises(error, match=f"column {name}"):
        hs.read_parquet(examples, [name]).to_numpy()


def test_only_a_scan_can_stay_on_the_device(examples: Path) -> None:
    for result in (hs.take(examples, [2, 1]), hs.sql("SELECT 1")):
        with pytest.raises(hs.QueryError, match="ascending"):
            result.to_device_batches()
    with pytest.raises(hs.DeviceError):
        hs.read_parquet(examples, settings={"hybrid_scan.gpu_devices": 999}).to_device_batches()


def test_tensors_on_the_emulated_gpu(examples: Path) -> None:
    if not (emulator := os.environ.get("HSCAN_TEST_EMULATOR")):
        pytest.skip("HSCAN_TEST_EMULATOR is not the folder that tests/emulator/build prints")
    command = [sys.executable, str(Path(__file__).with_name("device_consumer.py")), str(examples)]
    env = os.environ | {"LD_LIBRARY_PATH": emulator}
    ran = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=90)
    assert (ran.returncode, ran.stdout) == (0, "checked\n")


def test_tensors_in_pytorch(examples: Path) -> None:
    torch = pytest.importorskip("torch", reason="it needs PyTorch and a GPU")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    batches = hs.read_parquet(examples, ["vector"], "id % 7 = 0").to_device_batches()
    vectors = torch.cat([torch.from_dlpack(batch["vector"]) for batch in batches])
    assert vectors.is_cuda
    np.testing.assert_array_equal(vectors.cpu().numpy(), VECTORS[::7], strict=True)
