# SPDX-License-Identifier: Apache-2.0
"""A rank, which receives each step, uploads its tables, and reports when it is done."""

from collections.abc import Sequence

from ._library import (
    CData,
    Data,
    Handle,
    address,
    array_of,
    as_bytes,
    ffi,
    lib,
    make,
    milliseconds,
    read,
    read_bytes,
    read_fd,
    read_list,
    read_records,
    read_text,
    text,
    unsigned,
    wait,
)
from .arrays import DeviceArray, HostTables, Maker, Tables, View
from .options import TablesOptions
from .records import (
    ALL_TOKENS,
    NO_PLACE,
    Entries,
    Message,
    PoolInfo,
    RowEvent,
    Step,
    Transfer,
    read_copies,
    read_transfers,
)


class Worker(Handle):
    """One rank of a worker group.

    The constructor waits for the worker group to exist, and attaches to it. For each step, call
    `next`, then `upload`, run the model, and call `done`.

    Args:
        name: The worker group's name. The default comes from the environment that `kvshm run`,
            torchrun, mpirun or srun has set.
        rank: This process's rank. The default also comes from the environment.
        timeout: Seconds to wait for the worker group.
        device: Where the tables go: "host", the default, "cuda", or "auto" for CUDA if there is a
            GPU.
        spin_us: Microseconds that a wait spins before it sleeps, as in `Leader`.
        cuda_context: The address of a `CUcontext` that outlives the worker. The default is the
            current context, or else the primary context of the local rank's GPU.
        tables: Asks for the arrays that the `tables` method returns.
        numa: NUMA placement: "auto", "off", "strict" or "node=N". The default is `$KVSHM_NUMA`.
        model_id: The model that this rank has loaded. See `set_model`.

    Raises:
        Busy: Another process has this rank, or had it and cannot be replaced.
        Invalid: The worker group runs another model.
        DeviceError: CUDA was asked for and is not available.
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
        self._maker: Maker | None = None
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
        """The worker group's name."""
        self.device: str = read_text(info.device)
        """The device in use: "host" or "cuda"."""
        self.rank: int = info.rank
        """This process's rank."""
        self.n_ranks: int = info.n_ranks
        """The number of ranks in the worker group."""
        self.stage: int = info.stage
        """This rank's pipeline stage. The last one samples and replies."""
        self.n_stages: int = info.n_stages
        """The number of pipeline stages."""
        self.stage_rank: int = info.stage_rank
        """This rank's number among those of its stage."""
        self.stage_ranks: int = info.stage_ranks
        """The number of ranks in each stage."""
        self.warning: str = read_text(info.warning)
        """What is wrong with this rank's NUMA placement, or ""."""

    def _destroy(self, pointer: CData) -> None:
        self._maker = None
        lib.kvshm_worker_detach(pointer)

    def set_model(self, model_id: str) -> None:
        """State which model this rank has loaded, so that `next` refuses steps for any other.

        Args:
            model_id: The model's identity, as given to the leader.
        """
        lib.kvshm_worker_set_model(self._open, text("model_id", model_id))

    def report(self, capacity_blocks: int) -> None:
        """Tell the leader how many blocks this rank has room for. Call it at most once.

        A rank that waits for the pool or a step without having reported sets no limit.

        Args:
            capacity_blocks: The number of blocks, including the null block.
        """
        lib.kvshm_worker_report(self._open, unsigned("capacity_blocks", capacity_blocks))

    def declare(self, phase: str | None, limit_s: float = 0) -> None:
        """Announce a long phase, so that the worker group does not count as stalled during it.

        The phase lasts until this rank finishes a step.

        Args:
            phase: A name of up to 31 bytes, such as "warm-up". None ends the current phase.
            limit_s: Seconds that the phase may take.
        """
        lib.kvshm_worker_declare(self._open, text("phase", phase), milliseconds(limit_s))

    def fileno(self) -> int:
        """Return a file descriptor for an event loop. `AsyncWorker` uses it for you.

        It becomes readable when a call that timed out may now succeed, when the leader dies, and
        once a second. Then call `poll`. The worker owns the descriptor.
        """
        return read_fd(lib.kvshm_worker_fd, self._open)

    def poll(self) -> None:
        """Clear the descriptor. It never waits.

        Afterwards, repeat your calls with a timeout of 0 until each raises `TimedOut`.

        Raises:
            PeerDead: The leader is gone, and no other will come.
        """
        lib.kvshm_worker_poll(self._open)

    def wait_pool(self, timeout: float) -> PoolInfo:
        """Wait until the leader has reserved the pool, allocate the tables, and return its sizes.

        Args:
            timeout: Seconds to wait.

        Raises:
            NeverFits: The pool is larger than this rank reported.
            MessageFirst: There is no pool yet, but there is a message to receive.
        """
        pool = ffi.new("struct kvshm_pool_info **")
        wait(timeout, lambda ms: lib.kvshm_worker_wait_pool(self._open, ms, pool))
        return read(PoolInfo, pool[0])

    def register(self, buffers: Sequence[tuple[int, int]]) -> None:
        """Register the KV buffers for a pool with a `store` or `host_blocks`.

        Call it once, after `wait_pool`. The library then moves blocks between these buffers and
        host memory by itself. Keep the buffers allocated until the worker is closed.

        Args:
            buffers: For each buffer, its address on the device and the bytes in one of its blocks.
        """
        made = [make("kvshm_buffer", address=start, page_bytes=size) for start, size in buffers]
        lib.kvshm_worker_register(self._open, array_of(made), len(made))

    def _arrays(self) -> Maker:
        if not self._maker:
            self._maker = Maker(self._open, lib.kvshm_worker_get(self._open).gpu, self.wait_pool(0))
        return self._maker

    def _view(self, group: int) -> CData:
        view = ffi.new("struct kvshm_view **")
        lib.kvshm_worker_view(self._open, unsigned("group", group), view)
        return view[0]

    def _tables(self, group: int) -> CData:
        tables = ffi.new("struct kvshm_tables **")
        lib.kvshm_worker_tables(self._open, unsigned("group", group), tables)
        return tables[0]

    def view(self, group: int = 0) -> View:
        """Return a cache group's block table, positions and slot mapping. Call `wait_pool` first.

        Args:
            group: The cache group's index.
        """
        view = self._view(group)
        return self._arrays().view(view)

    def tables(self, group: int = 0) -> Tables:
        """Return a cache group's attention metadata in batch order. Call `wait_pool` first.

        Args:
            group: The cache group's index.

        Raises:
            Invalid: The worker was created without `tables`.
        """
        tables = self._tables(group)
        return self._arrays().tables(tables, self._view(group).row_width)

    def host_tables(self, group: int = 0) -> HostTables:
        """Return the last upload's lengths and offsets in host memory. It never waits.

        Call it after each upload, for a kernel that is planned on the host, as FlashInfer's are.

        Args:
            group: The cache group's index.

        Raises:
            Invalid: The worker was created without `tables`, there was no upload yet, or the last
                one failed.
        """
        tables = ffi.new("struct kvshm_host_tables **")
        lib.kvshm_worker_host_tables(self._open, unsigned("group", group), tables)
        return self._arrays().host_tables(tables[0], self._tables(group).length_bytes)

    def upload_inert(
        self, n_entries: int, n_tokens: int, length: int, stream: int = 0, *, timeout: float
    ) -> None:
        """Fill the arrays of `tables` with a dummy batch, for warm-up or CUDA graph capture.

        Every block is the null block and every slot is padding, so kernels touch no real KV. Call
        it only while this rank has no unfinished step. It returns once the arrays are filled.

        Args:
            n_entries: The number of sequences in the batch.
            n_tokens: The number of query tokens in each sequence.
            length: The length of each sequence, including its query tokens. Each cache group cuts
                it to its own limit, so it may be that of the longest encoder output.
            stream: The CUDA stream, as for `upload`.
            timeout: Seconds to wait.
        """
        sizes = [unsigned("a size", size) for size in (n_entries, n_tokens, length)]
        c_stream = address("stream", stream)
        wait(timeout, lambda ms: lib.kvshm_worker_upload_inert(self._open, *sizes, c_stream, ms))

    def next(self, timeout: float) -> Step:
        """Wait for the next step and return it. Earlier steps need not be done yet.

        Args:
            timeout: Seconds to wait.

        Raises:
            MessageFirst: A message comes before the next step.
            Closed: The leader has closed the worker group, and no step is left.
            Invalid: The step is for another model than this rank has stated. It stays the next
                step.
        """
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
            [read_bytes(d.data, d.bytes) for d in read_list(step.started_data, step.n_started)],
            read_records(RowEvent, step.finished, step.n_finished),
            self._placed_transfers(step) if step.n_transfers else [],
        )

    def _placed_transfers(self, step: CData) -> list[Transfer]:
        """Return a step's transfers, but fail the loads whose `Connector.begin` has raised."""
        placed = []
        for transfer in read_transfers(step):
            if any(move.place == NO_PLACE for move in transfer.moves):
                self.end_transfer(transfer.ticket, 0)
            else:
                placed.append(transfer)
        return placed

    def end_transfer(self, ticket: int, valid_tokens: int = ALL_TOKENS) -> None:
        """Report that this rank has finished one of `Step.transfers`, and left its blocks.

        Args:
            ticket: The transfer's `ticket`.
            valid_tokens: The moves whose `end_tokens` is at most this succeeded. The tokens that a
                load lacks are computed.

        Raises:
            Stale: The transfer has been reported already.
        """
        lib.kvshm_worker_end_transfer(
            self._open, unsigned("ticket", ticket, 64), unsigned("valid_tokens", valid_tokens)
        )

    def upload(self, stream: int = 0) -> None:
        """Update the arrays of `view` and `tables` for the step that `next` returned last.

        On a GPU it queues the work and does not wait. Queue all of the previous step's kernels
        first.

        Args:
            stream: The address of a CUDA stream, such as `torch.cuda.current_stream().cuda_stream`.
                The "host" device ignores it.

        Raises:
            Invalid: The stream is being captured into a CUDA graph.
        """
        lib.kvshm_worker_upload(self._open, address("stream", stream))

    def check_step(self) -> None:
        """Check that the oldest unfinished step is still wanted. It never waits.

        Call it while you wait for something of your own, such as the previous stage's output.

        Raises:
            StepFailed: The leader is discarding the step, as after another rank's failure or death.
            PeerDead: The leader is gone, and no other will come.
            Closed: The leader has closed the worker group.
        """
        lib.kvshm_worker_check_step(self._open)

    def done(self, reply: Data = b"", *, timeout: float) -> None:
        """Finish the oldest unfinished step, after waiting for the work on its upload's stream.

        Args:
            reply: Bytes for `Leader.reply`, such as the sampled token ids.
            timeout: Seconds to wait for the device.

        Raises:
            TooLarge: The reply exceeds the leader's `reply_bytes`. The step stays unfinished.
        """
        reply = as_bytes(reply)
        wait(timeout, lambda ms: lib.kvshm_worker_done(self._open, reply, len(reply), ms))

    def fail(self, reason: str, *, timeout: float) -> None:
        """Finish the oldest unfinished step as failed, so that `Leader.wait` raises `StepFailed`.

        After `TimedOut` the leader already knows of the failure, but repeat the call until it
        succeeds.

        Args:
            reason: A text for the leader, which receives its first 255 bytes.
            timeout: Seconds to wait for the device.
        """
        safe = reason.replace("\0", " ").encode(errors="replace")
        wait(timeout, lambda ms: lib.kvshm_worker_fail(self._open, safe, ms))

    def download(self, array: DeviceArray, timeout: float) -> list[int]:
        """Return an array's contents after the last upload, as a flat list. Use it for checks only.

        Args:
            array: An array of `view` or `tables`, or a part of one.
            timeout: Seconds to wait for the device.
        """
        values = ffi.new(f"int{8 * array.item_bytes}_t[]", array.size)
        source, size = address("the array", array.address), ffi.sizeof(values)
        wait(
            timeout,
            lambda ms: lib.kvshm_worker_download(self._open, values, source, size, ms),
        )
        return read_list(values, array.size)

    def comm(self, timeout: float) -> int:
        """Return the address of a non-blocking `ncclComm_t` that spans all ranks.

        Every rank must make its first call before `report`. Call it again in each step, because the
        communicator is replaced after a failure.

        Args:
            timeout: Seconds to wait for the other ranks.

        Raises:
            PeerDead: There is no communicator for this step, so call `fail`.
            Invalid: There is no NCCL of 2.27 or later, the CUDA context is not the primary one, or
                NCCL refuses the ranks, as it does when two share a GPU.
        """
        comm = ffi.new("void **")
        wait(timeout, lambda ms: lib.kvshm_worker_comm(self._open, ms, comm))
        return int(ffi.cast("uintptr_t", comm[0]))

    def wait_stream(self, stream: int, timeout: float) -> None:
        """Wait until a CUDA stream is idle. Unlike a plain synchronisation, it notices a dead rank.

        Args:
            stream: The address of the CUDA stream.
            timeout: Seconds to wait.

        Raises:
            PeerDead: The communicator was aborted, so call `fail`.
        """
        wait(
            timeout,
            lambda ms: lib.kvshm_worker_wait_stream(self._open, address("stream", stream), ms),
        )

    def sum(self, value: int, timeout: float) -> int:
        """Return the sum of `value` over all ranks, modulo 2**64, using the communicator.

        None of your own collectives may be running. The call cannot be resumed, so Ctrl-C takes
        effect only after it returns.

        Args:
            value: This rank's unsigned 64-bit number.
            timeout: Seconds to wait.
        """
        total = ffi.new("uint64_t *", unsigned("value", value, 64))
        lib.kvshm_worker_sum(self._open, total, milliseconds(timeout))
        return int(total[0])

    def recv(self, timeout: float) -> Message:
        """Wait for the next message from the leader, even if steps were published before it.

        Args:
            timeout: Seconds to wait.

        Raises:
            StepFailed: No message will come, because this rank's step is being discarded or the
                sender has died.
        """
        pointer = ffi.new("struct kvshm_message **")
        wait(timeout, lambda ms: lib.kvshm_worker_recv(self._open, ms, pointer))
        message = pointer[0]
        return Message(read_bytes(message.data, message.bytes), bool(message.wants_reply))

    def reply(self, data: Data) -> None:
        """Answer the last message that wanted a reply.

        Args:
            data: Bytes for `Leader.message_reply`.

        Raises:
            TooLarge: The reply exceeds the leader's `reply_bytes`.
        """
        data = as_bytes(data)
        lib.kvshm_worker_reply(self._open, data, len(data))
