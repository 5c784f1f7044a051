/* SPDX-License-Identifier: Apache-2.0 */
/*
 * LRU in the shadow: how many blocks of each run LRU would still have, and so which hits the policy
 * has won or lost against it. Each loss widens the margin by which a run must be worth less than
 * LRU's choice to be evicted in its place, and each win narrows it. So a policy that does better
 * has a free hand, and one that keeps doing worse turns into LRU.
 *
 * This is private memory, so a successor starts with the margin of a new pool.
 */
#ifndef KVS_CACHE_EVICTION_SHADOW_H
#define KVS_CACHE_EVICTION_SHADOW_H

#include <stdbool.h>

#include "src/base/arith.h"

struct kvs_shadow {
    uint32_t *kept; /* for each slot of the history's ring */
    uint32_t slot_mask;
    uint32_t horizon; /* LRU has evicted all runs before this one */
    uint64_t n_blocks;
    uint64_t n_won; /* hits since the margin was last brought up to date */
    uint64_t n_lost;
    uint64_t n_lru_hits;
    uint64_t n_released;
    double run_blocks; /* how many a run has, on average */
    double margin;     /* in levels of the ranking */
    double doubt;      /* adds to it for a while after the traffic has changed */
};

/* Call kvs_shadow_clear() next. */
void kvs_shadow_carve(struct kvs_shadow *shadow, struct kvs_arena *arena, uint32_t n_slots);

/* LRU has nothing, and has evicted no run from `horizon` on. */
void kvs_shadow_clear(struct kvs_shadow *shadow, uint32_t horizon);

static inline bool kvs_shadow_has_passed(const struct kvs_shadow *shadow, uint32_t run)
{
    return (int32_t)(run - shadow->horizon) < 0;
}

/* A block of the run has been released. */
static inline void kvs_shadow_add(struct kvs_shadow *shadow, uint32_t run)
{
    bool is_kept = !kvs_shadow_has_passed(shadow, run);

    shadow->kept[run & shadow->slot_mask] += is_kept;
    shadow->n_blocks += is_kept;
    shadow->n_released++;
}

/*
 * A block has left the lane, and would have left LRU's too. It counts only if it was hit, and in a
 * run with sampled keys, where misses show too.
 */
static inline void kvs_shadow_remove(struct kvs_shadow *shadow, uint32_t slot, bool counts)
{
    bool lru_hits = shadow->kept[slot];

    shadow->kept[slot] -= lru_hits;
    shadow->n_blocks -= lru_hits;
    shadow->n_lru_hits += counts && lru_hits;
    shadow->n_won += counts && !lru_hits;
}

/* One of a run's n_away keys is back. After its hits, the policy has n_blocks of the run. */
void kvs_shadow_note_return(struct kvs_shadow *shadow, uint32_t slot, uint32_t n_away,
                            uint32_t n_blocks);

/* Let LRU evict from its oldest run, to get down to n_blocks. True if the horizon has moved on. */
bool kvs_shadow_evict(struct kvs_shadow *shadow, uint32_t n_blocks);

/* A new run takes over its slot, and the margin is brought up to date. */
void kvs_shadow_tick(struct kvs_shadow *shadow, uint32_t run);

/* In levels of the ranking. */
static inline double kvs_shadow_margin(const struct kvs_shadow *shadow)
{
    return shadow->margin + shadow->doubt;
}

/* The wins so far were on other traffic. Stay close to LRU until there are new ones. */
void kvs_shadow_doubt(struct kvs_shadow *shadow);

#endif
