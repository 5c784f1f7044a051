# SPDX-License-Identifier: Apache-2.0
"""Read the KV-cache specs of real models, which models.py records in models.json."""

import json

import torch
from vllm.v1 import kv_cache_interface as interface

ENUMS = {
    "kv_quant_mode": interface.KVQuantMode,
    "cache_role": interface.SparseCacheRole,
    "mamba_type": interface.MambaAttentionBackendEnum,
}


def encode_field(name, value):
    if isinstance(value, tuple | list):
        return [encode_field(name, item) for item in value]
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if name == "block_stride_alignment" and not isinstance(value, int):
        return {"multiple_of": value.base}
    return value.name if name in ENUMS else value


def decode_field(name, value):
    if isinstance(value, list):
        return tuple(decode_field(name, item) for item in value)
    if name in ("dtype", "dtypes"):
        return getattr(torch, value)
    if name == "block_stride_alignment" and isinstance(value, dict):
        from vllm.v1.attention.backend import MultipleOf

        return MultipleOf(value["multiple_of"])
    return ENUMS[name][value] if name in ENUMS else value


def encode(spec):
    """Describe a spec in JSON's types. Fields at their defaults are left out."""
    is_mamba = isinstance(spec, interface.MambaSpec)
    return {
        "class": type(spec).__name__,
        "page_size_bytes": spec.page_size_bytes,
        "unpadded_page_size_bytes": (
            spec.real_page_size_bytes if is_mamba else spec.unpadded_page_size_bytes
        ),
        "fields": {
            name: encode_field(name, getattr(spec, name))
            for name, field in spec.__dataclass_fields__.items()
            if getattr(spec, name) != field.default
        },
    }


def decode(encoded):
    fields = {name: decode_field(name, value) for name, value in encoded["fields"].items()}
    return getattr(interface, encoded["class"])(**fields)


def load():
    """Return models.json as it is: its specs are still encoded."""
    with open(__file__.removesuffix("model_specs.py") + "models.json") as file:
        return json.load(file)
