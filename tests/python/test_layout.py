# SPDX-License-Identifier: Apache-2.0
"""Layouts of real models, whose layers are those that tests/vllm/models.py has found in vLLM."""

import json
import unittest
from dataclasses import replace
from pathlib import Path

import kvshm

MODELS = json.loads((Path(__file__).parents[1] / "vllm/models.json").read_text())
FREE_BYTES = 60 << 30


def layer_of(spec, run_tokens, keeps_block_size):
    fields, page_bytes = spec["fields"], spec["unpadded_page_size_bytes"]
    if spec["class"] == "MambaSpec":
        align = fields.get("prefill_checkpoint_alignment") or 0
        return kvshm.Layer("mamba", page_bytes, checkpoint_align=align)

    ratio, block_tokens = fields.get("tokens_per_state", 1), fields["block_size"]
    kind, span = {
        "CircularBufferSpec": ("circular", run_tokens),
        "CrossAttentionSpec": ("cross", 1500),
        "ChunkedLocalAttentionSpec": ("chunked", fields.get("attention_chunk_size")),
        "SlidingWindowSpec": ("window", fields.get("sliding_window")),
        "SlidingWindowMLASpec": ("window", fields.get("sliding_window")),
    }.get(spec["class"], ("compressed", ratio) if ratio > 1 else ("full", 0))
    slot_bytes = page_bytes * ratio // block_tokens
    return kvshm.Layer(kind, slot_bytes, span, block_tokens=block_tokens * keeps_block_size)


def layers_of(model, keeps_block_sizes=False):
    run_tokens = max(spec["fields"].get("tokens_per_state", 1) for spec in model["specs"])
    layers = [
        layer_of(model["specs"][spec], run_tokens, keeps_block_sizes) for spec, _ in model["layers"]
    ]
    numbers = [number for _, number in model["layers"]]
    sources = [numbers.index(number) for number in model["shares"].values()]
    return layers + [replace(layers[source], source=source) for source in sources]


def lay_out(model, layers, free_bytes=(FREE_BYTES,), **options):
    pool = kvshm.Pool(max_seq_tokens=1 << 17, draft_tokens=model["drafts"])
    return kvshm.lay_out(layers, pool, free_bytes, **options)


class RealModels(unittest.TestCase):
    def test_each_wastes_under_a_tenth_and_only_deepseek_v4_needs_interleaving(self):
        for name, model in MODELS.items():
            with self.subTest(name):
                interleave = name.startswith("deepseek-v4")
                layout = lay_out(model, layers_of(model), interleave=interleave)
                self.assertLessEqual(layout.waste, 1.1)
                self.assertGreater(layout.bytes, 0.99 * FREE_BYTES)
                kvshm.Leader(layout.pool, n_ranks=0).close()

    def test_interleaving_does_so_with_the_block_sizes_of_vllms_kernels_too(self):
        for name, model in MODELS.items():
            with self.subTest(name):
                layers = layers_of(model, keeps_block_sizes=True)
                layout = lay_out(model, layers, interleave=True)
                self.assertLessEqual(layout.waste, 1.1)
                for layer, place in zip(layers, layout.places, strict=True):
                    self.assertIn(layer.block_tokens, (0, place.block_tokens))

    def test_gemmas_layers_that_share_kv_take_no_memory(self):
        model = MODELS["gemma-3n-e4b"]
        layers = layers_of(model)
        layout = lay_out(model, layers)
        self.assertEqual(layout.block_bytes, model["bytes_per_block"])
        self.assertEqual(layout.places[20:], [layout.places[n] for n in model["shares"].values()])
        with self.assertRaisesRegex(kvshm.Invalid, "layer 35: its source is no earlier layer"):
            lay_out(model, [*layers, replace(layers[0], source=99)])

    def test_pools_that_differ_only_in_the_border_of_their_stages_have_other_digests(self):
        model = MODELS["gemma-3-27b"]

        def pool_of(border, free_bytes=FREE_BYTES):
            layers = [replace(x, stage=int(i >= border)) for i, x in enumerate(layers_of(model))]
            return lay_out(model, layers, [free_bytes] * 2).pool

        self.assertEqual(pool_of(30).groups, pool_of(31).groups)
        self.assertNotEqual(pool_of(30).layout_digest, pool_of(31).layout_digest)
        self.assertEqual(pool_of(30).layout_digest, pool_of(30, 1 << 30).layout_digest)

    def test_a_stage_can_size_the_pool_without_knowing_the_others_memory(self):
        model = MODELS["gemma-3-27b"]
        layers = [replace(layer, stage=i // 40) for i, layer in enumerate(layers_of(model))]
        alone = [lay_out(model, layers, free) for free in ([1 << 30, None], [None, 1 << 30])]
        both = lay_out(model, layers, [1 << 30, 1 << 30])
        self.assertEqual(both, alone[0])
        self.assertLess(both.pool.n_blocks, alone[1].pool.n_blocks)
        self.assertLess(both.stage_bytes[1], both.stage_bytes[0])
