# SPDX-License-Identifier: Apache-2.0
"""Pools with the cache groups that vLLM derives for real models. models.py has recorded those."""

from dataclasses import replace
from math import lcm

import kvshm
import model_specs
from reference import specs
from workload import least_blocks

# docs/kinds.md says why there is no kind that releases blocks as an RSWASpec does.
MODELS = {name: model for name, model in model_specs.load().items() if name != "unlimited-ocr"}
ENCODER_TOKENS = 1500


def describe(spec, ratios):
    """Return the kind and the span for a spec. `ratios` has the model's tokens for each slot."""
    if isinstance(spec, specs.MambaSpec):
        return "mamba", 0
    if isinstance(spec, specs.CircularBufferSpec):
        return "circular", max(ratios)
    if isinstance(spec, specs.CrossAttentionSpec):
        return "cross", ENCODER_TOKENS
    if isinstance(spec, specs.SlidingWindowSpec):
        return "window", spec.sliding_window
    if isinstance(spec, specs.ChunkedLocalAttentionSpec):
        return "chunked", spec.attention_chunk_size
    return ("compressed", spec.tokens_per_state) if spec.tokens_per_state > 1 else ("full", 0)


def ratios_of(model):
    return {ratio for group in model["groups"] for ratio in group["tokens_per_state"]}


def with_drafts(spec, pool):
    """Change a spec as vLLM's layers do when there is a drafter."""
    if isinstance(spec, specs.MambaSpec):
        return replace(spec, num_speculative_blocks=pool.draft_tokens)
    if isinstance(spec, specs.CircularBufferSpec) and spec.block_size < 8:
        return replace(spec, block_size=8) if pool.draft_tokens else spec
    if isinstance(spec, specs.SlidingWindowMLASpec):  # kvshm caches every window.
        return replace(spec, bounded_replay=False)
    return spec


def draw_real_pool(random, name, drafts):
    """Return a pool for a model, and the specs of its groups."""
    model = MODELS[name]
    pool = kvshm.Pool(
        eviction="lru",
        n_blocks=2,
        max_seqs=12,
        max_seq_tokens=1,
        draft_tokens=model["drafts"] or 2 * drafts,
        peek_tokens=model["peek_tokens"] or random.randint(0, drafts),
        watermark=random.choice([0, 0, 1 / 16]),
        overcommit=random.random() < 0.4,
    )
    found = [with_drafts(model_specs.decode(group["spec"]), pool) for group in model["groups"]]
    groups = [
        kvshm.Group(
            *describe(spec, ratios_of(model)),
            spec.block_size,
            drafter=group["is_eagle_group"],
            checkpoint_align=getattr(spec, "prefill_checkpoint_alignment", None) or 0,
        )
        for spec, group in zip(found, model["groups"], strict=True)
    ]

    kinds = {group.kind for group in groups}
    common = lcm(*(group.block_tokens for group in groups))
    spans = [group.span_tokens for group in groups if group.kind in ("window", "chunked")]
    length = max(common * random.randint(5, 12), 2 * max(spans, default=0), 256)
    retentions = [0, 0, kvshm.KEEP_ALL] + [2 * common] * bool(kinds & {"window", "mamba"})
    cache = specs.KVCacheConfig(2, [], [specs.KVCacheGroupSpec([], spec) for spec in found])
    pool = replace(
        pool,
        groups=tuple(groups),
        max_seq_tokens=length + random.randint(0, 5),
        max_step_tokens=random.randint(length // 5, length),
        hash_tokens=random.choice([0, 16, 64]) if kinds > {"mamba"} else 0,
        keep_every_tokens=random.choice(retentions),
        clear_blocks=cache.needs_kv_cache_zeroing,
        drop_last=bool(pool.peek_tokens) and "chunked" not in kinds and random.random() < 0.5,
    )
    if any(g.block_tokens % max(pool.hash_tokens, 1) for g in groups if g.kind != "circular"):
        pool = replace(pool, hash_tokens=0)
    return replace(pool, n_blocks=round(least_blocks(pool) * random.uniform(1, 4))), found
