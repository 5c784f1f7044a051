# SPDX-License-Identifier: Apache-2.0
"""The leader, which owns the KV cache, and plans, publishes and commits steps."""

import os
from array import array
from collections.abc import Callable, Iterable
from types import TracebackType

from ._connector_calls import ConnectorCalls
from ._library import (
    CData,
    Data,
    Handle,
    as_bytes,
    data_fields,
    ffi,
    flags,
    last_error,
    lib,
    make,
    read,
    read_bytes,
    read_fd,
    read_list,
    read_text,
    text,
    token_array,
    uint32_array,
    uint64_array,
    unsigned,
    wait,
)
from .errors import Error, Invalid
from .options import Keys, Pool, Retention
from .records import (
    ALL_TOKENS,
    Batch,
    Entries,
    Entry,
    Hit,
    PoolInfo,
    Seq,
    SeqInfo,
    Stats,
    Tier,
    read_copies,
    read_transfers,
)

KEY_BYTES: int = lib.KVSHM_KEY_BYTES
"""The size in bytes of a prefix-cache key, and of a digest for `Leader.add_keys`."""


def _read_batch(batch: CData, is_published: bool = True) -> Batch:
    return Batch(
        batch.step,
        Entries(batch.entries, batch.n_entries),
        read_list(batch.seqs, batch.n_entries),
        read_copies(batch.copies, batch.n_copies),
        read_list(batch.clears, batch.n_clears),
        batch.n_tokens,
        batch.n_samples,
        batch.n_transfers,
        read_transfers(batch) if is_published else [],
    )


def _slot_opts(
    align: bool,
    reserve: bool = False,
    own_load: bool = False,
    loads_state: bool = False,
    **numbers: int,
) -> CData:
    """Return a `struct kvshm_slot_opts *`. For the defaults, return NULL, which is faster."""
    if not (align or reserve or own_load or loads_state or any(numbers.values())):
        return ffi.NULL
    chosen = {
        lib.KVSHM_SLOT_ALIGN: align,
        lib.KVSHM_SLOT_RESERVE: reserve,
        lib.KVSHM_SLOT_OWN_LOAD: own_load,
        lib.KVSHM_SLOT_LOADS_STATE: loads_state,
    }
    return make("kvshm_slot_opts", flags=flags(chosen), **numbers)


def handle_of(seq: Seq) -> int:
    """Return the sequence's handle, or raise Invalid if it does not fit in 64 bits."""
    return unsigned("the sequence", seq, 64)


def _encode_name(name: str | None) -> bytes | None:
    """Encode a request's name. It may be a client's text, so no character is an error."""
    return None if name is None else str.encode(name, errors="replace").replace(b"\0", b"?")


def _is_failure(error: BaseException | None) -> bool:
    """Tell an error from a deliberate stop, such as Ctrl-C, a cancelled task or sys.exit(0)."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return isinstance(error, Exception)


class Leader(Handle):
    """Creates a worker group, and manages its block pool and prefix cache.

    The leader always has one open plan, which is its next step. Fill it with `admit` and `extend`,
    and then call `publish`, `wait` and `commit`. The constructor does not wait for the ranks. If a
    worker group of that name is waiting for a new leader, this leader adopts its ranks and cache.

    `close` ends the worker group. So does a `with` block that ends normally, by Ctrl-C or by
    `sys.exit(0)`. If the block ends with an error, or the object is dropped without being closed,
    the leader calls `abandon` instead.

    Args:
        pool: The pool's options. Leave it out to size the pool later, with `reserve`.
        n_ranks: The number of ranks. The default comes from the launcher, or is 1. With 0 there are
            no ranks, and a step can be committed as soon as it is published.
        name: The worker group's name. The default comes from the launcher, or is a new name.
        steps_in_flight: The most steps that can be published and not yet committed. The default is
            one more than `n_stages`.
        payload_bytes: The largest payload of a step. The default is 1 MiB.
        reply_bytes: The largest reply of a rank. The default is 64 KiB.
        message_bytes: The size of the buffer that messages stream through. The default is 1 MiB.
        spin_us: Microseconds that a wait spins before it sleeps, or `NO_SPIN`. The default is 50,
            or no spinning if there are too few CPUs.
        stall_ms: Milliseconds without progress after which waits raise `Stalled`. The default is
            `$KVSHM_STALL_MS`, or else 5 minutes.
        recovery_ms: Lets the leader and ranks be restarted, with ranks waiting this many
            milliseconds for a new leader. The default is `$KVSHM_RECOVERY_MS`. Without either, any
            death ends the worker group.
        numa: NUMA placement: "auto", "off", "strict" or "node=N". The default is `$KVSHM_NUMA`.
        model_id: Identifies the weights and all else that the KV depends on. It is hashed into
            every cache key. The default is the id that the ranks state.
        replace: If a waiting worker group cannot be adopted, replace it instead of raising.
        n_stages: For pipeline parallelism, the number of stages. Each has an equal share of the
            ranks, in their order. The default is 1.
        commits_early: Without ranks: the engine commits each step before it runs it, and then
            calls `step_ran`.
        n_beacons: With `commits_early`, how many of the engine's own workers show their progress
            with a `Beacon`.

    Raises:
        Busy: A live worker group has the name.
        Invalid: The worker group to adopt has another model or other options.
        NoMemory: `/dev/shm` is too small.
    """

    def __init__(
        self,
        pool: Pool | None = None,
        *,
        n_ranks: int | None = None,
        name: str | None = None,
        steps_in_flight: int = 0,
        payload_bytes: int = 0,
        reply_bytes: int = 0,
        message_bytes: int = 0,
        spin_us: int = 0,
        stall_ms: int = 0,
        recovery_ms: int = 0,
        numa: str | None = None,
        model_id: str | None = None,
        replace: bool = False,
        n_stages: int = 0,
        commits_early: bool = False,
        n_beacons: int = 0,
    ) -> None:
        super().__init__("kvshm_leader")
        # A scheduler must be closed before its leader. Weak references to the Scheduler objects
        # would not do, because the garbage collector clears them before it calls __del__.
        self._scheduler_cells: set[CData] = set()
        self._awaited: CData = None  # The C batch of the last wait().
        self._connector = ConnectorCalls()
        opts = make(
            "kvshm_leader_opts",
            flags=flags(
                {
                    lib.KVSHM_LEADER_NO_RANKS: n_ranks == 0,
                    lib.KVSHM_LEADER_REPLACE: replace,
                    lib.KVSHM_LEADER_COMMITS_EARLY: commits_early,
                }
            ),
            n_ranks=n_ranks or 0,
            n_stages=n_stages,
            n_beacons=n_beacons,
            steps_in_flight=steps_in_flight,
            payload_bytes=payload_bytes,
            reply_bytes=reply_bytes,
            message_bytes=message_bytes,
            spin_us=spin_us,
            stall_ms=stall_ms,
            recovery_ms=recovery_ms,
            name=name,
            numa=numa,
            model_id=model_id,
            pool=self._pool_opts(pool) if pool else None,
        )
        lib.kvshm_leader_create(opts, self._cell)
        if pool:
            self._connector.hash_tokens = self.pool.hash_tokens

    def _pool_opts(self, pool: Pool) -> CData:
        return pool._to_c(self._connector.to_c(pool.connector))

    @property
    def _open(self) -> CData:
        """As in Handle, after raising what the connector has raised in an earlier call."""
        calls = self._connector
        if calls.is_calling or calls.failures:
            calls.check()
        return self._cell[0] or super()._open

    def _end(self, destroy: Callable[[CData], None]) -> None:
        self._connector.forbid_reentry()
        super()._end(destroy)
        self._connector.check()

    def _close_schedulers(self) -> None:
        while self._scheduler_cells:
            cell = self._scheduler_cells.pop()
            scheduler, cell[0] = cell[0], ffi.NULL
            lib.kvshm_sched_close(scheduler)

    def _destroy(self, pointer: CData) -> None:
        self._close_schedulers()
        lib.kvshm_leader_close(pointer)

    def _abandon(self, pointer: CData) -> None:
        self._close_schedulers()
        lib.kvshm_leader_abandon(pointer)

    def abandon(self) -> None:
        """Close this object after a failure, and leave the worker group as a crash would.

        With `recovery_ms`, the ranks and the cache wait for a new leader. The worker group ends
        instead if it has no `recovery_ms`, if a rank has stalled, or if this process exits with
        status 0 before a new leader has come.
        """
        self._end(self._abandon)

    def hand_over(self) -> None:
        """Close this object, and leave the ranks and the cache to a new leader.

        The launcher starts the new leader when this process exits. Steps in flight are lost, so
        commit them first. If the call raises, the leader stays open but its schedulers are closed.

        Raises:
            Wait: A rank has not attached yet.
            Invalid: The group has no ranks or spans several hosts, or this is a forked child.
        """
        pointer = self._open
        if self._owner != os.getpid():
            raise Invalid("a forked child cannot hand over its parent's worker group")
        self._close_schedulers()
        lib.kvshm_leader_hand_over(pointer)
        self._cell[0] = ffi.NULL
        self._connector.check()

    def __del__(self) -> None:
        self.abandon()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if _is_failure(error):
            self.abandon()
        else:
            self.close()

    # ---- The worker group ----

    @property
    def name(self) -> str:
        """The worker group's name."""
        return read_text(lib.kvshm_leader_name(self._open))

    @property
    def pool(self) -> PoolInfo:
        """The pool's sizes. Reading it raises `Invalid` until the pool is reserved."""
        pointer = lib.kvshm_leader_pool(self._open)
        if not pointer:
            raise Invalid(last_error())
        return read(PoolInfo, pointer)

    def stats(self) -> Stats:
        """Return a snapshot of the leader's counters."""
        return read(Stats, lib.kvshm_leader_stats(self._open))

    def wait_ranks(self, timeout: float) -> None:
        """Wait until every rank has attached and reported its capacity.

        A rank that waits for the pool or a step without reporting counts as having no limit.

        With `recovery_ms`, also call it after each `PeerDead`, to wait for the restarted ranks.
        That discards the steps in flight.

        Args:
            timeout: Seconds to wait.

        Raises:
            NeverFits: A rank has too little room for the reserved pool.
            Invalid: A rank has loaded another model.
        """
        wait(timeout, lambda ms: lib.kvshm_leader_wait_ranks(self._open, ms))

    def reserve(self, pool: Pool) -> None:
        """Create the pool, if the constructor did not. Call it once.

        Args:
            pool: The pool's options. If `n_blocks` is 0, call `wait_ranks` first, and the pool gets
                the lowest capacity that a rank reported.

        Raises:
            NeverFits: A rank has reported too little room.
            NoMemory: `/dev/shm` is too small.
        """
        lib.kvshm_leader_reserve(self._open, self._pool_opts(pool))
        self._connector.hash_tokens = self.pool.hash_tokens

    def reset(self) -> None:
        """Empty the prefix cache, and that of `host_blocks`.

        The weights may have changed, so a shared store is not used again until `set_model`.

        Raises:
            Busy: A sequence or a transfer holds blocks.
        """
        lib.kvshm_leader_reset(self._open)

    def set_model(self, model_id: str) -> None:
        """State that the steps published from here on run another model.

        Later admissions hit nothing that was cached before. Running sequences continue, but their
        blocks are no longer cached.

        Args:
            model_id: The new model's identity. Passing the current one changes nothing, except that
                it takes a shared store up again after `reset`.
        """
        lib.kvshm_leader_set_model(self._open, text("model_id", model_id))

    def set_epoch(self, epoch: int) -> None:
        """State that the weights have changed. It is `set_model` for weights without a name.

        A shared store is not used again until the model has a new id.

        Args:
            epoch: A counter that starts at 0 and never decreases. Passing the current one changes
                nothing, except in the first call after adopting a worker group.
        """
        lib.kvshm_leader_set_epoch(self._open, unsigned("epoch", epoch, 64))

    def wait_transfer(self, timeout: float) -> None:
        """Wait until every rank has finished at least one load or save, and complete it.

        It also returns when the store has answered something that was awaited.

        Args:
            timeout: Seconds to wait.

        Raises:
            Invalid: No published transfer is open, and nothing is awaited from the store.
        """
        wait(timeout, lambda ms: lib.kvshm_transfer_wait(self._open, ms))

    def end_transfer(self, ticket: int, valid_tokens: int = ALL_TOKENS) -> None:
        """For a leader without ranks: end one of `Batch.transfers`, as `Worker.end_transfer` would.

        Args:
            ticket: The transfer's `ticket`.
            valid_tokens: The moves whose `end_tokens` is at most this succeeded.

        Raises:
            Stale: The transfer has ended already, or was never published.
        """
        lib.kvshm_transfer_end(
            self._open, unsigned("ticket", ticket, 64), unsigned("valid_tokens", valid_tokens)
        )

    def fileno(self) -> int:
        """Return a file descriptor for an event loop. `AsyncLeader` uses it for you.

        It becomes readable when a call that timed out may now succeed, when a rank dies, and once a
        second. Then call `poll`. The leader owns the descriptor.
        """
        return read_fd(lib.kvshm_leader_fd, self._open)

    def poll(self) -> None:
        """Clear the descriptor, and complete the transfers that have finished. It never waits.

        Afterwards, repeat your calls with a timeout of 0 until each raises `TimedOut`.

        Raises:
            PeerDead: A rank has died, even if the leader is idle.
            Stalled: A rank has stalled.
        """
        lib.kvshm_leader_poll(self._open)

    def audit(self) -> None:
        """Check every invariant of the cache. The time that it takes grows with the pool.

        Raises:
            Corrupt: An invariant is broken. The message names it.
        """
        lib.kvshm_leader_audit(self._open)

    # ---- Sequences ----

    def create(
        self,
        tokens: Iterable[int],
        *,
        request_id: int = 0,
        max_tokens: int = 0,
        keys: Keys | None = None,
        parent: Seq | None = None,
        parent_tokens: int = 0,
        encoder_tokens: int = 0,
        lookup: bool = True,
        own_keys: bool = False,
        data: Data = b"",
        request_name: str | None = None,
    ) -> Seq:
        """Create a waiting sequence, and return its handle. It gets no blocks until `admit`.

        Args:
            tokens: The prompt's token ids.
            request_id: A 64-bit id of your choice, which ranks and error messages show.
            max_tokens: The most tokens that it will compute. The default is the maximum length.
            keys: What the KV depends on besides the tokens.
            parent: A sequence to fork from. The fork inherits its `keys` and `encoder_tokens`, and
                shares its blocks where it can.
            parent_tokens: How many of the parent's tokens come before `tokens` in the prompt.
            encoder_tokens: The length of the encoder's output, for cross-attention.
            lookup: Pass False to compute the whole prompt even if it is cached, as for prompt
                logprobs.
            own_keys: Do not hash the tokens. The caller supplies digests with `add_keys`.
            data: Bytes of your own, such as sampling parameters. The ranks get them in
                `Step.started_data` at each admission. A fork does not inherit them.
            request_name: Any text by which operators know the request. Inspectors show its first
                127 bytes, with "?" for what is not printable. A fork does not inherit it.

        Raises:
            NeverFits: The prompt or `max_tokens` exceeds the maximum length.
            TooLarge: `data` exceeds `payload_bytes`.
        """
        prompt = token_array(tokens)
        opts = make(
            "kvshm_seq_opts",
            flags=flags({lib.KVSHM_SEQ_NO_LOOKUP: not lookup, lib.KVSHM_SEQ_OWN_KEYS: own_keys}),
            request_id=request_id,
            tokens=prompt,
            n_tokens=len(prompt),
            max_tokens=max_tokens,
            keys=keys._to_c() if keys else None,
            parent=parent or 0,
            parent_tokens=parent_tokens,
            encoder_tokens=encoder_tokens,
            request_name=_encode_name(request_name),
            **data_fields(data),
        )
        seq = ffi.new("kvshm_seq *")
        lib.kvshm_seq_create(self._open, opts, seq)
        return Seq(seq[0])

    def _info(self, seq: Seq) -> CData:
        info = ffi.new("struct kvshm_seq_info **")
        lib.kvshm_seq_get(self._open, handle_of(seq), info)
        return info[0]

    def get(self, seq: Seq) -> SeqInfo:
        """Return a snapshot of a sequence's state and progress.

        Args:
            seq: The sequence.
        """
        return read(SeqInfo, self._info(seq))

    def tokens(self, seq: Seq) -> list[int]:
        """Return a sequence's prompt, followed by its committed output.

        Args:
            seq: The sequence.
        """
        info = self._info(seq)
        return read_list(info.tokens, info.n_tokens)

    def keys(self, seq: Seq) -> list[bytes]:
        """Return a sequence's prefix-cache keys, one for each `hash_tokens` complete tokens.

        Args:
            seq: The sequence.
        """
        info = self._info(seq)
        keys = read_bytes(info.keys, info.n_keys * KEY_BYTES)
        return [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]

    def blocks(self, seq: Seq, group: int = 0, start: int = 0) -> list[int]:
        """Return the block ids in a sequence's block-table row.

        Args:
            seq: The sequence.
            group: The cache group's index.
            start: How many cells to skip at the start of the row.
        """
        ids = ffi.new("int32_t **")
        n_ids = ffi.new("uint32_t *")
        lib.kvshm_seq_blocks(self._open, handle_of(seq), unsigned("group", group), ids, n_ids)
        start = unsigned("start", start)
        return read_list(ids[0] + start, n_ids[0] - start)

    def lookup(self, seq: Seq) -> Hit:
        """Return the prefix-cache hit that `admit` would get now. It has no side effects.

        Args:
            seq: The sequence.
        """
        hit, junction = ffi.new("uint32_t *"), ffi.new("uint32_t *")
        lib.kvshm_seq_lookup(self._open, handle_of(seq), hit, junction)
        return Hit(hit[0], junction[0])

    def lookup_tier(self, seq: Seq, tier: Tier) -> int:
        """Return the pool's hit, plus the tokens that the tiers down to `tier` have from there on.

        It has no side effects.

        Args:
            seq: The sequence.
            tier: At most `Tier.DISK`, since only a round trip would tell what the remote has.
        """
        n_tokens = ffi.new("uint32_t *")
        lib.kvshm_seq_lookup_tier(self._open, handle_of(seq), unsigned("tier", tier), n_tokens)
        return int(n_tokens[0])

    def find_longest_hit(self, seqs: Iterable[int]) -> int:
        """Return the index of the first of these waiting sequences whose hit is the longest.

        It is for cache-aware admission, and much quicker than a `lookup` of each. A sequence that
        leads by less than a block may be missed. It has no side effects.

        Args:
            seqs: The sequences. One that is freed or not waiting counts as having no hit.
        """
        handles, index = uint64_array("a sequence", seqs), ffi.new("uint32_t *")
        lib.kvshm_seq_find_longest_hit(self._open, handles, len(handles), index)
        return int(index[0])

    def wait_stored(self, seq: Seq, tier: Tier, timeout: float) -> int:
        """Wait until a sequence's KV is in a tier of the store, or will not get there.

        Use it to hand a request over to another worker group, between `finish` and `free`.

        Args:
            seq: A sequence that has finished.
            tier: `Tier.MEMORY` for a worker group on this store, or `Tier.REMOTE` for one on
                another host. With `Tier.DISK`, the KV outlasts the shared memory.
            timeout: Seconds to wait.

        Returns:
            How many tokens the other worker group can hit there.

        Raises:
            Wait: A step must be published or committed first, if only to carry the saves.
        """
        handle, c_tier, n_tokens = handle_of(seq), unsigned("tier", tier), ffi.new("uint32_t *")
        wait(
            timeout, lambda ms: lib.kvshm_seq_wait_stored(self._open, handle, c_tier, ms, n_tokens)
        )
        return int(n_tokens[0])

    def add_keys(self, seq: Seq, digests: Iterable[bytes]) -> None:
        """Append block hashes to a sequence that was created with `own_keys`.

        Args:
            seq: The sequence.
            digests: One digest of `KEY_BYTES` bytes for each further `hash_tokens` tokens. Each
                must be a strong hash of the whole prefix and of all else that its KV depends on.
        """
        digests = list(digests)
        if set(map(len, digests)) - {KEY_BYTES}:
            raise Invalid(f"a digest must have {KEY_BYTES} bytes")
        lib.kvshm_seq_add_keys(self._open, handle_of(seq), b"".join(digests), len(digests))

    def truncate(self, seq: Seq, n_kept: int, tokens: Iterable[int] = ()) -> None:
        """Cut a sequence short, and optionally append other tokens.

        A running sequence may have to compute some of the kept tokens again. It is preempted if a
        sliding window or a Mamba state has already moved past the cut.

        Args:
            seq: The sequence.
            n_kept: How many leading tokens to keep.
            tokens: The token ids to append after them.

        Raises:
            Wait: The sequence is in the open plan or in a step in flight.
        """
        more = token_array(tokens)
        lib.kvshm_seq_truncate(
            self._open, handle_of(seq), unsigned("n_kept", n_kept), more, len(more)
        )

    def retain(
        self,
        seq: Seq,
        *,
        first_token: int = 0,
        n_tokens: int = 0,
        level: int = 0,
        expiry_ms: int = 0,
        pin: bool = False,
        end: bool = False,
    ) -> int:
        """Protect the cached blocks of a range of a sequence's tokens from eviction.

        It applies to blocks that committed steps have cached, whichever sequence computed them. The
        protection outlives the sequence.

        Args:
            seq: The sequence.
            first_token: The position at which the range begins.
            n_tokens: The length of the range. The default is the rest of the sequence.
            level: The priority, from 1, the default, to 8. Higher levels are evicted later.
            expiry_ms: Milliseconds until the protection ends. The default is 5 minutes, or never
                for a pin.
            pin: Keep the blocks from being evicted at all.
            end: Remove all protection from the range instead. Its blocks stay cached.

        Returns:
            The number of blocks that the call applied to.

        Raises:
            TooLarge: More than `Pool.max_pinned_blocks` blocks would be pinned.
        """
        retention = Retention(
            first_token=first_token,
            n_tokens=n_tokens,
            level=level,
            expiry_ms=expiry_ms,
            pin=pin,
            end=end,
        )
        n_blocks = ffi.new("uint32_t *")
        lib.kvshm_seq_retain(self._open, handle_of(seq), retention._to_c(), n_blocks)
        return int(n_blocks[0])

    def forget(self, seq: Seq, first_token: int = 0) -> int:
        """Drop a waiting sequence's blocks from the prefix cache, as when a conversation is over.

        It ends their protection by `retain`, and empties those that no sequence holds. It does not
        touch the host tier.

        Args:
            seq: The sequence.
            first_token: The position to start at. Pass the length of a shared system prompt to keep
                that cached.

        Returns:
            The number of blocks that were emptied.

        Raises:
            Busy: The sequence is running.
            Wait: The sequence is preempted, but still in a step in flight.
        """
        n_blocks = ffi.new("uint32_t *")
        lib.kvshm_seq_forget(
            self._open, handle_of(seq), unsigned("first_token", first_token), n_blocks
        )
        return int(n_blocks[0])

    def preempt(self, seq: Seq) -> None:
        """Take a sequence out of the open plan, and release its row and blocks.

        They are released once no step in flight uses them. The sequence keeps its tokens, and can
        be admitted again.

        Args:
            seq: The sequence.

        Raises:
            Busy: A later admission in the open plan has hit blocks that this sequence is to write.
        """
        lib.kvshm_seq_preempt(self._open, handle_of(seq))

    def finish(self, seq: Seq) -> None:
        """End a sequence for good, but keep its handle until `free`.

        It is like `preempt`, but the ranks find the sequence in `Step.finished`, and any further
        output is dropped. You can still read it, fork it, and call `retain` or `forget`.

        Args:
            seq: The sequence.

        Raises:
            Busy: A later admission in the open plan has hit blocks that this sequence is to write.
        """
        lib.kvshm_seq_finish(self._open, handle_of(seq))

    def free(self, seq: Seq) -> None:
        """Finish a sequence if that is still to do, and make its handle stale.

        Its blocks stay in the prefix cache until they are evicted.

        Args:
            seq: The sequence.

        Raises:
            Busy: A later admission in the open plan has hit blocks that this sequence is to write.
        """
        lib.kvshm_seq_free(self._open, handle_of(seq))

    # ---- Planning ----

    def admit(
        self,
        seq: Seq,
        max_tokens: int = 0xFFFFFFFF,
        *,
        external_tokens: int = 0,
        lookahead_tokens: int = 0,
        reach_tokens: int = 0,
        align: bool = False,
        reserve: bool = False,
        own_load: bool = False,
        loads_state: bool = False,
    ) -> Entry:
        """Give a waiting sequence a row and its cached prefix, and plan its first prefill chunk.

        Args:
            seq: The sequence.
            max_tokens: The most tokens to plan after the cached prefix. The default is as many as
                the step has room for.
            external_tokens: How many leading tokens, including the cached ones, a source outside
                the pool has KV for. They count as computed, so the ranks must load them in this
                step.
            lookahead_tokens: Spare KV slots to allocate after the planned tokens.
            reach_tokens: Without ranks: the length that the step reaches with the engine's own
                drafts. They get slots, but count only after `set_output`.
            align: Plan fewer tokens if that ends the chunk where a Mamba state can be cached.
            reserve: Keep later admissions from taking the blocks that the rest of the prompt needs.
            own_load: The load of `external_tokens` can fail, or outlast the step. The sequence's
                blocks are not cached until `end_load`.
            loads_state: That load brings the Mamba states, so it starts at `lookup_attention`.

        Returns:
            The new entry of the plan. Its `computed_tokens` is the cache hit, or `external_tokens`
            if that is larger.

        Raises:
            NoRoom: Too few blocks or rows are free.
            Wait: A step in flight may free enough blocks or still uses the sequence, or the open
                plan has yet to write a block that the hit needs, or its KV is on its way from the
                store.
            TooLarge: The step has no room for another token, or for the sequence's `data`.
        """
        opts = _slot_opts(
            align,
            reserve,
            own_load,
            loads_state,
            external_tokens=external_tokens,
            lookahead_tokens=lookahead_tokens,
            reach_tokens=reach_tokens,
        )
        entry = ffi.new("struct kvshm_entry *")
        lib.kvshm_seq_admit(
            self._open,
            handle_of(seq),
            unsigned("max_tokens", max_tokens),
            opts,
            entry,
        )
        return read(Entry, entry)

    def count_victims(
        self, seq: Seq, candidates: Iterable[int], max_tokens: int = 0xFFFFFFFF
    ) -> int:
        """Return how many of the last candidates must be preempted for `admit` to find room.

        Args:
            seq: A waiting sequence.
            candidates: Running sequences that may give way, the most expendable last.
            max_tokens: As for `admit`.

        Raises:
            NoRoom: The sequence would not fit even without all of them.
            Wait: Its hit needs a block that the open plan has yet to write.
        """
        handles, n_victims = uint64_array("a sequence", candidates), ffi.new("uint32_t *")
        lib.kvshm_seq_count_victims(
            self._open,
            handle_of(seq),
            unsigned("max_tokens", max_tokens),
            ffi.NULL,
            handles,
            len(handles),
            n_victims,
        )
        return int(n_victims[0])

    def extend(
        self,
        seq: Seq,
        n_tokens: int = 1,
        *,
        draft_tokens: int = 0,
        external_tokens: int = 0,
        lookahead_tokens: int = 0,
        reach_tokens: int = 0,
        align: bool = False,
    ) -> Entry:
        """Plan the next tokens of a running sequence, allocate blocks, and return the new entry.

        For a whole batch, `extend_many` is much faster.

        Args:
            seq: The sequence.
            n_tokens: How many tokens to plan. They are tokens that the sequence already has, or the
                one token that a step in flight is sampling.
            draft_tokens: How many draft tokens to verify after the sequence's last token.
            external_tokens: As for `admit`.
            lookahead_tokens: Spare KV slots to allocate after the planned tokens.
            reach_tokens: As for `admit`.
            align: Plan fewer tokens if that ends the chunk where a Mamba state can be cached.

        Raises:
            NoRoom: Too few blocks are free.
            Wait: A step in flight may free enough blocks, or is verifying this sequence's drafts.
            RowFull: The sequence would exceed the maximum length.
            NeverFits: The sequence would outgrow the whole pool.
            TooLarge: The step is full, or the sequence would exceed its `max_tokens`.
        """
        opts = _slot_opts(
            align,
            external_tokens=external_tokens,
            lookahead_tokens=lookahead_tokens,
            draft_tokens=draft_tokens,
            reach_tokens=reach_tokens,
        )
        lib.kvshm_seq_extend(self._open, handle_of(seq), unsigned("n_tokens", n_tokens), opts)
        plan = self._plan()
        return read(Entry, plan.entries[plan.n_entries - 1])

    def extend_many(
        self,
        seqs: Iterable[int],
        n_tokens: Iterable[int] | None = None,
        *,
        draft_tokens: int = 0,
        lookahead_tokens: int = 0,
        align: bool = False,
    ) -> None:
        """Extend several sequences in one call, in order, and stop at the first refusal.

        Args:
            seqs: The sequences. An `array.array("Q")` is the fastest to pass.
            n_tokens: How many tokens to plan for each sequence. The default is one each.
            draft_tokens: As for `extend`, for each sequence.
            lookahead_tokens: As for `extend`, for each sequence.
            align: As for `extend`, for each sequence.

        Raises:
            Error: Any exception of `extend`. Its `n_done` says how many sequences stay planned.
        """
        handles = uint64_array("a sequence", seqs)
        counts = ffi.NULL if n_tokens is None else uint32_array("a count", n_tokens)
        if n_tokens is not None and len(counts) != len(handles):
            raise Invalid(f"there are {len(counts)} counts for {len(handles)} sequences")
        n_done = ffi.new("uint32_t *")
        try:
            lib.kvshm_seq_extend_many(
                self._open,
                handles,
                counts,
                len(handles),
                _slot_opts(align, lookahead_tokens=lookahead_tokens, draft_tokens=draft_tokens),
                n_done,
            )
        except Error as error:
            error.n_done = n_done[0]
            raise

    def withdraw(self, seq: Seq) -> None:
        """Undo a sequence's admission or extension in the open plan.

        Args:
            seq: The sequence.

        Raises:
            Busy: A later admission in the open plan has hit blocks that this sequence is to write.
        """
        lib.kvshm_seq_withdraw(self._open, handle_of(seq))

    def cancel(self) -> None:
        """Withdraw every sequence from the open plan."""
        lib.kvshm_plan_cancel(self._open)

    def _plan(self) -> CData:
        pointer = lib.kvshm_plan_batch(self._open)
        if not pointer:
            raise Invalid(last_error())
        return pointer

    def plan_batch(self) -> Batch:
        """Return a copy of the open plan."""
        return _read_batch(self._plan(), is_published=False)

    def plan_tokens(self) -> "array[int]":
        """Return the open plan's input token ids in batch order, ready to pass to `publish`.

        A draft, or a token that is still being sampled, appears as `NO_TOKEN`.
        """
        tokens = array("I", bytes(4 * self._plan().n_tokens))
        if tokens:
            lib.kvshm_plan_tokens(self._open, ffi.from_buffer("uint32_t[]", tokens), len(tokens))
        return tokens

    # ---- Under an engine that has its own workers ----

    def set_output(self, seq: Seq, first_token: int, tokens: Iterable[int]) -> None:
        """Tell the true output of a sequence that has `own_keys`, in a group without ranks.

        The tokens replace the ids that its commits gave, and can be more, because drafts were
        accepted. If the sequence is running, all but the last of them count as computed.

        Args:
            seq: The sequence.
            first_token: The position of the first of `tokens`.
            tokens: The token ids.

        Raises:
            Wait: The sequence is in the open plan.
        """
        ids, first = token_array(tokens), unsigned("first_token", first_token)
        lib.kvshm_seq_set_output(self._open, handle_of(seq), first, ids, len(ids))

    def lookup_attention(self, seq: Seq) -> int:
        """Return the hit in whole blocks that a sequence would get if every state were cached.

        Args:
            seq: The sequence.
        """
        n_tokens = ffi.new("uint32_t *")
        lib.kvshm_seq_lookup_attention(self._open, handle_of(seq), n_tokens)
        return int(n_tokens[0])

    def end_load(self, seq: Seq, valid_tokens: int) -> None:
        """End the load of a sequence that was admitted with `own_load`.

        Args:
            seq: The sequence.
            valid_tokens: How many leading tokens have their KV in place. If that is short, the
                sequence goes back to what has arrived, or is preempted.

        Raises:
            Wait: The sequence is in the open plan.
        """
        lib.kvshm_seq_end_load(self._open, handle_of(seq), unsigned("valid_tokens", valid_tokens))

    # ---- Steps in flight ----

    def publish(self, payload: Data = b"") -> None:
        """Send the open plan, which may be empty, to the ranks, and open a new one. It never waits.

        Args:
            payload: Bytes that every rank receives as `Step.payload`.

        Raises:
            Wait: `steps_in_flight` steps are already in flight. The plan stays open.
            TooLarge: The payload exceeds `payload_bytes`. The plan stays open.
        """
        payload = as_bytes(payload)
        lib.kvshm_step_publish(self._open, payload, len(payload))

    def wait(self, timeout: float) -> Batch:
        """Wait until every rank is done with the oldest step in flight, and return that step.

        Args:
            timeout: Seconds to wait.

        Raises:
            StepFailed: A rank has failed the step. The message has its reason. Call `discard`.
        """
        batch = ffi.new("struct kvshm_batch **")
        wait(timeout, lambda ms: lib.kvshm_step_wait(self._open, ms, batch))
        self._awaited = batch[0]
        return _read_batch(self._awaited)

    def reply(self, rank: int | None = None) -> bytes:
        """Return the bytes that a rank passed to `Worker.done` for the oldest step in flight.

        Call it between `wait` and `commit`.

        Args:
            rank: The rank whose reply to return. The default is the first rank of the last
                pipeline stage, which without a pipeline is rank 0.
        """
        data, size = ffi.new("void **"), ffi.new("size_t *")
        c_rank = lib.KVSHM_LAST_STAGE if rank is None else unsigned("rank", rank)
        lib.kvshm_step_reply(self._open, c_rank, data, size)
        return read_bytes(data[0], size[0])

    def commit(self, tokens: Iterable[int] = ()) -> None:
        """Commit the oldest step in flight, and append its sampled tokens to their sequences.

        Args:
            tokens: `Batch.n_samples` token ids, or none to append nothing. Each entry has `1 +
                n_drafts` of them: its accepted drafts, then its sampled token, and then `NO_TOKEN`
                as padding. They are ignored for an entry that does not sample.

        Raises:
            Wait: A rank is not done with the step.
        """
        samples = token_array(tokens)
        lib.kvshm_step_commit(self._open, samples if len(samples) else ffi.NULL, len(samples))

    def committed_batch(self) -> Batch:
        """Return the step that `wait` returned, as its commit has left it.

        Only this copy has `EntryFlag.DROPPED`. Call it after the commit, before the next `publish`.
        """
        committed = lib.kvshm_leader_stats(self._open).committed
        if not self._awaited or self._awaited.step != committed:
            raise Invalid("call committed_batch right after a step's wait and commit")
        return _read_batch(self._awaited)

    def step_ran(self) -> None:
        """For `commits_early`: tell inspectors and recordings that the oldest step has run."""
        lib.kvshm_step_ran(self._open)

    def discard(self, timeout: float) -> None:
        """Wait for the ranks to finish all steps in flight, then drop those and the open plan.

        Their sequences are preempted, and the worker group can continue. After `TimedOut`, repeat
        the call, because the steps can no longer be committed.

        Args:
            timeout: Seconds to wait.
        """
        wait(timeout, lambda ms: lib.kvshm_step_discard(self._open, ms))

    # ---- Messages ----

    def send(self, data: Data, timeout: float, *, wants_reply: bool = False) -> None:
        """Send a message to every rank, in order with the steps.

        A large message is sent in pieces. After `TimedOut`, repeat the call with the same bytes,
        and it continues where it stopped.

        Args:
            data: The message, of up to 1 GiB.
            timeout: Seconds to wait for the ranks to make room by reading.
            wants_reply: Require every rank to answer with `Worker.reply`.
        """
        data = as_bytes(data)
        bits = flags({lib.KVSHM_MESSAGE_WANTS_REPLY: wants_reply})
        wait(timeout, lambda ms: lib.kvshm_message_send(self._open, data, len(data), bits, ms))

    def message_reply(self, rank: int, timeout: float) -> bytes:
        """Wait for a rank's answer to the last message that wanted a reply, and return it.

        Args:
            rank: The rank whose answer to return.
            timeout: Seconds to wait.
        """
        data, size = ffi.new("void **"), ffi.new("size_t *")
        wait(
            timeout,
            lambda ms: lib.kvshm_message_reply(self._open, unsigned("rank", rank), ms, data, size),
        )
        return read_bytes(data[0], size[0])
