# SPDX-License-Identifier: Apache-2.0
"""Options that describe a pool, a model's layers, a rank's tables and how a sequence is cached."""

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
from .connector import Connector
from .records import Place

KEEP_ALL: int = lib.KVSHM_KEEP_ALL
"""A value for `Pool.keep_every_tokens` that caches windows and states wherever a hit can end."""

# Each maps the boolean fields of a dataclass to the C flags that they set.
_GROUP_FLAGS = {
    "drafter": lib.KVSHM_GROUP_DRAFTER,
    "compact": lib.KVSHM_GROUP_COMPACT,
    "replicated": lib.KVSHM_GROUP_REPLICATED,
}
_POOL_FLAGS = {
    "no_caching": lib.KVSHM_POOL_NO_CACHING,
    "overcommit": lib.KVSHM_POOL_OVERCOMMIT,
    "clear_blocks": lib.KVSHM_POOL_CLEAR_BLOCKS,
    "drop_last": lib.KVSHM_POOL_DROP_LAST,
}
_RETAIN_FLAGS = {"pin": lib.KVSHM_RETAIN_PIN, "end": lib.KVSHM_RETAIN_END}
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


def _read_switches(switches: dict[str, int], opts: CData) -> dict[str, bool]:
    """Turn an options struct's flags back into a dataclass's boolean fields."""
    return {name: bool(opts.flags & flag) for name, flag in switches.items()}


@dataclass(frozen=True)
class Group:
    """A cache group: layers of one kind that share a block table."""

    kind: str = "full"
    """"full" (also for MLA), "window", "chunked", "compressed", "mamba", "circular" or "cross"."""
    span_tokens: int = 0
    """The size of the sliding window or attention chunk; the number of tokens that are compressed
    into one slot, also for a circular buffer; or the longest encoder output.
    """
    block_tokens: int = 0
    """Tokens in one block on one rank. The default is `Pool.block_tokens`."""
    kernel_block_tokens: int = 0
    """If set, the ranks' tables split each block into blocks of this many tokens."""
    cp_ranks: int = 0
    """For context parallelism, the number of ranks that divide a sequence's tokens."""
    cp_interleave: int = 0
    """How many consecutive tokens each of those ranks stores in turn. The default is 1."""
    int32_stride: int = 0
    """Set this if a kernel multiplies block ids by this number in 32 bits. A pool that would
    overflow the product is then refused.
    """
    drafter: bool = False
    """The cache group has the drafter's layers. `Pool.drop_last` then applies only to such groups.
    """
    compact: bool = False
    """For a circular buffer, or Mamba without caching: use block ids apart from the pool's."""
    replicated: bool = False
    """Every rank of a stage has the same KV, as with MLA, so a shared store keeps it once."""
    checkpoint_align: int = 0
    """For Mamba: a step can also store the state at a multiple of this many tokens from its entry's
    start. See `EntryFlag.CHECKPOINT`. By default it stores only the state at the entry's end.
    """
    stages: int = 0
    """Bit `s` is set if pipeline stage `s` has layers in the group. By default all stages have."""

    def _to_c(self) -> CData:
        return _make_options("kvshm_group_opts", _GROUP_FLAGS, _values_of(Group, self))

    @classmethod
    def _from_c(cls, opts: CData) -> "Group":
        return read(cls, opts, **_read_switches(_GROUP_FLAGS, opts))


@dataclass(frozen=True, kw_only=True)
class Pool:
    """The options of a block pool and its prefix cache."""

    max_seq_tokens: int
    """The model's maximum sequence length."""
    n_blocks: int = 0
    """The number of blocks, including the null block. The default is the lowest capacity that a
    rank has passed to `Worker.report`.
    """
    block_tokens: int = 0
    """Tokens in one block. The default is 16."""
    max_seqs: int = 0
    """The most sequences that can run at once. The default is 256."""
    max_step_tokens: int = 0
    """The most tokens in one step. The default is 8192."""
    groups: Sequence[Group] = ()
    """The cache groups. The default is one group of full attention."""
    eviction: str | None = None
    """The eviction policy: "adaptive", the default, or "lru", which decides as vLLM does."""
    watermark: float = 0.0
    """The fraction of the pool that an admission must leave free for running sequences."""
    hash_tokens: int = 0
    """How many tokens each prefix-cache key adds. The default is the greatest common divisor of the
    block sizes.
    """
    keep_every_tokens: int = 0
    """Also cache sliding windows and Mamba states at every multiple of this many tokens. It must be
    a multiple of all block sizes, or `KEEP_ALL`. By default they are cached where a later
    request is likely to resume.
    """
    draft_tokens: int = 0
    """The most draft tokens in one entry, for speculative decoding."""
    peek_tokens: int = 0
    """How many later tokens the drafter's KV at a position depends on. It is 1 for EAGLE."""
    event_slots: int = 0
    """How many recent KV events to keep for `kvshm events`. The default is none."""
    host_blocks: int = 0
    """The size in blocks of a second cache tier in host memory. See `Worker.register`."""
    max_pinned_blocks: int = 0
    """The most blocks that `Leader.retain` may pin. The default is none."""
    caching: bool = True
    """Whether prefix caching is on."""
    overcommit: bool = False
    """Admit a sequence once its first chunk fits, even if its whole prompt does not."""
    clear_blocks: bool = False
    """List every new attention block in `Step.clears`. Mamba or a circular buffer implies this."""
    drop_last: bool = False
    """Leave the last block out of each hit, instead of hashing `peek_tokens` into the keys."""
    store: str | None = None
    """The name of a shared store, in place of `host_blocks`. It needs a `kv_format`, a `model_id`
    and `Worker.register`.
    """
    kv_format: str | None = None
    """For `store`, a text that names the element type and the order in a page, as "bf16 NHD"."""
    store_timeout_ms: int = 0
    """The longest that a request waits for the store's disk or remote. The default is 5 s."""
    layout_digest: int = 0
    """A digest of where each layer is, from `lay_out`. Pools that differ in it share no KV."""
    connector: Connector | None = None
    """Loads and saves blocks in a store of your own. The leader keeps it alive."""

    def _to_c(self, connector: CData = None) -> CData:
        """Only a leader can make the `struct kvshm_connector *`, since it must outlive the pool."""
        values = _values_of(Pool, self)
        values["connector"] = connector
        values["no_caching"] = not values.pop("caching")
        values["groups"] = array_of([group._to_c() for group in self.groups])
        values["n_groups"] = len(self.groups)
        return _make_options("kvshm_pool_opts", _POOL_FLAGS, values)


@dataclass(frozen=True, kw_only=True)
class TablesOptions:
    """Asks for block tables in batch order, in the layouts that attention kernels take."""

    dense: bool = False
    """Provide `Tables.dense`, the layout of FlashAttention."""
    compressed: bool = False
    """Provide `Tables.indptr`, `indices` and `last_lengths`, the layout of FlashInfer."""
    pad_slot_0: bool = False
    """Pad `View.slots` with 0 instead of `NO_SLOT`."""
    id_bytes: int = 0
    """The size of a block id in bytes: 4, the default, or 8."""
    length_bytes: int = 0
    """The size of a length or an offset in bytes: 4, the default, or 8."""
    pad_block: int = 0
    """The block id in unused cells. The default is `NULL_BLOCK`."""
    pad_length: int = 0
    """The length of the unused sequences after the batch: 0, or 1 if a kernel needs that."""

    def _to_c(self) -> CData:
        return _make_options("kvshm_tables_opts", _TABLES_FLAGS, _values_of(TablesOptions, self))


class Media(NamedTuple):
    """A range of prompt tokens that are placeholders for an image, audio or other input."""

    first_token: int
    """The position of the first placeholder."""
    n_tokens: int
    """The number of placeholders."""
    id: str
    """A text that identifies the content, such as a full cryptographic digest in hex."""


@dataclass(frozen=True, kw_only=True)
class Keys:
    """What a sequence's KV depends on besides its tokens. It hits only blocks that agree in all."""

    salt: str | None = None
    """A cache salt, which keeps one tenant's prefixes apart from those of others."""
    adapter: str | None = None
    """The name of the adapter, such as a LoRA, that the sequence runs with."""
    adapter_version: int = 0
    """Raise this when different weights are loaded under the same adapter name."""
    media: Sequence[Media] = ()
    """The prompt's multimodal inputs, in order and not overlapping."""
    encoder_id: str | None = None
    """Identifies the encoder's input, as `Media.id` does an image. With prefix caching, a sequence
    that has `encoder_tokens` needs it.
    """

    def _to_c(self) -> CData:
        media = array_of([make("kvshm_media", **Media(*m)._asdict()) for m in self.media])
        values = {**_values_of(Keys, self), "media": media, "n_media": len(self.media)}
        return make("kvshm_key_opts", **values)


@dataclass(frozen=True, kw_only=True)
class Retention:
    """How `Scheduler.submit` protects a finished request's blocks. See `Leader.retain`."""

    first_token: int = 0
    """The position at which the protected range begins."""
    n_tokens: int = 0
    """The length of the range. The default is the rest of the sequence."""
    level: int = 0
    """The priority, from 1, the default, to 8. Higher levels are evicted later."""
    expiry_ms: int = 0
    """Milliseconds until the protection ends. The default is 5 minutes, or never for a pin."""
    pin: bool = False
    """Keep the blocks from being evicted at all. If too many would be pinned, they get `level`."""
    end: bool = False
    """Remove all protection from the range instead."""

    def _to_c(self) -> CData:
        return _make_options("kvshm_retain_opts", _RETAIN_FLAGS, _values_of(Retention, self))


@dataclass(frozen=True)
class Layer:
    """One layer of a model, as an input to `lay_out`."""

    kind: str
    """The kind of attention or state, as in `Group.kind`."""
    bytes: int
    """The size on one rank of one slot's K and V together, or of a whole Mamba state."""
    span_tokens: int = 0
    """As `Group.span_tokens`."""
    drafter: bool = False
    """The layer belongs to the drafter. See `Group.drafter`."""
    compact: bool = False
    """The layer belongs in a compact cache group. See `Group.compact`."""
    replicated: bool = False
    """Every rank has the same KV of this layer. See `Group.replicated`."""
    source: int | None = None
    """If the layer has no KV of its own, the index of the earlier layer whose KV it reads."""
    block_tokens: int = 0
    """The block size, if the layer's kernel takes only one. By default the layout chooses."""
    checkpoint_align: int = 0
    """As `Group.checkpoint_align`."""
    stage: int = 0
    """The layer's pipeline stage."""

    def _to_c(self) -> CData:
        values = _values_of(Layer, self) | {"source": None}  # It points into the layers' array.
        return _make_options("kvshm_layer_opts", _GROUP_FLAGS, values)

    @classmethod
    def _from_c(cls, opts: CData) -> "Layer":
        """The layer must have no source."""
        return read(cls, opts, **_read_switches(_GROUP_FLAGS, opts))


def _layers_to_c(layers: Sequence[Layer]) -> CData:
    items = array_of([layer._to_c() for layer in layers])
    for i, layer in enumerate(layers):
        if layer.source is not None:
            items[i].source = items + min(unsigned("source", layer.source), i)
    return items


@dataclass(frozen=True, slots=True)
class Layout:
    """The result of `lay_out`: a sized pool, and the place of each layer's KV."""

    pool: Pool
    """The given options with `groups` and `n_blocks` filled in. Pass it to the leader."""
    places: list[Place]
    """One place for each layer, in the order of the layers."""
    bytes: int
    """How many bytes each rank must allocate. This and the next two are of the largest stage."""
    block_bytes: int
    """How many of those bytes each block of the pool accounts for."""
    n_buffers: int
    """The number of distinct buffers in the allocation."""
    stage_bytes: list[int]
    """For each pipeline stage, how many bytes each of its ranks must allocate."""
    waste: float
    """The bytes that a sequence's blocks take, over those that they would take without padding.

    It is the larger of the figures for 4,096 tokens and for `Pool.max_seq_tokens`, and 1 at best.
    """

    @classmethod
    def _from_c(cls, layout: CData, pool: Pool, n_layers: int) -> "Layout":
        sized = layout.pool
        groups = tuple(Group._from_c(group) for group in read_list(sized.groups, sized.n_groups))
        return cls(
            replace(
                pool, n_blocks=sized.n_blocks, groups=groups, layout_digest=sized.layout_digest
            ),
            read_records(Place, layout.places, n_layers),
            layout.bytes,
            layout.block_bytes,
            layout.n_buffers,
            list(read_list(layout.stage_bytes, layout.n_stages)),
            layout.waste,
        )


def lay_out(
    layers: Sequence[Layer],
    pool: Pool,
    free_bytes: Sequence[int | None] = (),
    *,
    cp_ranks: int = 0,
    cp_interleave: int = 0,
    int32_element_bytes: int = 0,
    interleave: bool = False,
) -> Layout:
    """Sort a model's layers into cache groups, place their KV in memory, and size the pool.

    It needs no worker group, and gives the same result in every process.

    Args:
        layers: The model's layers.
        pool: The pool's options, without `groups`. If `n_blocks` is 0, the pool gets as many blocks
            as fit on every rank.
        free_bytes: The memory available for KV on each rank, or None where that is not known. It is
            optional if `n_blocks` is set.
        cp_ranks: `Group.cp_ranks` for the full-attention cache groups.
        cp_interleave: `Group.cp_interleave` for those cache groups.
        int32_element_bytes: Set this if a kernel indexes elements of this size in 32 bits. A pool
            that would overflow the index is then refused.
        interleave: The kernels take pages at any stride. If that wastes less, the layout then has
            one buffer for the pool's blocks, at offset 0, and in each of its pages a group's layers
            lie one after the other.

    Raises:
        NeverFits: A rank has too little memory. The message names it.
    """
    free = [2**64 - 1 if n is None else unsigned("free_bytes", n, 64) for n in free_bytes]
    opts = make(
        "kvshm_layout_opts",
        n_layers=len(layers),
        layers=_layers_to_c(layers),
        pool=pool._to_c(),
        free_bytes=ffi.new("uint64_t[]", free) if free else None,
        n_ranks=len(free),
        cp_ranks=cp_ranks,
        cp_interleave=cp_interleave,
        int32_element_bytes=int32_element_bytes,
        flags=flags({lib.KVSHM_LAYOUT_INTERLEAVE: interleave}),
    )
    pointer = ffi.new("struct kvshm_layout **")
    lib.kvshm_layout_create(opts, pointer)
    layout = pointer[0]
    try:
        return Layout._from_c(layout, pool, len(layers))
    finally:
        lib.kvshm_layout_free(layout)
