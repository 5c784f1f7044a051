# SPDX-License-Identifier: Apache-2.0
"""What vLLM's scheduler asks of its KVCacheManager, answered by a leader without ranks.

vLLM reuses a block as soon as it has scheduled the last step that needs it, and leaves the rest to
its workers' stream order. So each step is committed as it is scheduled. The keys are vLLM's own
digests, and so the tokens that the leader sees are all zero.
"""

from array import array
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.metrics.stats import PrefixCacheStats

from ..errors import Busy, Invalid, NoRoom, Wait
from ..leader import KEY_BYTES, Leader
from ..options import Pool
from ..records import Seq, SeqState


class Blocks:
    """In place of vLLM's KVCacheBlocks: ids for each cache group."""

    __slots__ = ("_ids", "_ids_or_none")

    def __init__(self, ids: tuple[list[int], ...]) -> None:
        self._ids = ids
        self._ids_or_none = ids if any(ids) else None

    def get_block_ids(self, allow_none: bool = False) -> tuple[list[int], ...] | None:
        return self._ids_or_none if allow_none else tuple(map(list, self._ids))


@dataclass(slots=True)
class _Held:
    seq: Seq
    lengths: list[int]  # of its rows, as far as vLLM has been told; empty while it waits
    room_tokens: int = 0  # it can grow to this without a new block
    n_keys: int = 0


class Manager:
    mamba_shared_prefix_checkpoint = False

    def __init__(
        self, pool: Pool, name: str | None, specs: list[Any], common_tokens: int, log_stats: bool
    ) -> None:
        self.leader = Leader(pool, n_ranks=0, steps_in_flight=1, name=name)
        info = self.leader.pool
        if info.max_seq_tokens < pool.max_seq_tokens:
            self.leader.close()
            raise Invalid(
                f"--max-model-len is {pool.max_seq_tokens}, but kvshm can hold a request of only "
                f"{info.max_seq_tokens} tokens in {pool.n_blocks} blocks: lower it to that, or "
                "give the KV cache more memory"
            )
        self._pool = pool
        self._common_tokens = common_tokens
        self._zeros = memoryview(array("I", bytes(4 * (pool.max_seq_tokens + info.max_seqs))))
        self._has_states = any(group.kind == "mamba" for group in pool.groups)
        self._held: dict[str, _Held] = {}
        self._n_created = 0
        self._deferred: list[Seq] = []  # decodes that need no block, and so cannot be refused
        self._clears: list[int] = []

        self.prefix_cache_stats = PrefixCacheStats() if log_stats else None
        self.empty_kv_cache_blocks = Blocks(tuple([] for _ in specs))
        self.coordinator = SimpleNamespace(
            enable_partial_hash_hits=pool.caching and info.align_tokens < common_tokens,
            single_type_managers=[
                SimpleNamespace(block_size=spec.block_size, kv_cache_spec=spec) for spec in specs
            ],
        )
        self.block_pool = SimpleNamespace(free_blocks=lambda blocks: None)  # for a copy's holds

    # ---- Sequences ----

    def _find(self, request: Any) -> _Held:
        """A waiting request's sequence, brought up to date."""
        held = self._held.get(request.request_id)
        if held is None:
            self._n_created += 1
            seq = self.leader.create(
                self._zeros[: request.num_tokens],
                request_id=self._n_created,
                lookup=not request.skip_reading_prefix_cache,
                own_keys=True,
            )
            held = self._held[request.request_id] = _Held(seq, [])
        elif request.num_preemptions and self.leader.get(held.seq).n_tokens != request.num_tokens:
            self.rewrite(request, request.num_tokens)  # what it sampled last may never have come
        self._add_keys(held, request.block_hashes)
        return held

    def _add_keys(self, held: _Held, digests: list[bytes], n_keys: int | None = None) -> None:
        new = digests[held.n_keys : n_keys]
        if new and len(new[0]) != KEY_BYTES:
            new = [digest.ljust(KEY_BYTES, b"\0") for digest in new]
        if new:
            self.leader.add_keys(held.seq, new)
            held.n_keys += len(new)

    def rewrite(self, request: Any, n_kept: int) -> None:
        """Its tokens from n_kept on are others now."""
        held = self._held.get(request.request_id)
        if held:
            n_kept = min(n_kept, self.leader.get(held.seq).n_tokens)
            self.leader.truncate(held.seq, n_kept, self._zeros[: request.num_tokens - n_kept])
            info = self.leader.get(held.seq)
            held.n_keys = info.n_keys
            if held.lengths:  # a window or a state can be past the cut, which sets it back
                groups = range(len(held.lengths) if info.state == SeqState.RUNNING else 0)
                held.lengths = [len(self.leader.blocks(held.seq, g)) for g in groups]
                held.room_tokens = 0
                request.num_computed_tokens = info.committed_tokens

    def get_computed_blocks(
        self, request: Any, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int]:
        """The scheduler only hands the blocks back, so they are left out."""
        self._flush()
        return self.empty_kv_cache_blocks, *self.leader.lookup(self._find(request).seq)

    def allocate_slots(
        self, request: Any, num_new_tokens: int, num_lookahead_tokens: int = 0, **unused: Any
    ) -> Blocks | None:
        """For an admission, the leader repeats the lookup and has the rest in its pool."""
        held = self._held.get(request.request_id)
        try:
            if held and held.lengths:
                if len(request.block_hashes) > held.n_keys:
                    self._add_keys(held, request.block_hashes)
                if num_new_tokens == 1 and request.num_computed_tokens < held.room_tokens:
                    self._deferred.append(held.seq)
                    return self.empty_kv_cache_blocks
                self._flush()
                self.leader.extend_many((held.seq,), (num_new_tokens,))
            else:
                self._flush()
                held = self._find(request)
                self.leader.admit(held.seq, num_new_tokens)
                held.lengths = [0] * len(self._pool.groups)
        except (NoRoom, Wait):
            return None
        return self._take_new_blocks(held)

    def _take_new_blocks(self, held: _Held) -> Blocks:
        new = tuple(self.leader.blocks(held.seq, g, n) for g, n in enumerate(held.lengths))
        held.lengths = [n + len(ids) for n, ids in zip(held.lengths, new, strict=True)]
        if not self._has_states:  # a state can need a copy without its row growing
            held.room_tokens = min(
                n * group.block_tokens
                for n, group in zip(held.lengths, self._pool.groups, strict=True)
            )
        return Blocks(new)

    def _flush(self) -> None:
        if self._deferred:
            self.leader.extend_many(self._deferred)
            self._deferred.clear()

    def cache_blocks(self, request: Any, num_computed_tokens: int) -> None:
        held = self._held[request.request_id]
        if self._pool.caching and num_computed_tokens // self._pool.hash_tokens > held.n_keys:
            self._add_keys(
                held, request.block_hashes, num_computed_tokens // self._pool.hash_tokens
            )

    def free(self, request: Any) -> None:
        self._flush()
        held = self._held.get(request.request_id)
        if held and held.lengths:  # a step in flight may be completing a block
            self._add_keys(held, request.block_hashes)
        if held and request.is_finished():
            self.leader.free(self._held.pop(request.request_id).seq)
        elif held:
            self.leader.preempt(held.seq)
            held.lengths = []

    def get_block_ids(self, request_id: str) -> tuple[list[int], ...]:
        held = self._held.get(request_id)
        groups = range(len(self._pool.groups))
        return tuple(self.leader.blocks(held.seq, g) if held else [] for g in groups)

    def get_blocks(self, request_id: str) -> Blocks:
        return Blocks(self.get_block_ids(request_id))

    # ---- Steps ----

    def new_step_starts(self) -> None:
        """There is nothing to do, since the last one has been committed."""

    def take_kv_cache_block_copies(self) -> tuple[list[Any], list[Any]]:
        """The scheduler calls this once in each step, when its plan is final."""
        self._flush()
        batch = self.leader.plan_batch()
        self._clears = batch.clears
        if batch.n_samples:
            self.leader.publish()
            self.leader.commit(self._zeros[: batch.n_samples])
        return [KVCacheBlockCopy(copy.source, copy.target) for copy in batch.copies], []

    def take_new_block_ids(self) -> list[int]:
        return self._clears

    def take_boundary_state_offloads(self) -> dict[str, Any]:
        """These two are for connectors and events, which are refused at the start."""
        return {}

    def take_events(self) -> list[Any]:
        return []

    # ---- The pool ----

    def reset_prefix_cache(self) -> bool:
        try:
            self.leader.reset()
        except Busy:
            return False
        if self.prefix_cache_stats:
            self.prefix_cache_stats.reset = True
        return True

    @property
    def usage(self) -> float:
        return self.leader.stats().active_blocks / (self._pool.n_blocks - 1)

    def estimate_cached_tokens(self, request: Any) -> int:
        held = self._held.get(request.request_id)
        n_tokens = min(
            held.n_keys * self._pool.hash_tokens if held else 0, request.num_computed_tokens
        )
        return int(n_tokens - n_tokens % self._common_tokens)

    def record_prefix_cache_stats(self, request: Any, num_hits: int) -> None:
        if self.prefix_cache_stats and self._pool.caching and not request.skip_reading_prefix_cache:
            self.prefix_cache_stats.record(
                request.num_tokens, num_hits, preempted=request.num_preemptions > 0
            )

    def make_prefix_cache_stats(self) -> Any:
        stats = self.prefix_cache_stats
        self.prefix_cache_stats = stats and PrefixCacheStats()
        return stats
