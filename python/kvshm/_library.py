# SPDX-License-Identifier: Apache-2.0
"""Load libkvshm, and convert values between Python and C.

`lib` has every function and constant of the public headers under its C name. A function that
returns `enum kvshm_status` raises the matching exception instead. cffi releases the GIL in every
call.

A cffi struct does not keep alive the memory that its pointers refer to. Always build structs with
make() and array_of(), whose results do.
"""

import operator
import os
import time
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import starmap
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ._declarations import ffi
from .errors import BY_STATUS, Error, Invalid, TimedOut

SONAME = "libkvshm.so.0"
BUNDLE = Path(__file__).parent / "_bundle"  # A wheel has the library and the command here.
SLICE_MS = 200  # How long one C call may wait before Python gets to handle signals.
SLICE = SLICE_MS / 1000

if TYPE_CHECKING:
    from typing_extensions import Buffer as Data
else:
    Data = bytes  # Any object with the buffer protocol is accepted.

__all__ = ["Data", "ffi"]

CData: TypeAlias = Any  # A C pointer, array or struct. Its attributes are known only at run time.
Record = TypeVar("Record")
SomeHandle = TypeVar("SomeHandle", bound="Handle")

_STATUS = ffi.typeof("enum kvshm_status")
_TEXT = ffi.typeof("char *")
_ADDRESS = ffi.typeof("void *")


# ---- Loading ----


def last_error() -> str:
    """Return the library's message about this thread's last failed call."""
    message: bytes = ffi.string(lib.kvshm_last_error())
    return message.decode(errors="replace")


def _raising(function: CData) -> Callable[..., None]:
    """Wrap a C function that returns a status, so that a failure raises an exception."""

    def call(*arguments: object) -> None:
        if status := function(*arguments):
            raise BY_STATUS.get(status, Error)(last_error())

    return call


def _load() -> SimpleNamespace:
    bundled = BUNDLE / SONAME
    path = os.environ.get("KVSHM_LIBRARY") or (str(bundled) if bundled.exists() else SONAME)
    try:
        # cffi would unload the library when `library` is collected. It must stay loaded, since we
        # keep its functions, and since it registers a handler that runs at the process's exit.
        library = ffi.dlopen(path, os.RTLD_NOW | os.RTLD_NODELETE)
        # Looking up every name here rejects a library that is older than the declarations.
        members = {name: getattr(library, name) for name in dir(library)}
    except (OSError, ffi.error, AttributeError) as error:
        raise ImportError(
            f"cannot load the C library ({error}): install it, or set KVSHM_LIBRARY to its path"
        ) from None

    for name, member in members.items():
        if not isinstance(member, int) and ffi.typeof(member).result is _STATUS:
            members[name] = _raising(member)
    return SimpleNamespace(**members)


lib = _load()


# ---- From Python to C ----


def unsigned(name: str, value: int, bits: int = 32) -> int:
    """Return `value` as an int, or raise Invalid if it does not fit in so many unsigned bits."""
    value = operator.index(value)
    if not 0 <= value < 1 << bits:
        raise Invalid(f"{name} is {value}, but must be from 0 to {(1 << bits) - 1}")
    return value


def address(name: str, value: int) -> CData:
    """Return the number as a `void *`. A bare cast would silently wrap one that is out of range."""
    return ffi.cast(_ADDRESS, unsigned(name, value, 64))


def text(name: str, value: str | bytes | None) -> CData:
    """Return a C string, or NULL for None. Raise Invalid if the text contains a NUL."""
    if value is None:
        return ffi.NULL
    if not isinstance(value, str | bytes):  # cffi would take a list or a number as an empty text.
        raise TypeError(f"{name} must be a str or bytes, not {type(value).__name__}")
    encoded = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    if b"\0" in encoded:
        raise Invalid(f"{name} has a NUL character, where the library would cut it short")
    return ffi.new("char[]", encoded)


def as_bytes(data: Data) -> bytes:
    """Return the bytes of a buffer, and copy them only if they could change."""
    return data if type(data) is bytes else bytes(memoryview(data))


def data_fields(data: Data) -> dict[str, Any]:
    """Return the values for make() of a struct's `data` and `data_bytes`."""
    data = as_bytes(data)
    return {"data": ffi.from_buffer(data), "data_bytes": len(data)} if data else {}


def flags(switches: Mapping[int, bool]) -> int:
    """Combine the C flags whose switches are true."""
    return sum(flag for flag, is_set in switches.items() if is_set)


def milliseconds(timeout: float) -> int:
    """Convert seconds to the library's 32-bit milliseconds. A longer time becomes the maximum."""
    if not timeout >= 0:
        raise Invalid(f"the timeout is {timeout}, but must be at least 0 seconds")
    return round(min(timeout * 1000, 0xFFFFFFFF))


def keeping_alive(memory: CData, referents: object) -> CData:
    """Return a pointer to a struct or an array that keeps both it and `referents` alive."""
    # `+ 0` turns an array into a pointer, because ffi.gc() does not preserve an array's length.
    return ffi.gc(memory + 0, lambda _pointer, _kept=(memory, referents): None)


@cache
def _field_types(struct_type: Any) -> dict[str, Any]:
    return {name: field.type for name, field in struct_type.fields}


def make(struct_name: str, /, **values: Any) -> CData:
    """Return a pointer to a new struct that has these values, and zero in its other fields.

    The `size` field is set if there is one. A pointer field takes None for NULL, a str if it is a
    `char *`, and otherwise a cffi pointer or array. A `void *` also takes an int. The result keeps
    all of those alive, so the struct is valid for as long as the caller holds the result.
    """
    struct = ffi.new(f"struct {struct_name} *")
    types = _field_types(ffi.typeof(struct).item)
    if "size" in types:
        struct.size = ffi.sizeof(struct[0])

    referents = []
    for name, value in values.items():
        field_type = types[name]
        if field_type.kind == "pointer":
            if value is None:
                continue
            if field_type is _TEXT:
                value = text(name, value)
            elif field_type is _ADDRESS and not isinstance(value, ffi.CData):
                value = address(name, value)
            referents.append(value)
        elif field_type.cname != "double":
            value = operator.index(value)  # cffi would truncate a NumPy float.
        try:
            setattr(struct, name, value)
        except OverflowError:
            raise Invalid(f"{name} is {value}, which is out of range") from None
    return keeping_alive(struct, referents)


def array_of(structs: Sequence[CData]) -> CData:
    """Copy results of make() into one C array, which keeps them alive. Return NULL for none."""
    if not structs:
        return ffi.NULL
    items = ffi.new(f"{ffi.typeof(structs[0]).item.cname}[]", [struct[0] for struct in structs])
    return keeping_alive(items, tuple(structs))


def integers(what: str, values: Iterable[int], code: str) -> "array[int]":
    """Copy unsigned integers into an array with that type code of the array module.

    A buffer that already has the right type is copied in one piece. `what` names one value in the
    message of Invalid.
    """
    made = array(code)
    try:
        # For a short list, the TypeError below would cost more than the copy.
        view = None if isinstance(values, (list, tuple)) else memoryview(values)  # type: ignore[arg-type]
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


def uint32_array(what: str, values: Iterable[int]) -> CData:
    """Copy the values into a `uint32_t[]`."""
    return ffi.from_buffer("uint32_t[]", integers(what, values, "I"))


def uint64_array(what: str, values: Iterable[int]) -> CData:
    """Copy the values into a `uint64_t[]`."""
    return ffi.from_buffer("uint64_t[]", integers(what, values, "Q"))


def token_array(tokens: Iterable[int]) -> CData:
    """Copy token ids into a `uint32_t[]`."""
    return uint32_array("a token", tokens)


# ---- From C to Python ----


def read_text(pointer: CData) -> str:
    """Copy a C string. Bytes that are not UTF-8 survive a round trip through text()."""
    encoded: bytes = ffi.string(pointer)
    return encoded.decode(errors="surrogateescape")


def read_bytes(pointer: CData, size: int) -> bytes:
    """Copy `size` bytes."""
    return ffi.buffer(pointer, size)[:] if pointer and size else b""


def read_list(pointer: CData, count: int) -> list[Any]:
    """Return the items of a C array. Numbers are copied, but structs still point into the array."""
    return ffi.unpack(pointer, count) if count > 0 else []


def read(kind: type[Record], struct: CData, **given: Any) -> Record:
    """Copy a struct into a dataclass or named tuple. Fields not `given` are read by their names."""
    values = []
    for name in kind.__match_args__:  # type: ignore[attr-defined]
        value = given[name] if name in given else getattr(struct, name)
        if isinstance(value, ffi.CData):
            value = read_text(value) if value else None
        values.append(value)
    return kind(*values)


def read_records(kind: type[Record], pointer: CData, count: int) -> list[Record]:
    """Copy an array of structs that hold only numbers. This is faster than read() on each."""
    if not count:
        return []
    get_fields = operator.attrgetter(*kind.__match_args__)  # type: ignore[attr-defined]
    return list(starmap(kind, map(get_fields, ffi.unpack(pointer, count))))


def read_fd(function: Callable[[CData, CData], None], pointer: CData) -> int:
    """Return the descriptor that a function such as kvshm_leader_fd() gives for an object."""
    fd = ffi.new("int *")
    function(pointer, fd)
    return int(fd[0])


def list_names(function: Callable[[CData, CData], None]) -> list[str]:
    """Return the sorted names that a function such as kvshm_group_list() visits."""
    names: list[str] = []
    visit = ffi.callback(
        "void(void *, const char *)", lambda _, name: names.append(read_text(name))
    )
    function(visit, ffi.NULL)
    return sorted(names)


# ---- Waits and handles ----


def wait(timeout: float, call: Callable[[int], object]) -> None:
    """Run `call(timeout_ms)` in short slices, so that Python can handle signals between them."""
    while timeout > SLICE:
        start = time.monotonic()
        try:
            call(SLICE_MS)
            return
        except TimedOut:
            # As in the C library, time during which the process was suspended does not count.
            timeout = max(timeout - min(time.monotonic() - start, 5 * SLICE), 0)
    call(milliseconds(timeout))


class Handle:
    """The owner of one object of the C library. Use it from one thread at a time."""

    def __init__(self, struct_name: str) -> None:
        # The C constructor writes straight into this cell, so that a KeyboardInterrupt right after
        # the call cannot leak the object. It holds NULL before that, and again once it is closed.
        self._cell = ffi.new(f"struct {struct_name} **")
        self._owner = os.getpid()

    @property
    def _open(self) -> CData:
        """The C object. Raises Invalid if it is closed."""
        pointer = self._cell[0]
        if not pointer:
            raise Invalid(f"the {type(self).__name__} is closed")
        return pointer

    def _destroy(self, pointer: CData) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Release the object. Closing it again does nothing.

        The end of a `with` block does the same. In a forked child, closing has no effect on the
        parent's object.
        """
        self._end(self._destroy)

    def _end(self, destroy: Callable[[CData], None]) -> None:
        pointer, self._cell[0] = self._cell[0], ffi.NULL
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
