/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Finding the longest prefix that every cache group can resume from. A lookup and a fork leave
 * the hit's blocks in the cache's scratch rows, for the kvs_cache_allocate() that follows, and
 * change nothing else.
 */
#ifndef KVS_CACHE_LOOKUP_H
#define KVS_CACHE_LOOKUP_H

#include "src/cache/coordinator.h"

struct kvs_hit {
    uint32_t n_tokens;
    uint32_t junction_tokens; /* the longest hit of any one group, if that is longer; or zero */
    bool forked;              /* the blocks come from a running row, not from the index */
};

struct kvs_hit kvs_cache_lookup(struct kvs_cache *cache, const struct kvs_prefix *prefix);

/* The length of such a hit in another tier. It leaves the scratch rows alone. */
uint32_t kvs_cache_lookup_in(struct kvs_cache *cache, const struct kvs_prefix *prefix,
                             struct kvs_key_set *set);

/* A hit on the first n_tokens of a running row. Check kvs_cache_can_resume() first. */
struct kvs_hit kvs_cache_fork(struct kvs_cache *cache, uint32_t row, uint32_t n_tokens);

/* False if a hit cannot be a block longer than n_tokens. It probes one key. */
bool kvs_cache_may_hit_more(const struct kvs_cache *cache, const struct kvs_prefix *prefix,
                            uint32_t n_tokens);

#endif
