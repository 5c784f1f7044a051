# SPDX-License-Identifier: Apache-2.0
"""Each way in which a leader can end, and what the next leader finds, under `kvshm run`."""

import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import unittest
from pathlib import Path

import kvshm

PATIENCE = 60
KVSHM = Path("kvshm").resolve()

RANK = """
import time, kvshm
worker = kvshm.Worker(timeout=60)
print("rank", flush=True)
try:
    while step := worker.next(60):
        if step.payload == b"hang":
            time.sleep(600)
        worker.done(timeout=60)
except kvshm.Closed:
    print("closed", flush=True)
"""

# The first leader runs the code that the test appends to this script. Each later leader prints its
# prefix-cache hit for the same prompt, and closes the worker group.
LEADER = """
import os, pathlib, signal, sys, time, kvshm

def lead(**options):
    pool = kvshm.Pool(n_blocks=32, max_seq_tokens=256)
    leader = kvshm.Leader(pool, stall_ms={stall_ms}, **options)
    leader.wait_ranks(60)
    return leader

def serve(leader):
    hit = leader.admit(leader.create(range(100))).computed_tokens
    leader.publish()
    leader.wait(60)
    leader.commit([1])
    return hit

if pathlib.Path({folder!r}, "broken").exists():
    sys.exit(9)
if pathlib.Path({folder!r}, "again").exists():
    with lead() as leader:
        print("hit", serve(leader), flush=True)
        while pathlib.Path({folder!r}, "stay").exists():
            time.sleep(0.01)
    sys.exit()
pathlib.Path({folder!r}, "again").touch()
"""

# The output if the rank started only once, and the second leader found the prompt in the cache.
KEPT = ["rank", "hit 96", "closed"]


class Ending(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.name = f"test-{self.folder.name}"
        self.addCleanup(subprocess.run, [KVSHM, "rm", self.name], capture_output=True)

    def write_leader(self, body, stall_ms=0):
        (self.folder / "again").unlink(missing_ok=True)
        source = LEADER.format(folder=str(self.folder), stall_ms=stall_ms) + textwrap.dedent(body)
        (self.folder / "leader.py").write_text(source)
        return [sys.executable, str(self.folder / "leader.py")]

    def start(self, body, *options, stall_ms=0, after="", rank=RANK):
        leader = " ".join(self.write_leader(body, stall_ms)) + after
        command = [KVSHM, "run", "-n", "1", "--name", self.name, *options, "--leader", leader]
        launcher = subprocess.Popen(
            [*command, "--", sys.executable, "-c", rank],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(launcher.communicate)
        self.addCleanup(launcher.kill)
        return launcher

    def finish(self, launcher, status=0):
        out, self.log = launcher.communicate(timeout=PATIENCE)
        self.assertEqual(launcher.returncode, status, self.log)
        return out.splitlines()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)

    def test_a_leader_that_fails_leaves_its_ranks_and_its_cache(self):
        for body in (
            "with lead() as leader: serve(leader); raise KeyError",
            "leader = lead(); serve(leader); raise KeyError",
            "with lead() as leader: serve(leader); sys.exit('failed')",
            "leader = lead(); serve(leader); sys.exit(3)",
            "def main(): serve(lead()); return 1\nsys.exit(main())",
            """
            try:
                with lead() as leader:
                    scheduler = kvshm.Scheduler(leader)
                    serve(leader)
                    raise KeyError
            except KeyError:
                sys.exit(1)
            """,
        ):
            with self.subTest(body):
                self.assertEqual(self.finish(self.start(body, "--restart", "1")), KEPT)

    def test_a_leader_that_succeeds_closes_the_group_however_it_lets_go(self):
        for body in (
            "with lead() as leader: serve(leader)",
            "with lead() as leader: serve(leader); sys.exit(0)",
            "leader = lead(); serve(leader)",
            "serve(lead())",
        ):
            with self.subTest(body):
                launcher = self.start(body, "--restart", "1", "--grace", "60")
                self.assertEqual(self.finish(launcher), ["rank", "closed"])

    def test_a_leader_can_adopt_what_it_abandoned_in_the_same_process(self):
        body = "serve(lead())\nwith lead() as leader: print('hit', serve(leader), flush=True)"
        self.assertEqual(self.finish(self.start(body, "--restart", "1")), KEPT)

    def test_a_hand_over_spends_no_restart_and_needs_none(self):
        for options in (), ("--restart", "1"):
            body = "with lead() as leader: serve(leader); leader.hand_over()"
            self.assertEqual(self.finish(self.start(body, *options)), KEPT)
            self.assertIn("has handed the group over", self.log)
            self.assertNotIn("restart", self.log)

    def hand_over(self, handler):
        body = f"""
            signal.signal(signal.SIGTERM, {handler})
            with lead() as leader:
                serve(leader)
                pathlib.Path({str(self.folder)!r}, "served").touch()
                time.sleep(600)
        """
        launcher = self.start(body, "--grace", "1")
        self.wait_until((self.folder / "served").exists)
        (self.folder / "served").unlink()
        return launcher

    def test_an_operator_can_replace_a_leader_whatever_it_does_with_sigterm(self):
        for handler in "signal.SIG_DFL", "signal.SIG_IGN", "lambda *_: sys.exit(0)":
            with self.subTest(handler):
                launcher = self.hand_over(handler)
                (self.folder / "stay").touch()
                subprocess.run([KVSHM, "hand-over", self.name], check=True, capture_output=True)
                (self.folder / "stay").unlink()
                self.assertEqual(self.finish(launcher), KEPT)

    def test_a_successor_that_cannot_start_is_a_failure_and_no_further_hand_over(self):
        launcher = self.hand_over("signal.SIG_DFL")
        (self.folder / "broken").touch()
        asked = subprocess.run([KVSHM, "hand-over", self.name], capture_output=True, text=True)
        self.assertIn("the hand-over has failed", asked.stderr)
        self.finish(launcher, 9)

    def test_a_leader_under_a_wrapper_has_its_grace_period_in_a_hand_over(self):
        body = f"""
            def drain(*_):
                time.sleep(0.5)
                print("drained", flush=True)
                sys.exit()
            signal.signal(signal.SIGTERM, drain)
            with lead() as leader:
                serve(leader)
                pathlib.Path({str(self.folder)!r}, "served").touch()
                time.sleep(600)
        """
        launcher = self.start(body, "--grace", "60", after="; exit $?")
        self.wait_until((self.folder / "served").exists)
        kvshm.hand_over_group(self.name)
        self.assertEqual(self.finish(launcher), ["rank", "drained", "hit 96", "closed"])

    def test_a_successor_that_is_refused_makes_all_start_again(self):
        for ending in "leader.hand_over()", "raise KeyError":
            with self.subTest(ending):
                body = f"leader = lead(reply_bytes=64); serve(leader); {ending}"
                output = self.finish(self.start(body, "--restart", "2"))
                self.assertEqual(output[-3:], ["rank", "hit 0", "closed"])
                self.assertEqual(self.log.count("reply_bytes is 64, not"), 1)

    def test_a_rank_that_comes_back_with_an_earlier_model_makes_all_start_again(self):
        body = """
            leader = lead()
            leader.set_model("B")
            os.kill(kvshm.Inspector(leader.name).report().ranks[0].pid, signal.SIGKILL)
            while True:
                leader.wait_ranks(60)
                time.sleep(0.01)
        """
        rank = RANK.replace("timeout=60)", "timeout=60, model_id='A')", 1)
        output = self.finish(self.start(body, "--restart", "2", rank=rank))
        self.assertEqual(output[-3:], ["rank", "hit 0", "closed"])
        self.assertRegex(self.log, '"B".*"A"|"A".*"B"')

    def test_a_stopped_leader_fails_the_probe_and_under_restart_is_replaced(self):
        body = "leader = lead(); serve(leader); leader.publish(); os.kill(os.getpid(), 19)"
        self.assertEqual(self.finish(self.start(body, "--restart", "1", stall_ms=1000)), KEPT)
        self.assertIn("was killed, since the group had stalled; restart 1 of 1", self.log)

        self.start(body, stall_ms=50)
        health = [KVSHM, "health", self.name]
        self.wait_until(
            lambda: "the leader of" in subprocess.run(health, capture_output=True, text=True).stderr
        )

    def test_a_stalled_rank_makes_all_start_again_whether_or_not_the_leader_notices(self):
        for reaction in "leader.wait(60)", "time.sleep(600)":
            body = f"leader = lead(); serve(leader); leader.publish(b'hang'); {reaction}"
            with self.subTest(reaction):
                launcher = self.start(body, "--restart", "1", stall_ms=1000)
                self.assertEqual(self.finish(launcher)[-3:], ["rank", "hit 0", "closed"])

    def test_a_suspended_group_has_not_stalled(self):
        body = f"""
            with lead() as leader:
                leader.publish()
                leader.wait(60)
                pathlib.Path({str(self.folder)!r}, "served").touch()
                while not pathlib.Path({str(self.folder)!r}, "go").exists():
                    time.sleep(0.01)
                time.sleep(0.3)
        """
        command = self.write_leader(body, stall_ms=2000)
        rank = [sys.executable, "-c", RANK]
        with kvshm.Launch(rank, leader_command=command, name=self.name, restarts=1) as group:
            self.wait_until((self.folder / "served").exists)
            group.signal(signal.SIGSTOP)
            time.sleep(2.3)
            (self.folder / "go").touch()
            group.signal(signal.SIGCONT)
            self.assertEqual((group.wait(PATIENCE).status, group.restarted), (0, []))

    def test_the_launcher_erases_a_group_whose_members_were_all_killed(self):
        body = """
            leader = lead()
            leader.publish(b"-" * 4000 + b"a user's secret")
            leader.wait(60)
            os.killpg(0, signal.SIGKILL)
        """
        self.finish(self.start(body), 128 + signal.SIGKILL)
        self.assertNotIn(b"secret", Path(f"/dev/shm/kvshm.{self.name}").read_bytes())
