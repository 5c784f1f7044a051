# SPDX-License-Identifier: Apache-2.0
"""Wait in asyncio's event loop for a handle that has a descriptor.

The descriptor is always either readable or armed, so a task that finds that its call would wait can
go to sleep without missing anything. The loop watches it only while a task sleeps. So a handle that
nobody awaits costs nothing, can be collected, and can move to another loop.
"""

import asyncio
import math
import os
import time
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from ._library import CData, Handle, milliseconds
from .errors import Error, TimedOut

Result = TypeVar("Result")

# The descriptor is readable each second. After a longer sleep than this, the process must have been
# suspended, and as in the C library that time does not count.
LONGEST_SLEEP = 2


def _resolve(future: asyncio.Future[Error | None], trouble: Error | None = None) -> None:
    if not future.done() and not future.get_loop().is_closed():
        future.set_result(trouble)


class Watched(Handle):
    """A handle on which any number of one event loop's tasks can wait."""

    _watch: tuple[asyncio.AbstractEventLoop, int] | None = None  # The loop and the descriptor.

    def fileno(self) -> int:
        raise NotImplementedError

    def poll(self) -> None:
        raise NotImplementedError

    @cached_property
    def _sleepers(self) -> list[asyncio.Future[Error | None]]:
        return []

    def _wake(self, trouble: Error | None = None) -> None:
        """Wake every sleeping task, and stop watching the descriptor."""
        # A forked child shares its parent's epoll instance, and must leave that alone.
        if not self._watch or self._owner != os.getpid():
            return
        (loop, fd), self._watch = self._watch, None
        loop.remove_reader(fd)
        for sleeper in self._sleepers:
            _resolve(sleeper, trouble)

    def _on_readable(self) -> None:
        try:
            self.poll()
        except Error as trouble:
            self._wake(trouble)
        else:
            self._wake()

    async def _sleep(self, timeout: float) -> Error | None:
        """Sleep until there is news or `timeout` passes. Return what `poll` raised, if anything."""
        loop = asyncio.get_running_loop()
        if not self._watch:
            fd = self.fileno()
            loop.add_reader(fd, self._on_readable)
            self._watch = loop, fd
        sleeper: asyncio.Future[Error | None] = loop.create_future()
        self._sleepers.append(sleeper)
        timer = loop.call_later(timeout, _resolve, sleeper) if timeout < math.inf else None
        try:
            return await sleeper
        finally:
            if timer:
                timer.cancel()
            self._sleepers.remove(sleeper)
            if not self._sleepers:
                self._wake()

    async def _retry(self, call: Callable[[], Result], timeout: float) -> Result:
        """Repeat a call that has a timeout of 0 until it no longer raises TimedOut.

        Nothing is awaited between the call and the return, so a cancellation cannot lose a result.
        """
        milliseconds(timeout)
        while True:
            try:
                result = call()
            except TimedOut:
                if timeout <= 0:
                    raise
            else:
                self._wake()  # Our own progress signals nothing, but may let another task go on.
                return result
            start = time.monotonic()
            await self._sleep(timeout)  # If poll's trouble concerns this call, the call raises it.
            timeout -= min(time.monotonic() - start, LONGEST_SLEEP)

    def _end(self, destroy: Callable[[CData], None]) -> None:
        self._wake()  # Before the descriptor is closed, since its number may be used again.
        super()._end(destroy)
