# SPDX-License-Identifier: Apache-2.0
"""The shortest run that triggers each known fault of vLLM. Unpatched vLLM must fail each.

docs/vllm.md describes the faults, and reference.py patches them.
"""

from dataclasses import replace

from kvshm import KEEP_ALL, Group, Pool
from lockstep import Lockstep
from reference import DIFFERENCES


def pool_of(block_tokens, *kinds, **settings):
    known = {"window": Group("window", 8), "checkpoints": Group("mamba", checkpoint_align=1)}
    groups = tuple(replace(known.get(k, Group(k)), block_tokens=block_tokens) for k in kinds)
    defaults = {"n_blocks": 32, "max_seqs": 4, "max_seq_tokens": 64, "max_step_tokens": 64}
    return Pool(groups=groups, eviction="lru", **{**defaults, **settings})


def create(both, number, tokens):
    return both.create(number, tokens, salted=False, lookup=True, encoder_tokens=0)


def start(both, number, tokens, n_tokens, align=False):
    pair = create(both, number, tokens)
    both.admit(pair, n_tokens, 0, 0, align)
    return pair


def negative_demand(both):
    """After rejected drafts, a Mamba group asks for -1 blocks, which hides another group's need."""
    pair = start(both, 0, [1] * 5, 5)
    both.step([[1]])
    both.extend(pair, 1, 3, 0, False)
    both.step([[1]])
    start(both, 1, [2], 1)
    both.extend(pair, 1, 0, 6, False)


def stale_state(both):
    """vLLM caches the Mamba state after 3 tokens as if it were the state after 8."""
    pair = start(both, 0, [1] * 12, 3)
    both.step([[]])
    both.extend(pair, 9, 0, 0, False)
    both.step([[1]])
    both.lookup(create(both, 1, [1] * 10))


def early_state(both):
    """vLLM caches the Mamba state after 26 tokens as if it were the state after 24."""
    pair = start(both, 0, [1] * 30, 26)
    both.step([[]])
    both.extend(pair, 4, 0, 0, False)
    both.step([[1]])


def early_copy(both):
    """vLLM has the third request copy a block that the second computes in the same step."""
    first = start(both, 0, [1] * 22, 20)
    both.step([[]])
    both.release(first, for_good=True)
    start(both, 1, [1] * 40, 20)
    start(both, 2, [1] * 36 + [2], 17)


def unhashed_lookup(both):
    """vLLM's sliding-window lookup reads the hash of a block that has no hash yet."""
    both.lookup(create(both, 0, [1] * 9))


def unaligned_junction(both):
    """From a hit of 4, vLLM stops at 20 and caches no state there, for a prefix that ends at 24."""
    for number, tokens in enumerate(([1] * 5, [1] * 25 + [2] * 20, [1] * 25 + [3] * 30)):
        pair = start(both, number, tokens, len(tokens), align=number != 1)
        both.step([[1] * (pair.request.num_computed_tokens == len(tokens))])
        both.release(pair, for_good=True)


def hidden_tail(both):
    """A chunk with a checkpoint at 8 ends at 12, and vLLM does not cache the state there."""
    pair = start(both, 0, [1] * 14, 12)
    both.step([[]])
    both.extend(pair, 2, 0, 0, False)


FAULTS = {
    "negative-demand": (
        negative_demand,
        pool_of(4, "full", "mamba", n_blocks=14, max_seq_tokens=16, draft_tokens=3),
    ),
    "stale-state": (stale_state, pool_of(8, "mamba", keep_every_tokens=KEEP_ALL)),
    "early-state": (
        early_state,
        pool_of(16, "full", "mamba", hash_tokens=4, peek_tokens=3, drop_last=True),
    ),
    "early-copy": (early_copy, pool_of(16, "full", "mamba", hash_tokens=4)),
    "unhashed-lookup": (unhashed_lookup, pool_of(4, "window", peek_tokens=3)),
    "unaligned-junction": (unaligned_junction, pool_of(8, "full", "checkpoints", hash_tokens=4)),
    "hidden-tail": (
        hidden_tail,
        pool_of(8, "full", "checkpoints", hash_tokens=4, keep_every_tokens=8),
    ),
}


def run_fault(name, differences=DIFFERENCES):
    run, pool = FAULTS[name]
    both = Lockstep(pool, own_keys=False, differences=differences)
    try:
        run(both)
    finally:
        both.close()
    return both
