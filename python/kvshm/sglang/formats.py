# SPDX-License-Identifier: Apache-2.0
"""Describe the pages of SGLang's host pools: their format, and whose shard they are."""

import json
from typing import Any

import torch
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.runtime_context import get_parallel

from ..errors import Invalid

_LAYERS = ("start_layer", "end_layer", "layer_num")
_HEADS = (*_LAYERS, "head_num", "head_dim", "v_head_dim")

# Subclasses are not served, since they can have more buffers than they give addresses for.
_SHAPES = {
    MHATokenToKVPoolHost: _HEADS,
    AsymmetricMHATokenToKVPoolHost: _HEADS,
    MLATokenToKVPoolHost: (*_LAYERS, "kv_lora_rank", "kv_cache_dim", "dsa_kv_cache_store_fp8"),
    DSAIndexerPoolHost: (*_LAYERS, "indexer_dtype"),
    MambaPoolHost: ("temporal_dtype", "temporal_state_shape", "conv_state_shapes"),
}
_LAYOUTS = ("layer_first", "page_first", "page_first_direct", "page_head")


def part_sizes(pool: Any) -> list[int]:
    """Return the bytes of each contiguous part of a page, such as its K and its V."""
    refusal = f"cannot store the pages of SGLang's {type(pool).__name__} in layout {pool.layout}"
    if type(pool) not in _SHAPES or pool.layout not in _LAYOUTS:
        raise Invalid(f"{refusal}: docs/sglang.md lists the pools and layouts that are served")
    try:
        return list(pool.get_page_buffer_meta(torch.arange(pool.page_size))[1])
    except (NotImplementedError, ValueError) as error:
        raise Invalid(f"{refusal}: {error}") from error


def describe(pool: Any, config: HiCacheStorageConfig) -> str:
    """Return a text that is equal for two pools of a model only if they can swap pages."""
    facts = {name: getattr(pool, name) for name in ("dtype", "layout", "page_size")}
    facts |= {name: getattr(pool, name) for name in _SHAPES[type(pool)]}
    return json.dumps([type(pool).__name__, facts, _shard(pool, config)], default=str)


def _shard(pool: Any, config: HiCacheStorageConfig) -> str:
    stage = f"stage {config.pp_rank}/{config.pp_size}"
    context = f"CP {config.attn_cp_rank}/{config.attn_cp_size}"
    own = f"{stage}, {context}, TP {config.tp_rank}/{config.tp_size}"
    if not config.is_mla_model or type(pool) is MambaPoolHost:
        return own

    # Of an MLA model, SGLang has only TP rank 0 write anything but Mamba's states.
    is_latent = type(pool) in (MLATokenToKVPoolHost, DSAIndexerPoolHost)
    if is_latent and not get_parallel().enable_dsa_cache_layer_split:
        # CP ranks gather all of the KV. Only under DP attention has each a TP rank 0 of its own.
        return f"{stage}, {context}" if is_dp_attention_enabled() else f"{stage}, CP 0/1"
    if config.tp_size > 1:
        raise Invalid(
            f"cannot store the pages of SGLang's {type(pool).__name__}: they differ between "
            f"{config.tp_size} ranks, but with an MLA model SGLang saves only those of rank 0"
        )
    return own
