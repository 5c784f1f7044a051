# SPDX-License-Identifier: Apache-2.0
"""The optional continuous-batching scheduler."""

from collections.abc import Iterable

from ._library import (
    CData,
    Handle,
    ffi,
    flags,
    lib,
    make,
    read,
    read_records,
    token_array,
)
from .leader import Leader, handle_of
from .options import Keys
from .records import Output, SchedStats, Seq


class Scheduler(Handle):
    """An optional continuous-batching scheduler with chunked prefill and preemption.

    For each step, call `plan`, then `Leader.publish` and `Leader.wait`, and then `commit`. Closing
    the scheduler aborts its requests. Closing the leader also closes the scheduler.

    Args:
        leader: A leader whose pool is reserved.
        chunk_tokens: The most tokens that one request gets in a step. The default is no limit.
        lookahead_tokens: Spare KV slots for a drafter after each entry's tokens.
    """

    def __init__(self, leader: Leader, *, chunk_tokens: int = 0, lookahead_tokens: int = 0) -> None:
        super().__init__("kvshm_sched")
        self.leader: Leader = leader
        """The leader that the scheduler plans on."""
        opts = make(
            "kvshm_sched_opts", chunk_tokens=chunk_tokens, lookahead_tokens=lookahead_tokens
        )
        lib.kvshm_sched_create(leader._open, opts, self._cell)
        leader._scheduler_cells.add(self._cell)

    def _destroy(self, pointer: CData) -> None:
        self.leader._scheduler_cells.discard(self._cell)
        lib.kvshm_sched_close(pointer)

    def submit(
        self,
        tokens: Iterable[int],
        output_tokens: int,
        *,
        request_id: int = 0,
        stop_tokens: Iterable[int] = (),
        priority: int = 0,
        keys: Keys | None = None,
        parent: Seq | None = None,
        parent_tokens: int = 0,
        encoder_tokens: int = 0,
        lookup: bool = True,
    ) -> Seq:
        """Queue a request, and return its handle.

        Args:
            tokens: The prompt's token ids.
            output_tokens: The most tokens to generate. With 0, the request ends after its prefill.
            request_id: A 64-bit id of your choice, which each `Output` carries.
            stop_tokens: Token ids that end the output.
            priority: Lower values are served first and preempted last. Ties go by arrival.
            keys: What the KV depends on besides the tokens.
            parent: A sequence to fork from, as in `Leader.create`.
            parent_tokens: How many of the parent's tokens come before `tokens`.
            encoder_tokens: The length of the encoder's output, for cross-attention.
            lookup: Pass False to compute the whole prompt even if it is cached.

        Raises:
            NeverFits: The prompt and the output together exceed the maximum length.
        """
        prompt, stops = token_array(tokens), token_array(stop_tokens)
        opts = make(
            "kvshm_request_opts",
            flags=flags({lib.KVSHM_SEQ_NO_LOOKUP: not lookup}),
            request_id=request_id,
            tokens=prompt,
            stop_tokens=stops,
            n_tokens=len(prompt),
            n_stop_tokens=len(stops),
            output_tokens=output_tokens,
            priority=priority,
            keys=keys._to_c() if keys else None,
            parent=parent or 0,
            parent_tokens=parent_tokens,
            encoder_tokens=encoder_tokens,
        )
        seq = ffi.new("kvshm_seq *")
        lib.kvshm_sched_submit(self._open, opts, seq)
        return Seq(seq[0])

    def abort(self, seq: Seq) -> None:
        """End a request without further output.

        Args:
            seq: The handle that `submit` returned.

        Raises:
            Stale: The request has already ended, or is not this scheduler's.
            Busy: A later admission in the open plan has hit blocks that this request is to write.
        """
        lib.kvshm_sched_abort(self._open, handle_of(seq))

    def plan(self) -> None:
        """Fill the leader's open plan, and preempt requests if blocks run out.

        With no request and no step in flight, the plan stays empty.

        Raises:
            Wait: There is nothing to publish until the oldest step commits. If no step is in
                flight, call `Leader.wait_transfer`. A request may have been preempted even so.
        """
        lib.kvshm_sched_plan(self._open)

    def commit(self, tokens: Iterable[int] = ()) -> list[Output]:
        """Commit the oldest step in flight, and free the requests that it finishes.

        Args:
            tokens: The sampled token ids, as for `Leader.commit`.

        Returns:
            One output for each new token, and one for each request that ended without a token.

        Raises:
            Invalid: The scheduler has filled a plan that is not yet published or cancelled.
        """
        samples = token_array(tokens)
        outputs, n_outputs = ffi.new("struct kvshm_output **"), ffi.new("uint32_t *")
        lib.kvshm_sched_commit(
            self._open,
            samples if len(samples) else ffi.NULL,
            len(samples),
            outputs,
            n_outputs,
        )
        return read_records(Output, outputs[0], n_outputs[0])

    def stats(self) -> SchedStats:
        """Return a snapshot of the scheduler's counters."""
        return read(SchedStats, lib.kvshm_sched_stats(self._open))
