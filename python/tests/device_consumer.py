"""Reads batches on a GPU as another library would, through the capsules and the CUDA driver."""

import ctypes as c
import gc
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import hybrid_scan as hs

CUDA = 2


class Tensor(c.Structure):
    _fields_ = [
        ("data", c.c_uint64),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
        ("context", c.c_void_p),
        ("deleter", c.CFUNCTYPE(None, c.c_void_p)),
    ]


class Array(c.Structure):
    _fields_ = [
        *((name, c.c_int64) for name in ("length", "nulls", "offset", "n_buffers", "n_children")),
        ("buffers", c.POINTER(c.c_uint64)),
        ("children", c.POINTER(c.c_void_p)),
        *((name, c.c_void_p) for name in ("dictionary", "release", "private_data")),
    ]


class DeviceArray(c.Structure):
    _fields_ = [
        ("array", Array),
        ("device_id", c.c_int64),
        ("device_type", c.c_int32),
        ("event", c.POINTER(c.c_void_p)),
    ]


def pointer(capsule: object, name: bytes) -> Any:
    get = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))
    return get(capsule, name)


def download(driver: c.CDLL, address: int, shape: list[int], dtype: str) -> Any:
    values = np.empty(shape, dtype)
    target, size = c.c_void_p(values.ctypes.data), c.c_size_t(values.nbytes)
    assert driver.cuMemcpyDtoH_v2(target, c.c_uint64(address), size) == 0
    return values


def through_dlpack(driver: c.CDLL, capsule: object) -> Any:
    address = pointer(capsule, b"dltensor")
    assert c.pythonapi.PyCapsule_SetName(c.py_object(capsule), b"used_dltensor") == 0
    tensor = Tensor.from_address(address)
    assert (list(tensor.device), tensor.lanes, tensor.byte_offset) == ([CUDA, 0], 1, 0)
    dtype = f"{'iuf'[tensor.code]}{tensor.bits // 8}"
    values = download(driver, tensor.data, tensor.shape[: tensor.ndim], dtype)
    assert tensor.strides[: tensor.ndim] == [step // values.itemsize for step in values.strides]
    tensor.deleter(address)
    return values


def first_column_through_arrow(driver: c.CDLL, batch: hs.DeviceBatch) -> Any:
    schema, capsule = batch.__arrow_c_device_array__()
    assert pointer(schema, b"arrow_schema")
    exported = DeviceArray.from_address(pointer(capsule, b"arrow_device_array"))
    assert (exported.device_type, exported.array.n_children) == (CUDA, len(batch.schema))
    assert driver.cuEventSynchronize(c.c_void_p(exported.event[0])) == 0
    column = Array.from_address(exported.array.children[0])
    return download(driver, column.buffers[1], [column.length], "i8")


def main(folder: Path) -> None:
    driver, context = c.CDLL("libcuda.so"), c.c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(c.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0

    names = ["id", "label", "vector", "fixed"]
    for result in (
        hs.read_parquet(folder, names, [("label", "<", 2)], device="cpu"),
        hs.read_parquet(folder, names, [("label", "==", 1)], device="cpu", limit=25),
        hs.take(folder, [3, 99, 100, 250], names, device="cpu"),
    ):
        expected, batches = result.to_numpy(), list(result.to_device_batches())
        for _ in range(2):
            ids = [first_column_through_arrow(driver, batch) for batch in batches]
            np.testing.assert_array_equal(np.concatenate(ids), expected["id"])
        capsules = {name: [batch[name].__dlpack__() for batch in batches] for name in names}
        del batches
        gc.collect()
        for name, own in capsules.items():
            values = np.concatenate([through_dlpack(driver, capsule) for capsule in own])
            np.testing.assert_array_equal(values, expected[name], strict=True)

    batch = next(hs.read_parquet(folder, ["ragged", "sparse"]).to_device_batches())
    for name, cause in (("ragged", "differ in length"), ("sparse", "nulls")):
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            batch[name].__dlpack__()
    with pytest.raises(hs.QueryError, match="part cannot stay"):
        next(hs.read_parquet(folder, ["part"]).to_device_batches())
    print("checked")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
