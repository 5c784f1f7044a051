# SPDX-License-Identifier: Apache-2.0
"""Offer Mamba states to a connector.

A connector finds a block of attention by its position in the table. A state is of one length only,
and is soon overwritten or freed, so the manager must say which block has it.
"""

from typing import Any

from vllm.v1.kv_cache_interface import get_mamba_prefill_checkpoint_position

from ..leader import Leader
from ..options import KEEP_ALL, Pool
from .sequences import Held

Offer = tuple[int, int, int]
"""A cache group, a block, and the length whose state the block has once the step has run."""


class StateOffers:
    """Collects a step's states at the lengths at which vLLM's own manager would cache them."""

    def __init__(self, leader: Leader, pool: Pool) -> None:
        self._leader, self._pool = leader, pool
        self._groups = [g for g, group in enumerate(pool.groups) if group.kind == "mamba"]
        self._block_tokens = pool.groups[self._groups[0]].block_tokens
        self._align_tokens = leader.pool.align_tokens
        self._spans: dict[str, tuple[Held, int, int]] = {}

    def note(self, held: Held, start: int, end: int) -> None:
        """The open plan computes the request's tokens from `start` to `end`."""
        if (
            end - start > 1
            or end % self._block_tokens == 0
            or end <= held.request.num_prompt_tokens
        ):
            self._spans[held.request.request_id] = held, start, end

    def take(self) -> dict[str, list[Offer]]:
        """Return the offers of each request that is still in the plan, before that is published."""
        spans, self._spans = self._spans, {}
        found = {id_: self._find(*span) for id_, span in spans.items() if span[0].lengths}
        return {id_: offers for id_, offers in found.items() if offers}

    def _longest_hit(self, n_tokens: int) -> int:
        drops = self._pool.drop_last
        hashed_peek = 0 if drops else self._pool.peek_tokens
        return int(
            get_mamba_prefill_checkpoint_position(n_tokens, self._align_tokens, drops, hashed_peek)
        )

    def _is_kept(self, request: Any, n_tokens: int) -> bool:
        size, every = self._block_tokens, self._pool.keep_every_tokens
        resume = self._longest_hit(request.num_prompt_tokens)
        if n_tokens % size:
            return n_tokens == resume
        resumes = (resume, request.num_prompt_tokens - 1, request.shared_prefix_boundary)
        is_at_interval = every == KEEP_ALL or bool(every and n_tokens % every == 0)
        return is_at_interval or any(n_tokens == n - n % size for n in resumes)

    def _find(self, held: Held, start: int, end: int) -> list[Offer]:
        request, size = held.request, self._block_tokens
        running = (end - 1) // size
        states = []
        if end <= request.num_tokens:  # Otherwise the step has drafts, or a token is not known yet.
            if running > (start - 1) // size + 1:  # A block in between is for a checkpoint.
                states.append((running - 1, self._longest_hit(end)))
            if end % size == 0:
                states.append((running, end))
        offers = [
            (group, block, n_tokens)
            for cell, n_tokens in states
            if self._is_kept(request, n_tokens)
            for group in self._groups
            if (block := self._leader.blocks(held.seq, group, cell)[0])
        ]
        # A state inside a block is copied out of the way before the next step advances it.
        if start % size and start > held.hit_tokens and self._is_kept(request, start):
            row = self._leader.get(held.seq).row
            offers += [
                (copy.group, copy.target, start)
                for copy in self._leader.plan_batch().copies
                if copy.row == row and copy.group in self._groups
            ]
        return offers
