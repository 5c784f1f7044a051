/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/seq/truncate.h"

#include "src/leader/seq/hit.h"
#include "src/leader/seq/keys.h"
#include "src/leader/seq/memory.h"
#include "src/leader/seq/prompt.h"
#include "src/leader/seq/rows.h"

enum kvshm_status kvs_seq_check_truncation(const struct kvs_seq *seq,
                                           struct kvs_truncation *truncation)
{
    uint64_t total = (uint64_t)truncation->n_kept + truncation->n_tokens;

    if (truncation->n_kept > seq->info.n_tokens || !total)
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "it cannot keep %u of its %u tokens and add %u",
                            truncation->n_kept, seq->info.n_tokens, truncation->n_tokens);
    if (total > seq->max_tokens)
        return KVS_FAIL_SEQ(KVSHM_TOO_LARGE, seq, "its max_tokens is %u, not %" PRIu64,
                            seq->max_tokens, total);

    enum kvshm_status status = kvs_tokens_check(truncation->tokens, truncation->n_tokens);
    if (!status)
        status = kvs_key_media_before(&seq->context, truncation->n_kept, &truncation->n_media);
    return status ? KVS_BLAME_SEQ(status, seq) : KVSHM_OK;
}

/* Returns the length that it can go on from, at most n_tokens; or zero if there is none. */
static uint32_t roll_back(struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t n_tokens)
{
    if (seqs->cache->config.has_state)
        return kvs_seq_has_state_at(seqs, seq, n_tokens) ? n_tokens : 0;
    if (n_tokens == seq->info.committed_tokens)
        return n_tokens;
    return kvs_cache_roll_back(seqs->cache, &seq->row_state, n_tokens);
}

static void roll_back_or_preempt(struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t n_tokens)
{
    uint32_t length = roll_back(seqs, seq, n_tokens);

    if (length)
        seq->info.committed_tokens = seq->info.planned_tokens = length;
    else
        kvs_seq_stop(seqs, seq);
}

enum kvshm_status kvs_seq_truncate(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                   const struct kvs_truncation *truncation)
{
    uint32_t n_kept = truncation->n_kept;
    uint32_t total = n_kept + truncation->n_tokens;

    if (total > seq->memory.capacity_tokens) {
        if (kvs_seq_memory_reserve(seqs))
            return KVS_BLAME_SEQ(KVSHM_NO_MEMORY, seq);
        kvs_seq_memory_grow(seqs, seq);
    }

    /* Its last token is always left to compute, for the logits. */
    if (seq->info.state == KVSHM_SEQ_RUNNING)
        roll_back_or_preempt(seqs, seq,
                             kvs_min(kvs_seq_unaffected_tokens(seqs, seq, n_kept), total - 1));
    if (n_kept < seq->info.n_tokens) {
        seq->n_cuts++;
        seq->last_cut_tokens = n_kept;
    }
    if (truncation->n_tokens)
        memmove(seq->tokens + n_kept, truncation->tokens, truncation->n_tokens * sizeof(uint32_t));
    seq->info.n_tokens = total;
    seq->prompt_tokens = truncation->n_tokens ? total : kvs_min(seq->prompt_tokens, n_kept);
    seq->info.n_keys = kvs_min(seq->info.n_keys, kvs_keys_within(&seqs->cache->config, n_kept));
    seq->context.n_media = truncation->n_media;
    seq->parent_tokens = kvs_min(seq->parent_tokens, n_kept);
    seq->junction_tokens = 0;
    seq->last_token = seq->tokens[total - 1];
    seq->quiet_tokens = 0;
    kvs_seq_show_waiting(seqs, seq);
    kvs_seq_update_keys(seqs, seq);
    return KVSHM_OK;
}
