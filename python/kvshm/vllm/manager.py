# SPDX-License-Identifier: Apache-2.0
"""A replacement for vLLM's KVCacheManager, built on a kvshm leader without ranks.

vLLM reuses a block as soon as it has scheduled the last step that needs it, and relies on its
workers running steps in order. So this manager commits each step as soon as it is scheduled. But a
connector's load does not wait for earlier steps. Beside one, a step commits only when it has run.

vLLM schedules after drafts before it knows how many were accepted. The leader plans only the one
token that is sure, with slots for the rest, and learns of accepted drafts from the output.
"""

from array import array
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from types import SimpleNamespace
from typing import Any, NamedTuple

from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.request import RequestStatus

from ..errors import Busy, Invalid, NeverFits, NoRoom, Wait
from ..leader import Leader
from ..records import Seq
from .blocks import BlockIds, Blocks
from .config import name_of
from .events import Events
from .pool import pool_of
from .sequences import Held, Sequences
from .states import Offer, StateOffers

_FIXED_KINDS = ("circular", "cross")  # Their rows do not grow with the sequence.


class _Step(NamedTuple):
    """A step that vLLM has scheduled, and whose output it has yet to take."""

    n_samples: int
    """How many ids its commit takes. It is 0 for an empty step, which is not published."""
    loads: list[tuple[Held, BlockIds]]
    """The requests that a connector loads within the step, with their blocks at that time."""


class Manager:
    """Implements the part of KVCacheManager that vLLM's scheduler and connectors call.

    Args:
        scheduler: A scheduler that vLLM has constructed.

    Raises:
        Invalid: The pool cannot hold one request of the maximum length.
    """

    def __init__(self, scheduler: Any) -> None:
        config = scheduler.vllm_config
        pool = self._pool = pool_of(scheduler)
        self.leader = Leader(
            pool,
            n_ranks=0,
            commits_early=True,
            steps_in_flight=config.max_concurrent_batches,
            name=name_of(config),
            n_beacons=scheduler.watch.n_beacons,
            stall_ms=scheduler.watch.stall_ms,
        )
        longest = self.leader.pool.max_seq_tokens
        if config.model_config.original_max_model_len == -1:  # It is to be the longest that fits.
            config.model_config.max_model_len = scheduler.max_model_len = longest
        elif longest < pool.max_seq_tokens:
            self.leader.close()
            raise Invalid(
                f"--max-model-len is {pool.max_seq_tokens}, but kvshm can hold a request of only "
                f"{longest} tokens in {pool.n_blocks} blocks: lower it to that, or give the KV "
                "cache more memory"
            )
        self._has_connector = scheduler.connector is not None
        self._commits_late: bool = scheduler.defer_block_free
        self._common_tokens: int = scheduler.block_size
        self._block_tokens = [group.block_tokens * group.cp_ranks for group in pool.groups]
        self._growing = [g for g, group in enumerate(pool.groups) if group.kind not in _FIXED_KINDS]
        self._has_states = any(group.kind == "mamba" for group in pool.groups)
        self._placeholders = memoryview(array("I", bytes(4 * pool.max_seqs)))
        self._held = Sequences(self.leader, scheduler.hash_block_size, scheduler.is_encoder_decoder)
        self._steps: deque[_Step] = deque()
        self.step = 0  # The newest that is published. vLLM's empty steps are not.

        # These are of the step that vLLM is scheduling.
        self._deferred: list[Seq] = []  # Decodes that need no new block, and cannot be refused.
        self._loads: list[tuple[Held, BlockIds]] = []
        self._being_loaded: set[int] = set()
        self._clears: list[int] = []
        self._lacks_state = False  # Whether the last lookup gave a hit without its Mamba states.

        offers_states = self._has_connector and self._has_states and pool.caching
        self._offers = StateOffers(self.leader, pool) if offers_states else None
        self._events = Events(self.leader.name, scheduler) if pool.event_slots else None
        self._released: list[Any] = []

        self.prefix_cache_stats = PrefixCacheStats() if scheduler.log_stats else None
        self.empty_kv_cache_blocks = Blocks(tuple([] for _ in pool.groups))
        self.coordinator = SimpleNamespace(
            single_type_managers=[
                SimpleNamespace(block_size=manager.block_size, kv_cache_spec=manager.kv_cache_spec)
                for manager in scheduler.kv_cache_manager.coordinator.single_type_managers
            ]
        )
        # vLLM calls this to release the source blocks of copies, which the leader does by itself.
        self.block_pool = SimpleNamespace(free_blocks=lambda blocks: None)

    def close(self) -> None:
        """Remove the pool's shared memory."""
        if self._events:
            self._events.close()
        self.leader.close()

    # ---- Requests ----

    def arrive(self, request: Any) -> None:
        """Create a new request's sequence now, so that its wait in the queue can be seen."""
        self._held.find_waiting(request)

    def tell_output(self, request: Any) -> None:
        """Bring the leader up to date before vLLM rewrites the end of a streaming session."""
        self._held.tell_output(self._held[request.request_id])

    def rewrite(self, request: Any, n_kept: int) -> None:
        """Tell the leader that the request's tokens from position `n_kept` on have changed."""
        self._held.rewrite(self._held[request.request_id], n_kept)

    def free(self, request: Any) -> None:
        """Release the blocks of a request that has finished or is being preempted."""
        self._flush()
        if held := self._held.get(request.request_id):
            # One whose load has failed comes back as a sequence that looks nothing up.
            has_failed = held.load_tokens > 0 and request.skip_reading_prefix_cache
            self._held.release(held, for_good=request.is_finished() or has_failed)
            if self._events:
                self._released.append(request)

    def pop_blocks_for_free(self, request: Any) -> list[Any]:
        """Free a request that is in a step in flight. The leader holds its blocks for that step."""
        self.free(request)
        return []

    # ---- Lookup and allocation ----

    def get_computed_blocks(
        self, request: Any, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int]:
        """Return no blocks, the length of the prefix-cache hit, and `Hit.junction_tokens`.

        vLLM only passes the blocks back to allocate_slots(), which does not need them.
        """
        self._flush()
        self._lacks_state = False
        with suppress(Wait):
            seq = self._held.find_waiting(request).seq
            return self.empty_kv_cache_blocks, *self.leader.lookup(seq)
        return self.empty_kv_cache_blocks, 0, 0

    def get_computed_blocks_for_connector(
        self, request: Any, max_cache_hit_length: int | None = None
    ) -> tuple[Blocks, int, int, bool]:
        """The same, for a connector that always loads the states. Say if the hit lacks them."""
        blocks, n_tokens, junction = self.get_computed_blocks(request)
        if junction and self._has_states:
            n_attended = self.leader.lookup_attention(self._held[request.request_id].seq)
            if n_tokens < n_attended < request.num_tokens - 1:
                self._lacks_state = True
                return blocks, n_attended, 0, True
        return blocks, n_tokens, junction, False

    def truncate_computed_blocks(self, blocks: Blocks, num_computed_tokens: int) -> Blocks:
        """Return no blocks again. The leader cuts a hit back for a load, as vLLM does."""
        return blocks

    def allocate_slots(
        self, request: Any, num_new_tokens: int, num_lookahead_tokens: int = 0, **admission: Any
    ) -> Blocks | None:
        """Admit or extend a request. Return its new blocks, or None if there is no room."""
        held = self._held.get(request.request_id)
        try:
            if not (held and held.lengths):
                return self._admit(request, num_new_tokens, num_lookahead_tokens, **admission)
            if len(request.block_hashes) > held.n_keys:
                self._held.tell_keys(held)
            start = request.num_computed_tokens
            end, n_left = start + num_new_tokens, request.num_tokens - start
            if n_left <= 1 and end <= held.room_tokens:
                self._deferred.append(held.seq)
                return self.empty_kv_cache_blocks
            self._flush()
            self._held.tell_output(held)
            self.leader.extend(
                held.seq,
                max(min(num_new_tokens, n_left), 1),
                lookahead_tokens=num_lookahead_tokens,
                reach_tokens=end,
            )
        except (NoRoom, Wait, NeverFits):
            return None
        if self._offers:
            self._offers.note(held, start, end)
        ids = self._take_new_blocks(held)
        held.room_tokens = self._room_tokens(held, end, num_lookahead_tokens) if n_left <= 1 else 0
        return Blocks(ids)

    def _admit(
        self,
        request: Any,
        n_tokens: int,
        lookahead_tokens: int,
        num_new_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
        skip_zeroing_group_ids: Collection[int] = (),
        **unused: Any,
    ) -> Blocks:
        """Admit a request that vLLM has just looked up, and return all its blocks.

        The leader repeats the lookup, and the pool's options cover vLLM's other arguments.
        """
        self._flush()
        held = self._held.find_waiting(request)
        start = num_new_computed_tokens + num_external_computed_tokens
        load_tokens = start if num_external_computed_tokens else 0
        self.leader.admit(
            held.seq,
            n_tokens,
            external_tokens=load_tokens,
            lookahead_tokens=lookahead_tokens,
            # Beyond what the leader plans: padding drafts, or a prompt's last token that is loaded.
            reach_tokens=start + n_tokens,
            reserve=self._has_connector,
            own_load=bool(load_tokens),
            loads_state=self._lacks_state,
        )
        held.lengths = [0] * len(self._pool.groups)
        held.room_tokens = 0
        held.hit_tokens, held.load_tokens = num_new_computed_tokens, load_tokens
        ids = self._take_new_blocks(held)
        if not n_tokens:
            self._being_loaded.update(*(ids[group] for group in skip_zeroing_group_ids))
        elif load_tokens:
            self._loads.append((held, ids))
        if self._offers and n_tokens:
            self._offers.note(held, start, start + n_tokens)
        if self._events and getattr(request, "kv_cache_report_mode", None) == "full":
            for g, group in enumerate(self._pool.groups):
                if group.kind in ("full", "compressed"):
                    self._events.report_hit(request, g, self._block_tokens[g], held.hit_tokens)
        return Blocks(ids)

    def _take_new_blocks(self, held: Held) -> BlockIds:
        """Return the blocks that the request has gained since vLLM was last told."""
        new = tuple(self.leader.blocks(held.seq, g, n) for g, n in enumerate(held.lengths))
        held.lengths = [n + len(ids) for n, ids in zip(held.lengths, new, strict=True)]
        return new

    def _room_tokens(self, held: Held, end: int, lookahead_tokens: int) -> int:
        """Return how far the decode steps after one that ends at `end` go without a new block."""
        rooms = (
            # A state moves at the end of its block, however long the row, and is offered there.
            end + -end % self._block_tokens[g] - 1
            if self._pool.groups[g].kind == "mamba"
            else held.lengths[g] * self._block_tokens[g] - lookahead_tokens
            for g in self._growing
        )
        return min(rooms, default=0)

    def _flush(self) -> None:
        """Plan the deferred decodes in one call, which is much faster than one call for each."""
        if self._deferred:
            self.leader.extend_many(self._deferred)
            self._deferred.clear()

    def cache_blocks(self, request: Any, num_computed_tokens: int) -> None:
        """Cache what a step has computed, or what an asynchronous load has brought."""
        held = self._held[request.request_id]
        if held.load_tokens and request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            valid_tokens = 0 if self._lacks_last_chunk(held) else num_computed_tokens
            self.leader.end_load(held.seq, valid_tokens)
            if valid_tokens < held.load_tokens:
                self._held.follow_roll_back(held)
            held.load_tokens = 0
        elif len(request.block_hashes) > held.n_keys:
            self._held.tell_keys(held)

    def _lacks_last_chunk(self, held: Held) -> bool:
        """A peer that has computed a chunk to its end has freed it, but the last token reads it."""
        return held.load_tokens == held.n_tokens and any(
            group.kind == "chunked" and held.n_tokens % group.span_tokens == 0
            for group in self._pool.groups
        )

    # ---- Rows ----

    def get_block_ids(self, request_id: str) -> BlockIds:
        """Return the request's block ids in each cache group."""
        held = self._held.get(request_id)
        groups = range(len(self._pool.groups))
        return tuple(
            self.leader.blocks(held.seq, g) if held and held.lengths else [] for g in groups
        )

    def get_blocks(self, request_id: str) -> Blocks:
        """Return the request's blocks in each cache group."""
        n_hit = [0] * len(self._pool.groups)
        for g in self._growing:
            n_hit[g] = self._held[request_id].hit_tokens // self._block_tokens[g]
        return Blocks(self.get_block_ids(request_id), n_hit)

    def get_block_ids_for_computed_tokens(
        self, request_id: str, num_computed_tokens: int
    ) -> BlockIds:
        """Return the same ids, without the blocks of attention that lie after that many tokens."""
        ids = self.get_block_ids(request_id)
        for g in self._growing:
            if self._pool.groups[g].kind != "mamba":
                del ids[g][-(-num_computed_tokens // self._pool.groups[g].block_tokens) :]
        return ids

    def remove_skipped_blocks(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, because each commit has released the blocks that a window has passed."""

    def record_blocks_for_zeroing(self, request_id: str, start_token: int) -> None:
        """Do nothing, because a short load gives its blocks back, and new ones are cleared."""

    def evict_blocks(self, block_ids: set[int]) -> None:
        """Do nothing, because the blocks of a failed load were never cached."""

    # ---- Steps ----

    def new_step_starts(self) -> None:
        """Do nothing, because the leader always has an open plan."""

    def take_boundary_state_offloads(self) -> dict[str, list[Offer]]:
        """Return the Mamba states that a connector may save after this step."""
        return self._offers.take() if self._offers else {}

    def finalize_partial_tail_offloads(self, request: Any) -> list[Offer]:
        """Return nothing. Only connectors that work on vLLM's own pool can hold on to a state."""
        return []

    def take_kv_cache_block_copies(self) -> tuple[list[Any], list[Any]]:
        """Publish the step, and return the blocks that the workers must copy.

        vLLM calls this once in each step, after its plan is final.
        """
        self._flush()
        batch = self.leader.plan_batch()
        self._clears = [block for block in batch.clears if block not in self._being_loaded]
        self._steps.append(_Step(batch.n_samples, self._loads))
        self._loads, self._being_loaded = [], set()
        if batch.n_samples:
            self.step = batch.step
            self.leader.publish()
            if not self._commits_late:
                self.leader.commit(self._placeholders[: batch.n_samples])
        return [KVCacheBlockCopy(copy.source, copy.target) for copy in batch.copies], []

    def take_new_block_ids(self) -> list[int]:
        """Return the blocks that the workers must fill with zeros in this step."""
        return self._clears

    def step_ran(self, invalid_blocks: set[int]) -> set[str]:
        """The oldest step has run. Return the requests that it loaded into an invalid block."""
        step, failed = self._steps.popleft(), set()
        if step.n_samples:
            if self._commits_late:
                self.leader.commit(self._placeholders[: step.n_samples])
            self.leader.step_ran()
        for held, ids in step.loads:
            if not held.load_tokens:  # It was aborted or preempted meanwhile.
                continue
            if invalid_blocks and not invalid_blocks.isdisjoint(chain(*ids)):
                failed.add(held.request.request_id)
            else:
                self.leader.end_load(held.seq, held.load_tokens)
                held.load_tokens = 0
        return failed

    def take_events(self) -> list[Any]:
        """Return the KV events since the last call."""
        if not self._events:
            return []
        released, self._released = self._released, []
        running = (held.request for held in self._held.values() if held.lengths)
        return self._events.take(chain(running, released))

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
