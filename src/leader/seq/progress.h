/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What one entry of a step does to its sequence: when it is planned, withdrawn or committed. These
 * run for every sequence in every step, which is why they are inline.
 */
#ifndef KVS_LEADER_SEQ_PROGRESS_H
#define KVS_LEADER_SEQ_PROGRESS_H

#include "src/cache/allocate.h"
#include "src/cache/keying.h"
#include "src/leader/seq/keys.h"
#include "src/leader/seq/load.h"
#include "src/leader/seq/rows.h"

/* kvs_cache_allocate() for the sequence's row, in a way that kvs_seq_unplan() can take back. */
static inline enum kvshm_status kvs_seq_allocate(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                                 const struct kvs_alloc_request *request,
                                                 struct kvs_demand *demand)
{
    const struct kvs_row_state before = seq->row_state;
    enum kvshm_status status = kvs_cache_allocate(seqs->cache, &seq->row_state, request, demand);

    if (status)
        return status;
    seq->undo.row_state = before;
    seq->info.load = KVSHM_LOAD_NONE;
    return KVSHM_OK;
}

/* The sequence has that entry in the plan of `step`. `allocated`: it called kvs_seq_allocate(). */
static inline void kvs_seq_plan(struct kvs_seq *seq, const struct kvshm_entry *entry, uint64_t step,
                                bool allocated)
{
    seq->undo.allocated = allocated;
    seq->undo.planned_tokens = seq->info.planned_tokens;
    seq->undo.last_step = seq->last_step;
    seq->info.planned_tokens = entry->computed_tokens + entry->n_tokens;
    seq->info.n_drafts = entry->n_drafts;
    seq->last_step = step;
}

/*
 * The short cut for most extensions: by one token that passes every check, into a slot that the row
 * already has, with no key due. Returns false, with nothing changed, for any other.
 */
static inline bool kvs_seq_plan_in_place(struct kvs_seq *seq, uint64_t step,
                                         struct kvshm_entry *entry)
{
    uint32_t start = seq->info.planned_tokens;
    uint32_t known = seq->info.n_tokens;

    /* A freed sequence is never running, so `freed` needs no test. */
    if (seq->info.state != KVSHM_SEQ_RUNNING ||
        start >= kvs_min(seq->row_state.room_tokens, seq->max_tokens) || start + 1 < known ||
        known >= seq->row_state.due_tokens || seq->info.committed_tokens >= known ||
        seq->info.n_drafts || seq->last_step == step)
        return false;
    *entry =
        (struct kvshm_entry){seq->row_state.row, start, 1,
                             KVSHM_ENTRY_SAMPLES | (start >= known ? KVSHM_ENTRY_PENDING : 0), 0};
    seq->undo.allocated = false;
    seq->undo.planned_tokens = start;
    seq->undo.last_step = seq->last_step;
    seq->info.planned_tokens = start + 1;
    seq->last_step = step;
    __builtin_prefetch(&seq->tokens[known], 1); /* for the commit */
    return true;
}

/* Take back the sequence's entry in the open plan, whose block operations are `ops`. */
static inline void kvs_seq_unplan(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                  const struct kvshm_entry *entry, struct kvs_block_ops *ops)
{
    if (seq->undo.allocated) {
        kvs_cache_undo(seqs->cache, seq->row_state.row, ops, seq->last_step);
        seq->row_state = seq->undo.row_state;
    }
    seq->info.n_drafts = 0;
    seq->info.planned_tokens = seq->undo.planned_tokens;
    seq->last_step = seq->undo.last_step;
    if (entry->flags & KVSHM_ENTRY_STARTS)
        kvs_seq_vacate(seqs, seq);
    else
        kvs_seq_key_committed(seqs, seq); /* what kvs_seq_commit() had to put off */
}

static inline void kvs_seq_append_output(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                         const uint32_t *tokens, uint32_t n_tokens)
{
    const struct kvs_config *config = &seqs->cache->config;
    struct kvshm_seq_info *info = &seq->info;

    for (uint32_t i = 0; i < n_tokens; i++)
        seq->tokens[info->n_tokens++] = tokens[i];
    kvs_total_add(&seqs->totals->generated_tokens, n_tokens);
    if (seq->created_ns && n_tokens) {
        kvs_histogram_add(&seqs->totals->first_token_time, seqs->commit_ns - seq->created_ns);
        seq->created_ns = 0;
    }
    if (seq->flags & KVSHM_SEQ_OWN_KEYS) {
        kvs_seq_update_keys(seqs, seq);
    } else if (config->caching && info->n_tokens >= (info->n_keys + 1) * config->hash_tokens +
                                                        kvs_config_hashed_peek(config)) {
        kvs_seq_update_keys(seqs, seq);
        kvs_cache_prefetch_key(seqs->cache, &seq->keys[info->n_keys - 1]); /* for the next plan */
    }
}

/*
 * The entry's step has committed. `tokens` has what it sampled, 1 + n_drafts ids, or is NULL.
 * Returns false if the sequence's load is still open or came short, and then no more is to be done.
 * Otherwise the caller may offer its blocks to a connector, and then calls
 * kvs_seq_release_passed().
 */
static inline bool kvs_seq_commit(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                  const struct kvshm_entry *entry, const uint32_t *tokens)
{
    struct kvshm_seq_info *info = &seq->info;
    uint32_t end = entry->computed_tokens + entry->n_tokens - entry->n_drafts;
    uint32_t n_sampled = tokens && *tokens != KVSHM_NO_TOKEN;

    info->committed_tokens = end;
    if (entry->n_drafts) { /* each accepted draft adds one sampled token, and its KV counts */
        while (n_sampled && n_sampled <= entry->n_drafts && tokens[n_sampled] != KVSHM_NO_TOKEN)
            n_sampled++;
        info->planned_tokens = info->committed_tokens += kvs_excess(n_sampled, 1);
        info->n_drafts = 0;
    }
    if (entry->n_tokens)
        seq->drafted = entry->n_drafts;
    if (info->load == KVSHM_LOAD_OPEN &&
        (!kvs_seq_settle_load(seqs, seq) || info->load == KVSHM_LOAD_OPEN)) {
        if (info->state == KVSHM_SEQ_DRAINING)
            kvs_seq_drained(seqs, seq);
        return false;
    }

    /* After a commit that gave no token, `end` is past the known ones, and nothing is added. */
    if (end == info->n_tokens && (entry->flags & KVSHM_ENTRY_SAMPLES) && !seq->is_finished)
        kvs_seq_append_output(seqs, seq, tokens, n_sampled);

    /*
     * A block that was planned before its last token was known gets its key now. But not while the
     * sequence is in the open plan: a withdrawal would take that key back with the plan's own.
     */
    if (info->committed_tokens >= seq->row_state.due_tokens && !kvs_seq_is_in_plan(seqs, seq))
        kvs_seq_key_committed(seqs, seq);
    return true;
}

/* Release what no later step reads: the blocks behind a window, or all of a drained sequence's. */
static inline void kvs_seq_release_passed(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    if (seq->info.state == KVSHM_SEQ_RUNNING && seqs->cache->config.trims)
        kvs_cache_trim(seqs->cache, seq->row_state.row, seq->info.committed_tokens,
                       seqs->timeline->committed);
    else if (seq->info.state == KVSHM_SEQ_DRAINING && !kvs_seq_is_busy(seqs, seq))
        kvs_seq_drained(seqs, seq);
}

/*
 * The short cut for most commits, if the cache neither trims nor has a connector: one token is
 * appended, and it completes no key. Returns false, with nothing changed, for any other. Without
 * caching, pass UINT32_MAX as hash_tokens.
 */
static inline bool kvs_seq_commit_in_place(struct kvs_seq *seq, const struct kvshm_entry *entry,
                                           uint32_t token, uint32_t hash_tokens)
{
    struct kvshm_seq_info *info = &seq->info;
    uint32_t end = entry->computed_tokens + 1;

    if (entry->n_tokens != 1 || end != info->n_tokens || token == KVSHM_NO_TOKEN ||
        end + 1 >= (info->n_keys + 1) * hash_tokens || end >= seq->row_state.due_tokens ||
        info->state != KVSHM_SEQ_RUNNING || (seq->flags & KVSHM_SEQ_OWN_KEYS) || seq->drafted ||
        seq->created_ns)
        return false;
    info->committed_tokens = end;
    info->n_tokens = end + 1;
    seq->tokens[end] = token;
    return true;
}

#endif
