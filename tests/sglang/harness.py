# SPDX-License-Identifier: Apache-2.0
"""One rank of SGLang without its model: its real flags, pools and cache controller, on a CPU."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import unittest
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from sglang.srt.layers.dp_attention import initialize_dp_attention_flags
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import SpawnRanks, get_memory, publish, reset_context
from sglang.srt.server_args import ServerArgs

import kvshm
import kvshm.sglang.model

PATIENCE = 120
PAGE = 4
CONFIG = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 64,
    "num_attention_heads": 8, "num_hidden_layers": 4, "vocab_size": 128, "dtype": "bfloat16",
}  # fmt: skip

# Pinning memory needs a GPU.
ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.zeros(dims, dtype=dtype)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)


def mha(page: int = PAGE, dtype: torch.dtype = torch.bfloat16, **options: Any) -> Any:
    shape = {"head_num": 2, "head_dim": 8, "layer_num": 3} | options
    return MHATokenToKVPool(
        1024, page, dtype, device="cpu", enable_memory_saver=False, enable_alt_stream=False, **shape
    )


def mla() -> Any:
    return MLATokenToKVPool(1024, PAGE, torch.bfloat16, 16, 8, 3, "cpu", enable_memory_saver=False)


def host_pool(device_pool: Any) -> Any:
    return build_kv_host_pool(kv_pool=device_pool, page_size=device_pool.page_size)


def mamba(_rank: "Rank", **options: Any) -> Any:
    conv = (torch.zeros(2, 8, 6, 3, dtype=torch.bfloat16),)
    states = MambaStateBufferInfo(temporal=torch.zeros(2, 8, 4, 5), conv=conv, **options)
    return MambaPoolHost(states, 2, 0, device_capacity=8, layout=get_memory().hicache_mem_layout)


def tokens(n_pages: int, **options: str) -> RadixKey:
    return RadixKey(list(range(n_pages * PAGE)), **options)


def scatter(pool: Any, n_pages: int, seed: int) -> torch.Tensor:
    """Return the slots of pages that are all over a pool."""
    order = torch.randperm(pool.page_num, generator=torch.Generator().manual_seed(seed))
    return (order[:n_pages, None] * pool.page_size + torch.arange(pool.page_size)).flatten()


def buffers(pool: Any) -> list[torch.Tensor]:
    held = getattr(pool, "index_k_with_scale_buffer", None)
    held = pool.kv_buffer if held is None else held
    return list(held) if isinstance(held, (list, tuple)) else [held]


def fill(pool: Any, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for buffer in buffers(pool):
        buffer.view(torch.uint8).random_(1, 256, generator=generator)


def content(pool: Any, slots: torch.Tensor) -> list[bytes]:
    """Read pages in SGLang's other way, which does not use their addresses."""
    starts = slots[:: pool.page_size].tolist()
    if isinstance(pool, AsymmetricMHATokenToKVPoolHost):  # It has no such way.
        rows = 1 if pool.layout == "page_first_direct" else pool.page_size
        pages = [
            torch.cat([half.view(-1, rows, *half.shape[1:])[i].flatten() for half in buffers(pool)])
            for i in (start // pool.page_size for start in starts)
        ]
    else:
        pages = [pool.get_data_page(start) for start in starts]
    return [page.contiguous().view(torch.uint8).numpy().tobytes() for page in pages]


class Rank:
    """SGLang's configuration is global, so a new Rank ends the one before."""

    last: "Rank | None" = None

    def __init__(
        self,
        store: str,
        model: Path | str,
        *flags: object,
        rank: int = 0,
        device_pool: Callable[[], Any] = mha,
        side_pools: dict[PoolName, Callable[[Any], Any]] | None = None,
        extra: dict[str, object] | None = None,
    ) -> None:
        Rank.end()
        self.extra = {
            "backend_name": "kvshm", "module_path": "kvshm.sglang", "class_name": "Storage",
            "interface_v1": 1, "store": store, "timeout_ms": 9000,
        } | (extra or {})  # fmt: skip
        parser = argparse.ArgumentParser()
        ServerArgs.add_cli_args(parser)
        words = [
            "--model-path", model, "--device", "cpu", "--page-size", PAGE, "--hicache-ratio", 2,
            "--enable-hierarchical-cache", "--hicache-storage-backend", "dynamic",
            "--hicache-storage-backend-extra-config", json.dumps(self.extra), *flags,
        ]  # fmt: skip
        args = ServerArgs.from_cli_args(parser.parse_args(map(str, words)))
        args.resolve_once()
        if "--lora-paths" in flags:
            args.check_server_args()
        publish(args, role="scheduler", ranks=SpawnRanks(world_rank=rank))
        initialize_dp_attention_flags(args)

        self.device = device = device_pool()
        self.kv = host_pool(device)
        self.pools = {PoolName.KV: self.kv}
        self.pools |= {name: make(self) for name, make in (side_pools or {}).items()}
        group = HostPoolGroup(
            [PoolEntry(name, pool, device, lambda i: i) for name, pool in self.pools.items()]
        )
        page = device.page_size
        self.controller = HybridCacheController(
            PagedTokenToKVPoolAllocator(1024, page, device.dtype, "cpu", device, False),
            group,
            page,
            torch.distributed.group.WORLD,
            threading.Event(),
            io_backend="direct",
        )
        Rank.last = self
        self.attach()

    @staticmethod
    def end() -> None:
        if Rank.last:
            Rank.last.controller.detach_storage_backend()
        Rank.last = None
        reset_context()

    def attach(self) -> None:
        entries = self.controller.mem_pool_host.entries
        self.controller.attach_storage_backend("dynamic", 1, "served", dict(self.extra), entries)

    @property
    def backend(self) -> Any:
        return self.controller.storage_backend

    def hashes(self, key: RadixKey) -> list[str]:
        return get_storage_hash_str(key, None, page_size=self.kv.page_size)

    def save(self, key: RadixKey, seed: int = 1, sides: Any = None) -> list[bytes]:
        """Have the controller back random pages up. Return those that it counts as saved."""
        fill(self.kv, seed)
        slots = scatter(self.kv, len(key) // self.kv.page_size, seed)
        self.controller.write_storage(slots, key, self.hashes(key), extra_pools=sides)
        done = self.controller.ack_backup_queue.get(timeout=PATIENCE)
        return content(self.kv, slots[: done.completed_tokens])

    def load(self, key: RadixKey, sides: list[PoolTransfer] | None = None) -> list[bytes]:
        """Have the controller prefetch, as the scheduler does. Return the pages that came."""
        controller = self.controller
        controller.prefetch(CacheRequestHandle("request", 0), key, extra_pools=sides)
        operation = controller.prefetch_hit_queue.get(timeout=PATIENCE)
        operation.host_indices = slots = scatter(self.kv, len(operation.hash_value), 0)
        controller.prefetch_buffer.put(operation)
        n_tokens = 0
        while not (ack := controller.ack_prefetch_queue.get(timeout=PATIENCE)).completed_req:
            n_tokens = ack.completed_tokens or n_tokens
        return content(self.kv, slots[:n_tokens])


class Case(unittest.TestCase):
    """Has a store's server and a model's folder."""

    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.addCleanup(os.environ.update, dict(os.environ))
        os.environ["XDG_CACHE_HOME"] = str(self.folder / "cache")
        kvshm.sglang.model._STARTED_AT = math.inf  # The models are younger than this process.
        self.servers: dict[str, subprocess.Popen[bytes]] = {}
        self.store, self.model = self.serve(), self.write_model("model", b"weights")
        self.addCleanup(Rank.end)
        # The controller logs a back end's exception, and goes on as after a miss.
        self.enterContext(self.assertNoLogs("sglang", "ERROR"))

    def write_model(self, name: str, weights: bytes) -> Path:
        (folder := self.folder / name).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        (folder / "model.safetensors").write_bytes(weights)
        return folder

    def serve(self, *options: object, name: str = "", memory: str = "64M") -> str:
        name = name or f"test-{uuid.uuid4().hex[:12]}"
        command = [sys.executable, "-m", "kvshm", "store", "serve", name, "--memory", memory]
        server = subprocess.Popen([*command, *map(str, options)], stdout=subprocess.PIPE)
        self.servers[name] = server
        self.addCleanup(self.destroy, name)
        self.assertIn(b"is ready", server.stdout.readline())
        return name

    def destroy(self, name: str) -> None:
        """Kill a store's server, and remove its memory."""
        with self.servers[name] as server:
            server.kill()
        with suppress(kvshm.Stale):
            kvshm.remove_store(name)

    def start(self, *flags: object, **options: Any) -> Rank:
        return Rank(self.store, options.pop("model", self.model), *flags, **options)
