# SPDX-License-Identifier: Apache-2.0
"""Keep a sequence in the leader for each of vLLM's requests, with its tokens and block hashes.

The prefix cache is keyed by vLLM's own hashes. The leader hears of a request's output only when
that matters, which for most tokens is when they complete a block.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..errors import Wait
from ..leader import KEY_BYTES, Leader
from ..records import Seq, SeqState


@dataclass(slots=True, eq=False)
class Held:
    """What the plug-in knows about one request."""

    request: Any
    seq: Seq
    n_tokens: int
    """How many of the request's tokens the leader has been told."""
    n_keys: int = 0
    """How many of its block hashes the leader has been given."""
    lengths: list[int] = field(default_factory=list)
    """How many blocks vLLM knows of in each cache group. It is empty while the request has none."""
    room_tokens: int = 0
    """The length to which the request can decode without a new block."""
    hit_tokens: int = 0
    """Its hit in the pool at its last admission."""
    load_tokens: int = 0
    """The length to which a connector is loading it, or 0."""
    was_stopped: bool = False
    """It has lost its blocks, and the leader may have placeholders for tokens that never came."""


class Sequences(dict[str, Held]):
    """Each request's record, by its id."""

    def __init__(self, leader: Leader, hash_tokens: int, has_encoder: bool) -> None:
        self._leader = leader
        self._hash_tokens = hash_tokens
        self._has_encoder = has_encoder
        self._n_created = 0

    def find_waiting(self, request: Any) -> Held:
        """Return the record of a request that has no blocks, with its sequence up to date.

        Raises:
            Wait: A step in flight still uses its old blocks.
        """
        held = self.get(request.request_id) or self._create(request)
        if held.was_stopped or held.n_tokens != request.num_tokens:
            # Unless its prompt has grown, new tokens are the output of steps that were in flight.
            if held.was_stopped and held.n_tokens >= request.num_prompt_tokens:
                self.tell_output(held)
            self._cut(held, min(held.n_tokens, request.num_tokens))
            held.was_stopped = False
        self.tell_keys(held)
        return held

    def _create(self, request: Any) -> Held:
        self._n_created += 1
        inputs = range(len(request.mm_features) if self._has_encoder else 0)
        seq = self._leader.create(
            request.all_token_ids[:],
            request_id=self._n_created,
            request_name=request.request_id,
            encoder_tokens=sum(map(request.get_num_encoder_embeds, inputs)),
            lookup=not request.skip_reading_prefix_cache,
            own_keys=True,
        )
        held = self[request.request_id] = Held(request, seq, request.num_tokens)
        return held

    def tell_output(self, held: Held) -> None:
        """Tell the leader the request's new tokens. That also tells it of accepted drafts."""
        if new := held.request.all_token_ids[held.n_tokens :]:
            self._leader.set_output(held.seq, held.n_tokens, new)
            held.n_tokens += len(new)

    def tell_keys(self, held: Held) -> None:
        """Give the leader the block hashes that it lacks, and the tokens that they cover."""
        # NIXL can take a prompt's last tokens away, and leaves their hashes.
        n_keys = held.request.num_tokens // self._hash_tokens
        if new := held.request.block_hashes[held.n_keys : n_keys]:
            self.tell_output(held)
            self._leader.add_keys(held.seq, [digest.ljust(KEY_BYTES, b"\0") for digest in new])
            held.n_keys += len(new)

    def _cut(self, held: Held, n_kept: int) -> None:
        """Make the leader's tokens the request's, given that the first `n_kept` agree."""
        self._leader.truncate(held.seq, n_kept, held.request.all_token_ids[n_kept:])
        held.n_tokens = held.request.num_tokens
        held.n_keys = self._leader.get(held.seq).n_keys

    def rewrite(self, held: Held, n_kept: int) -> None:
        """The request's tokens have changed from position `n_kept` on."""
        held.n_tokens = min(held.n_tokens, n_kept)
        try:
            self._cut(held, held.n_tokens)
        except Wait:
            self._leader.preempt(held.seq)
        self.follow_roll_back(held)

    def follow_roll_back(self, held: Held) -> None:
        """Have vLLM go on from where the sequence does, which may be its start."""
        info = self._leader.get(held.seq)
        is_running = info.state == SeqState.RUNNING
        groups = range(len(held.lengths) if is_running else 0)
        held.lengths = [len(self._leader.blocks(held.seq, g)) for g in groups]
        held.room_tokens = 0
        held.was_stopped = not is_running
        held.request.num_computed_tokens = info.committed_tokens if is_running else 0

    def release(self, held: Held, for_good: bool) -> None:
        """Release a request's blocks, once no step that is yet to commit uses them."""
        if held.lengths:
            with suppress(Wait):  # It is in the open plan, so the leader has all its keys.
                self.tell_output(held)
                self.tell_keys(held)
        if for_good:
            self._leader.free(self.pop(held.request.request_id).seq)
        else:
            self._leader.preempt(held.seq)
        held.lengths, held.load_tokens, held.was_stopped = [], 0, True
