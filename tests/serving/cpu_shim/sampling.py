# SPDX-License-Identifier: Apache-2.0
"""Sampling in PyTorch. Drafts are verified for greedy requests only."""

import torch


def sample(logits, seeds):
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    noise = [torch.empty(logits.shape[1]).exponential_(generator=each) for each in generators]
    return (logits - torch.stack(noise).log()).argmax(-1)


def verify_drafts(out, ends, drafts, best, bonus, *unused):
    start = 0
    for row, end in enumerate(ends.tolist()):
        for at in range(start, end):
            out[row, at - start] = best[at]
            if drafts[at] != best[at]:
                break
        else:
            out[row, end - start] = bonus.flatten()[row]
        start = end


def install():
    ops = torch.ops._C
    ops.greedy_argmax = lambda logits: logits.argmax(-1)
    ops.fused_gumbel_argmax = sample
    ops.rejection_greedy_sample_kernel_impl = verify_drafts
