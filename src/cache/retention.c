/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/retention.h"

#include <stdlib.h>

#include "src/base/error.h"

enum {
    WHEEL_S = 4096,
    N_RINGS = WHEEL_S + 1 /* the last is of the claims that never end */
};

static enum kvshm_status make_state(struct kvs_pool *pool)
{
    uint32_t n = pool->n_blocks + N_RINGS;

    pool->retention = calloc(1, sizeof(struct kvs_retention) + n * sizeof(struct kvs_claim));
    if (!pool->retention)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to retain blocks");
    for (uint32_t head = pool->n_blocks; head < n; head++)
        pool->retention->claims[head] = (struct kvs_claim){.prev = head, .next = head};
    return KVSHM_OK;
}

void kvs_retention_erase(struct kvs_retention *retention, uint32_t block)
{
    struct kvs_claim *claim = &retention->claims[block];

    if (!claim->level)
        return;
    retention->claims[claim->prev].next = claim->next;
    retention->claims[claim->next].prev = claim->prev;
    *claim = (struct kvs_claim){0};
}

static void add_claim(struct kvs_pool *pool, int32_t id, struct kvs_claim more)
{
    struct kvs_claim *claims = pool->retention->claims;
    const struct kvs_claim old = claims[id];
    uint32_t until_s = kvs_max(old.until_s, more.until_s);
    uint32_t head = pool->n_blocks + (until_s == KVS_NEVER_S ? WHEEL_S : until_s % WHEEL_S);

    if (more.is_pinned && !old.is_pinned) {
        kvs_pool_pin(pool, id);
        pool->counters->pinned++;
    }
    kvs_retention_erase(pool->retention, (uint32_t)id);
    claims[id] = (struct kvs_claim){until_s, (uint8_t)kvs_max(old.level, more.level),
                                    old.is_pinned || more.is_pinned, claims[head].prev, head};
    claims[claims[head].prev].next = (uint32_t)id;
    claims[head].prev = (uint32_t)id;
    kvs_pool_requeue(pool, (uint32_t)id);
}

enum kvshm_status kvs_retain(struct kvs_pool *pool, const int32_t *ids, uint32_t n,
                             struct kvs_claim claim, uint32_t max_pinned)
{
    if (!pool->retention && make_state(pool))
        return KVSHM_NO_MEMORY;

    uint64_t n_pinned = pool->counters->pinned;
    for (uint32_t i = 0; claim.is_pinned && i < n; i++)
        n_pinned += !pool->retention->claims[ids[i]].is_pinned;
    if (n_pinned > max_pinned)
        return KVS_FAIL(KVSHM_TOO_LARGE,
                        "that would pin %" PRIu64 " blocks, and the pool's max_pinned_blocks is %u",
                        n_pinned, max_pinned);
    while (n--)
        add_claim(pool, ids[n], claim);
    return KVSHM_OK;
}

void kvs_retention_end(struct kvs_pool *pool, uint32_t block)
{
    if (!pool->retention || !pool->retention->claims[block].level)
        return;

    bool was_pinned = pool->retention->claims[block].is_pinned;
    kvs_retention_erase(pool->retention, block);
    if (!was_pinned) {
        kvs_pool_requeue(pool, block);
        return;
    }
    pool->counters->pinned--;
    pool->blocks[block].lane = KVS_LANE_RETAINED; /* so it comes to the policy as the others do */
    kvs_pool_unpin(pool, (int32_t)block);
}

static void end_in_ring(struct kvs_pool *pool, const struct kvs_claim *claims, uint32_t ring,
                        uint32_t now_s)
{
    uint32_t head = pool->n_blocks + ring;

    for (uint32_t block = claims[head].next, next; block != head; block = next) {
        next = claims[block].next;
        if (claims[block].until_s <= now_s)
            kvs_retention_end(pool, block);
    }
}

void kvs_retention_end_all(struct kvs_pool *pool)
{
    for (uint32_t ring = 0; pool->retention && ring < N_RINGS; ring++)
        end_in_ring(pool, pool->retention->claims, ring, KVS_NEVER_S);
}

void kvs_retention_expire(struct kvs_pool *pool, uint32_t now_s)
{
    struct kvs_retention *retention = pool->retention;

    if (!retention)
        return;
    retention->expired_s = kvs_max(retention->expired_s, kvs_excess(now_s, WHEEL_S));
    while (retention->expired_s < now_s)
        end_in_ring(pool, retention->claims, ++retention->expired_s % WHEEL_S, now_s);
}
