# SPDX-License-Identifier: Apache-2.0
"""One exception for each status of the C library. Its text is the library's message."""

from typing import ClassVar

from ._declarations import ffi


class Error(Exception):
    """A call was refused or failed. Unless it says otherwise, it changed nothing."""

    status: ClassVar[int] = ffi.integer_const("KVSHM_OK")
    n_done = 0  # from Leader.extend_many(): the sequences before the one that was refused


class Wait(Error):
    """Try again once a step in flight has committed."""

    status = ffi.integer_const("KVSHM_WAIT")


class NoRoom(Error):
    """Too few blocks or rows are free now."""

    status = ffi.integer_const("KVSHM_NO_ROOM")


class NeverFits(Error):
    """Too large even for an empty pool."""

    status = ffi.integer_const("KVSHM_NEVER_FITS")


class RowFull(Error):
    """The sequence has reached the end of its table row."""

    status = ffi.integer_const("KVSHM_ROW_FULL")


class Stale(Error):
    """The sequence was freed, or never existed."""

    status = ffi.integer_const("KVSHM_STALE")


class Invalid(Error, ValueError):
    """A bad argument, or a call out of order."""

    status = ffi.integer_const("KVSHM_INVALID")


class TooLarge(Error):
    """Over a capacity that an option sets."""

    status = ffi.integer_const("KVSHM_TOO_LARGE")


class TimedOut(Error, TimeoutError):
    """The call may be repeated."""

    status = ffi.integer_const("KVSHM_TIMED_OUT")


class PeerDead(Error):
    """The leader or a rank is gone."""

    status = ffi.integer_const("KVSHM_PEER_DEAD")


class Closed(Error):
    """The leader closed the group, and nothing is left to read."""

    status = ffi.integer_const("KVSHM_CLOSED")


class MessageFirst(Error):
    """A message comes first: call Worker.recv()."""

    status = ffi.integer_const("KVSHM_MESSAGE")


class StepFailed(Error):
    """A rank failed the step: call Leader.discard()."""

    status = ffi.integer_const("KVSHM_STEP_FAILED")


class Busy(Error):
    """The name, the rank or the blocks are in use."""

    status = ffi.integer_const("KVSHM_BUSY")


class NoMemory(Error, MemoryError):
    """Private or shared memory ran out."""

    status = ffi.integer_const("KVSHM_NO_MEMORY")


class Corrupt(Error):
    """Shared memory breaks its format or an invariant."""

    status = ffi.integer_const("KVSHM_CORRUPT")


class DeviceError(Error):
    """The device or its driver is missing, or failed."""

    status = ffi.integer_const("KVSHM_DEVICE")


class SystemRefused(Error):
    """The operating system refused."""

    status = ffi.integer_const("KVSHM_SYSTEM")


class Stalled(Error):
    """A member has made no progress for stall_ms."""

    status = ffi.integer_const("KVSHM_STALLED")


BY_STATUS = {error.status: error for error in Error.__subclasses__()}
