/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The block pool: which blocks are held, which have a key, and which are free.
 *
 * A hold is one reference to a block, counted in its `refs`. A row has one hold on each of its
 * blocks. A pin is a hold by anything else: a copy, a transfer or the engine's KVSHM_RETAIN_PIN. A
 * block with no hold is free, and keeps its key until it is reused.
 */
#ifndef KVS_CACHE_POOL_POOL_H
#define KVS_CACHE_POOL_POOL_H

#include "src/cache/pool/index.h"
#include "src/cache/pool/policy.h"
#include "src/cache/pool/wheel.h"

/*
 * In shared memory, where only the leader writes them. Inspectors read them without a lock, and
 * clamp what they find, so a torn read can at worst put a wrong figure into one report. A successor
 * trusts `releases` and invalidated_at, each of which changes by a single store. It keeps the
 * statistics, and counts the rest again.
 */
struct kvs_pool_counters {
    uint32_t in_state[KVS_BLOCK_STATES]; /* how many blocks have each state, without the null one */
    uint64_t releases;
    uint64_t evictions;
    uint64_t invalidated_at; /* the value of `releases` at the last invalidation */
    uint32_t min_free;
    uint32_t unused_partial_key; /* the first in the list of unused records */
    uint32_t pinned;             /* blocks under KVSHM_RETAIN_PIN */
    uint32_t stale;              /* free blocks that in_state counts as keyed, but that are stale */
};

_Static_assert(sizeof(struct kvs_pool_counters) == 72, "format");

/* A key to give, and what it stands for. */
struct kvs_grant {
    const struct kvs_key *key;
    uint64_t step; /* the KV is there once this has committed */
    uint32_t group;
    /* For a watcher. */
    uint32_t first_token;
    uint32_t n_tokens;
    const void *owner;
};

/* Is told how the set of keys changes. `record` is a block or a partial key: see block.h. */
struct kvs_key_watcher {
    /* The key was not in the pool before. */
    void (*arrived)(struct kvs_key_watcher *watcher, uint32_t record,
                    const struct kvs_grant *grant);
    /* The key is in the pool already, in the record `duplicate`. */
    void (*copied)(struct kvs_key_watcher *watcher, uint32_t record, uint32_t duplicate);
    /* The last record with the key has lost it. */
    void (*left)(struct kvs_key_watcher *watcher, uint32_t record);
};

/* One process's handle on a pool. The first six fields point into shared memory. */
struct kvs_pool {
    struct kvs_pool_counters *counters;
    struct kvs_block *blocks;    /* n_blocks records, and then those of n_partial_keys */
    uint32_t *first_partial_key; /* of each block, if the pool has partial keys */
    uint32_t *pins;              /* for each block; this is ground truth too */
    void *learned;               /* by the eviction policy */
    struct kvs_index index;
    const struct kvs_eviction *eviction;
    void *policy;                    /* the eviction policy's state */
    struct kvs_wheel *retention;     /* NULL until a block is retained */
    struct kvs_key_watcher *watcher; /* or NULL */
    uint32_t n_blocks;
    uint32_t n_partial_keys;
    struct kvs_lane lanes[KVS_LANES];
};

void kvs_pool_carve(struct kvs_pool *pool, struct kvs_arena *arena, uint32_t n_blocks,
                    uint32_t n_partial_keys, const struct kvs_eviction *eviction, uint64_t seed);

/* Make and free the private state, which the leader needs and an inspector does not. */
enum kvshm_status kvs_pool_open(struct kvs_pool *pool);
void kvs_pool_close(struct kvs_pool *pool);

/* Turn zeroed memory into a pool whose blocks will be handed out in the order of their ids. */
void kvs_pool_format(struct kvs_pool *pool);

static inline uint32_t kvs_pool_free_blocks(const struct kvs_pool *pool)
{
    const uint32_t *in_state = pool->counters->in_state;

    return in_state[KVS_BLOCK_EMPTY] + in_state[KVS_BLOCK_KEYED] + in_state[KVS_BLOCK_PARTIAL] +
           in_state[KVS_BLOCK_KEYED | KVS_BLOCK_PARTIAL];
}

/* The free blocks that nobody can hit. */
static inline uint32_t kvs_pool_empty_blocks(const struct kvs_pool *pool)
{
    return pool->counters->in_state[KVS_BLOCK_EMPTY] + pool->counters->stale;
}

/* Whether the keys of a record, if it has any, are from before an invalidation. */
static inline bool kvs_pool_is_stale(const struct kvs_pool *pool, uint32_t record)
{
    return pool->blocks[record].released_at < pool->counters->invalidated_at;
}

/* The lane that a free block is in. */
static inline unsigned kvs_pool_lane(const struct kvs_pool *pool, uint32_t block)
{
    return kvs_pool_is_stale(pool, block) ? KVS_LANE_EMPTY : pool->blocks[block].lane;
}

/* The block that a record of the index stands for: itself, or the owner of a partial key. */
static inline uint32_t kvs_pool_block_of(const struct kvs_pool *pool, uint32_t record)
{
    return record < pool->n_blocks ? record : pool->blocks[record].owner;
}

/* The same for a record that a lookup has found, but the null block if its key is stale. */
static inline uint32_t kvs_pool_hit_of(const struct kvs_pool *pool, uint32_t record)
{
    return kvs_pool_is_stale(pool, record) ? KVSHM_NULL_BLOCK : kvs_pool_block_of(pool, record);
}

/* The block that has had the key longest, as its own or as a partial key; or the null block. */
static inline uint32_t kvs_pool_find(const struct kvs_pool *pool, const struct kvs_key *key,
                                     uint32_t group)
{
    return kvs_pool_hit_of(pool, kvs_index_find(&pool->index, key, group));
}

/* The latest written_step among a block's keys, or zero. */
uint64_t kvs_pool_last_step(const struct kvs_pool *pool, uint32_t block);

/* Hold n free blocks, evicting their keys. KVSHM_NO_ROOM, before any change, if there are fewer. */
enum kvshm_status kvs_pool_take(struct kvs_pool *pool, uint32_t n, int32_t *ids);

/* Add one hold to each block, as for a hit. Null entries are passed over. */
void kvs_pool_hold(struct kvs_pool *pool, const int32_t *ids, uint32_t n);

/*
 * Drop one hold for each entry that is not null, last entry first, so that a prefix outlives its
 * suffixes. KVSHM_INVALID, with nothing changed, if that is more holds than a block has.
 */
enum kvshm_status kvs_pool_release(struct kvs_pool *pool, const int32_t *ids, uint32_t n);

/* Add `change` to each block's `refs`, and do nothing else. Returns how many reach zero. */
uint32_t kvs_pool_pretend(struct kvs_pool *pool, const int32_t *ids, uint32_t n, int change);

/*
 * Put a block that has become free into its lane. Pass the same cursor, zero at first, for all
 * blocks of one release: it keeps those without a key in their order.
 */
void kvs_pool_enqueue(struct kvs_pool *pool, uint32_t block, uint32_t *cursor);

/* Take a free block out of its lane. */
void kvs_pool_dequeue(struct kvs_pool *pool, uint32_t block, enum kvs_exit why);

/* The free block to reuse next. The caller knows that there is one. */
uint32_t kvs_pool_choose(struct kvs_pool *pool);

/* These three call the policy's begin(), end() and label(), if it has them. */
static inline void kvs_pool_begin_visit(struct kvs_pool *pool, const struct kvs_visit *visit)
{
    if (pool->eviction->begin)
        pool->eviction->begin(pool, visit);
}

static inline void kvs_pool_end_visit(struct kvs_pool *pool, const struct kvs_visit *visit,
                                      uint32_t early)
{
    if (pool->eviction->end)
        pool->eviction->end(pool, visit, early);
}

static inline void kvs_pool_label(struct kvs_pool *pool, const struct kvs_release *release)
{
    if (pool->eviction->label)
        pool->eviction->label(pool, release);
}

/* If it is free, queue it afresh, now that its keys or its retention have changed. */
void kvs_pool_requeue(struct kvs_pool *pool, uint32_t block);

/* Say whether a held block will be spare once it is free. A new block is not. */
static inline void kvs_pool_set_spare(struct kvs_pool *pool, int32_t id, bool is_spare)
{
    if (is_spare || pool->blocks[id].lane == KVS_LANE_SPARE)
        pool->blocks[id].lane = is_spare ? KVS_LANE_SPARE : KVS_LANE_EMPTY;
}

/* If the block is in the policy's lane, make it spare. */
void kvs_pool_demote(struct kvs_pool *pool, uint32_t block);

/* The block's KV is complete once `step` has committed, even if a later step gave it its key. */
static inline void kvs_pool_mark_written(struct kvs_pool *pool, int32_t id, uint64_t step)
{
    if (pool->blocks[id].written_step > step)
        pool->blocks[id].written_step = step;
}

static inline bool kvs_pool_is_pinned(const struct kvs_pool *pool, int32_t id)
{
    return pool->pins[id];
}

static inline bool kvs_pool_is_in_a_row(const struct kvs_pool *pool, int32_t id)
{
    return pool->blocks[id].refs > pool->pins[id];
}

static inline void kvs_pool_turn_hold_into_pin(struct kvs_pool *pool, int32_t id)
{
    pool->pins[id]++;
}

static inline void kvs_pool_pin(struct kvs_pool *pool, int32_t id)
{
    kvs_pool_hold(pool, &id, 1);
    kvs_pool_turn_hold_into_pin(pool, id);
}

static inline void kvs_pool_unpin(struct kvs_pool *pool, int32_t id)
{
    pool->pins[id]--;
    kvs_pool_release(pool, &id, 1);
}

/* Give a held block its own key, in place of any others. */
void kvs_pool_give_key(struct kvs_pool *pool, uint32_t block, const struct kvs_grant *grant);

/*
 * Give a held block a partial key, unless it has that one or the records have run out. On a block
 * that is still being filled, it replaces the earlier partial key.
 */
void kvs_pool_give_partial_key(struct kvs_pool *pool, uint32_t block,
                               const struct kvs_grant *grant);

/* Move a block's only partial key to a block whose KV is there once `step` has committed. */
void kvs_pool_move_partial_key(struct kvs_pool *pool, uint32_t from, uint32_t to, uint64_t step);

/*
 * Drop those of a block's partial keys, or of all its keys, whose written_step is first_step or
 * later. Its holds and its place in the eviction order stay.
 */
void kvs_pool_drop_partial_keys(struct kvs_pool *pool, uint32_t block, uint64_t first_step);
void kvs_pool_drop_keys(struct kvs_pool *pool, uint32_t block, uint64_t first_step);

/*
 * Make every present key stale, without visiting any block. A stale key cannot be hit, and its
 * block counts as empty. The key leaves the index when the block is released or reused, or when the
 * same key is given again. The caller must not give a key to a held block that has a stale one.
 */
void kvs_pool_invalidate(struct kvs_pool *pool);

/* From now on, tell the watcher of each key that comes or goes. */
static inline void kvs_pool_watch(struct kvs_pool *pool, struct kvs_key_watcher *watcher)
{
    pool->watcher = watcher;
}

#endif
