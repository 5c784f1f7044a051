/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/pool/retention.h"

#include "src/base/error.h"

/* Bring a block's pin and its lane into line with its expiry times. */
static void settle(struct kvs_pool *pool, uint32_t block)
{
    bool was_pinned = kvs_wheel_level(pool->retention, block) == KVS_PIN_LEVEL;

    kvs_wheel_update(pool->retention, block);
    if (was_pinned == (kvs_wheel_level(pool->retention, block) == KVS_PIN_LEVEL)) {
        kvs_pool_requeue(pool, block);
    } else if (was_pinned) {
        pool->counters->pinned--;
        /* The policy must not take the lane from before the pin for the block's present class. */
        pool->blocks[block].lane = KVS_LANE_RETAINED;
        kvs_pool_unpin(pool, (int32_t)block);
    } else {
        pool->counters->pinned++;
        kvs_pool_pin(pool, (int32_t)block);
    }
}

enum kvshm_status kvs_retention_extend(struct kvs_pool *pool, const int32_t *ids, uint32_t n,
                                       uint32_t level, uint32_t until_tick, uint32_t max_pinned)
{
    if (!pool->retention && !(pool->retention = kvs_wheel_create(pool->n_blocks)))
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to retain blocks");

    struct kvs_retention_entry *entries = pool->retention->entries;
    uint64_t n_pinned = pool->counters->pinned;
    for (uint32_t i = 0; level == KVS_PIN_LEVEL && i < n; i++)
        n_pinned += entries[ids[i]].level != KVS_PIN_LEVEL;
    if (n_pinned > max_pinned)
        return KVS_FAIL(KVSHM_TOO_LARGE,
                        "that would pin %" PRIu64 " blocks, and the pool's max_pinned_blocks is %u",
                        n_pinned, max_pinned);
    while (n--) { /* last block first, so that a prefix is evicted after its suffixes */
        uint32_t *until = &entries[ids[n]].until_tick[level - 1];

        *until = kvs_max(*until, until_tick);
        settle(pool, (uint32_t)ids[n]);
    }
    return KVSHM_OK;
}

void kvs_retention_end(struct kvs_pool *pool, uint32_t block)
{
    if (!kvs_wheel_level(pool->retention, block))
        return;

    struct kvs_retention_entry *entry = &pool->retention->entries[block];
    memset(entry->until_tick, 0, sizeof(entry->until_tick));
    settle(pool, block);
}

void kvs_retention_end_pins(struct kvs_pool *pool)
{
    for (uint32_t ring = KVS_FIRST_PIN_RING; pool->retention && ring < KVS_WHEEL_RINGS; ring++)
        while (kvs_wheel_first(pool->retention, ring) < pool->n_blocks)
            kvs_retention_end(pool, kvs_wheel_first(pool->retention, ring));
}

/* The ring also has blocks that expire in later turns of the wheel, and those stay. */
static void expire_in_ring(struct kvs_pool *pool, uint32_t ring)
{
    const struct kvs_wheel *wheel = pool->retention;

    for (uint32_t block = kvs_wheel_first(wheel, ring), next; block < pool->n_blocks;
         block = next) {
        const struct kvs_retention_entry *entry = &wheel->entries[block];

        next = kvs_wheel_next(wheel, block);
        if (entry->until_tick[entry->level - 1] <= wheel->now_tick)
            settle(pool, block);
    }
}

void kvs_retention_expire(struct kvs_pool *pool, uint32_t now_tick)
{
    struct kvs_wheel *wheel = pool->retention;

    if (!wheel || now_tick <= wheel->now_tick)
        return;

    uint32_t tick = kvs_max(wheel->now_tick, kvs_excess(now_tick, KVS_WHEEL_TICKS));
    wheel->now_tick = now_tick;
    while (tick++ < now_tick) {
        expire_in_ring(pool, KVS_FIRST_PIN_RING + tick % KVS_WHEEL_TICKS);
        expire_in_ring(pool, tick % KVS_WHEEL_TICKS);
    }
}
