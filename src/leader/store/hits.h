/* SPDX-License-Identifier: Apache-2.0 */
/* How much of a sequence the store has, by the same rules as a lookup in the pool. */
#ifndef KVS_LEADER_STORE_HITS_H
#define KVS_LEADER_STORE_HITS_H

#include "src/leader/store/store_link.h"

static inline bool kvs_store_may_serve(const struct kvs_store_link *link, const struct kvs_seq *seq)
{
    return link->is_usable && !kvs_seq_is_stale(link->seqs, seq) &&
           !(seq->flags & KVSHM_SEQ_NO_LOOKUP);
}

/* The longest hit in the tiers down to the memory or the disk, given the pool's hit. */
uint32_t kvs_store_lookup(const struct kvs_store_link *link, const struct kvs_seq *seq,
                          uint32_t pool_tokens, enum kvshm_tier lowest);

/* The longest hit in that one tier. */
uint32_t kvs_store_lookup_only(const struct kvs_store_link *link, const struct kvs_seq *seq,
                               enum kvshm_tier tier);

/* Whether the memory has an object; or the disk, if the lowest tier is that. */
static inline bool kvs_store_has_down_to(const struct kvs_store *store, enum kvshm_tier lowest,
                                         const struct kvs_object_name *name)
{
    return kvs_store_index_hit(&store->memory, &name->key, name->bytes).record ||
           (lowest == KVSHM_TIER_DISK &&
            kvs_store_index_hit(&store->disk, &name->key, name->bytes).record);
}

#endif
