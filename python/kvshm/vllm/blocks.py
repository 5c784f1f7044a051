# SPDX-License-Identifier: Apache-2.0
"""Block ids in the form that vLLM's scheduler and connectors take."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock

BlockIds = tuple[list[int], ...]


class Blocks(KVCacheBlocks):
    """A KVCacheBlocks that holds plain ids, and makes block objects only if a connector asks.

    Args:
        ids: The block ids of each cache group.
        n_hit: How many leading cells of each group the request has hit in the pool.
    """

    def __init__(self, ids: BlockIds, n_hit: Sequence[int] = ()) -> None:
        self._ids = ids
        self._ids_or_none = ids if any(ids) else None
        self._n_hit = n_hit or [0] * len(ids)

    def get_block_ids(
        self, allow_none: bool = False, *, group_ids: Sequence[int] | None = None
    ) -> BlockIds | None:
        """Return the ids of each cache group. With `allow_none`, return None if there are none."""
        if group_ids is not None:
            return Blocks(tuple(self._ids[g] for g in group_ids)).get_block_ids(allow_none)
        return self._ids_or_none if allow_none else tuple(map(list, self._ids))

    @cached_property
    def blocks(self) -> tuple[list[Any], ...]:
        """The block objects. Connectors load into those that have no hash, and read no hash."""
        return tuple(
            [
                KVCacheBlock(id_, _block_hash=b"" if id_ and at < n_hit else None, is_null=not id_)
                for at, id_ in enumerate(ids)
            ]
            for ids, n_hit in zip(self._ids, self._n_hit, strict=True)
        )
