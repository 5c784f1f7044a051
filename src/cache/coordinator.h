/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The coordinator is the top of the cache. As in vLLM, it handles a sequence's blocks in all cache
 * groups at once, by the rules of each group's kind. It knows steps only by their numbers.
 *
 * This header has the cache itself. Each operation on it has a header beside this one: lookup.h,
 * allocate.h, keying.h, row.h, retain.h, moves.h, rebuild.h and audit.h.
 */
#ifndef KVS_CACHE_COORDINATOR_H
#define KVS_CACHE_COORDINATOR_H

#include "src/cache/eviction/policies.h"
#include "src/cache/kinds/kind.h"

/*
 * Who is in a row. Like the rest of the cache it lies in shared memory, where only the leader
 * writes it. Inspectors show it, and the eviction policy reads it when the row releases blocks.
 * Neither can be harmed by a torn record, and a successor clears them all unread.
 */
struct kvs_owner {
    uint64_t request_id;
    uint64_t step;  /* that admitted it */
    uint32_t state; /* enum kvshm_seq_state; KVSHM_SEQ_WAITING means that the row is free */
    uint32_t prompt_tokens;
    uint32_t hit_tokens;
    uint32_t early; /* the eviction policy's: see struct kvs_release */
};

_Static_assert(sizeof(struct kvs_owner) == 32, "format");

/* The owner's request_name, which only inspectors read. It is apart, so that steps never load it.
 */
struct kvs_owner_name {
    char text[KVSHM_MAX_REQUEST_NAME + 1];
};

/*
 * One process's handle on a cache. Anyone may read `config`. The leader leaves the other fields to
 * the functions of this folder.
 */
struct kvs_cache {
    struct kvs_config config;
    struct kvs_owner *owners; /* one for each row */
    struct kvs_pool pool;
    struct kvs_pool *pool_of[KVSHM_MAX_GROUPS]; /* &pool, or a compact group's own pool */
    struct kvs_table tables[KVSHM_MAX_GROUPS];
    /* One row of private memory for each group: the last lookup's hit, and later new blocks. */
    int32_t *scratch[KVSHM_MAX_GROUPS];
    struct kvs_pool compact_pools[KVSHM_MAX_GROUPS];
    struct kvs_owner_name *owner_names; /* one for each row */
};

uint64_t kvs_cache_bytes(const struct kvs_config *config);

/* Point the handle into kvs_cache_bytes() of memory, for reading. Only config's sizes are used. */
void kvs_cache_view(struct kvs_cache *cache, const struct kvs_config *config, void *memory);

/* Make the rows of such a view readable too. Then it needs kvs_cache_close(). */
enum kvshm_status kvs_cache_unfold(struct kvs_cache *cache);

/* Both of those for the cache's owner, who then calls kvs_cache_format() or kvs_cache_rebuild(). */
enum kvshm_status kvs_cache_open(struct kvs_cache *cache, const struct kvs_config *config,
                                 void *memory, uint64_t seed);

/* Turn zeroed memory into an empty cache. */
void kvs_cache_format(struct kvs_cache *cache);

void kvs_cache_close(struct kvs_cache *cache);

/* Make every present key stale, and end the pins of retention. See kvs_pool_invalidate(). */
void kvs_cache_invalidate(struct kvs_cache *cache);

/* Fill in the stats' counts of blocks and evictions. */
void kvs_cache_count_blocks(const struct kvs_cache *cache, struct kvshm_stats *stats);

/* The most blocks that one step can ask the ranks to clear. */
uint32_t kvs_cache_max_clears(const struct kvs_config *config);

/* The pool that all but compact groups share, for those who pin its blocks or watch its keys. */
static inline struct kvs_pool *kvs_cache_pool(struct kvs_cache *cache)
{
    return &cache->pool;
}

/* A cache group's block table, for those who read its rows or publish its changes. */
static inline struct kvs_table *kvs_cache_table(struct kvs_cache *cache, uint32_t group)
{
    return &cache->tables[group];
}

#endif
