# SPDX-License-Identifier: Apache-2.0
"""One exception for each status of the C library. Its text is the library's message."""

from typing import ClassVar


class Error(Exception):
    """A call was refused or failed. Unless it says otherwise, it changed nothing."""

    status: ClassVar[int] = 0
    n_done = 0  # from Leader.extend_many(): the sequences before the one that was refused


class Wait(Error):
    """Try again once a step in flight has committed."""

    status = 1


class NoRoom(Error):
    """Too few blocks or rows are free now."""

    status = 2


class NeverFits(Error):
    """Too large even for an empty pool."""

    status = 3


class RowFull(Error):
    """The sequence has reached the end of its table row."""

    status = 4


class Stale(Error):
    """The sequence was freed, or never existed."""

    status = 5


class Invalid(Error, ValueError):
    """A bad argument, or a call out of order."""

    status = 6


class TooLarge(Error):
    """Over a capacity that an option sets."""

    status = 7


class TimedOut(Error, TimeoutError):
    """The call may be repeated."""

    status = 8


class PeerDead(Error):
    """The leader or a rank is gone."""

    status = 9


class Closed(Error):
    """The leader closed the group, and nothing is left to read."""

    status = 10


class MessageFirst(Error):
    """A message comes first: call Worker.recv()."""

    status = 11


class StepFailed(Error):
    """A rank failed the step: call Leader.discard()."""

    status = 12


class Busy(Error):
    """The name, the rank or the blocks are in use."""

    status = 13


class NoMemory(Error, MemoryError):
    """Private or shared memory ran out."""

    status = 14


class Corrupt(Error):
    """Shared memory breaks its format or an invariant."""

    status = 15


class DeviceError(Error):
    """The device or its driver is missing, or failed."""

    status = 16


class SystemRefused(Error):
    """The operating system refused."""

    status = 17


class Stalled(Error):
    """A member has made no progress for stall_ms."""

    status = 18


BY_STATUS = {error.status: error for error in Error.__subclasses__()}
