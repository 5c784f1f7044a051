# SPDX-License-Identifier: Apache-2.0
"""vLLM's offloading connector, which also tells a `StoreTier` whose KV it has.

vLLM gives a secondary tier only the model's name, and tells it of no adapter, reset or update.
"""

import copy
import functools
import weakref
from typing import Any

from vllm.config import ParallelConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from ..errors import Invalid
from .tier import StoreTier
from .tier_identity import kv_identity

# The methods of vLLM's workers that change the weights.
_UPDATES = ("reload_weights", "reset_weights", "update_weights", "finish_weight_update")


class StoreConnector(OffloadingConnector):
    """`OffloadingConnector`, for servers that have a `StoreTier` among their `secondary_tiers`.

    Raises:
        Invalid: There is no such tier, the server's KV cannot be identified, or a worker may be out
            of the tier's reach.
    """

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        self._tiers: list[StoreTier] = []
        if role != KVConnectorRole.SCHEDULER:
            super().__init__(vllm_config, role, kv_cache_config)
            return
        _check_workers(vllm_config.parallel_config)
        super().__init__(_with_identities(vllm_config, kv_cache_config), role, kv_cache_config)
        tiers = self.scheduler.manager.secondary_tiers
        self._tiers = [tier for tier in tiers if isinstance(tier, StoreTier)]
        _watch_engines().add(self)

    def on_new_request(self, request: Request) -> None:
        # A block's hash has an adapter's name and path, under which its weights can change.
        if request.lora_request:
            for tier in self._tiers:
                tier.leave_out(request.request_id)
        super().on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        n_tokens, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        # In a hybrid model, vLLM can start a load that evicts a chunk which the same lookup has
        # counted, and then fail an assertion. So look again in the next step.
        manager = self.scheduler.manager
        for i, loads in manager._pending_load_submissions.items():
            if request.request_id in loads and manager.secondary_tiers[i] in self._tiers:
                return None, False
        return n_tokens, is_async

    def before_reset(self) -> None:
        """Tell the tiers that the weights may have changed, or may be about to."""
        with self.scheduler.manager.lock:
            for tier in self._tiers:
                tier.on_reset()

    def before_update(self) -> None:
        """Tell the tiers that the weights are about to change."""
        with self.scheduler.manager.lock:
            for tier in self._tiers:
                tier.retire()

    def reset_cache(self) -> bool | None:
        self.before_reset()
        result: bool | None = super().reset_cache()
        return result

    def shutdown(self) -> None:
        if self._tiers:
            _watch_engines().discard(self)
        super().shutdown()


def _check_workers(parallel: ParallelConfig) -> None:
    """Refuse an engine unless one scheduler sees every worker's part of a chunk.

    Each host has a primary tier of its own, and a secondary tier fills only the scheduler's. A
    worker elsewhere would take whatever its own has in that place for KV.
    """
    is_launched = parallel.distributed_executor_backend == "external_launcher"
    for is_set, what in (
        (parallel.nnodes_within_dp > 1, "an engine on several hosts"),
        (parallel.use_ray, "workers under Ray, which may be on other hosts"),
        (is_launched and parallel.world_size > 1, "external_launcher's scheduler in each rank"),
    ):
        if is_set:
            raise Invalid(
                f"StoreConnector cannot serve {what}: keep each engine on one host, with"
                " --distributed-executor-backend mp, or use OffloadingConnector without a store"
            )


def _with_identities(config: VllmConfig, cache: KVCacheConfig) -> VllmConfig:
    """Return a copy in which each entry of a `StoreTier` has its identity."""
    config = copy.copy(config)
    config.kv_transfer_config = copy.deepcopy(config.kv_transfer_config)
    extra = config.kv_transfer_config.kv_connector_extra_config
    entries = [e for e in extra.get("secondary_tiers", []) if e.get("type") == StoreTier.__name__]
    if not entries or "spec_name" not in extra:
        raise Invalid(
            'StoreConnector needs "spec_name": "TieringOffloadingSpec", and a StoreTier in'
            ' "secondary_tiers", in its kv_connector_extra_config'
        )
    for entry in entries:
        entry["identity"] = kv_identity(config, cache, entry.pop("model_id", None))
    return config


@functools.cache
def _watch_engines() -> weakref.WeakSet[StoreConnector]:
    """Return a set whose connectors hear of all resets and weight updates in this process.

    vLLM passes a reset on to a connector only if asked to, and an update never. So this wraps the
    two methods of its engine that they go through.
    """
    connectors: weakref.WeakSet[StoreConnector] = weakref.WeakSet()
    reset, call_workers = EngineCore.reset_prefix_cache, EngineCore.collective_rpc

    @functools.wraps(reset)
    def reset_prefix_cache(
        engine: EngineCore, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        for connector in connectors:  # also if the reset is refused, since requests then run on
            connector.before_reset()
        is_reset: bool = reset(engine, reset_running_requests, reset_connector)
        if is_reset and not reset_connector:
            for connector in connectors:  # The primary tier has the old KV too.
                connector.reset_cache()
        return is_reset

    @functools.wraps(call_workers)
    def collective_rpc(engine: EngineCore, method: object, *args: Any, **kwargs: Any) -> Any:
        if method in _UPDATES:
            for connector in connectors:
                connector.before_update()
        return call_workers(engine, method, *args, **kwargs)

    EngineCore.reset_prefix_cache, EngineCore.collective_rpc = reset_prefix_cache, collective_rpc
    return connectors
