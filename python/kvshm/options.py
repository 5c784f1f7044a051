# SPDX-License-Identifier: Apache-2.0
"""Describing a pool, a model's layers and a sequence's keys. Zero selects the library's default."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from . import _structs as c
from ._library import array_of, lib, make, read, unsigned
from .records import Place

KEEP_ALL = 0xFFFFFFFF


def flags(*bits: bool) -> int:
    """The C flags, given from the lowest bit up."""
    return sum(1 << place for place, is_set in enumerate(bits) if is_set)


@dataclass(frozen=True)
class Group:
    """struct kvshm_group_opts: layers of one kind that share a block table."""

    kind: str = "full"
    span_tokens: int = 0
    block_tokens: int = 0
    kernel_block_tokens: int = 0
    cp_ranks: int = 0
    cp_interleave: int = 0
    int32_stride: int = 0
    drafter: bool = False
    compact: bool = False

    def _to_c(self) -> c.GroupOpts:
        values = dict(vars(self))
        return make(
            c.GroupOpts, flags=flags(values.pop("drafter"), values.pop("compact")), **values
        )

    @classmethod
    def _from_c(cls, opts: c.GroupOpts) -> "Group":
        return cls(
            opts.kind.decode(),
            opts.span_tokens,
            opts.block_tokens,
            opts.kernel_block_tokens,
            opts.cp_ranks,
            opts.cp_interleave,
            opts.int32_stride,
            drafter=bool(opts.flags & 1),
            compact=bool(opts.flags & 2),
        )


@dataclass(frozen=True, kw_only=True)
class Pool:
    """struct kvshm_pool_opts."""

    max_seq_tokens: int
    n_blocks: int = 0
    block_tokens: int = 0
    max_seqs: int = 0
    max_step_tokens: int = 0
    groups: Sequence[Group] = ()
    eviction: str | None = None
    watermark: float = 0.0
    hash_tokens: int = 0
    keep_every_tokens: int = 0
    draft_tokens: int = 0
    peek_tokens: int = 0
    event_slots: int = 0
    host_blocks: int = 0
    max_pinned_blocks: int = 0
    caching: bool = True
    overcommit: bool = False
    clear_blocks: bool = False
    drop_last: bool = False

    def _to_c(self) -> c.PoolOpts:
        values = dict(vars(self))
        switches = [values.pop(name) for name in ("overcommit", "clear_blocks", "drop_last")]
        values["flags"] = flags(not values.pop("caching"), *switches)
        values["groups"] = array_of(c.GroupOpts, [group._to_c() for group in self.groups])
        return make(c.PoolOpts, n_groups=len(self.groups), **values)


@dataclass(frozen=True, kw_only=True)
class TablesOptions:
    """struct kvshm_tables_opts."""

    dense: bool = False
    compressed: bool = False
    pad_slot_0: bool = False
    id_bytes: int = 0
    length_bytes: int = 0
    pad_block: int = 0
    pad_length: int = 0

    def _to_c(self) -> c.TablesOpts:
        values = dict(vars(self))
        switches = [values.pop(name) for name in ("dense", "compressed", "pad_slot_0")]
        return make(c.TablesOpts, flags=flags(*switches), **values)


class Media(NamedTuple):
    """Prompt tokens that stand for an image, a sound or the like, and the digest of its content."""

    first_token: int
    n_tokens: int
    id: str


@dataclass(frozen=True, kw_only=True)
class Keys:
    """struct kvshm_key_opts: what a sequence's KV depends on besides its tokens."""

    salt: str | None = None
    adapter: str | None = None
    adapter_version: int = 0
    media: Sequence[Media] = ()

    def _to_c(self) -> "ctypes._Pointer[c.KeyOpts]":
        media = array_of(c.Media, [make(c.Media, **Media(*m)._asdict()) for m in self.media])
        values = {**vars(self), "media": media, "n_media": len(self.media)}
        return ctypes.pointer(make(c.KeyOpts, **values))


@dataclass(frozen=True)
class Layer:
    """struct kvshm_layer_opts. `bytes` are a token's K and V on one rank, or a Mamba state."""

    kind: str
    bytes: int
    span_tokens: int = 0
    drafter: bool = False
    compact: bool = False

    def _to_c(self) -> c.LayerOpts:
        values = dict(vars(self))
        return make(
            c.LayerOpts, flags=flags(values.pop("drafter"), values.pop("compact")), **values
        )


@dataclass(frozen=True, slots=True)
class Layout:
    pool: Pool
    places: list[Place]
    bytes: int
    block_bytes: int
    n_buffers: int


def lay_out(
    layers: Sequence[Layer],
    pool: Pool,
    free_bytes: Sequence[int] = (),
    *,
    cp_ranks: int = 0,
    cp_interleave: int = 0,
    int32_element_bytes: int = 0,
) -> Layout:
    """Sort layers into groups, place them, and size the pool for the rank with the least room."""
    free = [unsigned("free_bytes", value, 64) for value in free_bytes]
    opts = make(
        c.LayoutOpts,
        n_layers=len(layers),
        layers=array_of(c.LayerOpts, [layer._to_c() for layer in layers]),
        pool=ctypes.pointer(pool._to_c()),
        free_bytes=(ctypes.c_uint64 * len(free))(*free) if free else None,
        n_ranks=len(free),
        cp_ranks=cp_ranks,
        cp_interleave=cp_interleave,
        int32_element_bytes=int32_element_bytes,
    )
    pointer = ctypes.POINTER(c.Layout)()
    lib.kvshm_layout_create(ctypes.byref(opts), ctypes.byref(pointer))
    try:
        layout = pointer.contents
        sized = layout.pool.contents
        groups = tuple(Group._from_c(group) for group in sized.groups[: sized.n_groups])
        return Layout(
            replace(pool, n_blocks=sized.n_blocks, groups=groups),
            [read(Place, place) for place in layout.places[: len(layers)]],
            layout.bytes,
            layout.block_bytes,
            layout.n_buffers,
        )
    finally:
        lib.kvshm_layout_free(pointer)
