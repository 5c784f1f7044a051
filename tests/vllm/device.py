# SPDX-License-Identifier: Apache-2.0
"""A simulated model under vLLM's scheduler, which fails on any read of wrong KV.

Like vLLM's workers, it knows only what the scheduler's outputs have told it. A token's KV, and the
state after it, is a fingerprint of the sequence up to there. The next token follows from that too.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy

import reference  # This sets vLLM's environment, so it must be imported first.

EOS = 7
JUNK = -1
specs = reference.specs


class WrongKV(AssertionError):
    pass


def fold(fingerprint, token):
    return (fingerprint * 1_000_003 + token + 1) * 69_069 % 2_147_483_647


def token_after(fingerprint):
    return EOS if fingerprint % 89 == 0 else 8 + fingerprint % 991


def answer(prompt, max_tokens):
    """Return what the model generates for a prompt."""
    *_, fingerprint = accumulate(prompt, fold, initial=0)
    tokens = []
    while len(tokens) < max_tokens and EOS not in tokens[-1:]:
        tokens.append(token_after(fingerprint))
        fingerprint = fold(fingerprint, tokens[-1])
    return tokens


def fingerprints(prompt, n_tokens):
    """Return the fingerprint of each position, with as much output as makes up n_tokens."""
    found = list(accumulate(prompt, fold, initial=0))[1:]
    while len(found) < n_tokens:
        found.append(fold(found[-1], token_after(found[-1])))
    return numpy.array(found)


@dataclass
class Row:
    tables: tuple
    position: int
    state_cell: int | None = None


class Device:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.specs = [group.kv_cache_spec for group in scheduler.kv_cache_config.kv_cache_groups]
        self.sizes = [
            m.block_size for m in scheduler.kv_cache_manager.coordinator.single_type_managers
        ]
        shape = scheduler.kv_cache_config.num_blocks, max(self.sizes)
        self.blocks = numpy.full(shape, JUNK)
        self.truths = {}
        self.rows = {}

    def expect(self, request_id, prompt, max_tokens):
        n_tokens = len(prompt) + max_tokens + 8 * (1 + self.scheduler.num_spec_tokens)
        self.truths[request_id] = fingerprints(prompt, n_tokens)

    def prepare(self, plan):
        """Update the tables, and clear and copy blocks."""
        for new in plan.scheduled_new_reqs:
            self.rows[new.req_id] = Row(tuple(map(list, new.block_ids)), new.num_computed_tokens)
        old = plan.scheduled_cached_reqs
        for name, ids, start in zip(
            old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True
        ):
            if name in old.resumed_req_ids:
                self.rows[name] = Row(tuple(map(list, ids)), start)
                continue
            row = self.rows[name]
            row.position = min(row.position, start)  # The scheduler counts drafts in flight too.
            for table, added in zip(row.tables, ids or (), strict=False):
                table += added
        self.blocks[list(plan.new_block_ids_to_zero or ())] = 0
        for source, target in plan.kv_cache_block_copies or ():
            self.blocks[target] = self.blocks[source]

    def run(self, plan, samples, unchecked=()):
        """Return each request's new tokens.

        `samples` has the requests whose prompts end. Those in `unchecked` get wrong tokens.
        """
        tokens, reads = [], []
        for name, n_tokens in plan.num_scheduled_tokens.items():
            row, truth = self.rows[name], self.truths[name]
            n_drafts = len(plan.scheduled_spec_decode_tokens.get(name, ()))
            start, end = row.position, row.position + n_tokens
            n_accepted = truth[start] % (n_drafts + 1)
            row.position = end - n_drafts + n_accepted
            written = numpy.full(n_tokens + self.scheduler.num_lookahead_tokens, JUNK)
            written[: row.position - start] = truth[start : row.position]
            for group, spec in enumerate(self.specs):
                if isinstance(spec, specs.MambaSpec):
                    read = self.advance_state(group, row, start, written[:n_tokens], n_drafts)
                    reads.append((name, group, [start - 1] if start else [], read))
                elif not isinstance(spec, specs.CircularBufferSpec):
                    last = min(start + len(written), self.scheduler.max_model_len)
                    self.blocks[self.slots(group, row, start, last)] = written[: last - start]
                    reads.append((name, group, range(first_read(spec, start), start), None))
                else:
                    self.blocks[row.tables[group][0]] = JUNK
            if sizes := [s.block_size for s in self.specs if isinstance(s, specs.MambaSpec)]:
                row.state_cell = (end - 1) // sizes[0] + n_accepted
            sampled = truth[end - n_drafts - 1 : row.position] if name in samples else ()
            tokens.append(
                [token_after(int(fingerprint) + (name in unchecked)) for fingerprint in sampled]
            )

        # Attention reads after the whole step has written, and so can hit blocks of the same step.
        for name, group, positions, found in reads:
            if name in unchecked or not len(positions):
                continue
            if found is None:
                found = self.blocks[
                    self.slots(group, self.rows[name], positions[0], positions[-1] + 1)
                ]
            if (wrong := numpy.flatnonzero(found != self.truths[name][positions])).size:
                manager = type(self.scheduler.kv_cache_manager).__name__
                at = f"request {name}, group {group}, position {positions[wrong[0]]}"
                raise WrongKV(f"{manager} gave wrong KV to {at}")
        return tokens

    def slots(self, group, row, start, end):
        cells, offsets = numpy.divmod(numpy.arange(start, end), self.sizes[group])
        return numpy.array(row.tables[group])[cells], offsets

    def advance_state(self, group, row, start, states, n_drafts):
        """Write the states as vLLM's workers do, and return the one that the step began with."""
        spec, table = self.specs[group], row.tables[group]
        size, end = spec.block_size, start + len(states)
        cell = (start - 1) // size if row.state_cell is None else row.state_cell
        initial = self.blocks[table[cell], :1].copy()
        running = (end - 1) // size
        if spec.mamba_cache_mode == "align" and not n_drafts:
            at = self.checkpoint(spec, start, end)
            if at and table[running - 1]:
                self.blocks[table[running - 1]] = states[at - start - 1]
        for draft in range(n_drafts + 1):
            self.blocks[table[running + draft]] = states[draft - n_drafts - 1]
        boundary = row.position // size * size
        if n_drafts and boundary >= end - n_drafts and spec.mamba_cache_mode == "align":
            self.blocks[table[boundary // size - 1]] = states[boundary - start - 1]
        return initial

    def checkpoint(self, spec, start, end):
        scheduler = self.scheduler
        unit = (
            scheduler.hash_block_size if scheduler.mamba_partial_cache_hit else scheduler.block_size
        )
        at = specs.get_mamba_prefill_checkpoint_position(
            end, unit, scheduler.use_eagle_block_drop, scheduler.num_hash_lookahead_tokens
        )
        return at * specs.is_mamba_prefill_checkpoint_valid(
            start,
            end,
            at,
            scheduler.hash_block_size,
            spec.block_size,
            spec.prefill_checkpoint_alignment,
        )


def first_read(spec, position):
    """Return the first position that the token at `position` attends to."""
    if isinstance(spec, specs.SlidingWindowSpec):
        return max(position - spec.sliding_window + 1, 0)
    if isinstance(spec, specs.ChunkedLocalAttentionSpec):
        return position - position % spec.attention_chunk_size
    return 0
