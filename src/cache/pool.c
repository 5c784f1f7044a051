/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/pool.h"

#include <stdatomic.h>

#include "src/base/error.h"

/*
 * The one place where a state changes. The fences order the ground truth for whoever finds it
 * after this process has died. Only the compiler needs telling: a dead process has no stores left
 * in flight.
 */
static void set_state(struct kvs_pool *pool, struct kvs_block *block, unsigned state)
{
    pool->counters->in_state[block->state]--;
    pool->counters->in_state[state]++;
    atomic_signal_fence(memory_order_seq_cst);
    block->state = (uint16_t)state;
    atomic_signal_fence(memory_order_seq_cst);
}

static void note_low_water(struct kvs_pool *pool)
{
    pool->counters->min_free = kvs_min(pool->counters->min_free, kvs_pool_free_blocks(pool));
}

void kvs_pool_carve(struct kvs_pool *pool, struct kvs_arena *arena, uint32_t n_blocks,
                    const struct kvs_eviction *eviction, uint64_t seed)
{
    pool->counters = kvs_arena_take(arena, 1, sizeof(*pool->counters));
    pool->blocks = kvs_arena_take(arena, n_blocks, sizeof(*pool->blocks));
    kvs_index_carve(&pool->index, arena, pool->blocks, n_blocks, seed);
    pool->eviction = eviction;
    pool->n_blocks = n_blocks;
}

void kvs_pool_format(struct kvs_pool *pool)
{
    uint32_t cursor = 0;

    for (uint32_t id = 1; id < pool->n_blocks; id++)
        pool->eviction->add(pool->blocks, id, &cursor);
    pool->counters->in_state[KVS_BLOCK_EMPTY] = pool->n_blocks - 1;
    pool->counters->min_free = pool->n_blocks - 1;
}

enum kvshm_status kvs_pool_take(struct kvs_pool *pool, uint32_t n, int32_t *ids)
{
    if (n > kvs_pool_free_blocks(pool))
        return KVS_FAIL(KVSHM_NO_ROOM, "needs %u blocks, %u are free", n,
                        kvs_pool_free_blocks(pool));

    for (uint32_t i = 0; i < n; i++) {
        uint32_t id = pool->eviction->pop(pool->blocks);
        struct kvs_block *block = &pool->blocks[id];

        pool->counters->evictions += block->state & KVS_BLOCK_KEYED;
        kvs_pool_drop_key(pool, id);
        block->refs = 1;
        set_state(pool, block, KVS_BLOCK_HELD);
        ids[i] = (int32_t)id;
    }
    note_low_water(pool);
    return KVSHM_OK;
}

void kvs_pool_hold(struct kvs_pool *pool, const int32_t *ids, uint32_t n)
{
    for (uint32_t i = 0; i < n; i++) {
        struct kvs_block *block = &pool->blocks[ids[i]];

        if (ids[i] != KVSHM_NULL_BLOCK && block->refs++ == 0) {
            pool->eviction->remove(pool->blocks, (uint32_t)ids[i]);
            set_state(pool, block, block->state | KVS_BLOCK_HELD);
        }
    }
    note_low_water(pool);
}

/* An id may occur twice, so the only way to check the counts is to lower them. */
static enum kvshm_status lower_refs(struct kvs_pool *pool, const int32_t *ids, uint32_t n)
{
    for (uint32_t i = 0; i < n; i++) {
        int32_t id = ids[i];

        if (id == KVSHM_NULL_BLOCK)
            continue;
        if ((uint32_t)id < pool->n_blocks && pool->blocks[id].refs > 0) {
            pool->blocks[id].refs--;
            continue;
        }
        while (i--)
            pool->blocks[ids[i]].refs += ids[i] != KVSHM_NULL_BLOCK;
        return KVS_FAIL(KVSHM_INVALID, "cannot release block %d: nobody holds it", id);
    }
    return KVSHM_OK;
}

enum kvshm_status kvs_pool_release(struct kvs_pool *pool, const int32_t *ids, uint32_t n)
{
    enum kvshm_status status = lower_refs(pool, ids, n);
    uint32_t cursor = 0;

    if (status)
        return status;
    while (n--) {
        struct kvs_block *block = &pool->blocks[ids[n]];

        /* The state passes over the null block, and over an id that was already queued. */
        if (block->refs == 0 && (block->state & KVS_BLOCK_HELD)) {
            block->released_at = ++pool->counters->releases;
            set_state(pool, block, block->state & KVS_BLOCK_KEYED);
            pool->eviction->add(pool->blocks, (uint32_t)ids[n], &cursor);
        }
    }
    return KVSHM_OK;
}

void kvs_pool_give_key(struct kvs_pool *pool, uint32_t block, const struct kvs_key *key,
                       uint32_t group, uint64_t step)
{
    struct kvs_block *record = &pool->blocks[block];

    record->key = *key;
    record->written_step = step;
    record->group = (uint16_t)group;
    set_state(pool, record, KVS_BLOCK_HELD | KVS_BLOCK_KEYED);
    kvs_index_add(&pool->index, block);
}

void kvs_pool_drop_key(struct kvs_pool *pool, uint32_t block)
{
    struct kvs_block *record = &pool->blocks[block];

    if (record->state & KVS_BLOCK_KEYED) {
        set_state(pool, record, record->state & KVS_BLOCK_HELD);
        kvs_index_remove(&pool->index, block);
    }
}

void kvs_pool_drop_idle_keys(struct kvs_pool *pool)
{
    for (uint32_t id = 1; id < pool->n_blocks; id++)
        if (!pool->blocks[id].refs)
            kvs_pool_drop_key(pool, id);
}

enum kvshm_status kvs_pool_reset(struct kvs_pool *pool)
{
    uint32_t held = pool->n_blocks - 1 - kvs_pool_free_blocks(pool);

    if (held)
        return KVS_FAIL(KVSHM_BUSY, "cannot reset the cache: sequences hold %u blocks", held);
    kvs_pool_drop_idle_keys(pool);
    return KVSHM_OK;
}
