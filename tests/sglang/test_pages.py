# SPDX-License-Identifier: Apache-2.0
"""Pages of SGLang's host pools go through its cache controller to a store, and come back."""

import hashlib
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import (
    PAGE,
    PATIENCE,
    Case,
    Rank,
    content,
    fill,
    host_pool,
    mamba,
    mha,
    mla,
    scatter,
    tokens,
)
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost, make_dsa_indexer_pool_decl
from sglang.srt.mem_cache.pool_host.mha_mxfp8 import MHATokenToKVPoolMXFP8Host

import kvshm

SERVERS = Path(__file__).parents[1] / "store/servers.sh"
MANY = 150  # More pages than SGLang passes in one call.

OTHER_PROCESS = """
import hashlib, sys
from harness import Rank, tokens
pages = Rank(sys.argv[1], sys.argv[2]).load(tokens(int(sys.argv[3])))
print(hashlib.sha256(b"".join(pages)).hexdigest())
"""


def layout(name: str) -> tuple[str, ...]:
    backend = "direct" if name == "page_first_direct" else "kernel"
    return "--hicache-mem-layout", name, "--hicache-io-backend", backend


class Layouts(Case):
    def test_a_new_engine_gets_the_pages_back_in_each_layout(self) -> None:
        paged = "page_first", "page_first_direct"
        for seed, (device_pool, names) in enumerate(
            (
                (mha, (*paged, "layer_first", "page_head")),
                (mla, (*paged, "layer_first")),
                (partial(mha, v_head_dim=16), paged),
            )
        ):
            for name in names:
                with self.subTest(device_pool=device_pool, layout=name):
                    rank = self.start(*layout(name), device_pool=device_pool)
                    self.assertEqual(rank.kv.layout, name)
                    self.assertEqual(rank.load(tokens(MANY)), [])  # Those of the other layouts.
                    saved = rank.save(tokens(MANY), seed + 1)
                    self.assertEqual(len(set(saved)), MANY)

                    rank = self.start(*layout(name), device_pool=device_pool)
                    self.assertEqual(rank.load(tokens(MANY + 9)), saved)

    def test_another_process_with_a_copy_of_the_weights_gets_them(self) -> None:
        copy = self.write_model("copy", b"weights")
        saved = self.start().save(tokens(MANY))
        command = [sys.executable, "-c", OTHER_PROCESS, self.store, copy, str(MANY)]
        output = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
        self.assertEqual(len(saved), MANY)
        self.assertEqual(output.split()[-1], hashlib.sha256(b"".join(saved)).hexdigest())

    def test_a_page_with_a_part_missing_ends_the_hit(self) -> None:
        rank = self.start()
        saved, keys = rank.save(tokens(2)), rank.hashes(tokens(4))

        def save_all_but_one(store: kvshm.Store, parts: list[bytes], places: list[int]) -> bytes:
            return b"\0" + store.put_at(parts[1:], places[1:], 60)

        rank.backend._save = save_all_but_one
        self.assertEqual(rank.backend.batch_set_v1(keys[2:], torch.arange(2 * PAGE)), [False, True])
        self.assertEqual(rank.backend.batch_exists(keys), 2)
        self.assertEqual(rank.load(tokens(4)), saved)

    def test_too_few_slots_for_the_keys_copy_nothing(self) -> None:
        rank = self.start()
        keys = rank.hashes(tokens(2))
        self.assertEqual(rank.backend.batch_set_v1(keys, torch.arange(PAGE)), [False, False])
        self.assertFalse(rank.backend.exists(keys[0]))


def last_pages(name: PoolName, keys: list[str], slots: torch.Tensor) -> list[PoolTransfer]:
    return [PoolTransfer(name, slots, keys=keys, hit_policy=PoolHitPolicy.TRAILING_PAGES)]


class Hybrids(Case):
    def save_side(self, rank: Rank, name: PoolName, n_pages: int, window: int) -> list[bytes]:
        pool = rank.pools[name]
        fill(pool, n_pages)
        slots, keys = scatter(pool, window, n_pages), rank.hashes(tokens(n_pages))[-window:]
        rank.save(tokens(n_pages), sides=last_pages(name, keys, slots))
        return content(pool, slots)

    def load_side(self, rank: Rank, name: PoolName, n_pages: int, window: int) -> Any:
        slots = scatter(rank.pools[name], window, 0)
        pages = rank.load(tokens(n_pages), last_pages(name, ["unknown"] * window, slots))
        return len(pages), content(rank.pools[name], slots)

    def test_a_hit_ends_at_the_last_whole_window_or_state(self) -> None:
        for name, make, window in (
            (PoolName.SWA, lambda _: host_pool(mha(layer_num=5)), 2),
            (PoolName.MAMBA, mamba, 1),
        ):
            with self.subTest(name):
                rank = self.start(side_pools={name: make})
                saved = {n: self.save_side(rank, name, n, window) for n in (3, 8)}
                rank.save(tokens(12))

                rank = self.start(side_pools={name: make})
                self.assertEqual(self.load_side(rank, name, 12, window), (8, saved[8]))
                self.assertEqual(self.load_side(rank, name, 7, window), (3, saved[3]))
                self.assertEqual(self.load_side(rank, name, 2, window)[0], 0)
                asked = last_pages(name, ["unknown"] * window, torch.arange(0))
                result = rank.backend.batch_exists_v2(rank.hashes(tokens(12)), asked)
                self.assertEqual(result.restorable_prefix_pages, [3, 8])

    def test_ranks_share_the_latent_kv_but_not_the_states(self) -> None:
        def start(rank: int) -> Rank:
            sides = {PoolName.MAMBA: mamba}
            return self.start("--tp-size", 2, rank=rank, device_pool=mla, side_pools=sides)

        first = self.save_side(start(0), PoolName.MAMBA, 3, 1)
        rank = start(1)
        self.assertEqual(self.load_side(rank, PoolName.MAMBA, 3, 1)[0], 0)
        self.save_side(rank, PoolName.MAMBA, 2, 1)
        self.assertEqual(self.load_side(rank, PoolName.MAMBA, 3, 1)[0], 2)
        self.assertEqual(self.load_side(start(0), PoolName.MAMBA, 3, 1), (3, first))

    def test_a_sparse_indexers_pages_come_with_the_kv_and_limit_the_hit(self) -> None:
        def dsa() -> Any:
            return DSATokenToKVPool(1024, 64, 128, torch.bfloat16, 64, 2, "cpu", 128, False, 192)

        def indexer(rank: Rank) -> Any:
            return DSAIndexerPoolHost(make_dsa_indexer_pool_decl(rank.device), rank.kv)

        def start() -> Rank:
            return self.start(device_pool=dsa, side_pools={PoolName.INDEXER: indexer})

        def sides() -> list[PoolTransfer]:
            return [PoolTransfer(PoolName.INDEXER, indices_from_pool=PoolName.KV)]

        rank, short, long = start(), tokens(3 * 64 // PAGE), tokens(5 * 64 // PAGE)
        fill(rank.pools[PoolName.INDEXER], 7)
        saved = rank.save(short, sides=sides())
        expected = content(rank.pools[PoolName.INDEXER], scatter(rank.kv, 3, 1))
        rank.save(long)

        rank = start()
        self.assertEqual(rank.load(long, sides()), saved)
        self.assertEqual(content(rank.pools[PoolName.INDEXER], scatter(rank.kv, 3, 0)), expected)


class Refusals(Case):
    def test_a_bad_extra_config_is_refused_at_the_start(self) -> None:
        for extra in {"store": None}, {"interface_v1": 0}, {"timeout_ms": 0}, {"model_id": 7}:
            with self.subTest(extra), self.assertLogs("sglang", "ERROR"):
                (key,) = extra
                self.assertRaisesRegex(kvshm.Invalid, key, self.start, extra=extra)
        with self.assertLogs("sglang", "ERROR"), self.assertRaisesRegex(kvshm.Invalid, "tp_lcm"):
            self.start(*layout("page_head"), extra={"tp_lcm_size": 2})

    def test_a_pool_whose_pages_would_not_be_whole_is_refused_at_the_start(self) -> None:
        rank = self.start("--tp-size", 2, device_pool=mla)
        scaled = host_pool(mha())
        scaled.__class__ = MHATokenToKVPoolMXFP8Host
        for pool, reason in (
            (scaled, "MXFP8Host.*lists the pools"),
            (mamba(rank, extra_checkpoint_buffers=(torch.zeros(8, 2),)), "side states"),
            (host_pool(mha()), "saves only those of rank 0"),
        ):
            with self.subTest(reason), self.assertRaisesRegex(kvshm.Invalid, reason):
                rank.backend.register_mem_host_pool_v2(pool, PoolName.DRAFT)

    def test_a_store_that_is_too_small_for_a_page_is_refused_at_the_start(self) -> None:
        self.store = self.serve(memory="1M")
        self.assertRaises(kvshm.TooLarge, self.start, device_pool=partial(mha, head_dim=4096))


class Failures(Case):
    def check_recovers(self, rank: Rank, salt: str) -> None:
        """A client looks for its store only so often."""
        for attempt in range(50 * PATIENCE):
            key = tokens(3, cache_salt=f"{salt} {attempt}")
            if saved := rank.save(key):
                return self.assertEqual(rank.load(key), saved)
            time.sleep(0.02)
        self.fail("the store was never used again")

    def test_a_store_that_is_absent_or_killed_misses_and_is_used_when_it_is_back(self) -> None:
        self.destroy(self.store)
        rank = self.start()
        self.assertEqual((rank.save(tokens(3)), rank.load(tokens(3))), ([], []))
        self.serve(name=self.store)
        self.check_recovers(rank, "first")

        self.destroy(self.store)
        self.assertEqual((rank.save(tokens(3)), rank.load(tokens(3))), ([], []))
        self.serve(name=self.store)
        self.check_recovers(rank, "second")

    def test_a_stopped_server_leaves_its_hits_and_holds_nothing_up(self) -> None:
        rank = self.start()
        saved = rank.save(tokens(3))
        self.servers[self.store].send_signal(signal.SIGSTOP)
        self.assertEqual(rank.save(tokens(MANY)), [])
        self.assertEqual(rank.load(tokens(3)), saved)
        self.servers[self.store].send_signal(signal.SIGCONT)
        self.check_recovers(rank, "awake")

    def test_a_full_store_gives_what_it_has_kept_and_nothing_wrong(self) -> None:
        self.store = self.serve(memory="1M")
        rank = self.start()
        saved = [rank.save(tokens(20, cache_salt=str(i)), i) for i in range(30)]
        loaded = [rank.load(tokens(20, cache_salt=str(i))) for i in range(30)]
        self.assertEqual((loaded[0], len(loaded[-1])), ([], 20))
        for pages, expected in zip(loaded, saved, strict=True):
            self.assertEqual(pages, expected[: len(pages)])

    def check_outlives_the_memory(self, *options: object) -> None:
        self.store = self.serve(*options)
        saved = self.start().save(tokens(MANY))
        Rank.end()
        self.servers[self.store].terminate()  # It finishes its writes.
        self.servers[self.store].wait()
        self.destroy(self.store)
        self.serve(*options, name=self.store)
        self.assertEqual(len(saved), MANY)
        self.assertEqual(self.start().load(tokens(MANY + 9)), saved)

    def test_pages_come_from_the_disk(self) -> None:
        self.check_outlives_the_memory("--disk", self.folder / "disk", "--disk-size", "64M")

    def test_pages_come_from_the_remote(self) -> None:
        self.addCleanup(subprocess.check_call, [SERVERS, "stop", self.folder])
        url = subprocess.check_output([SERVERS, "single", self.folder], text=True)
        self.check_outlives_the_memory("--remote", url.strip())
