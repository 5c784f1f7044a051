# SPDX-License-Identifier: Apache-2.0
"""The ways in which kvshm and vLLM both read the config.json files in tests/models.

Those files have the named models' sizes and the shape of their checkpoints' files, without most of
the fields that do not bear on the cache. They have not been compared with the checkpoints.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "models"
ABSENT = object()
N_STAGES = 5


def changed(config, changes):
    """Set each field of `changes`, or remove it if it is ABSENT. "a.b" names field b of a."""
    for path, value in changes.items():
        *parents, name = path.split(".")
        section = config
        for parent in parents:
            section = section[parent]
        if value is ABSENT:
            del section[name]
        else:
            section[name] = value
    return config


@dataclass(frozen=True)
class Case:
    folder: str
    changes: dict = field(default_factory=dict)
    n_ranks: int = 1  # all tensor-parallel
    kv_type: str = "auto"  # as for --kv-cache-dtype, or "float32" as for --dtype
    quantization: dict | None = None  # hf_quant_config.json

    def files(self):
        config = json.loads((FOLDER / self.folder / "config.json").read_text())
        others = {"hf_quant_config.json": self.quantization} if self.quantization else {}
        return {"config.json": changed(config, self.changes), **others}


def short(folder, changes=None, **options):
    """A case with few layers, which vLLM builds faster."""
    return Case(
        folder, {**SHORTENINGS.get(folder, {"num_hidden_layers": 6}), **(changes or {})}, **options
    )


def absent(*names):
    return dict.fromkeys(names, ABSENT)


SHORTENINGS = {
    "llama-4-scout": {"text_config.num_hidden_layers": 6},
    "gpt-oss-20b": {"num_hidden_layers": 6, "layer_types": ABSENT},
    "nemotron-h-8b": {"hybrid_override_pattern": "M*M-MM", "num_hidden_layers": 6},
}

# For each model, a number of ranks that splits its KV heads, if it has several, and a larger one.
# At that, ranks share a head in all but Llama 4 Scout and Gemma 3 27B, whose weights do not divide
# so far. vLLM refuses it for gpt-oss, and for Nemotron-H 8B's states.
RANKS = {
    "llama-3.1-8b": (4, 16),
    "llama-3.1-70b": (4, 16),
    "llama-4-scout": (4, 8),
    "qwen3-8b": (4, 16),
    "qwen3-30b-a3b": (2, 16),
    "qwen3-next-80b": (2, 16),
    "gpt-oss-20b": (4, 16),
    "gemma-3-1b": (2, 4),
    "gemma-3-4b": (2, 8),
    "gemma-3-27b": (4, 16),
    "deepseek-v3": (4, 16),
    "deepseek-v3.2": (4, 16),
    "nemotron-h-8b": (4, 16),
    "nemotron-3-nano-30b": (2, 8),
}

CASES = {
    f"{folder}/{n_ranks}/{kv_type}": Case(folder, n_ranks=n_ranks, kv_type=kv_type)
    for folder, (few, many) in RANKS.items()
    for n_ranks, kv_type in ((1, "auto"), (few, "fp8"), (many, "bfloat16"))
}

LLAMA = "llama-3.1-8b"
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
FP8_SCHEME = {
    "type": "float",
    "num_bits": 8,
    "dynamic": False,
    "strategy": "tensor",
    "symmetric": True,
}
COMPRESSED_TENSORS = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "config_groups": {},
        "kv_cache_scheme": FP8_SCHEME,
    }
}
MODELOPT = {
    "producer": {"name": "modelopt"},
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}

CASES |= {
    # Fields that are left to the config class
    "llama/no-kv-heads-or-dtype": short(LLAMA, absent("num_key_value_heads", "torch_dtype")),
    "llama-4/defaults": Case("llama-4-scout", {"text_config": {"num_hidden_layers": 8}}),
    "llama-4/text-only": short(
        LLAMA, {"architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text"}, n_ranks=16
    ),
    "gemma-3/defaults": Case("gemma-3-4b", {"text_config": {}}),
    "qwen3/defaults": short(
        "qwen3-8b", {"hidden_size": 1024, **absent("head_dim", "num_key_value_heads")}
    ),
    "qwen3-moe/defaults": short("qwen3-30b-a3b", absent("head_dim", "num_key_value_heads")),
    "qwen3-next/defaults": short(
        "qwen3-next-80b", absent("head_dim", "num_key_value_heads", "full_attention_interval")
    ),
    "gpt-oss/defaults": short(
        "gpt-oss-20b", absent("head_dim", "num_key_value_heads", "sliding_window")
    ),
    "nemotron-h/defaults": short(
        "nemotron-h-8b",
        {"hidden_size": 2048, **absent("num_key_value_heads", "n_groups", "conv_kernel")},
    ),
    # Which layer is of which kind
    "llama/window": short(LLAMA, {"sliding_window": 4096}),
    "llama/some-windows": short(LLAMA, {"sliding_window": 64, "layer_types": [SLIDING, FULL] * 3}),
    "llama-4/no-rope-layers": short("llama-4-scout", {"text_config.no_rope_layers": [1, 0] * 3}),
    "llama-4/no-chunks": short("llama-4-scout", {"text_config.attention_chunk_size": None}),
    "qwen3/unused-window": short("qwen3-8b", {"sliding_window": 64, "max_window_layers": 0}),
    "qwen3/window": short(
        "qwen3-8b", {"use_sliding_window": True, "sliding_window": ABSENT, "max_window_layers": 0}
    ),
    "qwen3/some-windows": short(
        "qwen3-8b", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 3}
    ),
    "qwen3-moe/window": short("qwen3-30b-a3b", {"use_sliding_window": True, "sliding_window": 64}),
    "qwen3-next/layer-types": short("qwen3-next-80b", {"layer_types": [FULL, LINEAR, LINEAR] * 2}),
    "gemma-3/pattern": short("gemma-3-1b", {"sliding_window_pattern": 2}),
    "gemma-3/layer-types": short("gemma-3-1b", {"layer_types": [FULL, SLIDING, SLIDING] * 2}),
    "nemotron-h/block-types": Case(
        "nemotron-h-8b",
        {
            "layers_block_type": ["mamba", "attention", "mlp", LINEAR, FULL],
            **absent("hybrid_override_pattern", "num_hidden_layers"),
        },
    ),
    "nemotron-h/one-group": short(
        "nemotron-h-8b", {"mamba_n_groups": 1, "mamba_d_conv": 3}, n_ranks=16
    ),
    # Element types
    "llama/float16": short(LLAMA, {"dtype": "float16"}),
    "llama/float32-checkpoint": short(LLAMA, {"torch_dtype": "float32"}),
    "llama/compressed-tensors": short(LLAMA, COMPRESSED_TENSORS),
    "llama/modelopt": short(LLAMA, quantization=MODELOPT),
    "llama/modelopt-overruled": short(LLAMA, quantization=MODELOPT, kv_type="bfloat16"),
    "deepseek-v3/compressed-tensors": short("deepseek-v3", COMPRESSED_TENSORS),
    "gemma-3/float16": short("gemma-3-1b", {"torch_dtype": "float16"}),
    "nemotron-h/float16-states": short("nemotron-h-8b", {"mamba_ssm_cache_dtype": "float16"}),
    "nemotron-h/float32": short("nemotron-h-8b", kv_type="float32"),
    # The maximum length
    "llama/linear-rope": short(LLAMA, {"rope_scaling": {"type": "linear", "factor": 1.5}}),
    "llama/other-length": short(LLAMA, {"max_sequence_length": 2048}),
    "qwen3/yarn": short("qwen3-8b", {"rope_scaling": ABSENT, "rope_parameters": YARN}),
    # Ranks that do not divide the heads
    "llama-4/16": short("llama-4-scout", n_ranks=16),
    "llama/6": short(LLAMA, {"hidden_size": 6144, "num_attention_heads": 48}, n_ranks=6),
}

# vLLM refuses these for the sizes of the vision tower's weights, which kvshm does not look at.
INDIVISIBLE_WEIGHTS = {
    "llama-4-scout/40/bfloat16": Case("llama-4-scout", n_ranks=40, kv_type="bfloat16"),
    "gemma-3-27b/32/bfloat16": Case("gemma-3-27b", n_ranks=32, kv_type="bfloat16"),
}
CASES |= INDIVISIBLE_WEIGHTS
