# SPDX-License-Identifier: Apache-2.0
"""Derive the KV-cache specs of real models from vLLM's own model code, with no GPU or download.

Each model of model_configs.py is constructed on the meta device, on a platform that claims to be
an H100. vLLM's engine code then plans its cache. Only hardware probes and compiled libraries are
replaced. For each model, models.json holds:

  specs    the distinct specs that the layers return, before their pages are unified
  layers   for each cache layer: its index into specs and the number of its transformer layer;
           a drafter's layers are numbered after the target's
  shares   the layers that have no cache, each with the layer whose KV it reads
  groups   the cache groups as the scheduler gets them; a group whose layers differ has the spec
           of its first layer
"""

import argparse
import json
import os
import re
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

from model_configs import MODELS

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton although it has no driver
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # or importing it compiles kernels in the background
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "",
}
COMPILED = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "_flashmla_C",
    "_flashmla_extension_C",
    "_flashkda_C",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    shared_memory_per_block_optin=227 << 10,
    is_integrated=False,
)
CACHE_BYTES = 64 << 30


def pretend_hopper():
    """Make vLLM choose what it would on an H100. This must precede any other import of vLLM."""
    import torch

    for name in COMPILED:
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    torch.cuda.get_device_properties = lambda device=None: H100
    torch.cuda.get_device_capability = lambda device=None: (H100.major, H100.minor)
    torch.cuda.get_device_name = lambda device=None: H100.name
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Hopper(NonNvmlCudaPlatform):
        device_count = classmethod(lambda cls: 256)
        is_pin_memory_available = classmethod(lambda cls: False)

    vllm.platforms.current_platform = Hopper()

    # Layers look their kernels up when constructed, and ask which ones the GPU supports.
    import vllm._custom_ops

    class Kernels(type(torch.ops._C)):
        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock(return_value="fp4" not in name)

    torch.ops._C.__class__ = Kernels
    torch.ops._flashkda_C.get_workspace_size = lambda *args: 1

    # Otherwise the choice of kernels would depend on whether a CUDA compiler is installed.
    import vllm.utils.flashinfer

    vllm.utils.flashinfer.has_flashinfer_cubin = lambda: True

    # The registry would inspect each model in a new interpreter, which has none of the above.
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()

    # Imported here, these are shared by the processes of all models.
    import vllm.engine.arg_utils
    import vllm.model_executor.models.llama
    import vllm.v1.attention.backends.flashinfer
    import vllm.v1.engine.core
    import vllm.v1.worker.gpu.attn_utils


def without_device():
    """Return a context in which tensors meant for the GPU are made on the meta device."""
    import torch

    def redirect(value):
        is_device = isinstance(value, str | torch.device)
        return "meta" if is_device and str(value).startswith("cuda") else value

    class Redirect(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = {name: redirect(value) for name, value in (kwargs or {}).items()}
            kwargs.pop("pin_memory", None)
            if isinstance(kwargs.get("device"), int):
                kwargs["device"] = "meta"
            return function(*map(redirect, args), **kwargs)

    return Redirect()


def write_config(directory, config):
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def configure(model, directory):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    speculation = model.speculation and dict(model.speculation)
    if model.drafter:
        speculation["model"] = write_config(directory / "drafter", model.drafter)
    target = write_config(directory / "target", model.config)
    for name, content in model.files.items():
        Path(target, name).write_text(json.dumps(content))
    if model.token:
        tokenizer = Tokenizer(WordLevel({model.token: 0}, model.token))
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(target)
    return EngineArgs(
        model=target,
        load_format="dummy",
        skip_tokenizer_init=not model.token,
        enforce_eager=True,
        enable_prefix_caching=True,
        speculative_config=speculation,
        **{"dtype": "bfloat16", "max_model_len": 32768, **model.options},
    ).create_engine_config(UsageContext.OPENAI_API_SERVER)


def construct(config, directory):
    """Construct the model and its drafter. Return their cache layers by name."""
    import torch
    from vllm import distributed
    from vllm.config import get_layers_from_vllm_config
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    distributed.init_distributed_environment(1, 0, f"file://{directory}/store", 0, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    # Layers take their share of the heads from this number. Nothing is sent, so no peer is needed.
    distributed.get_tp_group().world_size = config.parallel_config.tensor_parallel_size
    init_workspace_manager(torch.device("meta"))
    torch.cuda.Stream = torch.cuda.Event = torch.Event = MagicMock
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), without_device():
        initialize_model(config)
        target = get_layers_from_vllm_config(config, AttentionLayerBase)
        if speculation := config.speculative_config:
            draft_config = speculation.apply_draft_overrides(config)
            initialize_model(draft_config, model_config=speculation.draft_model_config)
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)
    for name in layers.keys() - target.keys():
        layers[name].is_draft_layer = True
    return layers


def plan(config, specs):
    """Run the engine's cache planning. Return the scheduler's config and the worker's."""
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.worker_base import WorkerBase

    layouts = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
    engine = MagicMock()
    executor = engine.model_executor
    executor.get_kv_cache_specs.return_value = [dict(specs)]
    executor.get_supported_kv_cache_layouts.return_value = [layouts]
    executor.determine_available_memory.return_value = [CACHE_BYTES]
    for_scheduler = EngineCore._initialize_kv_caches(engine, config)
    (for_worker,) = executor.initialize_from_config.call_args.args[0]
    return for_scheduler, for_worker


def describe(config, layers, specs):
    from vllm.v1.core.kv_cache_planning import _pool_bytes_per_block
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
    from vllm.v1.kv_cache_interface import iter_layer_specs

    from model_specs import decode, encode

    def checked(spec):
        encoded = json.loads(json.dumps(encode(spec)))
        assert decode(encoded) == spec and encode(decode(encoded)) == encoded, spec
        return encoded

    def number(name):
        index = int(re.search(r"\.(\d+)(\.|$)", name)[1])
        n_target = config.model_config.get_total_num_hidden_layers()
        return index + n_target if layers[name].is_draft_layer and index < n_target else index

    encoded = {name: checked(spec) for name, spec in specs.items()}
    distinct = list({json.dumps(spec): spec for spec in encoded.values()}.values())
    for_scheduler, for_worker = plan(config, specs)
    scheduler_block_size, hash_block_size = resolve_kv_cache_block_sizes(for_scheduler, config)
    bytes_per_block = _pool_bytes_per_block(config, for_worker.kv_cache_groups)
    assert for_worker.num_blocks == CACHE_BYTES // bytes_per_block
    groups = zip(for_scheduler.kv_cache_groups, for_worker.kv_cache_groups, strict=True)
    return {
        "built": "model",
        "drafts": config.num_speculative_tokens,
        "peek_tokens": config.num_prefill_lookahead_tokens,
        "scheduler_block_size": scheduler_block_size,
        "hash_block_size": hash_block_size,
        "bytes_per_block": bytes_per_block,
        "specs": distinct,
        "layers": [[distinct.index(spec), number(name)] for name, spec in encoded.items()],
        "shares": {
            str(number(name)): number(source)
            for name, layer in layers.items()
            if (source := getattr(layer, "kv_sharing_target_layer_name", None))
        },
        "groups": [
            {
                "spec": checked(group.kv_cache_spec),
                "n_layers": len(group.layer_names),
                "is_eagle_group": group.is_eagle_group,
                "tokens_per_state": sorted(
                    {spec.tokens_per_state for spec in iter_layer_specs(whole.kv_cache_spec)}
                ),
            }
            for group, whole in groups
        ],
    }


def build(model):
    """Return vLLM's configuration of the model, and by name its cache layers and their specs."""
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec

    with tempfile.TemporaryDirectory() as directory:
        config = configure(model, Path(directory))
        with set_current_vllm_config(config):
            layers = construct(config, directory)
        current_platform.update_block_size_for_backend(config)
        return config, layers, get_kv_cache_spec(config)


def derive(name):
    return describe(*build(MODELS[name]))


def try_derive(derive, name):
    """Report a failure here, since not every exception can be sent to the parent process."""
    try:
        return derive(name)
    except Exception:
        print(f"{name}: cannot be derived\n{traceback.format_exc()}", file=sys.stderr)
        return None


def derive_all(derive, names):
    """Derive each model in its own process, since vLLM keeps global state. Omit any that fail."""
    models = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(ENVIRONMENT, VLLM_CACHE_ROOT=cache)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        pretend_hopper()
        for name in names:
            with ProcessPoolExecutor(1, get_context("fork")) as pool:
                if model := pool.submit(try_derive, derive, name).result():
                    models[name] = model
    return models


def render(models):
    """Format as JSON with one spec or group a line."""

    def compact(value):
        return json.dumps(value, separators=(",", ":"))

    def member(key, value):
        if key in ("specs", "groups"):
            return f' "{key}":[\n  ' + ",\n  ".join(map(compact, value)) + "]"
        return f' "{key}":{compact(value)}'

    entries = (
        f'"{name}":{{\n' + ",\n".join(member(*item) for item in model.items()) + "}"
        for name, model in models.items()
    )
    return "{\n" + ",\n".join(entries) + "\n}\n"


def main(doc, known, derive, render):
    """Record or check what derive(name) gives for the known names."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--record", type=Path, metavar="FILE", help="write the specs to FILE")
    action.add_argument("--check", type=Path, metavar="FILE", help="fail if FILE differs")
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these models")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"unknown models {unknown}; choose from {list(known)}")
    names = args.names or list(known)

    if args.record:
        recorded = json.loads(args.record.read_text()) if args.record.exists() else {}
        derived = derive_all(derive, names)
        recorded |= derived
        args.record.write_text(render({n: recorded[n] for n in known if n in recorded}))
        return int(any(name not in derived for name in names))

    recorded = json.loads(args.check.read_text())
    derived = derive_all(derive, names)
    faults = [f"{name}: no such model" for name in recorded if name not in known]
    for name, model in derived.items():
        old = recorded.get(name, {})
        if keys := [key for key in model | old if model.get(key) != old.get(key)]:
            faults.append(f"{name}: {args.check} differs from vLLM in {', '.join(keys)}")
    if faults or any(name not in derived for name in names):
        return "\n".join(faults) or 1
    print(f"{len(derived)} models have the recorded cache specs")
    return 0


if __name__ == "__main__":
    sys.exit(main(__doc__, MODELS, derive, render))
