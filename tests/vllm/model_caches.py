# SPDX-License-Identifier: Apache-2.0
"""Record the cache that vLLM derives from each config.json of model_cases.py.

It builds the models as models.py does, but leaves the element type and the maximum length to vLLM.
tests/python/test_model.py compares kvshm.read_model with the result. For each case,
model_caches.json holds either `refused`, which is vLLM's reason, or:

  layers   for each sort of cache layer: its kind, its span, its bytes for a token or for a state,
           and the numbers of the transformer layers that have one
  groups   for each cache group: its kind, its span, its number of layers and its block size
  stages   the first transformer layer of each stage, in a pipeline of N_STAGES
"""

import json
import re
import sys
import traceback
from pathlib import Path

import models
from model_cases import CASES, N_STAGES
from model_configs import TEXT_ONLY, Model

KINDS = {
    "FullAttentionSpec": ("full", None),
    "MLAAttentionSpec": ("full", None),
    "SlidingWindowSpec": ("window", "sliding_window"),
    "ChunkedLocalAttentionSpec": ("chunked", "attention_chunk_size"),
    "MambaSpec": ("mamba", None),
}


def kind_and_span(spec):
    kind, span_field = KINDS[type(spec).__name__]
    return kind, getattr(spec, span_field) if span_field else 0


def bytes_of(spec):
    if kind_and_span(spec)[0] == "mamba":
        return spec.real_page_size_bytes
    return spec.unpadded_page_size_bytes // spec.block_size


def describe(config, specs):
    from vllm.distributed.utils import get_pp_indices
    from vllm.v1.core.kv_cache_planning import _pool_bytes_per_block

    max_seq_tokens = config.model_config.max_model_len
    kv_type = config.cache_config.cache_dtype
    n_layers = config.model_config.get_total_num_hidden_layers()
    sorts = {}
    for name, spec in specs.items():
        number = int(re.search(r"\.(\d+)\.", name)[1])
        sorts.setdefault((*kind_and_span(spec), bytes_of(spec)), []).append(number)
    # vLLM refuses a cache that cannot hold the longest sequence, which for Llama 4 takes 483 GiB.
    config.model_config.max_model_len = min(max_seq_tokens, 1 << 17)
    for_scheduler, for_worker = models.plan(config, specs)
    return {
        "kv_type": str(config.model_config.dtype) if kv_type == "auto" else kv_type,
        "max_seq_tokens": max_seq_tokens,
        "free_bytes": models.CACHE_BYTES,
        "n_blocks": for_worker.num_blocks,
        "block_bytes": _pool_bytes_per_block(config, for_worker.kv_cache_groups),
        "stages": [get_pp_indices(n_layers, stage, N_STAGES)[0] for stage in range(N_STAGES)],
        "groups": [
            [*kind_and_span(g.kv_cache_spec), len(g.layer_names), g.kv_cache_spec.block_size]
            for g in for_scheduler.kv_cache_groups
        ],
        "layers": [[*sort, numbers] for sort, numbers in sorts.items()],
    }


def derive(name):
    case = CASES[name]
    files = case.files()
    is_float32 = case.kv_type == "float32"
    options = {
        "dtype": "float32" if is_float32 else "auto",
        "max_model_len": None,
        "kv_cache_dtype": "auto" if is_float32 else case.kv_type,
        "tensor_parallel_size": case.n_ranks,
        **TEXT_ONLY,
    }
    try:
        config, _, specs = models.build(Model(files.pop("config.json"), options, files=files))
    except (AssertionError, ValueError, ZeroDivisionError) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        reason = str(error).splitlines()[:2] or [place.line]
        return {"refused": f"{Path(place.filename).name}: {' '.join(reason)[:120]}"}
    return json.loads(json.dumps(describe(config, specs)))


def render(caches):
    """Format as JSON with one case a line."""
    lines = (f'"{name}":{json.dumps(c, separators=(",", ":"))}' for name, c in caches.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    sys.exit(models.main(__doc__, CASES, derive, render))
