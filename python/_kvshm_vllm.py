# SPDX-License-Identifier: Apache-2.0
"""The entry point that vLLM loads in each of its processes, if kvshm is installed.

It runs with any version of vLLM, and for users who have not chosen kvshm's scheduler. So it lies
outside the package, whose import loads the C library, and imports it only for that choice.
"""

import functools
import sys
from typing import Any


def _is_ours(scheduler_cls: object) -> bool:
    if isinstance(scheduler_cls, type):
        return any(base.__module__.startswith("kvshm.vllm") for base in scheduler_cls.__mro__)
    return isinstance(scheduler_cls, str) and scheduler_cls.startswith("kvshm.vllm.")


@functools.cache
def register() -> None:
    """Look at each configuration that this process makes, before an engine starts with it."""
    arguments: Any = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    create = getattr(arguments, "create_engine_config", None)
    if create is None:
        return

    @functools.wraps(create)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(getattr(self, "scheduler_cls", None)):
            return create(self, *args, **kwargs)

        # This import refuses another version of vLLM.
        from kvshm.vllm import cleanup, config

        vllm_config = create(self, *args, **kwargs)
        config.check_options(vllm_config)
        cleanup.install()
        return vllm_config

    arguments.create_engine_config = create_engine_config
