# SPDX-License-Identifier: Apache-2.0
"""Refuse what the plug-in does not serve. All of it shows in vLLM's options, before any weights."""

import os
from collections.abc import Iterator
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from ..errors import Invalid


def refuse(what: str, way_out: str = "start without --scheduler-cls") -> Invalid:
    """Return the exception that tells the user that `what` is not supported."""
    return Invalid(f"kvshm's scheduler does not support {what}; {way_out}")


def _connector_classes(transfer: Any) -> Iterator[type]:
    """Yield the class of the connector, or those of a MultiConnector's members."""
    if transfer.kv_connector == "MultiConnector":
        for member in transfer.kv_connector_extra_config.get("connectors", ()):
            yield from _connector_classes(KVTransferConfig(**member))
    elif transfer.kv_connector:
        yield KVConnectorFactory.get_connector_class(transfer)


def _takes_the_pool(connector: type) -> bool:
    """Return whether a connector works on vLLM's own block pool, which kvshm replaces."""
    return any(
        getattr(connector, method) is not getattr(KVConnectorBase_V1, method)
        for method in ("bind_gpu_block_pool", "bind_kv_cache_manager")
    )


def check_options(config: Any) -> None:
    """Raise Invalid if the VllmConfig turns on a feature that the plug-in does not support."""
    model, speculative = config.model_config, config.speculative_config
    unsupported = {
        "diffusion models": model.is_diffusion,
        "auxiliary outputs": config.aux_output_config.enabled,
        "HiSparse": config.attention_config.hisparse_config is not None,
        "--enable-fault-tolerance": config.parallel_config.enable_fault_tolerance,
        "--kv-cache-metrics": config.observability_config.kv_cache_metrics,
        "disable_eagle_block_drop with several drafter modules": (
            config.num_prefill_lookahead_tokens > 1 and speculative.disable_eagle_block_drop
        ),
    }
    for what, is_set in unsupported.items():
        if is_set:
            raise refuse(what)
    if config.kv_transfer_config:
        for connector in filter(_takes_the_pool, _connector_classes(config.kv_transfer_config)):
            raise refuse(f"{connector.__name__}, which works on vLLM's own block pool")
    if (
        model.hf_config.model_type == "deepseek_v41"
        and config.cache_config.swa_bounded_replay
        and config.use_v2_model_runner
    ):
        raise refuse("windows that are computed again after a hit", "add --no-swa-bounded-replay")


def name_of(config: Any) -> str | None:
    """Return $KVSHM_NAME, with a suffix for each data-parallel engine after the first."""
    name, index = os.environ.get("KVSHM_NAME"), config.parallel_config.data_parallel_index
    return f"{name}.dp{index}" if name and index else name or None
