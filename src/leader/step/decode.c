/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/step/decode.h"

#include "src/leader/seq/decoding.h"
#include "src/leader/seq/expiry.h"
#include "src/leader/step/offers.h"
#include "src/leader/step/plan.h"

/* The entries of a strip that are at a boundary. */
struct boundaries {
    uint32_t n;
    uint32_t entries[KVS_STRIP_ENTRIES];
    uint32_t first_tokens[KVS_STRIP_ENTRIES]; /* for a commit: where each one's ids begin */
};

/* ---- Planning ---- */

/* Write entries after the plan's last one, without counting them yet. Returns how many. */
__attribute__((always_inline)) static inline uint32_t
plan_each(const struct kvs_steps *steps, const kvshm_seq *handles, uint32_t n_seqs,
          uint32_t n_drafts, uint32_t n_slots, struct boundaries *boundaries)
{
    const struct kvs_batch *plan = steps->plan;
    struct kvshm_entry *entries = plan->entries + plan->view.n_entries;
    struct kvs_seq *records = steps->seqs->records;
    const uint32_t n_records = steps->seqs->n_records;
    const uint64_t step = plan->view.step;
    uint32_t *inputs = plan->inputs + plan->view.n_entries;
    uint32_t *listed = boundaries->entries;
    size_t i = 0;

    for (; i < n_seqs && (uint32_t)handles[i] < n_records; i++) {
        struct kvs_seq *seq = &records[(uint32_t)handles[i]];

        if (seq->generation != handles[i] >> 32 || !kvs_seq_can_decode(seq, step, n_drafts))
            break;

        const uint32_t start = seq->info.planned_tokens;
        const uint32_t n_known = seq->info.n_tokens;
        if (__builtin_expect(kvs_seq_needs_allocation(seq, start + n_slots, n_known), 0))
            *listed++ = (uint32_t)i;

        struct kvshm_entry entry = {seq->row_state.row, start, 1 + n_drafts, KVSHM_ENTRY_SAMPLES,
                                    (uint16_t)n_drafts};
        kvs_seq_plan(seq, &entry, step, false);
        entries[i] = entry;
        inputs[i] = seq->last_token;
        if (start >= n_known) {
            entries[i].flags = KVSHM_ENTRY_SAMPLES | KVSHM_ENTRY_PENDING;
            inputs[i] = KVSHM_NO_TOKEN;
        }
    }
    boundaries->n = (uint32_t)(listed - boundaries->entries);
    return (uint32_t)i;
}

/* Each dense pass is compiled once more for the commonest case, and has the registers to itself. */
__attribute__((noinline)) static uint32_t plan_dense(const struct kvs_steps *steps,
                                                     const kvshm_seq *handles, uint32_t n_seqs,
                                                     const struct kvshm_slot_opts *opts,
                                                     struct boundaries *boundaries)
{
    uint32_t n_slots = 1 + opts->draft_tokens + opts->lookahead_tokens;

    if (n_slots == 1)
        return plan_each(steps, handles, n_seqs, 0, 1, boundaries);
    return plan_each(steps, handles, n_seqs, opts->draft_tokens, n_slots, boundaries);
}

/* Returns how many of the strip's n entries stay. Those from the first refusal on are taken back.
 */
static uint32_t plan_boundaries(struct kvs_steps *steps, const kvshm_seq *handles, uint32_t n,
                                uint32_t lookahead_tokens, const struct boundaries *boundaries)
{
    const uint32_t *end = boundaries->entries + boundaries->n;
    const uint32_t *at;

    for (at = boundaries->entries; at < end; at++)
        kvs_seq_prefetch_row(steps->seqs, kvs_seq_record(steps->seqs, handles[*at]));
    for (at = boundaries->entries; at < end; at++)
        kvs_seq_prefetch_keying(steps->seqs, kvs_seq_record(steps->seqs, handles[*at]));
    kvs_expire_retention(steps->cache, steps->changes);
    for (at = boundaries->entries; at < end; at++)
        if (!kvs_seq_allocate_decode(steps->seqs, kvs_seq_record(steps->seqs, handles[*at]),
                                     lookahead_tokens, &steps->plan->ops))
            break;
    kvs_plan_count_block_ops(steps->plan);
    while (at < end && n > *at)
        kvs_seq_step_back(kvs_seq_record(steps->seqs, handles[--n]));
    return n;
}

uint32_t kvs_decode_plan(struct kvs_steps *steps, const kvshm_seq *handles, uint32_t n_seqs,
                         const struct kvshm_slot_opts *opts)
{
    struct kvs_batch *plan = steps->plan;
    uint32_t n_each = 1 + opts->draft_tokens;
    uint32_t n_done = 0;

    n_seqs = kvs_min(n_seqs, kvs_plan_room(steps) / n_each);
    while (n_done < n_seqs) {
        struct boundaries boundaries;
        uint32_t n_wanted = kvs_min(n_seqs - n_done, KVS_STRIP_ENTRIES);
        uint32_t n = plan_dense(steps, handles + n_done, n_wanted, opts, &boundaries);

        if (boundaries.n)
            n = plan_boundaries(steps, handles + n_done, n, opts->lookahead_tokens, &boundaries);
        memmove(plan->seqs + plan->view.n_entries, handles + n_done, n * sizeof(*handles));
        plan->view.n_entries += n;
        plan->n_inputs += n_each == 1 ? n : 0;
        plan->view.n_tokens += n * n_each;
        plan->view.n_samples += n * n_each;
        n_done += n;
        if (n < n_wanted)
            break;
    }
    return n_done;
}

/* ---- Committing ---- */

/* A part of a batch, which is about to be committed. */
struct strip {
    struct kvshm_entry *entries;
    const kvshm_seq *handles;
    const uint32_t *tokens; /* or NULL */
    uint32_t n_entries;
};

/* Returns how many ids the strip has. */
__attribute__((always_inline)) static inline uint32_t commit_each(struct kvs_seqs *seqs,
                                                                  struct strip strip,
                                                                  bool has_drafts,
                                                                  struct boundaries *boundaries)
{
    struct kvs_seq *records = seqs->records;
    uint32_t n_accepted = 0;
    uint32_t n_drafts = 0;
    uint32_t n_listed = 0;

    for (uint32_t i = 0; i < strip.n_entries; i++) {
        struct kvs_seq *seq = &records[(uint32_t)strip.handles[i]];
        uint32_t own_drafts = has_drafts ? strip.entries[i].n_drafts : 0;
        uint32_t n = strip.tokens ? kvs_seq_commit_quietly(seq, &strip.entries[i], own_drafts,
                                                           strip.tokens + i + n_drafts)
                                  : 0;

        if (n) {
            n_accepted += n - 1;
        } else {
            boundaries->entries[n_listed] = i;
            boundaries->first_tokens[n_listed++] = i + n_drafts;
        }
        n_drafts += own_drafts;
    }
    boundaries->n = n_listed;
    kvs_total_add(&seqs->totals->generated_tokens, strip.n_entries - n_listed + n_accepted);
    return strip.n_entries + n_drafts;
}

__attribute__((noinline)) static uint32_t commit_dense(struct kvs_seqs *seqs,
                                                       const struct strip *strip, bool has_drafts,
                                                       struct boundaries *boundaries)
{
    if (strip->tokens && !has_drafts)
        return commit_each(seqs, *strip, false, boundaries);
    return commit_each(seqs, *strip, true, boundaries);
}

/* All that touches the pool. A sequence with a load has yet to take its tokens. */
static void settle(struct kvs_steps *steps, kvshm_seq handle, struct kvshm_entry *entry,
                   const uint32_t *tokens)
{
    struct kvs_seq *seq = kvs_seq_record(steps->seqs, handle);
    bool goes_on =
        seq->info.load != KVSHM_LOAD_OPEN || kvs_seq_commit(steps->seqs, seq, entry, tokens);

    if (!goes_on || seq->is_finished)
        entry->flags |= KVSHM_ENTRY_DROPPED;
    if (!goes_on)
        return;
    kvs_seq_key_if_due(steps->seqs, seq);
    if (steps->cache->config.has_transfers)
        kvs_offer_saves(steps, handle);
    kvs_seq_end_commit(steps->seqs, seq);
}

static const uint32_t *tokens_of(const struct strip *strip, const struct boundaries *boundaries,
                                 uint32_t b)
{
    return strip->tokens ? strip->tokens + boundaries->first_tokens[b] : NULL;
}

/* All keys are computed before any is given, so that their buckets can be prefetched. */
static void commit_boundaries(struct kvs_steps *steps, const struct strip *strip,
                              const struct boundaries *boundaries)
{
    struct kvs_seqs *seqs = steps->seqs;
    const uint32_t *at = boundaries->entries;
    const uint32_t n = boundaries->n;

    for (uint32_t b = 0; b < n; b++)
        kvs_seq_prefetch_commit(seqs, kvs_seq_record(seqs, strip->handles[at[b]]));
    for (uint32_t b = 0; b < n; b++) {
        struct kvs_seq *seq = kvs_seq_record(seqs, strip->handles[at[b]]);

        if (seq->info.load != KVSHM_LOAD_OPEN)
            kvs_seq_commit(seqs, seq, &strip->entries[at[b]], tokens_of(strip, boundaries, b));
    }
    for (uint32_t b = 0; b < n; b++)
        kvs_seq_prefetch_settling(seqs, kvs_seq_record(seqs, strip->handles[at[b]]));
    for (uint32_t b = 0; b < n; b++)
        settle(steps, strip->handles[at[b]], &strip->entries[at[b]],
               tokens_of(strip, boundaries, b));
}

void kvs_decode_commit(struct kvs_steps *steps, const struct kvs_batch *batch,
                       const uint32_t *tokens)
{
    const struct kvshm_batch *view = &batch->view;

    for (uint32_t first = 0; first < view->n_entries; first += KVS_STRIP_ENTRIES) {
        const struct strip strip = {batch->entries + first, batch->seqs + first, tokens,
                                    kvs_min(view->n_entries - first, KVS_STRIP_ENTRIES)};
        struct boundaries boundaries;
        uint32_t n_ids =
            commit_dense(steps->seqs, &strip, view->n_samples > view->n_entries, &boundaries);

        commit_boundaries(steps, &strip, &boundaries);
        if (tokens)
            tokens += n_ids;
    }
}
