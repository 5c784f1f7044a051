# SPDX-License-Identifier: Apache-2.0
"""The optional continuous-batching scheduler."""

from collections.abc import Iterable
from ctypes import POINTER, byref, c_uint32, c_uint64, c_void_p

from . import _structs as c
from ._library import Handle, lib, make, read, token_array
from .leader import Leader, handle_of
from .options import Keys, flags
from .records import Output, SchedStats, Seq


class Scheduler(Handle):
    """As by kvshm_sched_create(3). It plans and commits; you publish and wait on the leader.

    Closing the leader closes it too.
    """

    def __init__(self, leader: Leader, *, chunk_tokens: int = 0, lookahead_tokens: int = 0) -> None:
        super().__init__()
        self.leader = leader
        opts = make(c.SchedOpts, chunk_tokens=chunk_tokens, lookahead_tokens=lookahead_tokens)
        lib.kvshm_sched_create(leader._open, byref(opts), byref(self._pointer))
        leader._dependents.add(self)

    def _destroy(self, pointer: c_void_p) -> None:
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
            c.RequestOpts,
            flags=flags(not lookup),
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
        seq = c_uint64()
        lib.kvshm_sched_submit(self._open, byref(opts), byref(seq))
        return Seq(seq.value)

    def abort(self, seq: Seq) -> None:
        lib.kvshm_sched_abort(self._open, handle_of(seq))

    def plan(self) -> None:
        lib.kvshm_sched_plan(self._open)

    def commit(self, tokens: Iterable[int] = ()) -> list[Output]:
        samples = token_array(tokens)
        outputs, n_outputs = POINTER(c.Output)(), c_uint32()
        lib.kvshm_sched_commit(
            self._open,
            samples if len(samples) else None,
            len(samples),
            byref(outputs),
            byref(n_outputs),
        )
        return [read(Output, output) for output in outputs[: n_outputs.value]]

    def stats(self) -> SchedStats:
        return read(SchedStats, lib.kvshm_sched_stats(self._open).contents)
