/* SPDX-License-Identifier: Apache-2.0 */
#ifndef KVS_CACHE_POOL_POOL_REBUILD_H
#define KVS_CACHE_POOL_POOL_REBUILD_H

#include "src/cache/pool/pool.h"

/* Before a rebuild: make a block the last one released. Ignores a stale or impossible block. */
static inline void kvs_pool_restamp(struct kvs_pool *pool, uint32_t block)
{
    if (block < pool->n_blocks && !kvs_pool_is_stale(pool, block))
        pool->blocks[block].released_at = ++pool->counters->releases;
}

/* Before a rebuild of a pool whose blocks no transfer can be using. */
static inline void kvs_pool_forget_pins(struct kvs_pool *pool)
{
    memset(pool->pins, 0, pool->n_blocks * sizeof(*pool->pins));
}

/*
 * Derive the index, the free queue and the counters from the blocks' ground truth. A key is kept if
 * the step that wrote its block is `committed` or earlier. Afterwards each block that had pins has
 * one pin and one hold, and all other blocks are free. It is safe to repeat after a crash.
 */
enum kvshm_status kvs_pool_rebuild(struct kvs_pool *pool, uint64_t committed);

#endif
