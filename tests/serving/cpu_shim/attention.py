# SPDX-License-Identifier: Apache-2.0
"""Paged attention in PyTorch. A cache is [blocks][KV heads][block size][head size]."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def compute_slots(starts, positions, table, slots, block_tokens):
    rows = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(rows)]
    blocks = table[rows, positions // block_tokens].long()
    slots[: len(rows)] = blocks * block_tokens + positions % block_tokens


def write(key, value, keys, values, slots, *unused):
    live = (slots >= 0).nonzero().flatten()
    block, at = slots[live] // keys.shape[2], slots[live] % keys.shape[2]
    keys[block, :, at] = key[live]
    values[block, :, at] = value[live]


def read(cache, row, first, end):
    """Return positions [first, end) of a table's row, as [1][KV heads][tokens][head size]."""
    block_tokens = cache.shape[2]
    blocks = cache[row[first // block_tokens : -(-end // block_tokens)].long()]
    return blocks.transpose(0, 1).flatten(1, 2).narrow(1, first % block_tokens, end - first)[None]


def attend(query, keys, values, out, starts, lengths, scale, causal, alibi, window, table, *rest):
    softcap, _, sinks = rest[:3]
    assert alibi is None and not softcap and sinks is None
    starts = starts.tolist()
    for row, start, end, length in zip(table, starts, starts[1:], lengths.tolist(), strict=False):
        if start == end:
            continue
        n_past = length - (end - start)
        first = max(0, n_past - window + 1) if window > 0 else 0
        mask = None
        if causal and end - start > 1:
            back = torch.arange(n_past, length)[:, None] - torch.arange(first, length)
            mask = (back >= 0) & (back < window) if window > 0 else back >= 0
        out[start:end] = scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None],
            read(keys, row, first, length),
            read(values, row, first, length),
            mask,
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)


def install():
    ops = torch.ops._C
    ops.get_scheduler_metadata = lambda *args: None
    ops.compute_slot_mapping_kernel_impl = compute_slots
    ops.cpu_attn_reshape_and_cache = write
    ops.cpu_attention_with_kv_cache = attend
