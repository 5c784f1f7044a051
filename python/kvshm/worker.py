# SPDX-License-Identifier: Apache-2.0
"""A rank: it takes each step, uploads the step's tables, and says when it is done."""

from collections.abc import Sequence

from ._library import (
    CData,
    Data,
    Handle,
    address,
    array_of,
    ffi,
    lib,
    make,
    milliseconds,
    read,
    read_bytes,
    read_list,
    read_records,
    read_text,
    text,
    unsigned,
    wait,
)
from .arrays import DeviceArray, Maker, Tables, View
from .options import TablesOptions
from .records import Entries, Message, PoolInfo, RowEvent, Step, read_copies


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
        super().__init__("kvshm_worker")
        opts = make(
            "kvshm_worker_opts",
            device=device,
            spin_us=spin_us,
            cuda_context=cuda_context,
            tables=tables._to_c() if tables else None,
            numa=numa,
            model_id=model_id,
        )
        c_name = text("name", name)
        c_rank = lib.KVSHM_RANK_FROM_ENV if rank is None else unsigned("rank", rank, 31)
        wait(
            timeout,
            lambda ms: lib.kvshm_worker_attach(c_name, c_rank, opts, ms, self._cell),
        )
        info = lib.kvshm_worker_get(self._open)
        self.name: str = read_text(info.name)
        self.device: str = read_text(info.device)
        self.rank: int = info.rank
        self.n_ranks: int = info.n_ranks
        self.warning: str = read_text(info.warning)

    def _destroy(self, pointer: CData) -> None:
        lib.kvshm_worker_detach(pointer)

    def set_model(self, model_id: str) -> None:
        lib.kvshm_worker_set_model(self._open, text("model_id", model_id))

    def report(self, capacity_blocks: int) -> None:
        lib.kvshm_worker_report(self._open, unsigned("capacity_blocks", capacity_blocks))

    def declare(self, phase: str | None, limit_s: float = 0) -> None:
        lib.kvshm_worker_declare(self._open, text("phase", phase), milliseconds(limit_s))

    def wait_pool(self, timeout: float) -> PoolInfo:
        pool = ffi.new("struct kvshm_pool_info **")
        wait(timeout, lambda ms: lib.kvshm_worker_wait_pool(self._open, ms, pool))
        return read(PoolInfo, pool[0])

    def register(self, buffers: Sequence[tuple[int, int]]) -> None:
        """Each is an address and its page_bytes. Keep the memory alive until this is closed."""
        made = [make("kvshm_buffer", address=start, page_bytes=size) for start, size in buffers]
        lib.kvshm_worker_register(self._open, array_of(made), len(made))

    def _arrays(self) -> Maker:
        return Maker(self._open, lib.kvshm_worker_get(self._open).gpu, self.wait_pool(0))

    def _view(self, group: int) -> CData:
        view = ffi.new("struct kvshm_view **")
        lib.kvshm_worker_view(self._open, unsigned("group", group), view)
        return view[0]

    def view(self, group: int = 0) -> View:
        view = self._view(group)
        return self._arrays().view(view)

    def tables(self, group: int = 0) -> Tables:
        tables = ffi.new("struct kvshm_tables **")
        lib.kvshm_worker_tables(self._open, unsigned("group", group), tables)
        return self._arrays().tables(tables[0], self._view(group).row_width)

    def upload_inert(
        self, n_entries: int, n_tokens: int, length: int, stream: int = 0, *, timeout: float
    ) -> None:
        sizes = [unsigned("a size", size) for size in (n_entries, n_tokens, length)]
        c_stream = address("stream", stream)
        wait(timeout, lambda ms: lib.kvshm_worker_upload_inert(self._open, *sizes, c_stream, ms))

    def next(self, timeout: float) -> Step:
        pointer = ffi.new("struct kvshm_step **")
        wait(timeout, lambda ms: lib.kvshm_worker_next(self._open, ms, pointer))
        step = pointer[0]
        return Step(
            step.number,
            Entries(step.entries, step.n_entries),
            read_records(RowEvent, step.released, step.n_released),
            read_records(RowEvent, step.started, step.n_started),
            read_copies(step.copies, step.n_copies),
            read_list(step.clears, step.n_clears),
            read_bytes(step.payload, step.payload_bytes),
            step.n_tokens,
            bool(step.is_fresh),
            step.max_query_tokens,
            step.max_key_tokens,
        )

    def upload(self, stream: int = 0) -> None:
        """stream is the address of a CUstream, such as torch.cuda.current_stream().cuda_stream."""
        lib.kvshm_worker_upload(self._open, address("stream", stream))

    def done(self, reply: Data = b"", *, timeout: float) -> None:
        reply = bytes(memoryview(reply))
        wait(timeout, lambda ms: lib.kvshm_worker_done(self._open, reply, len(reply), ms))

    def fail(self, reason: str, *, timeout: float) -> None:
        safe = reason.replace("\0", " ").encode(errors="replace")
        wait(timeout, lambda ms: lib.kvshm_worker_fail(self._open, safe, ms))

    def download(self, array: DeviceArray, timeout: float) -> list[int]:
        """All of it, as of the last upload. For checks, not for speed."""
        values = ffi.new(f"int{8 * array.item_bytes}_t[]", array.size)
        source, size = address("the array", array.address), ffi.sizeof(values)
        wait(
            timeout,
            lambda ms: lib.kvshm_worker_download(self._open, values, source, size, ms),
        )
        return read_list(values, array.size)

    def comm(self, timeout: float) -> int:
        """The address of the ncclComm_t."""
        comm = ffi.new("void **")
        wait(timeout, lambda ms: lib.kvshm_worker_comm(self._open, ms, comm))
        return int(ffi.cast("uintptr_t", comm[0]))

    def wait_stream(self, stream: int, timeout: float) -> None:
        wait(
            timeout,
            lambda ms: lib.kvshm_worker_wait_stream(self._open, address("stream", stream), ms),
        )

    def sum(self, value: int, timeout: float) -> int:
        """It cannot be repeated, so Ctrl-C has to wait for its end."""
        total = ffi.new("uint64_t *", unsigned("value", value, 64))
        lib.kvshm_worker_sum(self._open, total, milliseconds(timeout))
        return int(total[0])

    def recv(self, timeout: float) -> Message:
        pointer = ffi.new("struct kvshm_message **")
        wait(timeout, lambda ms: lib.kvshm_worker_recv(self._open, ms, pointer))
        message = pointer[0]
        return Message(read_bytes(message.data, message.bytes), bool(message.wants_reply))

    def reply(self, data: Data) -> None:
        data = bytes(memoryview(data))
        lib.kvshm_worker_reply(self._open, data, len(data))
