# SPDX-License-Identifier: Apache-2.0
"""One exception for each status of the C library. Its text is the library's message."""

from typing import ClassVar

from ._declarations import ffi


class Error(Exception):
    """The base of all kvshm exceptions. A failed call changes nothing, unless it says otherwise."""

    status: ClassVar[int] = ffi.integer_const("KVSHM_OK")
    """The number of the matching `enum kvshm_status` in C."""
    n_done: int = 0
    """After `Leader.extend_many`, how many sequences were planned before the refusal."""


class Wait(Error):
    """The call cannot succeed yet. Usually, try again after the oldest step in flight commits."""

    status = ffi.integer_const("KVSHM_WAIT")


class NoRoom(Error):
    """Too few blocks or block-table rows are free. Preempt or free a sequence, and try again."""

    status = ffi.integer_const("KVSHM_NO_ROOM")


class NeverFits(Error):
    """The request would not fit even in an empty pool, or the pool would not fit on a rank."""

    status = ffi.integer_const("KVSHM_NEVER_FITS")


class RowFull(Error):
    """The sequence has reached the maximum length, so its block-table row is full."""

    status = ffi.integer_const("KVSHM_ROW_FULL")


class Stale(Error):
    """The sequence or worker group no longer exists, or never did."""

    status = ffi.integer_const("KVSHM_STALE")


class Invalid(Error, ValueError):
    """An argument is bad, the object is closed, or the call is out of order."""

    status = ffi.integer_const("KVSHM_INVALID")


class TooLarge(Error):
    """The call exceeds a limit that an option sets, such as `max_step_tokens` or `reply_bytes`."""

    status = ffi.integer_const("KVSHM_TOO_LARGE")


class TimedOut(Error, TimeoutError):
    """The timeout passed. The call may be repeated."""

    status = ffi.integer_const("KVSHM_TIMED_OUT")


class PeerDead(Error):
    """The leader or a rank has died."""

    status = ffi.integer_const("KVSHM_PEER_DEAD")


class Closed(Error):
    """The leader has closed the worker group, and no steps or messages are left to read."""

    status = ffi.integer_const("KVSHM_CLOSED")


class MessageFirst(Error):
    """The leader sent a message before the next step. Call `Worker.recv` first."""

    status = ffi.integer_const("KVSHM_MESSAGE")


class StepFailed(Error):
    """A rank has failed the step. The leader must call `Leader.discard`."""

    status = ffi.integer_const("KVSHM_STEP_FAILED")


class Busy(Error):
    """The worker group's name, the rank number or the blocks are in use."""

    status = ffi.integer_const("KVSHM_BUSY")


class NoMemory(Error, MemoryError):
    """The process or `/dev/shm` has run out of memory."""

    status = ffi.integer_const("KVSHM_NO_MEMORY")


class Corrupt(Error):
    """Shared memory or a dump is damaged, or has a format that this library cannot read."""

    status = ffi.integer_const("KVSHM_CORRUPT")


class DeviceError(Error):
    """The GPU or its driver is missing or has failed."""

    status = ffi.integer_const("KVSHM_DEVICE")


class SystemRefused(Error):
    """A system call failed. The message has the operating system's reason."""

    status = ffi.integer_const("KVSHM_SYSTEM")


class Stalled(Error):
    """The leader or a rank has work to do, and has made no progress for `stall_ms`."""

    status = ffi.integer_const("KVSHM_STALLED")


BY_STATUS = {error.status: error for error in Error.__subclasses__()}
