# SPDX-License-Identifier: Apache-2.0
"""What the library reports. All are copies; the C headers explain the fields of the same names."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple, NewType, overload

from ._library import CData, ffi, lib, read_bytes, read_list

Seq = NewType("Seq", int)


class EntryFlag(IntFlag):
    SAMPLES = lib.KVSHM_ENTRY_SAMPLES
    PENDING = lib.KVSHM_ENTRY_PENDING
    STARTS = lib.KVSHM_ENTRY_STARTS


class SeqState(IntEnum):
    WAITING = lib.KVSHM_SEQ_WAITING
    RUNNING = lib.KVSHM_SEQ_RUNNING
    DRAINING = lib.KVSHM_SEQ_DRAINING


class LoadState(IntEnum):
    NONE = lib.KVSHM_LOAD_NONE
    OPEN = lib.KVSHM_LOAD_OPEN
    SHORT = lib.KVSHM_LOAD_SHORT


class Content(IntEnum):
    TOKENS = lib.KVSHM_CONTENT_TOKENS
    STATE = lib.KVSHM_CONTENT_STATE
    ENCODER = lib.KVSHM_CONTENT_ENCODER


class Finish(IntEnum):
    NONE = lib.KVSHM_FINISH_NONE
    LENGTH = lib.KVSHM_FINISH_LENGTH
    STOP = lib.KVSHM_FINISH_STOP


@dataclass(frozen=True, slots=True)
class PoolInfo:
    n_blocks: int
    n_groups: int
    max_seqs: int
    max_seq_tokens: int
    max_step_tokens: int
    steps_in_flight: int
    hash_tokens: int
    align_tokens: int
    draft_tokens: int
    peek_tokens: int


@dataclass(frozen=True, slots=True)
class Stats:
    published: int
    committed: int
    wait_step: int
    evictions: int
    epoch: int
    loaded_tokens: int
    saved_blocks: int
    active_blocks: int
    pinned_blocks: int
    cached_blocks: int
    empty_blocks: int
    min_free_blocks: int
    used_rows: int
    open_transfers: int
    leader_restarts: int
    rank_restarts: int
    n_ranks: int
    blamed_rank: int
    warning: str
    model_id: str


@dataclass(frozen=True, slots=True)
class SeqInfo:
    request_id: int
    n_tokens: int
    n_keys: int
    planned_tokens: int
    committed_tokens: int
    state: int
    row: int
    n_drafts: int
    load: int


class Entry(NamedTuple):
    row: int
    computed_tokens: int
    n_tokens: int
    flags: int
    n_drafts: int


def _packing_of(c_type: str) -> struct.Struct:
    """Describe a C struct of unsigned integers to Python's struct module."""
    codes = {"uint16_t": "H", "uint32_t": "I"}
    return struct.Struct("".join(codes[field.type.cname] for _, field in ffi.typeof(c_type).fields))


class Entries(Sequence[Entry]):
    """A batch's entries, unpacked only when asked for. numpy.asarray() gives them as records."""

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
    group: int
    row: int
    source: int
    target: int


def read_copies(pointer: CData, n_copies: int) -> list[Copy]:
    return [Copy(c.group, c.row, getattr(c, "from"), c.to) for c in read_list(pointer, n_copies)]


@dataclass(frozen=True, slots=True)
class Batch:
    step: int
    entries: Entries
    seqs: list[Seq]
    copies: list[Copy]
    clears: list[int]
    n_tokens: int
    n_samples: int


@dataclass(frozen=True, slots=True)
class RowEvent:
    request_id: int
    row: int
    computed_tokens: int
    parent_row: int
    encoder_tokens: int


@dataclass(frozen=True, slots=True)
class Step:
    number: int
    entries: Entries
    released: list[RowEvent]
    started: list[RowEvent]
    copies: list[Copy]
    clears: list[int]
    payload: bytes
    n_tokens: int
    is_fresh: bool
    max_query_tokens: int
    max_key_tokens: int


class Hit(NamedTuple):
    n_tokens: int
    junction_tokens: int


@dataclass(frozen=True, slots=True)
class Message:
    data: bytes
    wants_reply: bool


@dataclass(frozen=True, slots=True)
class Output:
    request_id: int
    token: int
    finish: int
    prompt_tokens: int
    hit_tokens: int


@dataclass(frozen=True, slots=True)
class SchedStats:
    preemptions: int
    waiting_tokens: int
    n_waiting: int
    n_running: int


@dataclass(frozen=True, slots=True)
class Place:
    offset: int
    page_stride: int
    group: int
    buffer: int
    n_blocks: int
    block_tokens: int
