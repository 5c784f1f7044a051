# SPDX-License-Identifier: Apache-2.0
"""Write a tiny model with random weights: tiny_models.py KIND SEED FOLDER.

With "-guessable" after its kind, a model writes mostly three tokens, so that some drafts are right.
"""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load, save

COMMON = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    # With the usual 0.02, the output hardly depends on the context, and wrong KV would not show.
    "initializer_range": 0.1,
}
KINDS = {
    "full": ("LlamaForCausalLM", {}),
    "window": (
        "Gemma3ForCausalLM",
        {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 64,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
        },
    ),
    "state": (
        "Lfm2ForCausalLM",
        {
            "num_hidden_layers": 4,
            "layer_types": ["conv", "full_attention"] * 2,
            "conv_dim": 128,
            "block_dim": 128,
            "tie_word_embeddings": True,
        },
    ),
    "mamba2": (
        "NemotronHForCausalLM",
        {
            "num_hidden_layers": 4,
            "hybrid_override_pattern": "M*M*",
            "head_dim": 32,
            "mamba_num_heads": 4,
            "mamba_head_dim": 32,
            "ssm_state_size": 16,
            "n_groups": 2,
            "chunk_size": 64,
        },
    ),
    "embedding": ("BertModel", {}),
    # These two are converted below. "eagle" drafts for "full" or "window", and "mtp" for itself.
    "eagle": ("LlamaForCausalLM", {"num_hidden_layers": 1}),
    "mtp": ("Qwen2ForCausalLM", {"num_hidden_layers": 3}),
}


def write_tokenizer(folder):
    """Token 7 is the word t7."""
    words = {f"t{token}": token for token in range(COMMON["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="t0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def to_eagle(weights, config):
    """EAGLE shares its target's embedding and head, and has no first or last norm."""
    layer = {
        name.removeprefix("model."): weight
        for name, weight in weights.items()
        if ".layers." in name and "input_layernorm" not in name
    }
    return layer | {"fc.weight": random_projection()}


def to_mtp(weights, config):
    """MiMo is Qwen2 with a layer that drafts. Here the last layer becomes that one."""
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    config["num_hidden_layers"] -= 1
    config["layer_types"].pop()
    last, drafter = f"model.layers.{config['num_hidden_layers']}.", "model.mtp_layers.0."
    weights = {name.replace(last, drafter): weight for name, weight in weights.items()}
    for norm in ("token", "hidden", "final"):
        weights[f"{drafter}{norm}_layernorm.weight"] = torch.ones(COMMON["hidden_size"])
    return weights | {f"{drafter}input_proj.weight": random_projection()}


def random_projection():
    width = COMMON["hidden_size"]
    return torch.randn(width, 2 * width) * COMMON["initializer_range"]


def rewrite(folder, convert):
    weights, config_path = Path(folder, "model.safetensors"), Path(folder, "config.json")
    config = json.loads(config_path.read_text())
    weights.write_bytes(save(convert(load(weights.read_bytes()), config)))
    config_path.write_text(json.dumps(config))


def main(kind, seed, folder):
    kind, _, variant = kind.partition("-")
    architecture, options = KINDS[kind]
    model_class = getattr(transformers, architecture)
    torch.manual_seed(int(seed))
    model = model_class(model_class.config_class(**COMMON | options))
    if variant == "guessable":
        head = model.lm_head.weight.data
        head[:3] -= head[:3].mean(0)  # So one of their logits is positive.
        head[3:] /= 100
    model.save_pretrained(folder)
    if convert := {"eagle": to_eagle, "mtp": to_mtp}.get(kind):
        rewrite(folder, convert)
    write_tokenizer(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
