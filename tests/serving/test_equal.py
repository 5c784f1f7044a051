# SPDX-License-Identifier: Apache-2.0
"""`vllm serve` answers the same with the plug-in as without it."""

import json
import os
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor

import traffic
from harness import PLUGIN, Server, model, offloading, prompt
from numpy.testing import assert_allclose

# Batches differ from run to run, and with them the rounding.
TOLERANCE = 1e-4
SMALL = ("--max-model-len", traffic.MAX_TOKENS, "--max-num-batched-tokens", 112)
ASYNC, SYNC = "--async-scheduling", "--no-async-scheduling"
RANKS, STAGES = ("--tensor-parallel-size", 2), ("--pipeline-parallel-size", 2)
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}

slow = unittest.skipIf(os.environ.get("KVSHM_TEST_QUICK"), "KVSHM_TEST_QUICK is set")


def eagle():
    return {"method": "eagle", "model": model("eagle")}


def draft_counts(server):
    drafted = server.metric("vllm:spec_decode_num_draft_tokens_total")
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    return {"accepted": accepted, "rejected": drafted - accepted}


def assert_same(ours, stock, what):
    assert ours.tokens == stock.tokens, f"{what}: {ours.tokens} is not stock's {stock.tokens}"
    assert_allclose(ours.logprobs, stock.logprobs, rtol=0, atol=TOLERANCE, err_msg=what)


def stock_and_ours(observe):
    """Call observe() with the scheduler's flags, for both at the same time."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(observe, [(), PLUGIN]))


class Equal(unittest.TestCase):
    def compare(self, kind, *flags, n_blocks=36, drafts=None, tier=None, lru=False, v2=False):
        """Send the same traffic to both. A tier is "cpu", or "fs" for files behind that."""
        arguments = [model(kind), *SMALL, "--num-gpu-blocks-override", n_blocks, *flags]
        if drafts:
            speculative = json.dumps(drafts | {"num_speculative_tokens": 3})
            arguments += ["--speculative-config", speculative]
        env = {"KVSHM_EVICTION": "lru" if lru else ""}
        # With a connector, stock vLLM fails a forced reset while a step or a copy is in flight.
        special = traffic.reloads if tier else traffic.forced_resets
        phases = [traffic.crowd, traffic.aborts, special, traffic.resets]

        def observe(scheduler):
            with tempfile.TemporaryDirectory() as folder:
                files = [{"type": "fs", "root_dir": folder}] if tier == "fs" else []
                connector = offloading(*files) if tier else ()
                with Server(*arguments, *connector, *scheduler, env=env, runner_v2=v2) as server:
                    self.assertEqual(f"kvshm top {server.name}" in server.log(), bool(scheduler))
                    self.assertEqual("Using V2 Model Runner" in server.log(), v2)
                    done = {"conversations": traffic.conversations(server)}
                    counts = draft_counts(server) if drafts else {}
                    done |= {phase.__name__: phase(server) for phase in phases}
                    return done, counts

        (stock, stock_counts), (ours, our_counts) = stock_and_ours(observe)
        for phase in stock:
            for index, pair in enumerate(zip(ours[phase], stock[phase], strict=True)):
                assert_same(*pair, f"request {index} of {phase}")
        # A drafter's wrong KV leaves the output alone, and shows only in what is accepted.
        self.assertEqual(our_counts, stock_counts)
        for outcome, count in our_counts.items():
            self.assertGreater(count, 10, f"few drafts were {outcome}")
        if lru:
            hits = [[each.cached_tokens for each in run["conversations"]] for run in (ours, stock)]
            self.assertEqual(*hits)

    def test_window_with_eagle_and_offloading(self):
        self.compare("window-guessable", ASYNC, n_blocks=56, drafts=eagle(), tier="cpu")

    @slow
    def test_full_with_lru(self):
        self.compare("full", ASYNC, lru=True)

    @slow
    def test_window_with_lru(self):
        self.compare("window", SYNC, lru=True)

    @slow
    def test_state_with_lru(self):
        self.compare("state", ASYNC, lru=True)

    @slow
    def test_full_with_files_on_two_stages(self):
        self.compare("full", SYNC, *STAGES, tier="fs")

    @slow
    def test_v2_window_on_two_stages(self):
        self.compare("window", ASYNC, *STAGES, n_blocks=44, v2=True)

    @slow
    def test_state_with_offloading_on_two_ranks(self):
        self.compare("state", ASYNC, *RANKS, tier="cpu")

    @slow
    def test_full_on_two_ranks(self):
        self.compare("full", ASYNC, *RANKS)

    @slow
    def test_window_on_two_ranks(self):
        self.compare("window", SYNC, *RANKS)

    @slow
    def test_state_on_two_stages(self):
        self.compare("state", SYNC, *STAGES)

    @slow
    def test_full_with_synchronous_mtp(self):
        self.compare("mtp-guessable", SYNC, drafts={"method": "mtp"})

    @slow
    def test_window_with_ngram_drafts(self):
        self.compare("window-guessable", SYNC, drafts=NGRAM)

    @slow
    def test_full_with_eagle_and_lru(self):
        self.compare("full-guessable", SYNC, drafts=eagle(), lru=True)

    @slow
    def test_full_with_mtp(self):
        self.compare("mtp-guessable", ASYNC, drafts={"method": "mtp"})

    @slow
    def test_mamba2_with_lru(self):
        self.compare("mamba2", ASYNC, lru=True)

    @slow
    def test_mamba2_with_offloading(self):
        self.compare("mamba2", SYNC, tier="cpu")

    @slow
    def test_v2_mamba2_with_ngram_drafts(self):
        self.compare("mamba2-guessable", ASYNC, n_blocks=56, drafts=NGRAM, v2=True)

    @slow
    def test_v2_full_with_eagle_and_offloading(self):
        self.compare("full-guessable", ASYNC, drafts=eagle(), tier="cpu", v2=True)

    @slow
    def test_embeddings(self):
        prompts = [prompt(seed, 10 + 40 * seed) for seed in range(6)] * 2
        folder = model("embedding")

        def observe(scheduler):
            with Server(folder, "--runner", "pooling", *scheduler) as server:
                reply = server.post("/v1/embeddings", model="model", input=prompts)
                return [each["embedding"] for each in reply["data"]]

        stock, ours = stock_and_ours(observe)
        assert_allclose(ours, stock, rtol=0, atol=TOLERANCE)
        with self.assertRaises(AssertionError):
            assert_allclose(ours[0], stock[1], rtol=0, atol=TOLERANCE)

    @slow
    def test_one_wrong_block_in_any_group_would_show(self):
        for kind, n_groups in {"full": 1, "window-guessable": 2, "state": 2, "mamba2": 2}.items():
            with Server(model(kind), "--scheduler-cls", "wrong_block.Scheduler") as server:
                for group in range(n_groups):
                    text, other = prompt(group, 400), prompt(10 + group, 400)
                    right = server.complete(text)
                    server.complete(other)
                    assert_same(server.complete(text), right, "a hit")
                    server.complete(other)
                    wrong = server.complete(text, vllm_xargs={"wrong_group": group})
                    with self.assertRaises(AssertionError, msg=f"group {group} of {kind}"):
                        assert_same(wrong, right, "a wrong block")


if __name__ == "__main__":
    unittest.main()
