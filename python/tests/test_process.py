"""Errors, signals, threads and forks."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_scan as hs
from children import run_python


@pytest.fixture
def server(file: Path) -> Iterator[str]:
    """Serves `file` from a thread of this process, which can answer only if the GIL is free."""
    data = file.read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path != "/data.parquet":
                self.send_error(403)
                return
            wanted = self.headers["Range"]
            first, last = map(int, wanted[6:].split("-")) if wanted else (0, len(data) - 1)
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data[first : last + 1])

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def test_a_url_is_read_without_the_gil(server: str, file: Path) -> None:
    columns, filters = ["id", "name"], [("small", "==", 2)]
    result = hs.read_parquet(f"{server}/data.parquet", columns, filters)
    expected = pq.read_table(file, columns=columns, filters=filters)
    assert result.to_arrow() == pa.table(result) == expected


def test_a_refusal_hides_the_password(server: str) -> None:
    with pytest.raises(PermissionError) as raised:
        hs.read_parquet(server.replace("//", "//user:hunter2@") + "/private.parquet")
    assert "hunter2" not in str(raised.value)


def test_missing_files(tmp_path: Path) -> None:
    for path in (tmp_path / "absent.parquet", tmp_path, tmp_path / "*.parquet"):
        with pytest.raises(FileNotFoundError):
            hs.read_parquet(path)
    with pytest.raises(hs.MissingFileError) as raised:
        hs.read_metadata(tmp_path / "absent.parquet")
    assert type(pickle.loads(pickle.dumps(raised.value))) is hs.MissingFileError


def test_a_damaged_page_fails_every_consumer(large: Path, tmp_path: Path) -> None:
    data = bytearray(large.read_bytes())
    start = pq.read_metadata(large).row_group(40).column(0).data_page_offset
    data[start : start + 16] = b"\xff" * 16
    (tmp_path / "bad.parquet").write_bytes(data)
    result = hs.read_parquet(tmp_path)
    for consume in (hs.Result.to_arrow, lambda result: list(result.to_batches())):
        with pytest.raises(hs.InvalidFileError, match="row group 40, column id"):
            consume(result)
    with pytest.raises(pa.ArrowInvalid, match="row group 40, column id"):
        pa.table(result)


def test_bad_settings(file: Path) -> None:
    with pytest.raises(hs.QueryError, match="auto, gpu or cpu"):
        hs.read_parquet(file, device="tpu")  # type: ignore[arg-type]
    with pytest.raises(hs.QueryError, match="nonsense"):
        hs.read_parquet(file, settings={"hybrid_scan.nonsense": 1})
    with pytest.raises(hs.DeviceError):
        hs.read_parquet(file, device="gpu", settings={"hybrid_scan.gpu_devices": 999}).to_arrow()


def test_memory_limit(large: Path) -> None:
    assert hs.read_parquet(large, memory_limit=4 << 20, threads=2).to_arrow().num_rows == 600_000
    with pytest.raises(MemoryError):
        hs.read_parquet(large, memory_limit=100).to_arrow()


def test_a_stream_reads_only_a_little_ahead(large: Path) -> None:
    result = hs.read_parquet(large, threads=2, settings={"datafusion.execution.batch_size": 1000})
    reader = pa.RecordBatchReader.from_stream(result)
    assert result.metrics == {}
    reader.read_next_batch()
    time.sleep(0.5)
    assert 0 < result.metrics["output_rows"] < 100_000
    assert reader.read_all().num_rows >= 599_000


@pytest.mark.parametrize("consume", ["r.to_arrow()", "list(r.to_batches())", "pa.table(r)"])
def test_ctrl_c_stops_the_work(consume: str) -> None:
    code = f"""
import os, signal, threading, time, hybrid_scan as hs, pyarrow as pa
signal.signal(signal.SIGINT, signal.default_int_handler)
r = hs.sql("SELECT max(value % 7) FROM range(1000000000000000)")
threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    try:
        {consume}
    finally:
        time.sleep(0)
except KeyboardInterrupt:
    time.sleep(0.5)
    before = time.process_time()
    time.sleep(0.5)
    print(time.process_time() - before)
"""
    assert float(run_python(code)) < 0.05


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_can_read(file: Path) -> None:
    code = """
import os, signal, sys, hybrid_scan as hs
inherited = hs.read_parquet(sys.argv[1])
inherited.to_arrow()
if os.fork() == 0:
    signal.alarm(60)
    print(hs.read_parquet(sys.argv[1]).to_arrow().num_rows, flush=True)
    try:
        inherited.to_arrow()
    except RuntimeError:
        print("refused", flush=True)
    os._exit(0)
os.wait()
print(inherited.to_arrow().num_rows)
"""
    assert run_python(code, file).split() == ["4000", "refused", "4000"]


def test_long_dictionary_strings_are_read_ahead_by_bytes(tmp_path: Path) -> None:
    # 40 KB on disk, and 6 GB as strings.
    codes = pa.array([0] * 60_000, pa.int32())
    long = pa.table({"s": pa.DictionaryArray.from_arrays(codes, ["x" * 100_000])})
    pq.write_table(long, tmp_path / "a.parquet", row_group_size=15_000, store_schema=False)
    code = """
import resource, sys, time, hybrid_scan as hs
batches = hs.read_parquet(sys.argv[1], threads=2).to_batches()
next(batches)
time.sleep(2)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
"""
    assert int(run_python(code, tmp_path)) < 1000


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_goes_back(large: Path) -> None:
    code = """
import resource, sys, time, hybrid_scan as hs
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20
def falls_below(megabytes):
    deadline = time.monotonic() + 30
    while resident() >= megabytes and time.monotonic() < deadline:
        time.sleep(0.1)
    return resident() < megabytes
result = hs.read_parquet(sys.argv[1], threads=32)
result.head(1).to_arrow()
before = resident()
tables = [result.to_arrow() for _ in range(40)]
print(resident() > before + 300)
# By now the workers have long been idle.
time.sleep(2.5)
del tables
print(falls_below(before + 150))
"""
    assert run_python(code, large, TOKIO_WORKER_THREADS="32").split() == ["True", "True"]


def test_many_paths_need_few_descriptors(tmp_path: Path) -> None:
    for number in range(400):
        pq.write_table(pa.table({"id": [number]}), tmp_path / f"{number}.parquet")
    code = """
import resource, sys, hybrid_scan as hs
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
paths = [f"{sys.argv[1]}/{number}.parquet" for number in range(400)]
print(hs.read_parquet(paths).to_arrow()["id"].to_pylist() == list(range(400)))
"""
    assert run_python(code, tmp_path) == "True\n"


def test_long_chains_of_terms_run_or_are_refused(file: Path) -> None:
    code = """
import sys, hybrid_scan as hs
for count in (2000, 30000):
    terms = [[("id", ">", 2 * n), ("id", "<", 2 * n + 2)] for n in range(count)]
    text = " OR ".join(f"id > {2 * n} AND id < {2 * n + 2}" for n in range(count))
    for read in (
        lambda: hs.read_parquet(sys.argv[1], ["id"], terms),
        lambda: hs.read_parquet(sys.argv[1], ["id"], text),
        lambda: hs.sql(f"SELECT id FROM t WHERE {text}", tables={"t": sys.argv[1]}),
    ):
        try:
            print(read().to_arrow().num_rows)
        except hs.QueryError as error:
            print("20000" in str(error))
"""
    assert run_python(code, file).split() == ["2000"] * 3 + ["True"] * 3


def test_the_gpu_memory_limit_is_positive() -> None:
    with pytest.raises(ValueError, match="positive"):
        hs.set_gpu_memory_limit(0)


def test_exit_with_a_stream_half_read(large: Path) -> None:
    code = """
import sys, hybrid_scan as hs
batches = hs.read_parquet(sys.argv[1]).to_batches()
print(next(batches)["id"][0])
"""
    assert run_python(code, large) == "0\n"
