# SPDX-License-Identifier: Apache-2.0
"""examples/tp_generate.py against transformers, and ranks under the real torchrun."""

import json
import os
import subprocess
import sys
import unittest
from pathlib import Path

TOP = Path(__file__).parents[2]

slow = unittest.skipIf(os.environ.get("KVSHM_TEST_QUICK"), "only in the full run")


def run(*command):
    return subprocess.check_output(command, text=True, timeout=600)


def generate(*options):
    example = TOP / "examples/tp_generate.py"
    lines = run(sys.executable, example, "--tokens", "10", "--kv-mib", "7", *options).splitlines()
    print(*lines[32:], sep="\n")
    return lines[:32], json.loads(lines[32])


class Example(unittest.TestCase):
    def test_one_rank_and_a_pipeline_equal_transformers_though_the_leader_is_killed(self):
        outputs, calm = generate("--check")
        again, crashed = generate(
            "-n", "4", "--stages", "2", "--kv-mib", "9", "--kill-leader", "20"
        )
        self.assertEqual(again, outputs)
        for event in "hit_tokens", "prompt_chunks", "forks", "preemptions", "loaded_tokens":
            self.assertTrue(calm[event] and crashed[event], event)
        self.assertEqual(crashed["restarts"], 1)
        self.assertGreater(crashed["reused_tokens"], 0.8 * crashed["resumed_tokens"])

    @slow
    def test_a_hand_over_keeps_the_tokens_the_weights_and_the_cache(self):
        _, upgraded = generate("-n", "2", "--kv-mib", "9", "--hand-over", "20", "--check")
        self.assertEqual(
            [upgraded[k] for k in ("hand_overs", "restarts", "shards_loaded")], [1, 0, 2]
        )
        self.assertGreater(upgraded["reused_tokens"], 0.8 * upgraded["resumed_tokens"])

    @slow
    def test_two_stages_of_one_rank_and_of_three_give_the_tokens_of_transformers(self):
        for n_ranks in "2", "6":
            _, counts = generate("-n", n_ranks, "--stages", "2", "--check")
            for event in "hit_tokens", "forks", "preemptions", "loaded_tokens":
                self.assertTrue(counts[event], event)

    def test_ranks_that_torchrun_starts_need_no_set_up(self):
        script = '[ "$LOCAL_RANK" = 0 ] && { sleep 0.2; "$0/leader" & }; "$0/worker" && wait'
        options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"]
        torchrun = Path(sys.executable).with_name("torchrun")
        output = run(torchrun, *options, "sh", "-c", script, TOP / "build/default/examples")
        self.assertIn("request 2: token 203, hit 32", output)
