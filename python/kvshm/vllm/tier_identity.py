# SPDX-License-Identifier: Apache-2.0
"""Name all that the bytes under one of vLLM's offloading keys depend on.

The key itself covers the tokens, the salt and the media. Too much in an identity only keeps two
servers from sharing, and too little gives one of them wrong KV.
"""

import secrets

from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.config.utils import hash_factors, normalize_value
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..errors import Invalid
from ..identity import weights_id
from . import VERSION

_log = init_logger(f"vllm.{__name__}")

# These read the model's folder and nothing else. Plug-ins provide bitsandbytes and gguf.
_LOAD_FORMATS = (
    "auto", "bitsandbytes", "fastsafetensors", "gguf", "hf", "instanttensor", "mistral", "npcache",
    "pt", "runai_streamer", "runai_streamer_sharded", "safetensors", "sharded_state",
)  # fmt: skip
_MODEL_SETTINGS = (
    "hf_config",  # with --hf-overrides applied
    "dtype",
    "quantization",
    "quantization_config",
    "max_model_len",  # LongRoPE picks its factors by it
    "disable_sliding_window",
    "model_impl",
    "model_class_overrides",
    "code_revision",
    "runner_type",
    "convert_type",
)
_MEDIA_SETTINGS = (
    "media_io_kwargs",
    "mm_processor_kwargs",
    "mm_encoder_attn_dtype",
    "video_pruning_rate",
    "video_pruning_method",
)
_PARALLEL_SETTINGS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
    "decode_context_parallel_size",
    "cp_kv_cache_interleave_size",
)


def kv_identity(config: VllmConfig, cache: KVCacheConfig, model_id: str | None = None) -> str:
    """Return a digest that is equal for two servers only if they can use each other's KV.

    Args:
        config: The server's configuration.
        cache: Its cache groups and tensors.
        model_id: Names the weights, the drafter's included. The default is to derive that.

    Raises:
        Invalid: The weights cannot be identified, or the block hashes differ between processes.
    """
    models = [config.model_config]
    drafts = config.speculative_config
    if drafts and drafts.draft_model_config not in (None, config.model_config):
        models.append(drafts.draft_model_config)
    facts = {
        "vllm": VERSION,
        "weights": model_id or _weights(config, models),
        "load_format": config.load_config.load_format,
        "models": [_settings(model, _MODEL_SETTINGS) for model in models],
        "media": _settings(config.model_config.multimodal_config, _MEDIA_SETTINGS),
        "drafts": _settings(drafts, ("method", "num_speculative_tokens")),
        "parallel": _settings(config.parallel_config, _PARALLEL_SETTINGS),
        "stages": envs.VLLM_PP_LAYER_PARTITION,
        "layout": _layout(config, cache),
        "hashes": _hashes(config),
    }
    _log.debug("kvshm: the identity is a digest of %s", facts)
    return str(hash_factors(facts))


def _settings(config: object, names: tuple[str, ...]) -> object:
    return config and [normalize_value(getattr(config, name)) for name in names]


def _weights(config: VllmConfig, models: list[ModelConfig]) -> list[str]:
    drafter_load = config.speculative_config and config.speculative_config.draft_load_config
    loads = config.load_config, drafter_load or config.load_config
    if any(load.load_format == "dummy" for load in loads):
        _log.warning("kvshm: dummy weights have no identity, so this server shares no KV")
        return [secrets.token_hex()]
    # vLLM has loaded the files already. Its instance id is the time at which it read its options.
    started = int(config.instance_id) / 1e9
    try:
        return [_identify(*each, started) for each in zip(models, loads, strict=False)]
    except Invalid as error:
        raise Invalid(f'{error}; name them with "model_id" in the entry of StoreTier') from error


def _identify(model: ModelConfig, load: LoadConfig, started: float) -> str:
    if load.load_format not in _LOAD_FORMATS:
        raise Invalid(f"cannot identify the weights of --load-format {load.load_format}")
    files = weights_id(
        model.model_weights or model.model,
        model.revision,
        download_dir=load.download_dir,
        unchanged_since=started,
    )
    # A sharded checkpoint is those files of its folder that match the pattern.
    pattern = load.model_loader_extra_config.get("pattern")
    return f"{files} {pattern}" if pattern else files


def _layout(config: VllmConfig, cache: KVCacheConfig) -> list[object]:
    """Return what decides where a number lies in a chunk, which the pool's size does not."""
    offloading = build_offloading_config(config, cache)
    return [
        config.cache_config.compute_hash(),
        repr(cache.kv_cache_groups),
        [(tensor.layers, tensor.block_stride) for tensor in cache.kv_cache_tensors],
        repr(offloading.cache),
        offloading.replicated_layout,
        offloading.canonical_layout,
        config.use_v2_model_runner,
        # Each attention backend packs a page in its own way, and the device picks the default.
        config.attention_config.compute_hash(),
        current_platform.device_type,
        current_platform.get_device_capability(),
    ]


def _hashes(config: VllmConfig) -> list[str]:
    algorithm = config.cache_config.prefix_caching_hash_algo
    function = get_hash_fn_by_name(algorithm)
    seed = resolve_none_hash_seed(function)
    if seed != resolve_none_hash_seed(function):
        raise Invalid(
            f"vLLM seeds {algorithm} at random, so no other server could find this one's KV:"
            " use --prefix-caching-hash-algo sha256, or give all servers one PYTHONHASHSEED"
        )
    return [algorithm, seed]
