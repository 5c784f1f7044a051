# SPDX-License-Identifier: Apache-2.0
"""A model's layers and pool, from its Hugging Face config.json."""

import os
from dataclasses import dataclass, replace

from ._library import ffi, lib, make, read, read_list
from .options import Layer, Layout, Pool


@dataclass(frozen=True, slots=True)
class Model:
    """The result of `read_model`: what a model keeps in its cache on one rank."""

    type: str
    """The file's `model_type`."""
    kv_type: str
    """The element type of the KV: "bf16", "fp16", "fp32", "fp8" or "fp8_e5m2"."""
    layers: list[Layer]
    """The layers that keep KV or a state, in the model's order, as `lay_out` takes them."""
    layer_numbers: list[int]
    """For each of those, the transformer layer that it belongs to. In DeepSeek V3.2 each has two:
    its MLA, and then its indexer.
    """
    max_seq_tokens: int
    """The longest sequence that the file allows."""
    block_tokens: int
    """The usual kernels of this model take multiples of this block size."""
    token_bytes: int
    """One token's KV on one rank, in all attention layers. In a pipeline, this and the next are
    each that of the stage where it is largest.
    """
    state_bytes: int
    """One sequence's recurrent states on one rank."""
    layout: Layout | None
    """The sized pool and each layer's place, if `kv_bytes` or `Pool.n_blocks` was given."""


def read_model(
    path: str | os.PathLike[str],
    *,
    n_ranks: int = 1,
    n_stages: int = 1,
    kv_type: str = "auto",
    kv_bytes: int = 0,
    pool: Pool | None = None,
) -> Model:
    """Derive a model's layers from its config.json, and lay them out if the memory is given.

    Args:
        path: The config.json, or its folder.
        n_ranks: The number of ranks, in all stages together.
        n_stages: The number of pipeline stages. The layers are split among them as in vLLM.
        kv_type: "bf16", "fp16", "fp32", "fp8", or a spelling of these that vLLM's
            `--kv-cache-dtype` has. "auto" takes the checkpoint's.
        kv_bytes: The memory for KV on each GPU.
        pool: The pool's options, without `groups`. If its `max_seq_tokens` or `block_tokens` is 0,
            it gets the model's.

    Raises:
        Invalid: The model is not known, the file makes no sense, or the ranks cannot share its
            heads.
        SystemRefused: The file cannot be read.
        NeverFits: `kv_bytes` is too little.
    """
    pool = pool or Pool(max_seq_tokens=0)
    opts = make(
        "kvshm_model_opts",
        path=os.fspath(path),
        n_ranks=n_ranks,
        n_stages=n_stages,
        kv_type=kv_type,
        kv_bytes=kv_bytes,
        pool=pool._to_c(),
    )
    pointer = ffi.new("struct kvshm_model **")
    lib.kvshm_model_read(opts, pointer)
    model = pointer[0]
    try:
        pool = replace(
            pool,
            max_seq_tokens=pool.max_seq_tokens or model.max_seq_tokens,
            block_tokens=pool.block_tokens or model.block_tokens,
        )
        return read(
            Model,
            model,
            layers=[Layer._from_c(layer) for layer in read_list(model.layers, model.n_layers)],
            layer_numbers=read_list(model.layer_numbers, model.n_layers),
            layout=Layout._from_c(model.layout, pool, model.n_layers) if model.layout else None,
        )
    finally:
        lib.kvshm_model_free(model)
