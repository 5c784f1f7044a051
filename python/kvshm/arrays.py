# SPDX-License-Identifier: Apache-2.0
"""A rank's arrays on its device, which NumPy and PyTorch can use without a copy."""

import math
from dataclasses import dataclass
from typing import Any

from ._library import (
    CData,
    Handle,
    address,
    ffi,
    keeping_alive,
    lib,
)
from .records import PoolInfo

_DL_CPU, _DL_CUDA = 1, 2
_NO_STREAM = -1  # The importer orders its work behind the upload by itself.
# The byte offset of the device field in the struct that each kind of DLPack capsule holds.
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
    """Keeps a rank's arrays allocated, even after its Worker is closed."""

    def __init__(self, worker: CData) -> None:
        super().__init__("kvshm_arrays")
        lib.kvshm_arrays_hold(worker, self._cell)

    def _destroy(self, pointer: CData) -> None:
        lib.kvshm_arrays_release(pointer)


class DeviceArray:
    """A contiguous array of signed integers at a fixed address on a rank's device.

    Pass it to `torch.from_dlpack` or `numpy.from_dlpack` once. Each `Worker.upload` then changes
    the tensor's contents in place. The array, and every tensor made from it, keeps the memory
    allocated after the worker is closed. Never write to it: later uploads send only what has
    changed.

    `array[i]` and `array[i:j]` select along the first dimension without copying.
    """

    def __init__(
        self, hold: _Hold, gpu: int, address: int, shape: tuple[int, ...], item_bytes: int
    ) -> None:
        self._hold = hold
        self._gpu = gpu
        self.address: int = address
        """The address of the first element."""
        self.shape: tuple[int, ...] = shape
        """The length of each dimension."""
        self.item_bytes: int = item_bytes
        """The size of one element in bytes: 4 or 8."""
        self.size: int = math.prod(shape)
        """The number of elements."""

    def __getitem__(self, index: int | slice) -> "DeviceArray":
        """Select one row or a slice of adjacent rows. Raise IndexError for any other index."""
        if not self.shape:
            raise IndexError("it has no dimension left")
        rows, shape = range(self.shape[0])[index], self.shape[1:]
        if isinstance(rows, range) and rows.step != 1:
            raise IndexError("a slice must be of adjacent rows")
        first = rows.start if isinstance(rows, range) else rows
        start = self.address + first * math.prod(shape) * self.item_bytes
        shape = (len(rows), *shape) if isinstance(rows, range) else shape
        return DeviceArray(self._hold, self._gpu, start, shape, self.item_bytes)

    def __dlpack_device__(self) -> tuple[int, int]:
        """Return DLPack's device type and device id."""
        return (_DL_CPU, 0) if self._gpu < 0 else (_DL_CUDA, self._gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export the array as a DLPack capsule. Raise BufferError if that would need a copy.

        On a GPU, `stream` is made to wait for the last upload, so call this from the thread that is
        using the worker. None stands for the legacy default stream, and -1 asks for no wait. Later
        uploads are ordered only with the stream that is passed to `Worker.upload`.

        The capsule is marked read-only if `max_version` is 1.0 or more. Older forms have no mark.
        """
        import numpy

        if copy or (dl_device and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("kvshm's arrays are handed out only in place")
        if self._gpu >= 0 and stream != _NO_STREAM:
            # DLPack numbers the two default streams as CUDA does.
            lib.kvshm_arrays_wait(self._hold._open, address("stream", stream or 0))
        # NumPy makes the capsule, because its deleter is safe to call from any thread and at exit.
        # It takes the memory for the CPU's but never reads it, and the device is corrected below.
        start = keeping_alive(ffi.cast("char *", self.address), self._hold)
        memory = ffi.buffer(start, self.size * self.item_bytes)
        array = numpy.frombuffer(memory, f"i{self.item_bytes}").reshape(self.shape)
        # NumPy makes no unversioned capsule of a read-only array, but tvm-ffi asks for those.
        array.flags.writeable = max_version is None or max_version[0] < 1
        capsule = array.__dlpack__(max_version=max_version)
        if self._gpu >= 0:
            device = _tensor_device(capsule)
            device[0], device[1] = self.__dlpack_device__()
        return capsule


@dataclass(frozen=True, slots=True)
class View:
    """One cache group's block table, positions and slot mapping on a rank's device.

    Table cells and slots refer to kernel blocks. These are the pool's blocks, unless
    `Group.kernel_block_tokens` splits them.
    """

    table: DeviceArray
    """The block table, of shape `(max_seqs, row_width)`, indexed by `Entry.row`."""
    positions: DeviceArray
    """The position of each token of the step in its sequence, in batch order."""
    slots: DeviceArray
    """Where each token's KV goes: `block_id * block_tokens + offset`, or `NO_SLOT`. In a Mamba
    cache group, it is the id of the block that receives the state after the token.
    """
    row_width: int
    """The number of cells in one row of the table."""
    block_tokens: int
    """Slots in one kernel block on this rank."""
    split: int
    """The number of kernel blocks in one block of the pool."""
    n_blocks: int
    """The number of blocks in the pool, or in a compact cache group's own range."""
    content: int
    """A `Content`."""
    cp_ranks: int
    """The number of context-parallel ranks."""
    cp_rank: int
    """This rank stores position `p` if `p // cp_interleave % cp_ranks == cp_rank`."""
    cp_interleave: int
    """How many consecutive tokens each context-parallel rank stores in turn."""
    tokens_per_slot: int
    """1, except in a compressed cache group, where only the last token of each run has a slot."""


@dataclass(frozen=True, slots=True)
class Tables:
    """One cache group's attention metadata in batch order, on a rank's device.

    Every array is padded to its full size, so a CUDA graph may read a larger batch than the step
    has. An array is None unless `TablesOptions` asked for its layout.
    """

    query_offsets: DeviceArray
    """Where each entry's tokens begin in the batch. It has `max_seqs + 1` elements."""
    key_offsets: DeviceArray
    """The running sums of `lengths`, starting at 0. It has `max_seqs + 1` elements."""
    lengths: DeviceArray
    """How many slots this rank has filled for each entry after the step."""
    dense: DeviceArray | None
    """Each entry's block ids, of shape `(max_seqs, row_width)`."""
    indptr: DeviceArray | None
    """Where each entry's block ids begin in `indices`. It has `max_seqs + 1` elements."""
    indices: DeviceArray | None
    """The block ids of all entries, one entry after the other."""
    last_lengths: DeviceArray | None
    """The number of tokens in each entry's last block."""


@dataclass(frozen=True, slots=True)
class HostTables:
    """The last upload's lengths and offsets in host memory, for kernels that are planned there.

    The arrays equal those of `Tables`, padding included, and are pinned if the rank has a GPU.
    Their addresses change with each upload. They keep their contents until its step is done.
    """

    query_offsets: DeviceArray
    """As `Tables.query_offsets`."""
    key_offsets: DeviceArray
    """As `Tables.key_offsets`."""
    lengths: DeviceArray
    """As `Tables.lengths`."""
    indptr: DeviceArray | None
    """As `Tables.indptr`."""
    last_lengths: DeviceArray | None
    """As `Tables.last_lengths`."""
    max_key_tokens: int
    """The largest length of any entry in this cache group."""
    n_indices: int
    """How many of `Tables.indices` belong to the entries, without those of padding sequences."""


_HostArrays = tuple[DeviceArray, DeviceArray, DeviceArray, DeviceArray | None, DeviceArray | None]


class Maker:
    """Builds a record of arrays from the C struct, which has the addresses but not the shapes."""

    def __init__(self, worker: CData, gpu: int, pool: PoolInfo) -> None:
        self._hold, self._gpu, self._pool = _Hold(worker), gpu, pool
        # The host tables take turns in a few places. The key is the address of their first array.
        self._host_arrays: dict[CData, _HostArrays] = {}

    def _array(self, pointer: CData, item_bytes: int, *shape: int, on_host: bool = False) -> Any:
        start, gpu = int(ffi.cast("uintptr_t", pointer)), -1 if on_host else self._gpu
        return DeviceArray(self._hold, gpu, start, shape, item_bytes) if start else None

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

    def host_tables(self, tables: CData, length_bytes: int) -> HostTables:
        arrays = self._host_arrays.get(tables.query_offsets)
        if not arrays:
            n_rows = self._pool.max_seqs
            arrays = self._host_arrays[tables.query_offsets] = (
                self._array(tables.query_offsets, length_bytes, n_rows + 1, on_host=True),
                self._array(tables.key_offsets, length_bytes, n_rows + 1, on_host=True),
                self._array(tables.lengths, length_bytes, n_rows, on_host=True),
                self._array(tables.indptr, length_bytes, n_rows + 1, on_host=True),
                self._array(tables.last_lengths, length_bytes, n_rows, on_host=True),
            )
        return HostTables(*arrays, tables.max_key_tokens, tables.n_indices)
