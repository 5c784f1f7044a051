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

/* Put a block into the lane, at the end of a run. With its first block, a run is at level 0. */
void kvs_ranking_add(struct kvs_ranking *ranking, struct kvs_pool *pool, uint32_t slot,
                     uint32_t block);

/* The block is about to leave the lane. */
void kvs_ranking_remove(struct kvs_ranking *ranking, const struct kvs_pool *pool, uint32_t block);

/* Make a run that has blocks the last of a level. */
void kvs_ranking_move(struct kvs_ranking *ranking, uint32_t slot, uint32_t level);

/* Free a slot for another run. Its blocks stay in the lane. */
void kvs_ranking_let_go(struct kvs_ranking *ranking, const struct kvs_pool *pool, uint32_t slot);

/* The first run of the lowest level. Some run must have blocks. */
uint32_t kvs_ranking_lowest(const struct kvs_ranking *ranking);

#endif
