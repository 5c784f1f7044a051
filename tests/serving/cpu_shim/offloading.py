# SPDX-License-Identifier: Apache-2.0
"""Let OffloadingConnector's worker copy between host tensors. vLLM works out the addresses."""

import contextlib
import ctypes
from types import SimpleNamespace

import torch
from vllm.v1.kv_offload.cpu import gpu_worker, spec
from vllm.v1.worker.cpu import shm

GPU = SimpleNamespace(
    is_cuda_alike=lambda: True,
    is_rocm=lambda: False,
    is_xpu=lambda: False,
    Stream=shm._StreamPlaceholder,
    current_stream=lambda: None,
    stream=contextlib.nullcontext,
)


class DeviceTensor(torch.Tensor):
    is_cuda = True


def copy(sources, targets, sizes, **unused):
    for arguments in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*arguments)


class LateHandler(gpu_worker.SingleDirectionOffloadingHandler):
    """Copies a step late, as a GPU may, so that a block which is used too early holds wrong KV."""

    def __init__(self, gpu_tensors, **options):
        super().__init__([tensor.as_subclass(DeviceTensor) for tensor in gpu_tensors], **options)
        self._swap_blocks_batch = copy
        self.due, self.new = [], []

    def transfer_async(self, *job):
        self.new.append(job)
        return True

    def advance(self):
        for job in self.due:
            super().transfer_async(*job)
        self.due, self.new = self.new, []

    def get_finished(self):
        self.advance()
        return super().get_finished()

    def wait(self, job_ids):
        while any(job[0] in job_ids for job in self.due + self.new):
            self.advance()


def install():
    spec.current_platform = gpu_worker.current_platform = GPU
    gpu_worker.SingleDirectionOffloadingHandler = LateHandler
    shm._EventPlaceholder.query = lambda self: True
    shm._EventPlaceholder.elapsed_time = lambda self, end: 1.0
