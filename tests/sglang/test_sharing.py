# SPDX-License-Identifier: Apache-2.0
"""Which engines and ranks get each other's pages, also when the weights change."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from harness import Case, Rank, mha, mla, tokens
from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqInput
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_context
from sglang.srt.utils.weight_checker import WeightChecker

import kvshm
import kvshm.sglang.model

PROMPT = tokens(4)


class Sharing(Case):
    def check_apart(self, *starts: Any) -> None:
        """Each engine misses what the earlier ones saved, and a new one like it hits its own."""
        saved = []
        for seed, start in enumerate(starts, 1):
            rank = start()
            self.assertEqual(rank.load(PROMPT), [], start)
            saved.append(rank.save(PROMPT, seed))
            self.assertTrue(saved[-1], start)
        for start, pages in zip(starts, saved, strict=True):
            self.assertEqual(start().load(PROMPT), pages, start)

    def like(self, *flags: object, **options: Any) -> Any:
        return partial(self.start, *flags, **options)

    def check_refused(self, reason: str, start: Any) -> None:
        with self.assertLogs("sglang", "ERROR"):
            self.assertRaisesRegex(kvshm.Invalid, reason, start)


class Models(Sharing):
    def test_other_weights_in_the_same_folder_get_nothing(self) -> None:
        def start(weights: bytes) -> Rank:
            return self.start(model=self.write_model("model", weights))

        self.check_apart(partial(start, b"weights"), partial(start, b"weightz"))

    def test_other_settings_get_nothing(self) -> None:
        fp8 = partial(mha, dtype=torch.float8_e4m3fn)
        self.check_apart(
            self.like(),
            self.like(device_pool=partial(mha, dtype=torch.float16)),
            self.like("--dtype", "float16"),
            self.like("--kv-cache-dtype", "fp8_e4m3", device_pool=fp8),
            self.like("--kv-cache-dtype", "fp8_e5m2", device_pool=fp8),
            self.like("--quantization", "w8a8_int8"),
            self.like("--json-model-override-args", '{"rope_theta": 5}'),
            self.like(device_pool=partial(mha, head_num=4, head_dim=4)),
            self.like(device_pool=partial(mha, page=2, head_dim=16)),
        )

    def test_other_content_of_an_adapter_a_draft_or_the_scales_gets_nothing(self) -> None:
        def start(flag: str, value: str, weights: bytes) -> Rank:
            return self.start(flag, value.format(self.write_model("more", weights)))

        flags = {
            "--lora-paths": "name={}",
            "--speculative-draft-model-path": "{}",
            "--quantization-param-path": "{}/model.safetensors",
        }
        self.check_apart(
            *(partial(start, *flag, w) for flag in flags.items() for w in (b"1", b"2"))
        )

    def test_another_salt_or_adapter_of_a_request_gets_nothing(self) -> None:
        rank = self.start()
        keys = (
            PROMPT,
            tokens(4, cache_salt="a"),
            tokens(4, cache_salt="b"),
            tokens(4, extra_key="a"),
        )
        for seed, key in enumerate(keys, 1):
            self.assertEqual(rank.load(key), [])
            saved = rank.save(key, seed)
            self.assertEqual((len(saved), rank.load(key)), (4, saved))

    def test_weights_that_cannot_be_identified_need_a_name(self) -> None:
        dummy = "--load-format", "dummy"
        self.check_refused('dummy: name the weights with "model_id"', self.like(*dummy))
        (self.model / "model.safetensors").unlink()
        self.check_refused('no file that ends in.*"model_id"', self.like())
        self.check_apart(
            self.like(extra={"model_id": "a"}),
            self.like(extra={"model_id": "b"}),
            self.like(*dummy, extra={"model_id": "a"}),
        )

    def test_weights_that_were_replaced_while_sglang_started_are_refused(self) -> None:
        kvshm.sglang.model._STARTED_AT = 0
        self.check_refused("has changed since the engine started", self.like())


class Ranks(Sharing):
    def test_each_rank_and_stage_has_its_own_heads(self) -> None:
        self.check_apart(
            self.like(),
            *(self.like("--tp-size", 2, rank=rank) for rank in (0, 1)),
            self.like("--tp-size", 4),
            self.like(device_pool=partial(mha, start_layer=3, end_layer=5)),
        )

    def backend_as(self, rank: Rank, **place: int) -> Any:
        """The controller reads some of a rank's place from process groups."""
        config = replace(rank.controller.storage_config, **place)
        backend = StorageBackendFactory.create_backend("dynamic", config, rank.kv)
        backend.register_mem_pool_host(rank.kv)
        self.addCleanup(backend.close)
        return backend

    def test_stages_never_share_and_context_ranks_share_only_latent_kv(self) -> None:
        for device_pool, n_shared in (mha, 0), (mla, 4):
            rank = self.start(device_pool=device_pool)
            keys, slots = rank.hashes(PROMPT), torch.arange(len(PROMPT))
            for kind, expected in ("pp", 0), ("attn_cp", n_shared):
                first, second = (
                    self.backend_as(rank, **{f"{kind}_size": 2, f"{kind}_rank": i}) for i in (0, 1)
                )
                self.assertEqual(first.batch_set_v1(keys, slots), [True] * 4)
                self.assertEqual(second.batch_exists(keys), expected)

    def test_latent_kv_is_kept_once_for_all_ranks_of_any_number(self) -> None:
        saved = self.start("--tp-size", 2, device_pool=mla).save(PROMPT)
        self.assertEqual(len(saved), 4)
        for n_ranks, index in (2, 1), (4, 3), (1, 0):
            rank = self.start("--tp-size", n_ranks, rank=index, device_pool=mla)
            self.assertEqual(rank.load(PROMPT), saved)
            rank.save(PROMPT, 2)
        self.assertEqual(kvshm.inspect_store(self.store).memory.objects, 4)

    def test_latent_kv_that_is_split_by_layer_is_refused(self) -> None:
        rank = self.start("--tp-size", 2, device_pool=mla)
        get_context().override("test", enable_dsa_cache_layer_split=True)
        with self.assertRaisesRegex(kvshm.Invalid, "saves only those of rank 0"):
            rank.backend.register_mem_pool_host(rank.kv)


def attempt(method: Any, *arguments: object) -> None:
    """Call a method of SGLang's without a model, so that it fails as a broken update does."""
    with suppress(AttributeError):
        method(SimpleNamespace(), *arguments)


def release(*tags: str) -> None:
    request = ReleaseMemoryOccupationReqInput(tags=list(tags))
    attempt(SchedulerWeightUpdaterManager.release_memory_occupation, request)


class Changes(Sharing):
    def test_after_its_weights_change_an_engine_neither_loads_nor_saves(self) -> None:
        saved, longer = self.start().save(PROMPT), tokens(8)
        for change in (
            lambda: attempt(WeightUpdater.update_weights_from_disk, "other", "auto"),
            lambda: attempt(WeightUpdater.update_weights_from_ipc, None),
            lambda: attempt(WeightUpdater.begin_weight_update),
            lambda: attempt(WeightChecker._reset_tensors, None),
            lambda: release("weights"),
            release,
        ):
            rank = self.start()
            self.assertEqual(rank.load(longer), saved)
            with self.assertLogs("kvshm", "WARNING"):
                change()
            self.assertEqual((rank.load(longer), rank.save(longer)), ([], []))

            rank.controller.reset()
            rank.controller.clear_storage_backend()
            rank.controller.detach_storage_backend()
            rank.attach()
            self.assertEqual((rank.load(longer), rank.save(longer)), ([], []))
        self.assertEqual(kvshm.inspect_store(self.store).memory.objects, 8)

    def test_updates_by_tensor_or_collective_cannot_skip_the_watched_call(self) -> None:
        manager, outside = SchedulerWeightUpdaterManager, SimpleNamespace(_session=None)
        for update in manager.update_weights_from_tensor, manager.update_weights_from_distributed:
            self.assertIn("begin_weight_update", update(outside, None).message)

    def test_a_load_that_an_update_overtakes_is_a_miss(self) -> None:
        rank = self.start()
        rank.save(PROMPT)
        load = rank.backend._load

        def load_during_update(*arguments: object) -> Any:
            attempt(WeightUpdater.begin_weight_update)
            return load(*arguments)

        rank.backend._load = load_during_update
        with self.assertLogs("kvshm", "WARNING"):
            self.assertEqual(rank.load(PROMPT), [])

    def test_what_keeps_the_weights_keeps_the_hits(self) -> None:
        rank = self.start()
        saved = rank.save(PROMPT)
        rank.controller.reset()
        release("kv_cache")
        get_context().override("test", enable_weights_cpu_backup=True)
        release("weights")
        self.write_model("model", b"not loaded")
        rank.controller.detach_storage_backend()
        rank.attach()
        self.assertEqual((len(saved), rank.load(PROMPT)), (4, saved))

    def test_a_clear_hides_the_pages_from_that_engine_alone(self) -> None:
        def start_cleared(seed: int, rank: int = 0) -> Rank:
            engine = self.start("--random-seed", seed, "--tp-size", 2, rank=rank, device_pool=mla)
            engine.controller.clear_storage_backend()
            return engine

        shared = self.start(device_pool=mla).save(PROMPT)
        rank = start_cleared(1)
        self.assertEqual(rank.load(PROMPT), [])
        own = rank.save(PROMPT, 2)
        rank.controller.clear_storage_backend()
        self.assertEqual(rank.load(PROMPT), [])

        self.assertEqual((len(shared), len(own)), (4, 4))
        self.assertEqual(start_cleared(1, rank=1).load(PROMPT), own)
        self.assertEqual(start_cleared(2).load(PROMPT), [])
        self.assertEqual(self.start(device_pool=mla).load(PROMPT), shared)

    def test_an_engine_that_was_started_with_another_back_end_is_refused(self) -> None:
        for flags in (
            ("--hicache-storage-backend", "file"),
            ("--hicache-storage-backend-extra-config", json.dumps({"module_path": "other"})),
        ):
            self.check_refused("started without it", self.like(*flags))
