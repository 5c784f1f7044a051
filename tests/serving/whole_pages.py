# SPDX-License-Identifier: Apache-2.0
"""The plug-in, beside a worker in the engine's process that copies whole pages.

Of the layers that share a buffer, vLLM copies a block only for the first. If that has a state, the
rest of an attention layer's page is left out.
"""

from vllm.v1.worker import gpu_model_runner

from kvshm.vllm import Scheduler

__all__ = ["Scheduler"]

copy = gpu_model_runner.copy_kv_cache_blocks_inplace
gpu_model_runner.copy_kv_cache_blocks_inplace = lambda caches, *more: copy(
    sorted(caches, key=lambda cache: -cache[0].nbytes), *more
)
