/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/eviction/shadow.h"

#include <math.h>

/* In levels of the ranking, of which eight double the worth. */
#define FIRST_MARGIN 4.0
#define LEAST_MARGIN 1.0
#define POOL_OF_HITS 60.0 /* what it costs to lose as many hits as the pool has blocks */
#define FULL_DOUBT   32.0

#define DOUBT_TICKS 2048.0
#define LEAST_RUNS  32.0 /* a pool counts as at least so many, or one unlucky run would decide */
#define STAKE       0.01 /* the share of LRU's hits that the policy may lose in trying to do better */

void kvs_shadow_carve(struct kvs_shadow *shadow, struct kvs_arena *arena, uint32_t n_slots)
{
    *shadow = (struct kvs_shadow){
        .kept = kvs_arena_take(arena, n_slots, sizeof(*shadow->kept)),
        .slot_mask = n_slots - 1,
        .margin = FIRST_MARGIN,
    };
}

static void drop(struct kvs_shadow *shadow, uint32_t slot, uint32_t n_blocks)
{
    shadow->kept[slot] -= n_blocks;
    shadow->n_blocks -= n_blocks;
}

void kvs_shadow_clear(struct kvs_shadow *shadow, uint32_t horizon)
{
    while (kvs_shadow_evict(shadow, 0))
        continue;
    shadow->horizon = horizon;
}

void kvs_shadow_note_return(struct kvs_shadow *shadow, uint32_t slot, uint32_t n_away,
                            uint32_t n_blocks)
{
    uint32_t n_missed = kvs_excess(shadow->kept[slot], n_blocks) / n_away;

    drop(shadow, slot, n_missed);
    shadow->n_lru_hits += n_missed;
    shadow->n_lost += n_missed;
}

bool kvs_shadow_evict(struct kvs_shadow *shadow, uint32_t n_blocks)
{
    uint32_t slot = shadow->horizon & shadow->slot_mask;

    if (shadow->n_blocks > n_blocks)
        drop(shadow, slot, (uint32_t)kvs_min64(shadow->kept[slot], shadow->n_blocks - n_blocks));
    shadow->horizon += shadow->n_blocks > n_blocks;
    return shadow->n_blocks > n_blocks;
}

static void update_margin(struct kvs_shadow *shadow)
{
    double loss =
        (double)shadow->n_lost - (double)shadow->n_won - STAKE * (double)shadow->n_lru_hits;

    shadow->run_blocks += ((double)shadow->n_released - shadow->run_blocks) / 32;

    double pool = fmax((double)shadow->n_blocks, 1 + LEAST_RUNS * shadow->run_blocks);
    shadow->margin = fmax(shadow->margin + POOL_OF_HITS * loss / pool, LEAST_MARGIN);
    shadow->doubt = fmax(shadow->doubt - FULL_DOUBT / DOUBT_TICKS, 0);
    shadow->n_won = shadow->n_lost = shadow->n_lru_hits = shadow->n_released = 0;
}

void kvs_shadow_tick(struct kvs_shadow *shadow, uint32_t run)
{
    drop(shadow, run & shadow->slot_mask, shadow->kept[run & shadow->slot_mask]);
    if (run - shadow->horizon > shadow->slot_mask)
        shadow->horizon = run - shadow->slot_mask;
    update_margin(shadow);
}

void kvs_shadow_doubt(struct kvs_shadow *shadow)
{
    shadow->margin = FIRST_MARGIN;
    shadow->doubt = FULL_DOUBT;
}
