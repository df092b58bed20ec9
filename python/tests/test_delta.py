"""Delta tables, against the deltalake package's own reader."""

import base64
import json
import os
import shutil
import socket
import string
import subprocess
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pytest

import hybrid_scan as hs
from lakes import (
    FILTERS,
    assert_reads,
    assert_same,
    deletion_vector,
    framed,
    on_both_devices,
    rows,
)

deltalake = pytest.importorskip("deltalake", reason="deltalake is not installed")


def theirs(path: Path, version: int | None = None) -> pa.Table:
    return pa.table(deltalake.DeltaTable(path, version).scan())


def check(path: Path, version: int, device: hs.Device, filters: list[str] = FILTERS) -> None:
    location, expected = f"{path}@v{version}", theirs(path, version)
    assert_reads(partial(hs.read_parquet, location, device=device), expected, filters)
    # The optimizer answers these from the log, where that can be trusted.
    for totals in ("count(*)", "min(id), max(id), count(id)", "max(name), max(at), max(ratio)"):
        query = f"SELECT {totals} FROM t"
        ours = hs.sql(query, {"t": location}, device=device).to_arrow()
        assert_same(ours, hs.sql(query, {"t": expected}).to_arrow(), query)


def actions(path: Path, kind: str) -> list[Any]:
    """All those of one kind in the table's commits, oldest first."""
    commits = sorted((path / "_delta_log").glob("*.json"))
    lines = (json.loads(line) for commit in commits for line in commit.read_text().splitlines())
    return [line[kind] for line in lines if kind in line]


def commit(path: Path, *new: dict[str, Any]) -> int:
    """Writes what the deltalake package cannot."""
    version = len(list((path / "_delta_log").glob("*.json")))
    (path / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, new)))
    return version


def with_fields(path: Path, **changes: dict[str, Any]) -> dict[str, Any]:
    """The action that changes some columns of the schema."""
    metadata = actions(path, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    schema["fields"] = [field | changes.get(field["name"], {}) for field in schema["fields"]]
    return {"metaData": metadata | {"schemaString": json.dumps(schema)}}


def with_features(*features: str) -> dict[str, Any]:
    both = dict.fromkeys(["readerFeatures", "writerFeatures"], ("timestampNtz", *features))
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **both}}


def replaced(add: dict[str, Any], **changes: Any) -> list[dict[str, Any]]:
    return [{"remove": add | {"deletionTimestamp": 1}}, {"add": add | changes}]


def z85(data: bytes) -> str:
    common = string.digits + string.ascii_uppercase + string.ascii_lowercase
    ours = string.digits + string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#"
    letters = str.maketrans(common + "!#$%&()*+-;<=>?@^_`{|}~", ours)
    return base64.b85encode(data, pad=True).decode().translate(letters)


@pytest.fixture(scope="module")
def history(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Seven versions, with a checkpoint among them."""
    path = tmp_path_factory.mktemp("delta") / "a table"
    deltalake.write_deltalake(path, rows(range(200)), partition_by=["day", "part"])
    deltalake.write_deltalake(path, rows(range(200, 400)), mode="append")
    table = deltalake.DeltaTable(path)
    table.delete("id % 7 = 0")
    table.update({"small": "small + 1000"}, predicate="id > 350")
    table.create_checkpoint()
    wider = rows(range(400, 430)).append_column("new", pa.array(range(30)))
    items = pa.large_list(pa.struct({"a": pa.int64(), "b": pa.string(), "c": pa.int64()}))
    wider = wider.set_column(11, "items", pa.array([[{"a": 1, "c": 2}]] * 30, items))
    deltalake.write_deltalake(path, wider, mode="append", schema_mode="merge")
    deltalake.write_deltalake(path, wider[:9], mode="append")
    deltalake.DeltaTable(path).optimize.compact()
    assert deltalake.DeltaTable(path).version() == 6
    return path


@pytest.fixture
def plain(tmp_path: Path) -> Path:
    """Four files of a hundred ids, one a commit."""
    for start in range(0, 400, 100):
        deltalake.write_deltalake(tmp_path / "t", rows(range(start, start + 100)), mode="append")
    return tmp_path / "t"


@on_both_devices
@pytest.mark.parametrize("version", range(7))
def test_every_version(history: Path, version: int, device: hs.Device) -> None:
    check(history, version, device)


def test_types_and_the_newest_version(history: Path) -> None:
    ours = hs.read_parquet(history).to_arrow()
    assert_same(ours, theirs(history))
    flat = [field for field in rows([1]).schema if not pa.types.is_nested(field.type)]
    assert [ours.field(field.name) for field in flat] == flat
    assert not any(field.metadata for field in ours.schema)


@on_both_devices
@pytest.mark.parametrize("mode", ["name", "id"])
def test_renamed_columns(tmp_path: Path, mode: str, device: hs.Device) -> None:
    settings = {"delta.columnMapping.mode": mode}
    deltalake.write_deltalake(
        tmp_path, rows(range(400)), partition_by=["part"], configuration=settings
    )
    check(tmp_path, 0, device)
    swap = with_fields(tmp_path, id={"name": "small"}, small={"name": "id"})
    deltalake.DeltaTable(tmp_path).update({"small": "small + 1000"})
    check(tmp_path, commit(tmp_path, swap), device, ["id = 1150", "small = 150"])
    assert hs.read_parquet(tmp_path, ["id"], "small = 150").to_arrow()["id"][0].as_py() == 1150


@on_both_devices
def test_widened_types(plain: Path, device: hs.Device) -> None:
    def widened(old: str, new: str) -> dict[str, Any]:
        return {"type": new, "metadata": {"delta.typeChanges": [{"fromType": old, "toType": new}]}}

    before = theirs(plain)
    changes = {
        "small": widened("integer", "long"),
        "day": widened("date", "timestamp_ntz"),
        "price": widened("decimal(22,3)", "decimal(30,5)"),
    }
    commit(plain, with_features("typeWidening"), with_fields(plain, **changes))
    types = {"small": pa.int64(), "day": pa.timestamp("us"), "price": pa.decimal128(30, 5)}
    fields = [field.with_type(types.get(field.name, field.type)) for field in before.schema]
    filters = [*FILTERS, "small < 5000000000 AND small > 298"]
    read = partial(hs.read_parquet, plain, device=device)
    assert_reads(read, before.cast(pa.schema(fields)), filters)


def delete_by_vectors(path: Path, first: list[int]) -> int:
    """From the files of `plain`: two vectors in one file, and one in the log."""
    vectors = [deletion_vector(own) for own in (first, range(100), [50, 99])]
    name = uuid.uuid4()
    (path / f"deletion_vector_{name}.bin").write_bytes(b"\1" + b"".join(map(framed, vectors[:2])))
    stored: dict[str, Any] = {"storageType": "u", "pathOrInlineDv": z85(name.bytes)}
    places: list[Any] = [
        stored | {"offset": 1, "cardinality": len(first)},
        stored | {"offset": 1 + len(framed(vectors[0])), "cardinality": 100},
        {"storageType": "i", "pathOrInlineDv": z85(vectors[2]), "cardinality": 2},
    ]
    new = [with_features("deletionVectors")]
    for add, vector, place in zip(actions(path, "add"), vectors, places, strict=False):
        stats = json.dumps(json.loads(add["stats"]) | {"tightBounds": False})
        new += replaced(add, stats=stats, deletionVector=place | {"sizeInBytes": len(vector)})
    return commit(path, *new)


@on_both_devices
def test_deletion_vectors(plain: Path, device: hs.Device) -> None:
    version = delete_by_vectors(plain, [0, 1, 64])
    assert theirs(plain).num_rows == 400 - 3 - 100 - 2
    check(plain, version, device)


def test_damaged_deletion_vectors(plain: Path) -> None:
    delete_by_vectors(plain, [100])
    with pytest.raises(hs.InvalidFileError, match="row 100 is said to be deleted"):
        hs.sql("SELECT count(*) FROM t", {"t": plain}).to_arrow()
    next(plain.glob("*.bin")).unlink()
    with pytest.raises(hs.MissingFileError, match="deletion_vector_"):
        hs.read_parquet(plain)
    # Those of the files that are skipped are not read.
    assert hs.read_parquet(plain, filters="id >= 300").to_arrow().num_rows == 100


def test_the_log_alone_skips_files_and_counts_rows(plain: Path) -> None:
    for add in actions(plain, "add")[:3]:
        (plain / unquote(add["path"])).unlink()
    for where in ("id >= 300", "id = 399 OR small = 300", "id IN (300, 310, 320, 330, 340)"):
        assert hs.read_parquet(plain, filters=where).to_arrow().num_rows > 0
    assert hs.sql("SELECT count(*) n FROM t", {"t": plain}).to_arrow()["n"][0].as_py() == 400
    with pytest.raises(hs.MissingFileError):
        hs.read_parquet(plain).to_arrow()


def test_absolute_paths_and_no_statistics(plain: Path, tmp_path: Path) -> None:
    add, before = actions(plain, "add")[0], theirs(plain)
    moved = (plain / add["path"]).rename(tmp_path / "a b%.parquet")
    commit(plain, *replaced(add, path=moved.as_uri(), stats=None))
    assert_reads(partial(hs.read_parquet, plain), before)
    assert hs.sql("SELECT count(*) n FROM t", {"t": plain}).to_arrow()["n"][0].as_py() == 400


def test_each_read_sees_the_table_as_it_is(plain: Path) -> None:
    def ids() -> Any:
        return sorted(hs.read_parquet(plain).to_arrow()["id"].to_pylist())

    assert ids() == list(range(400))
    deltalake.DeltaTable(plain).delete("id >= 10")
    assert ids() == list(range(10))
    # The same version numbers, of another table.
    shutil.rmtree(plain)
    for value in range(500, 505):
        deltalake.write_deltalake(plain, rows([value]), mode="append")
    assert ids() == list(range(500, 505))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_reads_the_log(plain: Path) -> None:
    hs.read_parquet(plain).to_arrow()
    if (child := os.fork()) == 0:
        try:
            os._exit(hs.read_parquet(plain, filters="id < 7", device="cpu").to_arrow().num_rows)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_what_cannot_be_read_says_so(plain: Path) -> None:
    with pytest.raises(hs.InvalidFileError, match=r"Delta table.*9"):
        hs.read_parquet(f"{plain}@v9")
    with pytest.raises(hs.InvalidFileError, match=r"Delta Lake table.*its own folder"):
        hs.read_parquet(plain.parent)
    commit(plain, with_features("teleportation"))
    with pytest.raises(hs.InvalidFileError, match="teleportation"):
        hs.read_parquet(plain)
    assert hs.read_parquet(f"{plain}/**/*.parquet").to_arrow().num_rows == 400


def wait_until_ready(address: str) -> None:
    for _ in range(200):
        with suppress(OSError), closing(HTTPConnection(address, timeout=5)) as connection:
            connection.request("GET", "/minio/health/cluster")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.1)
    pytest.fail("MinIO did not start")


@pytest.fixture
def s3(tmp_path: Path) -> Iterator[dict[str, str]]:
    """The storage options of a server on this machine, which has the bucket `lake`."""
    if not (minio := os.environ.get("HSCAN_TEST_MINIO")):
        pytest.skip("HSCAN_TEST_MINIO does not name a MinIO server binary")
    (tmp_path / "data/lake").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = {f"MINIO_{name}": "off" for name in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
    variables |= {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "test-password"}
    command = [minio, "server", "--quiet", "--address", address, str(tmp_path / "data")]
    variables["HOME"] = str(tmp_path)
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until_ready(address)
            yield {
                "aws_endpoint": f"http://{address}",
                "aws_allow_http": "true",
                "aws_region": "us-east-1",
                "aws_access_key_id": "tester",
                "aws_secret_access_key": "test-password",
            }
        finally:
            server.kill()


def test_a_table_on_s3(s3: dict[str, str]) -> None:
    url = "s3://lake/t"
    deltalake.write_deltalake(url, rows(range(400)), partition_by=["part"], storage_options=s3)
    table = deltalake.DeltaTable(url, storage_options=s3)
    first = pa.table(table.scan())
    assert_reads(partial(hs.read_parquet, url, storage_options=s3), first)
    table.delete("id % 7 = 0")
    table.create_checkpoint()
    for location, expected in ((f"{url}/", pa.table(table.scan())), (f"{url}@v0", first)):
        assert_reads(partial(hs.read_parquet, location, storage_options=s3), expected, FILTERS[:5])
