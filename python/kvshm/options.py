# SPDX-License-Identifier: Apache-2.0
"""Describing a pool, a model's layers and a sequence's keys. Zero selects the library's default."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from ._library import (
    CData,
    array_of,
    ffi,
    flags,
    lib,
    make,
    read,
    read_list,
    read_records,
    unsigned,
)
from .records import Place

KEEP_ALL: int = lib.KVSHM_KEEP_ALL

# Each maps the boolean fields of a dataclass to the C flags that they set.
_GROUP_FLAGS = {"drafter": lib.KVSHM_GROUP_DRAFTER, "compact": lib.KVSHM_GROUP_COMPACT}
_POOL_FLAGS = {
    "no_caching": lib.KVSHM_POOL_NO_CACHING,
    "overcommit": lib.KVSHM_POOL_OVERCOMMIT,
    "clear_blocks": lib.KVSHM_POOL_CLEAR_BLOCKS,
    "drop_last": lib.KVSHM_POOL_DROP_LAST,
}
_TABLES_FLAGS = {
    "dense": lib.KVSHM_TABLES_DENSE,
    "compressed": lib.KVSHM_TABLES_COMPRESSED,
    "pad_slot_0": lib.KVSHM_TABLES_PAD_SLOT_0,
}


def _values_of(kind: Any, options: object) -> dict[str, Any]:
    """Return the fields that the dataclass `kind` declares, without those of a subclass."""
    return {field.name: getattr(options, field.name) for field in fields(kind)}


def _make_options(struct_name: str, switches: dict[str, int], values: dict[str, Any]) -> CData:
    """Build an options struct from a dataclass's fields, turning the `switches` into its flags."""
    others = {name: value for name, value in values.items() if name not in switches}
    bits = flags({flag: values[name] for name, flag in switches.items()})
    return make(struct_name, flags=bits, **others)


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

    def _to_c(self) -> CData:
        return _make_options("kvshm_group_opts", _GROUP_FLAGS, _values_of(Group, self))

    @classmethod
    def _from_c(cls, opts: CData) -> "Group":
        switches = {name: bool(opts.flags & flag) for name, flag in _GROUP_FLAGS.items()}
        return read(cls, opts, **switches)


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

    def _to_c(self) -> CData:
        values = _values_of(Pool, self)
        values["no_caching"] = not values.pop("caching")
        values["groups"] = array_of([group._to_c() for group in self.groups])
        values["n_groups"] = len(self.groups)
        return _make_options("kvshm_pool_opts", _POOL_FLAGS, values)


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

    def _to_c(self) -> CData:
        return _make_options("kvshm_tables_opts", _TABLES_FLAGS, _values_of(TablesOptions, self))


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

    def _to_c(self) -> CData:
        media = array_of([make("kvshm_media", **Media(*m)._asdict()) for m in self.media])
        values = {**_values_of(Keys, self), "media": media, "n_media": len(self.media)}
        return make("kvshm_key_opts", **values)


@dataclass(frozen=True)
class Layer:
    """struct kvshm_layer_opts. `bytes` are a token's K and V on one rank, or a Mamba state."""

    kind: str
    bytes: int
    span_tokens: int = 0
    drafter: bool = False
    compact: bool = False

    def _to_c(self) -> CData:
        return _make_options("kvshm_layer_opts", _GROUP_FLAGS, _values_of(Layer, self))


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
        "kvshm_layout_opts",
        n_layers=len(layers),
        layers=array_of([layer._to_c() for layer in layers]),
        pool=pool._to_c(),
        free_bytes=ffi.new("uint64_t[]", free) if free else None,
        n_ranks=len(free),
        cp_ranks=cp_ranks,
        cp_interleave=cp_interleave,
        int32_element_bytes=int32_element_bytes,
    )
    pointer = ffi.new("struct kvshm_layout **")
    lib.kvshm_layout_create(opts, pointer)
    layout = pointer[0]
    try:
        sized = layout.pool
        groups = tuple(Group._from_c(group) for group in read_list(sized.groups, sized.n_groups))
        return Layout(
            replace(pool, n_blocks=sized.n_blocks, groups=groups),
            read_records(Place, layout.places, len(layers)),
            layout.bytes,
            layout.block_bytes,
            layout.n_buffers,
        )
    finally:
        lib.kvshm_layout_free(layout)
