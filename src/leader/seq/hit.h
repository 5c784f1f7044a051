/* SPDX-License-Identifier: Apache-2.0 */
/* Finding where a sequence's KV already is: in the prefix cache, or in its parent's row. */
#ifndef KVS_LEADER_SEQ_HIT_H
#define KVS_LEADER_SEQ_HIT_H

#include "src/cache/lookup.h"
#include "src/leader/seq/seq.h"

/* The longer of those two hits. It calls kvs_seq_renew_keys() first. */
struct kvs_hit kvs_seq_lookup(struct kvs_seqs *seqs, struct kvs_seq *seq);

/* The same without the recurrent groups, and in whole blocks. A load must go on from there. */
struct kvs_hit kvs_seq_lookup_attention(struct kvs_seqs *seqs, struct kvs_seq *seq);

/*
 * How many of a running sequence's committed tokens keep their KV, if its tokens from n_kept on are
 * replaced. A drafter's KV also depends on the peek_tokens after each position.
 */
static inline uint32_t kvs_seq_unaffected_tokens(const struct kvs_seqs *seqs,
                                                 const struct kvs_seq *seq, uint32_t n_kept)
{
    return kvs_min(seq->info.committed_tokens, kvs_excess(n_kept, seqs->cache->config.peek_tokens));
}

/* Whether a running sequence's recurrent states are of exactly that length, and will stay so. */
bool kvs_seq_has_state_at(const struct kvs_seqs *seqs, const struct kvs_seq *seq,
                          uint32_t n_tokens);

/* A search for the longest hit among waiting sequences, with few lookups. It starts out zeroed. */
struct kvs_hit_contest {
    uint32_t longest_tokens;
    uint32_t futile_tokens; /* the full-attention groups have this much of many, and to no avail */
    uint32_t last_junction_tokens;
    uint32_t n_in_vain;
};

/* Whether the sequence has the longest hit so far. */
bool kvs_hit_contest_enter(struct kvs_hit_contest *contest, struct kvs_seqs *seqs,
                           struct kvs_seq *seq);

#endif
