# SPDX-License-Identifier: Apache-2.0
"""Check a batch of the store's keys and objects, and find their memory without copying objects."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from ._library import CData, Data, ffi, integers, keeping_alive, lib
from .errors import Invalid

KEY_BYTES: int = lib.KVSHM_KEY_BYTES

_BYTES = ffi.typeof("uint8_t[]")
_POINTERS = ffi.typeof("void *[]")
_NUMBER = ffi.typeof("uintptr_t")
_ADDRESS_CODE = "L"  # On Linux an unsigned long is as wide as a pointer.


class Tensor(Protocol):
    """A PyTorch tensor, which lacks the buffer protocol."""

    def data_ptr(self) -> int: ...


KeyBatch: TypeAlias = Data | Sequence[bytes]
Objects: TypeAlias = Data | Tensor | Sequence[Data | Tensor]


def join_keys(keys: KeyBatch) -> bytes:
    """Return the keys one after another, from a list or a tuple of them or from one buffer."""
    if isinstance(keys, (list, tuple)):
        joined = b"".join(keys)
        if len(joined) == len(keys) * KEY_BYTES and set(map(len, keys)) <= {KEY_BYTES}:
            return joined
        for i, key in enumerate(keys):  # len() counts items, which can be wider than a byte.
            if (n_bytes := memoryview(key).nbytes) != KEY_BYTES:
                raise Invalid(f"key {i} has {n_bytes} bytes, but must have {KEY_BYTES}")
        return joined
    if type(keys) is not bytes:
        keys = _view_of("the keys must be a list of bytes, or one buffer", keys).tobytes()
    if len(keys) % KEY_BYTES:
        raise Invalid(f"the keys have {len(keys)} bytes, which is no multiple of {KEY_BYTES}")
    return keys


def _view_of(rule: str, value: Any) -> memoryview:
    try:
        return memoryview(value)
    except TypeError:
        raise TypeError(f"{rule}, not {type(value).__name__}") from None


def _tensor_memory(tensor: Any) -> CData:
    if not tensor.is_cpu:
        raise Invalid(f"is on {tensor.device}, but must be on the CPU")
    if not tensor.is_contiguous():
        raise Invalid("is not contiguous")
    start = ffi.cast("uint8_t *", tensor.data_ptr())
    return ffi.from_buffer(_BYTES, ffi.buffer(start, tensor.nbytes))


def _buffer_memory(buffer: Any, is_written: bool) -> CData:
    view = _view_of("an object must be a buffer or a tensor", buffer)
    if not view.c_contiguous:
        raise Invalid("is not contiguous")
    if is_written and view.readonly:
        raise Invalid("is read-only")
    if view.format == "O":
        raise Invalid("holds Python objects, not their bytes")
    return ffi.from_buffer(_BYTES, view)


def _memory_of(value: Any, n_bytes: int, is_written: bool) -> CData:
    """Return a `uint8_t[]` over the value's memory. A buffer cannot be resized while that lives.

    The message of Invalid lacks its subject.
    """
    is_tensor = hasattr(value, "data_ptr")
    memory = _tensor_memory(value) if is_tensor else _buffer_memory(value, is_written)
    if len(memory) != n_bytes:
        raise Invalid(f"has {len(memory)} bytes, but must have {n_bytes}")
    return memory


def _check_count(what: str, count: int, n_keys: int) -> None:
    if count != n_keys:
        raise Invalid(f"there are {count} {what} for {n_keys} keys")


def _point_into(whole: Any, n_keys: int, object_bytes: int, is_written: bool) -> CData:
    try:
        memory = _memory_of(whole, n_keys * object_bytes, is_written)
    except Invalid as error:
        raise Invalid(f"the buffer for {n_keys} objects of {object_bytes} bytes {error}") from None
    start = int(ffi.cast(_NUMBER, memory))
    addresses = array(_ADDRESS_CODE, range(start, start + len(memory), object_bytes))
    return keeping_alive(ffi.from_buffer(_POINTERS, addresses), (memory, whole))


def point_to(objects: Objects, n_keys: int, object_bytes: int, is_written: bool) -> CData:
    """Return a `void **` with the address of each key's object, which keeps the objects alive."""
    if not isinstance(objects, (list, tuple)):
        return _point_into(objects, n_keys, object_bytes, is_written)
    kept, memories = tuple(objects), []
    _check_count("objects", len(kept), n_keys)
    try:
        for value in kept:
            memories.append(_memory_of(value, object_bytes, is_written))
    except Invalid as error:
        raise Invalid(f"object {len(memories)} {error}") from None
    return keeping_alive(ffi.new(_POINTERS, memories), (memories, kept))


def point_at(addresses: Iterable[int], n_keys: int) -> CData:
    """Return a `void **` with the address of each key's object."""
    numbers = integers("an address", addresses, _ADDRESS_CODE)
    _check_count("addresses", len(numbers), n_keys)
    return ffi.from_buffer(_POINTERS, numbers)
