# SPDX-License-Identifier: Apache-2.0
"""The kernels of LFM2's and Mamba2's recurrent layers, in PyTorch."""

from itertools import pairwise

import torch
from torch.nn.functional import silu, softplus
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.model_executor.layers.mamba.ops import ssd_combined
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d


def decodes(n_tokens, blocks, starts, n_accepted):
    """Yield each request's tokens, its blocks, and how many of its last drafts were accepted."""
    starts = range(n_tokens + 1) if starts is None else starts.tolist()
    for row, (start, end) in enumerate(pairwise(starts)):
        if start < end:
            skip = 0 if n_accepted is None else int(n_accepted[row]) - 1
            yield range(start, end), blocks[row].flatten().tolist(), skip


def convolve(x, states, weight, bias, activation, conv_state_indices, **drafts):
    """A state has the last inputs, and then the drafts, of which some may be rejected."""
    out, width = torch.empty_like(x), weight.shape[1]
    starts, n_accepted = drafts.get("query_start_loc"), drafts.get("num_accepted_tokens")
    for tokens, blocks, skip in decodes(len(x), conv_state_indices, starts, n_accepted):
        state = states[blocks[0]]
        inputs = torch.cat([state[:, skip : skip + width - 1], x[tokens].T], 1)
        out[tokens] = (inputs.unfold(1, width, 1) * weight[:, None]).sum(2).T
        state[:, : inputs.shape[1] - 1] = inputs[:, 1:]
    out = out if bias is None else out + bias
    return silu(out) if activation else out


def recurrence(x, dt, a, b, c, d, dt_bias, out):
    """Return step(state, token), which fills out[token] and returns the next state."""
    n_heads = x.shape[1]
    b, c = (each.repeat_interleave(n_heads // each.shape[1], 1) for each in (b, c))
    dt = softplus(dt + dt_bias)[..., None, None]
    decay, gain = (dt * a[:, None, None]).exp(), dt * x[..., None] * b[:, :, None]
    out.copy_(x * d[:, None])

    def step(state, token):
        state = torch.addcmul(gain[token], state, decay[token])
        out[token] += (state @ c[token, ..., None])[..., 0]
        return state

    return step


def prefill(x, dt, a, b, c, chunk_size, out, *, D, dt_bias, initial_states, **layout):
    """Return the state after each chunk, or after each request."""
    step = recurrence(x, dt, a, b, c, D, dt_bias, out)
    if initial_states is None:
        initial_states = x.new_zeros(len(layout["last_chunk_indices"]), *x.shape[1:], b.shape[2])
    current, states = list(initial_states), []
    chunks = pairwise(layout["cu_chunk_seqlens"].tolist())
    for row, (start, end) in zip(layout["seq_idx"].tolist(), chunks, strict=True):
        for token in range(start, end):
            current[row] = step(current[row], token)
        states.append(current[row])
    return torch.stack(states if layout["return_intermediate_states"] else current)


def decode(states, x, dt, a, b, c, d, dt_bias, *, state_batch_indices, out, **drafts):
    """Each draft leaves its state in a block of its own."""
    step = recurrence(x, dt[..., 0], a[:, 0, 0], b, c, d[:, 0], dt_bias[:, 0], out)
    starts, n_accepted = drafts["cu_seqlens"], drafts["num_accepted_tokens"]
    for tokens, blocks, skip in decodes(len(x), state_batch_indices, starts, n_accepted):
        state = states[blocks[skip]]
        for token, block in zip(tokens, blocks, strict=False):
            states[block] = state = step(state, token)


def store_checkpoints(checkpoints, chunks, x, inputs, chunk_states, states, starts, *, state_len):
    for row, offset in enumerate(checkpoints.checkpoint_offsets.tolist()):
        if offset:
            block, end = checkpoints.state_indices[row], starts[row] + offset
            inputs[block, :, :state_len] = x[:, end - state_len : end]
            states[block] = chunk_states[chunks[row]]


def install():
    causal_conv1d.causal_conv1d_update_cpu = mamba_mixer2.causal_conv1d_update = convolve
    ssd_combined._mamba_chunk_scan_combined_fwd = prefill
    mamba_mixer2.selective_state_update = decode
    mamba_mixer2.store_prefill_checkpoint = store_checkpoints
