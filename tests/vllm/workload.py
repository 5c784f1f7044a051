# SPDX-License-Identifier: Apache-2.0
"""Random pools, and a scheduler that makes random legal calls on a pool that is too small."""

from dataclasses import replace
from math import gcd, lcm

import kvshm

COMBINATIONS = {
    "full": ["full"],
    "window": ["window"],
    "chunked": ["chunked"],
    "mamba": ["mamba"],
    "cross": ["cross"],
    "full+window": ["full", "window"],
    "full+chunked": ["full", "chunked"],
    "full+mamba": ["full", "mamba"],
    "full+cross": ["full", "cross"],
    "all": ["full", "window", "chunked", "mamba"],
    "all+cross": ["full", "window", "chunked", "mamba", "cross"],
    "checkpoints": ["checkpoints"],
    "compressed": ["compressed"],
    "circular": ["circular"],
    "full+checkpoints": ["full", "checkpoints"],
    "compressed+window": ["compressed", "window"],
    "compressed+circular": ["compressed", "circular"],
    "five others": ["compressed", "window", "checkpoints", "circular", "cross"],
}


def draw_group(random, kind, unit, same_size):
    """Draw one cache group whose block size is a multiple of `unit`.

    Pools with chunked attention need `same_size`, because vLLM can look up a chunked group only if
    its blocks are as large as the alignment of hits.
    """
    block = unit if same_size and kind != "mamba" else unit * random.choice([1, 1, 1, 2, 3, 4])
    if kind == "checkpoints":
        return kvshm.Group("mamba", 0, block, checkpoint_align=random.choice([1, 1, 8, block]))
    if kind == "cross":  # Its block size would count in vLLM's alignment of hits.
        block = unit
    if kind == "circular":
        block = random.choice([8, 8, 16])
    span = {
        "compressed": random.choice([2, 4]),
        "circular": random.choice([2, 4]),
        "window": random.randint(2, 6 * block),
        "chunked": block * random.randint(1, 6),
        "cross": random.randint(1, 40),
    }
    return kvshm.Group(kind, span.get(kind, 0), block)


def draw_groups(random, kinds):
    unit = random.choice([4, 4, 8, 16])
    groups = [draw_group(random, kind, unit, "chunked" in kinds) for kind in kinds]
    if len(groups) > 1:
        if random.random() < 0.3:
            duplicate = random.choice(groups)
            other = draw_group(random, duplicate.kind, unit, "chunked" in kinds)
            differs = duplicate.kind != "cross" and not duplicate.checkpoint_align
            groups.append(other if differs and random.random() < 0.5 else duplicate)
        if random.random() < 0.5:
            random.shuffle(groups)
    if ratios := [g.span_tokens for g in groups if g.kind == "compressed"]:
        groups = [
            replace(g, span_tokens=max(ratios)) if g.kind == "circular" else g for g in groups
        ]
    if set(kinds) <= {"full", "mamba"} and random.random() < 0.15:
        groups = [replace(g, cp_ranks=2) if g.kind == "full" else g for g in groups]
    return groups


def draw_drafter(random, groups):
    """Draw speculative settings: a drafter without KV, EAGLE, or one with several modules.

    A drafter with KV either hashes the tokens that it peeks at, or drops each hit's last block.
    """
    settings = {"draft_tokens": random.randint(1, 3), "peek_tokens": random.choice([0, 1, 1, 1, 3])}
    if settings["peek_tokens"] and random.random() < 0.5:
        droppers = [g for g in groups if g.kind in ("full", "window", "compressed")]
        if any(g.kind == "chunked" for g in groups) or (droppers and random.random() < 0.4):
            if not droppers:
                return groups, settings
            drafter = random.choice(droppers)
            groups = [replace(g, drafter=g is drafter) for g in groups]
        settings["drop_last"] = True
    return groups, settings


def draw_pool(random, kinds, drafts):
    groups, settings = draw_groups(random, kinds), {}
    if drafts:
        groups, settings = draw_drafter(random, groups)
    sizes = [group.block_tokens * max(group.cp_ranks, 1) for group in groups]
    hashed = [n for n, g in zip(sizes, groups, strict=True) if g.kind not in ("cross", "circular")]
    caching = bool(hashed) and random.random() < 0.9
    if caching and len(groups) > 1 and "chunked" not in kinds and random.random() < 0.4:
        settings["hash_tokens"] = random.choice([4, gcd(*hashed)])
    retentions = [0, 0, kvshm.KEEP_ALL]
    if caching and {"window", "mamba", "checkpoints"} & set(kinds):
        retentions.append(lcm(*sizes) * random.randint(1, 4))

    pool = kvshm.Pool(
        eviction="lru",
        groups=tuple(groups),
        n_blocks=2,
        max_seqs=12,
        max_seq_tokens=random.randint(8, 24) * min(sizes) + random.randint(0, 5),
        max_step_tokens=random.randint(3, 16) * min(sizes),
        watermark=random.choice([0, 0, 1 / 16]),
        keep_every_tokens=random.choice(retentions),
        caching=caching,
        overcommit=random.random() < 0.4,
        **settings,
    )
    return replace(pool, n_blocks=round(least_blocks(pool) * random.uniform(1, 4)))


def least_blocks(pool):
    """Return the fewest blocks that hold a sequence of the maximum length, as vLLM requires."""
    fits, too_few = 2**16, 1
    while fits - too_few > 1:
        middle = (fits + too_few) // 2
        try:
            with kvshm.Leader(replace(pool, n_blocks=middle), n_ranks=0, steps_in_flight=1) as one:
                enough = one.pool.max_seq_tokens == pool.max_seq_tokens
        except kvshm.Invalid:
            enough = False
        fits, too_few = (middle, too_few) if enough else (fits, middle)
    return fits


class Workload:
    def __init__(self, random, both):
        self.random = random
        self.both = both
        self.pool = both.pool
        self.kinds = {group.kind for group in self.pool.groups}
        self.longest_block = max(group.block_tokens for group in self.pool.groups)
        self.aligns = random.random() < 0.7
        self.lookahead = self.pool.draft_tokens if self.pool.peek_tokens else 0
        self.resets = True
        self.pairs = []
        self.texts = [[1]]

    def chance(self, share):
        return self.random.random() < share

    def create(self):
        """Create a request. Most prompts repeat, shorten or continue an earlier request."""
        random, longest = self.random, self.pool.max_seq_tokens - 1
        tokens = list(random.choice(self.texts[-8:]))
        if self.chance(0.4) or len(tokens) > longest * 0.8:
            del tokens[random.randint(0, len(tokens)) :]
        if self.chance(0.7) or not tokens:
            tokens += [random.randint(1, 5)] * random.randint(1, longest // 2)
        if self.chance(0.2):  # With large blocks, decoding would hardly ever fill one.
            tokens += [1] * (-(len(tokens) + random.randint(0, 3)) % self.longest_block)
        del tokens[longest:]

        spans = [group.span_tokens for group in self.pool.groups if group.kind == "cross"]
        number = min(set(range(len(self.pairs) + 1)) - {pair.number for pair in self.pairs})
        encoder_tokens = max(min(spans) // random.randint(1, 3), 1) if spans else 0
        self.texts.append(tokens)
        self.pairs.append(
            self.both.create(number, tokens, self.chance(0.05), self.chance(0.97), encoder_tokens)
        )

    def finish(self, pair):
        self.texts.append(list(pair.request.all_token_ids))
        self.both.release(pair, for_good=True)
        self.pairs.remove(pair)

    def chunk(self, budget):
        return budget if self.chance(0.6) else self.random.randint(1, budget)

    def extend(self, pair, budget):
        """Extend a running request, and return how many tokens were planned.

        If there is no room, it usually preempts a request that is not in the plan, and tries again.
        """
        request = pair.request
        n_tokens = min(request.num_tokens - request.num_computed_tokens, self.chunk(budget))
        n_drafts = 0
        if request.num_computed_tokens + 1 == request.num_tokens > request.num_prompt_tokens:
            room = min(budget - 1, self.pool.max_seq_tokens - request.num_tokens)
            n_drafts = min(room, self.pool.draft_tokens)
            n_drafts = n_drafts if self.chance(0.7) else self.random.randint(0, n_drafts)

        while not (n := self.both.extend(pair, n_tokens, n_drafts, self.lookahead, self.aligns)):
            planned = [other for other, _ in self.both.plan]
            victim = [other for other in self.pairs if other.running and other not in planned][-1]
            if self.chance(0.2):
                break
            self.both.release(victim, for_good=False)
            if victim is pair:
                break
        return n

    def admit(self, pair, budget):
        external = 0
        if not self.kinds & {"mamba", "cross"} and self.chance(0.05):
            external = self.random.randrange(pair.request.num_tokens)
        if self.chance(0.2):
            self.both.lookup(pair)
        return self.both.admit(pair, self.chunk(budget), external, self.lookahead, self.aligns)

    def sample(self, entry):
        if not entry.flags & kvshm.EntryFlag.SAMPLES:
            return []
        return [1 + self.chance(0.1) for _ in range(1 + self.random.randint(0, entry.n_drafts))]

    def step(self):
        budget = self.pool.max_step_tokens
        while len(self.pairs) < self.pool.max_seqs and self.chance(0.3):
            self.create()
        for pair in self.pairs:
            if pair.running and budget and self.chance(0.95):
                budget -= self.extend(pair, budget)
        for pair in self.random.sample(self.pairs, len(self.pairs)):
            if not pair.running and budget and self.chance(0.6):
                n_tokens = self.admit(pair, budget)
                budget -= n_tokens
                if not n_tokens and self.chance(0.7):
                    break
        self.both.step([self.sample(entry) for _, entry in self.both.plan])

        clears_out = self.chance(0.002)
        for pair in list(self.pairs):
            ending = 0.1 if pair.request.num_output_tokens else 0.01
            if clears_out or pair.request.num_tokens >= self.pool.max_seq_tokens:
                ending = 1
            if self.chance(ending):
                self.finish(pair)
        if self.resets and (clears_out or self.chance(0.002)):
            self.both.reset()
