# SPDX-License-Identifier: Apache-2.0
"""A rank's own arrays on its device, for NumPy and PyTorch to take without a copy."""

import math
from dataclasses import dataclass
from typing import Any

from ._library import (
    CData,
    Handle,
    ffi,
    keeping_alive,
    lib,
)
from .records import PoolInfo

_DL_CPU, _DL_CUDA = 1, 2
# Where a DLPack capsule of each name has its tensor's device.
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}


def _tensor_device(capsule: object) -> CData:
    """Return a pointer to the device type and the device id inside a DLPack capsule."""
    # Opening a capsule takes Python's C API, which needs the GIL. cffi releases the GIL in every
    # call, so only ctypes can do this.
    import ctypes

    name_type = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_type = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = name_type(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    tensor = pointer_type(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    return ffi.cast("int32_t *", tensor + _DEVICE_OFFSETS[name])


class _Hold(Handle):
    def __init__(self, worker: CData) -> None:
        super().__init__("kvshm_arrays")
        lib.kvshm_arrays_hold(worker, self._cell)

    def _destroy(self, pointer: CData) -> None:
        lib.kvshm_arrays_release(pointer)


class DeviceArray:
    """Signed integers at a fixed address, for numpy.from_dlpack() or torch.from_dlpack().

    Each upload changes the contents. It, and every tensor made of it, keeps the memory allocated.
    """

    def __init__(
        self, hold: _Hold, gpu: int, address: int, shape: tuple[int, ...], item_bytes: int
    ) -> None:
        self._hold = hold
        self._gpu = gpu
        self.address = address
        self.shape = shape
        self.item_bytes = item_bytes
        self.size = math.prod(shape)

    def __getitem__(self, index: int | slice) -> "DeviceArray":
        """A row, or a run of them."""
        if not self.shape:
            raise IndexError("it has no dimension left")
        rows, shape = range(self.shape[0])[index], self.shape[1:]
        if isinstance(rows, range) and rows.step != 1:
            raise IndexError("a slice must be of adjacent rows")
        first = rows.start if isinstance(rows, range) else rows
        address = self.address + first * math.prod(shape) * self.item_bytes
        shape = (len(rows), *shape) if isinstance(rows, range) else shape
        return DeviceArray(self._hold, self._gpu, address, shape, self.item_bytes)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DL_CPU, 0) if self._gpu < 0 else (_DL_CUDA, self._gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """NumPy makes the capsule, for its deleter is safe in any thread and at exit.

        It never reads the memory. No stream is waited for: use the upload's.
        """
        import numpy

        if copy or (dl_device and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("kvshm's arrays are handed out only in place")
        start = keeping_alive(ffi.cast("char *", self.address), self._hold)
        memory = ffi.buffer(start, self.size * self.item_bytes)
        array = numpy.frombuffer(memory, f"i{self.item_bytes}").reshape(self.shape)
        capsule = array.__dlpack__(max_version=max_version)
        device = _tensor_device(capsule)
        device[0], device[1] = self.__dlpack_device__()
        return capsule


@dataclass(frozen=True, slots=True)
class View:
    """struct kvshm_view. The step has its copies and clears on the host."""

    table: DeviceArray
    positions: DeviceArray
    slots: DeviceArray
    row_width: int
    block_tokens: int
    split: int
    n_blocks: int
    content: int
    cp_ranks: int
    cp_rank: int
    cp_interleave: int


@dataclass(frozen=True, slots=True)
class Tables:
    """struct kvshm_tables."""

    query_offsets: DeviceArray
    key_offsets: DeviceArray
    lengths: DeviceArray
    dense: DeviceArray | None
    indptr: DeviceArray | None
    indices: DeviceArray | None
    last_lengths: DeviceArray | None


class Maker:
    """Gives a worker's addresses their shapes."""

    def __init__(self, worker: CData, gpu: int, pool: PoolInfo) -> None:
        self._place = (_Hold(worker), gpu)
        self._pool = pool

    def _array(self, pointer: CData, item_bytes: int, *shape: int) -> Any:
        address = int(ffi.cast("uintptr_t", pointer))
        return DeviceArray(*self._place, address, shape, item_bytes) if address else None

    def view(self, view: CData) -> View:
        return View(
            self._array(view.table, 4, self._pool.max_seqs, view.row_width),
            self._array(view.positions, 8, self._pool.max_step_tokens),
            self._array(view.slots, 8, self._pool.max_step_tokens),
            *(getattr(view, name) for name in View.__match_args__[3:]),
        )

    def tables(self, tables: CData, row_width: int) -> Tables:
        n_rows = self._pool.max_seqs
        return Tables(
            self._array(tables.query_offsets, tables.length_bytes, n_rows + 1),
            self._array(tables.key_offsets, tables.length_bytes, n_rows + 1),
            self._array(tables.lengths, tables.length_bytes, n_rows),
            self._array(tables.dense, tables.id_bytes, n_rows, row_width),
            self._array(tables.indptr, tables.length_bytes, n_rows + 1),
            self._array(tables.indices, tables.id_bytes, n_rows * row_width),
            self._array(tables.last_lengths, tables.length_bytes, n_rows),
        )
