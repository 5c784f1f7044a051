/* SPDX-License-Identifier: Apache-2.0 */
/* The block pool: which blocks are held, which carry a key, and which are free. */
#ifndef KVS_CACHE_POOL_H
#define KVS_CACHE_POOL_H

#include "src/cache/eviction.h"
#include "src/cache/index.h"

/* Only the leader writes these. */
struct kvs_pool_counters {
    uint32_t in_state[KVS_BLOCK_STATES]; /* without the null block */
    uint64_t releases;
    uint64_t evictions;
    uint64_t epoch; /* of the model; part of every new key */
    uint32_t min_free;
    uint32_t unused;
};

_Static_assert(sizeof(struct kvs_pool_counters) == 48, "format");

struct kvs_pool {
    struct kvs_pool_counters *counters;
    struct kvs_block *blocks;
    struct kvs_index index;
    const struct kvs_eviction *eviction;
    uint32_t n_blocks;
};

void kvs_pool_carve(struct kvs_pool *pool, struct kvs_arena *arena, uint32_t n_blocks,
                    const struct kvs_eviction *eviction, uint64_t seed);

/* Turn zeroed memory into a pool whose blocks will be handed out in the order of their ids. */
void kvs_pool_format(struct kvs_pool *pool);

static inline uint32_t kvs_pool_free_blocks(const struct kvs_pool *pool)
{
    return pool->counters->in_state[KVS_BLOCK_EMPTY] + pool->counters->in_state[KVS_BLOCK_KEYED];
}

/* Hold n free blocks, evicting their keys. KVSHM_NO_ROOM, before any change, if there are fewer. */
enum kvshm_status kvs_pool_take(struct kvs_pool *pool, uint32_t n, int32_t *ids);

/* Add one hold to each block, as for a hit. Null entries are passed over. */
void kvs_pool_hold(struct kvs_pool *pool, const int32_t *ids, uint32_t n);

/*
 * Drop one hold for each entry that is not null, last entry first, so that a prefix outlives its
 * suffixes. KVSHM_INVALID, with nothing changed, if that is more holds than a block has.
 */
enum kvshm_status kvs_pool_release(struct kvs_pool *pool, const int32_t *ids, uint32_t n);

/* Make a held block without a key hittable. Its KV is there once `step` has committed. */
void kvs_pool_give_key(struct kvs_pool *pool, uint32_t block, const struct kvs_key *key,
                       uint32_t group, uint64_t step);

/* Take a block's key, if it has one. Its holds and its place in the eviction order stay. */
void kvs_pool_drop_key(struct kvs_pool *pool, uint32_t block);

/* Drop the keys of the blocks that nobody holds. */
void kvs_pool_drop_idle_keys(struct kvs_pool *pool);

/* Drop every key. KVSHM_BUSY while a block is held. */
enum kvshm_status kvs_pool_reset(struct kvs_pool *pool);

#endif
