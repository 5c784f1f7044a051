# SPDX-License-Identifier: Apache-2.0
"""The leader: it owns the group and its cache, and plans, publishes and commits steps."""

from array import array
from collections.abc import Iterable
from types import TracebackType

from ._library import (
    CData,
    Data,
    Handle,
    ffi,
    flags,
    last_error,
    lib,
    make,
    read,
    read_bytes,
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
from .options import Keys, Pool
from .records import Batch, Entries, Entry, Hit, PoolInfo, Seq, SeqInfo, Stats, read_copies

KEY_BYTES: int = lib.KVSHM_KEY_BYTES


def _read_batch(batch: CData) -> Batch:
    return Batch(
        batch.step,
        Entries(batch.entries, batch.n_entries),
        read_list(batch.seqs, batch.n_entries),
        read_copies(batch.copies, batch.n_copies),
        read_list(batch.clears, batch.n_clears),
        batch.n_tokens,
        batch.n_samples,
    )


def _slot_opts(align: bool, external: int, lookahead: int, drafts: int = 0) -> CData:
    """A reference to them, or NULL for the defaults, which is the quick way in both languages."""
    if not (align or external or lookahead or drafts):
        return ffi.NULL
    return make(
        "kvshm_slot_opts",
        flags=flags({lib.KVSHM_SLOT_ALIGN: align}),
        external_tokens=external,
        lookahead_tokens=lookahead,
        draft_tokens=drafts,
    )


def handle_of(seq: Seq) -> int:
    return unsigned("the sequence", seq, 64)


def _is_failure(error: BaseException | None) -> bool:
    """Ctrl-C, a cancelled task and sys.exit(0) are ways to stop on purpose."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return isinstance(error, Exception)


class Leader(Handle):
    """A group, as by kvshm_leader_create(3). With n_ranks=0, steps commit on the caller's word.

    Each method is the C function of the same name, and timeouts are in seconds.

    close() and the end of a `with` block end the group. If the block ends with an error, or the
    object is dropped without being closed, it is abandoned instead: a group that can be restarted
    then keeps its ranks and its cache, unless this process goes on to exit with status 0.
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
    ) -> None:
        super().__init__("kvshm_leader")
        # A scheduler must be closed before its leader. Weak references to the Scheduler objects
        # would not do, because the garbage collector clears them before it calls __del__.
        self._scheduler_cells: set[CData] = set()
        opts = make(
            "kvshm_leader_opts",
            flags=flags(
                {lib.KVSHM_LEADER_NO_RANKS: n_ranks == 0, lib.KVSHM_LEADER_REPLACE: replace}
            ),
            n_ranks=n_ranks or 0,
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
            pool=pool._to_c() if pool else None,
        )
        lib.kvshm_leader_create(opts, self._cell)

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
        self._end(self._abandon)

    def hand_over(self) -> None:
        """Leave the group to a successor. Its scheduler is closed, even if the call is refused."""
        pointer = self._open
        self._close_schedulers()
        lib.kvshm_leader_hand_over(pointer)
        self._cell[0] = ffi.NULL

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

    # ---- The group ----

    @property
    def name(self) -> str:
        return read_text(lib.kvshm_leader_name(self._open))

    @property
    def pool(self) -> PoolInfo:
        pointer = lib.kvshm_leader_pool(self._open)
        if not pointer:
            raise Invalid(last_error())
        return read(PoolInfo, pointer)

    def stats(self) -> Stats:
        return read(Stats, lib.kvshm_leader_stats(self._open))

    def wait_ranks(self, timeout: float) -> None:
        wait(timeout, lambda ms: lib.kvshm_leader_wait_ranks(self._open, ms))

    def reserve(self, pool: Pool) -> None:
        lib.kvshm_leader_reserve(self._open, pool._to_c())

    def reset(self) -> None:
        lib.kvshm_leader_reset(self._open)

    def set_model(self, model_id: str) -> None:
        lib.kvshm_leader_set_model(self._open, text("model_id", model_id))

    def set_epoch(self, epoch: int) -> None:
        lib.kvshm_leader_set_epoch(self._open, unsigned("epoch", epoch, 64))

    def wait_transfer(self, timeout: float) -> None:
        wait(timeout, lambda ms: lib.kvshm_transfer_wait(self._open, ms))

    def audit(self) -> None:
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
    ) -> Seq:
        """With a parent it is a fork, whose prompt is its first parent_tokens and then `tokens`."""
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
        )
        seq = ffi.new("kvshm_seq *")
        lib.kvshm_seq_create(self._open, opts, seq)
        return Seq(seq[0])

    def _info(self, seq: Seq) -> CData:
        info = ffi.new("struct kvshm_seq_info **")
        lib.kvshm_seq_get(self._open, handle_of(seq), info)
        return info[0]

    def get(self, seq: Seq) -> SeqInfo:
        return read(SeqInfo, self._info(seq))

    def tokens(self, seq: Seq) -> list[int]:
        info = self._info(seq)
        return read_list(info.tokens, info.n_tokens)

    def keys(self, seq: Seq) -> list[bytes]:
        info = self._info(seq)
        keys = read_bytes(info.keys, info.n_keys * KEY_BYTES)
        return [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]

    def blocks(self, seq: Seq, group: int = 0, start: int = 0) -> list[int]:
        """Those from cell `start` on."""
        ids = ffi.new("int32_t **")
        n_ids = ffi.new("uint32_t *")
        lib.kvshm_seq_blocks(self._open, handle_of(seq), unsigned("group", group), ids, n_ids)
        start = unsigned("start", start)
        return read_list(ids[0] + start, n_ids[0] - start)

    def lookup(self, seq: Seq) -> Hit:
        hit, junction = ffi.new("uint32_t *"), ffi.new("uint32_t *")
        lib.kvshm_seq_lookup(self._open, handle_of(seq), hit, junction)
        return Hit(hit[0], junction[0])

    def add_keys(self, seq: Seq, digests: Iterable[bytes]) -> None:
        digests = list(digests)
        if set(map(len, digests)) - {KEY_BYTES}:
            raise Invalid(f"a digest must have {KEY_BYTES} bytes")
        lib.kvshm_seq_add_keys(self._open, handle_of(seq), b"".join(digests), len(digests))

    def truncate(self, seq: Seq, n_kept: int, tokens: Iterable[int] = ()) -> None:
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
        """Returns the count of blocks."""
        opts = make(
            "kvshm_retain_opts",
            flags=flags({lib.KVSHM_RETAIN_PIN: pin, lib.KVSHM_RETAIN_END: end}),
            first_token=first_token,
            n_tokens=n_tokens,
            level=level,
            expiry_ms=expiry_ms,
        )
        n_blocks = ffi.new("uint32_t *")
        lib.kvshm_seq_retain(self._open, handle_of(seq), opts, n_blocks)
        return int(n_blocks[0])

    def forget(self, seq: Seq, first_token: int = 0) -> int:
        """Returns the count of blocks."""
        n_blocks = ffi.new("uint32_t *")
        lib.kvshm_seq_forget(
            self._open, handle_of(seq), unsigned("first_token", first_token), n_blocks
        )
        return int(n_blocks[0])

    def preempt(self, seq: Seq) -> None:
        lib.kvshm_seq_preempt(self._open, handle_of(seq))

    def free(self, seq: Seq) -> None:
        lib.kvshm_seq_free(self._open, handle_of(seq))

    # ---- Planning ----

    def admit(
        self,
        seq: Seq,
        max_tokens: int = 0xFFFFFFFF,
        *,
        external_tokens: int = 0,
        lookahead_tokens: int = 0,
        align: bool = False,
    ) -> Entry:
        opts = _slot_opts(align, external_tokens, lookahead_tokens)
        entry = ffi.new("struct kvshm_entry *")
        lib.kvshm_seq_admit(
            self._open,
            handle_of(seq),
            unsigned("max_tokens", max_tokens),
            opts,
            entry,
        )
        return read(Entry, entry)

    def extend(
        self,
        seq: Seq,
        n_tokens: int = 1,
        *,
        draft_tokens: int = 0,
        external_tokens: int = 0,
        lookahead_tokens: int = 0,
        align: bool = False,
    ) -> Entry:
        """For a whole batch, extend_many takes a small part of the time."""
        opts = _slot_opts(align, external_tokens, lookahead_tokens, draft_tokens)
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
        """By one token each, without n_tokens. A refusal's n_done says how many stay planned."""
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
                _slot_opts(align, 0, lookahead_tokens, draft_tokens),
                n_done,
            )
        except Error as error:
            error.n_done = n_done[0]
            raise

    def withdraw(self, seq: Seq) -> None:
        lib.kvshm_seq_withdraw(self._open, handle_of(seq))

    def cancel(self) -> None:
        lib.kvshm_plan_cancel(self._open)

    def _plan(self) -> CData:
        pointer = lib.kvshm_plan_batch(self._open)
        if not pointer:
            raise Invalid(last_error())
        return pointer

    def plan_batch(self) -> Batch:
        return _read_batch(self._plan())

    def plan_tokens(self) -> "array[int]":
        """Ready to be a payload."""
        tokens = array("I", bytes(4 * self._plan().n_tokens))
        if tokens:
            lib.kvshm_plan_tokens(self._open, ffi.from_buffer("uint32_t[]", tokens), len(tokens))
        return tokens

    # ---- Steps in flight ----

    def publish(self, payload: Data = b"") -> None:
        payload = bytes(memoryview(payload))
        lib.kvshm_step_publish(self._open, payload, len(payload))

    def wait(self, timeout: float) -> Batch:
        batch = ffi.new("struct kvshm_batch **")
        wait(timeout, lambda ms: lib.kvshm_step_wait(self._open, ms, batch))
        return _read_batch(batch[0])

    def reply(self, rank: int = 0) -> bytes:
        data, size = ffi.new("void **"), ffi.new("size_t *")
        lib.kvshm_step_reply(self._open, unsigned("rank", rank), data, size)
        return read_bytes(data[0], size[0])

    def commit(self, tokens: Iterable[int] = ()) -> None:
        """tokens has the batch's n_samples ids, with NO_TOKEN where there is none; or is empty."""
        samples = token_array(tokens)
        lib.kvshm_step_commit(self._open, samples if len(samples) else ffi.NULL, len(samples))

    def discard(self, timeout: float) -> None:
        wait(timeout, lambda ms: lib.kvshm_step_discard(self._open, ms))

    # ---- Messages ----

    def send(self, data: Data, timeout: float, *, wants_reply: bool = False) -> None:
        data = bytes(memoryview(data))
        bits = flags({lib.KVSHM_MESSAGE_WANTS_REPLY: wants_reply})
        wait(timeout, lambda ms: lib.kvshm_message_send(self._open, data, len(data), bits, ms))

    def message_reply(self, rank: int, timeout: float) -> bytes:
        data, size = ffi.new("void **"), ffi.new("size_t *")
        wait(
            timeout,
            lambda ms: lib.kvshm_message_reply(self._open, unsigned("rank", rank), ms, data, size),
        )
        return read_bytes(data[0], size[0])
