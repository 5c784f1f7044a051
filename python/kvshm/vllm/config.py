# SPDX-License-Identifier: Apache-2.0
"""Translate vLLM's configuration into a kvshm pool, and reject what kvshm does not support."""

import os
from typing import Any

from vllm.v1 import kv_cache_interface as specs

from ..errors import Invalid
from ..options import KEEP_ALL, Group, Pool


def refuse(what: str) -> Invalid:
    """Return the exception that tells the user that `what` is not supported."""
    return Invalid(f"kvshm's scheduler does not support {what}; start without --scheduler-cls")


def check_options(config: Any) -> None:
    """Raise Invalid if the VllmConfig turns on a feature that the plug-in does not support."""
    parallel, events = config.parallel_config, config.kv_events_config
    unsupported = {
        "speculative decoding": config.speculative_config,
        "KV connectors or offloading": config.kv_transfer_config,
        "KV events": events and events.enable_kv_cache_events,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "encoder-decoder models": config.model_config.is_encoder_decoder,
        "diffusion models": config.model_config.is_diffusion,
        "auxiliary outputs": config.aux_output_config.enabled,
        "--kv-cache-metrics": config.observability_config.kv_cache_metrics,
    }
    for what, is_set in unsupported.items():
        if is_set:
            raise refuse(what)


def group_of(spec: Any) -> Group:
    """Return the cache group for a KVCacheSpec, or raise Invalid if there is none.

    It compares exact types, because vLLM manages the subclasses of these specs by other rules.
    """
    kind = type(spec)
    if not spec.prefix_cacheable:
        raise refuse("cache groups that are left out of prefix caching")
    if kind in (specs.FullAttentionSpec, specs.MLAAttentionSpec):
        return Group("full", 0, spec.block_size)
    if kind is specs.SlidingWindowSpec and not spec.extra_retained_tokens:
        return Group("window", spec.sliding_window, spec.block_size)
    if kind is specs.ChunkedLocalAttentionSpec:
        return Group("chunked", spec.attention_chunk_size, spec.block_size)
    if kind is specs.MambaSpec and not spec.num_prefill_checkpoint_blocks:
        return Group("mamba", 0, spec.block_size)
    raise refuse(f"this model's {kind.__name__}")


def pool_of(config: Any, cache: Any, hash_tokens: int) -> Pool:
    """Return the pool for a VllmConfig, its KVCacheConfig and its hash block size."""
    if not cache.kv_cache_groups:
        raise refuse("a model without a KV cache")
    caching = config.cache_config.enable_prefix_caching
    retention = cache.prefix_cache_retention_interval if caching else 0
    return Pool(
        n_blocks=cache.num_blocks,
        groups=tuple(group_of(group.kv_cache_spec) for group in cache.kv_cache_groups),
        max_seqs=config.scheduler_config.max_num_seqs,
        max_seq_tokens=config.model_config.max_model_len,
        max_step_tokens=config.scheduler_config.max_num_batched_tokens,
        hash_tokens=hash_tokens if caching else 0,
        keep_every_tokens=KEEP_ALL if retention is None else retention,
        watermark=config.scheduler_config.watermark,
        caching=caching,
        overcommit=not config.scheduler_config.scheduler_reserve_full_isl,
        clear_blocks=cache.needs_kv_cache_zeroing,
        eviction=os.environ.get("KVSHM_EVICTION") or None,
    )


def name_of(config: Any) -> str | None:
    """Return $KVSHM_NAME, with a suffix for each data-parallel engine after the first."""
    name, index = os.environ.get("KVSHM_NAME"), config.parallel_config.data_parallel_index
    return f"{name}.dp{index}" if name and index else name or None
