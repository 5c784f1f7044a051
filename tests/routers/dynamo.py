# SPDX-License-Identifier: Apache-2.0
"""Dynamo's own indexer follows `kvshm events`, and must score each prompt as the leader does.

usage: dynamo.py KVSHM DYNAMO_PYTHON [unittest's options]

DYNAMO_PYTHON is an interpreter that has ai-dynamo-runtime. The indexer can only listen on all
addresses, so the tests run in a network namespace of their own.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
import urllib.request
from contextlib import ExitStack, suppress
from random import Random

import kvshm
from kvshm import Tier

PATIENCE = 60
BLOCK_TOKENS = 16
LIVE, REPLAY, HTTP = "tcp://127.0.0.1:5557", "tcp://127.0.0.1:5558", "http://127.0.0.1:8090"
WEB = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(path, **body):
    headers = {"Content-Type": "application/json"}
    data = json.dumps({"model_name": "m", **body}).encode()
    with WEB.open(urllib.request.Request(HTTP + path, data, headers), timeout=PATIENCE) as reply:
        return json.load(reply)


class Dynamo(unittest.TestCase):
    def keep(self, resource):
        stack = ExitStack()
        self.addCleanup(stack.close)
        return stack.enter_context(resource)

    def start(self, *command, **options):
        process = self.keep(subprocess.Popen(command, **options))
        self.addCleanup(process.kill)
        return process

    def eventually(self, get, expected):
        deadline = time.monotonic() + PATIENCE
        while (got := get()) != expected and time.monotonic() < deadline:
            time.sleep(0.05)
        self.assertEqual(got, expected)

    def open_group(self, **options):
        pool = kvshm.Pool(n_blocks=200, max_seq_tokens=512, event_slots=4096, **options)
        self.leader = self.keep(kvshm.Leader(pool, n_ranks=1, model_id="m"))
        self.worker = self.keep(kvshm.Worker(self.leader.name, 0, timeout=PATIENCE))
        self.worker.wait_pool(PATIENCE)
        self.has_store = bool(pool.store)
        if self.has_store:
            self.kv = (ctypes.c_char * (4096 * pool.n_blocks))()
            self.worker.register([(ctypes.addressof(self.kv), 4096)])
        self.random = Random(1)
        self.prompts = []

    def start_publisher(self):
        return self.start(COMMAND, "events", self.leader.name, "--zmq")

    def start_indexer(self, **options):
        def is_up():
            with suppress(OSError), WEB.open(HTTP + "/health", timeout=PATIENCE):
                return True

        self.start(DYNAMO_PYTHON, "-m", "dynamo.indexer", env={"DYN_LOG": "error"})
        self.eventually(is_up, True)
        post("/register", instance_id=1, endpoint=LIVE, block_size=BLOCK_TOKENS, **options)

    def step(self):
        self.leader.publish()
        self.worker.next(PATIENCE)
        self.worker.done(timeout=PATIENCE)
        self.leader.commit()

    def compute(self, prompt):
        seq = self.leader.create(prompt)
        while self.leader.get(seq).state == kvshm.SeqState.WAITING:
            with suppress(kvshm.Wait):
                self.leader.admit(seq)
            self.step()
        self.leader.finish(seq)
        while self.has_store:  # or a busy store would skip blocks
            with suppress(kvshm.Wait):
                self.leader.wait_stored(seq, Tier.DISK, PATIENCE)
                break
            self.step()
        self.leader.free(seq)

    def serve(self, n_prompts):
        """Compute prompts of which most start as an earlier one does."""
        for _ in range(n_prompts):
            earlier = self.random.choice([[], *self.prompts[-8:]])
            start = earlier[: self.random.randrange(300)]
            rest = [self.random.randrange(100_000) for _ in range(self.random.randrange(20, 200))]
            self.prompts.append(start + rest)
            self.compute(self.prompts[-1])

    def cached(self, tier=Tier.POOL):
        hits = []
        for prompt in self.prompts:
            seq = self.leader.create([*prompt, 0])  # a hit leaves out the last token
            hits.append(self.leader.lookup_tier(seq, tier))
            self.leader.free(seq)
        return hits

    def scores(self, tier="gpu"):
        replies = (post("/query", token_ids=prompt) for prompt in self.prompts)
        return [reply["instances"].get("1", {}).get(tier, 0) for reply in replies]

    def check(self):
        self.assertTrue(any(self.cached()))
        self.eventually(self.scores, self.cached())

    def follow_restarts(self, **options):
        self.open_group()
        self.start_indexer(**options)
        publisher = self.start_publisher()
        for ending in (signal.SIGTERM, signal.SIGKILL):
            self.serve(60)
            self.check()
            before = self.cached()
            publisher.send_signal(ending)
            publisher.wait()
            if ending == signal.SIGTERM:
                self.eventually(self.scores, [0] * len(before))
            self.serve(20)
            self.assertTrue(
                any(now < then for now, then in zip(self.cached(), before, strict=False))
            )
            publisher = self.start_publisher()
            self.check()
        self.serve(20)
        self.check()

    def test_it_follows_restarts_of_the_publisher(self):
        self.follow_restarts()

    def test_it_follows_restarts_with_replays(self):
        self.follow_restarts(replay_endpoint=REPLAY)

    def test_it_learns_of_blocks_that_outlived_their_parent(self):
        self.open_group()
        self.start_publisher()
        self.serve(1)
        self.start_indexer(replay_endpoint=REPLAY)
        self.prompts.append(list(range(10 * BLOCK_TOKENS)))
        self.compute(self.prompts[-1])
        self.check()
        head = self.prompts[-1][: 2 * BLOCK_TOKENS + 1]
        seq = self.leader.create(head)
        self.assertEqual(self.leader.forget(seq), 2)
        self.leader.free(seq)
        self.check()
        self.compute(head)
        self.assertEqual(self.cached()[-1], 10 * BLOCK_TOKENS)
        self.check()

    def test_it_scores_the_stores_memory_and_disk(self):
        name, disk = f"test-{os.getpid()}", self.keep(tempfile.TemporaryDirectory())
        sizes = "--memory", "2M", "--disk", disk, "--disk-size", "64M"
        self.addCleanup(kvshm.remove_store, name)
        server = self.start(COMMAND, "store", "serve", name, *sizes, stdout=subprocess.PIPE)
        server.stdout.readline()
        self.open_group(store=name, kv_format="u8")
        self.start_publisher()
        self.start_indexer()
        self.serve(1)
        self.check()
        self.serve(150)
        self.check()
        self.eventually(lambda: self.scores("disk") == self.cached(Tier.DISK), True)
        self.eventually(lambda: self.scores("cpu") == self.cached(Tier.MEMORY), True)
        pool, memory, disk = (
            sum(self.cached(tier)) for tier in (Tier.POOL, Tier.MEMORY, Tier.DISK)
        )
        self.assertTrue(pool < memory < disk, (pool, memory, disk))


if __name__ == "__main__":
    COMMAND, DYNAMO_PYTHON = sys.argv[1:3]
    if not os.environ.get("KVSHM_TEST_ISOLATED"):
        os.environ["KVSHM_TEST_ISOLATED"] = "1"
        as_root = ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", ["unshare", "--net", *as_root, sys.executable, *sys.argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    unittest.main(argv=[sys.argv[0], "--verbose", *sys.argv[3:]])
