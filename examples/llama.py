# SPDX-License-Identifier: Apache-2.0
"""One rank's shard of a Llama model, whose attention goes through kvshm's tables."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from transformers import AutoModelForCausalLM

import kvshm


class Shard:
    """One rank's slice of the attention heads and MLP weights, with its KV cache."""

    def __init__(self, name: str, rank: int, n_ranks: int, device: torch.device) -> None:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.config = config = model.config
        if config.model_type != "llama" or n_ranks > config.num_key_value_heads:
            raise SystemExit(f"{name} must be a Llama model with a KV head for each rank")

        def share(n_units: int, unit: int = 1) -> slice:
            return slice(rank * n_units // n_ranks * unit, (rank + 1) * n_units // n_ranks * unit)

        n_heads = config.num_key_value_heads
        keys = share(n_heads, config.head_dim)
        queries = share(n_heads, config.head_dim * config.num_attention_heads // n_heads)
        hidden, every = share(config.intermediate_size), slice(None)
        parts = {
            "q_proj": (queries, every),
            "k_proj": (keys, every),
            "v_proj": (keys, every),
            "o_proj": (every, queries),
            "gate_proj": (hidden, every),
            "up_proj": (hidden, every),
            "down_proj": (every, hidden),
        }
        self.layers = [
            {
                (part := path.split(".")[-2]): weight[parts.get(part, every)].to(device, copy=True)
                for path, weight in layer.state_dict().items()
            }
            for layer in model.model.layers
        ]
        self.embed, self.rotary, self.norm, self.head = (
            module.to(device)
            for module in (
                model.model.embed_tokens,
                model.model.rotary_emb,
                model.model.norm,
                model.lm_head,
            )
        )
        self.token_shape = ((keys.stop - keys.start) // config.head_dim, config.head_dim)
        self.token_bytes = len(self.layers) * 2 * (keys.stop - keys.start) * 4
        self.device = device

    def allocate(self, worker: kvshm.Worker) -> list[Tensor]:
        """Allocate and return a K and a V tensor for each layer, and wrap kvshm's tables.

        Each tensor has the shape (blocks, tokens in a block, KV heads, head size).
        """
        view, tables = worker.view(), worker.tables()
        self.positions, self.slots, self.table, self.lengths, self.offsets = map(
            torch.from_dlpack,
            (view.positions, view.slots, tables.dense, tables.lengths, tables.query_offsets),
        )
        shape = (view.n_blocks, view.block_tokens, *self.token_shape)
        self.kv = [torch.zeros(shape, device=self.device) for _ in range(2 * len(self.layers))]
        return self.kv

    def forward(self, step: kvshm.Step, tokens: Tensor) -> list[int]:
        """Run one step, and return the most likely next token for each entry.

        Attention pads every entry's queries to the length of the longest.
        """
        n_entries, n_tokens, block_tokens = len(step.entries), step.n_tokens, self.kv[0].shape[1]
        positions, slots = self.positions[:n_tokens], self.slots[:n_tokens]
        offsets = self.offsets[: n_entries + 1, None]
        table = self.table[:n_entries, : -(-step.max_key_tokens // block_tokens)]
        places = offsets[:-1] + torch.arange(step.max_query_tokens, device=self.device)
        is_query, places = places < offsets[1:], places.clamp(max=n_tokens - 1)
        keys_at = torch.arange(table.shape[1] * block_tokens, device=self.device)
        mask = (keys_at <= positions[places][..., None])[:, None]

        x = self.embed(tokens)
        cos, sin = (angle[0, :, None] for angle in self.rotary(x, positions[None]))

        def rotate(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat((-second, first), -1) * sin

        def add_up(part: Tensor) -> Tensor:
            dist.all_reduce(part)
            return part

        for w, k_pages, v_pages in zip(self.layers, self.kv[::2], self.kv[1::2], strict=True):
            h = rms_norm(x, x.shape[1:], w["input_layernorm"], self.config.rms_norm_eps)
            q, k, v = (linear(h, w[f"{n}_proj"]).view(n_tokens, -1, cos.shape[-1]) for n in "qkv")
            k_pages.flatten(0, 1)[slots], v_pages.flatten(0, 1)[slots] = rotate(k), v
            k, v = (pages[table].flatten(1, 2).transpose(1, 2) for pages in (k_pages, v_pages))
            q = rotate(q)[places].transpose(1, 2)
            h = scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)
            x = x + add_up(linear(h[is_query].flatten(1), w["o_proj"]))

            h = rms_norm(x, x.shape[1:], w["post_attention_layernorm"], self.config.rms_norm_eps)
            h = silu(linear(h, w["gate_proj"])) * linear(h, w["up_proj"])
            x = x + add_up(linear(h, w["down_proj"]))
        sampled: list[int] = self.head(self.norm(x[offsets[1:, 0] - 1])).argmax(-1).tolist()
        return sampled
