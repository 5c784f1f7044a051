# SPDX-License-Identifier: Apache-2.0
"""SGLang's `HiCacheStorage`, on a store."""

from typing import Any, NoReturn

from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)

from ..errors import Invalid
from ..store import Store
from .engine import this_engine
from .formats import describe, part_sizes
from .pages import Call, Clients, Pages

# SGLang gives up on its storage threads if they take 10 s to stop.
_MAX_TIMEOUT_MS = 9000
_DEFAULT_TIMEOUT_MS = 2000


class Storage(HiCacheStorage):  # type: ignore[misc]
    """One rank's back end. SGLang makes it, and docs/sglang.md has its options."""

    def __init__(self, config: HiCacheStorageConfig, _options: object = None) -> None:
        extra = config.extra_config
        name, timeout_ms = extra.get("store"), extra.get("timeout_ms", _DEFAULT_TIMEOUT_MS)
        for is_met, need in (
            (isinstance(name, str), '"store", with the name of a store'),
            (extra.get("interface_v1"), '"interface_v1": 1'),
            (isinstance(extra.get("model_id", ""), str), 'a string as "model_id"'),
            (timeout_ms in range(1, _MAX_TIMEOUT_MS + 1), f'1 to {_MAX_TIMEOUT_MS} "timeout_ms"'),
            (not config.should_split_heads, 'no "tp_lcm_size", since heads are not split'),
        ):
            if not is_met:
                raise Invalid(f"kvshm needs in --hicache-storage-backend-extra-config: {need}")
        self._config, self._timeout = config, timeout_ms / 1000
        self._engine = engine = this_engine()
        self._pools: dict[PoolName, Pages] = {}

        def open_store(size: int) -> Store:
            # No whole_prefixes: SGLang splits a prefix by tree node, and again every 128 pages.
            # Each pool's format is in its keys, so that pools can share the store's few clients.
            return Store(
                name, model_id=engine.model_id, kv_format="SGLang", object_bytes=size, optional=True
            )

        # A request waits for a load, which so must not queue behind a save.
        self._readers, self._writers = Clients(open_store), Clients(open_store)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: PoolName) -> None:
        sizes = part_sizes(host_pool)
        description = f"{host_pool_name} {describe(host_pool, self._config)}"
        self._readers.add(sizes)
        self._writers.add(sizes)
        self._pools[host_pool_name] = Pages(host_pool, sizes, description)

    def close(self) -> None:
        self._readers.close()
        self._writers.close()

    def clear(self) -> None:
        """Go on under new keys. Other engines may be using the objects, so they stay."""
        self._engine.n_clears += 1

    def _run(
        self, clients: Clients, call: Call, name: PoolName, keys: list[str], indices: Any = None
    ) -> list[bool]:
        engine, results = self._engine, [False] * len(keys)
        if keys and engine.has_first_weights:
            results = self._pools[name].run(clients, call, engine.key_prefix, keys, indices)
        return results if engine.has_first_weights else [False] * len(keys)

    def _find(self, store: Store, keys: list[bytes], _addresses: list[int]) -> bytes:
        """Only a fetch asks the remote. It is not for what is on the disk, which would wait."""
        tiers = store.lookup(keys)
        unknown = [key for key, tier in zip(keys, tiers, strict=True) if not tier]
        fetched = iter(store.fetch(unknown, self._timeout))
        return bytes(tier or next(fetched) for tier in tiers)

    def _load(self, store: Store, keys: list[bytes], addresses: list[int]) -> bytes:
        return store.get_at(keys, addresses, self._timeout)

    def _save(self, store: Store, keys: list[bytes], addresses: list[int]) -> bytes:
        return store.put_at(keys, addresses, self._timeout)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return _count_leading(self._run(self._readers, self._find, PoolName.KV, keys))

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        return self._run(self._readers, self._load, PoolName.KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        return self._run(self._writers, self._save, PoolName.KV, keys, host_indices)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: object = None,
    ) -> PoolTransferResult:
        """Give every length that all pools can resume from, since ranks must agree on one."""
        n_pages = self.batch_exists(keys)
        longest, lengths = {PoolName.KV: n_pages}, set(range(1, n_pages + 1))
        for transfer in pool_transfers or ():
            found = self._run(self._readers, self._find, transfer.name, keys[:n_pages])
            usable = _usable_lengths(transfer, found)
            longest[transfer.name] = max(usable, default=0)
            lengths.intersection_update(usable)
        return PoolTransferResult(max(lengths, default=0), longest, sorted(lengths))

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return {each.name: self._transfer(self._readers, self._load, each) for each in transfers}

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return {each.name: self._transfer(self._writers, self._save, each) for each in transfers}

    def _transfer(self, clients: Clients, call: Call, transfer: PoolTransfer) -> list[bool]:
        keys = transfer.keys or []
        if transfer.host_indices is None:
            return [False] * len(keys)
        return self._run(clients, call, transfer.name, keys, transfer.host_indices)

    def _copy_through_tensors(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("kvshm copies pages in place, through the v1 and v2 calls")

    get = set = batch_get = batch_set = _copy_through_tensors


def _count_leading(found: list[bool]) -> int:
    return [*found, False].index(False)


def _usable_lengths(transfer: PoolTransfer, found: list[bool]) -> list[int]:
    """Return the numbers of pages from which a pool can resume, given which pages it has."""
    if transfer.hit_policy != PoolHitPolicy.TRAILING_PAGES:
        return list(range(1, _count_leading(found) + 1))
    window, n_in_a_row, lengths = len(transfer.keys or ()) or 1, 0, []
    for length, is_found in enumerate(found, 1):
        n_in_a_row = n_in_a_row + 1 if is_found else 0
        if n_in_a_row >= min(window, length):
            lengths.append(length)
    return lengths
