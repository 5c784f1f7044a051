# SPDX-License-Identifier: Apache-2.0
"""The store under vLLM's own tiering manager and connector, without a model."""

import hashlib
import json
import os
import shutil
import signal
import uuid
from itertools import count

# Without these, importing vLLM contacts outside addresses.
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")

import numpy
import torch
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.kv_offload import config as offloading
from vllm.v1.kv_offload.base import LookupResult, ReqContext, ScheduleEndContext, make_offload_key
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec
from vllm.v1.request import Request

import kvshm
from kvshm.vllm.tier_identity import kv_identity
from test_store import PATIENCE, Stores, wait_until

CHUNK_BYTES = 16 << 10
SMALL, SMALL_CHUNKS = ("--memory", "1M"), 64
TIER = {"type": "StoreTier", "module_path": "kvshm.vllm.tier"}


def prefix(name, n_chunks, group=0):
    digests = (hashlib.sha256(f"{name} {i}".encode()).digest() for i in range(n_chunks))
    return [make_offload_key(digest, group) for digest in digests]


def content(key):
    return numpy.frombuffer(key[:32] * (CHUNK_BYTES // 32), numpy.int8)


class Engine:
    """Calls vLLM's tiering manager as its connector does, and plays the worker's part."""

    def __init__(self, manager):
        self.manager, (self.tier,) = manager, manager.secondary_tiers
        self.names = map(str, count())

    def rows(self):
        return numpy.asarray(self.manager.primary_tier.get_kv_memoryview())

    def step(self):
        self.manager.on_schedule_end(ScheduleEndContext([], []))

    def settle(self):
        self.tier.drain_jobs()
        self.step()

    def begin(self, keys):
        request = ReqContext(next(self.names))
        for i, key in enumerate(keys):
            request.set_offload_key_position(key, 16 * (i + 1))
        self.manager.on_new_request(request)
        return request

    def offer(self, request, keys):
        new = self.manager.prepare_store(keys, request)
        for key, chunk in zip(new.keys_to_store, new.store_spec.chunk_ids, strict=True):
            self.rows()[chunk] = content(key)
        if new.keys_to_store:
            self.manager.complete_store(set(new.keys_to_store), request)
        self.step()

    def save(self, keys, chunks_per_step=4):
        request = self.begin(keys)
        for start in range(0, len(keys), chunks_per_step):
            self.offer(request, keys[start : start + chunks_per_step])
        self.manager.on_request_finished(request)
        self.settle()

    def scan(self, request, keys):
        results = (self.manager.lookup(key, request) for key in keys)
        return list(iter(lambda: next(results, LookupResult.MISS), LookupResult.MISS))

    def load(self, keys, request=None):
        """Return how many chunks a request hits, after checking their bytes."""
        request, hits = request or self.begin(keys), []

        def is_decided():
            self.step()
            hits[:] = self.scan(request, keys)
            return set(hits) <= {LookupResult.HIT}

        wait_until(is_decided)
        found = keys[: len(hits)]
        chunks = self.manager.prepare_load(found, request).chunk_ids
        for key, chunk in zip(found, chunks, strict=True):
            numpy.testing.assert_array_equal(self.rows()[chunk], content(key))
        self.manager.complete_load(found, request)
        self.manager.on_request_finished(request)
        return len(hits)


class Tier(Stores):
    def engine(self, store, n_chunks=32, **options):
        tier = TIER | {"store": store, "identity": "one", "timeout_ms": 1000 * PATIENCE} | options
        config = offloading.OffloadingConfig(
            groups=(offloading.OffloadingGroupConfig(16, ("layer",), 0),),
            worker_kv_bytes_per_block=CHUNK_BYTES,
            enable_kv_cache_events=False,
            extra_config={"cpu_bytes_to_use": n_chunks * CHUNK_BYTES, "secondary_tiers": [tier]},
            engine_id=uuid.uuid4().hex,
            model=offloading.OffloadingModelConfig("model", "float16"),
            cache=offloading.OffloadingCacheConfig(16, 1),
            parallel=offloading.OffloadingParallelConfig(0, 1, 1, 1, 1, 1, 0, 1, None, False),
        )
        manager = TieringOffloadingSpec(config).get_manager()
        self.addCleanup(manager.shutdown)
        return Engine(manager)

    def fill(self, store, n_chunks):
        engine = self.engine(store, n_chunks)
        engine.save(prefix(uuid.uuid4(), n_chunks))

    def store_with_a_prefix_on_disk(self, keys):
        store = self.serve(*SMALL, "--disk", self.folder, "--disk-size", "16M", "--eviction", "lru")
        self.engine(store).save(keys)
        wait_until(lambda: kvshm.inspect_store(store).disk.objects == len(keys))
        self.fill(store, SMALL_CHUNKS)
        wait_until(lambda: not kvshm.inspect_store(store).queued_objects)
        return store

    def test_only_an_engine_of_the_same_identity_loads_what_another_saved(self):
        store = self.serve(*SMALL)
        self.engine(store).save(prefix("a", 10))
        self.assertEqual(self.engine(store).load(prefix("a", 20)), 10)
        self.assertEqual(self.engine(store, identity="two").load(prefix("a", 20)), 0)

    def test_a_prefix_is_saved_while_its_request_decodes(self):
        store, keys = self.serve(*SMALL), prefix("a", 10)
        engine = self.engine(store)
        request = engine.begin(keys)
        for piece in keys[:6], keys[6:]:
            engine.offer(request, piece)
            wait_until(lambda: engine.step() or not engine.manager.has_pending_work())
        self.assertEqual(self.engine(store).load(keys), 10)

    def test_a_prefix_that_came_in_pieces_is_evicted_from_its_end(self):
        store = self.serve(*SMALL, "--eviction", "lru")
        self.engine(store).save(prefix("a", 20))
        self.fill(store, SMALL_CHUNKS - 7)
        self.assertEqual(self.engine(store).load(prefix("a", 20)), 7)

    def test_a_hit_in_the_primary_tier_counts_as_a_use_in_the_store(self):
        store = self.serve(*SMALL, "--eviction", "lru")
        engine = self.engine(store)
        for _ in range(2):
            engine.save(prefix("a", 10))
            self.fill(store, 40)
        self.assertEqual(self.engine(store).load(prefix("a", 10)), 10)

    def test_the_adaptive_policy_saves_writes_on_a_loop_that_defeats_lru(self):
        writes = {}
        for policy in "lru", "adaptive":
            store = self.serve("--memory", "4M", "--eviction", policy)
            engine = self.engine(store)
            for i in range(1000):
                engine.save(prefix(i % 48, 8))
            writes[policy] = kvshm.inspect_store(store).memory.writes
        self.assertEqual(writes["lru"], 8000)
        self.assertLess(writes["adaptive"], 6000)

    def test_chunks_that_are_evicted_after_their_lookup_miss(self):
        store, keys = self.serve(*SMALL, "--eviction", "lru"), prefix("a", 10)
        self.engine(store).save(keys)
        engine = self.engine(store)
        request = engine.begin(keys)
        self.assertEqual(engine.scan(request, keys), [LookupResult.HIT_PENDING] * 10)
        self.fill(store, SMALL_CHUNKS - 4)
        self.assertEqual(engine.load(keys, request), 4)

    def test_a_prefix_longer_than_the_primary_tier_hits_as_far_as_that_holds(self):
        store = self.serve(*SMALL)
        self.engine(store).save(prefix("a", 20))
        self.assertEqual(self.engine(store, n_chunks=8).load(prefix("a", 20)), 8)

    def test_a_request_whose_chunks_keep_being_evicted_stops_loading_them(self):
        store, keys = self.serve(*SMALL), prefix("a", 8)
        engine = self.engine(store, n_chunks=8)
        engine.save(keys)
        request, rounds = engine.begin(keys), []
        for _ in range(3):
            engine.save(prefix("b", 8))
            rounds.append(len(engine.scan(request, keys)))
            engine.step()
            engine.settle()
        self.assertEqual(rounds, [8, 8, 0])

    def test_the_disk_is_reached(self):
        store = self.store_with_a_prefix_on_disk(prefix("a", 10))
        self.assertEqual(self.engine(store).load(prefix("a", 20)), 10)
        self.assertEqual(kvshm.inspect_store(store).disk.reads, 10)

    def test_a_server_that_stops_during_a_load_gives_a_miss_and_is_used_again(self):
        keys = prefix("a", 10)
        store = self.store_with_a_prefix_on_disk(keys)
        engine = self.engine(store)
        request = engine.begin(keys)
        self.assertEqual(len(engine.scan(request, keys)), 10)
        self.servers[store].send_signal(signal.SIGSTOP)
        os.waitpid(self.servers[store].pid, os.WUNTRACED)
        self.assertEqual(engine.load(keys, request), 0)
        self.servers[store].send_signal(signal.SIGCONT)
        wait_until(lambda: engine.load(keys) == 10)

    def test_the_remote_is_reached_until_a_request_s_time_is_up(self):
        remote = self.start_remote()
        here, there = self.serve(*SMALL, *remote), self.serve(*SMALL, *remote)
        wait_until(lambda: all(kvshm.inspect_store(each).remote_is_up for each in (here, there)))
        self.engine(there).save(prefix("a", 10))
        wait_until(lambda: kvshm.inspect_store(there).remote.writes == 10)
        self.assertEqual(self.engine(here, timeout_ms=1e-9).load(prefix("a", 20)), 0)
        self.assertEqual(self.engine(here).load(prefix("a", 20)), 10)

    def test_chunks_from_before_a_reset_keep_the_old_identity(self):
        store, keys = self.serve(*SMALL), prefix("a", 10)
        engine = self.engine(store)
        request = engine.begin(keys)
        engine.offer(request, keys[:4])
        engine.tier.on_reset()
        engine.manager.reset_cache()
        engine.manager.on_reset_flushed()
        self.assertEqual(engine.load(keys), 0)
        engine.offer(request, keys)
        engine.settle()
        self.assertEqual(self.engine(store).load(keys), 4)

    def test_bad_options_are_refused(self):
        for options, pattern in (
            ({"identity": None}, '"kv_connector": "StoreConnector"'),
            ({"fixed_weights": "false"}, "true or false"),
            ({"timeout_ms": 0}, "above 0"),
        ):
            with self.subTest(pattern), self.assertRaisesRegex(kvshm.Invalid, pattern):
                self.engine("absent", **options)


class Connector(Stores):
    def setUp(self):
        super().setUp()
        self.model = self.folder / "model"
        self.model.mkdir()
        shape = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        (self.model / "config.json").write_text(json.dumps(shape | {"num_hidden_layers": 1}))
        (self.model / "pytorch_model.bin").write_text("weights")
        register_all_kvcache_specs(None)

    def configure(self, folder=None, n_blocks=64, window=0, model=(), cache=(), extra=(), **more):
        """Return vLLM's two configurations. `model`, `cache` and `extra` are options of theirs."""
        options = {"skip_tokenizer_init": True, "dtype": "float16"} | dict(model)
        config = configs.VllmConfig(
            model_config=configs.ModelConfig(str(folder or self.model), **options),
            device_config=configs.DeviceConfig("cpu"),
            cache_config=configs.CacheConfig(**{"block_size": 16} | dict(cache)),
            kv_transfer_config=configs.KVTransferConfig(
                kv_connector="StoreConnector",
                kv_connector_module_path="kvshm.vllm.tier_connector",
                kv_role="kv_both",
                kv_connector_extra_config={"cpu_bytes_to_use": 1 << 20} | dict(extra),
            ),
            **more,
        )
        shape = {"num_kv_heads": 1, "head_size": 256, "dtype": torch.float16}
        shape["block_size"] = config.cache_config.block_size
        groups = [specs.KVCacheGroupSpec(["layer"], specs.FullAttentionSpec(**shape))]
        if window:
            spec = specs.SlidingWindowSpec(**shape, sliding_window=window)
            groups.append(specs.KVCacheGroupSpec(["window"], spec))
        page = groups[0].kv_cache_spec.page_size_bytes
        tensor = specs.KVCacheTensor(n_blocks * page, ["layer"], n_blocks * page, page)
        return config, specs.KVCacheConfig(n_blocks, [tensor], groups)

    def identity(self, model_id=None, **options):
        return kv_identity(*self.configure(**options), model_id)

    def connect(self, window=0, parallel=(), **extra):
        config, cache = self.configure(window=window, extra=extra)
        vars(config.parallel_config).update(parallel)  # Its own checks would need Ray or GPUs.
        connector = KVConnectorFactory.create_connector(config, KVConnectorRole.SCHEDULER, cache)
        self.addCleanup(connector.shutdown)
        return connector

    def set_hash_seed(self, seed):
        os.environ.pop("PYTHONHASHSEED", None)
        os.environ.update({"PYTHONHASHSEED": seed} if seed else {})

    def test_the_path_the_name_and_the_pool_s_size_do_not_matter(self):
        folder = shutil.copytree(self.model, self.folder / "copy")
        other = self.identity(folder=folder, n_blocks=99, model={"served_model_name": "other"})
        self.assertEqual(other, self.identity())

    def test_all_that_changes_the_kv_changes_the_identity(self):
        drafter = shutil.copytree(self.model, self.folder / "drafter")

        def with_drafter(weights):
            (drafter / "pytorch_model.bin").write_text(weights)
            config, cache = self.configure()
            config.speculative_config = configs.SpeculativeConfig(
                target_model_config=config.model_config,
                target_parallel_config=config.parallel_config,
                method="draft_model",
                model=str(drafter),
                num_speculative_tokens=2,
            )
            return kv_identity(config, cache)

        identities = [
            self.identity(),
            self.identity("named"),
            self.identity(model={"hf_overrides": {"rms_norm_eps": 0.1}}),
            self.identity(model={"dtype": "bfloat16"}),
            self.identity(model={"quantization": "fp8"}),
            self.identity(model={"max_model_len": 64}),
            self.identity(cache={"cache_dtype": "fp8"}),
            self.identity(cache={"block_size": 32}),
            self.identity(cache={"prefix_caching_hash_algo": "sha256_cbor"}),
            self.identity(extra={"blocks_per_chunk": 2}),
            self.identity(parallel_config=configs.ParallelConfig(tensor_parallel_size=2)),
            self.identity(attention_config=configs.AttentionConfig(backend="TRITON_ATTN")),
            with_drafter("one"),
            with_drafter("two"),
        ]
        (self.model / "pytorch_model.bin").write_text("others")
        identities.append(self.identity())
        self.assertEqual([identities.index(each) for each in identities], list(range(15)))

    def test_weights_that_were_replaced_during_the_start_are_refused(self):
        config, cache = self.configure()
        weights = self.model / "pytorch_model.bin"
        # A file's time comes from a coarser clock.
        wait_until(
            lambda: (
                weights.write_text("others")
                and weights.stat().st_ctime_ns > int(config.instance_id)
            )
        )
        with self.assertRaisesRegex(kvshm.Invalid, "has changed since the engine started"):
            kv_identity(config, cache)

    def test_dummy_weights_share_only_under_a_model_id(self):
        dummy = {"load_config": configs.LoadConfig(load_format="dummy")}
        self.assertNotEqual(self.identity(**dummy), self.identity(**dummy))
        self.assertEqual(self.identity("named", **dummy), self.identity("named", **dummy))

    def test_weights_that_cannot_be_identified_need_a_model_id(self):
        (self.model / "pytorch_model.bin").unlink()
        extra, tier = {"spec_name": "TieringOffloadingSpec"}, TIER | {"store": "absent"}
        with self.assertRaisesRegex(kvshm.Invalid, 'name them with "model_id"'):
            self.connect(**extra, secondary_tiers=[tier])
        self.connect(**extra, secondary_tiers=[tier | {"model_id": "named"}])

    def test_weights_that_are_loaded_from_elsewhere_need_a_model_id(self):
        for name in "tensorizer", "ipc_cache", "modelexpress", "of_a_plugin":
            load = {"load_config": configs.LoadConfig(load_format=name)}
            with self.subTest(name), self.assertRaisesRegex(kvshm.Invalid, f'{name}.*"model_id"'):
                self.identity(**load)
            self.assertEqual(self.identity("named", **load), self.identity("named", **load))

    def test_two_checkpoints_in_one_folder_have_two_identities(self):
        def identity(pattern):
            extra = {"pattern": pattern + "-{rank}-{part}.safetensors"}
            load = configs.LoadConfig(load_format="sharded_state", model_loader_extra_config=extra)
            return self.identity(load_config=load)

        self.assertNotEqual(identity("base"), identity("tuned"))

    def test_workers_that_may_not_share_the_scheduler_s_primary_tier_are_refused(self):
        extra = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [TIER | {"store": "no"}]}
        two = {"tensor_parallel_size": 2, "world_size": 2, "distributed_executor_backend": "mp"}
        for change, pattern in (
            ({"nnodes": 2}, "several hosts"),
            ({"distributed_executor_backend": "ray"}, "Ray"),
            ({"distributed_executor_backend": "external_launcher"}, "external_launcher"),
        ):
            with self.subTest(pattern), self.assertRaisesRegex(kvshm.Invalid, pattern):
                self.connect(parallel=two | change, **extra)
        self.connect(parallel=two | {"nnodes": 2, "data_parallel_size": 2}, **extra)

    def test_a_hash_with_a_random_seed_is_refused(self):
        self.addCleanup(self.set_hash_seed, os.environ.get("PYTHONHASHSEED"))
        fast = {"prefix_caching_hash_algo": "xxhash"}
        self.set_hash_seed(None)
        with self.assertRaisesRegex(kvshm.Invalid, "one PYTHONHASHSEED"):
            self.identity(cache=fast)
        self.set_hash_seed("1")
        self.assertEqual(self.identity(cache=fast), self.identity(cache=fast))

    def test_a_connector_without_the_tier_is_refused(self):
        with self.assertRaisesRegex(kvshm.Invalid, "a StoreTier in"):
            self.connect()

    def test_a_request_with_an_adapter_neither_loads_nor_saves(self):
        store = self.serve(*SMALL)
        extra = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [TIER | {"store": store}]}

        def use(key, adapter):
            """Return whether a new server finds the chunk, which it then offers to the store."""
            connector = self.connect(**extra)
            connector.on_new_request(
                Request("r", [1], SamplingParams(), None, lora_request=adapter)
            )
            engine, context = Engine(connector.scheduler.manager), ReqContext("r")
            is_found = engine.tier.lookup(key, context) is LookupResult.HIT
            engine.manager.prepare_store([key], context)
            engine.manager.complete_store([key], context)
            engine.settle()
            return is_found

        (key,), lora = prefix("a", 1), LoRARequest("name", 1, "/path")
        found = [use(key, adapter) for adapter in (lora, None, lora, None)]
        self.assertEqual(found, [False, False, False, True])

    def test_a_hit_is_not_reported_after_its_own_lookup_has_evicted_a_part_of_it(self):
        tier = TIER | {"store": self.serve(*SMALL)}
        extra = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}
        connector = self.connect(window=32, cpu_bytes_to_use=8 * CHUNK_BYTES, **extra)
        engine = Engine(connector.scheduler.manager)
        full, window = prefix("a", 6), prefix("a", 6, group=1)
        for keys in window[5:], full[:1], full[1:], window[:2]:
            engine.save(keys)
        request = Request("r", [1] * 97, SamplingParams(), None)
        request.block_hashes = [key[:32] for key in full]
        connector.on_new_request(request)

        # Only the store has the last window's last chunk, whose load evicts the first of all.
        n_tokens, _ = connector.get_num_new_matched_tokens(request, 0)
        self.assertIs(engine.manager.primary_tier.lookup(full[0], None), LookupResult.MISS)
        self.assertIsNone(n_tokens)
