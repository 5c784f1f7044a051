# SPDX-License-Identifier: Apache-2.0
"""Derive a `model_id` from all that SGLang was started with and that its KV depends on."""

import hashlib
import json
import os

import psutil
import sglang
from sglang.srt.runtime_context import get_context, get_lora, get_model, get_spec

from ..errors import Invalid
from ..identity import weights_id

# Linux gives this time up to a second too early. SGLang takes longer than that to import.
_STARTED_AT: float = psutil.Process().create_time() + 1

# These read the model's folder and nothing else.
_LOAD_FORMATS = (
    "auto", "bitsandbytes", "fastsafetensors", "gguf", "instanttensor", "layered", "mistral", "pt",
    "runai_streamer", "safetensors", "sharded_state",
)  # fmt: skip

# A host pool keeps every kind of FP8 as uint8, so its element type does not replace these flags.
_FLAGS = (
    "attention_backend", "context_length", "decode_attention_backend", "dllm_algorithm",
    "dsa_decode_backend", "dsa_prefill_backend", "dtype", "enable_cp_tp_group_sharing",
    "enable_int8_mamba_checkpoint", "enable_multi_layer_eagle", "enable_page_major_kv_layout",
    "is_embedding", "json_model_override_args", "kt_max_deferred_experts_per_token", "kt_method",
    "kt_num_gpu_experts", "kv_cache_dtype", "linear_attn_backend", "linear_attn_decode_backend",
    "linear_attn_prefill_backend", "load_format", "mamba_ssm_dtype", "mm_process_config",
    "model_config_parser", "model_impl", "modelopt_quant", "prefill_attention_backend",
    "quantization", "speculative_algorithm", "speculative_draft_attention_backend",
    "speculative_draft_kv_cache_dtype", "speculative_draft_load_format",
    "speculative_draft_model_quantization",
)  # fmt: skip
_FLAGS_WITH_PATHS = (
    "decrypted_config_file", "decrypted_draft_config_file", "kt_weight_path",
    "modelopt_checkpoint_restore_path", "quantization_param_path", "uno_lora_path",
)  # fmt: skip
_VARIABLES = ("SGLANG_AITER_KV_CACHE_LAYOUT", "SGLANG_PP_LAYER_PARTITION", "SGLANG_USE_HND_KVCACHE")


def derive_model_id(stated_weights: str | None) -> str:
    """Return the id. `stated_weights` is the user's name for weights that cannot be identified."""
    model, spec, flag = get_model(), get_spec(), get_context().config_leaf
    weights = stated_weights or _identify_main_weights()
    facts = {name: flag(name) for name in _FLAGS}
    facts |= {name: _identify(flag(name)) for name in _FLAGS_WITH_PATHS if flag(name)}
    facts |= {name: os.environ.get(name) for name in _VARIABLES}
    facts["version"] = sglang.__version__
    if (draft := spec.speculative_draft_model_path) and draft != model.model_path:
        facts["draft"] = _identify(draft, spec.speculative_draft_model_revision)
    elif draft:
        facts["draft"] = spec.speculative_draft_model_revision
    # SGLang's keys know these adapters only by name and path. One that is loaded later gets a
    # random id, which no other adapter ever has.
    facts["adapters"] = {
        adapter.lora_id: _identify(adapter.lora_path) for adapter in get_lora().lora_paths or ()
    }
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    return f"{weights} under SGLang {digest}"


def _identify_main_weights() -> str:
    model, advice = get_model(), 'name the weights with "model_id" in the extra config'
    if model.load_format not in _LOAD_FORMATS:
        raise Invalid(f"cannot identify the weights of --load-format {model.load_format}: {advice}")
    if model.weight_cache_mode == "client":
        raise Invalid(f"cannot identify the weights that a weight cache daemon holds: {advice}")
    try:
        return _identify(model.model_path, model.revision)
    except Invalid as error:
        raise Invalid(f"{error} (or {advice})") from error


def _identify(path: str, revision: str | None = None) -> str:
    """SGLang has loaded the files already, so they must be as they were when it started."""
    ids = {weights_id(path, revision, unchanged_since=_STARTED_AT): None}
    # SGLang reads the configuration from the usual cache, and the weights from either.
    folder = get_model().download_dir
    if folder and os.path.isdir(os.path.join(folder, f"models--{path.replace('/', '--')}")):
        ids[weights_id(path, revision, download_dir=folder)] = None
    return " and ".join(ids)
