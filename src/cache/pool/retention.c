/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/pool/retention.h"

#include <stdlib.h>

#include "src/base/error.h"

enum {
    WHEEL_TICKS = 4096,
    FIRST_PIN_RING = WHEEL_TICKS,
    ENDLESS_RING = 2 * WHEEL_TICKS, /* of the pins that never expire */
    N_RINGS
};

static enum kvshm_status make_state(struct kvs_pool *pool)
{
    uint32_t n = pool->n_blocks + N_RINGS;

    pool->retention =
        calloc(1, sizeof(struct kvs_retention) + n * sizeof(struct kvs_retention_entry));
    if (!pool->retention)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to retain blocks");
    for (uint32_t head = pool->n_blocks; head < n; head++)
        pool->retention->entries[head] = (struct kvs_retention_entry){.prev = head, .next = head};
    return KVSHM_OK;
}

static void unhang(struct kvs_retention_entry *entries, uint32_t block)
{
    entries[entries[block].prev].next = entries[block].next;
    entries[entries[block].next].prev = entries[block].prev;
}

static void hang(struct kvs_pool *pool, uint32_t block)
{
    struct kvs_retention_entry *entries = pool->retention->entries;
    uint32_t level = entries[block].level;
    uint32_t until_tick = entries[block].until_tick[level - 1];
    uint32_t ring = (level == KVS_PIN_LEVEL ? FIRST_PIN_RING : 0) + until_tick % WHEEL_TICKS;
    uint32_t head = pool->n_blocks + (until_tick == KVS_NEVER ? ENDLESS_RING : ring);

    entries[block].prev = entries[head].prev;
    entries[block].next = head;
    entries[entries[head].prev].next = block;
    entries[head].prev = block;
}

void kvs_retention_erase(struct kvs_retention *retention, uint32_t block)
{
    if (!retention->entries[block].level)
        return;
    unhang(retention->entries, block);
    retention->entries[block] = (struct kvs_retention_entry){0};
}

/* Bring a block's level, its ring, its pin and its lane into line with its expiry times. */
static void settle(struct kvs_pool *pool, uint32_t block)
{
    struct kvs_retention_entry *entries = &pool->retention->entries[block];
    bool was_pinned = entries->level == KVS_PIN_LEVEL;

    if (entries->level)
        unhang(pool->retention->entries, block);
    entries->level = KVS_PIN_LEVEL;
    while (entries->level && entries->until_tick[entries->level - 1] <= pool->retention->now_tick)
        entries->level--;
    if (entries->level)
        hang(pool, block);

    if (was_pinned == (entries->level == KVS_PIN_LEVEL)) {
        kvs_pool_requeue(pool, block);
    } else if (was_pinned) {
        pool->counters->pinned--;
        /* So that it comes to the policy as the other retained blocks do. */
        pool->blocks[block].lane = KVS_LANE_RETAINED;
        kvs_pool_unpin(pool, (int32_t)block);
    } else {
        pool->counters->pinned++;
        kvs_pool_pin(pool, (int32_t)block);
    }
}

enum kvshm_status kvs_retain(struct kvs_pool *pool, const int32_t *ids, uint32_t n, uint32_t level,
                             uint32_t until_tick, uint32_t max_pinned)
{
    if (!pool->retention && make_state(pool))
        return KVSHM_NO_MEMORY;

    struct kvs_retention_entry *entries = pool->retention->entries;
    uint64_t n_pinned = pool->counters->pinned;
    for (uint32_t i = 0; level == KVS_PIN_LEVEL && i < n; i++)
        n_pinned += entries[ids[i]].level != KVS_PIN_LEVEL;
    if (n_pinned > max_pinned)
        return KVS_FAIL(KVSHM_TOO_LARGE,
                        "that would pin %" PRIu64 " blocks, and the pool's max_pinned_blocks is %u",
                        n_pinned, max_pinned);
    while (n--) {
        uint32_t *until = &entries[ids[n]].until_tick[level - 1];

        *until = kvs_max(*until, until_tick);
        settle(pool, (uint32_t)ids[n]);
    }
    return KVSHM_OK;
}

void kvs_retention_end(struct kvs_pool *pool, uint32_t block)
{
    if (!pool->retention || !pool->retention->entries[block].level)
        return;

    struct kvs_retention_entry *entries = &pool->retention->entries[block];
    memset(entries->until_tick, 0, sizeof(entries->until_tick));
    settle(pool, block);
}

void kvs_retention_end_pins(struct kvs_pool *pool)
{
    for (uint32_t ring = FIRST_PIN_RING; pool->retention && ring < N_RINGS; ring++) {
        const struct kvs_retention_entry *head = &pool->retention->entries[pool->n_blocks + ring];

        while (head->next < pool->n_blocks)
            kvs_retention_end(pool, head->next);
    }
}

/* A ring also has the blocks that expire in later turns of the wheel. */
static void expire_in_ring(struct kvs_pool *pool, uint32_t ring)
{
    const struct kvs_retention_entry *entries = pool->retention->entries;
    uint32_t head = pool->n_blocks + ring;

    for (uint32_t block = entries[head].next, next; block != head; block = next) {
        next = entries[block].next;
        if (entries[block].until_tick[entries[block].level - 1] <= pool->retention->now_tick)
            settle(pool, block);
    }
}

void kvs_retention_expire(struct kvs_pool *pool, uint32_t now_tick)
{
    struct kvs_retention *retention = pool->retention;

    if (!retention || now_tick <= retention->now_tick)
        return;

    uint32_t tick = kvs_max(retention->now_tick, kvs_excess(now_tick, WHEEL_TICKS));
    retention->now_tick = now_tick;
    while (tick++ < now_tick) {
        expire_in_ring(pool, FIRST_PIN_RING + tick % WHEEL_TICKS);
        expire_in_ring(pool, tick % WHEEL_TICKS);
    }
}
