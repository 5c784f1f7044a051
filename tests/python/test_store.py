# SPDX-License-Identifier: Apache-2.0
"""The store's client and server, and worker groups that share a store."""

import asyncio
import ctypes
import hashlib
import subprocess
import sys
import tempfile
import unittest
import uuid
from array import array
from contextlib import suppress
from pathlib import Path

import kvshm
from kvshm import Invalid, Pool, Store, Tier
from manual import check_example

PATIENCE = 60
SIZE = 4096
KEYS = [hashlib.sha256(bytes([i])).digest() for i in range(4)]
PAGES = [bytes([i + 1]) * SIZE for i in range(4)]

SERVER = """
import sys, kvshm
with kvshm.StoreServer(sys.argv[1], 16 << 20, disk_dir=sys.argv[2], disk_bytes=64 << 20) as server:
    server.run(0)
    print(flush=True)
    server.run()
"""


class Case(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.name, self.disk = f"test-{uuid.uuid4().hex[:12]}", Path(folder.name)
        self.addCleanup(self.lose_the_memory)
        self.serve()

    def serve(self) -> None:
        command = [sys.executable, "-c", SERVER, self.name, self.disk]
        self.server = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.server.stdout as output:
            self.assertEqual(output.readline(), b"\n")

    def lose_the_memory(self) -> None:
        self.server.kill()
        self.server.wait()
        with suppress(kvshm.Stale):
            kvshm.remove_store(self.name)

    def open(self, **options) -> Store:
        defaults = {"model_id": "tiny", "kv_format": "u8", "object_bytes": SIZE}
        store = Store(self.name, **defaults | options)
        self.addCleanup(store.close)
        return store


class Client(Case):
    def test_every_form_of_a_batch_names_the_same_objects(self) -> None:
        store, wide_keys = self.open(), [array("Q", key) for key in KEYS]
        self.assertEqual(store.put(KEYS[:1], PAGES[:1], PATIENCE), b"\1")
        self.assertEqual(store.put(KEYS[1], array("I", PAGES[1]), PATIENCE), b"\1")
        third = array("B", PAGES[2])
        self.assertEqual(store.put_at(KEYS[2], [third.buffer_info()[0]], PATIENCE), b"\1")

        for keys in KEYS, tuple(KEYS), wide_keys, b"".join(KEYS), bytearray(b"".join(KEYS)):
            whole, parts = bytearray(4 * SIZE), [bytearray(SIZE) for _ in KEYS]
            self.assertEqual(list(store.lookup(keys)), [Tier.MEMORY] * 3 + [Tier.NONE])
            self.assertEqual(store.get(keys, whole, PATIENCE), b"\1\1\1\0")
            self.assertEqual(store.get(keys, parts, PATIENCE), b"\1\1\1\0")
            self.assertEqual(parts, [*PAGES[:3], bytes(SIZE)])
            self.assertEqual(whole, b"".join(parts))

        pool = array("B", bytes(2 * SIZE))
        start = pool.buffer_info()[0]
        self.assertEqual(store.get_at(KEYS[:2], array("Q", [start + SIZE, start]), 0), b"\1\1")
        self.assertEqual(pool.tobytes(), PAGES[1] + PAGES[0])
        self.assertEqual(
            [store.lookup([]), store.get([], [], 0), store.put(b"", b"", 0)], [b""] * 3
        )

    def test_a_bad_batch_is_refused_before_anything_is_copied(self) -> None:
        store, good = self.open(), bytearray(SIZE)
        store.put(KEYS, PAGES, PATIENCE)
        for keys, objects, kind, pattern in (
            ([KEYS[0][1:], KEYS[1] + b"!"], [good, good], Invalid, "key 0 has 31 bytes"),
            (KEYS[0] + b"!", good, Invalid, "33 bytes, which is no multiple of 32"),
            ("k" * 32, good, TypeError, "the keys must be .* not str"),
            (["k" * 32], good, TypeError, "bytes-like object, str found"),
            (KEYS[:2], [good], Invalid, "1 objects for 2 keys"),
            (KEYS[:2], good, Invalid, "2 objects of 4096 bytes has 4096 bytes, but must have 8192"),
            (KEYS[:2], [good, bytearray(5)], Invalid, "object 1 has 5 bytes, but must have 4096"),
            (KEYS[:2], [good, PAGES[0]], Invalid, "object 1 is read-only"),
            (KEYS[:1], memoryview(bytearray(2 * SIZE))[::2], Invalid, "is not contiguous"),
            (KEYS[:1], [SIZE], TypeError, "a buffer or a tensor, not int"),
        ):
            with self.subTest(pattern):
                self.assertRaisesRegex(kind, pattern, store.get, keys, objects, 0)
        self.assertEqual(good, bytes(SIZE))
        self.assertRaisesRegex(Invalid, "1 addresses for 4 keys", store.get_at, KEYS, [8], 0)
        self.assertRaisesRegex(Invalid, "object 0 is NULL", store.put_at, KEYS[0], [0], 0)
        self.assertRaisesRegex(Invalid, "no tier 1", store.wait, KEYS, Tier.POOL, 0)
        store.close()
        self.assertRaisesRegex(Invalid, "the Store is closed", store.lookup, KEYS)

    def test_another_model_or_format_hits_nothing(self) -> None:
        self.assertEqual(self.open().put(KEYS, PAGES, PATIENCE), b"\1" * 4)
        self.assertEqual(self.open(model_id="other").lookup(KEYS), bytes(4))
        self.assertEqual(self.open(kv_format="i8").lookup(KEYS), bytes(4))

    def test_objects_come_back_from_the_disk_of_a_killed_server(self) -> None:
        store = self.open()
        store.put(KEYS, PAGES, PATIENCE)
        self.assertEqual(store.wait(KEYS, Tier.DISK, PATIENCE), b"\1" * 4)
        self.lose_the_memory()
        self.serve()

        store, pages = self.open(), bytearray(4 * SIZE)
        self.assertEqual(list(store.lookup(KEYS)), [Tier.DISK] * 4)
        self.assertEqual(store.fetch(KEYS[:1], PATIENCE), b"\1")
        self.assertEqual(list(store.lookup(KEYS[:2])), [Tier.MEMORY, Tier.DISK])
        self.assertEqual(store.get(KEYS, pages, PATIENCE), b"\1" * 4)
        self.assertEqual(pages, b"".join(PAGES))

        report = kvshm.inspect_store(self.name)
        self.assertEqual((report.server_pid, report.disk_dir), (self.server.pid, str(self.disk)))
        self.assertEqual((report.disk.reads, report.memory.objects), (4, 4))
        self.assertEqual(kvshm.check_store(self.name), 4)

    def test_an_absent_store_is_an_error_unless_it_is_optional(self) -> None:
        self.assertRaises(kvshm.TooLarge, self.open, object_bytes=8 << 20)
        self.lose_the_memory()
        self.assertRaisesRegex(kvshm.TimedOut, self.name, self.open)
        self.assertEqual(self.open(optional=True).put(KEYS, PAGES, PATIENCE), bytes(4))
        for call in kvshm.inspect_store, kvshm.check_store, kvshm.remove_store:
            self.assertRaises(kvshm.Stale, call, self.name)

    def test_the_options_of_eviction_reach_the_library(self) -> None:
        with self.assertRaisesRegex(Invalid, "no eviction policy"):
            kvshm.StoreServer(f"{self.name}-2", 1 << 20, eviction="mru")
        options = {"model_id": "m", "kv_format": "f", "object_bytes": SIZE}
        with Store(self.name, whole_prefixes=True, **options) as store:
            self.assertTrue(all(store.put(KEYS, PAGES, timeout=PATIENCE)))

    def test_a_store_with_a_server_is_busy(self) -> None:
        self.assertIn(self.name, kvshm.list_stores())
        self.assertRaises(kvshm.Busy, kvshm.StoreServer, self.name, 16 << 20)
        self.assertRaises(kvshm.Busy, kvshm.remove_store, self.name)

    def test_a_server_logs_that_its_remote_has_gone(self) -> None:
        servers = Path(__file__).resolve().parents[1] / "store/servers.sh"
        self.lose_the_memory()
        started = subprocess.run([servers, "single", self.disk], stdout=subprocess.PIPE, text=True)
        subprocess.check_call([servers, "stop", self.disk])
        if started.returncode == 77:
            self.skipTest("there is no Valkey or Redis")
        with self.assertLogs("kvshm") as logs:
            try:
                server = kvshm.StoreServer(self.name, 16 << 20, remote_url=started.stdout.strip())
            except Invalid as error:
                self.assertIn("hiredis", str(error))
                self.skipTest("the library has no remote tier")
            with server:
                for _ in range(100 * PATIENCE):
                    if not logs.output:
                        server.run(0.01)
        self.assertRegex(logs.output[0], f'store "{self.name}": .*127.0.0.1')

    def test_the_manuals_example_prints_what_it_says(self) -> None:
        check_example(self, "The store")


class Groups(Case):
    def start_group(self) -> tuple[kvshm.AsyncLeader, kvshm.Worker, ctypes.Array]:
        """Return a leader, its rank, and that rank's KV, which is one number for each block."""
        pool = Pool(
            n_blocks=8, max_seq_tokens=64, store=self.name, kv_format="u32", store_timeout_ms=60_000
        )
        leader = kvshm.AsyncLeader(pool, model_id="tiny")
        self.addCleanup(leader.close)
        worker, kv = kvshm.Worker(leader.name, 0, timeout=0), (ctypes.c_uint32 * 8)()
        self.addCleanup(worker.close)
        worker.wait_pool(0)
        worker.register([(ctypes.addressof(kv), 4)])
        return leader, worker, kv

    def run_step(self, leader: kvshm.Leader, worker: kvshm.Worker) -> None:
        leader.publish()
        worker.next(0)
        worker.done(timeout=0)
        leader.commit()

    async def prefill(self) -> None:
        leader, worker, kv = self.start_group()
        seq = leader.create(range(40))
        leader.admit(seq)
        for cell, block in enumerate(leader.blocks(seq)):
            kv[block] = 100 + cell
        self.run_step(leader, worker)
        self.assertRaisesRegex(Invalid, "finish", leader.wait_stored, seq, Tier.DISK, 0)
        leader.finish(seq)
        while True:
            try:
                return self.assertEqual(
                    await leader.wait_stored_async(seq, Tier.DISK, PATIENCE), 32
                )
            except kvshm.Wait:
                self.run_step(leader, worker)

    async def decode(self) -> None:
        leader, worker, kv = self.start_group()
        seq = leader.create(range(40))
        hits = [leader.lookup_tier(seq, tier) for tier in (Tier.POOL, Tier.DISK)]
        self.assertEqual((hits, leader.stats().store_trouble), ([0, 32], ""))
        while leader.get(seq).state == kvshm.SeqState.WAITING:
            try:
                leader.admit(seq)
            except kvshm.Wait:
                self.assertTrue(leader.stats().waits_for_store)
                await leader.wait_transfer_async(PATIENCE)
        self.run_step(leader, worker)
        self.assertEqual([kv[block] for block in leader.blocks(seq)[:2]], [100, 101])
        with kvshm.Inspector(leader.name) as inspector:
            report = inspector.report()
        self.assertEqual((report.store_name, report.store.disk.reads), (self.name, 2))

    def test_a_group_hands_a_prompt_over_to_another_through_the_disk(self) -> None:
        asyncio.run(self.prefill())
        self.lose_the_memory()
        self.serve()
        asyncio.run(self.decode())

    def test_the_stats_say_that_the_store_is_absent(self) -> None:
        self.lose_the_memory()
        self.assertIn(self.name, self.start_group()[0].stats().store_trouble)
