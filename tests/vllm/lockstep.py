# SPDX-License-Identifier: Apache-2.0
"""Run each operation on both vLLM and kvshm, and compare everything that they return.

The log has one line for each operation with vLLM's answers, in the form that recorded_test.c reads.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

import kvshm
from reference import Reference

KINDS = ("full", "window", "chunked", "mamba", "cross", "compressed", "circular")


class Mismatch(Exception):
    pass


@dataclass(eq=False)
class Pair:
    """One request, as both a kvshm sequence and a vLLM Request."""

    number: int
    seq: kvshm.Seq
    request: object
    encoder_tokens: int
    n_keys: int = 0
    running: bool = False


def digest(numbers):
    """Return the 32-bit checksum that recorded_test.c also computes."""
    value = 1
    for number in numbers:
        value = (value * 65599 + number + 1) % 2**32
    return value


def digest_rows(rows):
    return digest(number for row in rows for number in (len(row), *row))


class Lockstep:
    def __init__(self, pool, own_keys, differences, specs=None):
        self.pool = pool
        self.own_keys = own_keys
        self.vllm = Reference(pool, differences, specs)
        self.leader = kvshm.Leader(pool, n_ranks=0, steps_in_flight=1)
        self.counts = Counter()
        self.log = []
        self.plan = []

        switches = (not pool.caching, pool.overcommit, pool.clear_blocks, pool.drop_last)
        self.log.append(
            f"pool {sum(bit << i for i, bit in enumerate(switches))} {pool.n_blocks} "
            f"{pool.max_seqs} {pool.max_seq_tokens} {pool.max_step_tokens} "
            f"{round(pool.watermark * 16)} {pool.hash_tokens} {pool.keep_every_tokens} "
            f"{pool.draft_tokens} {pool.peek_tokens} "
            + " ".join(
                f"{KINDS.index(g.kind)} {g.drafter:d} {g.span_tokens} {g.block_tokens} "
                f"{g.cp_ranks} {g.checkpoint_align}"
                for g in pool.groups
            )
        )

    def agree(self, what, theirs, ours):
        if theirs != ours:
            raise Mismatch(f"{what}: vLLM has {theirs}, kvshm has {ours}")

    def record(self, name, *numbers):
        stats = self.leader.stats()
        self.counts[name] += 1
        self.log.append(" ".join(map(str, (name, *numbers, self.vllm.n_free()))))
        self.agree("free blocks", self.vllm.n_free(), stats.cached_blocks + stats.empty_blocks)

    def compare_rows(self, pair):
        rows = self.vllm.rows(pair.request)
        self.agree("rows", rows, [self.leader.blocks(pair.seq, g) for g in range(len(rows))])
        return rows

    def hand_over_keys(self, pair):
        """Give kvshm the request's new vLLM block hashes, if this run uses those as keys."""
        if self.own_keys:
            self.leader.add_keys(pair.seq, pair.request.block_hashes[pair.n_keys :])
            pair.n_keys = len(pair.request.block_hashes)

    def create(self, number, tokens, salted, lookup, encoder_tokens):
        salt = "tenant" if salted else None
        encoder_id = str(encoder_tokens) if encoder_tokens else None  # Its length names an input.
        seq = self.leader.create(
            tokens,
            keys=None if self.own_keys else kvshm.Keys(salt=salt, encoder_id=encoder_id),
            lookup=lookup,
            own_keys=self.own_keys,
            encoder_tokens=encoder_tokens,
        )
        salt = f"{salt} {encoder_id}" if encoder_id else salt
        pair = Pair(number, seq, self.vllm.create(number, tokens, salt, lookup), encoder_tokens)
        self.hand_over_keys(pair)
        runs = (n for token, run in groupby(tokens) for n in (token, len(list(run))))
        self.record("create", number, int(salted), int(lookup), encoder_tokens, *runs)
        return pair

    def lookup(self, pair):
        hit = self.vllm.lookup(pair.request)
        self.record("lookup", pair.number, hit)
        self.agree("hit", hit, self.leader.lookup(pair.seq).n_tokens)

    def planned(self, pair, theirs, call):
        """Make kvshm's `call`, and compare its entry and block tables with vLLM's."""
        try:
            entry = call()
            ours = (entry.computed_tokens, entry.n_tokens)
        except (kvshm.NoRoom, kvshm.Wait):
            entry = ours = None
        self.agree("entry", theirs, ours)
        self.counts["refusals"] += not entry
        if entry:
            checkpoint = self.leader.pool.checkpoint_of(entry)
            self.agree("checkpoint", self.vllm.checkpoint(pair.request), checkpoint)
            self.counts["checkpoints"] += checkpoint > 0
            pair.running = True
            self.plan.append((pair, entry))
        return *(theirs or (0, 0)), digest_rows(self.compare_rows(pair))

    def admit(self, pair, max_tokens, external, lookahead, align):
        theirs = self.vllm.admit(
            pair.request, max_tokens, external, lookahead, align, pair.encoder_tokens
        )
        answer = self.planned(
            pair,
            theirs,
            lambda: self.leader.admit(
                pair.seq,
                max_tokens,
                external_tokens=external,
                lookahead_tokens=lookahead,
                align=align,
            ),
        )
        self.record("admit", pair.number, max_tokens, external, lookahead, int(align), *answer)
        self.counts["hits"] += answer[0] > external
        return answer[1]

    def extend(self, pair, n_tokens, n_drafts, lookahead, align):
        theirs = self.vllm.extend(pair.request, n_tokens, n_drafts, lookahead, align)
        answer = self.planned(
            pair,
            theirs,
            lambda: self.leader.extend(
                pair.seq, n_tokens, draft_tokens=n_drafts, lookahead_tokens=lookahead, align=align
            ),
        )
        self.record("extend", pair.number, n_tokens, n_drafts, lookahead, int(align), *answer)
        return answer[1]

    def step(self, outputs):
        """Publish and commit the plan. `outputs` has the tokens that each entry appends."""
        batch = self.leader.plan_batch()
        copies, clears = self.vllm.publish()
        self.agree("copies", copies, sorted((copy.source, copy.target) for copy in batch.copies))
        self.agree("clears", clears, sorted(batch.clears))
        self.leader.publish()

        samples, commits = [], []
        for (pair, entry), tokens in zip(self.plan, outputs, strict=True):
            samples += tokens + [kvshm.NO_TOKEN] * (1 + entry.n_drafts - len(tokens))
            commits.append((pair.request, entry.n_drafts, tokens))
            self.counts["rejected drafts"] += entry.n_drafts - max(len(tokens) - 1, 0)
        self.vllm.commit(commits)
        for pair, _ in self.plan:
            self.hand_over_keys(pair)
        self.leader.commit(samples)

        rows = [row for pair, _ in self.plan for row in self.compare_rows(pair)]
        self.plan.clear()
        self.counts["copies"] += len(copies)
        self.record(
            "step",
            sum(digest(copy) for copy in copies) % 2**32,
            sum(clears),
            digest_rows(rows),
            self.vllm.n_cached(),
            *(0 if token == kvshm.NO_TOKEN else token for token in samples),
        )
        self.agree("cached blocks", self.vllm.n_cached(), self.leader.stats().cached_blocks)

    def release(self, pair, for_good):
        self.vllm.release(pair.request)
        (self.leader.free if for_good else self.leader.preempt)(pair.seq)
        pair.running = False
        self.record("free" if for_good else "preempt", pair.number)

    def reset(self):
        theirs = self.vllm.reset()
        try:
            self.leader.reset()
            self.agree("reset", theirs, True)
        except kvshm.Busy:
            self.agree("reset", theirs, False)
        self.record("reset", int(theirs))

    def close(self):
        self.counts["evictions"] = self.leader.stats().evictions
        self.counts.update(self.vllm.used)
        try:
            self.leader.audit()
        finally:
            self.leader.close()
