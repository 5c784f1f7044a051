# SPDX-License-Identifier: Apache-2.0
"""The reader of KV events."""

import unittest

import kvshm
from kvshm import EventReader, EventType, Keys, Leader, Pool
from manual import check_example


def compute(leader: Leader, tokens: range, keys: Keys | None = None) -> list[bytes]:
    seq = leader.create(tokens, keys=keys)
    leader.admit(seq)
    leader.publish()
    leader.commit()
    prefix_keys = leader.keys(seq)
    leader.free(seq)
    return prefix_keys


class Events(unittest.TestCase):
    def open(self, **options) -> tuple[Leader, EventReader]:
        pool = Pool(n_blocks=4, max_seq_tokens=48, event_slots=1024, **options)
        leader = Leader(pool, n_ranks=0)
        self.addCleanup(leader.close)
        events = EventReader(leader.name, timeout=0)
        self.addCleanup(events.close)
        self.assertEqual(events.next(60).type, EventType.SNAPSHOT)
        return leader, events

    def test_a_stored_event_has_its_key_its_parent_and_its_tokens(self) -> None:
        leader, events = self.open(peek_tokens=1)
        self.assertRaises(kvshm.TimedOut, events.next, 0)
        keys = compute(leader, range(40), Keys(adapter="poet"))
        first, second = events.next(60), events.next(60)
        self.assertEqual([first.key, second.key], keys)
        self.assertEqual(first.tier, kvshm.Tier.POOL)
        self.assertEqual([first.parent, second.parent], [None, keys[0]])
        self.assertEqual((second.tokens, second.peeked), (list(range(16, 32)), [32]))
        self.assertEqual((second.adapter, second.kind, second.first_token), ("poet", "full", 16))

    def test_iteration_follows_the_cache_until_the_group_is_closed(self) -> None:
        leader, events = self.open()
        old, new = compute(leader, range(48)), compute(leader, range(100, 148))
        leader.reset()
        leader.close()
        seen = list(events)
        self.assertEqual([e.key for e in seen if e.type == EventType.STORED], old + new)
        self.assertCountEqual([e.key for e in seen if e.type == EventType.REMOVED], old)
        self.assertEqual((seen[-1].type, seen[-1].key), (EventType.CLEARED, None))
        self.assertRaises(kvshm.Closed, events.next, 0)

    def test_a_restart_lists_what_is_cached(self) -> None:
        leader, events = self.open()
        keys = compute(leader, range(40))
        events.restart()
        self.assertEqual([events.next(60).key for _ in range(3)], [None, *keys])

    def test_a_pool_without_event_slots_is_refused(self) -> None:
        with Leader(Pool(n_blocks=4, max_seq_tokens=48), n_ranks=0) as leader:
            self.assertRaisesRegex(kvshm.Invalid, "event", EventReader, leader.name, timeout=0)

    def test_the_manuals_example_prints_what_it_says(self) -> None:
        check_example(self, "KV events")
