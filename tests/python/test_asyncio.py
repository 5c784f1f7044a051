# SPDX-License-Identifier: Apache-2.0
"""AsyncLeader and AsyncWorker, against peers in other processes and in the same event loop."""

import asyncio
import gc
import hashlib
import math
import os
import select
import subprocess
import sys
import threading
import unittest
from unittest import mock

import kvshm
from kvshm import AsyncLeader, AsyncWorker, Pool
from manual import check_example

PATIENCE = 60
SMALL = Pool(n_blocks=32, max_seqs=4, max_seq_tokens=256)
RING_BYTES = 4096

# A rank that answers a message with its digest, and a step with its payload. A payload can also
# make rank 0 fail the step, or make every rank wait for a line of input first.
RANK = """
import asyncio, ctypes, hashlib, sys, kvshm

async def main():
    with await kvshm.AsyncWorker.attach(sys.argv[1], int(sys.argv[2]), timeout=60) as worker:
        if (await worker.wait_pool_async(60)).n_blocks == 4:
            kv = (ctypes.c_uint32 * 4)()
            worker.register([(ctypes.addressof(kv), 4)])
        while True:
            try:
                step = await worker.next_async(60)
            except kvshm.MessageFirst:
                message = await worker.recv_async(60)
                if message.wants_reply:
                    worker.reply(hashlib.sha256(message.data).digest())
                continue
            except kvshm.Closed:
                return
            if step.payload == b"pause":
                input()
            if step.payload == b"fail" and worker.rank == 0:
                await worker.fail_async("out of luck", timeout=60)
            else:
                await worker.done_async(step.payload, timeout=60)

asyncio.run(main())
"""

# A leader that publishes one step, and stays until it is killed.
LEADER = """
import sys, kvshm
pool = kvshm.Pool(n_blocks=32, max_seq_tokens=256)
leader = kvshm.Leader(pool, name=sys.argv[1], recovery_ms=int(sys.argv[2]))
leader.wait_ranks(60)
leader.publish()
input()
"""


async def started(coroutine):
    """Return a task that has run up to its first wait."""
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    assert not task.done(), task
    return task


class Case(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        self.name = f"test-asyncio-{os.getpid()}"
        self.logged = []
        loop = asyncio.get_running_loop()
        loop.set_debug(False)
        loop.set_exception_handler(lambda _, context: self.logged.append(context))
        self.addCleanup(self.check_end)

    def check_end(self):
        if self.name in kvshm.list_groups():
            kvshm.remove_group(self.name)
        gc.collect()
        self.assertEqual((self.logged, threading.active_count()), ([], 1))

    def start(self, source, argument):
        command = [sys.executable, "-c", source, self.name, str(argument)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    def lead(self, pool=SMALL, **options):
        leader = AsyncLeader(pool, name=self.name, message_bytes=RING_BYTES, **options)
        self.addCleanup(leader.close)
        return leader

    async def attach(self):
        worker = await AsyncWorker.attach(self.name, 0, timeout=PATIENCE)
        self.addCleanup(worker.close)
        return worker


class Device(Case):
    async def test_an_inert_upload_can_be_awaited(self):
        self.lead(SMALL)
        worker = await AsyncWorker.attach(
            self.name, 0, timeout=PATIENCE, tables=kvshm.TablesOptions(dense=True)
        )
        self.addCleanup(worker.close)
        await worker.wait_pool_async(PATIENCE)
        await worker.upload_inert_async(2, 1, 5, timeout=PATIENCE)
        self.assertEqual(worker.download(worker.tables().lengths, 0), [5, 5, 0, 0])


class Processes(Case):
    async def group(self, pool=SMALL, **options):
        ranks = [self.start(RANK, rank) for rank in range(2)]
        leader = self.lead(pool, n_ranks=2, **options)
        await leader.wait_ranks_async(PATIENCE)
        return leader, ranks

    async def run_step(self, leader, payload=b""):
        leader.publish(payload)
        batch = await leader.wait_async(PATIENCE)
        self.assertEqual([leader.reply(0), leader.reply(1)], [payload] * 2)
        leader.commit([1] * batch.n_samples)

    async def test_steps_run_until_the_leader_closes(self):
        leader, ranks = await self.group()
        for number in range(500):
            await self.run_step(leader, b"%d" % number)
        leader.close()
        self.assertEqual([rank.wait(PATIENCE) for rank in ranks], [0, 0])

    async def test_a_message_larger_than_the_ring_is_answered_by_every_rank(self):
        leader, _ = await self.group()
        for size in 0, 100 * RING_BYTES + 1:
            data = os.urandom(size)
            await leader.send_async(data, PATIENCE, wants_reply=True)
            replies = await asyncio.gather(*(leader.message_reply_async(r, 60) for r in range(2)))
            self.assertEqual(replies, [hashlib.sha256(data).digest()] * 2)

    async def test_a_failed_step_is_discarded(self):
        leader, _ = await self.group()
        with self.assertRaisesRegex(kvshm.StepFailed, "out of luck"):
            await self.run_step(leader, b"fail")
        await leader.discard_async(PATIENCE)
        await self.run_step(leader)

    async def test_a_transfer_that_the_poll_ends_counts_for_the_task_that_awaits_it(self):
        leader, ranks = await self.group(Pool(n_blocks=4, max_seq_tokens=48, host_blocks=8))
        with self.assertRaises(kvshm.Invalid):
            await leader.wait_transfer_async(PATIENCE)
        leader.admit(leader.create(range(48)))
        await self.run_step(leader)
        leader.publish(b"pause")
        waiting = await started(leader.wait_transfer_async(PATIENCE))
        for rank in ranks:
            rank.stdin.write(b"\n")
        await waiting
        self.assertEqual((leader.stats().saved_blocks, leader.stats().open_transfers), (3, 0))

    async def test_every_waiting_task_learns_of_a_ranks_death(self):
        leader, ranks = await self.group()
        leader.publish(b"pause")
        waits = leader.wait_async(PATIENCE), leader.send_async(bytes(9 * RING_BYTES), PATIENCE)
        tasks = [await started(wait) for wait in waits]
        ranks[1].kill()
        for task in tasks:
            with self.assertRaisesRegex(kvshm.PeerDead, "rank 1"):
                await task

    async def test_an_idle_leader_learns_of_a_death_and_goes_on_with_a_new_rank(self):
        leader, ranks = await self.group(recovery_ms=60_000)
        seq = leader.create(range(20))
        leader.admit(seq)
        await self.run_step(leader)
        ranks[0].kill()
        with self.assertRaisesRegex(kvshm.PeerDead, "rank 0"):
            for _ in range(1000):
                await leader.changed(PATIENCE / 1000)
        with self.assertRaisesRegex(kvshm.TimedOut, "no process has taken its place"):
            await leader.wait_ranks_async(0.01)
        self.start(RANK, 0)
        await leader.wait_ranks_async(PATIENCE)
        self.assertEqual(leader.admit(seq).n_tokens, 21)
        await self.run_step(leader)

    async def test_a_rank_learns_of_the_leaders_death(self):
        leader = self.start(LEADER, 0)
        worker = await self.attach()
        await worker.next_async(PATIENCE)
        tasks = [await started(wait(PATIENCE)) for wait in (worker.next_async, worker.recv_async)]
        leader.kill()
        for task in tasks:
            with self.assertRaisesRegex(kvshm.PeerDead, "leader"):
                await task

    async def test_a_rank_waits_on_while_the_leader_is_replaced(self):
        leader = self.start(LEADER, 60_000)
        worker = await self.attach()
        await worker.next_async(PATIENCE)
        await worker.done_async(timeout=PATIENCE)
        waiting = await started(worker.next_async(PATIENCE))
        leader.kill()
        leader.wait()
        self.start(LEADER, 60_000)
        self.assertTrue((await waiting).is_fresh)


class OneLoop(Case):
    """Here the test decides when the rank reads, so each wait is known to have begun."""

    async def asyncSetUp(self):
        await super().asyncSetUp()
        self.leader = self.lead()
        self.worker = await self.attach()
        await self.worker.wait_pool_async(0)

    async def test_the_descriptors_serve_a_loop_of_your_own(self):
        for member, act, check in (
            (self.worker, self.leader.publish, self.worker.next),
            (self.leader, lambda: self.worker.done(timeout=0), self.leader.wait),
        ):
            member.poll()
            self.assertRaises(kvshm.TimedOut, check, 0)
            act()
            self.assertEqual(select.select([member], [], [], 0)[0], [member])
            check(0)

    async def test_a_wait_times_out_without_polling_and_can_be_repeated(self):
        with mock.patch.object(self.worker, "next", wraps=self.worker.next) as attempt:
            for timeout in 0, 0.2:
                with self.assertRaisesRegex(kvshm.TimedOut, "no step has come"):
                    await self.worker.next_async(timeout)
        self.assertLess(attempt.call_count, 10)
        for timeout in -1, math.nan:
            with self.assertRaises(kvshm.Invalid):
                await self.worker.next_async(timeout)
        with self.assertRaises(kvshm.TimedOut):
            await AsyncWorker.attach(f"{self.name}-absent", 0, timeout=0.03)
        self.leader.publish()
        self.assertEqual((await self.worker.next_async(0)).number, 1)

    async def test_a_cancelled_task_takes_no_step_from_the_others(self):
        tasks = [await started(self.worker.next_async(math.inf)) for _ in range(3)]
        self.leader.publish()
        self.leader.publish()
        tasks.pop(0).cancel()
        self.assertEqual([step.number for step in await asyncio.gather(*tasks)], [1, 2])

    async def test_notify_ends_an_idle_wait(self):
        await self.leader.changed()  # A new descriptor starts out readable.
        waiting = await started(self.leader.changed())
        self.leader.notify()
        await asyncio.sleep(0)
        self.assertTrue(waiting.done())

    async def test_half_sent_messages_arrive_whole_and_in_order_whatever_their_tasks_do(self):
        messages = [os.urandom(10 * RING_BYTES) for _ in range(3)]
        (await started(self.leader.send_async(messages[0], PATIENCE))).cancel()
        with self.assertRaisesRegex(kvshm.TimedOut, "await flush"):
            await self.leader.send_async(messages[1], 0)
        last = await started(self.leader.send_async(messages[2], PATIENCE))
        self.assertRaises(kvshm.Wait, self.leader.send, messages[0], 0)

        (await started(self.worker.recv_async(PATIENCE))).cancel()
        for message in messages:
            self.assertEqual((await self.worker.recv_async(PATIENCE)).data, message)
        await asyncio.gather(last, self.leader.flush(PATIENCE))
        self.leader.publish()
        await self.worker.next_async(PATIENCE)

    async def test_the_reply_to_a_half_sent_message_is_not_that_of_the_one_before(self):
        await self.leader.send_async(b"", PATIENCE, wants_reply=True)
        await self.worker.recv_async(PATIENCE)
        self.worker.reply(b"old")
        with self.assertRaises(kvshm.TimedOut):
            await self.leader.send_async(bytes(9 * RING_BYTES), 0, wants_reply=True)
        waiting = await started(self.leader.message_reply_async(0, PATIENCE))
        await self.worker.recv_async(PATIENCE)
        self.worker.reply(b"new")
        self.assertEqual(await waiting, b"new")

    async def check_waiters_end(self, end):
        self.leader.publish()
        waits = [
            self.leader.wait_async(math.inf),
            self.leader.changed(),
            self.leader.send_async(bytes(9 * RING_BYTES), math.inf),
        ]
        fd = self.leader.fileno()
        tasks = [asyncio.create_task(wait) for wait in waits]
        await asyncio.sleep(0)
        end()
        self.assertFalse(asyncio.get_running_loop().remove_reader(fd))
        for task in tasks:
            with self.assertRaisesRegex(kvshm.Invalid, "the AsyncLeader is closed"):
                await task

    async def test_closing_a_leader_ends_its_waits(self):
        await self.check_waiters_end(self.leader.close)

    async def test_abandoning_a_leader_ends_its_waits(self):
        await self.check_waiters_end(self.leader.abandon)

    async def test_handing_over_ends_the_leaders_waits(self):
        await self.check_waiters_end(self.leader.hand_over)

    async def test_closing_a_worker_ends_its_waits(self):
        waiting = await started(self.worker.next_async(math.inf))
        self.worker.close()
        with self.assertRaisesRegex(kvshm.Invalid, "the AsyncWorker is closed"):
            await waiting

    async def test_a_forked_child_that_closes_the_worker_leaves_its_parent_waiting(self):
        waiting = await started(self.worker.next_async(PATIENCE))
        if (child := os.fork()) == 0:
            try:
                self.worker.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        self.leader.publish()
        self.assertTrue((await asyncio.wait([waiting], timeout=PATIENCE / 2))[0])

    async def test_a_rank_downloads_what_it_has_uploaded(self):
        self.leader.admit(self.leader.create([5, 6, 7]))
        self.leader.publish()
        await self.worker.next_async(0)
        self.worker.upload()
        positions = self.worker.view().positions[:3]
        self.assertEqual(await self.worker.download_async(positions, PATIENCE), [0, 1, 2])


class Manual(unittest.TestCase):
    def test_the_manuals_example_prints_what_it_says(self):
        check_example(self, "asyncio")
