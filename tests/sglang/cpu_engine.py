# SPDX-License-Identifier: Apache-2.0
"""Run all of SGLang on a CPU: cpu_engine.py MODEL STORE STEP...

A step is "generate", which prints a line of JSON, "flush", or a folder to update the weights from.
Only what needs a GPU is replaced: pinned memory, the rotary kernel, and the copies between the
device and the host pool. SGLang's processes import this file, and so get the replacements too.
"""

import atexit
import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import sglang
import torch
from sglang.srt.layers.rotary_embedding import base as rope
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

PROMPT = [(7 * i) % 100 + 3 for i in range(100)]


def back_up(host: Any, device: Any, host_slots: Any, device_slots: Any, _backend: str) -> None:
    for layer in range(host.layer_num):
        host.k_data_refs[layer][host_slots] = device.k_buffer[layer][device_slots]
        host.v_data_refs[layer][host_slots] = device.v_buffer[layer][device_slots]


def load(
    host: Any, device: Any, host_slots: Any, device_slots: Any, layer: int, *_: Any, **__: Any
) -> None:
    device.k_buffer[layer][device_slots] = host.k_data_refs[layer][host_slots]
    device.v_buffer[layer][device_slots] = host.v_data_refs[layer][host_slots]


ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.zeros(dims, dtype=dtype)
MHATokenToKVPoolHost.backup_from_device_all_layer = back_up
MHATokenToKVPoolHost.load_to_device_per_layer = load
rope._is_cpu = True  # Selects PyTorch's operations.


def remove_load_files_at_exit() -> None:
    """SGLang never removes the files in which its schedulers publish their load."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for file in child.open_files():
                if file.path.startswith("/dev/shm/sglang_loads_"):
                    atexit.register(Path(file.path).unlink, missing_ok=True)


def main(model: str, store: str, *steps: str) -> None:
    extra = {
        "backend_name": "kvshm", "module_path": "kvshm.sglang", "class_name": "Storage",
        "interface_v1": 1, "store": store, "prefetch_threshold": 16,
    }  # fmt: skip
    engine = sglang.Engine(
        model_path=model, skip_tokenizer_init=True, device="cpu", page_size=16,
        attention_backend="torch_native", max_total_tokens=1024, disable_overlap_schedule=True,
        enable_hierarchical_cache=True, hicache_ratio=2, hicache_storage_backend="dynamic",
        hicache_storage_backend_extra_config=json.dumps(extra),
        hicache_storage_prefetch_policy="wait_complete",
        nccl_port=1,  # Unused, but SGLang would look for a free one on all interfaces.
    )  # fmt: skip
    remove_load_files_at_exit()
    for step in steps:
        if step == "generate":
            sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
            reply = engine.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True)
            print(json.dumps(reply), flush=True)
        elif step == "flush":
            while not engine.flush_cache().success:  # It is refused until the saves are done.
                time.sleep(0.02)
        else:
            assert engine.update_weights_from_disk(step)[0]
    engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
