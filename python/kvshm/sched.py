# SPDX-License-Identifier: Apache-2.0
"""The optional continuous-batching scheduler."""

from collections.abc import Callable, Iterable

from ._library import (
    CData,
    Data,
    Handle,
    data_fields,
    ffi,
    flags,
    lib,
    make,
    read,
    token_array,
)
from .errors import Invalid
from .leader import Leader, handle_of
from .options import Keys, Retention
from .records import Output, SchedStats, Seq, read_outputs

MAX_SAMPLES: int = lib.KVSHM_MAX_SAMPLES
"""The most samples in one call of `Scheduler.submit_samples`."""


class Scheduler(Handle):
    """An optional continuous-batching scheduler with chunked prefill and preemption.

    For each step, call `plan`, then `Leader.publish` and `Leader.wait`, and then `commit`. Closing
    the scheduler aborts its requests. Closing the leader also closes the scheduler.

    Args:
        leader: A leader whose pool is reserved.
        chunk_tokens: The most tokens that one request gets in a step. The default is no limit.
        lookahead_tokens: Spare KV slots for a drafter after each entry's tokens.
        max_overtakes: For cache-aware admission: of the waiting requests of one priority, admit the
            one with the longest hit first. No request is overtaken more often than this. The
            default is to admit by arrival.
    """

    def __init__(
        self,
        leader: Leader,
        *,
        chunk_tokens: int = 0,
        lookahead_tokens: int = 0,
        max_overtakes: int = 0,
    ) -> None:
        super().__init__("kvshm_sched")
        self.leader: Leader = leader
        """The leader that the scheduler plans on."""
        opts = make(
            "kvshm_sched_opts",
            chunk_tokens=chunk_tokens,
            lookahead_tokens=lookahead_tokens,
            max_overtakes=max_overtakes,
        )
        lib.kvshm_sched_create(leader._open, opts, self._cell)
        leader._scheduler_cells.add(self._cell)

    @property
    def _open(self) -> CData:
        """As in Handle, after raising what the connector has raised in an earlier call."""
        self.leader._connector.check()
        return self._cell[0] or super()._open

    def _end(self, destroy: Callable[[CData], None]) -> None:
        if self._cell[0]:
            self.leader._connector.forbid_reentry()
        super()._end(destroy)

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
        data: Data = b"",
        external_tokens: int = 0,
        retain: Retention | None = None,
        plan_ahead: bool = True,
        hold: bool = False,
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
            data: Bytes of your own, such as sampling parameters. The ranks get them in
                `Step.started_data` at each admission.
            external_tokens: As for `Leader.admit`. After a preemption those tokens are computed.
            retain: How to protect the request's cached blocks when it finishes.
            plan_ahead: Pass False to plan each token only once the one before it has committed, as
                a grammar needs.
            hold: When the request finishes, its sequence keeps its row and blocks until you call
                `Leader.free`. This implies `plan_ahead=False`.

        Raises:
            NeverFits: The prompt and the output together exceed the maximum length.
            TooLarge: `data` exceeds the leader's `payload_bytes`.
        """
        (seq,) = self.submit_samples(
            tokens,
            output_tokens,
            1,
            request_id=request_id,
            stop_tokens=stop_tokens,
            priority=priority,
            keys=keys,
            parent=parent,
            parent_tokens=parent_tokens,
            encoder_tokens=encoder_tokens,
            lookup=lookup,
            data=data,
            external_tokens=external_tokens,
            retain=retain,
            plan_ahead=plan_ahead,
            hold=hold,
        )
        return seq

    def submit_samples(
        self,
        tokens: Iterable[int],
        output_tokens: int,
        n_samples: int,
        *,
        request_id: int = 0,
        stop_tokens: Iterable[int] = (),
        priority: int = 0,
        keys: Keys | None = None,
        parent: Seq | None = None,
        parent_tokens: int = 0,
        encoder_tokens: int = 0,
        lookup: bool = True,
        data: Data = b"",
        external_tokens: int = 0,
        retain: Retention | None = None,
        plan_ahead: bool = True,
        hold: bool = False,
    ) -> list[Seq]:
        """Queue several outputs of one prompt, and return a handle for each.

        Each sample is a request of its own. The others wait for sample 0 to compute the prompt, and
        then fork it. The exceptions are those of `submit`.

        Args:
            tokens: The prompt's token ids.
            output_tokens: The most tokens to generate for each sample.
            n_samples: The number of outputs, from 1 to `MAX_SAMPLES`.
            request_id: The id of sample 0. Sample `i` has the id `request_id + i`.
            stop_tokens: As for `submit`.
            priority: As for `submit`.
            keys: As for `submit`.
            parent: As for `submit`.
            parent_tokens: As for `submit`.
            encoder_tokens: As for `submit`.
            lookup: As for `submit`, for sample 0.
            data: As for `submit`. Every sample gets the same bytes.
            external_tokens: As for `submit`, for sample 0.
            retain: As for `submit`.
            plan_ahead: As for `submit`.
            hold: As for `submit`.
        """
        if not 1 <= n_samples <= MAX_SAMPLES:
            raise Invalid(f"n_samples is {n_samples}, but must be from 1 to {MAX_SAMPLES}")
        prompt, stops = token_array(tokens), token_array(stop_tokens)
        opts = make(
            "kvshm_request_opts",
            flags=flags(
                {
                    lib.KVSHM_SEQ_NO_LOOKUP: not lookup,
                    lib.KVSHM_REQUEST_NO_AHEAD: not plan_ahead,
                    lib.KVSHM_REQUEST_HOLD: hold,
                }
            ),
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
            n_samples=n_samples,
            external_tokens=external_tokens,
            retain=retain._to_c() if retain else None,
            **data_fields(data),
        )
        seqs = ffi.new("kvshm_seq[]", opts.n_samples)
        lib.kvshm_sched_submit(self._open, opts, seqs)
        return list(seqs)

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
        """Fill the leader's open plan, most urgent request first, and preempt others if need be.

        Publish the plan next, even if it has no entries: it then tells the ranks of requests that
        have ended, or carries transfers.

        Raises:
            Wait: There is nothing to publish until a step commits, a transfer ends, a request
                arrives or you free a sequence of your own. So an idle scheduler raises it too. A
                request may have been preempted even so.
        """
        lib.kvshm_sched_plan(self._open)

    def commit(self, tokens: Iterable[int] = ()) -> list[Output]:
        """Commit the oldest step in flight, and end the requests that it finishes.

        Their handles stay valid until the next commit, as after `Leader.finish`.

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
        return read_outputs(outputs[0], n_outputs[0])

    def stats(self) -> SchedStats:
        """Return a snapshot of the scheduler's counters."""
        return read(SchedStats, lib.kvshm_sched_stats(self._open))
