# SPDX-License-Identifier: Apache-2.0
"""The recurrent layers' kernels in PyTorch."""

from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d


def convolve_one_token(x, states, weight, bias, activation, blocks, starts, null_block):
    assert starts is None, "drafts need a state for each token"
    state = states[blocks]
    out = causal_conv1d.causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    states[blocks] = state
    return out[..., 0]


def install():
    causal_conv1d.causal_conv1d_update_cpu_vec = convolve_one_token
