# SPDX-License-Identifier: Apache-2.0
"""A replacement for vLLM's KVCacheManager, built on a kvshm leader without ranks.

vLLM reuses a block as soon as it has scheduled the last step that needs it, and relies on its
workers running steps in order. So this manager commits each step as soon as it is scheduled.

The prefix cache is keyed by vLLM's own block hashes. The leader therefore needs only the number of
a request's tokens, and is given zeros in place of their ids.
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
    """A replacement for vLLM's KVCacheBlocks, which holds the block ids of each cache group."""

    __slots__ = ("_ids", "_ids_or_none")

    def __init__(self, ids: tuple[list[int], ...]) -> None:
        self._ids = ids
        self._ids_or_none = ids if any(ids) else None

    def get_block_ids(self, allow_none: bool = False) -> tuple[list[int], ...] | None:
        """Return the ids for each cache group. With `allow_none`, return None if there are none."""
        return self._ids_or_none if allow_none else tuple(map(list, self._ids))


@dataclass(slots=True)
class _Held:
    """What the manager knows about one vLLM request."""

    seq: Seq
    """The request's sequence in the leader."""
    lengths: list[int]
    """How many blocks vLLM knows of in each cache group. It is empty while the request waits."""
    room_tokens: int = 0
    """The length to which the request can grow without a new block."""
    n_keys: int = 0
    """How many of the request's block hashes the leader has been given."""


class Manager:
    """Implements the part of KVCacheManager that vLLM's scheduler calls.

    Args:
        pool: The pool's options.
        name: The worker group's name, or None for a new name.
        steps_in_flight: How many steps vLLM runs at once.
        specs: The KVCacheSpec of each cache group.
        common_tokens: vLLM's scheduler block size, a common multiple of all block sizes.
        log_stats: Whether to collect prefix-cache statistics.

    Raises:
        Invalid: The pool cannot hold one request of the maximum length.
    """

    mamba_shared_prefix_checkpoint = False

    def __init__(
        self,
        pool: Pool,
        name: str | None,
        steps_in_flight: int,
        specs: list[Any],
        common_tokens: int,
        log_stats: bool,
    ) -> None:
        self.leader = Leader(
            pool, n_ranks=0, commits_early=True, steps_in_flight=steps_in_flight, name=name
        )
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
        # Decodes that need no new block cannot be refused, so they wait for _flush().
        self._deferred: list[Seq] = []
        self._clears: list[int] = []

        self.prefix_cache_stats = PrefixCacheStats() if log_stats else None
        self.empty_kv_cache_blocks = Blocks(tuple([] for _ in specs))
        self.coordinator = SimpleNamespace(
            enable_partial_hash_hits=pool.caching and info.align_tokens < common_tokens,
            single_type_managers=[
                SimpleNamespace(block_size=spec.block_size, kv_cache_spec=spec) for spec in specs
            ],
        )
        # vLLM calls this to release the source blocks of copies, which the leader does by itself.
        self.block_pool = SimpleNamespace(free_blocks=lambda blocks: None)

    # ---- Sequences ----

    def arrive(self, request: Any) -> None:
        """Create a new request's sequence now, so that its wait in the queue can be seen."""
        self._find(request)

    def _find(self, request: Any) -> _Held:
        """Return a waiting request's record, after creating or updating its sequence."""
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
            # The leader appended a token for each step, but vLLM may have dropped the last one.
            self.rewrite(request, request.num_tokens)
        self._add_keys(held, request.block_hashes)
        return held

    def _add_keys(self, held: _Held, digests: list[bytes], n_keys: int | None = None) -> None:
        """Give the leader those of the first `n_keys` block hashes that it lacks."""
        new = digests[held.n_keys : n_keys]
        if new and len(new[0]) != KEY_BYTES:
            new = [digest.ljust(KEY_BYTES, b"\0") for digest in new]
        if new:
            self.leader.add_keys(held.seq, new)
            held.n_keys += len(new)

    def rewrite(self, request: Any, n_kept: int) -> None:
        """Tell the leader that the request's tokens from position `n_kept` on have changed."""
        held = self._held.get(request.request_id)
        if held:
            n_kept = min(n_kept, self.leader.get(held.seq).n_tokens)
            self.leader.truncate(held.seq, n_kept, self._zeros[: request.num_tokens - n_kept])
            info = self.leader.get(held.seq)
            held.n_keys = info.n_keys
            # If a window or a Mamba state had moved past the cut, the sequence was preempted.
            if held.lengths:
                groups = range(len(held.lengths) if info.state == SeqState.RUNNING else 0)
                held.lengths = [len(self.leader.blocks(held.seq, g)) for g in groups]
                held.room_tokens = 0
                request.num_computed_tokens = info.committed_tokens

    def get_computed_blocks(
        self, request: Any, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int]:
        """Return no blocks, the length of the prefix-cache hit, and `Hit.junction_tokens`.

        vLLM only passes the blocks back to allocate_slots(), which does not need them.
        """
        self._flush()
        return self.empty_kv_cache_blocks, *self.leader.lookup(self._find(request).seq)

    def allocate_slots(
        self, request: Any, num_new_tokens: int, num_lookahead_tokens: int = 0, **unused: Any
    ) -> Blocks | None:
        """Admit or extend a request. Return its new blocks, or None if there is no room.

        vLLM's other arguments are not needed: at admission the leader repeats the lookup, and the
        pool's options hold the remaining settings.
        """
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
        """Return the blocks that the request has gained since vLLM was last told."""
        new = tuple(self.leader.blocks(held.seq, g, n) for g, n in enumerate(held.lengths))
        held.lengths = [n + len(ids) for n, ids in zip(held.lengths, new, strict=True)]
        # A Mamba group can need a new block even if its row does not grow, so it is never deferred.
        if not self._has_states:
            held.room_tokens = min(
                n * group.block_tokens
                for n, group in zip(held.lengths, self._pool.groups, strict=True)
            )
        return Blocks(new)

    def _flush(self) -> None:
        """Plan the deferred decodes in one call, which is much faster than one call for each."""
        if self._deferred:
            self.leader.extend_many(self._deferred)
            self._deferred.clear()

    def cache_blocks(self, request: Any, num_computed_tokens: int) -> None:
        """Give the leader the block hashes that cover the request's computed tokens."""
        held = self._held[request.request_id]
        if self._pool.caching and num_computed_tokens // self._pool.hash_tokens > held.n_keys:
            self._add_keys(
                held, request.block_hashes, num_computed_tokens // self._pool.hash_tokens
            )

    def free(self, request: Any) -> None:
        """Release the blocks of a request that has finished or is being preempted."""
        self._flush()
        held = self._held.get(request.request_id)
        if held and held.lengths:  # A step in flight may be filling a block worth caching.
            self._add_keys(held, request.block_hashes)
        if held and request.is_finished():
            self.leader.free(self._held.pop(request.request_id).seq)
        elif held:
            self.leader.preempt(held.seq)
            held.lengths = []

    def get_block_ids(self, request_id: str) -> tuple[list[int], ...]:
        """Return the request's block ids in each cache group."""
        held = self._held.get(request_id)
        groups = range(len(self._pool.groups))
        return tuple(self.leader.blocks(held.seq, g) if held else [] for g in groups)

    def get_blocks(self, request_id: str) -> Blocks:
        """Return the request's blocks in each cache group."""
        return Blocks(self.get_block_ids(request_id))

    # ---- Steps ----

    def new_step_starts(self) -> None:
        """Do nothing, because the previous step is already committed."""

    def take_kv_cache_block_copies(self) -> tuple[list[Any], list[Any]]:
        """Commit the step, and return the blocks that the workers must copy.

        vLLM calls this once in each step, after its plan is final, so it is the place to commit.
        """
        self._flush()
        batch = self.leader.plan_batch()
        self._clears = batch.clears
        if batch.n_samples:
            self.leader.publish()
            self.leader.commit(self._zeros[: batch.n_samples])
        return [KVCacheBlockCopy(copy.source, copy.target) for copy in batch.copies], []

    def take_new_block_ids(self) -> list[int]:
        """Return the blocks that the workers must fill with zeros in this step."""
        return self._clears

    def take_boundary_state_offloads(self) -> dict[str, Any]:
        """Return nothing. Only KV connectors use this, and the plug-in refuses them at start-up."""
        return {}

    def take_events(self) -> list[Any]:
        """Return nothing, because the plug-in refuses KV events at start-up."""
        return []

    # ---- The pool ----

    def reset_prefix_cache(self) -> bool:
        """Empty the prefix cache. Return False if a request still holds blocks."""
        try:
            self.leader.reset()
        except Busy:
            return False
        if self.prefix_cache_stats:
            self.prefix_cache_stats.reset = True
        return True

    @property
    def usage(self) -> float:
        """The fraction of the pool's blocks that requests hold."""
        return self.leader.stats().active_blocks / (self._pool.n_blocks - 1)

    def estimate_cached_tokens(self, request: Any) -> int:
        """Return about how many of the request's leading tokens are in the prefix cache."""
        held = self._held.get(request.request_id)
        n_tokens = min(
            held.n_keys * self._pool.hash_tokens if held else 0, request.num_computed_tokens
        )
        return int(n_tokens - n_tokens % self._common_tokens)

    def record_prefix_cache_stats(self, request: Any, num_hits: int) -> None:
        """Count a lookup in which `num_hits` of the request's tokens were cached."""
        if self.prefix_cache_stats and self._pool.caching and not request.skip_reading_prefix_cache:
            self.prefix_cache_stats.record(
                request.num_tokens, num_hits, preempted=request.num_preemptions > 0
            )

    def make_prefix_cache_stats(self) -> Any:
        """Return the statistics since the last call, or None if they are turned off."""
        stats = self.prefix_cache_stats
        self.prefix_cache_stats = stats and PrefixCacheStats()
        return stats
