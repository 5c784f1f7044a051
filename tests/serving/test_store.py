# SPDX-License-Identifier: Apache-2.0
"""vLLM servers that share KV through a store, under vLLM's scheduler and under the plug-in."""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
import uuid
from pathlib import Path

from harness import PLUGIN, Server, eventually, model, prompt, with_store

import kvshm

PROMPT, CACHED = prompt(1, 300), 288
SERVE = """
import sys, kvshm
kvshm.StoreServer(sys.argv[1], 64 << 20, disk_dir=sys.argv[2], disk_bytes=64 << 20).run()
"""


class StoreCase(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.store = f"serving-{uuid.uuid4().hex[:12]}"
        self.addCleanup(self.remove_memory)

    def start_store(self):
        command = [sys.executable, "-c", SERVE, self.store, self.folder / "disk"]
        self.store_server = self.enterContext(subprocess.Popen(command))
        self.addCleanup(self.store_server.kill)
        eventually(self.is_served, "the store")

    def is_served(self):
        with contextlib.suppress(kvshm.Stale):
            return self.report().is_serving

    def kill_store(self):
        self.store_server.kill()
        self.store_server.wait()

    def remove_memory(self):
        with contextlib.suppress(kvshm.Stale):
            kvshm.remove_store(self.store)

    def report(self):
        return kvshm.inspect_store(self.store)

    def serve(self, folder, *flags, cpu_bytes=16 << 20, **options):
        return self.enterContext(
            Server(folder, *with_store(self.store, cpu_bytes, **options), *flags)
        )

    def compute(self, server, tokens=PROMPT):
        """Complete a prompt that must not be cached, and wait until its KV is on the disk."""
        before = self.report().disk.objects
        completion = server.complete(tokens)
        self.assertEqual(completion.cached_tokens, 0)

        def is_saved():
            report = self.report()
            is_idle = not report.reserved_objects and not report.queued_objects
            return is_idle and report.disk.objects > before

        eventually(is_saved, "the KV to be saved")
        return completion

    def assert_hit(self, server, expected, tokens=PROMPT):
        completion = server.complete(tokens)
        self.assertEqual(completion.cached_tokens, CACHED)
        self.assert_same_output(completion, expected)

    def assert_same_output(self, completion, expected):
        self.assertEqual(completion.tokens, expected.tokens)
        for logprob, other in zip(completion.logprobs, expected.logprobs, strict=True):
            self.assertAlmostEqual(logprob, other, delta=1e-3)


class Sharing(StoreCase):
    def share_and_crash(self, kind, *flags):
        self.start_store()
        first = self.serve(model(kind), *PLUGIN, *flags)
        second = self.serve(model(kind), *flags, "--kv-cache-memory-bytes", 32 << 20)
        expected = self.compute(first)
        self.assert_hit(second, expected)

        first.kill()
        second.kill()
        self.kill_store()
        self.remove_memory()
        self.start_store()
        self.assert_hit(self.serve(model(kind), *PLUGIN, *flags), expected)
        self.assertGreater(self.report().disk.reads, 0)

    def test_full_attention_is_shared_and_outlives_every_process(self):
        self.share_and_crash("full")

    def test_windows_on_two_ranks_are_shared_and_outlive_every_process(self):
        self.share_and_crash("window", "--tensor-parallel-size", 2)

    def test_states_are_shared_and_outlive_every_process(self):
        self.share_and_crash("state", "--enable-prefix-caching")

    def test_conversations_that_overflow_the_pool_and_the_primary_tier_keep_their_output(self):
        self.start_store()
        flags = "--max-num-batched-tokens", 128, "--async-scheduling"
        tight = *PLUGIN, *flags, "--num-gpu-blocks-override", 48, "--max-model-len", 512
        reference = self.enterContext(Server(model("window"), *flags))
        server = self.serve(model("window"), *tight, cpu_bytes=2 << 20)
        for n_tokens in 150, 250, 350:
            turns = [prompt(seed, n_tokens) for seed in range(12)]
            completions = server.complete_all(turns, 24)
            for pair in zip(completions, reference.complete_all(turns, 24), strict=True):
                self.assert_same_output(*pair)
        self.assertGreater(server.metric("vllm:kv_offload_tiering_read_bytes_total"), 0)
        self.assertGreater(server.loaded_tokens(), 0)

    def test_other_weights_under_the_same_name_and_path_share_nothing(self):
        self.start_store()
        folder = shutil.copytree(model("full"), self.folder / "model")
        old = self.compute(self.serve(folder))
        shutil.copy(Path(model("full", seed=1), "model.safetensors"), folder)
        new = self.compute(self.serve(folder, *PLUGIN))
        self.assertNotEqual(new.tokens, old.tokens)
        self.assert_hit(self.serve(model("full", seed=1)), new)

    def test_a_store_that_is_absent_stopped_or_replaced_fails_no_request(self):
        first, second = self.serve(model("full"), *PLUGIN), self.serve(model("full"))
        self.assert_same_output(second.complete(PROMPT), first.complete(PROMPT))

        def is_shared(seed):
            first.complete(prompt(seed, 300))
            first.complete(prompt(seed, 300), max_tokens=40)  # time for the save
            return second.complete(prompt(seed, 300)).cached_tokens == CACHED

        seeds = iter(range(2, 10_000))
        self.start_store()
        eventually(lambda: is_shared(next(seeds)), "the new store to be used")
        self.store_server.send_signal(signal.SIGSTOP)
        eventually(lambda: not self.is_served(), "the store to count as stopped")
        self.assertFalse(is_shared(next(seeds)))
        self.kill_store()
        self.remove_memory()
        self.assertFalse(is_shared(next(seeds)))
        self.start_store()
        eventually(lambda: is_shared(next(seeds)), "the next store to be used")


class Updates(StoreCase):
    def setUp(self):
        super().setUp()
        self.start_store()

    def update(self, server):
        path = model("full", seed=1)
        server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": path})

    def update_and_reset(self, *flags):
        server, bystander = self.serve(model("full"), *flags), self.serve(model("full"))
        old = self.compute(server)
        self.update(server)
        before_reset, after_reset = prompt(2, 300), prompt(3, 300)
        self.compute(server, before_reset)
        server.reset()
        self.assertNotEqual(self.compute(server).tokens, old.tokens)
        self.compute(server, after_reset)

        self.assert_hit(bystander, old)
        self.compute(bystander, before_reset)
        self.compute(bystander, after_reset)

    def test_old_and_new_weights_share_nothing_under_the_stock_scheduler(self):
        self.update_and_reset()

    def test_old_and_new_weights_share_nothing_under_the_plugin(self):
        self.update_and_reset(*PLUGIN)

    def test_every_kind_of_reset_retires_the_identity(self):
        server = self.serve(model("full"), *PLUGIN)
        self.compute(server)
        server.reset()
        self.compute(server)
        server.reset(external=True)
        self.compute(server)
        server.post("/pause")
        server.post("/resume")
        self.compute(server)
        server.post("/sleep")
        server.post("/wake_up")
        self.compute(server)

    def test_fixed_weights_keep_the_identity_until_an_update(self):
        server = self.serve(model("full"), fixed_weights=True)
        old = self.compute(server)
        server.reset()
        self.assert_hit(server, old)
        self.update(server)
        self.compute(server, prompt(2, 300))
        server.reset()
        self.compute(server)
        self.compute(server, prompt(2, 300))
