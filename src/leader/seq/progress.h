/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What one entry of a step does to its sequence: when it is planned, withdrawn or committed. These
 * run for many sequences in every step, which is why they are inline.
 */
#ifndef KVS_LEADER_SEQ_PROGRESS_H
#define KVS_LEADER_SEQ_PROGRESS_H

#include "src/cache/allocate.h"
#include "src/cache/keying.h"
#include "src/cache/moves.h"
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

/* Whether an entry with slots up to slot_tokens, and tokens up to known_tokens, calls the cache. */
static inline bool kvs_seq_needs_allocation(const struct kvs_seq *seq, uint32_t slot_tokens,
                                            uint32_t known_tokens)
{
    return slot_tokens > seq->row_state.room_tokens || known_tokens >= seq->row_state.due_tokens;
}

/* Take back kvs_seq_plan() alone. */
static inline void kvs_seq_step_back(struct kvs_seq *seq)
{
    seq->info.n_drafts = 0;
    seq->info.planned_tokens = seq->undo.planned_tokens;
    seq->last_step = seq->undo.last_step;
}

/* Take back the sequence's entry in the open plan, whose block operations are `ops`. */
static inline void kvs_seq_unplan(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                  const struct kvshm_entry *entry, struct kvs_block_ops *ops)
{
    if (seq->undo.allocated) {
        kvs_cache_undo(seqs->cache, seq->row_state.row, ops, seq->last_step);
        seq->row_state = seq->undo.row_state;
    }
    kvs_seq_step_back(seq);
    if (entry->flags & KVSHM_ENTRY_STARTS)
        kvs_seq_vacate(seqs, seq);
    else
        kvs_seq_key_committed(seqs, seq); /* what kvs_seq_key_if_due() had to put off */
}

/* How many of an entry's ids are tokens: the accepted drafts, and the one sampled after them. */
static inline uint32_t kvs_count_sampled(const uint32_t *tokens, uint32_t n_drafts)
{
    uint32_t n = *tokens != KVSHM_NO_TOKEN;

    while (n_drafts && n && n <= n_drafts && tokens[n] != KVSHM_NO_TOKEN)
        n++;
    return n;
}

/* The length at which it has tokens for another key. */
static inline uint32_t kvs_seq_next_key_tokens(const struct kvs_config *config,
                                               const struct kvs_seq *seq)
{
    return config->caching
               ? (seq->info.n_keys + 1) * config->hash_tokens + kvs_config_hashed_peek(config)
               : UINT32_MAX;
}

static inline void kvs_seq_append_output(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                         const uint32_t *tokens, uint32_t n_tokens)
{
    const struct kvs_config *config = &seqs->cache->config;
    struct kvshm_seq_info *info = &seq->info;

    for (uint32_t i = 0; i < n_tokens; i++)
        seq->tokens[info->n_tokens++] = seq->last_token = tokens[i];
    kvs_total_add(&seqs->totals->generated_tokens, n_tokens);
    if (!seq->first_output_step && n_tokens) {
        kvs_timing_add_first_token(&seqs->timing, seqs->timeline->committed, seq->created_ns);
        seq->first_output_step = seqs->timeline->committed;
    }
    if ((seq->flags & KVSHM_SEQ_OWN_KEYS) || info->n_tokens >= kvs_seq_next_key_tokens(config, seq))
        kvs_seq_update_keys(seqs, seq);
}

/*
 * The entry's step has committed. `tokens` has what it sampled, 1 + n_drafts ids, or is NULL.
 * Returns false if the sequence's load is still open or came short, and then no more is to be done.
 * Otherwise the caller calls kvs_seq_key_if_due(), may offer its blocks to a connector, and calls
 * kvs_seq_end_commit().
 */
static inline bool kvs_seq_commit(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                  const struct kvshm_entry *entry, const uint32_t *tokens)
{
    struct kvshm_seq_info *info = &seq->info;
    /* kvs_seq_set_output() may have moved it on since the entry was planned. */
    uint32_t start = kvs_max(entry->computed_tokens, info->committed_tokens);
    uint32_t end = start + entry->n_tokens - entry->n_drafts;
    uint32_t n_sampled = tokens ? kvs_count_sampled(tokens, entry->n_drafts) : 0;

    info->committed_tokens = end;
    if (entry->n_drafts) { /* each accepted draft adds one sampled token, and its KV counts */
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
    return true;
}

/*
 * A block that was planned before its last token was known gets its key at the commit. But not
 * while the sequence is in the open plan: a withdrawal would take that key back with the plan's
 * own.
 */
static inline void kvs_seq_key_if_due(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    if (seq->info.committed_tokens >= seq->row_state.due_tokens && !kvs_seq_is_in_plan(seqs, seq))
        kvs_seq_key_committed(seqs, seq);
}

/*
 * Release what no later step reads: the blocks behind a window, or all of a drained sequence's.
 * Then set quiet_tokens.
 */
static inline void kvs_seq_end_commit(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    const struct kvs_config *config = &seqs->cache->config;
    uint32_t row = seq->row_state.row;

    if (seq->info.state != KVSHM_SEQ_RUNNING) {
        if (!kvs_seq_is_busy(seqs, seq))
            kvs_seq_drained(seqs, seq);
        return;
    }

    uint32_t quiet = kvs_seq_next_key_tokens(config, seq) - 1;
    if (config->trims)
        quiet = kvs_min(quiet, kvs_cache_trim(seqs->cache, row, seq->info.committed_tokens,
                                              seqs->timeline->committed));
    if (config->has_transfers)
        quiet = kvs_min(quiet, kvs_cache_next_save_tokens(seqs->cache, row));
    if (seq->flags & KVSHM_SEQ_OWN_KEYS)
        quiet = 1; /* so that no commit is dense, since each may have to drop keys */
    seq->quiet_tokens =
        seq->first_output_step && seq->info.committed_tokens + 1 == seq->info.n_tokens ? quiet : 0;
}

#endif
