# SPDX-License-Identifier: Apache-2.0
"""Wrap vLLM's KVCacheManager in the same calls as kvshm's leader, for lockstep.py.

The wrapper patches the faults of vLLM that DIFFERENCES names, and nothing else. docs/vllm.md
explains each of them.
"""

import logging
import os
from collections import Counter
from math import gcd, lcm
from types import SimpleNamespace

# Without these, importing vLLM contacts outside addresses.
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")

import torch
import vllm
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    CrossAttentionManager,
    register_all_kvcache_specs,
)
from vllm.v1.request import Request, RequestStatus

import kvshm

VERSION = "0.33.0"
DIFFERENCES = (
    "negative-demand",
    "stale-state",
    "early-state",
    "early-copy",
    "unhashed-lookup",
    "unaligned-junction",
    "hidden-tail",
)

if vllm.__version__ != VERSION:
    raise SystemExit(f"the comparison is with vLLM {VERSION}, not {vllm.__version__}")
logging.disable(logging.WARNING)
register_all_kvcache_specs(None)
kv_cache_utils.init_none_hash(sha256)


def leave_cross_attention_uncached():
    """vLLM turns all caching off for it. Have it treat that group as it does a circular buffer."""
    specs.CrossAttentionSpec.prefix_cacheable = False
    CrossAttentionManager.cache_blocks = lambda *args, **kwargs: None


class CacheConfig(specs.KVCacheConfig):
    @property
    def needs_kv_cache_zeroing(self):
        """kvshm clears blocks beside any circular buffer, and vLLM only if its type is another."""
        return super().needs_kv_cache_zeroing or any(
            isinstance(group.kv_cache_spec, specs.CircularBufferSpec)
            for group in self.kv_cache_groups
        )


def spec_of(group, pool):
    """Return vLLM's KVCacheSpec for a kvshm cache group."""
    attention = {"num_kv_heads": 1, "head_size": 8, "dtype": torch.float16}
    attention.update(block_size=group.block_tokens, dcp_sharded=group.cp_ranks > 1)
    if group.kind == "window":
        return specs.SlidingWindowSpec(
            sliding_window=group.span_tokens,
            extra_retained_tokens=max(pool.peek_tokens - 1, 0),
            **attention,
        )
    if group.kind == "chunked":
        return specs.ChunkedLocalAttentionSpec(attention_chunk_size=group.span_tokens, **attention)
    if group.kind == "mamba":
        return specs.MambaSpec(
            block_size=group.block_tokens if pool.caching else pool.max_seq_tokens,
            shapes=((8,),),
            dtypes=(torch.float32,),
            mamba_cache_mode="align" if pool.caching else "none",
            num_speculative_blocks=pool.draft_tokens,
            num_prefill_checkpoint_blocks=int(group.checkpoint_align > 0),
            prefill_checkpoint_alignment=group.checkpoint_align or None,
        )
    if group.kind == "compressed":
        return specs.MLAAttentionSpec(tokens_per_state=group.span_tokens, **attention)
    if group.kind == "circular":
        return specs.CircularBufferSpec(**attention)
    return (specs.CrossAttentionSpec if group.kind == "cross" else specs.FullAttentionSpec)(
        **attention
    )


class Reference:
    def __init__(self, pool, differences, real_specs=None):
        leave_cross_attention_uncached()
        given = real_specs or [spec_of(group, pool) for group in pool.groups]
        groups = [
            specs.KVCacheGroupSpec([f"layer{i}"], spec, group.drafter)
            for i, (group, spec) in enumerate(zip(pool.groups, given, strict=True))
        ]
        sizes = [
            group.kv_cache_spec.block_size * max(ours.cp_ranks, 1)
            for group, ours in zip(groups, pool.groups, strict=True)
        ]
        retention = None if pool.keep_every_tokens == kvshm.KEEP_ALL else pool.keep_every_tokens

        self.pool = pool
        self.differences = differences
        self.used = Counter()
        self.common_tokens = lcm(*sizes)
        hashed = [size for size, spec in zip(sizes, given, strict=True) if spec.prefix_cacheable]
        self.hash_tokens = pool.hash_tokens or gcd(*hashed or sizes)
        self.drops = pool.drop_last and pool.caching
        self.hashed_peek = pool.peek_tokens if pool.caching and not pool.drop_last else 0
        self.hasher = kv_cache_utils.get_request_block_hasher(
            self.hash_tokens, sha256, self.hashed_peek
        )
        self.manager = KVCacheManager(
            CacheConfig(pool.n_blocks, [], groups, retention),
            max_model_len=pool.max_seq_tokens,
            scheduler_block_size=self.common_tokens,
            hash_block_size=self.hash_tokens,
            max_in_flight_tokens=pool.max_step_tokens,
            enable_caching=pool.caching,
            use_eagle=self.drops,
            num_hash_lookahead_tokens=self.hashed_peek,
            num_prefill_lookahead=pool.peek_tokens,
            dcp_world_size=max(1, *(group.cp_ranks for group in pool.groups)),
            watermark=pool.watermark,
        )
        self.blocks = self.manager.block_pool
        self.groups = self.manager.coordinator.single_type_managers
        self.states = [
            manager
            for manager, group in zip(self.groups, pool.groups, strict=True)
            if group.kind == "mamba" and pool.caching
        ]
        self.n_running = 0
        self.keyed_now = set()
        self.stale = set()
        self.copy_holds = []
        self.span = (0, 0)  # The positions that the current call allocates, without drafts.
        self.watch_keys()
        for manager in self.states:
            self.mend_states(manager)

    # ---- Patches for vLLM's faults ----

    def differs(self, name):
        """Return whether the named fault is to be patched, and count the use of the patch."""
        self.used[name] += name in self.differences
        return name in self.differences

    def watch_keys(self):
        """Record which blocks get a hash in the current step, and so have no KV yet."""
        insert = self.blocks._insert_block_hash

        def insert_and_note(key, block, num_tokens):
            if not self.blocks.cached_block_hash_to_block.contain(key, block.block_id):
                self.keyed_now.add(block.block_id)
            insert(key, block, num_tokens)

        self.blocks._insert_block_hash = insert_and_note

    def resume_tokens(self, request):
        """Return the length at which the same prompt would hit if it came again."""
        return specs.get_mamba_prefill_checkpoint_position(
            request.num_prompt_tokens, self.hash_tokens, self.drops, self.hashed_peek
        )

    def mend_states(self, manager):
        """Patch negative-demand, stale-state, early-state and hidden-tail in a Mamba manager."""
        count = manager.get_num_blocks_to_allocate
        allocate = manager.allocate_new_blocks
        key_tail = manager._cache_partial_tail_block

        def count_at_least_zero(*args, **kwargs):
            n_blocks = count(*args, **kwargs)
            return 0 if n_blocks < 0 and self.differs("negative-demand") else n_blocks

        def allocate_and_pass_over_stale_states(request_id, *args):
            blocks = allocate(request_id, *args)
            start, end = self.span
            row = manager.req_to_blocks[request_id]
            for cell in range(start // manager.block_size, (end - 1) // manager.block_size):
                if cell == manager._checkpoints.get(request_id, (0, None))[1]:
                    continue
                if not row[cell].is_null and self.differs("stale-state"):
                    manager.num_cached_block[request_id] = cell + 1
                    self.stale.add(row[cell].block_id)
            return blocks

        def key_tail_where_the_state_is(request, n_tokens, retention_interval):
            row = manager.req_to_blocks[request.request_id]
            wanted = self.resume_tokens(request)
            if n_tokens % manager.block_size == 0:
                if n_tokens and row[n_tokens // manager.block_size - 1].block_id in self.stale:
                    return None
            elif self.span[1] != n_tokens == wanted and self.differs("early-state"):
                return None
            return key_tail(request, n_tokens, retention_interval)

        def key_checkpoint_and_tail(request, n_tokens, retention_interval):
            checkpoint = manager._checkpoints.get(request.request_id)
            if not checkpoint:
                return key_tail_where_the_state_is(request, n_tokens, retention_interval)
            key = key_tail(request, n_tokens, retention_interval)
            wanted = self.resume_tokens(request)
            if n_tokens == self.span[1] == wanted and self.differs("hidden-tail"):
                del manager._checkpoints[request.request_id]
                manager.cached_blocks_this_step.add(key_tail(request, n_tokens, retention_interval))
                manager._checkpoints[request.request_id] = checkpoint
            return key

        manager.get_num_blocks_to_allocate = count_at_least_zero
        manager.allocate_new_blocks = allocate_and_pass_over_stale_states
        manager._cache_partial_tail_block = key_checkpoint_and_tail

    def copies_unwritten(self, found, hit):
        """Return whether the hit ends inside a block that the current step has yet to write."""
        return any(
            hit % manager.block_size and row[-1].block_id in self.keyed_now
            for manager, row in zip(self.groups, found.blocks, strict=True)
            if row and manager not in self.states
        )

    def find(self, request):
        """Look up the request's cached prefix, with unhashed-lookup patched."""
        try:
            return self.manager.get_computed_blocks(request)
        except IndexError:
            if not self.differs("unhashed-lookup"):
                raise
        n_hashes = len(request.block_hashes)
        request.block_hashes += [b"absent"] * self.hashed_peek
        found = self.manager.get_computed_blocks(request)
        del request.block_hashes[n_hashes:]
        return found

    def split(self, scheduler, request, start, n_tokens):
        """Run the scheduler's Mamba alignment, with unaligned-junction patched."""

        def run():
            hit = start - request.num_computed_tokens
            return Scheduler._mamba_block_aligned_split(scheduler, request, n_tokens, hit)

        theirs, junction = run(), request.shared_prefix_boundary
        stop = junction - junction % scheduler.block_size
        if start % scheduler.block_size == 0 or not start < junction < start + n_tokens:
            return theirs
        request.shared_prefix_boundary = 0
        mended = min(run(), stop - start) if stop > start else run()
        request.shared_prefix_boundary = junction
        return mended if mended != theirs and self.differs("unaligned-junction") else theirs

    # ---- The leader's calls ----

    def create(self, number, tokens, salt, lookup):
        return Request(
            str(number),
            list(tokens),
            SamplingParams(max_tokens=1, skip_reading_prefix_cache=not lookup),
            None,
            cache_salt=salt,
            block_hasher=self.hasher if self.pool.caching else None,
        )

    def align(self, request, start, n_tokens):
        """Return the chunk length that vLLM's scheduler would choose for Mamba alignment.

        The scheduler is told that no step can hold a whole block, so it never returns an empty
        chunk.
        """
        partial = self.manager.coordinator.enable_partial_hash_hits
        for manager in self.states:
            unit = manager.block_size if partial else self.common_tokens
            scheduler = SimpleNamespace(
                cache_config=SimpleNamespace(block_size=unit),
                scheduler_config=SimpleNamespace(long_prefill_token_threshold=0),
                block_size=unit,
                hash_block_size=self.hash_tokens,
                max_num_scheduled_tokens=0,
                mamba_partial_cache_hit=partial,
                mamba_has_prefill_checkpoint_blocks=manager.has_prefill_checkpoint_blocks,
                mamba_prefill_checkpoint_alignment=manager.kv_cache_spec.prefill_checkpoint_alignment,
                mamba_shared_prefix_checkpoint=False,
                use_eagle_block_drop=self.drops,
                num_hash_lookahead_tokens=self.hashed_peek,
            )
            n_tokens = self.split(scheduler, request, start, n_tokens)
        return n_tokens

    def checkpoint(self, request):
        """Return the length at which the request's last allocation stores a checkpoint, or 0."""
        found = (manager._checkpoints.get(request.request_id) for manager in self.states)
        return max((position for position, _ in filter(None, found)), default=0)

    def lookup(self, request):
        return self.find(request)[1]

    def admit(self, request, max_tokens, external, lookahead, align, encoder_tokens):
        """Return the entry's first position and its number of tokens, or None if vLLM refuses."""
        found, hit, request.shared_prefix_boundary = self.find(request)
        start = max(hit, external)
        n_tokens = min(max_tokens, request.num_tokens - start)
        if align:
            n_tokens = self.align(request, start, n_tokens)
        if self.copies_unwritten(found, hit) and self.differs("early-copy"):
            return None

        self.span = (start, start + n_tokens)
        if not self.manager.allocate_slots(
            request,
            n_tokens,
            hit,
            found,
            num_lookahead_tokens=lookahead,
            num_external_computed_tokens=start - hit,
            num_encoder_tokens=encoder_tokens,
            full_sequence_must_fit=not self.pool.overcommit,
            has_scheduled_reqs=self.n_running > 0,
        ):
            return None
        request.status = RequestStatus.RUNNING
        request.num_computed_tokens = start + n_tokens
        self.n_running += 1
        return start, n_tokens

    def extend(self, request, n_tokens, n_drafts, lookahead, align):
        start = request.num_computed_tokens
        if align and not n_drafts:
            n_tokens = self.align(request, start, n_tokens)
        self.span = (start, start + n_tokens)
        n_tokens += n_drafts
        if not self.manager.allocate_slots(request, n_tokens, num_lookahead_tokens=lookahead):
            return None
        request.num_computed_tokens += n_tokens
        return start, n_tokens

    def publish(self):
        """Return the blocks to copy and the blocks to clear. A copy's target needs no clearing."""
        copies, self.copy_holds = self.manager.take_kv_cache_block_copies()
        clears = set(self.manager.take_new_block_ids()) - {target for _, target in copies}
        return sorted(tuple(copy) for copy in copies), sorted(clears)

    def commit(self, outputs):
        """Finish a step. Each output is a request, its number of drafts, and its new tokens."""
        self.blocks.free_blocks(self.copy_holds)
        for request, n_drafts, tokens in outputs:
            request.append_output_token_ids(tokens)
            request.num_computed_tokens -= n_drafts - max(len(tokens) - 1, 0)
            self.span = (0, request.num_computed_tokens)
            self.manager.cache_blocks(request, request.num_computed_tokens)
            self.manager.remove_skipped_blocks(request.request_id, request.num_computed_tokens)
        self.manager.new_step_starts()
        self.keyed_now.clear()
        self.stale.clear()
        self.manager.take_boundary_state_offloads()

    def release(self, request):
        self.n_running -= request.status == RequestStatus.RUNNING
        self.manager.free(request)
        request.status = RequestStatus.PREEMPTED
        request.num_computed_tokens = 0

    def reset(self):
        return self.manager.reset_prefix_cache()

    def rows(self, request):
        return [list(row) for row in self.manager.get_block_ids(request.request_id)]

    def n_free(self):
        return self.blocks.get_num_free_blocks()

    def n_cached(self):
        return sum(not b.ref_cnt and b.block_hash is not None for b in self.blocks.blocks)
