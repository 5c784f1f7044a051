/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Blocks that the engine wants kept. A retained block that is free waits in the lane of its level,
 * and is evicted only when the policy has no block left. A pinned block has a hold, so it is not
 * free at all. wheel.h records the levels and when they expire.
 */
#ifndef KVS_CACHE_POOL_RETENTION_H
#define KVS_CACHE_POOL_RETENTION_H

#include "src/cache/pool/pool.h"

/*
 * Retain n different blocks that have keys, at that level, until that tick or longer. The first
 * call allocates. KVSHM_TOO_LARGE, with nothing changed: more than max_pinned would be pinned.
 */
enum kvshm_status kvs_retention_extend(struct kvs_pool *pool, const int32_t *ids, uint32_t n,
                                       uint32_t level, uint32_t until_tick, uint32_t max_pinned);

/* End a block's retention at all levels. */
void kvs_retention_end(struct kvs_pool *pool, uint32_t block);

/* Do that for every pinned block. */
void kvs_retention_end_pins(struct kvs_pool *pool);

/* End the levels that expire by now_tick. */
void kvs_retention_expire(struct kvs_pool *pool, uint32_t now_tick);

#endif
