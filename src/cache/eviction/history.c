/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/eviction/history.h"

enum {
    WAYS = 8, /* the entries of one cache line, any of which a key may have */
    LEAST_RUNS = 1024,
    AMPLE_ENTRIES = 1 << 17, /* only a large pool has more */
    TAG_MASK = INT32_MAX
};

void kvs_history_carve(struct kvs_history *history, struct kvs_arena *arena, uint32_t n_blocks)
{
    uint64_t n = kvs_power_of_two(n_blocks - 1); /* without the null block */

    history->n_entries = (uint32_t)kvs_max64(kvs_min64(64 * n, AMPLE_ENTRIES), n / 2);
    history->n_runs = kvs_min(kvs_max(history->n_entries / 4, LEAST_RUNS), kvs_age_start(KVS_AGES));
    history->now = kvs_arena_take(arena, 1, sizeof(*history->now));
    history->runs = kvs_arena_take(arena, history->n_runs, sizeof(*history->runs));
    history->entries = kvs_arena_take(arena, history->n_entries, sizeof(*history->entries));
}

static uint64_t hash_of(const struct kvs_key *key)
{
    uint64_t word = kvs_key_word(key) * UINT64_C(0x9e3779b97f4a7c15);

    return word ^ word >> 32;
}

static struct kvs_history_entry *ways_of(const struct kvs_history *history, uint64_t hash)
{
    return &history->entries[hash & (history->n_entries - WAYS)];
}

/* One key in so many is sampled, for the history to reach back that many times the pool's size. */
static uint64_t stride_for(const struct kvs_history *history, uint64_t pool_keys, uint32_t n_pools)
{
    return kvs_power_of_two((n_pools * pool_keys - 1) / history->n_entries + 1);
}

/*
 * Conversations come back long after a small pool has lost them, so aim for 64 pools. But settle
 * for as few as 8 before sampling fewer than 1 key in 32, which would overlook short prompts.
 */
static uint64_t stride_of(const struct kvs_history *history, uint64_t pool_keys)
{
    return kvs_max64(kvs_min64(stride_for(history, pool_keys, 64), 32),
                     stride_for(history, pool_keys, 8));
}

/*
 * List the next sampled keys, with no branch on each key, and prefetch their entries. The first key
 * is always among them, so that even a short system prompt is noticed.
 */
static void list_sampled(const struct kvs_history *history, struct kvs_walk *walk)
{
    const struct kvs_visit *visit = walk->visit;
    uint64_t mask = stride_of(history, visit->pool_keys) - 1;
    uint32_t n = 0;
    uint32_t i = walk->n_scanned;

    for (; i < visit->n_keys && n < KVS_WALK_BATCH; i++) {
        walk->listed[n] = i;
        n += !i | !(hash_of(&visit->keys[i]) >> 48 & mask);
    }
    walk->n_scanned = i;
    walk->n_listed = n;
    walk->n_taken = 0;
    for (i = 0; i < n; i++)
        kvs_prefetch_to_write(ways_of(history, hash_of(&visit->keys[walk->listed[i]])));
}

static struct kvs_history_entry *find(struct kvs_history_entry *ways, uint32_t tag)
{
    struct kvs_history_entry *found = NULL;

    for (uint32_t way = 0; way < WAYS; way++)
        found = ways[way].tag == tag ? &ways[way] : found;
    return found;
}

static struct kvs_history_entry *oldest(const struct kvs_history *history,
                                        struct kvs_history_entry *ways)
{
    uint64_t most = 0; /* its ticks, and below them its way */

    for (uint32_t way = 0; way < WAYS; way++)
        most = kvs_max64(most, (uint64_t)kvs_history_ticks(history, ways[way].run) * WAYS + way);
    return &ways[most % WAYS];
}

bool kvs_history_walk(const struct kvs_history *history, struct kvs_walk *walk)
{
    if (walk->n_taken == walk->n_listed)
        list_sampled(history, walk);
    if (!walk->n_listed)
        return false;
    walk->index = walk->listed[walk->n_taken++];

    uint64_t hash = hash_of(&walk->visit->keys[walk->index]);
    walk->tag = (uint32_t)(hash >> 24 | 1) & TAG_MASK;
    walk->entry = find(ways_of(history, hash), walk->tag);
    walk->is_known = walk->entry && kvs_history_has(history, walk->entry->run);
    if (!walk->entry)
        walk->entry = oldest(history, ways_of(history, hash));
    return true;
}

void kvs_history_note_return(const struct kvs_history *history, const struct kvs_walk *walk)
{
    struct kvs_run *run = kvs_history_run(history, walk->entry->run);

    walk->entry->is_away = false;
    run->n_away--;
    run->return_age = (uint8_t)kvs_age_of(kvs_history_ticks(history, walk->entry->run));
}

/* Keys that are released together mostly return together, so a run counts once, however long. */
void kvs_history_end_age(const struct kvs_history *history, uint32_t run, uint32_t age,
                         struct kvs_forecast *forecast)
{
    struct kvs_run *record = kvs_history_run(history, run);
    uint32_t n_were_away = kvs_min(record->n_were_away, record->n_keys);

    if (!n_were_away)
        return;
    kvs_forecast_learn(forecast, &record->traits, age, (float)n_were_away / (float)record->n_keys,
                       (float)kvs_excess(n_were_away, record->n_away) / (float)record->n_keys);
    record->n_were_away = record->n_away;
}
