# SPDX-License-Identifier: Apache-2.0
"""Time a decode step of 256 sequences through the Python package, and print the times as JSON.

The workload is that of `kvshm bench decode`, except that the leader and its one rank share a
thread. Each figure is in microseconds: the median of 512 steps, or their 99th percentile.

    step       from Leader.extend_many() to Leader.commit(), including the rank's calls
    scheduled  from Scheduler.plan() to Scheduler.commit(), which returns 256 Output objects
    rank       the part of `step` spent in Worker.next(), upload() and done()
"""

import json
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import kvshm
from spread import Figures, spread

N_SEQS, N_STEPS = 256, 512
TIMEOUT = 60


class Engine:
    """A leader and one rank whose model echoes its input tokens."""

    def __init__(self, leader: kvshm.Leader, worker: kvshm.Worker) -> None:
        self.leader = leader
        self.worker = worker
        self.rank_seconds: list[float] = []

    def run_plan(self) -> "array[int]":
        """Publish the planned step, run it on the rank, and return the sampled tokens."""
        tokens = self.leader.plan_tokens()
        self.leader.publish(tokens)

        start = time.perf_counter()
        n_entries = len(self.worker.next(TIMEOUT).entries)
        self.worker.upload()
        self.worker.done(tokens[:n_entries], timeout=TIMEOUT)
        self.rank_seconds.append(time.perf_counter() - start)

        self.leader.wait(TIMEOUT)
        return array("I", self.leader.reply())


@contextmanager
def start_engine() -> Iterator[Engine]:
    pool = kvshm.Pool(n_blocks=262144, max_seq_tokens=131072)
    with (
        kvshm.Leader(pool, n_ranks=1) as leader,
        kvshm.Worker(leader.name, 0, device="host", timeout=TIMEOUT) as worker,
    ):
        yield Engine(leader, worker)


def prompts() -> Iterator[range]:
    return (range(i, 2048 + 2 * i) for i in range(N_SEQS))


def time_leader() -> Figures:
    """Time steps that are planned with the leader's own calls."""
    with start_engine() as engine:
        leader, seqs = engine.leader, array("Q")
        for prompt in prompts():
            seqs.append(leader.create(prompt, max_tokens=4096))
            leader.admit(kvshm.Seq(seqs[-1]))
            leader.commit(engine.run_plan())

        seconds = []
        for _ in range(N_STEPS):
            start = time.perf_counter()
            leader.extend_many(seqs)
            leader.commit(engine.run_plan())
            seconds.append(time.perf_counter() - start)
    return spread("step", seconds) | spread("rank", engine.rank_seconds[-N_STEPS:])


def time_scheduler() -> Figures:
    """Time steps that the scheduler plans, once every request has finished its prefill."""
    with start_engine() as engine:
        scheduler = kvshm.Scheduler(engine.leader)
        for request_id, prompt in enumerate(prompts()):
            scheduler.submit(prompt, 2 * N_STEPS, request_id=request_id)

        seconds: list[float] = []
        while len(seconds) < N_STEPS:
            start = time.perf_counter()
            scheduler.plan()
            outputs = scheduler.commit(engine.run_plan())
            if len(outputs) == N_SEQS:
                seconds.append(time.perf_counter() - start)
    return spread("scheduled", seconds)


if __name__ == "__main__":
    figures = time_leader() | time_scheduler()
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))
