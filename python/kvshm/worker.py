# SPDX-License-Identifier: Apache-2.0
"""A rank: it takes each step, uploads the step's tables, and says when it is done."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_void_p
from typing import Any

from . import _structs as c
from ._library import Handle, array_of, lib, make, milliseconds, read, read_bytes, text, unsigned
from .errors import Invalid
from .records import Entry, Message, PoolInfo, RowEvent, Step, View, read_copies

_RANK_FROM_ENV = -1


class Worker(Handle):
    """As by kvshm_worker_attach(3). The name and the rank default to what `kvshm run` sets.

    Each method is the C function of the same name, and timeouts are in seconds.
    """

    def __init__(
        self,
        name: str | None = None,
        rank: int | None = None,
        *,
        timeout: float,
        device: str | None = None,
        spin_us: int = 0,
    ) -> None:
        super().__init__()
        self._n_tokens = 0
        self._n_uploaded = 0
        lib.kvshm_worker_attach(
            text("name", name),
            _RANK_FROM_ENV if rank is None else unsigned("rank", rank, 31),
            byref(make(c.WorkerOpts, device=device, spin_us=spin_us)),
            milliseconds(timeout),
            byref(self._pointer),
        )
        info = lib.kvshm_worker_get(self._pointer).contents
        self.name: str = info.name.decode()
        self.device: str = info.device.decode()
        self.rank: int = info.rank
        self.n_ranks: int = info.n_ranks

    def _destroy(self, pointer: c_void_p) -> None:
        lib.kvshm_worker_detach(pointer)

    def report(self, capacity_blocks: int) -> None:
        lib.kvshm_worker_report(self._open, unsigned("capacity_blocks", capacity_blocks))

    def declare(self, phase: str | None, limit: float = 0) -> None:
        lib.kvshm_worker_declare(self._open, text("phase", phase), milliseconds(limit))

    def wait_pool(self, timeout: float) -> PoolInfo:
        pool = POINTER(c.PoolInfo)()
        lib.kvshm_worker_wait_pool(self._open, milliseconds(timeout), byref(pool))
        return read(PoolInfo, pool.contents)

    def register(self, buffers: Sequence[tuple[int, int]]) -> None:
        """Each is an address and its page_bytes. Keep the memory alive until this is closed."""
        made = [make(c.Buffer, address=address, page_bytes=size) for address, size in buffers]
        lib.kvshm_worker_register(self._open, array_of(c.Buffer, made), len(made))

    def view(self, group: int = 0) -> View:
        view = POINTER(c.View)()
        lib.kvshm_worker_view(self._open, unsigned("group", group), byref(view))
        return read(View, view.contents)

    def next(self, timeout: float) -> Step:
        pointer = POINTER(c.Step)()
        lib.kvshm_worker_next(self._open, milliseconds(timeout), byref(pointer))
        step = pointer.contents
        self._n_tokens = step.n_tokens
        return Step(
            step.number,
            [read(Entry, entry) for entry in step.entries[: step.n_entries]],
            [read(RowEvent, event) for event in step.released[: step.n_released]],
            [read(RowEvent, event) for event in step.started[: step.n_started]],
            read_copies(step.copies, step.n_copies),
            step.clears[: step.n_clears],
            read_bytes(step.payload, step.payload_bytes),
            step.n_tokens,
            bool(step.is_fresh),
        )

    def upload(self, stream: int = 0) -> None:
        """stream is the address of a CUstream, such as torch.cuda.current_stream().cuda_stream."""
        lib.kvshm_worker_upload(self._open, unsigned("stream", stream, 64))
        self._n_uploaded = self._n_tokens

    def done(self, reply: bytes = b"", *, timeout: float) -> None:
        reply = bytes(memoryview(reply))
        lib.kvshm_worker_done(self._open, reply, len(reply), milliseconds(timeout))

    def fail(self, reason: str, *, timeout: float) -> None:
        safe = reason.replace("\0", " ").encode(errors="replace")
        lib.kvshm_worker_fail(self._open, safe, milliseconds(timeout))

    def _download(self, item: Any, address: int, n_items: int, timeout: float) -> list[int]:
        values = (item * n_items)()
        lib.kvshm_worker_download(
            self._open, values, address, ctypes.sizeof(values), milliseconds(timeout)
        )
        return list(values)

    def download_row(self, row: int, group: int = 0, *, timeout: float) -> list[int]:
        """A row of the device's table, as of the last upload. For checks, not for speed."""
        view, n_rows = self.view(group), self.wait_pool(0).max_seqs
        if not 0 <= row < n_rows:
            raise Invalid(f"there is no row {row}: the table has {n_rows}")
        start = view.table + row * view.row_width * ctypes.sizeof(ctypes.c_int32)
        return self._download(ctypes.c_int32, start, view.row_width, timeout)

    def download_slots(self, group: int = 0, *, timeout: float) -> list[int]:
        """Likewise for the slots of that step's tokens."""
        return self._download(ctypes.c_int64, self.view(group).slots, self._n_uploaded, timeout)

    def recv(self, timeout: float) -> Message:
        pointer = POINTER(c.Message)()
        lib.kvshm_worker_recv(self._open, milliseconds(timeout), byref(pointer))
        message = pointer.contents
        return Message(read_bytes(message.data, message.bytes), bool(message.wants_reply))

    def reply(self, data: bytes) -> None:
        data = bytes(memoryview(data))
        lib.kvshm_worker_reply(self._open, data, len(data))
