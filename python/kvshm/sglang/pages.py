# SPDX-License-Identifier: Apache-2.0
"""Copy pages between a host pool and the store. Each contiguous part of a page is one object."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..store import Store


class Clients:
    """One `Store` for each size of object, behind a lock, since SGLang calls from many threads."""

    def __init__(self, open_store: Callable[[int], Store]) -> None:
        self._open_store = open_store
        self.lock = threading.Lock()
        self.stores: dict[int, Store] = {}

    def add(self, sizes: Sequence[int]) -> None:
        with self.lock:
            for size in set(sizes) - set(self.stores):
                self.stores[size] = self._open_store(size)

    def close(self) -> None:
        with self.lock:
            for store in self.stores.values():
                store.close()


# Takes a store, keys and their objects' addresses, and gives a byte for each key.
Call = Callable[[Store, list[bytes], list[int]], bytes]


@dataclass(frozen=True)
class Pages:
    """The pages of one host pool."""

    pool: Any
    part_sizes: list[int]
    description: str

    def run(
        self, clients: Clients, call: Call, prefix: bytes, keys: list[str], indices: Any = None
    ) -> list[bool]:
        """Call the store for all parts of the pages. A page succeeds if each of its parts does."""
        n_parts = len(self.part_sizes)
        addresses = [] if indices is None else self.pool.get_page_buffer_meta(indices)[0]
        if indices is not None and len(addresses) != len(keys) * n_parts:
            return [False] * len(keys)
        part_keys = list(self._part_keys(prefix, keys))
        succeeded = [True] * len(keys)
        for size in dict.fromkeys(self.part_sizes):
            # Page by page, so that the store evicts a prefix from its end.
            parts = [i for i in range(len(part_keys)) if self.part_sizes[i % n_parts] == size]
            places = [addresses[i] for i in parts] if addresses else []
            with clients.lock:
                results = call(clients.stores[size], [part_keys[i] for i in parts], places)
            for i, result in zip(parts, results, strict=True):
                succeeded[i // n_parts] &= bool(result)
        return succeeded

    def _part_keys(self, prefix: bytes, keys: list[str]) -> Iterator[bytes]:
        head = prefix + hashlib.sha256(self.description.encode()).digest()
        for key in keys:
            for part in range(len(self.part_sizes)):
                yield hashlib.sha256(b"%b%d %b" % (head, part, key.encode())).digest()
