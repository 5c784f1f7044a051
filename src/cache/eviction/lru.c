/* SPDX-License-Identifier: Apache-2.0 */
/* vLLM's order: the block that was released longest ago goes first. */
#include "src/cache/eviction/policies.h"
#include "src/cache/pool/pool.h"

static void lru_add(struct kvs_pool *pool, uint32_t block)
{
    kvs_queue_append(pool->blocks, pool->lanes, KVS_LANE_POLICY, block);
}

static uint32_t lru_choose(struct kvs_pool *pool)
{
    return pool->lanes[KVS_LANE_POLICY].first;
}

const struct kvs_eviction kvs_eviction_lru = {.name = "lru", .add = lru_add, .choose = lru_choose};
