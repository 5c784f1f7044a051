/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Evict the blocks that promise the fewest hits for the time that they would take up room.
 *
 *   parts.h     cuts each finished sequence into runs of blocks that share their fate
 *   history.h   sees when the keys of those runs come back
 *   forecast.h  learns from that what a run is worth at each age
 *   ranking.h   keeps the runs in the order of their worth
 *   shadow.h    compares the hits with LRU's, and gives LRU more say the more the policy has lost
 *   change.h    notices new traffic, for which what was learned is void
 *
 * Blocks that come without a finished sequence form loose runs, and stay just as long as under LRU.
 * What a sequence releases while it runs, such as windows, waits in an open run until it has ended.
 */
#include <stdlib.h>

#include "src/cache/eviction/change.h"
#include "src/cache/eviction/parts.h"
#include "src/cache/eviction/policies.h"
#include "src/cache/eviction/ranking.h"
#include "src/cache/eviction/shadow.h"

#define TOP_LEVEL (KVS_LEVELS - 1) /* for the runs that have no forecast */

struct adaptive {
    /* These point into shared memory. */
    struct kvs_history history;
    struct kvs_forecast *forecast;
    struct kvs_change *change;
    uint32_t *labels; /* each block's run, from its last release */

    uint32_t *places; /* for a block of an open run: the index of its key in its sequence */
    struct kvs_ranking ranking;
    struct kvs_shadow shadow;
    struct kvs_parts parts; /* of the sequence that has ended last */
    uint32_t loose_run;     /* that took the last block without a label */
    uint32_t victim;        /* the slot of the run that is being evicted, or KVS_NO_SLOT */
};

/* ---- Memory ---- */

static uint64_t carve_shared(struct adaptive *state, void *memory, uint32_t n_blocks)
{
    struct kvs_arena arena = {.base = memory};

    kvs_history_carve(&state->history, &arena, n_blocks);
    state->forecast = kvs_arena_take(&arena, 1, sizeof(*state->forecast));
    state->change = kvs_arena_take(&arena, 1, sizeof(*state->change));
    state->labels = kvs_arena_take(&arena, n_blocks, sizeof(*state->labels));
    return arena.used;
}

static uint64_t carve_private(struct adaptive *state, void *memory, uint32_t n_blocks)
{
    struct kvs_arena arena = {.base = memory};

    kvs_arena_take(&arena, 1, sizeof(*state));
    state->places = kvs_arena_take(&arena, n_blocks, sizeof(*state->places));
    kvs_ranking_carve(&state->ranking, &arena, state->history.n_runs, n_blocks);
    kvs_shadow_carve(&state->shadow, &arena, state->history.n_runs);
    return arena.used;
}

static uint64_t adaptive_learned_bytes(uint32_t n_blocks)
{
    return carve_shared(&(struct adaptive){0}, NULL, n_blocks);
}

static void *adaptive_open(const struct kvs_pool *pool)
{
    struct adaptive shared = {.victim = KVS_NO_SLOT};

    carve_shared(&shared, pool->learned, pool->n_blocks);

    struct adaptive *state = calloc(1, carve_private(&shared, NULL, pool->n_blocks));
    if (!state)
        return NULL;
    *state = shared;
    carve_private(state, state, pool->n_blocks);
    kvs_ranking_clear(&state->ranking);
    kvs_shadow_clear(&state->shadow, *state->history.now + 1 - state->history.n_runs);
    if (!*state->history.now)
        kvs_forecast_reset(state->forecast);
    return state;
}

static void adaptive_clear(struct kvs_pool *pool)
{
    struct adaptive *state = pool->policy;

    kvs_ranking_clear(&state->ranking);
    kvs_shadow_clear(&state->shadow, *state->history.now);
}

/* ---- Ranking the runs ---- */

static struct kvs_ranked *ranked(const struct adaptive *state, uint32_t run)
{
    return &state->ranking.runs[kvs_history_slot(&state->history, run)];
}

/* Eight levels to an octave of worth. Those are the leading bits of a float. */
static uint32_t level_of_worth(float worth)
{
    const uint32_t least = (127 - 30) * 8; /* 2 to the power of -30 */
    uint32_t bits;

    memcpy(&bits, &worth, sizeof(bits));
    return kvs_min(kvs_excess(bits >> 20, least), TOP_LEVEL - 1);
}

/* The blocks that are left of a run whose keys have all come back are as good as loose. */
static uint32_t level_of(const struct adaptive *state, uint32_t run)
{
    const struct kvs_run *record = kvs_history_run(&state->history, run);
    uint32_t age = kvs_age_of(kvs_history_ticks(&state->history, run));

    if (ranked(state, run)->is_open)
        return TOP_LEVEL;
    if (record->traits.part == KVS_PART_LOOSE || (record->n_keys && !record->n_away))
        return kvs_shadow_has_passed(&state->shadow, run) ? 0 : TOP_LEVEL;
    return level_of_worth(kvs_forecast_worth(state->forecast, &record->traits, age));
}

static void rank(struct adaptive *state, uint32_t run)
{
    uint32_t slot = kvs_history_slot(&state->history, run);

    if (!state->ranking.runs[slot].n_blocks)
        return;
    kvs_ranking_move(&state->ranking, slot, level_of(state, run));
    state->victim = KVS_NO_SLOT;
}

static void catch_up_shadow(struct adaptive *state)
{
    while (kvs_shadow_evict(&state->shadow, state->ranking.n_blocks))
        rank(state, state->shadow.horizon - 1);
}

/* Each new run is a tick of the clock, at which one older run reaches each of the ages. */
static uint32_t add_run(struct kvs_pool *pool, const struct kvs_run *record)
{
    struct adaptive *state = pool->policy;
    const struct kvs_history *history = &state->history;
    uint32_t run = ++*history->now;

    kvs_ranking_let_go(&state->ranking, pool, kvs_history_slot(history, run));
    kvs_shadow_tick(&state->shadow, run);
    for (uint32_t age = 1; kvs_age_start(age) <= history->n_runs; age++) {
        kvs_history_end_age(history, run - kvs_age_start(age), age - 1, state->forecast);
        rank(state, run - kvs_age_start(age));
    }
    *kvs_history_run(history, run) = *record;
    ranked(state, run)->is_open = false;
    return run;
}

/* ---- Blocks come and go ---- */

/* Blocks without a label share a run for as long as nothing else comes between them. */
static uint32_t loose_run(struct kvs_pool *pool)
{
    struct adaptive *state = pool->policy;
    const struct kvs_ranked *run = ranked(state, state->loose_run);

    if (!state->loose_run || state->loose_run != *state->history.now ||
        (run->n_blocks && run->last != pool->lanes[KVS_LANE_POLICY].last))
        state->loose_run = add_run(pool, &(struct kvs_run){0});
    return state->loose_run;
}

static void adaptive_add(struct kvs_pool *pool, uint32_t block)
{
    struct adaptive *state = pool->policy;
    uint32_t run = state->labels[block];

    if (pool->blocks[block].lane != KVS_LANE_POLICY || !kvs_history_has(&state->history, run))
        state->labels[block] = run = loose_run(pool);
    kvs_shadow_add(&state->shadow, run);
    if (kvs_ranking_add(&state->ranking, pool, kvs_history_slot(&state->history, run), block))
        rank(state, run);
}

static void adaptive_remove(struct kvs_pool *pool, uint32_t block, enum kvs_exit why)
{
    struct adaptive *state = pool->policy;
    uint32_t slot = state->ranking.slot_of[block];

    if (why != KVS_EXIT_EVICTED && slot != KVS_NO_SLOT)
        kvs_shadow_remove(&state->shadow, slot,
                          why == KVS_EXIT_WANTED && state->history.runs[slot].n_keys);
    kvs_ranking_remove(&state->ranking, pool, block);
}

/* A run, or a later part of its sequence that must go before it. */
struct candidate {
    uint32_t slot;
    uint32_t level; /* the highest among those parts, since each needs all that are before it */
};

static struct candidate candidate_for(const struct adaptive *state, uint32_t slot)
{
    struct candidate candidate = {slot, state->ranking.runs[slot].level};

    for (uint32_t run = slot;
         run + 1 - slot < KVS_MAX_PARTS && kvs_history_run(&state->history, run)->goes_on; run++) {
        const struct kvs_ranked *later = ranked(state, run + 1);

        if (later->n_blocks)
            candidate = (struct candidate){kvs_history_slot(&state->history, run + 1),
                                           kvs_max(candidate.level, later->level)};
    }
    return candidate;
}

/* A run that a later part needs is raised to that one's level on the way. */
static struct candidate least_worth(struct adaptive *state)
{
    for (;;) {
        uint32_t lowest = kvs_ranking_lowest(&state->ranking);
        const struct candidate candidate = candidate_for(state, lowest);

        if (candidate.level == state->ranking.runs[lowest].level)
            return candidate;
        kvs_ranking_move(&state->ranking, lowest, candidate.level);
    }
}

/* LRU's choice stands, unless another run is worth less by more than the margin. */
static uint32_t choose_run(struct kvs_pool *pool, uint32_t first_slot)
{
    struct adaptive *state = pool->policy;
    const struct kvs_ranked *first = &state->ranking.runs[first_slot];
    const struct candidate least = least_worth(state);
    const struct candidate oldest = candidate_for(state, first_slot);

    if (first->is_open && least.level < TOP_LEVEL) {
        kvs_queue_rotate(pool->blocks, pool->lanes, KVS_LANE_POLICY, first->last);
        return least.slot;
    }
    if (oldest.level == TOP_LEVEL) /* nothing older is left, so under LRU its time would be up */
        return oldest.slot;
    return least.level + kvs_shadow_margin(&state->shadow) < oldest.level ? least.slot
                                                                          : oldest.slot;
}

static uint32_t adaptive_choose(struct kvs_pool *pool)
{
    struct adaptive *state = pool->policy;
    uint32_t first = pool->lanes[KVS_LANE_POLICY].first;

    if (state->ranking.slot_of[first] == KVS_NO_SLOT) /* older than the history */
        return first;
    if (state->victim == KVS_NO_SLOT || !state->ranking.runs[state->victim].n_blocks)
        state->victim = choose_run(pool, state->ranking.slot_of[first]);
    return state->ranking.runs[state->victim].first;
}

/* ---- Sequences come and go ---- */

static void adaptive_begin(struct kvs_pool *pool, const struct kvs_visit *visit)
{
    struct adaptive *state = pool->policy;
    const struct kvs_history *history = &state->history;
    struct kvs_walk walk = {.visit = visit};

    while (kvs_history_walk(history, &walk)) {
        if (!kvs_history_is_away(history, &walk))
            continue;

        uint32_t slot = kvs_history_slot(history, walk.entry->run);
        kvs_shadow_note_return(&state->shadow, slot, history->runs[slot].n_away,
                               state->ranking.runs[slot].n_blocks);
        kvs_history_note_return(history, &walk);
    }
    catch_up_shadow(state);
}

/* Move what the sequence released while it ran, such as its windows, to its final runs. */
static void gather_early_blocks(struct kvs_pool *pool, uint32_t early)
{
    struct adaptive *state = pool->policy;
    struct kvs_ranked *run = ranked(state, early);

    if (!kvs_history_has(&state->history, early) || !run->is_open)
        return;
    run->is_open = false;
    while (run->n_blocks) {
        uint32_t block = run->first;

        kvs_pool_dequeue(pool, block, KVS_EXIT_WANTED);
        state->labels[block] = kvs_parts_run_at(&state->parts, state->places[block]);
        adaptive_add(pool, block);
    }
}

static void adaptive_end(struct kvs_pool *pool, const struct kvs_visit *visit, uint32_t early)
{
    struct adaptive *state = pool->policy;
    struct kvs_parts *parts = &state->parts;

    kvs_parts_cut(parts, &state->history, visit);
    if (visit->n_keys && kvs_change_count(state->change, &parts->runs[parts->n - 1].traits)) {
        kvs_forecast_reset(state->forecast);
        kvs_shadow_doubt(&state->shadow);
    }
    catch_up_shadow(state);
    for (uint32_t part = 0; part < parts->n; part++)
        add_run(pool, &parts->runs[part]);
    gather_early_blocks(pool, early);
}

static uint32_t open_run(struct kvs_pool *pool, uint32_t *early)
{
    struct adaptive *state = pool->policy;

    if (!kvs_history_has(&state->history, *early)) {
        *early = add_run(pool, &(struct kvs_run){0});
        ranked(state, *early)->is_open = true;
    }
    return *early;
}

/* A block goes by its last key; but with a partial key by its first, which is in the prompt. */
static void adaptive_label(struct kvs_pool *pool, const struct kvs_release *release)
{
    struct adaptive *state = pool->policy;

    for (uint32_t i = 0; i < release->n_ids; i++) {
        uint32_t id = (uint32_t)release->ids[i];
        struct kvs_block *block = &pool->blocks[id];
        uint32_t place = release->first_key + i * release->keys_per_block +
                         (block->state & KVS_BLOCK_PARTIAL ? 0 : release->keys_per_block - 1);

        if (!kvs_block_has_key(block) || block->lane == KVS_LANE_SPARE)
            continue;
        block->lane = KVS_LANE_POLICY;
        if (release->early)
            state->places[id] = place;
        state->labels[id] = release->early ? open_run(pool, release->early)
                                           : kvs_parts_run_at(&state->parts, place);
    }
}

const struct kvs_eviction kvs_eviction_adaptive = {
    .name = "adaptive",
    .keeps_more = true,
    .learned_bytes = adaptive_learned_bytes,
    .open = adaptive_open,
    .add = adaptive_add,
    .choose = adaptive_choose,
    .remove = adaptive_remove,
    .clear = adaptive_clear,
    .begin = adaptive_begin,
    .end = adaptive_end,
    .label = adaptive_label,
};
