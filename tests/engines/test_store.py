# SPDX-License-Identifier: Apache-2.0
"""The examples' real model on a store: after a crash, on another store, and in two groups.

With KVSHM_TEST_QUICK set, the tests that launch the most worker groups are skipped.
"""

import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

from test_example import TOP, generate, slow
from test_server import MODEL, PATIENCE, TOPICS, Server, reference

import kvshm

SERVERS = TOP / "tests/store/servers.sh"
SERVER_BLOCK_TOKENS, GENERATE_BLOCK_TOKENS = 16, 8
# They differ in their first block, so none can hit another's KV.
PROMPTS = [
    f"{topic} is my subject. " + " ".join(f"Fact {k} is number {k * k}." for k in range(7 + i))
    for i, topic in enumerate(TOPICS)
]


def wait_until(condition):
    for _ in range(50 * PATIENCE):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError(f"{condition} never came true")


def process_tree(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return [pid, *(descendant for child in children for descendant in process_tree(child))]


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def complete(server, prompt):
    """Return a greedy completion's tokens, and their log-probabilities."""
    body = {"model": MODEL, "prompt": prompt, "temperature": 0, "max_tokens": 6, "logprobs": 0}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{server.url}/completions", json.dumps(body).encode(), PATIENCE) as response:
        logprobs = json.load(response)["choices"][0]["logprobs"]
    return list(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True))


class Stores(unittest.TestCase):
    """Starts stores with the wheel's command, and removes them after the test."""

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder, self.servers = Path(folder.name), {}

    def serve(self, *options, name=None):
        name = name or f"test-{uuid.uuid4().hex[:12]}"
        command = [sys.executable, "-m", "kvshm", "store", "serve", name, "--memory", "256M"]
        self.servers[name] = subprocess.Popen([*command, *options], stdout=subprocess.PIPE)
        self.addCleanup(self.destroy, name)
        self.assertIn(b"is ready", self.servers[name].stdout.readline())
        return name

    def destroy(self, name):
        """Kill a store's server, and remove its shared memory."""
        with self.servers[name] as server:
            server.kill()
        with suppress(kvshm.Stale):
            kvshm.remove_store(name)

    def start_remote(self):
        """Start a Valkey or Redis server, and return the options of a store that uses it."""
        self.addCleanup(subprocess.check_call, [SERVERS, "stop", self.folder])
        url = subprocess.check_output([SERVERS, "single", self.folder], text=True)
        return "--remote", url.strip()


class Crash(Stores):
    def run_and_crash(self, store, tier):
        """Serve the prompts on two ranks, and then kill every process and remove all memory.

        Return the outputs, and the worker group's last report.
        """
        # A dead group with a generated name would be removed by any other group that starts.
        server = Server("--store", store, "--name", f"group-{uuid.uuid4().hex[:12]}")
        self.addCleanup(server.stop)
        with ThreadPoolExecutor(len(PROMPTS)) as clients:
            outputs = list(clients.map(functools.partial(complete, server), PROMPTS))

        def has_written_all():
            report = server.report()
            written = getattr(report.store, tier)
            n_objects = written.writes + written.reads
            is_idle = not report.open_transfers and report.published == report.committed
            return is_idle and n_objects >= self.n_blocks and not report.store.queued_objects

        wait_until(has_written_all)
        report, pids = server.report(), process_tree(server.process.pid)
        self.assertLessEqual({report.leader_pid, *(rank.pid for rank in report.ranks)}, set(pids))
        for signo in signal.SIGSTOP, signal.SIGKILL:  # Stopped first, so that none can clean up.
            for pid in [*pids, self.servers[store].pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signo)
        wait_until(lambda: all(map(has_ended, pids)))
        wait_until(lambda: self.try_to_remove(server.name))
        self.destroy(store)
        left = [
            path for name in (store, server.name) for path in Path("/dev/shm").glob(f"*{name}*")
        ]
        self.assertEqual(left, [])
        return outputs, report

    def try_to_remove(self, group):
        with suppress(kvshm.Busy):  # A dead process's last threads can still hold its lock.
            kvshm.remove_group(group)
            return True

    def check_second_run(self, tier, first_store, start_second_store):
        lengths = map(len, reference()[1](PROMPTS).input_ids)
        self.n_blocks = sum((length - 1) // SERVER_BLOCK_TOKENS for length in lengths)
        expected, cold = self.run_and_crash(first_store, tier)
        outputs, warm = self.run_and_crash(start_second_store(), tier)

        n_hit, n_read = warm.hit_tokens // SERVER_BLOCK_TOKENS, getattr(warm.store, tier).reads
        print(f"{tier}: hit {n_hit} of {self.n_blocks} blocks and read {n_read}", end=" ")
        print(f"after a cold run with {cold.hit_tokens} hit tokens")
        self.assertEqual((cold.hit_tokens, cold.loaded_tokens), (0, 0))
        self.assertGreater(n_hit, 0.9 * self.n_blocks)
        self.assertEqual(warm.loaded_tokens, warm.hit_tokens)
        self.assertGreaterEqual(n_read, n_hit)
        self.assertRegex(warm.model_id, f"^{MODEL}@[0-9a-f]{{40}}$")
        for ours, theirs in zip(chain(*outputs), chain(*expected), strict=True):
            self.assertEqual(ours[0], theirs[0])
            self.assertAlmostEqual(ours[1], theirs[1], delta=1e-3)

    def test_a_new_group_hits_the_disk_after_every_process_was_killed(self):
        options = "--disk", self.folder / "disk", "--disk-size", "512M"
        store = self.serve(*options)
        self.check_second_run("disk", store, lambda: self.serve(*options, name=store))

    @slow
    def test_a_group_on_another_store_hits_through_the_remote(self):
        options = self.start_remote()
        self.check_second_run("remote", self.serve(*options), lambda: self.serve(*options))


@functools.cache
def outputs_of_one_group():
    return generate("--check")[0]


@slow
class PrefillAndDecode(Stores):
    def check_split(self, prefill_store, decode_store):
        stores = "--prefill-store", prefill_store, "--store", decode_store
        outputs, counts = generate("-n", "2", "--kv-mib", "32", *stores)
        self.assertEqual(outputs, outputs_of_one_group())
        self.assertLessEqual(max(counts["prefilled_tokens"]), GENERATE_BLOCK_TOKENS)
        self.assertGreater(counts["loaded_tokens"], 0)

    def test_a_decode_group_computes_only_the_last_block_of_each_prompt(self):
        store = self.serve()
        self.check_split(store, store)

    def test_so_does_one_whose_store_shares_only_the_remote(self):
        options = self.start_remote()
        first, second = self.serve(*options), self.serve(*options)
        self.check_split(first, second)
        self.assertGreater(kvshm.inspect_store(second).remote.reads, 0)
