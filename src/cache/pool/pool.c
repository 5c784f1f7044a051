/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/pool/pool.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "src/base/error.h"

/*
 * The one place where a block's state changes. The fences keep the stores of the ground truth in
 * the order that block.h relies on. They need only bind the compiler: a successor reads the memory
 * after this process has died, and by then all of its stores have arrived.
 */
static void store_state(struct kvs_block *record, unsigned state)
{
    atomic_signal_fence(memory_order_seq_cst);
    record->state = (uint8_t)state;
    atomic_signal_fence(memory_order_seq_cst);
}

static void change_state(struct kvs_pool *pool, struct kvs_block *block, unsigned set,
                         unsigned clear)
{
    unsigned state = (block->state | set) & ~clear;

    pool->counters->in_state[block->state]--;
    pool->counters->in_state[state]++;
    store_state(block, state);
}

static void note_low_water(struct kvs_pool *pool)
{
    pool->counters->min_free = kvs_min(pool->counters->min_free, kvs_pool_free_blocks(pool));
}

void kvs_pool_carve(struct kvs_pool *pool, struct kvs_arena *arena, uint32_t n_blocks,
                    uint32_t n_partial_keys, const struct kvs_eviction *eviction, uint64_t seed)
{
    pool->counters = kvs_arena_take(arena, 1, sizeof(*pool->counters));
    pool->blocks = kvs_arena_take(arena, n_blocks + n_partial_keys, sizeof(*pool->blocks));
    pool->first_partial_key =
        kvs_arena_take(arena, n_partial_keys ? n_blocks : 0, sizeof(*pool->first_partial_key));
    pool->pins = kvs_arena_take(arena, n_blocks, sizeof(*pool->pins));
    pool->learned =
        kvs_arena_take(arena, eviction->learned_bytes ? eviction->learned_bytes(n_blocks) : 0, 1);
    kvs_index_carve(&pool->index, arena, pool->blocks, n_blocks + n_partial_keys, seed);
    pool->n_partial_keys = n_partial_keys;
    pool->eviction = eviction;
    pool->n_blocks = n_blocks;
}

enum kvshm_status kvs_pool_open(struct kvs_pool *pool)
{
    if (pool->eviction->open && !(pool->policy = pool->eviction->open(pool)))
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for the eviction policy");
    return KVSHM_OK;
}

void kvs_pool_close(struct kvs_pool *pool)
{
    free(pool->policy);
    free(pool->retention);
    pool->policy = NULL;
    pool->retention = NULL;
}

/* A block without a key goes to the front, as in vLLM. */
void kvs_pool_enqueue(struct kvs_pool *pool, uint32_t block, uint32_t *cursor)
{
    unsigned level = kvs_wheel_level(pool->retention, block);

    if (!kvs_block_has_key(&pool->blocks[block])) {
        kvs_queue_insert(pool->blocks, pool->lanes, KVS_LANE_EMPTY, *cursor, block);
        *cursor = block;
    } else if (level) {
        kvs_queue_append(pool->blocks, pool->lanes, KVS_LANE_RETAINED + level - 1, block);
    } else if (pool->blocks[block].lane == KVS_LANE_SPARE) {
        kvs_queue_append(pool->blocks, pool->lanes, KVS_LANE_SPARE, block);
    } else if (pool->eviction->add) {
        pool->eviction->add(pool, block);
    } else {
        kvs_queue_append(pool->blocks, pool->lanes, KVS_LANE_POLICY, block);
    }
}

inline void kvs_pool_dequeue(struct kvs_pool *pool, uint32_t block, enum kvs_exit why)
{
    pool->blocks[block].lane = (uint8_t)kvs_pool_lane(pool, block);
    if (pool->eviction->remove && pool->blocks[block].lane == KVS_LANE_POLICY)
        pool->eviction->remove(pool, block, why);
    kvs_queue_remove(pool->blocks, pool->lanes, block);
}

void kvs_pool_requeue(struct kvs_pool *pool, uint32_t block)
{
    if (pool->blocks[block].refs || kvs_pool_is_stale(pool, block))
        return;
    kvs_pool_dequeue(pool, block, KVS_EXIT_OVERRULED);
    kvs_pool_enqueue(pool, block, &(uint32_t){0});
}

void kvs_pool_demote(struct kvs_pool *pool, uint32_t block)
{
    if (pool->blocks[block].refs || kvs_pool_lane(pool, block) != KVS_LANE_POLICY)
        return;
    kvs_pool_dequeue(pool, block, KVS_EXIT_EVICTED);
    kvs_queue_append(pool->blocks, pool->lanes, KVS_LANE_SPARE, block);
}

inline uint32_t kvs_pool_choose(struct kvs_pool *pool)
{
    unsigned lane = KVS_LANE_EMPTY;

    while (!pool->lanes[lane].first)
        lane++;
    return lane == KVS_LANE_POLICY && pool->eviction->choose ? pool->eviction->choose(pool)
                                                             : pool->lanes[lane].first;
}

void kvs_pool_format(struct kvs_pool *pool)
{
    uint32_t cursor = 0;

    for (uint32_t id = 1; id < pool->n_blocks; id++)
        kvs_pool_enqueue(pool, id, &cursor);
    for (uint32_t id = pool->n_blocks + pool->n_partial_keys; id-- > pool->n_blocks;) {
        pool->blocks[id].next = pool->counters->unused_partial_key;
        pool->counters->unused_partial_key = id;
    }
    pool->counters->in_state[KVS_BLOCK_EMPTY] = pool->n_blocks - 1;
    pool->counters->min_free = pool->n_blocks - 1;
}

static int32_t take_free(struct kvs_pool *pool)
{
    uint32_t id = kvs_pool_choose(pool);
    struct kvs_block *block = &pool->blocks[id];

    /* The next call will probably unlink the next block, and so write to the one after that. */
    kvs_prefetch_to_write(&pool->blocks[pool->blocks[block->next].next]);
    if (block->state & KVS_BLOCK_KEYED) {
        kvs_index_prefetch(&pool->index, &block->key, block->group);
        kvs_prefetch(&pool->index.duplicates[id]);
    }
    kvs_pool_dequeue(pool, id, KVS_EXIT_EVICTED);
    pool->counters->evictions += block->lane >= KVS_LANE_POLICY && kvs_block_has_key(block);
    block->lane = KVS_LANE_EMPTY; /* it has no label, and is not spare */
    return (int32_t)id;
}

static inline void clear_and_hold(struct kvs_pool *pool, uint32_t id)
{
    struct kvs_block *block = &pool->blocks[id];

    if (pool->retention)
        kvs_wheel_erase(pool->retention, id);
    if (kvs_block_has_key(block))
        kvs_pool_drop_keys(pool, id, 0);
    block->refs = 1;
    change_state(pool, block, KVS_BLOCK_HELD, 0);
}

enum kvshm_status kvs_pool_take(struct kvs_pool *pool, uint32_t n, int32_t *ids)
{
    if (n > kvs_pool_free_blocks(pool))
        return KVS_FAIL(KVSHM_NO_ROOM, "needs %u blocks, %u are free", n,
                        kvs_pool_free_blocks(pool));

    /* The old keys are dropped a few blocks later, once their buckets have been prefetched. */
    uint32_t n_held = 0;
    for (uint32_t i = 0; i < n; i++) {
        ids[i] = take_free(pool);
        if (i >= KVS_INDEX_AHEAD)
            clear_and_hold(pool, (uint32_t)ids[n_held++]);
    }
    while (n_held < n)
        clear_and_hold(pool, (uint32_t)ids[n_held++]);
    note_low_water(pool);
    return KVSHM_OK;
}

void kvs_pool_hold(struct kvs_pool *pool, const int32_t *ids, uint32_t n)
{
    for (uint32_t i = 0; i < n; i++) {
        struct kvs_block *block = &pool->blocks[ids[i]];

        if (ids[i] != KVSHM_NULL_BLOCK && block->refs++ == 0) {
            kvs_pool_dequeue(pool, (uint32_t)ids[i], KVS_EXIT_WANTED);
            change_state(pool, block, KVS_BLOCK_HELD, 0);
        }
    }
    note_low_water(pool);
}

uint32_t kvs_pool_pretend(struct kvs_pool *pool, const int32_t *ids, uint32_t n, int change)
{
    uint32_t n_zero = 0;

    for (uint32_t i = 0; i < n; i++)
        if (ids[i] != KVSHM_NULL_BLOCK)
            n_zero += (pool->blocks[ids[i]].refs += (uint32_t)change) == 0;
    return n_zero;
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

        /* The test of the state skips the null block, and the second mention of an id. */
        if (block->refs == 0 && (block->state & KVS_BLOCK_HELD)) {
            if (kvs_pool_is_stale(pool, (uint32_t)ids[n]))
                kvs_pool_drop_keys(pool, (uint32_t)ids[n], 0);
            block->released_at = ++pool->counters->releases;
            change_state(pool, block, 0, KVS_BLOCK_HELD);
            kvs_pool_enqueue(pool, (uint32_t)ids[n], &cursor);
        }
    }
    return KVSHM_OK;
}

static uint32_t first_partial_key(const struct kvs_pool *pool, uint32_t block)
{
    return pool->blocks[block].state & KVS_BLOCK_PARTIAL ? pool->first_partial_key[block] : 0;
}

uint64_t kvs_pool_last_step(const struct kvs_pool *pool, uint32_t block)
{
    const struct kvs_block *records = pool->blocks;
    uint64_t step = records[block].state & KVS_BLOCK_KEYED ? records[block].written_step : 0;

    for (uint32_t partial = first_partial_key(pool, block); partial;
         partial = records[partial].next)
        step = kvs_max64(step, records[partial].written_step);
    return step;
}

/* Make a record count as newer than the last invalidation, before it gets a key. */
static void freshen(const struct kvs_pool *pool, struct kvs_block *record)
{
    record->released_at = kvs_max64(record->released_at, pool->counters->invalidated_at);
}

static void write_key(const struct kvs_pool *pool, struct kvs_block *record,
                      const struct kvs_grant *grant)
{
    freshen(pool, record);
    record->key = *grant->key;
    record->written_step = grant->step;
    record->group = (uint16_t)grant->group;
}

/* A lookup sees only a key's oldest record, so stale duplicates must go when a fresh one comes. */
__attribute__((cold)) static void replace_stale_duplicates(struct kvs_pool *pool, uint32_t record)
{
    const struct kvs_block *added = &pool->blocks[record];

    kvs_index_remove(&pool->index, record);
    for (uint32_t duplicate; (duplicate = kvs_index_find(&pool->index, &added->key, added->group));)
        kvs_pool_drop_keys(
            pool, duplicate < pool->n_blocks ? duplicate : pool->blocks[duplicate].owner, 0);
    kvs_index_add(&pool->index, record);
}

static void add_to_index(struct kvs_pool *pool, uint32_t record, const struct kvs_grant *grant)
{
    uint32_t duplicate = kvs_index_add(&pool->index, record);

    if (duplicate && kvs_pool_is_stale(pool, duplicate)) {
        replace_stale_duplicates(pool, record);
        duplicate = 0;
    }
    if (pool->watcher && duplicate)
        pool->watcher->copied(pool->watcher, record, duplicate);
    else if (pool->watcher)
        pool->watcher->arrived(pool->watcher, record, grant);
}

static void remove_from_index(struct kvs_pool *pool, uint32_t record)
{
    if (!kvs_index_remove(&pool->index, record) && pool->watcher)
        pool->watcher->left(pool->watcher, record);
}

void kvs_pool_give_key(struct kvs_pool *pool, uint32_t block, const struct kvs_grant *grant)
{
    if (kvs_block_has_key(&pool->blocks[block]))
        kvs_pool_drop_keys(pool, block, 0);
    write_key(pool, &pool->blocks[block], grant);
    change_state(pool, &pool->blocks[block], KVS_BLOCK_KEYED, 0);
    add_to_index(pool, block, grant);
}

void kvs_pool_give_partial_key(struct kvs_pool *pool, uint32_t block, const struct kvs_grant *grant)
{
    struct kvs_block *records = pool->blocks;
    uint32_t partial;

    for (partial = first_partial_key(pool, block); partial; partial = records[partial].next)
        if (kvs_key_equal(&records[partial].key, grant->key))
            return;
    if (!(records[block].state & KVS_BLOCK_KEYED))
        kvs_pool_drop_partial_keys(pool, block, 0);

    partial = pool->counters->unused_partial_key;
    if (!partial)
        return;
    pool->counters->unused_partial_key = records[partial].next;
    records[partial].owner = block;
    records[partial].next = pool->first_partial_key[block];
    pool->first_partial_key[block] = partial;
    freshen(pool, &records[block]);
    write_key(pool, &records[partial], grant);
    store_state(&records[partial], KVS_BLOCK_KEYED);
    change_state(pool, &records[block], KVS_BLOCK_PARTIAL, 0);
    add_to_index(pool, partial, grant);
}

/*
 * Give the key before dropping it, so that it is never absent and no event is written. If no record
 * is free, the key is lost.
 */
void kvs_pool_move_partial_key(struct kvs_pool *pool, uint32_t from, uint32_t to, uint64_t step)
{
    const struct kvs_block *partial = &pool->blocks[first_partial_key(pool, from)];

    if ((partial->state & KVS_BLOCK_KEYED) && !kvs_pool_is_stale(pool, from))
        kvs_pool_give_partial_key(
            pool, to, &(struct kvs_grant){&partial->key, step, .group = partial->group});
    kvs_pool_drop_partial_keys(pool, from, 0);
}

void kvs_pool_drop_partial_keys(struct kvs_pool *pool, uint32_t block, uint64_t first_step)
{
    if (!first_partial_key(pool, block))
        return;

    for (uint32_t *link = &pool->first_partial_key[block]; *link;) {
        uint32_t id = *link;
        struct kvs_block *partial = &pool->blocks[id];

        if (partial->written_step < first_step) {
            link = &partial->next;
            continue;
        }
        store_state(partial, KVS_BLOCK_EMPTY);
        remove_from_index(pool, id);
        *link = partial->next;
        partial->next = pool->counters->unused_partial_key;
        pool->counters->unused_partial_key = id;
    }
    if (!pool->first_partial_key[block])
        change_state(pool, &pool->blocks[block], 0, KVS_BLOCK_PARTIAL);
}

void kvs_pool_drop_keys(struct kvs_pool *pool, uint32_t block, uint64_t first_step)
{
    struct kvs_block *record = &pool->blocks[block];
    bool was_counted = pool->counters->stale && kvs_block_has_key(record) &&
                       !(record->state & KVS_BLOCK_HELD) && kvs_pool_is_stale(pool, block);

    if ((record->state & KVS_BLOCK_KEYED) && record->written_step >= first_step) {
        change_state(pool, record, 0, KVS_BLOCK_KEYED);
        remove_from_index(pool, block);
    }
    if (record->state & KVS_BLOCK_PARTIAL)
        kvs_pool_drop_partial_keys(pool, block, first_step);
    if (was_counted && !kvs_block_has_key(record))
        pool->counters->stale--;
}

void kvs_pool_invalidate(struct kvs_pool *pool)
{
    struct kvs_pool_counters *counters = pool->counters;

    /*
     * The one store to invalidated_at makes all keys stale, for a successor too. `releases` goes up
     * first, so that no block that is released after a crash here can look stale.
     */
    counters->releases++;
    atomic_signal_fence(memory_order_seq_cst);
    counters->invalidated_at = counters->releases;
    atomic_signal_fence(memory_order_seq_cst);

    /* With LRU the free blocks keep their order, as they do in vLLM. */
    counters->stale = kvs_pool_free_blocks(pool) - counters->in_state[KVS_BLOCK_EMPTY];
    for (unsigned lane = KVS_LANE_EMPTY + 1; lane < KVS_LANES; lane++)
        kvs_queue_splice(pool->blocks, pool->lanes, lane, KVS_LANE_EMPTY);
    if (pool->eviction->clear)
        pool->eviction->clear(pool);
}
