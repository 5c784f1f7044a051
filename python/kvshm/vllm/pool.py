# SPDX-License-Identifier: Apache-2.0
"""Translate the cache of a vLLM scheduler into a kvshm pool."""

import os
from typing import Any

from vllm.v1 import kv_cache_interface as specs

from ..options import KEEP_ALL, Group, Pool
from .config import refuse

# For requests that a connector is loading or sending. They hold blocks, but do not run.
_TRANSFER_ROWS = 1024
_FULL_SPECS = (
    specs.FullAttentionSpec,
    specs.MLAAttentionSpec,
    specs.HiddenStateCacheSpec,
    specs.SinkFullAttentionSpec,
    specs.RSWASpec,  # vLLM frees the blocks between its prompt and its window, and kvshm does not.
)


def _cp_ranks(spec: Any, config: Any) -> int:
    return config.parallel_config.decode_context_parallel_size if spec.dcp_sharded else 1


def _kind_of(spec: Any, config: Any) -> tuple[str, int]:
    """Return a KVCacheSpec's kind and span.

    It compares exact types, because vLLM may manage a subclass by other rules.
    """
    kind = type(spec)
    if kind in _FULL_SPECS:
        ratio = spec.tokens_per_state
        return ("compressed", ratio) if ratio > 1 and _cp_ranks(spec, config) == 1 else ("full", 0)
    if kind in (specs.SlidingWindowSpec, specs.SlidingWindowMLASpec) and spec.prefix_cacheable:
        return "window", spec.sliding_window
    if kind is specs.ChunkedLocalAttentionSpec:
        return "chunked", spec.attention_chunk_size
    if kind is specs.MambaSpec:
        return "mamba", 0
    if kind is specs.CircularBufferSpec:
        # The span would only keep hits to whole compressed slots, which vLLM's block sizes do.
        return "circular", 1
    if kind is specs.CrossAttentionSpec:
        return "cross", config.scheduler_config.max_num_encoder_input_tokens
    raise refuse(f"this model's {kind.__name__}")


def _group_of(group: Any, config: Any) -> Group:
    spec = group.kv_cache_spec
    kind, span_tokens = _kind_of(spec, config)
    has_checkpoints = (
        kind == "mamba"
        and spec.num_prefill_checkpoint_blocks
        and config.cache_config.enable_prefix_caching
    )
    return Group(
        kind,
        span_tokens,
        spec.block_size,
        cp_ranks=_cp_ranks(spec, config),
        drafter=group.is_eagle_group,
        checkpoint_align=spec.prefill_checkpoint_alignment or 0 if has_checkpoints else 0,
    )


def pool_of(scheduler: Any) -> Pool:
    """Return the pool for a scheduler that vLLM has constructed."""
    config, cache = scheduler.vllm_config, scheduler.kv_cache_config
    options = config.scheduler_config
    caching = config.cache_config.enable_prefix_caching
    retention = cache.prefix_cache_retention_interval if caching else 0
    found = [group.kv_cache_spec for group in cache.kv_cache_groups]
    spares = [s.num_speculative_blocks for s in found if isinstance(s, specs.MambaSpec)]
    drops = scheduler.use_eagle_block_drop and caching
    # With caching, a drafter that neither drops a block nor hashes ahead is served as if absent.
    peeks = drops or scheduler.num_hash_lookahead_tokens or not caching
    return Pool(
        n_blocks=cache.num_blocks,
        groups=tuple(_group_of(group, config) for group in cache.kv_cache_groups),
        max_seqs=options.max_num_seqs + (_TRANSFER_ROWS if scheduler.connector else 0),
        max_seq_tokens=scheduler.max_model_len,
        max_step_tokens=options.max_num_batched_tokens,
        hash_tokens=scheduler.hash_block_size if caching else 0,
        keep_every_tokens=KEEP_ALL if retention is None else retention,
        watermark=options.watermark,
        draft_tokens=max(spares, default=scheduler.num_spec_tokens),
        peek_tokens=scheduler.num_prefill_lookahead if peeks else 0,
        drop_last=drops,
        caching=caching,
        overcommit=not options.scheduler_reserve_full_isl,
        clear_blocks=cache.needs_kv_cache_zeroing,
        eviction=os.environ.get("KVSHM_EVICTION") or None,
        # Enough for one step to replace every block.
        event_slots=2 * cache.num_blocks if scheduler.enable_kv_cache_events and caching else 0,
    )
