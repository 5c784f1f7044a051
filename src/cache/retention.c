/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/retention.h"

#include <stdlib.h>

#include "src/base/error.h"

static enum kvshm_status make_state(struct kvs_pool *pool)
{
    size_t n = pool->n_blocks;
    struct kvs_retention *state = calloc(
        1, sizeof(*state) + n * (sizeof(*state->claims) + sizeof(*state->claimed) + sizeof(bool)));

    if (!state)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to retain blocks");
    state->claims = (struct kvs_claim *)(state + 1);
    state->claimed = (uint32_t *)(state->claims + n);
    state->is_listed = (bool *)(state->claimed + n);
    state->next_expiry_s = UINT32_MAX;
    pool->retention = state;
    return KVSHM_OK;
}

static void add_claim(struct kvs_pool *pool, int32_t id, struct kvs_claim more)
{
    struct kvs_retention *state = pool->retention;
    struct kvs_claim *claim = &state->claims[id];

    if (!state->is_listed[id])
        state->claimed[state->n_claimed++] = (uint32_t)id;
    state->is_listed[id] = true;
    if (more.is_pinned && !claim->is_pinned) {
        kvs_pool_hold(pool, &id, 1);
        pool->pins[id]++;
        state->n_pinned++;
    }
    *claim = (struct kvs_claim){kvs_max(claim->until_s, more.until_s),
                                (uint8_t)kvs_max(claim->priority, more.priority),
                                claim->is_pinned || more.is_pinned};
    state->next_expiry_s = kvs_min(state->next_expiry_s, claim->until_s);
    kvs_pool_requeue(pool, (uint32_t)id);
}

/* Last first, as in a release, so that a prefix outlives its suffixes. */
enum kvshm_status kvs_retain(struct kvs_pool *pool, const int32_t *ids, uint32_t n,
                             struct kvs_claim claim, uint32_t max_pinned)
{
    if (!pool->retention && make_state(pool))
        return KVSHM_NO_MEMORY;

    uint64_t n_pinned = pool->retention->n_pinned;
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
    struct kvs_retention *state = pool->retention;

    if (!state || !state->claims[block].priority)
        return;

    bool was_pinned = state->claims[block].is_pinned;
    state->claims[block] = (struct kvs_claim){0};
    state->n_pinned -= was_pinned;
    if (was_pinned)
        kvs_pool_unpin(pool, (int32_t)block);
    else
        kvs_pool_requeue(pool, block);
}

void kvs_retention_expire(struct kvs_pool *pool, uint32_t now_s)
{
    struct kvs_retention *state = pool->retention;
    uint32_t n_left = 0;

    if (!state || now_s < state->next_expiry_s)
        return;
    state->next_expiry_s = UINT32_MAX;
    for (uint32_t i = 0; i < state->n_claimed; i++) {
        uint32_t block = state->claimed[i];
        const struct kvs_claim *claim = &state->claims[block];

        if (claim->until_s <= now_s)
            kvs_retention_end(pool, block);
        state->is_listed[block] = claim->priority;
        if (claim->priority) {
            state->claimed[n_left++] = block;
            state->next_expiry_s = kvs_min(state->next_expiry_s, claim->until_s);
        }
    }
    state->n_claimed = n_left;
}
