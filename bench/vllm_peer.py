# SPDX-License-Identifier: Apache-2.0
"""Run the workloads of `kvshm bench` on the installed vLLM, without a model.

A step consists of vLLM's KV-cache manager, its block table and the table's copy, all in one
process. It leaves out the slot mapping, which needs a GPU, and sending the step to the workers.
Both omissions favour vLLM.
"""

import gc
import logging
import os
import random
import time
from itertools import count
from typing import Any

# Without these, importing vLLM contacts outside addresses.
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")

import torch
from vllm import __version__
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1 import utils
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.request import Request
from vllm.v1.worker.block_table import MultiGroupBlockTable

from spread import Figures, spread

VERSION: str = __version__
BLOCK, MAX_LEN, SEQS, LONG_PROMPT = 16, 131072, 256, 32768

logging.disable(logging.WARNING)
register_all_kvcache_specs(None)
kv_cache_utils.init_none_hash(sha256)
torch.set_num_threads(1)
utils.PIN_MEMORY = False  # Pinned memory needs a GPU.
_hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
_numbers = count()
_random = random.Random(1)


def _prompt(n_tokens: int) -> list[int]:
    return _random.choices(range(MAX_LEN), k=n_tokens)


def _admit(manager: Any, tokens: list[int]) -> Any:
    request = Request(str(next(_numbers)), tokens, SamplingParams(), None, block_hasher=_hasher)
    found, hit, *_ = manager.get_computed_blocks(request)
    if not manager.allocate_slots(request, len(tokens) - hit, hit, found):
        raise MemoryError("vLLM has refused a prompt")
    request.num_computed_tokens = len(tokens)
    return request


def _manager(n_blocks: int, *, full: bool, aged: bool) -> Any:
    """Return a KVCacheManager. `full` fills its cache, and `aged` shuffles its free list."""
    spec = specs.FullAttentionSpec(
        block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float16
    )
    manager = KVCacheManager(
        specs.KVCacheConfig(n_blocks, [], [specs.KVCacheGroupSpec(["layer"], spec)]),
        max_model_len=MAX_LEN,
        scheduler_block_size=BLOCK,
        hash_block_size=BLOCK,
    )
    for _ in range(n_blocks * BLOCK // LONG_PROMPT if full else 0):
        manager.free(_admit(manager, _prompt(LONG_PROMPT)))
    if aged:
        blocks = manager.block_pool.blocks[1:]
        _random.shuffle(blocks)
        manager.block_pool.touch(blocks)
        manager.block_pool.free_blocks(blocks)
    gc.collect()
    return manager


def decode(*, aged: bool = False, pace_s: float = 0) -> Figures:
    """Time 512 decode steps of 256 requests, with a sleep of `pace_s` seconds before each."""
    manager = _manager(262144, full=aged, aged=aged)
    table = MultiGroupBlockTable(
        SEQS, 8192, False, torch.device("cpu"), [BLOCK], [MAX_LEN // BLOCK]
    )
    requests = [_admit(manager, _prompt(2048 + i)) for i in range(SEQS)]
    for row, request in enumerate(requests):
        table.add_row(manager.get_block_ids(request.request_id), row)

    managed, stepped = [], []
    for token in range(512):
        time.sleep(pace_s)
        start = time.perf_counter()
        manager.new_step_starts()
        grown = []
        for row, request in enumerate(requests):
            request.append_output_token_ids(token)
            ids = manager.allocate_slots(request, 1).get_block_ids(allow_none=True)
            request.num_computed_tokens += 1
            if ids:
                grown.append((ids, row))
        managed.append(time.perf_counter() - start)
        for ids, row in grown:
            table.append_row(ids, row)
        table.commit_block_table(SEQS)
        stepped.append(time.perf_counter() - start)
    return spread("manager", managed) | spread("step", stepped)


def admit(*, aged: bool = False) -> Figures:
    """Time the admission of long prompts into a full pool, first uncached and then cached."""
    manager = _manager(65536, full=True, aged=aged)
    cold: list[float] = []
    warm: list[float] = []
    for _ in range(30):
        tokens = _prompt(LONG_PROMPT)
        for times in cold, warm:
            start = time.perf_counter()
            manager.free(_admit(manager, tokens))
            times.append(time.perf_counter() - start)
    return spread("cold", cold) | spread("warm", warm)
