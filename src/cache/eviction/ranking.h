/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The runs that have blocks in the policy's lane, sorted into levels of worth. A run is named by
 * its slot in the history's ring. This is private memory, which a successor fills again.
 *
 * A run's blocks are one stretch of the lane, in the order of their release, which is the last
 * block first. The runs are in the order of their first release, so the lane's front is LRU's
 * choice.
 */
#ifndef KVS_CACHE_EVICTION_RANKING_H
#define KVS_CACHE_EVICTION_RANKING_H

#include "src/cache/pool/pool.h"

#define KVS_LEVELS  256U
#define KVS_NO_SLOT UINT32_MAX

struct kvs_ranked {
    bool is_open;      /* it takes what a sequence releases while it runs; this is the caller's */
    uint32_t n_blocks; /* the other fields are valid only if it has some */
    uint32_t first;
    uint32_t last;
    uint32_t level;
    uint32_t prev; /* in the ring of its level */
    uint32_t next;
};

struct kvs_ranking {
    struct kvs_ranked *runs; /* one for each slot, and then the heads of the levels' rings */
    uint32_t *slot_of;       /* each block in the lane; KVS_NO_SLOT once its run has been let go */
    uint32_t n_slots;
    uint32_t n_blocks; /* in the lane */
    uint64_t used_levels[KVS_LEVELS / 64];
};

/* Call kvs_ranking_clear() next. */
void kvs_ranking_carve(struct kvs_ranking *ranking, struct kvs_arena *arena, uint32_t n_slots,
                       uint32_t n_blocks);

/* For a lane that is empty. */
void kvs_ranking_clear(struct kvs_ranking *ranking);

/* For the next two: a run becomes the last of a level, or leaves the one that it is in. */
void kvs_ranking_join(struct kvs_ranking *ranking, uint32_t slot, uint32_t level);
void kvs_ranking_leave(struct kvs_ranking *ranking, uint32_t slot);

/* Put a block into the lane, at the end of a run. Returns whether it is the run's first. */
static inline bool kvs_ranking_add(struct kvs_ranking *ranking, struct kvs_pool *pool,
                                   uint32_t slot, uint32_t block)
{
    struct kvs_ranked *run = &ranking->runs[slot];
    bool is_first = !run->n_blocks++;
    uint32_t prev = is_first ? pool->lanes[KVS_LANE_POLICY].last : run->last;

    if (is_first) {
        run->first = block;
        kvs_ranking_join(ranking, slot, 0);
    }
    run->last = block;
    ranking->slot_of[block] = slot;
    ranking->n_blocks++;
    kvs_queue_insert(pool->blocks, pool->lanes, KVS_LANE_POLICY, prev, block);
    return is_first;
}

/* The block is about to leave the lane. */
static inline void kvs_ranking_remove(struct kvs_ranking *ranking, const struct kvs_pool *pool,
                                      uint32_t block)
{
    uint32_t slot = ranking->slot_of[block];

    ranking->n_blocks--;
    if (slot == KVS_NO_SLOT)
        return;

    struct kvs_ranked *run = &ranking->runs[slot];
    if (!--run->n_blocks)
        kvs_ranking_leave(ranking, slot);
    else if (run->first == block)
        run->first = pool->blocks[block].next;
    else if (run->last == block)
        run->last = pool->blocks[block].prev;
}

/* Make a run that has blocks the last of a level. */
void kvs_ranking_move(struct kvs_ranking *ranking, uint32_t slot, uint32_t level);

/* Free a slot for another run. Its blocks stay in the lane. */
void kvs_ranking_let_go(struct kvs_ranking *ranking, const struct kvs_pool *pool, uint32_t slot);

/* The first run of the lowest level. Some run must have blocks. */
uint32_t kvs_ranking_lowest(const struct kvs_ranking *ranking);

#endif
