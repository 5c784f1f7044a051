/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The history of a pool's traffic: which keys were released together, and when they came back,
 * whether or not they were still cached.
 *
 * A run is a stretch of one sequence whose keys have the same past, such as its system prompt, the
 * earlier turns of its conversation, its new tokens or its output. Blocks that come without a
 * finished sequence form runs too. Runs are numbered as they are made, and that number is the
 * policy's only clock. So the same calls always give the same decisions. Of the keys, the history
 * has a sample, each with the run that released it last.
 */
#ifndef KVS_CACHE_EVICTION_HISTORY_H
#define KVS_CACHE_EVICTION_HISTORY_H

#include "src/cache/eviction/forecast.h"
#include "src/cache/pool/policy.h"

struct kvs_run {
    struct kvs_traits traits;
    uint8_t goes_on;      /* the next run is the next part of the same sequence */
    uint8_t return_age;   /* its age when a key last came back */
    uint16_t n_keys;      /* this and the next two count sampled keys, as far as they can */
    uint16_t n_away;      /* those that have not come back */
    uint16_t n_were_away; /* when it reached its present age */
};

struct kvs_history_entry {
    uint32_t tag : 31; /* zero if it is unused */
    uint32_t is_away : 1;
    uint32_t run;
};

_Static_assert(sizeof(struct kvs_run) == 14 && sizeof(struct kvs_history_entry) == 8, "format");

/*
 * One process's pointers into shared memory, which only the pool's owner touches. A crash can leave
 * a count wrong. That can cost hits, and nothing else: every index is reduced to its array's size.
 */
struct kvs_history {
    uint32_t *now;        /* the number of the newest run */
    struct kvs_run *runs; /* a ring */
    struct kvs_history_entry *entries;
    uint32_t n_runs; /* both are powers of two */
    uint32_t n_entries;
};

/* Zeroed memory is an empty history. */
void kvs_history_carve(struct kvs_history *history, struct kvs_arena *arena, uint32_t n_blocks);

static inline uint32_t kvs_history_slot(const struct kvs_history *history, uint32_t run)
{
    return run & (history->n_runs - 1);
}

static inline struct kvs_run *kvs_history_run(const struct kvs_history *history, uint32_t run)
{
    return &history->runs[kvs_history_slot(history, run)];
}

/* The ticks since the run was released. */
static inline uint32_t kvs_history_ticks(const struct kvs_history *history, uint32_t run)
{
    return *history->now - run;
}

/* Whether the ring still has the run. Zero stands for none. */
static inline bool kvs_history_has(const struct kvs_history *history, uint32_t run)
{
    return run && kvs_history_ticks(history, run) < history->n_runs;
}

#define KVS_WALK_BATCH 256U

/* A walk over the sampled keys of a visit. To start one, set `visit` and leave the rest zero. */
struct kvs_walk {
    const struct kvs_visit *visit;

    /* Of the key that the walk stands on. */
    uint32_t index;
    uint32_t tag;
    struct kvs_history_entry *entry; /* its own if it is known, or else one that it may take */
    bool is_known;

    uint32_t n_scanned;
    uint32_t n_listed;
    uint32_t n_taken;
    uint32_t listed[KVS_WALK_BATCH];
};

/* Go to the next sampled key, or return false at the end. */
bool kvs_history_walk(const struct kvs_history *history, struct kvs_walk *walk);

/* Whether the walk's key is known, and has not come back since its last release. */
static inline bool kvs_history_is_away(const struct kvs_history *history,
                                       const struct kvs_walk *walk)
{
    return walk->is_known && walk->entry->is_away &&
           kvs_history_run(history, walk->entry->run)->n_away;
}

/* Such a key has now come back. */
void kvs_history_note_return(const struct kvs_history *history, const struct kvs_walk *walk);

/* A run has come to the end of that age. Teach the forecast what happened to it meanwhile. */
void kvs_history_end_age(const struct kvs_history *history, uint32_t run, uint32_t age,
                         struct kvs_forecast *forecast);

#endif
