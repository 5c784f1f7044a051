# SPDX-License-Identifier: Apache-2.0
"""read_model against what vLLM derives from the same files. See tests/vllm/model_caches.py."""

import json
import runpy
import tempfile
import unittest
from collections import Counter
from pathlib import Path

import kvshm

TESTS = Path(__file__).parents[1]
MODEL_CASES = runpy.run_path(str(TESTS / "vllm/model_cases.py"))
CASES, N_STAGES = MODEL_CASES["CASES"], MODEL_CASES["N_STAGES"]
CACHES = json.loads((TESTS / "vllm/model_caches.json").read_text())
ACCEPTED = {name: CACHES[name] for name in CASES if "refused" not in CACHES[name]}
KV_TYPES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
    "fp8_ds_mla": "fp8",
}


def read(name, n_stages=1, **options):
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        for file, content in case.files().items():
            Path(folder, file).write_text(json.dumps(content))
        n_ranks = case.n_ranks * n_stages
        return kvshm.read_model(
            folder, n_ranks=n_ranks, n_stages=n_stages, kv_type=case.kv_type, **options
        )


class AsInVllm(unittest.TestCase):
    def test_each_layer_has_the_same_kind_span_and_bytes(self):
        for name, cache in ACCEPTED.items():
            with self.subTest(name):
                model = read(name)
                theirs = [
                    (*sort, number) for *sort, numbers in cache["layers"] for number in numbers
                ]
                ours = [
                    (layer.kind, layer.span_tokens, layer.bytes, number)
                    for layer, number in zip(model.layers, model.layer_numbers, strict=True)
                ]
                self.assertEqual(sorted(ours), sorted(theirs))
                state_bytes = sum(n for kind, _, n, _ in theirs if kind == "mamba")
                self.assertEqual(model.state_bytes, state_bytes)
                self.assertEqual(model.token_bytes, sum(n for _, _, n, _ in theirs) - state_bytes)
                self.assertEqual(model.kv_type, KV_TYPES[cache["kv_type"].removeprefix("torch.")])
                self.assertEqual(model.max_seq_tokens, cache["max_seq_tokens"])

    def test_the_groups_and_the_blocks_are_the_same(self):
        for name, cache in ACCEPTED.items():
            with self.subTest(name):
                layout = read(name, kv_bytes=cache["free_bytes"]).layout
                n_layers = Counter(place.group for place in layout.places)
                groups = [
                    [group.kind, group.span_tokens, n_layers[g], group.block_tokens]
                    for g, group in enumerate(layout.pool.groups)
                ]
                self.assertEqual(sorted(groups), sorted(cache["groups"]))
                self.assertEqual(layout.block_bytes, cache["block_bytes"])
                self.assertEqual(layout.pool.n_blocks, cache["n_blocks"])

    def test_a_pipelines_stages_have_the_same_layers(self):
        for name in (f"{folder}/1/auto" for folder in MODEL_CASES["RANKS"]):
            with self.subTest(name):
                model = read(name, N_STAGES)
                starts = CACHES[name]["stages"]
                stages = [sum(start <= n for start in starts) - 1 for n in model.layer_numbers]
                self.assertEqual([layer.stage for layer in model.layers], stages)

    def test_what_vllm_refuses_is_refused_unless_only_the_weights_are_at_fault(self):
        for name in MODEL_CASES["INDIVISIBLE_WEIGHTS"]:
            self.assertIn("is not divisible", CACHES[name]["refused"])
            read(name)
        for name in CASES.keys() - ACCEPTED.keys() - MODEL_CASES["INDIVISIBLE_WEIGHTS"].keys():
            with self.subTest(name), self.assertRaisesRegex(kvshm.Invalid, "divide|all layers"):
                read(name)


class Results(unittest.TestCase):
    def test_the_layers_lay_out_as_the_model_does_and_a_leader_takes_the_pool(self):
        path = TESTS / "models/deepseek-v3.2/config.json"
        self.assertIsNone(kvshm.read_model(path).layout)
        pool = kvshm.Pool(max_seq_tokens=0, max_seqs=4)
        model = kvshm.read_model(path, n_ranks=8, kv_bytes=1 << 30, pool=pool)
        pool = kvshm.Pool(max_seq_tokens=163840, block_tokens=64, max_seqs=4)
        self.assertEqual(model.type, "deepseek_v32")
        self.assertEqual(model.layout, kvshm.lay_out(model.layers, pool, [1 << 30]))
        kvshm.Leader(model.layout.pool, n_ranks=0).close()
