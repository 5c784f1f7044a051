# SPDX-License-Identifier: Apache-2.0
"""Turn the pool's KV events into vLLM's, for the publisher of `--kv-events-config`."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from vllm.distributed.kv_events import MEDIUM_GPU, AllBlocksCleared, BlockRemoved, BlockStored
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils as hashes
from vllm.v1.kv_cache_interface import get_kv_cache_spec_kind, get_kv_cache_spec_sliding_window

from ..errors import TimedOut
from ..events import Event, EventReader, EventType


class Events:
    """Reads the events of a scheduler's worker group."""

    def __init__(self, name: str, scheduler: Any) -> None:
        self._reader = EventReader(name, timeout=0)
        self._reader.next(0)  # A snapshot of the empty pool.
        self._specs = [group.kv_cache_spec for group in scheduler.kv_cache_config.kv_cache_groups]
        self._hash_tokens: int = scheduler.hash_block_size
        self._n_peeked: int = scheduler.num_hash_lookahead_tokens
        algorithm = scheduler.cache_config.prefix_caching_hash_algo
        self._digest_bytes = len(get_hash_fn_by_name(algorithm)(0))
        self._requests: deque[Any] = deque()
        self._hits: list[Any] = []

    def close(self) -> None:
        """Stop reading."""
        self._reader.close()

    def report_hit(self, request: Any, group: int, block_tokens: int, n_tokens: int) -> None:
        """Announce the blocks of a hit again, for a request whose report mode is "full"."""
        digests = request.block_hashes
        for start in range(0, n_tokens - block_tokens + 1, block_tokens):
            end = start + block_tokens
            event = self._stored(
                group,
                digests[end // self._hash_tokens - 1],
                digests[start // self._hash_tokens - 1] if start else None,
                request.all_token_ids[start:end],
                request.all_token_ids[end : end + self._n_peeked],
            )
            _append(self._hits, self._describe(event, request, start))

    def take(self, requests: Iterable[Any]) -> list[Any]:
        """Return the events since the last call. `requests` are all that have held blocks since."""
        taken, self._hits = self._hits, []
        for event in self._read():
            if not self._requests:
                self._requests.extend(requests)
            _append(taken, self._convert(event))
        self._requests.clear()
        return taken

    def _read(self) -> Iterator[Event]:
        with suppress(TimedOut):
            while True:
                yield self._reader.next(0)

    def _convert(self, event: Event) -> Any:
        if event.key is None:  # After a snapshot, the pool's keys follow.
            return AllBlocksCleared()
        digest = event.key[: self._digest_bytes]
        if event.type == EventType.REMOVED:
            return BlockRemoved([hashes.maybe_convert_block_hash(digest)], MEDIUM_GPU, event.group)
        parent = event.parent and event.parent[: self._digest_bytes]
        stored = self._stored(event.group, digest, parent, event.tokens, event.peeked)
        index = (event.first_token + len(event.tokens)) // self._hash_tokens - 1
        request = self._find_request(digest, index)
        return self._describe(stored, request, event.first_token) if request else stored

    def _find_request(self, digest: bytes, index: int) -> Any:
        """Events come in about the order of the requests, so go on from the last one found."""
        for _ in range(len(self._requests)):
            if self._requests[0].block_hashes[index : index + 1] == [digest]:
                return self._requests[0]
            self._requests.rotate(-1)
        return None

    def _stored(
        self, group: int, digest: bytes, parent: bytes | None, tokens: list[int], peeked: list[int]
    ) -> Any:
        spec = self._specs[group]
        return BlockStored(
            block_hashes=[hashes.maybe_convert_block_hash(digest)],
            parent_block_hash=hashes.maybe_convert_block_hash(parent) if parent else None,
            token_ids=tokens,
            block_size=len(tokens),
            lora_id=None,
            medium=MEDIUM_GPU,
            lora_name=None,
            extra_keys=[None],
            group_idx=group,
            kv_cache_spec_kind=get_kv_cache_spec_kind(spec).value,
            kv_cache_spec_sliding_window=get_kv_cache_spec_sliding_window(spec),
            lookahead_token_ids=[peeked] if self._n_peeked else None,
        )

    def _describe(self, stored: Any, request: Any, start: int) -> Any:
        """Add what a block's hash covers besides its tokens: an adapter, media or a salt."""
        end = start + stored.block_size
        if self._n_peeked:
            keys, _ = hashes.generate_lookahead_block_hash_extra_keys(
                request, start, end, end + self._n_peeked, 0
            )
        else:
            keys, _ = hashes.generate_block_hash_extra_keys(request, start, end, 0)
        stored.extra_keys = hashes.to_event_extra_keys([keys])
        stored.session_id = request.session_id
        if adapter := request.lora_request:
            stored.lora_id, stored.lora_name = adapter.adapter_id, adapter.name
        return stored


def _append(events: list[Any], event: Any) -> None:
    """Join the consecutive blocks of a sequence in one event, for routers with larger blocks."""
    last = events[-1] if events else None
    if not (
        isinstance(event, BlockStored)
        and isinstance(last, BlockStored)
        and event.parent_block_hash == last.block_hashes[-1]
        and (event.group_idx, event.block_size) == (last.group_idx, last.block_size)
        and (event.lora_name, event.session_id) == (last.lora_name, last.session_id)
    ):
        events.append(event)
        return
    last.block_hashes += event.block_hashes
    last.token_ids += event.token_ids
    last.extra_keys += event.extra_keys
    if event.lookahead_token_ids:
        last.lookahead_token_ids += event.lookahead_token_ids
