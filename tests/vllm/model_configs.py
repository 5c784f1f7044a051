# SPDX-License-Identifier: Apache-2.0
"""The models whose cache specs models.py records.

Each config.json leaves to the model's config class whatever its defaults get right. Layer counts,
head counts and sizes are those of the named model, but have not been compared with its checkpoint.
Vocabularies, MLPs and expert counts do not shape the cache, so some are shrunk.
"""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Model:
    config: dict
    options: dict = field(default_factory=dict)  # vLLM's engine arguments
    speculation: dict | None = None  # vLLM's speculative_config
    drafter: dict | None = None  # the config.json of a separate draft model
    token: str | None = None  # a token that the model's constructor looks up
    files: dict = field(default_factory=dict)  # other JSON files in its folder, by name


def config(architecture, model_type, **fields):
    return {"architectures": [architecture], "model_type": model_type, **fields}


def sizes(layers, hidden, heads, kv_heads, head_dim):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
    }


def yarn(factor, original):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}


def mtp(name, drafts):
    speculation = {"method": "mtp", "num_speculative_tokens": drafts}
    return replace(MODELS[name], speculation=speculation)


FP8_WEIGHTS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}
TEXT_ONLY = {"language_model_only": True}
STEP_5_LAYERS = (["sliding_attention"] * 3 + ["full_attention"]) * 23 + ["sliding_attention"] * 3

MODELS = {
    "nemotron-h-8b": Model(
        config(
            "NemotronHForCausalLM",
            "nemotron_h",
            hybrid_override_pattern="M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
            max_position_embeddings=8192,
        ),
        {"max_model_len": 8192},
    ),
    # vLLM turns prefix caching off for this one by default.
    "mamba-codestral-7b": Model(config("Mamba2ForCausalLM", "mamba2")),
    "qwen3-next-80b": Model(config("Qwen3NextForCausalLM", "qwen3_next", num_experts=16)),
    "deepseek-v3.2": Model(
        config(
            "DeepseekV32ForCausalLM",
            "deepseek_v32",
            index_topk=2048,
            index_n_heads=64,
            index_head_dim=128,
            max_position_embeddings=163840,
            rope_scaling=yarn(40, 4096),
            quantization_config=FP8_WEIGHTS,
        ),
        {"kv_cache_dtype": "fp8"},
    ),
    "deepseek-v4-flash": Model(
        config(
            "DeepseekV4ForCausalLM",
            "deepseek_v4",
            compress_ratios=[0, 0] + [4, 128] * 20 + [4, 0],
            rope_scaling=yarn(16, 65536),
            n_routed_experts=16,
            quantization_config=FP8_WEIGHTS,
        ),
        {"kv_cache_dtype": "fp8"},
    ),
    "deepseek-v4.1-flash": Model(
        config(
            "DeepseekV41ForCausalLM",
            "deepseek_v41",
            quantization_config=FP8_WEIGHTS,
            text_config={
                **sizes(40, 5120, 64, 1, 512),
                "sliding_window": 128,
                "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20,
                "kv_source_layer_ids": [2, 8, 14, 20],
                "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
                "index_n_heads": 32,
                "index_head_dim": 128,
                "index_topk": 512,
                "qk_rope_head_dim": 64,
                "q_lora_rank": 1280,
                "o_lora_rank": 1024,
                "o_groups": 8,
                "max_position_embeddings": 1048576,
                "rope_scaling": yarn(16, 65536),
                # The config class has no defaults. None of the rest affects the cache.
                "rope_theta": 10000,
                "compress_rope_theta": 160000,
                "vocab_size": 1024,
                "hidden_act": "silu",
                "rms_norm_eps": 1e-6,
                "moe_intermediate_size": 256,
                "n_routed_experts": 16,
                "n_shared_experts": 1,
                "num_experts_per_tok": 6,
                "norm_topk_prob": True,
                "swiglu_limit": 10.0,
                "hc_mult": 4,
                "hc_sinkhorn_iters": 20,
                "hc_eps": 1e-6,
            },
        ),
        {"kv_cache_dtype": "fp8", **TEXT_ONLY},
    ),
    "glm-5.3-flash": Model(
        config(
            "Glm5NextForConditionalGeneration",
            "glm5_next",
            text_config={
                "index_kpool": 4,
                "n_routed_experts": 16,
                "num_nextn_predict_layers": 1,
                "mhc": True,
                "mla_use_nope": True,
                "indexer_rope_interleave": True,
                "scoring_func": "sigmoid",
                "topk_method": "noaux_tc",
            },
        ),
        TEXT_ONLY,
    ),
    "qwen4-exp": Model(
        config(
            "Qwen4ExpForConditionalGeneration",
            "qwen4_exp",
            text_config={
                **sizes(48, 2560, 24, 2, 256),
                "linear_num_value_heads": 48,
                "indexer_n_heads": 4,
                "indexer_kv_heads": 1,
                "indexer_head_dim": 128,
                "indexer_budget": 2048,
                "indexer_compress_ratio": 4,
                "ple_layer_ids": [2],
                "ngram_vocab_size_base": 1000,
                "eos_token_id": 1,
                "output_gate_type": "sigmoid",
                "num_experts": 16,
                "mtp_num_hidden_layers": 1,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 1e7,
                    "partial_rotary_factor": 0.25,
                    "mrope_section": [11, 11, 10],
                    "mrope_interleaved": True,
                },
            },
        ),
        {"engram_config": {"cpu_offload": False}, **TEXT_ONLY},
    ),
    "step-5": Model(
        config(
            "Step5ForCausalLM",
            "step5",
            num_hidden_layers=92,
            num_nextn_predict_layers=3,
            hidden_size=4096,
            num_attention_heads=64,
            num_attention_groups=4,
            head_dim=192,
            layer_types=STEP_5_LAYERS,
            partial_rotary_factors=[1 / 3 if t == "full_attention" else 1 for t in STEP_5_LAYERS],
            sliding_window=512,
            sparse_config={"enabled": True},
            use_head_wise_attn_gate=True,
            max_seq_len=1048576,
            use_moe_router_bias=True,
            need_fp32_gate=True,
        )
    ),
    "gemma-3n-e4b": Model(
        config("Gemma3nForCausalLM", "gemma3n_text", activation_sparsity_pattern=[0.0] * 35)
    ),
    "gemma-4-e2b": Model(
        config(
            "Gemma4ForCausalLM",
            "gemma4_text",
            **sizes(35, 1536, 8, 1, 256),
            layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
            num_kv_shared_layers=20,
        )
    ),
    "gpt-oss-120b-fp8": Model(
        config("GptOssForCausalLM", "gpt_oss", num_local_experts=8), {"kv_cache_dtype": "fp8"}
    ),
    "gemma-3-27b": Model(
        config(
            "Gemma3ForCausalLM", "gemma3_text", **sizes(62, 5376, 32, 16, 128), sliding_window=1024
        )
    ),
    "llama-4-scout": Model(config("Llama4ForCausalLM", "llama4_text")),
    # vLLM turns prefix caching off for this one by default.
    "whisper-large-v3": Model(
        config(
            "WhisperForConditionalGeneration",
            "whisper",
            d_model=1280,
            encoder_layers=32,
            decoder_layers=32,
            encoder_attention_heads=20,
            decoder_attention_heads=20,
            num_mel_bins=128,
        ),
        {"max_model_len": 448},
    ),
    "unlimited-ocr": Model(
        config(
            "UnlimitedOCRForCausalLM",
            "unlimited-ocr",
            language_config={
                **sizes(12, 1280, 10, 10, 128),
                "use_mla": False,
                "n_group": 1,
                "topk_group": 1,
                "num_experts_per_tok": 6,
                "qk_nope_head_dim": 0,
                "qk_rope_head_dim": 0,
                "v_head_dim": 0,
                "max_position_embeddings": 32768,
            },
        ),
        TEXT_ONLY,
        token="<image>",
    ),
}

MODELS |= {
    "qwen3-next-80b+drafts": mtp("qwen3-next-80b", 2),
    "deepseek-v4-flash+drafts": mtp("deepseek-v4-flash", 2),
    "glm-5.3-flash+drafts": mtp("glm-5.3-flash", 3),
    "step-5+drafts": mtp("step-5", 3),
    "gpt-oss-120b-fp8+drafts": replace(
        MODELS["gpt-oss-120b-fp8"],
        speculation={"method": "eagle3", "num_speculative_tokens": 3, "kv_cache_dtype": "bfloat16"},
        drafter=config(
            "LlamaForCausalLMEagle3",
            "llama",
            **sizes(1, 2880, 64, 8, 64),
            vocab_size=201088,
            max_position_embeddings=131072,
        ),
    ),
}
