# SPDX-License-Identifier: Apache-2.0
"""Follow a running SGLang, which does not tell its storage back end when the weights change."""

import functools
import logging
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.runtime_context import get_buffer, get_device, get_exec, get_server_args

from ..errors import Invalid
from .model import derive_model_id

logger = logging.getLogger(__name__)

_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_CHECKER = "sglang.srt.utils.weight_checker.WeightChecker"
_MANAGER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


@dataclass
class Engine:
    """What must outlast a back end, since SGLang can detach one and attach another."""

    model_id: str
    has_first_weights: bool = True
    n_clears: int = 0

    @property
    def key_prefix(self) -> bytes:
        """Hides what was stored before a clear. Ranks share a seed, and launches draw their own."""
        return f"{get_device().random_seed} {self.n_clears} ".encode() if self.n_clears else b""


def this_engine() -> Engine:
    """Return the process's engine. The first call must come before SGLang serves."""
    engine: Engine = get_buffer("kvshm.engine", _start)
    return engine


def _start() -> Engine:
    launch = get_server_args()
    extra = HybridCacheController.parse_storage_backend_extra_config(
        launch.hicache_storage_backend_extra_config
    )[0]
    if launch.hicache_storage_backend != "dynamic" or extra.get("module_path") != __package__:
        raise Invalid(
            "cannot attach kvshm to an SGLang that was started without it, whose weights may have "
            f'changed since: give --hicache-storage-backend dynamic and "{__package__}" at launch'
        )
    _watch_weights()
    return Engine(derive_model_id(extra.get("model_id")))


def _loses_weights(request: Any) -> bool:
    frees_them = not request.tags or GPU_MEMORY_TYPE_WEIGHTS in request.tags
    return frees_them and not get_exec().features.enable_weights_cpu_backup


@functools.cache
def _watch_weights() -> None:
    """SGLang's HookRegistry would only log a hook that it could not apply."""
    _watch(_UPDATER, "update_weights_from_disk")
    _watch(_UPDATER, "update_weights_from_ipc")
    _watch(_UPDATER, "begin_weight_update")  # It precedes updates by tensor, collective or RDMA.
    _watch(_CHECKER, "_reset_tensors")
    _watch(_MANAGER, "release_memory_occupation", _loses_weights)


def _watch(owner_name: str, name: str, changes: Callable[..., bool] | None = None) -> None:
    """Leave the store before the method runs, since an update that fails can be half done."""
    owner = pkgutil.resolve_name(owner_name)
    method = getattr(owner, name)

    @functools.wraps(method)
    def watched(self: object, *arguments: object, **options: object) -> object:
        engine = this_engine()
        if engine.has_first_weights and (not changes or changes(*arguments, **options)):
            engine.has_first_weights = False
            logger.warning("kvshm: %s changes the weights: no store until SGLang restarts", name)
        return method(self, *arguments, **options)

    setattr(owner, name, watched)
