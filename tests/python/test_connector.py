# SPDX-License-Identifier: Apache-2.0
"""Connectors that are written in Python, and what becomes of their exceptions."""

import asyncio
import gc
import unittest
from unittest.mock import patch

import kvshm
from kvshm import ConnectorError, Leader, Match, Pool, TransferType, Worker
from manual import check_example


class Recorder(kvshm.Connector):
    """Gives each block its `end_tokens` as its place, and notes what it is told."""

    def __init__(self, answer: Match | None = None) -> None:
        self.answer, self.ended, self.resets = answer, [], 0

    def match(self, seq, local_tokens):
        self.seq, self.seen = seq, (seq.request_id, seq.tokens(), seq.keys(), seq.key(32))
        return self.answer

    def begin(self, transfer, seq):
        return [move.end_tokens for move in transfer.moves]

    def end(self, transfer, valid_tokens):
        self.ended.append((transfer.type, [move.place for move in transfer.moves], valid_tokens))

    def reset(self):
        self.resets += 1


def pool_with(connector: object) -> Pool:
    return Pool(n_blocks=16, max_seq_tokens=64, connector=connector)


class Case(unittest.TestCase):
    def open(self, answer: Match | None) -> None:
        self.connector = Recorder(answer)
        self.leader = Leader()
        self.addCleanup(self.leader.close)
        self.leader.reserve(pool_with(self.connector))
        self.worker = Worker(self.leader.name, 0, timeout=0)
        self.addCleanup(self.worker.close)
        self.seq = self.leader.create(range(40), request_id=7)

    def run_step(self, valid_tokens: int = kvshm.ALL_TOKENS) -> list[kvshm.Transfer]:
        self.leader.publish()
        transfers = self.worker.next(0).transfers
        for transfer in transfers:
            self.worker.end_transfer(transfer.ticket, valid_tokens)
        self.worker.done(timeout=0)
        self.leader.commit()
        return transfers

    def assert_reported(self, cause: type[Exception], pattern: str) -> None:
        with self.assertRaisesRegex(ConnectorError, pattern) as caught:
            self.leader.stats()
        self.assertIsInstance(caught.exception.__cause__, cause)
        self.leader.audit()


class Transfers(Case):
    def test_a_short_load_reaches_the_rank_and_the_rest_is_computed(self) -> None:
        self.open(Match(32, load_async=True))
        self.assertEqual(self.leader.admit(self.seq).n_tokens, 0)
        keys, blocks = self.leader.keys(self.seq), self.leader.blocks(self.seq)
        self.assertEqual(self.connector.seen, (7, list(range(40)), keys, keys[1]))
        self.assertEqual(self.leader.plan_batch().n_transfers, 1)

        (load,) = self.run_step(valid_tokens=16)
        self.assertEqual((load.type, load.request_id), (TransferType.LOAD_ASYNC, 7))
        self.assertEqual(load.moves, [(16, blocks[0], 0, 16), (32, blocks[1], 0, 32)])
        self.assertEqual(self.connector.ended, [(TransferType.LOAD_ASYNC, [16, 32], 16)])
        self.assertEqual(self.leader.extend(self.seq, 24).computed_tokens, 16)
        self.assertRaises(kvshm.Stale, self.worker.end_transfer, load.ticket)

    def test_an_admission_waits_while_there_is_no_answer(self) -> None:
        self.open(None)
        self.assertRaises(kvshm.Wait, self.leader.admit, self.seq)
        self.connector.answer = Match(16)
        self.assertEqual(self.leader.admit(self.seq).computed_tokens, 16)

    def test_a_leader_without_ranks_ends_its_own_transfers(self) -> None:
        connector = Recorder(Match(0))
        with Leader(pool_with(connector), n_ranks=0) as leader:
            gc.collect()  # The pool's options are gone, and the callbacks must not be.
            seq = leader.create(range(40))
            leader.admit(seq)
            leader.publish()
            leader.commit()
            leader.free(seq)
            leader.publish()
            (save,) = leader.wait(0).transfers
            leader.end_transfer(save.ticket, 32)
            leader.commit()
            leader.reset()
        self.assertEqual(connector.ended, [(TransferType.SAVE, [16, 32], 32)])
        self.assertEqual(connector.resets, 1)

    def test_a_view_is_refused_after_its_call(self) -> None:
        self.open(Match(0))
        self.leader.admit(self.seq)
        self.assertRaisesRegex(kvshm.Invalid, "only during", self.connector.seq.keys)

    def test_only_a_connector_is_taken_for_one(self) -> None:
        self.assertRaisesRegex(TypeError, "not dict", Leader, pool_with({}))

    def test_the_manuals_example_prints_what_it_says(self) -> None:
        check_example(self, "A connector")


class Failures(Case):
    def test_a_bad_match_is_a_miss_and_the_next_call_reports_it(self) -> None:
        self.open(Match(0))
        for match, cause, pattern in (
            (kvshm.Wait("mine"), kvshm.Wait, "mine"),
            (lambda *_: 32, TypeError, "a Match or None, not int"),
            (lambda *_: Match(-1, True), kvshm.Invalid, "n_tokens is -1"),
            (lambda seq, _: seq.key(48), kvshm.Invalid, "no key ends at token 48"),
            (lambda *_: self.leader.stats(), kvshm.Invalid, "cannot use its leader"),
            (lambda *_: self.leader.close(), kvshm.Invalid, "cannot use its leader"),
        ):
            with self.subTest(pattern), patch.object(self.connector, "match", side_effect=match):
                self.assertEqual(self.leader.admit(self.seq).n_tokens, 40)
                self.assert_reported(cause, pattern)
                self.leader.cancel()

    def test_a_load_without_places_loads_nothing(self) -> None:
        self.open(Match(32, load_async=True))
        for begin, cause, pattern in (
            (KeyError("gone"), KeyError, "gone"),
            (lambda *_: [1], kvshm.Invalid, "1 places for 2 moves"),
            (lambda *_: [1, None], kvshm.Invalid, "every move of a load"),
            (lambda *_: [1, -1], kvshm.Invalid, "a place is -1"),
        ):
            with self.subTest(pattern), patch.object(self.connector, "begin", side_effect=begin):
                seq = self.leader.create(range(40))
                self.leader.admit(seq)
                self.assert_reported(cause, pattern)
                self.assertEqual(self.run_step(), [])
                self.assertEqual(self.leader.get(seq).committed_tokens, 0)
                self.leader.free(seq)
        self.assertEqual((self.connector.ended, self.leader.stats().open_transfers), ([], 0))

    def test_a_commit_keeps_its_outputs_when_a_save_fails_to_begin(self) -> None:
        with Leader(pool_with(connector := Recorder(Match(0))), n_ranks=0) as leader:
            scheduler = kvshm.Scheduler(leader)
            scheduler.submit(range(40), 2)
            scheduler.plan()
            leader.publish()
            with patch.object(connector, "begin", side_effect=OSError("full")):
                self.assertEqual([output.token for output in scheduler.commit([5])], [5])
            self.assertRaisesRegex(ConnectorError, "full", scheduler.plan)
            scheduler.plan()
            self.assertEqual(leader.plan_batch().n_transfers, 0)

    def test_close_reports_what_fails_in_it_and_still_closes(self) -> None:
        self.open(Match(32))
        self.leader.admit(self.seq)
        with patch.object(self.connector, "end", side_effect=OSError("late")):
            self.assertRaisesRegex(ConnectorError, "late", self.leader.close)
        self.assertRaisesRegex(kvshm.Invalid, "closed", self.leader.stats)

    def test_ctrl_c_in_a_connector_stays_a_keyboard_interrupt(self) -> None:
        self.open(Match(0))
        with patch.object(self.connector, "match", side_effect=KeyboardInterrupt):
            self.leader.admit(self.seq)
        self.assertRaises(KeyboardInterrupt, self.leader.publish)
        self.assertEqual(self.leader.stats().published, 0)

    def test_a_sleeping_task_gets_the_failure_that_no_other_call_has_raised(self) -> None:
        async def main() -> None:
            with kvshm.AsyncLeader(pool_with(connector := Recorder()), n_ranks=0) as leader:
                idle = asyncio.create_task(leader.changed())
                await asyncio.sleep(0)
                with patch.object(connector, "match", side_effect=OSError("down")):
                    leader.admit(leader.create(range(40)))
                with self.assertRaisesRegex(ConnectorError, "down"):
                    await idle

        asyncio.run(main())
