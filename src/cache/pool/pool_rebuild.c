/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Rebuilding the pool that a dead leader left. Only the ground truth is read (see block.h), and
 * even that is checked. The rebuild can itself die at any store, so it changes the ground truth
 * only in ways that another rebuild can start from: it drops a key, or lowers a block's pins to 1.
 */
#include "src/cache/pool/pool_rebuild.h"

#include <stdlib.h>

#include "src/base/error.h"
#include "src/base/sort.h"

enum {
    AHEAD = 16
};

static bool has_sound_key(const struct kvs_pool *pool, uint32_t id, uint64_t committed)
{
    const struct kvs_block *record = &pool->blocks[id];

    return record->state < KVS_BLOCK_STATES && (record->state & KVS_BLOCK_KEYED) &&
           record->written_step <= committed && !kvs_pool_is_stale(pool, id);
}

static void reset_blocks(struct kvs_pool *pool, uint64_t committed)
{
    pool->blocks[KVSHM_NULL_BLOCK] = (struct kvs_block){0};
    for (uint32_t id = 1; id < pool->n_blocks; id++) {
        struct kvs_block *block = &pool->blocks[id];

        if (block->state & KVS_BLOCK_HELD) /* its label is from before it was hit */
            block->lane = KVS_LANE_EMPTY;
        block->refs = pool->pins[id] = pool->pins[id] != 0;
        block->state = (uint8_t)((has_sound_key(pool, id, committed) ? KVS_BLOCK_KEYED : 0) |
                                 (block->refs ? KVS_BLOCK_HELD : 0));
    }
}

static void relink_partial_keys(struct kvs_pool *pool, uint64_t committed)
{
    if (pool->n_partial_keys)
        memset(pool->first_partial_key, 0, pool->n_blocks * sizeof(*pool->first_partial_key));
    pool->counters->unused_partial_key = 0;
    for (uint32_t id = pool->n_blocks + pool->n_partial_keys; id-- > pool->n_blocks;) {
        struct kvs_block *partial = &pool->blocks[id];
        bool stays =
            has_sound_key(pool, id, committed) && partial->owner && partial->owner < pool->n_blocks;
        uint32_t *list =
            stays ? &pool->first_partial_key[partial->owner] : &pool->counters->unused_partial_key;

        partial->state = stays ? KVS_BLOCK_KEYED : KVS_BLOCK_EMPTY;
        partial->next = *list;
        *list = id;
        if (stays)
            pool->blocks[partial->owner].state |= KVS_BLOCK_PARTIAL;
    }
}

static void reindex(struct kvs_pool *pool)
{
    struct kvs_index *index = &pool->index;
    uint32_t n_records = pool->n_blocks + pool->n_partial_keys;

    memset(index->buckets, 0, (index->mask + (size_t)1) * sizeof(*index->buckets));
    memset(index->duplicates, 0, n_records * sizeof(*index->duplicates));
    for (uint32_t id = 1; id < n_records; id++) {
        if (id + AHEAD < n_records)
            kvs_index_prefetch(index, &pool->blocks[id + AHEAD].key,
                               pool->blocks[id + AHEAD].group);
        if (pool->blocks[id].state & KVS_BLOCK_KEYED)
            kvs_index_add(index, id);
    }
}

/* `room` is for twice the blocks. */
static void requeue(struct kvs_pool *pool, struct kvs_sort_item *room)
{
    struct kvs_pool_counters *counters = pool->counters;
    uint32_t cursor = 0;
    uint32_t n = 0;

    memset(counters->in_state, 0, sizeof(counters->in_state));
    for (uint32_t id = 1; id < pool->n_blocks; id++) {
        const struct kvs_block *block = &pool->blocks[id];

        counters->in_state[block->state]++;
        if (block->state == KVS_BLOCK_EMPTY)
            kvs_pool_enqueue(pool, id, &cursor);
        else if (!block->refs)
            room[n++] = (struct kvs_sort_item){block->released_at, id};
    }

    const struct kvs_sort_item *order = kvs_sort(room, room + n, n);
    for (uint32_t i = 0; i < n; i++) {
        if (i + AHEAD < n)
            kvs_prefetch_to_write(&pool->blocks[order[i + AHEAD].id]);
        kvs_pool_enqueue(pool, (uint32_t)order[i].id, &cursor);
    }
    counters->pinned = counters->stale = 0;
    counters->min_free = kvs_min(counters->min_free, kvs_pool_free_blocks(pool));
}

enum kvshm_status kvs_pool_rebuild(struct kvs_pool *pool, uint64_t committed)
{
    struct kvs_sort_item *room = reallocarray(NULL, pool->n_blocks, 2 * sizeof(*room));

    if (!room)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to rebuild %u blocks", pool->n_blocks);
    reset_blocks(pool, committed);
    relink_partial_keys(pool, committed);
    reindex(pool);
    requeue(pool, room);
    free(room);
    return KVSHM_OK;
}
