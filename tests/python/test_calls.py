# SPDX-License-Identifier: Apache-2.0
"""Values and objects on their way between Python and C: conversions, lifetimes and ownership.

package.sh has freed memory overwritten, so a struct that loses what it points to fails here.
"""

import ctypes
import dataclasses
import gc
import os
import unittest
from pathlib import Path

import kvshm
from kvshm import Group, Keys, Leader, Media, Pool, Scheduler, TablesOptions, Worker
from kvshm._library import ffi, read_text
from kvshm.launch import _argv

SMALL = Pool(n_blocks=32, max_seqs=4, max_seq_tokens=256)


def run_prompt(leader: Leader, seq: kvshm.Seq) -> int:
    """Compute the whole prompt in one step, and return how many of its tokens were cached."""
    hit_tokens = leader.admit(seq).computed_tokens
    leader.publish()
    leader.commit()
    leader.free(seq)
    return hit_tokens


class Lifetimes(unittest.TestCase):
    def test_a_struct_keeps_alive_all_that_it_points_to(self) -> None:
        # glibc does not overwrite the last 8 bytes of freed memory, so the texts are longer.
        words = [f"text number {i} of this test" for i in range(6)]
        pool = Pool(max_seq_tokens=8, eviction=words[0], groups=[Group(), Group(words[1])])._to_c()
        keys = Keys(salt=words[2], media=[Media(0, 1, "cat"), Media(1, 1, words[3])])._to_c()
        argv = _argv([words[4], Path(words[5])])
        gc.collect()
        texts = pool.eviction, pool.groups[1].kind, keys.salt, keys.media[1].id, argv[0], argv[1]
        self.assertEqual([read_text(text) for text in texts], words)
        self.assertEqual((keys.adapter, argv[2]), (ffi.NULL, ffi.NULL))

    def test_what_a_call_returns_is_a_copy_that_outlives_the_leader(self) -> None:
        with Leader(SMALL, model_id="modèle") as leader:
            with Worker(leader.name, 0, timeout=0) as worker:
                seq = leader.create(range(20), request_id=5)
                entry = leader.admit(seq)
                leader.publish(b"payload")
                step = worker.next(0)
                worker.done(timeout=0)
            batch, stats, tokens = leader.wait(0), leader.stats(), leader.tokens(seq)
        self.assertEqual((batch.entries, step.entries, batch.seqs), ([entry], [entry], [seq]))
        self.assertEqual((step.payload, step.started[0].request_id), (b"payload", 5))
        self.assertEqual((stats.model_id, tokens), ("modèle", list(range(20))))

    def test_the_garbage_collector_closes_a_scheduler_before_its_leader(self) -> None:
        scheduler = Scheduler(Leader(SMALL, n_ranks=0))
        scheduler.submit([1], 1)
        scheduler.plan()
        name = scheduler.leader.name
        cycle: list[object] = [scheduler]
        cycle.append(cycle)
        del scheduler, cycle
        gc.collect()
        self.assertNotIn(name, kvshm.list_groups())

    def test_a_forked_child_leaves_its_parents_objects_alone(self) -> None:
        with Leader(SMALL, n_ranks=0) as leader:
            if (child := os.fork()) == 0:
                try:
                    leader.close()
                finally:
                    os._exit(0)
            self.assertEqual(os.waitpid(child, 0)[1], 0)
            self.assertIn(leader.name, kvshm.list_groups())
            self.assertEqual(run_prompt(leader, leader.create([1])), 0)

    def test_a_forked_child_cannot_hand_over(self) -> None:
        with Leader(SMALL, n_ranks=0) as leader, kvshm.Scheduler(leader) as scheduler:
            scheduler.submit([1, 2], 4)
            scheduler.plan()
            if (child := os.fork()) == 0:
                try:
                    leader.hand_over()
                except kvshm.Invalid:
                    os._exit(0)
                finally:
                    os._exit(1)
            self.assertEqual(os.waitpid(child, 0)[1], 0)


class Conversions(unittest.TestCase):
    def test_a_salt_that_is_no_text_is_refused(self) -> None:
        with Leader(SMALL, n_ranks=0) as leader:
            for salt in [], [116], 2:
                with self.assertRaisesRegex(TypeError, "salt must be a str or bytes"):
                    leader.create([1], keys=Keys(salt=salt))

    def test_every_part_of_the_keys_reaches_the_library(self) -> None:
        keys = Keys(salt="s", adapter="a", adapter_version=2**40, media=[Media(0, 4, "cat")])
        changes = {"salt": "t"}, {"adapter": "b"}, {"adapter_version": 0}, {"media": [(0, 4, "d")]}
        with Leader(SMALL, n_ranks=0) as leader:
            hits = [
                run_prompt(leader, leader.create(range(20), keys=dataclasses.replace(keys, **new)))
                for new in ({}, {}, *changes)
            ]
        self.assertEqual(hits, [0, 16, 0, 0, 0, 0])

    def test_a_subclass_of_the_options_may_add_fields(self) -> None:
        @dataclasses.dataclass(frozen=True, kw_only=True)
        class NamedPool(Pool):
            label: str

        with Leader(NamedPool(n_blocks=8, max_seq_tokens=16, label="x"), n_ranks=0) as leader:
            self.assertEqual(leader.pool.n_blocks, 8)

    def test_the_callers_own_digests_are_used_as_keys(self) -> None:
        digests = [bytes([0, i]) * 16 for i in range(2)]
        with Leader(SMALL, n_ranks=0) as leader:
            first, second = (leader.create([i] * 40, own_keys=True) for i in range(2))
            for seq in first, second:
                leader.add_keys(seq, digests)
            self.assertEqual([len(key) for key in leader.keys(first)], [kvshm.KEY_BYTES] * 2)
            self.assertEqual(leader.keys(first), leader.keys(second))
            self.assertEqual([run_prompt(leader, seq) for seq in (first, second)], [0, 32])

    def test_a_reset_an_epoch_a_model_or_no_lookup_each_prevent_a_hit(self) -> None:
        with Leader(SMALL, n_ranks=0) as leader:
            for change in (
                leader.reset,
                lambda: leader.set_epoch(2**40),
                lambda: leader.set_model("B"),
            ):
                run_prompt(leader, leader.create(range(20)))
                self.assertEqual(run_prompt(leader, leader.create(range(20))), 16)
                change()
                self.assertEqual(run_prompt(leader, leader.create(range(20))), 0)
            self.assertEqual(run_prompt(leader, leader.create(range(20), lookup=False)), 0)

    def test_a_plan_is_extended_withdrawn_and_cancelled(self) -> None:
        with Leader(SMALL, n_ranks=0) as leader:
            seq = leader.create(range(50))
            self.assertEqual(leader.blocks(seq), [])
            leader.truncate(seq, 38, [7, 8])
            self.assertEqual(leader.tokens(seq)[36:], [36, 37, 7, 8])
            leader.admit(seq, 20)
            leader.publish()
            leader.commit()
            self.assertEqual([leader.blocks(seq, 0, i) for i in (0, 1, 9)], [[1, 2], [2], []])
            for undo in lambda: leader.withdraw(seq), leader.cancel:
                entry = leader.extend(seq, 20, lookahead_tokens=1)
                self.assertEqual(entry, (0, 20, 20, kvshm.EntryFlag.SAMPLES, 0))
                undo()
                leader.extend_many([], [])
                self.assertEqual(leader.plan_batch().entries, [])
            self.assertRaises(kvshm.Invalid, leader.wait_transfer, 0)

    def test_a_request_ends_at_a_stop_token_or_is_aborted(self) -> None:
        with Leader(SMALL, n_ranks=0) as leader, Scheduler(leader) as scheduler:
            scheduler.submit([1], 9, request_id=2**63, stop_tokens=[5, 6], priority=-1)
            scheduler.abort(scheduler.submit([2], 9))
            self.assertEqual(scheduler.stats().n_waiting, 1)
            scheduler.plan()
            leader.publish()
            stopped = kvshm.Output(2**63, 6, kvshm.Finish.STOP, prompt_tokens=1, hit_tokens=0)
            self.assertEqual(scheduler.commit([6]), [stopped])
            self.assertRaises(kvshm.Invalid, scheduler.submit, [1], 1, priority=2**31)

    def test_a_rank_gets_its_tables_and_states_its_phase_and_model(self) -> None:
        options = TablesOptions(dense=True, id_bytes=8, pad_block=-1)
        with Leader(SMALL) as leader, Worker(leader.name, 0, timeout=0, tables=options) as worker:
            worker.wait_pool(0)
            worker.declare("warm-up", 60)
            with kvshm.Inspector(leader.name) as inspector:
                self.assertEqual(inspector.report().ranks[0].phase, "warm-up")
            worker.declare(None)
            worker.upload_inert(2, 1, 5, timeout=0)
            tables = worker.tables()
            self.assertEqual(worker.download(tables.lengths, 0), [5, 5, 0, 0])
            self.assertEqual(worker.download(tables.dense[0][:2], 0), [kvshm.NULL_BLOCK, -1])
            self.assertIsNone(tables.indptr)

            worker.set_model("A")
            leader.publish()
            self.assertRaisesRegex(kvshm.Invalid, '"A"', worker.next, 0)

    def test_host_tables_equal_the_devices_and_last_until_their_step_is_done(self) -> None:
        def read(array: kvshm.DeviceArray) -> list[int]:
            item = {4: ctypes.c_int32, 8: ctypes.c_int64}[array.item_bytes]
            return list((item * array.size).from_address(array.address))

        groups = Group(), Group("cross", 1500)
        pool = Pool(n_blocks=128, max_seqs=2, max_seq_tokens=64, groups=groups, caching=False)
        names = "query_offsets", "key_offsets", "lengths", "indptr", "last_lengths"
        for length_bytes in 4, 8:
            options = TablesOptions(compressed=True, length_bytes=length_bytes, pad_length=1)
            with Leader(pool) as leader, Worker(leader.name, 0, timeout=0, tables=options) as rank:
                rank.wait_pool(0)
                self.assertRaisesRegex(kvshm.Invalid, "upload", rank.host_tables)
                seq = leader.create(range(20), encoder_tokens=1500)
                leader.admit(seq, 4)
                in_flight = []
                for n_tokens in range(4, 12):
                    leader.publish()
                    self.assertEqual(rank.next(0).max_key_tokens, 1500)
                    rank.upload()
                    for group, sizes in enumerate([(n_tokens, 1), (1500, 94)]):
                        host, device = rank.host_tables(group), rank.tables(group)
                        self.assertEqual((host.max_key_tokens, host.n_indices), sizes)
                        for name in names:
                            expected = rank.download(getattr(device, name), 0)
                            self.assertEqual(read(getattr(host, name)), expected, name)
                    in_flight.append((rank.host_tables().lengths, [n_tokens, 1]))
                    if len(in_flight) == 2:
                        lengths, expected = in_flight.pop(0)
                        self.assertEqual(read(lengths), expected)
                        rank.done(timeout=0)
                        leader.commit()
                    leader.extend(seq)

    def test_an_address_or_a_text_that_c_would_misread_is_refused(self) -> None:
        with Leader(SMALL) as leader, Worker(leader.name, 0, timeout=0) as worker:
            for name, call in (
                ("stream", lambda: worker.upload(-1)),
                ("stream", lambda: worker.wait_stream(2**64, 0)),
                ("value", lambda: worker.sum(-1, 0)),
                ("address", lambda: worker.register([(2**64, 4)])),
                ("cuda_context", lambda: Worker(leader.name, 0, timeout=0, cuda_context=-1)),
                ("rank", lambda: Worker(leader.name, -1, timeout=0)),
                ("name", lambda: kvshm.remove_group("a\0b")),
                ("command", lambda: kvshm.Launch(["true", "a\0b"])),
                ("id", lambda: leader.create([1], keys=Keys(media=[Media(0, 1, "a\0b")]))),
            ):
                self.assertRaisesRegex(kvshm.Invalid, f"{name} (is|has)", call)
            self.assertRaises(TypeError, leader.create, [1], max_tokens=1.5)
