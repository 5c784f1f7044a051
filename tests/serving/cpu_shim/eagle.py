# SPDX-License-Identifier: Apache-2.0
"""The bookkeeping kernels of EAGLE and MTP, in PyTorch."""

import torch


def find_next_tokens(sampled, is_discarded, backup, next_tokens, n_valid, vocabulary, _, n_rows):
    for row, tokens in enumerate(sampled[:n_rows].tolist()):
        valid = [] if is_discarded[row] else [each for each in tokens if 0 <= each < vocabulary]
        next_tokens[row] = valid[-1] if valid else backup[row]
        n_valid[row] = len(valid)


def find_last_accepted(draft_ends, n_valid, starts, last_accepted, n_rejected, n_rows):
    n_drafts = draft_ends[:n_rows].diff(prepend=draft_ends.new_zeros(1))
    n_rejected[:n_rows] = (n_drafts + 1 - n_valid[:n_rows]) * (n_drafts > 0)
    last_accepted[:n_rows] = starts[1 : n_rows + 1] - 1 - n_rejected[:n_rows]


def advance(positions, table, lengths, new_positions, slots, block_tokens, max_tokens, no_slot):
    n_rows = len(positions)
    fits = positions + 1 < max_tokens
    following = (positions + 1) * fits
    blocks = table[torch.arange(n_rows), following // block_tokens].long()
    slots[:] = no_slot
    slots[:n_rows] = torch.where(fits, blocks * block_tokens + following % block_tokens, no_slot)
    new_positions[:n_rows] = following
    lengths[:n_rows] = (lengths[:n_rows] * fits + 1).clamp(max=max_tokens)


def install():
    ops = torch.ops._C
    ops.eagle_prepare_next_token_padded_kernel_impl = find_next_tokens
    ops.eagle_prepare_inputs_padded_kernel_impl = find_last_accepted
    ops.eagle_step_slot_mapping_metadata_kernel_impl = advance
