/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A decoding sequence in the dense passes of step/decode.h. These do what the general functions of
 * progress.h would, for the entries that are simple enough.
 */
#ifndef KVS_LEADER_SEQ_DECODING_H
#define KVS_LEADER_SEQ_DECODING_H

#include "src/leader/seq/progress.h"

/* ---- Planning ---- */

/* If so, it would pass every check for an entry of its last token, known or pending, and n_drafts.
 */
static inline bool kvs_seq_can_decode(const struct kvs_seq *seq, uint64_t step, uint32_t n_drafts)
{
    const struct kvshm_seq_info *info = &seq->info;

    return seq->quiet_tokens && !info->n_drafts && seq->last_step != step &&
           info->planned_tokens + n_drafts < seq->max_tokens;
}

static inline bool kvs_seq_append_blocks(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                         uint32_t slot_tokens)
{
    uint32_t n_known = seq->info.n_tokens;

    if (!kvs_cache_append(seqs->cache, &seq->row_state, slot_tokens))
        return false;
    if (n_known >= seq->row_state.due_tokens) {
        const struct kvs_prefix prefix = kvs_seq_prefix(seqs, seq);

        kvs_cache_give_keys(seqs->cache, &seq->row_state, &prefix, n_known,
                            n_known == seq->info.planned_tokens, seq->last_step);
    }
    return true;
}

static inline bool kvs_seq_allocate_any(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                        uint32_t slot_tokens, struct kvs_block_ops *ops)
{
    const struct kvs_prefix prefix = kvs_seq_prefix(seqs, seq);
    const struct kvs_alloc_request request = {
        .prefix = &prefix,
        .ops = ops,
        .step = seq->last_step,
        .reach = {seq->undo.planned_tokens, seq->info.planned_tokens, slot_tokens,
                  .encoder_tokens = seq->encoder_tokens},
        .local_tokens = seq->undo.planned_tokens,
        .n_drafts = seq->info.n_drafts,
    };

    return !kvs_cache_allocate(seqs->cache, &seq->row_state, &request, &(struct kvs_demand){0});
}

/*
 * Allocate for that entry, after kvs_seq_plan(). Returns false, with nothing more changed, if the
 * cache refuses.
 */
static inline bool kvs_seq_allocate_decode(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                           uint32_t lookahead_tokens, struct kvs_block_ops *ops)
{
    uint32_t slot_tokens =
        kvs_min(seq->info.planned_tokens + lookahead_tokens, seqs->cache->config.max_seq_tokens);

    seq->undo.row_state = seq->row_state;
    if (kvs_cache_only_appends(seqs->cache) ? !kvs_seq_append_blocks(seqs, seq, slot_tokens)
                                            : !kvs_seq_allocate_any(seqs, seq, slot_tokens, ops))
        return false;
    seq->undo.allocated = true;
    if (seqs->rows.reserved_blocks)
        kvs_seq_lower_reservation(seqs, seq, UINT64_MAX);
    return true;
}

/* The two stages of prefetching for that call. The second reads what the first has fetched. */
static inline void kvs_seq_prefetch_row(const struct kvs_seqs *seqs, const struct kvs_seq *seq)
{
    kvs_prefetch_to_write(&seq->keys);
    kvs_cache_prefetch_row(seqs->cache, seq->row_state.row, seq->undo.planned_tokens);
}

static inline void kvs_seq_prefetch_keying(const struct kvs_seqs *seqs, const struct kvs_seq *seq)
{
    if (seq->info.n_keys && seq->info.n_tokens >= seq->row_state.due_tokens)
        kvs_cache_prefetch_keying(seqs->cache, seq->row_state.row,
                                  &seq->keys[seq->info.n_keys - 1]);
}

/* ---- Committing ---- */

/*
 * Commit an entry that only appends tokens, and return how many. Returns zero, with nothing
 * changed, if there is more to do: see quiet_tokens in struct kvs_seq.
 */
static inline uint32_t kvs_seq_commit_quietly(struct kvs_seq *seq, const struct kvshm_entry *entry,
                                              uint32_t n_drafts, const uint32_t *tokens)
{
    struct kvshm_seq_info *info = &seq->info;
    uint32_t n = kvs_count_sampled(tokens, n_drafts);

    if (!n || entry->computed_tokens + entry->n_tokens - n_drafts != info->n_tokens)
        return 0;

    uint32_t *appended = (uint32_t *)info->tokens + info->n_tokens;
    uint32_t committed = info->n_tokens + n - 1;
    if (committed >= seq->quiet_tokens || committed >= seq->row_state.due_tokens)
        return 0;
    if (n_drafts) {
        info->planned_tokens = committed;
        info->n_drafts = 0;
        for (uint32_t i = 0; i < n - 1; i++)
            appended[i] = tokens[i];
    }
    appended[n - 1] = seq->last_token = tokens[n - 1];
    kvs_prefetch_to_write(appended + KVS_CACHE_LINE / sizeof(*appended)); /* for a later step */
    info->committed_tokens = committed;
    info->n_tokens = committed + 1;
    seq->drafted = n_drafts;
    return n;
}

/* For kvs_seq_commit(): the end of its tokens and of its keys, and the rest of its record. */
static inline void kvs_seq_prefetch_commit(const struct kvs_seqs *seqs, const struct kvs_seq *seq)
{
    const struct kvshm_seq_info *info = &seq->info;
    const struct kvs_config *config = &seqs->cache->config;

    kvs_prefetch(&seq->keys);
    kvs_prefetch(&seq->context.media);
    kvs_prefetch(info->tokens + (size_t)info->n_keys * config->hash_tokens);
    kvs_prefetch(info->keys + (size_t)kvs_excess(info->n_keys, 1) * KVSHM_KEY_BYTES);
    kvs_prefetch_to_write(info->keys +
                          (size_t)(info->n_keys + 2) * KVSHM_KEY_BYTES); /* for later */
    if (config->trims || config->has_transfers)
        kvs_cache_prefetch_passed(seqs->cache, seq->row_state.row);
}

/* After kvs_seq_commit(): the blocks that get a key or are released. */
static inline void kvs_seq_prefetch_settling(const struct kvs_seqs *seqs, const struct kvs_seq *seq)
{
    if (seq->info.committed_tokens >= seq->row_state.due_tokens)
        kvs_seq_prefetch_keying(seqs, seq);
    if (seqs->cache->config.trims)
        kvs_cache_prefetch_passed_blocks(seqs->cache, seq->row_state.row);
}

#endif
