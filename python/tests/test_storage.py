"""Credentials for one call or table, presigned URLs, and input that is in no store."""

import io
import os
import subprocess
import sysconfig
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_scan as hs

URL = "s3://lake/a.parquet"
Server = dict[str, str]


def parquet(value: int) -> bytes:
    """Files of one size, whose footers have different statistics."""
    out = io.BytesIO()
    pq.write_table(pa.table({"id": [value]}), out, compression="none")
    return out.getvalue()


@contextmanager
def serve(number: int) -> Iterator[Server]:
    """Serves one file, under any name, to its own key or signature. Gives its storage options."""
    data, key = parquet(number), f"KEY-OF-SERVER-{number}"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            has_key = f"Credential={key}/" in self.headers.get("Authorization", "")
            is_signed = self.command == "GET" and self.path.endswith(f"?signature={key}")
            if not (has_key or is_signed) or "x-amz-security-token" in self.headers:
                # S3 too quotes what it has refused.
                return self.reply(403, f"{self.headers} {self.path.split('=')[-1]}".encode())
            if not self.path.split("?")[0].endswith(".parquet"):
                return self.reply(404, b"")
            if not (wanted := self.headers["Range"]):
                return self.reply(200, data)
            first, last = map(int, wanted[6:].split("-"))
            self.reply(206, data[first : last + 1], f"bytes {first}-{last}/{len(data)}")

        def reply(self, status: int, body: bytes, part: str = "") -> None:
            self.send_response(status)
            # Alike on every server, so that only the endpoint tells their files apart.
            self.send_header("ETag", '"same"')
            self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
            self.send_header("Content-Length", str(len(body)))
            if part:
                self.send_header("Content-Range", part)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield {
            "aws_endpoint": f"http://127.0.0.1:{httpd.server_port}",
            "aws_access_key_id": key,
            "aws_secret_access_key": "hunter2",
        }
        httpd.shutdown()


@pytest.fixture(scope="module")
def servers() -> Iterator[list[Server]]:
    with serve(0) as first, serve(1) as second:
        yield [first, second]


@pytest.fixture(autouse=True)
def environment(servers: list[Server], monkeypatch: pytest.MonkeyPatch) -> None:
    """Other credentials, which options must replace, and which keep any request on this machine."""
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", servers[0]["aws_endpoint"])
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{name}", "from-the-environment")


def ids(result: hs.Result) -> Any:
    return result.to_arrow()["id"].to_pylist()


def signed(server: Server, name: str = "a.parquet") -> str:
    return f"{server['aws_endpoint']}/lake/{name}?signature={server['aws_access_key_id']}"


def test_every_call_takes_options(servers: list[Server]) -> None:
    options, before = servers[1], dict(os.environ)
    assert ids(hs.read_parquet(URL, storage_options=options)) == [1]
    assert ids(hs.sql("FROM t", {"t": URL}, storage_options=options)) == [1]
    assert ids(hs.take(URL, [0], storage_options=options)) == [1]
    assert hs.read_schema(URL, storage_options=options).names == ["id"]
    assert hs.read_metadata(URL, storage_options=options)["num_rows"] == 1
    assert hs.probe_bloom_filter(URL, "id", 1, storage_options=options) == [None]
    assert dict(os.environ) == before


def test_threads_keep_their_own_endpoints_and_footers(servers: list[Server]) -> None:
    def read(number: int) -> Any:
        wanted = [("id", "==", number)]
        return ids(hs.read_parquet(URL, filters=wanted, storage_options=servers[number]))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, [0, 1] * 8)) == [[0], [1]] * 8


def test_errors_show_no_credentials(servers: list[Server]) -> None:
    wrong = servers[0] | {"aws_access_key_id": "WRONG-KEY", "aws_session_token": "WRONG-TOKEN"}
    # A folder is listed, and unlike a HEAD that gets the server's reply.
    for location in (URL, "s3://lake/folder/"):
        with pytest.raises(hs.StorageError, match="403") as raised:
            hs.read_parquet(location, storage_options=wrong)
        assert "WRONG" not in str(raised.value)
    for key, value in (("aws_secret", "hunter2"), ("aws_session_token", "hunter2\n")):
        with pytest.raises(hs.QueryError, match=key) as refused:
            hs.read_parquet(URL, storage_options=servers[0] | {key: value})
        assert "hunter2" not in str(refused.value)


def test_presigned_urls(servers: list[Server]) -> None:
    urls = [signed(servers[1]), signed(servers[1], "b.parquet")]
    assert ids(hs.read_parquet(urls)) == [1, 1]
    assert hs.read_metadata(urls[0])["num_rows"] == 1
    assert "KEY-OF" not in str(
        hs.sql("EXPLAIN SELECT id FROM t", {"t": urls}).to_arrow().to_pylist()
    )
    with pytest.raises(hs.AccessDeniedError) as raised:
        hs.read_parquet(urls[0] + "-BUT-WRONG")
    assert "WRONG" not in str(raised.value)
    with pytest.raises(hs.QueryError, match="different queries"):
        hs.read_parquet([urls[0], urls[0] + "0"])


def test_tables_in_sql_keep_their_own_options(servers: list[Server]) -> None:
    script = ""
    for name, server in zip("ab", servers, strict=True):
        options = ", ".join(f"{key} '{value}'" for key, value in server.items())
        script += f"CREATE EXTERNAL TABLE {name} STORED AS PARQUET LOCATION '{URL}'"
        script += f" OPTIONS ({options});"
    script += f"CREATE EXTERNAL TABLE c STORED AS PARQUET LOCATION '{signed(servers[1])}';"
    script += "SELECT a.id AS a, b.id AS b, c.id AS c FROM a, b, c;"
    script += "SHOW CREATE TABLE b; SHOW CREATE TABLE c; EXPLAIN VERBOSE SELECT b.id FROM b, c"
    command = [str(Path(sysconfig.get_path("scripts")) / "hscan"), "--format", "csv", "-c", script]
    shown = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=90
    ).stdout
    assert shown.split()[:2] == ["a,b,c", "0,1,1"]
    assert "KEY-OF" not in shown
    assert "hunter2" not in shown


def test_bytes(file: Path) -> None:
    for kind in (bytes, bytearray, memoryview, pa.py_buffer, io.BytesIO, pa.BufferReader):
        given: Any = kind(file.read_bytes())
        assert ids(hs.read_parquet(given, ["id"], "id % 1000 = 7")) == [7, 1007, 2007, 3007]
    for value in (0, 1):
        assert ids(hs.read_parquet(parquet(value), filters=[("id", "==", value)])) == [value]
    assert ids(hs.read_parquet([parquet(value) for value in range(12)])) == list(range(12))
    tables = {"a": parquet(3), "b": parquet(4)}
    assert ids(hs.sql("SELECT a.id * b.id AS id FROM a, b", tables)) == [12]
    assert hs.read_metadata(parquet(0))["num_rows"] == 1
    for damaged in (b"", b"not Parquet at all"):
        with pytest.raises(hs.InvalidFileError, match="input-0"):
            hs.read_parquet(damaged)


def test_an_open_file_is_read_only_in_part(large: Path) -> None:
    class Counted(io.FileIO):
        total = 0

        def read(self, size: int | None = -1, /) -> bytes:
            part = super().read(min(size or 0, 5000))
            self.total += len(part)
            return part

    with Counted(large) as file:
        file.seek(9)
        result = hs.read_parquet(file, filters=[("id", "==", 123_456)])
        assert ids(result) == pa.table(result)["id"].to_pylist() == [123_456]
        assert file.tell() == 9
        assert file.total < large.stat().st_size / 3
    with pytest.raises(hs.StorageError, match="closed file"):
        result.to_arrow()


def test_input_that_cannot_be_read(file: Path) -> None:
    reading, writing = os.pipe()
    os.close(writing)
    with open(file) as text, open(reading, "rb") as pipe:
        cases: Any = [(text, "'rb'"), (pipe, "cannot seek"), ([file, b""], "both")]
        for given, advice in cases:
            with pytest.raises(TypeError, match=advice):
                hs.read_parquet(given)


def test_the_home_folder(file: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOME", str(file.parent))
    assert ids(hs.read_parquet("~/data.parquet", filters="id = 5")) == [5]
