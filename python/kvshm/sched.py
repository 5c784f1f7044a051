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
    """As by kvshm_sched_create(3). It plans and commits; you publish and wait on the leader.

    Closing the leader closes it too.
    """

    def __init__(self, leader: Leader, *, chunk_tokens: int = 0, lookahead_tokens: int = 0) -> None:
        super().__init__("kvshm_sched")
        self.leader = leader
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
        lib.kvshm_sched_abort(self._open, handle_of(seq))

    def plan(self) -> None:
        lib.kvshm_sched_plan(self._open)

    def commit(self, tokens: Iterable[int] = ()) -> list[Output]:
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
        return read(SchedStats, lib.kvshm_sched_stats(self._open))
