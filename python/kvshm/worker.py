# SPDX-License-Identifier: Apache-2.0
"""A rank: it takes each step, uploads the step's tables, and says when it is done."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_void_p

from . import _structs as c
from ._library import (
    Data,
    Handle,
    array_of,
    lib,
    make,
    milliseconds,
    read,
    read_bytes,
    text,
    unsigned,
    wait,
)
from .arrays import DeviceArray, Maker, Tables, View
from .options import TablesOptions
from .records import Entries, Message, PoolInfo, RowEvent, Step, read_copies

_RANK_FROM_ENV = -1


class Worker(Handle):
    """As by kvshm_worker_attach(3). The name and the rank default to what the launcher implies.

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
        cuda_context: int = 0,
        tables: TablesOptions | None = None,
        numa: str | None = None,
        model_id: str | None = None,
    ) -> None:
        super().__init__()
        opts = make(
            c.WorkerOpts,
            device=device,
            spin_us=spin_us,
            cuda_context=cuda_context,
            tables=ctypes.pointer(tables._to_c()) if tables else None,
            numa=numa,
            model_id=model_id,
        )
        place = (text("name", name), _RANK_FROM_ENV if rank is None else unsigned("rank", rank, 31))
        wait(
            timeout,
            lambda ms: lib.kvshm_worker_attach(*place, byref(opts), ms, byref(self._pointer)),
        )
        info = lib.kvshm_worker_get(self._pointer).contents
        self.name: str = info.name.decode()
        self.device: str = info.device.decode()
        self.rank: int = info.rank
        self.n_ranks: int = info.n_ranks
        self.warning: str = info.warning.decode()

    def _destroy(self, pointer: c_void_p) -> None:
        lib.kvshm_worker_detach(pointer)

    def set_model(self, model_id: str) -> None:
        lib.kvshm_worker_set_model(self._open, text("model_id", model_id))

    def report(self, capacity_blocks: int) -> None:
        lib.kvshm_worker_report(self._open, unsigned("capacity_blocks", capacity_blocks))

    def declare(self, phase: str | None, limit_s: float = 0) -> None:
        lib.kvshm_worker_declare(self._open, text("phase", phase), milliseconds(limit_s))

    def wait_pool(self, timeout: float) -> PoolInfo:
        pool = POINTER(c.PoolInfo)()
        wait(timeout, lambda ms: lib.kvshm_worker_wait_pool(self._open, ms, byref(pool)))
        return read(PoolInfo, pool.contents)

    def register(self, buffers: Sequence[tuple[int, int]]) -> None:
        """Each is an address and its page_bytes. Keep the memory alive until this is closed."""
        made = [make(c.Buffer, address=address, page_bytes=size) for address, size in buffers]
        lib.kvshm_worker_register(self._open, array_of(c.Buffer, made), len(made))

    def _arrays(self) -> Maker:
        return Maker(self._open, lib.kvshm_worker_get(self._open).contents.gpu, self.wait_pool(0))

    def _view(self, group: int) -> c.View:
        view = POINTER(c.View)()
        lib.kvshm_worker_view(self._open, unsigned("group", group), byref(view))
        return view.contents

    def view(self, group: int = 0) -> View:
        view = self._view(group)
        return self._arrays().view(view)

    def tables(self, group: int = 0) -> Tables:
        tables = POINTER(c.Tables)()
        lib.kvshm_worker_tables(self._open, unsigned("group", group), byref(tables))
        return self._arrays().tables(tables.contents, self._view(group).row_width)

    def upload_inert(
        self, n_entries: int, n_tokens: int, length: int, stream: int = 0, *, timeout: float
    ) -> None:
        sizes = [unsigned("a size", size) for size in (n_entries, n_tokens, length)]
        stream = unsigned("stream", stream, 64)
        wait(timeout, lambda ms: lib.kvshm_worker_upload_inert(self._open, *sizes, stream, ms))

    def next(self, timeout: float) -> Step:
        pointer = POINTER(c.Step)()
        wait(timeout, lambda ms: lib.kvshm_worker_next(self._open, ms, byref(pointer)))
        step = pointer.contents
        return Step(
            step.number,
            Entries(step.entries, step.n_entries),
            [read(RowEvent, event) for event in step.released[: step.n_released]],
            [read(RowEvent, event) for event in step.started[: step.n_started]],
            read_copies(step.copies, step.n_copies),
            step.clears[: step.n_clears],
            read_bytes(step.payload, step.payload_bytes),
            step.n_tokens,
            bool(step.is_fresh),
            step.max_query_tokens,
            step.max_key_tokens,
        )

    def upload(self, stream: int = 0) -> None:
        """stream is the address of a CUstream, such as torch.cuda.current_stream().cuda_stream."""
        lib.kvshm_worker_upload(self._open, unsigned("stream", stream, 64))

    def done(self, reply: Data = b"", *, timeout: float) -> None:
        reply = bytes(memoryview(reply))
        wait(timeout, lambda ms: lib.kvshm_worker_done(self._open, reply, len(reply), ms))

    def fail(self, reason: str, *, timeout: float) -> None:
        safe = reason.replace("\0", " ").encode(errors="replace")
        wait(timeout, lambda ms: lib.kvshm_worker_fail(self._open, safe, ms))

    def download(self, array: DeviceArray, timeout: float) -> list[int]:
        """All of it, as of the last upload. For checks, not for speed."""
        values = ({4: ctypes.c_int32, 8: ctypes.c_int64}[array.item_bytes] * array.size)()
        size = ctypes.sizeof(values)
        wait(
            timeout,
            lambda ms: lib.kvshm_worker_download(self._open, values, array.address, size, ms),
        )
        return list(values)

    def comm(self, timeout: float) -> int:
        """The address of the ncclComm_t."""
        comm = c_void_p()
        wait(timeout, lambda ms: lib.kvshm_worker_comm(self._open, ms, byref(comm)))
        return comm.value or 0

    def wait_stream(self, stream: int, timeout: float) -> None:
        wait(
            timeout,
            lambda ms: lib.kvshm_worker_wait_stream(self._open, unsigned("stream", stream, 64), ms),
        )

    def sum(self, value: int, timeout: float) -> int:
        """It cannot be repeated, so Ctrl-C has to wait for its end."""
        total = ctypes.c_uint64(unsigned("value", value, 64))
        lib.kvshm_worker_sum(self._open, byref(total), milliseconds(timeout))
        return total.value

    def recv(self, timeout: float) -> Message:
        pointer = POINTER(c.Message)()
        wait(timeout, lambda ms: lib.kvshm_worker_recv(self._open, ms, byref(pointer)))
        message = pointer.contents
        return Message(read_bytes(message.data, message.bytes), bool(message.wants_reply))

    def reply(self, data: Data) -> None:
        data = bytes(memoryview(data))
        lib.kvshm_worker_reply(self._open, data, len(data))
