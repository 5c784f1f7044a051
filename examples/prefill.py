# SPDX-License-Identifier: Apache-2.0
"""The leader of a prefill group, which computes prompts and leaves their KV in a store."""

import json
from collections.abc import Iterator

import kvshm

TIMEOUT = 600


def run_step(scheduler: kvshm.Scheduler) -> list[kvshm.Output]:
    """Run one step. If there is nothing to run yet, wait for the store instead."""
    leader = scheduler.leader
    try:
        scheduler.plan()
    except kvshm.Wait:
        leader.wait_transfer(TIMEOUT)
        return []
    leader.publish(leader.plan_tokens())
    leader.wait(TIMEOUT)
    return scheduler.commit(json.loads(leader.reply())["tokens"])


def wait_stored(scheduler: kvshm.Scheduler, seq: kvshm.Seq, tier: kvshm.Tier) -> int:
    """Return how many of a finished sequence's tokens another group can hit in the tier."""
    while True:
        try:
            return scheduler.leader.wait_stored(seq, tier, TIMEOUT)
        except kvshm.Wait:  # The last saves reach the ranks in a step.
            run_step(scheduler)


def prefill(leader: kvshm.Leader, prompts: list[list[int]], tier: kvshm.Tier) -> Iterator[int]:
    """Compute each prompt in turn, and yield the number of its tokens that are in the tier."""
    scheduler = kvshm.Scheduler(leader)
    for request, prompt in enumerate(prompts):
        seq = scheduler.submit(prompt, output_tokens=0, request_id=request, hold=True)
        while not run_step(scheduler):
            pass
        leader.finish(seq)
        yield wait_stored(scheduler, seq, tier)
        leader.free(seq)
