/* SPDX-License-Identifier: Apache-2.0 */
/* Finding where a sequence's KV already is: in the prefix cache, or in its parent's row. */
#ifndef KVS_LEADER_SEQ_HIT_H
#define KVS_LEADER_SEQ_HIT_H

#include "src/cache/lookup.h"
#include "src/leader/seq/seq.h"

/* The longer of those two hits. It calls kvs_seq_renew_keys() first. */
struct kvs_hit kvs_seq_lookup(struct kvs_seqs *seqs, struct kvs_seq *seq);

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

/* False if its hit cannot be a block longer than n_tokens. Much quicker than a lookup. */
bool kvs_seq_may_hit_more(struct kvs_seqs *seqs, struct kvs_seq *seq, uint32_t n_tokens);

#endif
