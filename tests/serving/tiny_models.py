# SPDX-License-Identifier: Apache-2.0
"""Write a tiny model with random weights: tiny_models.py KIND SEED FOLDER."""

import sys

import tokenizers
import torch
import transformers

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
}


def write_tokenizer(folder):
    """Token 7 is the word t7."""
    words = {f"t{token}": token for token in range(COMMON["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="t0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def main(kind, seed, folder):
    architecture, options = KINDS[kind]
    model_class = getattr(transformers, architecture)
    torch.manual_seed(int(seed))
    model_class(model_class.config_class(**COMMON | options)).save_pretrained(folder)
    write_tokenizer(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
