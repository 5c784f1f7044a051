# SPDX-License-Identifier: Apache-2.0
"""Serve, inspect, check and remove a store, as `kvshm store` does."""

import logging
import math
import os
import time
from dataclasses import dataclass

from ._callbacks import Callbacks
from ._library import (
    SLICE,
    CData,
    Handle,
    ffi,
    lib,
    list_names,
    make,
    milliseconds,
    read,
    read_text,
    text,
)

_log = logging.getLogger("kvshm")


class StoreServer(Handle):
    """The server of a host's store. `kvshm store serve` is the same as a command.

    The constructor reserves the store's memory, or adopts what an earlier server with the same
    sizes has left, and reads the disk's index. `close` finishes the queued writes, for up to 10 s,
    and leaves the shared memory. When a tier fails or recovers, the logger "kvshm" gets a warning.

    Args:
        name: The store's name.
        memory_bytes: The room for KV in shared memory.
        memory_dir: Where that is, on a tmpfs or a hugetlbfs. The default is `/dev/shm`.
        disk_dir: The folder of a disk tier. The default is to have none.
        disk_bytes: The most that its files take.
        remote_url: The Valkey or Redis servers of a remote tier. The default is to have none.
        eviction: The policy of the memory and the disk: "adaptive", the default, or "lru".

    Raises:
        Busy: Another server has the name or the disk.
        NoMemory: The memory or the disk has too little room.
    """

    def __init__(
        self,
        name: str,
        memory_bytes: int,
        *,
        memory_dir: str | os.PathLike[str] | None = None,
        disk_dir: str | os.PathLike[str] | None = None,
        disk_bytes: int = 0,
        remote_url: str | None = None,
        eviction: str | None = None,
    ) -> None:
        super().__init__("kvshm_store_server")
        self._callbacks = Callbacks()

        def warn(_context: CData, line: CData) -> None:
            _log.warning('store "%s": %s', name, read_text(line))

        opts = make(
            "kvshm_store_server_opts",
            name=name,
            memory_bytes=memory_bytes,
            memory_dir=None if memory_dir is None else os.fspath(memory_dir),
            disk_dir=None if disk_dir is None else os.fspath(disk_dir),
            disk_bytes=disk_bytes,
            remote_url=remote_url,
            eviction=eviction,
        )
        opts.warn = self._callbacks.wrap("kvshm_store_server_opts", "warn", warn)
        lib.kvshm_store_server_create(opts, self._cell)

    def _destroy(self, pointer: CData) -> None:
        lib.kvshm_store_server_close(pointer)

    def run(self, timeout: float = math.inf) -> None:
        """Serve, and return when the timeout has passed.

        After half a second outside this call, clients take the store for stopped. It needs the GIL
        five times a second, so do not share its process with code that holds the GIL for long.

        Args:
            timeout: Seconds to serve. The default is until an exception, such as that of Ctrl-C.

        Raises:
            Stale: The store's shared memory has been removed.
        """
        milliseconds(timeout)
        deadline = time.monotonic() + timeout
        while True:
            lib.kvshm_store_server_run(self._open, milliseconds(min(timeout, SLICE)))
            if self._callbacks.failures:
                raise self._callbacks.failures.pop(0)
            if (timeout := deadline - time.monotonic()) <= 0:
                return


@dataclass(frozen=True, slots=True)
class TierReport:
    """One tier of a store. Its counters go on for as long as the shared memory lasts."""

    capacity_bytes: int
    """The tier's size. This and the next three are 0 for the remote, which does not tell."""
    used_bytes: int
    """How much of it is in use."""
    objects: int
    """How many objects it has."""
    evictions: int
    """How many objects it has evicted."""
    writes: int
    """How many objects were written to it."""
    reads: int
    """How many objects were read from it into memory. It is 0 for the memory itself."""
    dropped_writes: int
    """How many writes were dropped for lack of room or time."""
    corrupt_objects: int
    """How many objects failed their checksum, and were removed."""
    errors: int
    """How many reads and writes the disk or the remote has failed."""


@dataclass(frozen=True, slots=True)
class StoreReport:
    """A snapshot of a store."""

    name: str
    """The store's name."""
    memory_dir: str
    """The folder of its shared memory."""
    disk_dir: str
    """The folder of its disk tier, or ""."""
    warning: str
    """The last trouble with a tier, or ""."""
    is_serving: int
    """1 if a server is ready, and is not stopped."""
    server_pid: int
    """The process id of the last server."""
    server_starts: int
    """How many servers have started on this shared memory."""
    n_clients: int
    """How many worker groups and `Store` objects use it."""
    has_remote: int
    """1 if it has a remote tier."""
    remote_is_up: int
    """1 if the remote answers."""
    reserved_objects: int
    """How many objects are being written into memory."""
    queued_objects: int
    """How many are being read from or written to the disk or the remote."""
    memory: TierReport
    """The shared memory."""
    disk: TierReport
    """The disk tier."""
    remote: TierReport
    """The remote tier."""


def read_store_report(report: CData) -> StoreReport:
    """Copy a `struct kvshm_store_report`."""
    tiers = {tier: read(TierReport, getattr(report, tier)) for tier in ("memory", "disk", "remote")}
    return read(StoreReport, report, **tiers)


def list_stores() -> list[str]:
    """Return the sorted names of all stores on this host, served or not."""
    return list_names(lib.kvshm_store_list)


def inspect_store(name: str) -> StoreReport:
    """Return a snapshot of a store, whether or not it has a server.

    Args:
        name: The store's name.

    Raises:
        Stale: There is no such store, or its first server is still starting.
    """
    pointer = ffi.new("struct kvshm_store_report **")
    try:
        lib.kvshm_store_inspect(text("name", name), pointer)
        return read_store_report(pointer[0])
    finally:
        lib.kvshm_store_report_free(pointer[0])


def check_store(name: str) -> int:
    """Check a store's index, and every object on its disk. Return how many objects were read.

    Args:
        name: The store's name.

    Raises:
        Corrupt: The store is damaged. The message says how.
        Stale: There is no such store.
    """
    n_objects = ffi.new("uint64_t *")
    lib.kvshm_store_check(text("name", name), n_objects)
    return int(n_objects[0])


def remove_store(name: str) -> None:
    """Remove a store's shared memory, and leave its disk.

    Args:
        name: The store's name.

    Raises:
        Busy: Its server is running.
        Stale: There is no such store.
    """
    lib.kvshm_store_remove(text("name", name))
