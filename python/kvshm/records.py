# SPDX-License-Identifier: Apache-2.0
"""The values that the library returns. All are copies, so they stay valid after later calls."""

import struct
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from itertools import repeat
from typing import Any, NamedTuple, NewType, overload

from ._library import CData, ffi, lib, read_bytes, read_list, read_records

Seq = NewType("Seq", int)
"""The integer handle of a sequence. Using it after the sequence is freed raises `Stale`."""
ALL_TOKENS: int = lib.KVSHM_ALL_TOKENS
"""A value for `valid_tokens` which says that the whole transfer succeeded."""
NO_PLACE: int = lib.KVSHM_NO_PLACE
"""The `Move.place` of a block to which the connector has given no place."""


class EntryFlag(IntFlag):
    """The bits of `Entry.flags`."""

    SAMPLES = lib.KVSHM_ENTRY_SAMPLES
    """The entry reaches the end of its sequence, so the step samples a token for it."""
    PENDING = lib.KVSHM_ENTRY_PENDING
    """The entry's first token was still being sampled when the leader planned it. The rank must use
    the last token that it sampled for this row.
    """
    STARTS = lib.KVSHM_ENTRY_STARTS
    """The entry admits its sequence, so `computed_tokens` counts cached or external tokens."""
    DROPPED = lib.KVSHM_ENTRY_DROPPED
    """The commit dropped the entry's sampled tokens, because its sequence had ended or its load
    came short. Only `Leader.committed_batch` shows it.
    """
    CHECKPOINT = lib.KVSHM_ENTRY_CHECKPOINT
    """The Mamba groups that have `Group.checkpoint_align` also store the state after
    `PoolInfo.checkpoint_of(entry)` tokens. `View.slots` has its block.
    """


class SeqState(IntEnum):
    """The values of `SeqInfo.state`."""

    WAITING = lib.KVSHM_SEQ_WAITING
    """The sequence is new or preempted. It has no row and no blocks."""
    RUNNING = lib.KVSHM_SEQ_RUNNING
    """The sequence is admitted, and has a row and blocks."""
    DRAINING = lib.KVSHM_SEQ_DRAINING
    """The sequence is preempted, but a step in flight still uses its blocks."""


class LoadState(IntEnum):
    """The values of `SeqInfo.load`, which tracks KV that is loaded from outside the pool."""

    NONE = lib.KVSHM_LOAD_NONE
    """No load is in progress."""
    OPEN = lib.KVSHM_LOAD_OPEN
    """A load is in progress. The sequence cannot be extended until the load has ended and its step
    has committed.
    """
    SHORT = lib.KVSHM_LOAD_SHORT
    """The load delivered too few tokens, so the sequence was set back or preempted. Ignore the
    token that its step sampled. Planning the sequence again clears this state.
    """


class Content(IntEnum):
    """The values of `View.content`: what one block of a cache group holds."""

    TOKENS = lib.KVSHM_CONTENT_TOKENS
    """The KV of consecutive tokens of the sequence."""
    STATE = lib.KVSHM_CONTENT_STATE
    """One recurrent state, as in Mamba."""
    ENCODER = lib.KVSHM_CONTENT_ENCODER
    """The KV of consecutive tokens of the encoder's output, for cross-attention."""
    CIRCULAR = lib.KVSHM_CONTENT_CIRCULAR
    """The sequence's latest tokens, in a circular buffer."""


class Finish(IntEnum):
    """The values of `Output.finish`: why a request has ended."""

    NONE = lib.KVSHM_FINISH_NONE
    """The request has not ended."""
    LENGTH = lib.KVSHM_FINISH_LENGTH
    """The request has generated all of its `output_tokens`."""
    STOP = lib.KVSHM_FINISH_STOP
    """The request sampled a stop token, or `NO_TOKEN` was committed for it."""


class Tier(IntEnum):
    """Where KV can be, from the nearest to the farthest."""

    NONE = lib.KVSHM_TIER_NONE
    """Nowhere."""
    POOL = lib.KVSHM_TIER_POOL
    """In the pool, on the device."""
    MEMORY = lib.KVSHM_TIER_MEMORY
    """In the store's shared memory, or in the pool's `host_blocks`."""
    DISK = lib.KVSHM_TIER_DISK
    """On the store's disk."""
    REMOTE = lib.KVSHM_TIER_REMOTE
    """On the store's Valkey or Redis servers."""


class TransferType(IntEnum):
    """The values of `Transfer.type`."""

    LOAD = lib.KVSHM_TRANSFER_LOAD
    """A load whose blocks its own step reads. End it before that step is done."""
    LOAD_ASYNC = lib.KVSHM_TRANSFER_LOAD_ASYNC
    """A load whose sequence computes nothing until it has ended."""
    SAVE = lib.KVSHM_TRANSFER_SAVE
    """A save of blocks that are complete, and no longer change."""


@dataclass(frozen=True, slots=True)
class PoolInfo:
    """The sizes of a reserved pool, with every default filled in."""

    n_blocks: int
    """The number of blocks, including the null block. Size each KV buffer for this many."""
    n_groups: int
    """The number of cache groups."""
    max_seqs: int
    """The number of rows in each block table, which bounds the running sequences."""
    max_seq_tokens: int
    """The longest sequence that fits. A small pool lowers it below `Pool.max_seq_tokens`."""
    max_step_tokens: int
    """The most tokens in one step."""
    steps_in_flight: int
    """The most steps that can be published and not yet committed."""
    hash_tokens: int
    """The number of tokens that each prefix-cache key adds to the key before it."""
    align_tokens: int
    """The length of every prefix-cache hit is a multiple of this many tokens."""
    draft_tokens: int
    """The most draft tokens in one entry."""
    peek_tokens: int
    """How many later tokens the drafter's KV at a position depends on."""
    n_stages: int
    """The number of pipeline stages."""
    checkpoint_margin: int
    """The fewest tokens between a checkpoint and its entry's end."""

    def checkpoint_of(self, entry: "Entry") -> int:
        """Return the length at which an entry stores a Mamba checkpoint, or 0 if it has none.

        Args:
            entry: An entry of a step or a batch.
        """
        limit = entry.computed_tokens + entry.n_tokens - self.checkpoint_margin
        return limit - limit % self.align_tokens if entry.flags & EntryFlag.CHECKPOINT else 0


@dataclass(frozen=True, slots=True)
class Stats:
    """A snapshot of the leader's counters."""

    published: int
    """The number of the newest published step. Steps count from 1."""
    committed: int
    """The number of the newest step that was committed or discarded."""
    wait_step: int
    """The step that the last `Wait` was waiting for, or 0 if it was waiting for a transfer."""
    evictions: int
    """How many cached blocks have been evicted."""
    epoch: int
    """The current weights epoch. See `Leader.set_epoch`."""
    loaded_tokens: int
    """How many tokens finished transfers have loaded into the pool."""
    saved_blocks: int
    """How many blocks finished transfers have saved outside the pool."""
    active_blocks: int
    """Blocks that a sequence, a copy, a transfer or a pin holds."""
    pinned_blocks: int
    """The active blocks that `Leader.retain` has pinned."""
    cached_blocks: int
    """Free blocks whose KV can still be hit."""
    empty_blocks: int
    """Free blocks that hold nothing."""
    min_free_blocks: int
    """The lowest number of free blocks so far."""
    used_rows: int
    """Block-table rows that are in use."""
    open_transfers: int
    """Loads and saves that have not finished."""
    leader_restarts: int
    """How often the leader was replaced. It is above 0 if this leader adopted the worker group."""
    rank_restarts: int
    """How often a rank was replaced."""
    n_ranks: int
    """The number of ranks."""
    blamed_rank: int
    """The rank that the last error about a rank named, or -1."""
    warning: str
    """Why the shared memory is not on the intended NUMA node, or ""."""
    model_id: str
    """The model's identity, or "" if neither the leader nor a rank has stated one."""
    missing_blocks: int
    """How many blocks the last `Leader.admit` lacked, or 0."""
    untold_events: int
    """How many released rows and ended sequences the ranks will learn of in the next step."""
    store_trouble: str
    """Why the pool's store is not in full use, or ""."""
    waits_for_store: int
    """1 if the last `Leader.admit` waits for the store. `Leader.wait_transfer` ends that wait."""


@dataclass(frozen=True, slots=True)
class SeqInfo:
    """A snapshot of one sequence."""

    request_id: int
    """The id that the caller gave the sequence."""
    n_tokens: int
    """The length of the prompt plus the committed output."""
    n_keys: int
    """How many prefix-cache keys it has, one for each `hash_tokens` complete tokens."""
    planned_tokens: int
    """Tokens that will be computed once the open plan and all steps in flight commit."""
    committed_tokens: int
    """Tokens that are computed as of the last committed step."""
    state: int
    """A `SeqState`."""
    row: int
    """Its block-table row. It has no meaning while the sequence is waiting."""
    n_drafts: int
    """How many of the `planned_tokens` are drafts that are not verified yet."""
    load: int
    """A `LoadState`."""


class Entry(NamedTuple):
    """One sequence's part of a step: `n_tokens` tokens from position `computed_tokens` on."""

    row: int
    """The sequence's block-table row."""
    computed_tokens: int
    """How many tokens have KV before this step. At admission, this is the cache hit."""
    n_tokens: int
    """How many tokens this step computes, including drafts."""
    flags: int
    """A combination of `EntryFlag` bits."""
    n_drafts: int
    """How many of the `n_tokens`, the last ones, are drafts."""


def _packing_of(c_type: str) -> struct.Struct:
    """Describe a C struct of unsigned integers to Python's struct module."""
    codes = {"uint16_t": "H", "uint32_t": "I", "uint64_t": "Q"}
    return struct.Struct("".join(codes[part.type.cname] for _, part in ffi.typeof(c_type).fields))


class Entries(Sequence[Entry]):
    """A read-only sequence of the `Entry` tuples of one step, in batch order.

    Entries are unpacked only when they are read. `numpy.asarray(entries)` returns them as a
    structured array with the same field names.
    """

    _PACKED = _packing_of("struct kvshm_entry")

    def __init__(self, pointer: CData, n_entries: int) -> None:
        self._bytes = read_bytes(pointer, n_entries * self._PACKED.size)

    def __len__(self) -> int:
        return len(self._bytes) // self._PACKED.size

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, self._PACKED.iter_unpack(self._bytes))

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | list[Entry]:
        if isinstance(index, slice):
            return list(self)[index]
        offset = range(len(self))[index] * self._PACKED.size
        return Entry._make(self._PACKED.unpack_from(self._bytes, offset))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy

        fields = list(zip(Entry._fields, self._PACKED.format, strict=True))
        return numpy.frombuffer(bytearray(self._bytes), fields)


class Copy(NamedTuple):
    """A whole block that each rank must copy before it runs the step.

    The copies of one step are independent of each other, so they can run in any order.
    """

    group: int
    """The cache group in whose layers the block is copied."""
    row: int
    """The row of the sequence that needs the copy."""
    source: int
    """The id of the block to read."""
    target: int
    """The id of the block to write."""


def read_copies(pointer: CData, n_copies: int) -> list[Copy]:
    """Copy an array of `struct kvshm_copy`, whose field `from` is a keyword in Python."""
    return [Copy(c.group, c.row, getattr(c, "from"), c.to) for c in read_list(pointer, n_copies)]


class Move(NamedTuple):
    """One whole block of a transfer."""

    place: int
    """Where the block is in the connector's store, as `Connector.begin` has said."""
    block: int
    """The block's id in the pool."""
    group: int
    """The cache group in whose layers the block is moved."""
    end_tokens: int
    """The block's key is that of the sequence's first `end_tokens` tokens."""


@dataclass(frozen=True, slots=True)
class Transfer:
    """A load or a save. It holds its blocks until it has ended, even if its sequence is freed."""

    ticket: int
    """The number that `end_transfer` takes."""
    request_id: int
    """The sequence's `request_id`."""
    type: int
    """A `TransferType`."""
    moves: list[Move]
    """Its blocks, by cache group and then by position."""


def read_transfer(transfer: CData, moves: CData) -> Transfer:
    """Copy a `struct kvshm_transfer`, whose own moves start at `moves`."""
    own = read_records(Move, moves, transfer.n_moves)
    return Transfer(transfer.ticket, transfer.request_id, transfer.type, own)


def read_transfers(step: CData) -> list[Transfer]:
    """Copy the transfers of a `struct kvshm_step`, or of a published `struct kvshm_batch`."""
    if not step.n_transfers:
        return []
    transfers = read_list(step.transfers, step.n_transfers)
    return [read_transfer(transfer, step.moves + transfer.first_move) for transfer in transfers]


@dataclass(frozen=True, slots=True)
class Batch:
    """A planned or published step, as the leader sees it."""

    step: int
    """The step's number."""
    entries: Entries
    """One entry for each sequence in the step, in the order of planning."""
    seqs: list[Seq]
    """The sequence of each entry."""
    copies: list[Copy]
    """The blocks that the ranks copy before the step."""
    clears: list[int]
    """The ids of the blocks that the ranks fill with zeros before the step."""
    n_tokens: int
    """The total number of tokens in the entries."""
    n_samples: int
    """How many token ids the step's commit takes: one for each entry and one for each draft."""
    n_transfers: int = 0
    """How many loads and saves it starts. Publish a plan that has any, even without entries."""
    transfers: list[Transfer] = field(default_factory=list)
    """Those loads and saves. The open plan does not list them yet."""


@dataclass(frozen=True, slots=True)
class RowEvent:
    """Tells a rank that a sequence has taken or released a block-table row, or has ended."""

    request_id: int
    """The sequence's `request_id`."""
    row: int
    """The block-table row."""
    computed_tokens: int
    """How many tokens have KV in the row as it is taken or released."""
    parent_row: int
    """For a fork, the row whose blocks it shares, as of the previous step. Otherwise `NO_ROW`."""
    encoder_tokens: int
    """How many encoder tokens to write to cross-attention groups, unless it has a `parent_row`."""


@dataclass(frozen=True, slots=True)
class Step:
    """A published step, as a rank sees it."""

    number: int
    """The step's number. Steps count from 1."""
    entries: Entries
    """One entry for each sequence in the step, in batch order."""
    released: list[RowEvent]
    """The rows that sequences have left. Handle these first, since a row can also be in `started`.
    """
    started: list[RowEvent]
    """The rows that sequences take in this step."""
    copies: list[Copy]
    """The blocks to copy before the model runs."""
    clears: list[int]
    """The ids of the blocks to fill with zeros before the model runs."""
    payload: bytes
    """The bytes that the leader passed to `Leader.publish`."""
    n_tokens: int
    """The total number of tokens in the entries."""
    is_fresh: bool
    """True for the first step after a restart. Its `released` lists every row that was in use."""
    max_query_tokens: int
    """The largest `n_tokens` of any entry."""
    max_key_tokens: int
    """The most tokens that any entry's sequence has after the step, or has in its encoder's output.
    `HostTables.max_key_tokens` has the figure for one cache group.
    """
    started_data: list[bytes]
    """For each of `started`, the `data` that its sequence was created with."""
    finished: list[RowEvent]
    """The sequences that have ended for good. A row that is only in `released` was preempted. A
    sequence that ends while it is preempted has the row `NO_ROW`.
    """
    transfers: list[Transfer] = field(default_factory=list)
    """The loads and saves of the pool's `Connector`. Each needs one `Worker.end_transfer`, even if
    the step fails.
    """


class Hit(NamedTuple):
    """The result of a prefix-cache lookup."""

    n_tokens: int
    """How many leading tokens are cached in every cache group."""
    junction_tokens: int
    """The length of a longer prefix that only some cache groups have, or 0. Ending a prefill chunk
    there lets the other cache groups cache it too.
    """


@dataclass(frozen=True, slots=True)
class Message:
    """A message from `Leader.send`."""

    data: bytes
    """The message's bytes."""
    wants_reply: bool
    """Whether the rank must answer with `Worker.reply`."""


@dataclass(frozen=True, slots=True)
class Output:
    """One generated token of a request, or the end of a request."""

    request_id: int
    """The id that was passed to `Scheduler.submit`, plus `sample`."""
    token: int
    """The token id, or `NO_TOKEN` if the request ended without one."""
    finish: int
    """A `Finish`. Once it is not `NONE`, the request's handle lasts until the next commit."""
    prompt_tokens: int
    """The length of the request's prompt."""
    hit_tokens: int
    """How many prompt tokens were cached when the request was first admitted."""
    index: int = 0
    """The token's place among those that were passed to `Scheduler.commit`. Use it to find what
    else the ranks replied for the token, such as its log-probability.
    """
    sample: int = 0
    """Which of the samples of `Scheduler.submit_samples` this is, from 0 on."""


_OUTPUT_PACKED = _packing_of("struct kvshm_output")
_OUTPUT_SETTERS = [getattr(Output, name).__set__ for name in Output.__match_args__]


def read_outputs(pointer: CData, n_outputs: int) -> list[Output]:
    """Copy an array of `struct kvshm_output`.

    A frozen dataclass's constructor is slow. Filling one field of all the objects at a time runs no
    Python code for each object.
    """
    outputs: list[Output] = list(map(object.__new__, repeat(Output, n_outputs)))
    rows = _OUTPUT_PACKED.iter_unpack(read_bytes(pointer, n_outputs * _OUTPUT_PACKED.size))
    for set_field, column in zip(_OUTPUT_SETTERS, zip(*rows, strict=True), strict=False):
        deque(map(set_field, outputs, column), maxlen=0)
    return outputs


@dataclass(frozen=True, slots=True)
class SchedStats:
    """A snapshot of the scheduler's counters."""

    preemptions: int
    """How often a request has been preempted."""
    waiting_tokens: int
    """The total length of the waiting requests' prompts."""
    n_waiting: int
    """The number of waiting requests."""
    n_running: int
    """The number of running requests."""
    overtakes: int
    """How many were admitted out of the order of arrival, for a longer hit."""


@dataclass(frozen=True, slots=True)
class Place:
    """Where one layer's KV lies in the single allocation that each rank makes.

    Block `i` of the layer starts at byte `offset + i * page_stride`.
    """

    offset: int
    """The byte offset of block 0. It is a multiple of 256."""
    page_stride: int
    """Bytes from one block to the next. It can include padding."""
    group: int
    """The index of the cache group whose block table the layer uses."""
    buffer: int
    """The index of its buffer. Layers of different cache groups can share one buffer."""
    n_blocks: int
    """The number of blocks: the pool's, or a compact cache group's own."""
    block_tokens: int
    """The number of tokens in one block."""
