# SPDX-License-Identifier: Apache-2.0
"""Loading libkvshm, and passing values to it unchanged or not at all."""

import ctypes
import operator
import os
import time
from array import array
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from . import _structs as c
from .errors import BY_STATUS, Error, Invalid, TimedOut

SONAME = "libkvshm.so.0"
NO_TOKEN = 0xFFFFFFFF
BUNDLE = Path(__file__).parent / "_bundle"  # a wheel has the library and the command here
SLICE = 0.2

if TYPE_CHECKING:
    from typing_extensions import Buffer as Data
else:
    Data = bytes  # or anything else with the buffer protocol

__all__ = ["Data"]

Struct = TypeVar("Struct", bound=ctypes.Structure)
Record = TypeVar("Record")
SomeHandle = TypeVar("SomeHandle", bound="Handle")

_P = c_void_p
_U32 = ctypes.c_uint32
_U64 = ctypes.c_uint64

# Those that return a status, by their names without "kvshm_".
_CHECKED: dict[str, tuple[Any, ...]] = {
    "arrays_hold": (_P, _P),
    "group_hand_over": (c_char_p,),
    "group_list": (_P, _P),
    "group_remove": (c_char_p,),
    "inspector_fd": (_P, _P),
    "inspector_health": (_P, _P),
    "inspector_open": (c_char_p, _P),
    "inspector_report": (_P, _U32, _U32, _P),
    "launch_signal": (_P, c_int),
    "launch_start": (_P, _P),
    "launch_wait": (_P, _U32, _P),
    "layout_create": (_P, _P),
    "leader_audit": (_P,),
    "leader_create": (_P, _P),
    "leader_hand_over": (_P,),
    "leader_reserve": (_P, _P),
    "leader_reset": (_P,),
    "leader_set_epoch": (_P, _U64),
    "leader_set_model": (_P, c_char_p),
    "leader_wait_ranks": (_P, _U32),
    "message_reply": (_P, _U32, _U32, _P, _P),
    "message_send": (_P, _P, c_size_t, _U32, _U32),
    "plan_cancel": (_P,),
    "plan_tokens": (_P, _P, _U32),
    "report_load": (c_char_p, _P),
    "report_save": (_P, c_char_p),
    "sched_abort": (_P, _U64),
    "sched_commit": (_P, _P, _U32, _P, _P),
    "sched_create": (_P, _P, _P),
    "sched_plan": (_P,),
    "sched_submit": (_P, _P, _P),
    "seq_add_keys": (_P, _U64, _P, _U32),
    "seq_admit": (_P, _U64, _U32, _P, _P),
    "seq_blocks": (_P, _U64, _U32, _P, _P),
    "seq_create": (_P, _P, _P),
    "seq_extend": (_P, _U64, _U32, _P),
    "seq_extend_many": (_P, _P, _P, _U32, _P, _P),
    "seq_forget": (_P, _U64, _U32, _P),
    "seq_free": (_P, _U64),
    "seq_get": (_P, _U64, _P),
    "seq_lookup": (_P, _U64, _P, _P),
    "seq_preempt": (_P, _U64),
    "seq_retain": (_P, _U64, _P, _P),
    "seq_truncate": (_P, _U64, _U32, _P, _U32),
    "seq_withdraw": (_P, _U64),
    "step_commit": (_P, _P, _U32),
    "step_discard": (_P, _U32),
    "step_publish": (_P, _P, c_size_t),
    "step_reply": (_P, _U32, _P, _P),
    "step_wait": (_P, _U32, _P),
    "transfer_wait": (_P, _U32),
    "worker_attach": (c_char_p, c_int, _P, _U32, _P),
    "worker_comm": (_P, _U32, _P),
    "worker_declare": (_P, c_char_p, _U32),
    "worker_done": (_P, _P, c_size_t, _U32),
    "worker_download": (_P, _P, _P, c_size_t, _U32),
    "worker_fail": (_P, c_char_p, _U32),
    "worker_next": (_P, _U32, _P),
    "worker_recv": (_P, _U32, _P),
    "worker_register": (_P, _P, _U32),
    "worker_reply": (_P, _P, c_size_t),
    "worker_report": (_P, _U32),
    "worker_set_model": (_P, c_char_p),
    "worker_sum": (_P, _P, _U32),
    "worker_tables": (_P, _U32, _P),
    "worker_upload": (_P, _P),
    "worker_upload_inert": (_P, _U32, _U32, _U32, _P, _U32),
    "worker_view": (_P, _U32, _P),
    "worker_wait_pool": (_P, _U32, _P),
    "worker_wait_stream": (_P, _P, _U32),
}

# Those that take one pointer and cannot fail, with what they return.
_PLAIN: dict[str, Any] = {
    "arrays_release": None,
    "inspector_close": None,
    "launch_close": None,
    "launch_name": c_char_p,
    "layout_free": None,
    "leader_abandon": None,
    "leader_close": None,
    "leader_name": c_char_p,
    "leader_pool": POINTER(c.PoolInfo),
    "leader_stats": POINTER(c.Stats),
    "plan_batch": POINTER(c.Batch),
    "report_free": None,
    "sched_close": None,
    "sched_stats": POINTER(c.SchedStats),
    "worker_detach": None,
    "worker_get": POINTER(c.WorkerInfo),
}


def last_error() -> str:
    return bytes(lib.kvshm_last_error()).decode(errors="replace")


def _check(status: Any, _function: Any, _arguments: Any) -> Any:
    if status:
        raise BY_STATUS.get(status, Error)(last_error())


def _load() -> ctypes.CDLL:
    bundled = BUNDLE / SONAME
    path = os.environ.get("KVSHM_LIBRARY") or (str(bundled) if bundled.exists() else SONAME)
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(
            f"cannot load the C library ({error}): install it, or set KVSHM_LIBRARY to its path"
        ) from None

    for name, arguments in _CHECKED.items():
        function = getattr(library, f"kvshm_{name}")
        function.argtypes = arguments
        function.errcheck = _check
    for name, result in _PLAIN.items():
        function = getattr(library, f"kvshm_{name}")
        function.argtypes = (_P,)
        function.restype = result
    library.kvshm_last_error.restype = c_char_p
    return library


lib = _load()


def unsigned(name: str, value: int, bits: int = 32) -> int:
    """ctypes would wrap a number that does not fit, and so turn a bad call into another call."""
    value = operator.index(value)
    if not 0 <= value < 1 << bits:
        raise Invalid(f"{name} is {value}, but must be from 0 to {(1 << bits) - 1}")
    return value


def text(name: str, value: str | None) -> bytes | None:
    if value is not None and "\0" in value:
        raise Invalid(f"{name} has a NUL character, where the library would cut it short")
    return None if value is None else value.encode(errors="surrogateescape")


def milliseconds(timeout: float) -> int:
    if not timeout >= 0:
        raise Invalid(f"the timeout is {timeout}, but must be at least 0 seconds")
    return round(min(timeout * 1000, 0xFFFFFFFF))


def wait(timeout: float, call: Callable[[int], object]) -> None:
    """Make a call that takes milliseconds, in slices, between which Python can handle signals."""
    milliseconds(timeout)
    while timeout > SLICE:
        start = time.monotonic()
        try:
            call(milliseconds(SLICE))
            return
        except TimedOut:
            # As in C, time in which the process was suspended does not count.
            timeout -= min(time.monotonic() - start, 5 * SLICE)
    call(milliseconds(max(timeout, 0)))


def make(kind: type[Struct], /, **values: Any) -> Struct:
    """A struct of these values, with its size set. It keeps alive whatever it points to."""
    struct = kind()
    if hasattr(kind, "size"):
        values["size"] = ctypes.sizeof(kind)
    for name, value in values.items():
        setattr(struct, name, text(name, value) if isinstance(value, str) else value)
        if hasattr(value, "__index__") and (getattr(struct, name) or 0) != value:
            raise Invalid(f"{name} is {value}, which is out of range")
    return struct


def array_of(kind: type[Struct], items: Sequence[Struct]) -> "ctypes.Array[Struct] | None":
    return (kind * len(items))(*items) if items else None


def integers(what: str, values: Iterable[int], code: str) -> "array[int]":
    """A copy as unsigned integers of that code of the array module. An array is copied whole."""
    made = array(code)
    try:
        view = memoryview(values)  # type: ignore[arg-type]
    except TypeError:
        view = None
    try:
        if view is None:
            made.extend(values)
        elif view.ndim == 1 and view.format in ("I", "L", "Q") and view.itemsize == made.itemsize:
            made.frombytes(view.tobytes())
        else:
            made.extend(view.tolist())
    except OverflowError:
        raise Invalid(f"{what} is not from 0 to {(1 << 8 * made.itemsize) - 1}") from None
    return made


def token_array(tokens: Iterable[int]) -> "ctypes.Array[ctypes.c_uint32]":
    values = integers("a token", tokens, "I")
    return (_U32 * len(values)).from_buffer(values)


def read(kind: type[Record], struct: ctypes.Structure, **given: Any) -> Record:
    """Copy a struct into the record that has its fields, or some of them, but for those given."""
    names: tuple[str, ...] = kind.__match_args__  # type: ignore[attr-defined]
    values = (given[name] if name in given else getattr(struct, name) for name in names)
    return kind(
        *(v.decode(errors="surrogateescape") if isinstance(v, bytes) else v for v in values)
    )


def read_bytes(address: int | None, size: int) -> bytes:
    return ctypes.string_at(address, size) if address and size else b""


class Handle:
    """Owns an object of the library. Use it from one thread at a time, and close it."""

    def __init__(self) -> None:
        self._pointer = c_void_p()
        self._owner = os.getpid()

    @property
    def _open(self) -> c_void_p:
        if not self._pointer:
            raise Invalid(f"the {type(self).__name__} is closed")
        return self._pointer

    def _destroy(self, pointer: c_void_p) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """May be called again. In a forked child it leaves the parent's object alone."""
        self._end(self._destroy)

    def _end(self, destroy: Callable[[c_void_p], None]) -> None:
        pointer, self._pointer = self._pointer, c_void_p()
        if pointer and self._owner == os.getpid():
            destroy(pointer)

    def __del__(self) -> None:
        self.close()

    def __enter__(self: SomeHandle) -> SomeHandle:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()
