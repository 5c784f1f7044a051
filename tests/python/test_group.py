# SPDX-License-Identifier: Apache-2.0
"""The launcher, the inspector, Ctrl-C, and the calls that take a whole batch."""

import math
import select
import signal
import sys
import tempfile
import threading
import unittest
import uuid
from array import array
from pathlib import Path

import kvshm
from kvshm import Leader, Pool, Worker

PATIENCE = 60
SMALL = Pool(n_blocks=32, max_seqs=4, max_seq_tokens=256)


def python(source):
    return [sys.executable, "-c", source]


class Group(unittest.TestCase):
    def test_a_launch_restarts_a_rank_and_reports_the_failure_that_is_left(self):
        rank = python("import os, time; time.sleep(600 * (os.environ['RANK'] == '0')); exit(7)")
        with kvshm.Launch(rank, 2, restarts=1) as group:
            outcome = group.wait(math.inf)
        self.assertEqual((outcome.status, outcome.rank, outcome.restarts), (7, 1, 1))
        self.assertEqual([failure.rank for failure in group.restarted], [1])
        self.assertRaises(kvshm.Invalid, kvshm.Launch, "a command")
        self.assertRaises(kvshm.Invalid, kvshm.Launch, ["./missing"])

    def test_an_inspector_sees_a_group_live_and_dead_and_in_a_dump(self):
        # Any new leader would remove a dead group whose name was generated.
        leader = Leader(SMALL, name=f"test-{uuid.uuid4().hex}")
        self.addCleanup(leader.close)
        name = leader.name
        rank = python(
            "import kvshm, time; w = kvshm.Worker(timeout=60); w.report(32); time.sleep(600)"
        )
        with kvshm.Launch(rank, name=name) as group, kvshm.Inspector(name) as inspector:
            leader.wait_ranks(PATIENCE)
            leader.admit(leader.create(range(20), request_id=9))
            inspector.health()
            report = inspector.report(whole=True)
            self.assertIn(name, kvshm.list_groups())
            self.assertEqual((report.active_blocks, report.pool.n_blocks), (2, 32))
            self.assertEqual((report.rows[0].request_id, report.rows[0].blocks), (9, [1, 2]))
            self.assertEqual((report.ranks[0].phase, report.findings), ("idle", []))
            with tempfile.TemporaryDirectory() as folder:
                inspector.dump(Path(folder, "dump"))
                self.assertEqual(kvshm.load_report(Path(folder, "dump")).blocks, report.blocks)
            self.assertEqual(sum(n for _, n in report.step_time.buckets), report.committed)
            self.assertEqual(report.first_token_time.buckets[-1], (2**64 - 1, 0))

            group.signal(signal.SIGKILL)
            with self.assertRaisesRegex(kvshm.PeerDead, "rank 0"):
                while select.select([inspector], [], [], PATIENCE)[0]:
                    inspector.health()
        leader.close()
        kvshm.remove_group(name)
        self.assertRaises(kvshm.Stale, kvshm.Inspector, name)

    def test_ctrl_c_ends_a_wait_and_other_threads_run_during_it(self):
        self.addCleanup(
            signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
        )
        with Leader(SMALL) as leader, Worker(leader.name, 0, timeout=0) as worker:
            for wait in (
                worker.next,
                worker.recv,
                lambda timeout: Worker("absent", 0, timeout=timeout),
            ):
                threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
                self.assertRaises(KeyboardInterrupt, wait, math.inf)
            self.assertRaises(kvshm.TimedOut, worker.next, 0.25)

    def test_many_sequences_are_extended_in_one_call_up_to_a_refusal(self):
        with Leader(SMALL, n_ranks=0) as leader:
            seqs = array(
                "Q", (leader.create(array("I", [i] * 5), max_tokens=7 - i) for i in range(3))
            )
            for seq in seqs:
                leader.admit(seq, 3)
            leader.publish()
            leader.commit()
            leader.extend_many(seqs, [2, 2, 2])
            self.assertEqual(list(leader.plan_tokens()), [0, 0, 1, 1, 2, 2])
            leader.publish()
            leader.commit(array("i", [7, 8, 9]))
            with self.assertRaises(kvshm.TooLarge) as refusal:
                leader.extend_many(seqs)
            self.assertEqual(refusal.exception.n_done, 2)
            self.assertEqual(leader.plan_batch().entries[-1].computed_tokens, 5)
            self.assertRaises(kvshm.Invalid, leader.extend_many, seqs, [1])
            self.assertRaises(kvshm.Invalid, leader.create, array("i", [-1]))
