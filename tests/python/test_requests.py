# SPDX-License-Identifier: Apache-2.0
"""What a server needs of a request: its data, its samples, its end, and what stays after it."""

import dataclasses
import unittest
from array import array

import kvshm
from kvshm import EntryFlag, Leader, Pool, Retention, Scheduler, Worker

POOL = Pool(n_blocks=16, max_seqs=4, max_seq_tokens=256, max_pinned_blocks=4)


class Requests(unittest.TestCase):
    def setUp(self):
        self.leader = Leader(POOL, payload_bytes=1024)
        self.addCleanup(self.leader.close)
        self.worker = Worker(self.leader.name, 0, timeout=0)
        self.addCleanup(self.worker.close)
        self.scheduler = Scheduler(self.leader)

    def publish(self):
        """Run the open plan on the rank, and return the rank's step."""
        self.leader.publish()
        step = self.worker.next(0)
        self.worker.done(timeout=0)
        return step

    def run_step(self):
        """Plan, run and commit a step in which entry i samples 100 + i."""
        self.scheduler.plan()
        step = self.publish()
        return step, self.scheduler.commit(range(100, 100 + len(step.entries)))

    def test_the_request_with_the_longest_hit_can_overtake(self):
        self.scheduler.submit(range(40), 1)
        self.run_step()
        seqs = [self.leader.create(prompt) for prompt in (range(1, 41), range(20), range(40))]
        self.assertEqual(self.leader.find_longest_hit(seqs), 2)
        self.scheduler.close()
        self.scheduler = Scheduler(self.leader, max_overtakes=1)
        self.scheduler.submit(range(1, 41), 1, request_id=1)
        self.scheduler.submit(range(40), 1, request_id=2)
        self.assertEqual([output.request_id for output in self.run_step()[1]], [2, 1])
        self.assertEqual(self.scheduler.stats().overtakes, 1)

    def test_victims_count_only_for_blocks_that_would_come_free(self):
        prompts = [range(65), range(65), range(100, 165)]  # The first two share four blocks.
        a, b, c = seqs = [self.leader.create(prompt) for prompt in prompts]
        for seq in seqs:
            self.leader.admit(seq)
        self.publish()
        self.leader.commit([1, 1, 1])
        new = self.leader.create(range(200, 360))  # Ten blocks, and four are free.
        self.assertEqual(self.leader.count_victims(new, [a, b, c]), 2)
        self.assertEqual(self.leader.count_victims(new, [c, a, b, b]), 3)
        self.assertRaises(kvshm.NoRoom, self.leader.count_victims, new, [c])
        hits = self.leader.create([*range(64), *range(200, 312)])  # Seven more than it hits.
        self.assertRaises(kvshm.NoRoom, self.leader.count_victims, hits, [a, b])
        self.leader.audit()

    def test_the_ranks_get_a_sequences_data_at_each_admission(self):
        data = array("B", b"a\0text that is longer than eight bytes")
        seqs = self.leader.create([1], data=data), self.leader.create([2])
        for _ in range(2):
            for seq in seqs:
                self.leader.admit(seq)
            step = self.publish()
            self.assertEqual((step.started_data, step.finished), ([data.tobytes(), b""], []))
            self.leader.commit([3, 4])
            for seq in seqs:
                self.leader.preempt(seq)
        self.assertRaises(kvshm.TooLarge, self.leader.create, [1], data=bytes(1025))
        self.assertRaises(TypeError, self.leader.create, [1], data=5)

    def test_a_finished_sequence_can_be_read_but_gets_no_more_tokens(self):
        seq = self.leader.create([1, 2], request_id=7)
        self.leader.admit(seq)
        self.publish()
        self.leader.finish(seq)
        self.leader.wait(0)
        self.assertRaises(kvshm.Invalid, self.leader.committed_batch)
        self.leader.commit([3])
        self.assertTrue(self.leader.committed_batch().entries[0].flags & EntryFlag.DROPPED)
        self.assertEqual(self.leader.tokens(seq), [1, 2])
        self.assertGreater(self.leader.stats().untold_events, 0)
        self.assertEqual([event.request_id for event in self.publish().finished], [7])
        self.assertEqual(self.leader.stats().untold_events, 0)

    def test_a_reservation_keeps_a_prompts_blocks_from_later_admissions(self):
        first, second = (self.leader.create([i] * 160) for i in range(2))
        self.leader.admit(first, 16, reserve=True)
        self.assertRaises(kvshm.NoRoom, self.leader.admit, second, 16)
        self.assertEqual(self.leader.stats().missing_blocks, 5)
        self.leader.cancel()
        self.leader.admit(first, 16)
        self.leader.admit(second, 16)

    def test_samples_fork_the_first_and_each_output_says_where_its_token_was(self):
        seqs = self.scheduler.submit_samples(range(20), 2, 3, request_id=10, data=b"warm")
        self.assertEqual([self.leader.get(seq).request_id for seq in seqs], [10, 11, 12])
        self.run_step()
        step, outputs = self.run_step()
        self.assertEqual(step.started_data, [b"warm"] * 2)
        self.assertEqual([event.computed_tokens for event in step.started], [19, 19])
        self.assertEqual(
            [(o.request_id, o.sample, o.index, o.token) for o in outputs],
            [(10 + i, i, i, 100 + i) for i in range(3)],
        )
        self.assertRaises(dataclasses.FrozenInstanceError, setattr, outputs[0], "token", 1)
        for n_samples in -1, 0, kvshm.MAX_SAMPLES + 1:
            self.assertRaises(kvshm.Invalid, self.scheduler.submit_samples, [1], 1, n_samples)

    def test_a_finished_request_can_be_forked_until_the_next_commit(self):
        parent = self.scheduler.submit(range(20), 1)
        self.run_step()
        child = self.scheduler.submit([7], 1, parent=parent, parent_tokens=21)
        self.run_step()
        self.assertEqual(self.leader.tokens(child), [*range(20), 100, 7, 100])
        self.assertRaises(kvshm.Stale, self.leader.get, parent)

    def test_an_idle_scheduler_tells_the_ranks_of_the_last_end_and_then_waits(self):
        self.scheduler.submit([1], 1, request_id=3)
        self.run_step()
        step, outputs = self.run_step()
        self.assertEqual(([e.request_id for e in step.finished], outputs), ([3], []))
        self.assertRaises(kvshm.Wait, self.scheduler.plan)

    def test_a_request_is_planned_ahead_only_if_it_allows_that(self):
        ahead = self.scheduler.submit([1], 9)
        self.scheduler.submit([2], 9, plan_ahead=False)
        self.scheduler.plan()
        self.publish()
        self.scheduler.plan()
        self.assertEqual(self.leader.plan_batch().seqs, [ahead])

    def test_a_request_can_leave_its_row_held_or_its_blocks_pinned(self):
        held = self.scheduler.submit([1], 1, hold=True)
        self.scheduler.submit(range(50), 1, retain=Retention(n_tokens=32, pin=True))
        self.run_step()
        self.run_step()
        self.assertEqual(self.leader.get(held).state, kvshm.SeqState.RUNNING)
        self.leader.free(held)
        stats = self.leader.stats()
        self.assertEqual((stats.used_rows, stats.pinned_blocks), (0, 2))
        self.assertRaises(kvshm.Invalid, self.scheduler.submit, [1], 1, retain=Retention(level=99))

    def test_external_tokens_are_not_computed(self):
        self.scheduler.submit(range(40), 1, external_tokens=32)
        self.assertEqual(self.run_step()[0].n_tokens, 8)
