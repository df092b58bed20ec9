"""Rows that stay on the GPU."""

from __future__ import annotations

import pyarrow as pa

from . import _native

# DLPack's `kDLCUDA`.
_CUDA = 2


class DeviceColumn:
    """A column on a GPU, for `torch.from_dlpack` or `cupy.from_dlpack`, which do not copy it."""

    def __init__(self, batch: _native.DeviceBatch, name: str) -> None:
        self._batch, self._name = batch, name

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._batch.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("the column is lent where it is: copy or move it once you have it")
        return self._batch.tensor(self._name)


class DeviceBatch:
    """Rows on a GPU. Its memory is freed once it and all that was made from it are dropped."""

    def __init__(self, batch: _native.DeviceBatch) -> None:
        self._batch = batch
        self.num_rows = batch.num_rows
        self.schema: pa.Schema = pa.RecordBatchReader.from_stream(batch.empty()).schema

    def __getitem__(self, name: str) -> DeviceColumn:
        if name not in self.schema.names:
            raise KeyError(name)
        return DeviceColumn(self._batch, name)

    def __arrow_c_device_array__(
        self, requested_schema: object | None = None, **options: object
    ) -> tuple[object, object]:
        if unknown := [name for name, value in options.items() if value is not None]:
            raise NotImplementedError(f"these options are not supported: {unknown}")
        return self._batch.export()

    def __repr__(self) -> str:
        return f"<hybrid_scan.DeviceBatch of {self.num_rows} rows on GPU {self._batch.ordinal}>"
