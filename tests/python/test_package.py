# SPDX-License-Identifier: Apache-2.0
"""The leader, the ranks and the scheduler working together, and the errors that they raise."""

import ctypes
import os
import subprocess
import sys
import unittest
from pathlib import Path

import kvshm
from kvshm import Group, Keys, Layer, Leader, Pool, Scheduler, Worker
from manual import check_example

PATIENCE = 60
SMALL = Pool(n_blocks=32, max_seqs=4, max_seq_tokens=256)

RANK = """
import kvshm
with kvshm.Worker(timeout=60) as worker:
    worker.reply(worker.recv(60).data.upper())
    worker.report(40 + worker.rank)
    try:
        while step := worker.next(60):
            worker.upload()
            slots = worker.download(worker.view().slots[: step.n_tokens], 60)
            worker.done(repr(slots).encode() + step.payload, timeout=60)
    except kvshm.Closed:
        pass
"""


class Package(unittest.TestCase):
    def open(self, pool=SMALL, n_ranks=0):
        leader = Leader(pool, n_ranks=n_ranks)
        self.addCleanup(leader.close)
        return leader

    def test_a_prompt_comes_back_from_the_host_tier(self):
        leader = self.open(Pool(n_blocks=4, max_seq_tokens=48, host_blocks=8), n_ranks=1)
        kv = (ctypes.c_uint32 * 4)()
        with Worker(leader.name, 0, timeout=0) as worker:
            worker.wait_pool(0)
            worker.register([(ctypes.addressof(kv), 4)])

            def run_step():
                leader.publish()
                worker.next(0)
                worker.done(timeout=0)
                leader.commit()

            for first in (100, 200):
                seq = leader.create(range(first, first + 48))
                leader.admit(seq)
                for cell, block in enumerate(leader.blocks(seq)):
                    kv[block] = first + cell
                run_step()
                leader.free(seq)
                run_step()

            seq = leader.create(range(100, 148))
            self.assertEqual(leader.admit(seq).computed_tokens, 32)
            self.assertEqual(leader.get(seq).load, kvshm.LoadState.OPEN)
            run_step()
            self.assertEqual([kv[block] for block in leader.blocks(seq)], [100, 101])

    def test_ranks_in_other_processes_size_the_pool_and_run_a_step(self):
        leader = self.open(pool=None, n_ranks=2)
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", RANK],
                env={**os.environ, "KVSHM_NAME": leader.name, "KVSHM_RANK": str(rank)},
            )
            for rank in range(2)
        ]
        leader.send(b"hello", PATIENCE, wants_reply=True)
        self.assertEqual(leader.message_reply(1, PATIENCE), b"HELLO")
        leader.wait_ranks(PATIENCE)
        leader.reserve(Pool(max_seq_tokens=64))
        self.assertEqual(leader.pool.n_blocks, 40)

        seq = leader.create([5, 6, 7])
        leader.admit(seq)
        self.assertEqual(list(leader.plan_tokens()), [5, 6, 7])
        leader.publish(b"!")
        self.assertEqual(leader.wait(PATIENCE).seqs, [seq])
        self.assertEqual(leader.reply(1), b"[16, 17, 18]!")
        leader.commit([8])
        self.assertEqual(leader.tokens(seq), [5, 6, 7, 8])
        leader.close()
        self.assertEqual([rank.wait(PATIENCE) for rank in ranks], [0, 0])

    def test_a_rank_sees_a_fork_with_its_copy_and_can_fail_the_step(self):
        leader = self.open(n_ranks=1)
        worker = Worker(leader.name, 0, timeout=PATIENCE)
        self.addCleanup(worker.close)
        parent = leader.create(range(20))
        leader.admit(parent)
        leader.publish()
        worker.next(0)
        worker.done(timeout=0)
        leader.commit([20])

        child = leader.create([99], parent=parent, parent_tokens=20, request_id=7)
        self.assertEqual(leader.admit(child).computed_tokens, 20)
        leader.publish()
        step = worker.next(0)
        worker.upload()
        self.assertEqual(step.started, [kvshm.RowEvent(7, 1, 20, 0, 0)])
        self.assertEqual(step.copies, [kvshm.Copy(group=0, row=1, source=2, target=3)])
        self.assertEqual(worker.download(worker.view().table[1][:3], 0), [1, 3, kvshm.NULL_BLOCK])
        worker.fail("out of luck", timeout=0)
        with self.assertRaisesRegex(kvshm.StepFailed, "out of luck"):
            leader.wait(0)
        leader.discard(0)
        self.assertEqual(leader.get(child).state, kvshm.SeqState.WAITING)

    def test_the_scheduler_serves_a_hybrid_model_with_drafts(self):
        layers = [Layer("full", 256), Layer("window", 256, 32), Layer("mamba", 4000)]
        layout = kvshm.lay_out(layers, Pool(max_seq_tokens=256, draft_tokens=2), [1 << 20, 1 << 21])
        self.assertEqual([place.group for place in layout.places], [0, 1, 2])
        self.assertEqual(layout.pool.n_blocks, 256)

        leader = self.open(layout.pool)
        scheduler = Scheduler(leader)
        hits = []
        for salt in ("a", "a", "b"):
            scheduler.submit(range(100), 5, keys=Keys(salt=salt))
            outputs = []
            while len(outputs) < 5:
                scheduler.plan()
                leader.publish()
                outputs += scheduler.commit([1] * leader.wait(0).n_samples)
            self.assertEqual(outputs[-1].finish, kvshm.Finish.LENGTH)
            hits.append(outputs[-1].hit_tokens)
        self.assertEqual(hits, [0, 96, 0])
        leader.audit()

    def test_blocks_are_pinned_let_go_and_forgotten(self):
        pool = kvshm.Pool(n_blocks=16, max_seq_tokens=64, max_pinned_blocks=2)
        with kvshm.Leader(pool, n_ranks=0) as leader:
            seq = leader.create(range(50))
            leader.admit(seq)
            leader.publish()
            leader.commit()
            leader.preempt(seq)
            self.assertEqual(leader.retain(seq, n_tokens=32, pin=True), 2)
            self.assertRaises(kvshm.TooLarge, leader.retain, seq, pin=True)
            leader.retain(seq, first_token=16, end=True)
            self.assertEqual(leader.stats().pinned_blocks, 1)
            self.assertEqual(leader.forget(seq, 16), 2)
            self.assertEqual(leader.lookup(seq).n_tokens, 16)

    def test_a_refusal_is_the_exception_of_its_status_with_the_librarys_text(self):
        leader = self.open()
        with self.assertRaisesRegex(kvshm.NeverFits, "request 3: 300 tokens"):
            leader.create(range(300), request_id=3)
        with self.assertRaisesRegex(kvshm.Invalid, "cache group 0: span_tokens"):
            Leader(Pool(n_blocks=8, max_seq_tokens=8, groups=[Group("window")]))
        with self.assertRaises(kvshm.Stale):
            leader.free(12345)

    def test_a_value_that_c_would_wrap_or_cut_short_is_refused(self):
        leader = self.open()
        seq = leader.create([1, 2, 3])
        for call in (
            lambda: leader.admit(seq, 2**32 + 1),
            lambda: leader.admit(seq, lookahead_tokens=-(2**32)),
            lambda: leader.free(seq + 2**64),
            lambda: leader.create([-1]),
            lambda: leader.create([2**32]),
            lambda: leader.create([1], keys=Keys(salt="a\0b")),
            lambda: leader.add_keys(seq, [b"short"]),
            lambda: leader.wait(float("nan")),
            lambda: Leader(Pool(n_blocks=2**32 + 8, max_seq_tokens=8)),
        ):
            self.assertRaises(kvshm.Invalid, call)
        self.assertEqual(leader.plan_batch().entries, [])

    def test_closing_a_leader_closes_its_scheduler_and_leaves_nothing(self):
        with Leader(SMALL, n_ranks=0) as leader:
            scheduler = Scheduler(leader)
            scheduler.submit([1], 1)
            path = Path(f"/dev/shm/kvshm.{leader.name}")
            self.assertTrue(path.exists())
        self.assertFalse(path.exists())
        self.assertRaisesRegex(kvshm.Invalid, "the Scheduler is closed", scheduler.plan)
        self.assertRaisesRegex(kvshm.Invalid, "the Leader is closed", leader.stats)

    def test_the_manuals_example_prints_what_it_says(self):
        check_example(self, "A first program")
