/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/eviction/parts.h"

enum {
    MOST_USES = 31,
    PACE_GAPS = 6,    /* the pace follows about this many of the last gaps */
    MOST_SLOWING = 16 /* and takes a pause for a gap of twice the pace, at most */
};

/* The state of one cut. */
struct cutter {
    struct kvs_parts *parts;
    const struct kvs_history *history;
    uint32_t old_run;  /* that had the last key before */
    uint32_t old_keys; /* of the longest old run in the last part, whose traits that has */
};

static struct kvs_run *last_run(struct kvs_parts *parts)
{
    return &parts->runs[parts->n - 1];
}

/* The new part starts with the traits of the one before it. */
static void start_part(struct kvs_parts *parts, enum kvs_part part, uint32_t first_key)
{
    struct kvs_traits traits = {0};

    if (parts->n) {
        last_run(parts)->goes_on = true;
        traits = last_run(parts)->traits;
    }
    traits.part = (uint8_t)part;
    parts->first_keys[parts->n] = first_key;
    parts->runs[parts->n++] = (struct kvs_run){.traits = traits};
}

static bool is_in(struct kvs_parts *parts, enum kvs_part part)
{
    return parts->n && last_run(parts)->traits.part == part;
}

/* The traits of a run's keys, now that they have come back. */
static struct kvs_traits after_return(const struct kvs_run *old)
{
    int uses = old->traits.part == KVS_PART_SEEN ? old->traits.uses + 1 : 1;
    int step = 8 * old->return_age - old->traits.pace;

    if (uses > 1 && step > MOST_SLOWING)
        step = MOST_SLOWING;
    return (struct kvs_traits){
        .part = KVS_PART_SEEN,
        .uses = (uint8_t)(uses < MOST_USES ? uses : MOST_USES),
        .gap = old->return_age,
        .pace = (uint8_t)(old->traits.pace + step / (uses < PACE_GAPS ? uses : PACE_GAPS)),
    };
}

static bool are_of_one_sequence(const struct kvs_history *history, uint32_t run, uint32_t later)
{
    if (later - run >= KVS_MAX_PARTS)
        return false;
    while (run != later && kvs_history_run(history, run)->goes_on)
        run++;
    return run == later;
}

/* Seen keys stay in one part for as long as the same sequence was the last to use them. */
static void follow_seen_key(struct cutter *cutter, const struct kvs_walk *walk)
{
    struct kvs_parts *parts = cutter->parts;
    const struct kvs_run *old = kvs_history_run(cutter->history, walk->entry->run);

    if (!parts->n || (!are_of_one_sequence(cutter->history, cutter->old_run, walk->entry->run) &&
                      parts->n < KVS_MAX_PARTS - 2)) {
        start_part(parts, KVS_PART_SEEN, walk->index);
        cutter->old_keys = 0;
    }
    cutter->old_run = walk->entry->run;
    if (!cutter->old_keys || old->n_keys > cutter->old_keys) {
        cutter->old_keys = old->n_keys;
        last_run(parts)->traits = after_return(old);
    }
}

/* A key that is not sampled goes with the sampled one before it. */
static void follow_key(struct cutter *cutter, const struct kvs_walk *walk)
{
    struct kvs_parts *parts = cutter->parts;

    if (walk->index >= walk->visit->n_prompt_keys) {
        if (!is_in(parts, KVS_PART_OUTPUT))
            start_part(parts, KVS_PART_OUTPUT, walk->visit->n_prompt_keys);
    } else if (is_in(parts, KVS_PART_NEW)) {
        return;
    } else if (walk->is_known) {
        follow_seen_key(cutter, walk);
    } else {
        start_part(parts, KVS_PART_NEW, walk->index);
    }
}

static void note_sizes(struct kvs_parts *parts, const struct kvs_visit *visit)
{
    uint32_t n_new = 0;

    for (uint32_t part = 0; part < parts->n; part++)
        if (parts->runs[part].traits.part == KVS_PART_NEW)
            n_new = visit->n_prompt_keys - parts->first_keys[part];
    for (struct kvs_run *run = parts->runs; run < parts->runs + parts->n; run++) {
        run->traits.new_octave = (uint8_t)kvs_octave(n_new);
        run->traits.output_octave = (uint8_t)kvs_octave(visit->n_keys - visit->n_prompt_keys);
        run->n_away = run->n_were_away = run->n_keys;
    }
}

void kvs_parts_cut(struct kvs_parts *parts, const struct kvs_history *history,
                   const struct kvs_visit *visit)
{
    struct cutter cutter = {.parts = parts, .history = history};
    struct kvs_walk walk = {.visit = visit};

    parts->n = 0;
    parts->first_run = *history->now + 1;
    while (kvs_history_walk(history, &walk)) {
        /* Another sequence has released it while this one ran. */
        if (kvs_history_is_away(history, &walk))
            kvs_history_note_return(history, &walk);
        follow_key(&cutter, &walk);
        *walk.entry =
            (struct kvs_history_entry){walk.tag & INT32_MAX, true, parts->first_run + parts->n - 1};
        if (last_run(parts)->n_keys < UINT16_MAX)
            last_run(parts)->n_keys++;
    }
    if (!parts->n)
        start_part(parts, KVS_PART_LOOSE, 0);
    else if (visit->n_keys > visit->n_prompt_keys && !is_in(parts, KVS_PART_OUTPUT))
        start_part(parts, KVS_PART_OUTPUT, visit->n_prompt_keys);
    note_sizes(parts, visit);
}
