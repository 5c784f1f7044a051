# SPDX-License-Identifier: Apache-2.0
"""A client of a host's store, for an engine that has no `Leader`."""

from collections.abc import Callable, Iterable

from ._batches import KEY_BYTES, KeyBatch, Objects, join_keys, point_at, point_to
from ._library import CData, Handle, ffi, lib, make, milliseconds, unsigned, wait
from .errors import TimedOut
from .records import Tier

_RESULTS = ffi.typeof("uint8_t[]")


class Store(Handle):
    """Puts objects of one size, such as the KV of a block, into a host's store, and gets them.

    A worker group does not need this class, only `Pool.store`.

    Each call takes a batch of keys, and returns `bytes` with one result for each key. `keys` is a
    list of keys of `KEY_BYTES` bytes, or one buffer with them all, which is faster. A key must
    cover all that its object depends on, such as the whole prefix and a tenant's salt.

    `objects` is a list with a buffer or a CPU tensor for each key, or a single one that has all the
    objects one after another. Each must be contiguous, and have exactly the right size. The bytes
    are copied once, between that memory and the store's.

    A store that is full, slow or gone gives misses, so these calls never raise `TimedOut`. They
    cannot be resumed, so Ctrl-C takes effect only after they return.

    Args:
        name: The store's name.
        model_id: Names the weights.
        kv_format: Names the element type, the layout and the shard.
        object_bytes: The size of every object. Clients share objects only if this, `model_id` and
            `kv_format` are all equal.
        timeout: Seconds to wait for the store to exist, and for a server that is starting.
        optional: Succeed after the timeout too. The calls then miss until there is a store.
        whole_prefixes: No prefix is split over several gets or several puts, so the store's
            eviction policy can judge each call's keys as one sequence. Without this, the objects
            stay as long as they would under LRU.

    Raises:
        TimedOut: There is no such store, or it has all the clients that it can take.
        TooLarge: `object_bytes` is over an eighth of the store's memory.
    """

    def __init__(
        self,
        name: str,
        *,
        model_id: str,
        kv_format: str,
        object_bytes: int,
        timeout: float = 0,
        optional: bool = False,
        whole_prefixes: bool = False,
    ) -> None:
        super().__init__("kvshm_store")
        opts = make(
            "kvshm_store_opts",
            flags=lib.KVSHM_STORE_WHOLE_PREFIXES if whole_prefixes else 0,
            name=name,
            model_id=model_id,
            kv_format=kv_format,
            object_bytes=object_bytes,
        )
        self._object_bytes: int = opts.object_bytes
        try:
            wait(timeout, lambda ms: lib.kvshm_store_open(opts, ms, self._cell))
        except TimedOut:
            if not optional:
                raise
            opts.flags |= lib.KVSHM_STORE_OPTIONAL
            lib.kvshm_store_open(opts, 0, self._cell)

    def _destroy(self, pointer: CData) -> None:
        lib.kvshm_store_close(pointer)

    @property
    def object_bytes(self) -> int:
        """The size of every object."""
        return self._object_bytes

    def _call(self, function: Callable[..., None], n_keys: int, *arguments: object) -> bytes:
        """Call a function whose last argument takes a byte of result for each key."""
        results = ffi.new(_RESULTS, n_keys)
        function(self._open, *arguments, results)
        copied: bytes = ffi.buffer(results)[:]
        return copied

    def lookup(self, keys: KeyBatch) -> bytes:
        """Return `Tier.MEMORY`, `Tier.DISK` or `Tier.NONE`, which is 0, for each key.

        It never waits, and does not ask the remote. It pins nothing, so a later `get` can miss.

        Args:
            keys: The keys.
        """
        joined, n = _count(keys)
        return self._call(lib.kvshm_store_lookup, n, joined, n)

    def fetch(self, keys: KeyBatch, timeout: float) -> bytes:
        """Bring objects from the disk or the remote into memory. Return 1 for each that is there.

        Args:
            keys: The keys.
            timeout: Seconds to wait. The reads go on after that, so 0 reads ahead.
        """
        joined, n = _count(keys)
        return self._call(lib.kvshm_store_fetch, n, joined, n, milliseconds(timeout))

    def get(self, keys: KeyBatch, objects: Objects, timeout: float) -> bytes:
        """Copy objects from any tier into your memory. Return 1 for each that was copied.

        Args:
            keys: The keys.
            objects: Writable memory. That of a miss is either untouched or zeroed.
            timeout: Seconds to wait for the disk and the remote.
        """
        joined, n = _count(keys)
        pointers = point_to(objects, n, self._object_bytes, is_written=True)
        return self._call(lib.kvshm_store_get, n, joined, pointers, n, milliseconds(timeout))

    def put(self, keys: KeyBatch, objects: Objects, timeout: float) -> bytes:
        """Copy objects into the store's memory. Return 1 for each that any client can now hit.

        An object that is there already is not replaced.

        Args:
            keys: The keys. Pass a prefix in its order, and it is evicted from its end.
            objects: The objects' bytes.
            timeout: Seconds to wait for the server to make room. With 0, next to nothing is stored.
        """
        joined, n = _count(keys)
        pointers = point_to(objects, n, self._object_bytes, is_written=False)
        return self._call(lib.kvshm_store_put, n, joined, pointers, n, milliseconds(timeout))

    def get_at(self, keys: KeyBatch, addresses: Iterable[int], timeout: float) -> bytes:
        """Like `get`, for objects that are scattered over a large buffer. It is faster than a list.

        Args:
            keys: The keys.
            addresses: Where each object goes, in host memory. A wrong address cannot be detected,
                and corrupts the process.
            timeout: As for `get`.
        """
        joined, n = _count(keys)
        pointers = point_at(addresses, n)
        return self._call(lib.kvshm_store_get, n, joined, pointers, n, milliseconds(timeout))

    def put_at(self, keys: KeyBatch, addresses: Iterable[int], timeout: float) -> bytes:
        """Like `put`, for objects that are given as for `get_at`.

        Args:
            keys: The keys.
            addresses: Where each object is, in host memory.
            timeout: As for `put`.
        """
        joined, n = _count(keys)
        pointers = point_at(addresses, n)
        return self._call(lib.kvshm_store_put, n, joined, pointers, n, milliseconds(timeout))

    def wait(self, keys: KeyBatch, tier: Tier, timeout: float) -> bytes:
        """Wait until objects that were put are in a tier or dropped. Return 1 for each that is in.

        Args:
            keys: The keys.
            tier: `Tier.MEMORY`, `Tier.DISK` or `Tier.REMOTE`.
            timeout: Seconds to wait.
        """
        joined, n = _count(keys)
        c_tier = unsigned("tier", tier)
        return self._call(lib.kvshm_store_wait, n, joined, n, c_tier, milliseconds(timeout))


def _count(keys: KeyBatch) -> tuple[bytes, int]:
    joined = join_keys(keys)
    return joined, len(joined) // KEY_BYTES
