/* SPDX-License-Identifier: Apache-2.0 */
/* The block pool: which blocks are held, which carry a key, and which are free. */
#ifndef KVS_CACHE_POOL_POOL_H
#define KVS_CACHE_POOL_POOL_H

#include "src/cache/pool/index.h"
#include "src/cache/pool/policy.h"

/* Only the leader writes these. */
struct kvs_pool_counters {
    uint32_t in_state[KVS_BLOCK_STATES]; /* without the null block */
    uint64_t releases;
    uint64_t evictions;
    uint64_t invalidated_at; /* `releases` at the last invalidation; ground truth too */
    uint32_t min_free;
    uint32_t unused_partial_key; /* heads their list */
    uint32_t pinned;             /* by claims */
    uint32_t stale; /* free blocks that in_state has with keys, but whose keys are stale */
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

/* Is told how the set of keys changes. A record is a block's or a tail's. */
struct kvs_key_watcher {
    void (*arrived)(struct kvs_key_watcher *watcher, uint32_t record,
                    const struct kvs_grant *grant);
    void (*copied)(struct kvs_key_watcher *watcher, uint32_t record, uint32_t duplicate);
    void (*left)(struct kvs_key_watcher *watcher, uint32_t record); /* the last copy */
};

struct kvs_pool {
    struct kvs_pool_counters *counters;
    struct kvs_block *blocks;    /* n_blocks, then n_partial_keys */
    uint32_t *first_partial_key; /* of each block, if there are tails */
    uint32_t
        *pins; /* how many of its holds are by copies, transfers and claims; ground truth too */
    struct kvs_index index;
    const struct kvs_eviction *eviction;
    void *policy;                    /* its state */
    struct kvs_retention *retention; /* or NULL */
    struct kvs_key_watcher *watcher; /* or NULL */
    uint32_t n_blocks;
    uint32_t n_partial_keys;
    struct kvs_lane lanes[KVS_LANES];
};

void kvs_pool_carve(struct kvs_pool *pool, struct kvs_arena *arena, uint32_t n_blocks,
                    uint32_t n_partial_keys, const struct kvs_eviction *eviction, uint64_t seed);

/* Make and free the private state that only its owner needs. */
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

/* Those of them that nobody can hit. */
static inline uint32_t kvs_pool_empty_blocks(const struct kvs_pool *pool)
{
    return pool->counters->in_state[KVS_BLOCK_EMPTY] + pool->counters->stale;
}

/* Whether the keys of a block or a tail, if it has any, are from before an invalidation. */
static inline bool kvs_pool_is_stale(const struct kvs_pool *pool, uint32_t record)
{
    return pool->blocks[record].released_at < pool->counters->invalidated_at;
}

/* The lane that a free block is in. */
static inline unsigned kvs_pool_lane(const struct kvs_pool *pool, uint32_t block)
{
    return kvs_pool_is_stale(pool, block) ? KVS_LANE_EMPTY : pool->blocks[block].lane;
}

/* The block that has carried the key longest, as its own or as a tail; or the null block. */
static inline uint32_t kvs_pool_find(const struct kvs_pool *pool, const struct kvs_key *key,
                                     uint32_t group)
{
    uint32_t record = kvs_index_find(&pool->index, key, group);

    if (kvs_pool_is_stale(pool, record))
        return KVSHM_NULL_BLOCK;
    return record < pool->n_blocks ? record : pool->blocks[record].owner;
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

/* Queue a block that has become free. *cursor is zero as a release begins, and keeps its order. */
void kvs_pool_enqueue(struct kvs_pool *pool, uint32_t block, uint32_t *cursor);

/* If it is free, queue it afresh, now that its keys or its claim have changed. */
void kvs_pool_requeue(struct kvs_pool *pool, uint32_t block);

/* Add a hold that is counted in `pins`. */
static inline void kvs_pool_pin(struct kvs_pool *pool, int32_t id)
{
    kvs_pool_hold(pool, &id, 1);
    pool->pins[id]++;
}

/* Drop a hold that was counted in `pins`. */
static inline void kvs_pool_unpin(struct kvs_pool *pool, int32_t id)
{
    pool->pins[id]--;
    kvs_pool_release(pool, &id, 1);
}

/* Give a held block its own key, in place of any others. */
void kvs_pool_give_key(struct kvs_pool *pool, uint32_t block, const struct kvs_grant *grant);

/*
 * Give a held block a tail, unless it has that one or the records have run out. On a block that is
 * still being filled it replaces the earlier tail.
 */
void kvs_pool_give_partial_key(struct kvs_pool *pool, uint32_t block,
                               const struct kvs_grant *grant);

/* Hand a block's one tail to another block, whose KV is there once `step` has committed. */
void kvs_pool_move_partial_key(struct kvs_pool *pool, uint32_t from, uint32_t to, uint64_t step);

/*
 * Take those of a block's tails, or of all its keys, that rest on first_step or a later one. Its
 * holds and its place in the eviction order stay.
 */
void kvs_pool_drop_partial_keys(struct kvs_pool *pool, uint32_t block, uint64_t first_step);
void kvs_pool_drop_keys(struct kvs_pool *pool, uint32_t block, uint64_t first_step);

/*
 * Make every present key stale, and end all pins, without visiting the other blocks. A stale key
 * cannot be hit, and its block counts as empty. The key leaves the index when the block is released
 * or reused, or when the same key is given again. Give no key to a block that has a stale one.
 */
void kvs_pool_invalidate(struct kvs_pool *pool);

/* ---- rebuild.c ---- */

/*
 * Derive all else from the ground truth, keeping the keys that rest on no later step than that.
 * Each pinned block is left with one hold and one pin, and no other is held. It can be cut short
 * and repeated.
 */
enum kvshm_status kvs_pool_rebuild(struct kvs_pool *pool, uint64_t committed);

#endif
