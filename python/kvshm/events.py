# SPDX-License-Identifier: Apache-2.0
"""Follow which keys a worker group has cached, from any process of the same user."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum

from ._library import CData, Handle, ffi, lib, read, read_bytes, read_list, text, wait
from .errors import Closed


class EventType(IntEnum):
    """The values of `Event.type`."""

    STORED = lib.KVSHM_EVENT_STORED
    """A key is now cached in the event's tier."""
    REMOVED = lib.KVSHM_EVENT_REMOVED
    """The event's tier has the key no more. Just after a snapshot, it can be unknown to you."""
    CLEARED = lib.KVSHM_EVENT_CLEARED
    """Forget the keys of all tiers. `STORED` events then follow for those of the store."""
    SNAPSHOT = lib.KVSHM_EVENT_SNAPSHOT
    """The same, and a `STORED` event follows for each key in the pool, shorter prefixes first."""


@dataclass(frozen=True, slots=True)
class Event:
    """A change of what a worker group has cached, in its pool or in its store.

    The fields from `parent` to `first_token` are only for `STORED`. Only the pool knows tokens, so
    in other tiers there is no `parent`, `tokens`, `peeked`, `adapter` or `first_token`.
    """

    type: int
    """An `EventType`."""
    group: int
    """The cache group's index."""
    n_lost: int
    """In a snapshot, how many events were overwritten before you read them."""
    key: bytes | None
    """The key that was stored or removed, as in `Leader.keys`."""
    parent: bytes | None
    """The key of the prefix before `tokens`, or None if `first_token` is 0."""
    tokens: list[int]
    """The token ids with which the key's prefix ends."""
    peeked: list[int]
    """The later token ids that the key covers too. See `Pool.peek_tokens`."""
    adapter: str | None
    """The first 63 bytes of the sequence's adapter, with "?" where they are unprintable."""
    kind: str | None
    """The cache group's kind, as in `Group.kind`."""
    span_tokens: int
    """The cache group's `Group.span_tokens`."""
    first_token: int
    """The position of the first of `tokens`."""
    tier: int
    """If a key was stored or removed: `Tier.POOL`, `Tier.MEMORY` or `Tier.DISK`."""


def _read_event(event: CData) -> Event:
    tokens = read_list(event.tokens, event.n_tokens + event.n_peeked)
    return read(
        Event,
        event,
        key=read_bytes(event.key, lib.KVSHM_KEY_BYTES) or None,
        parent=read_bytes(event.parent, lib.KVSHM_KEY_BYTES) or None,
        tokens=tokens[: event.n_tokens],
        peeked=tokens[event.n_tokens :],
    )


class EventReader(Handle):
    """Reads the KV events of a worker group on this host. It never delays the leader.

    The first event is a snapshot. Iterating over the reader yields events until the leader has
    closed the worker group.

    Args:
        name: The worker group's name.
        timeout: Seconds to wait for the worker group to exist and to have its pool.

    Raises:
        Invalid: The pool has no `event_slots`.
    """

    def __init__(self, name: str, *, timeout: float) -> None:
        super().__init__("kvshm_events")
        c_name = text("name", name)
        wait(timeout, lambda ms: lib.kvshm_events_open(c_name, ms, self._cell))

    def _destroy(self, pointer: CData) -> None:
        lib.kvshm_events_close(pointer)

    def next(self, timeout: float) -> Event:
        """Wait for the next event, and return it. If events were lost, it is a snapshot.

        Args:
            timeout: Seconds to wait.

        Raises:
            Closed: The leader has closed the worker group, and all its events have been read.
            PeerDead: The same, if the leader has died.
        """
        event = ffi.new("struct kvshm_event **")
        wait(timeout, lambda ms: lib.kvshm_events_next(self._open, ms, event))
        return _read_event(event[0])

    def restart(self) -> None:
        """Make the next event a snapshot, as for a subscriber of yours that has lost its place."""
        lib.kvshm_events_restart(self._open)

    def __iter__(self) -> Iterator[Event]:
        with suppress(Closed):
            while True:
                yield self.next(math.inf)
