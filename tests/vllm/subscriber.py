# SPDX-License-Identifier: Apache-2.0
"""Subscribe to `kvshm events --zmq` as a router would, and decode with vLLM's own classes.

kvshm runs in lockstep with vLLM and uses its block hashes, so vLLM's prefix cache says which keys
the subscriber must end up with. It falls behind by more batches than the publisher keeps, and
drops some later ones on purpose.
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from random import Random

from reference import DIFFERENCES  # isort: skip (it prepares the environment for vLLM)

import msgspec
import zmq
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch, ZmqEventPublisher
from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id, maybe_convert_block_hash

import kvshm
from lockstep import Lockstep
from workload import Workload

KEPT_BATCHES = 10_000
PATIENCE = 120
POOL = kvshm.Pool(
    eviction="lru",
    groups=(
        kvshm.Group("full", 0, 8),
        kvshm.Group("window", 12, 4),
        kvshm.Group("mamba", 0, 8),
    ),
    n_blocks=300,
    max_seqs=12,
    max_seq_tokens=128,
    max_step_tokens=64,
    draft_tokens=2,
    peek_tokens=1,
    event_slots=4096,
)


class Subscriber:
    def __init__(self, context, folder):
        self.live = context.socket(zmq.SUB)
        self.live.subscribe(b"")
        self.live.connect(f"ipc://{folder}/live")
        self.replays = context.socket(zmq.DEALER)
        self.replays.rcvtimeo = PATIENCE * 1000
        self.replays.connect(f"ipc://{folder}/replay")
        self.decoder = msgspec.msgpack.Decoder(KVEventBatch)
        self.next_batch = 1  # a request for 0 gets no batches
        self.keys = set()
        self.counts = Counter()

    def apply(self, number, payload):
        if number < self.next_batch:
            return
        self.next_batch = number + 1
        for event in self.decoder.decode(payload).events:
            self.counts[type(event).__name__] += 1
            if isinstance(event, BlockStored):
                assert len(event.token_ids) == event.block_size * len(event.block_hashes)
                self.keys.update((key, event.group_idx) for key in event.block_hashes)
            elif isinstance(event, BlockRemoved):
                self.keys.difference_update((key, event.group_idx) for key in event.block_hashes)
            else:
                self.keys.clear()

    def replayed(self, first):
        self.replays.send_multipart([b"", first.to_bytes(8, "big")])
        while (frames := self.replays.recv_multipart())[2] != ZmqEventPublisher.END_SEQ:
            yield int.from_bytes(frames[2], "big"), frames[3]

    def catch_up(self):
        self.counts["replays"] += 1
        for number, payload in self.replayed(self.next_batch):
            self.counts["batches beyond replay"] += max(number - self.next_batch, 0)
            self.apply(number, payload)

    def listen(self, random):
        while self.live.poll(0):
            _topic, number, payload = self.live.recv_multipart()
            number = int.from_bytes(number, "big")
            if random.random() < 0.2:
                self.counts["batches dropped"] += 1
                continue
            if number > self.next_batch:
                self.catch_up()
            self.apply(number, payload)


def keys_of_vllm(both):
    index = both.vllm.blocks.cached_block_hash_to_block._cache
    return {(maybe_convert_block_hash(get_block_hash(key)), get_group_id(key)) for key in index}


def run_unheard(workload, subscriber):
    """Run steps until the subscriber's place has left the publisher's replay buffer."""
    workload.resets = False
    while not list(subscriber.replayed(subscriber.next_batch + KEPT_BATCHES + 10)):
        for _ in range(500):
            workload.step()
            time.sleep(0.0005)
            while subscriber.live.poll(0):
                subscriber.live.recv_multipart()


def follow(both, workload, context, folder):
    subscriber = Subscriber(context, folder)
    subscriber.catch_up()
    subscriber.counts.clear()
    run_unheard(workload, subscriber)
    for check in range(10):
        for _ in range(200):
            workload.step()
            subscriber.listen(workload.random)
        deadline = time.monotonic() + PATIENCE
        while subscriber.keys != keys_of_vllm(both):
            if time.monotonic() > deadline:
                sys.exit(f"check {check}: the subscriber has other keys than the leader")
            subscriber.catch_up()
    if not all(subscriber.counts[name] for name in ("batches beyond replay", "batches dropped")):
        sys.exit(f"the subscriber lost too little to show anything: {subscriber.counts}")
    print(f"The subscriber had the leader's keys at 10 checks, {len(subscriber.keys)} at the last:")
    print(", ".join(f"{count} {name}" for name, count in subscriber.counts.items()))


def main(command):
    both = Lockstep(POOL, own_keys=True, differences=DIFFERENCES)
    context = zmq.Context()
    with tempfile.TemporaryDirectory() as folder:
        endpoints = [f"--endpoint=ipc://{folder}/live", f"--replay-endpoint=ipc://{folder}/replay"]
        with subprocess.Popen([command, "events", both.leader.name, *endpoints]) as publisher:
            try:
                follow(both, Workload(Random(1), both), context, folder)
            finally:
                both.close()
                context.destroy(linger=0)
    sys.exit(publisher.returncode)


if __name__ == "__main__":
    main(sys.argv[1])
