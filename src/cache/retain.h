/* SPDX-License-Identifier: Apache-2.0 */
/* Keeping the cached blocks of a run of keys for longer, or evicting them at once. */
#ifndef KVS_CACHE_RETAIN_H
#define KVS_CACHE_RETAIN_H

#include "src/cache/coordinator.h"
#include "src/cache/pool/retention.h"

/* What the engine wants for some blocks. */
struct kvs_retain_request {
    uint32_t level;      /* from 1 to KVS_PIN_LEVEL; or zero, to end their retention */
    uint32_t until_tick; /* or KVS_NEVER */
    uint64_t committed;  /* the last committed step; blocks of later steps are passed over */
};

/*
 * Apply the request to the blocks, in any cache group, that have one of these keys. *n_blocks
 * counts them. KVSHM_TOO_LARGE, with nothing changed: that would pin more than max_pinned_blocks.
 */
enum kvshm_status kvs_cache_retain(struct kvs_cache *cache, const struct kvs_key *keys,
                                   uint32_t n_keys, const struct kvs_retain_request *request,
                                   uint32_t *n_blocks);

/*
 * End the retention of each block that has one of these keys, and evict those that nothing else
 * holds. Returns how many were evicted.
 */
uint32_t kvs_cache_forget(struct kvs_cache *cache, const struct kvs_key *keys, uint32_t n_keys);

/* Whether any block was ever retained. Until then, nobody need read the clock for the next two. */
static inline bool kvs_cache_uses_retention(const struct kvs_cache *cache)
{
    return cache->pool.retention;
}

static inline bool kvs_cache_expiry_is_due(const struct kvs_cache *cache, uint32_t now_tick)
{
    return now_tick > cache->pool.retention->now_tick;
}

/* End the retention whose time has come. */
static inline void kvs_cache_expire(struct kvs_cache *cache, uint32_t now_tick)
{
    kvs_retention_expire(&cache->pool, now_tick);
}

#endif
