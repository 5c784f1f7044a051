/* SPDX-License-Identifier: Apache-2.0 */
/* A sequence's keys: computing them from its tokens, and giving them to its blocks. */
#ifndef KVS_LEADER_SEQ_KEYS_H
#define KVS_LEADER_SEQ_KEYS_H

#include "src/leader/seq/seq.h"

/* The model or the epoch has changed. This makes all present sequences stale. */
void kvs_seqs_set_origin(struct kvs_seqs *seqs, const struct kvs_model *model);

/*
 * Make a stale sequence's keys again for the present model, if it is waiting. One that has blocks
 * stays stale, since its KV was computed at least in part with the old weights.
 */
void kvs_seq_renew_keys(const struct kvs_seqs *seqs, struct kvs_seq *seq);

/*
 * Bring n_keys into line with the tokens: hash the units that they have completed. With
 * KVSHM_SEQ_OWN_KEYS, drop the keys beyond the tokens instead.
 */
void kvs_seq_update_keys(const struct kvs_seqs *seqs, struct kvs_seq *seq);

/* For KVSHM_SEQ_OWN_KEYS. KVSHM_INVALID: that would be more keys than it has tokens for. */
enum kvshm_status kvs_seq_add_keys(const struct kvs_seqs *seqs, struct kvs_seq *seq,
                                   const uint8_t *digests, uint32_t n_keys);

/* Give keys to the blocks that committed steps have filled. It must not be in the open plan. */
void kvs_seq_key_committed(struct kvs_seqs *seqs, struct kvs_seq *seq);

/* For a sequence that is about to leave its row: see kvs_cache_key_last(). It may be repeated. */
void kvs_seq_key_last(struct kvs_seqs *seqs, const struct kvs_seq *seq);

/* The sequence as the cache sees it. */
static inline struct kvs_prefix kvs_seq_prefix(const struct kvs_seqs *seqs,
                                               const struct kvs_seq *seq)
{
    const struct kvs_config *config = &seqs->cache->config;
    uint32_t n_keys = seq->info.n_keys;

    if (seq->flags & KVSHM_SEQ_OWN_KEYS) /* a key can come before its last token is committed */
        n_keys = kvs_min(n_keys, kvs_keys_within(config, seq->info.n_tokens));
    return (struct kvs_prefix){
        .owner = seq,
        .keys = seq->keys,
        .hashed_tokens = n_keys * config->hash_tokens,
        .n_tokens = seq->info.n_tokens,
        .prompt_tokens = seq->prompt_tokens,
        .junction_tokens = seq->junction_tokens,
        .gets_no_keys = kvs_seq_is_stale(seqs, seq) || seq->has_own_load,
    };
}

/* The same, but with only the keys of the tokens whose KV has committed. */
static inline struct kvs_prefix kvs_seq_committed_prefix(const struct kvs_seqs *seqs,
                                                         const struct kvs_seq *seq)
{
    struct kvs_prefix prefix = kvs_seq_prefix(seqs, seq);

    prefix.hashed_tokens =
        kvs_min(prefix.hashed_tokens,
                kvs_round_down(seq->info.committed_tokens, seqs->cache->config.hash_tokens));
    return prefix;
}

#endif
