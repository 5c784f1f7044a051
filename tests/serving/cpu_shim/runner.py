# SPDX-License-Identifier: Apache-2.0
"""Make vLLM's CPU platform run plain PyTorch, with the defaults that it has on a GPU."""

import functools
import os

import torch
from vllm.distributed.device_communicators import shm_broadcast
from vllm.model_executor.custom_op import CustomOp
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

ACTIVATIONS = "silu_and_mul gelu_and_mul gelu_tanh_and_mul gelu_new gelu_fast gelu_quick"


def use_native_ops():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    for name in ACTIVATIONS.split():  # Their constructors look these up, and nothing calls them.
        setattr(torch.ops._C, name, NotImplemented)
    CustomOp.dispatch_forward = lambda self, *args, **kwargs: self.forward_native


def keep_gpu_defaults():
    """The CPU platform forces synchronous scheduling, a worker process, and spawning."""
    update = CpuPlatform.check_and_update_config

    def check_and_update_config(config):
        is_async = config.scheduler_config.async_scheduling
        executor = config.parallel_config.distributed_executor_backend
        update(config)
        config.scheduler_config.async_scheduling = is_async
        config.parallel_config.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)


def allow_stages():
    """A stage's input buffers are made by the warm-up, which an eager CPU runner skips."""
    load = CPUModelRunner.load_model

    def load_model(self, *args, **kwargs):
        load(self, *args, **kwargs)
        if self.parallel_config.pipeline_parallel_size > 1:
            self.intermediate_tensors = self.model.make_empty_intermediate_tensors(
                self.max_num_tokens, self.dtype, self.device
            )

    CPUModelRunner.load_model = load_model


def wait_without_spinning():
    """The queues' readers would spin for a second, on cores that their writers need."""
    shm_broadcast.SpinCondition = functools.partial(shm_broadcast.SpinCondition, busy_loop_s=0)


def install():
    wait_without_spinning()
    use_native_ops()
    keep_gpu_defaults()
    allow_stages()
