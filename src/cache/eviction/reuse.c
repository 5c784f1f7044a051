/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/eviction/reuse.h"

#include "src/base/arith.h"

enum {
    LEAST_ENTRIES = 1 << 14,
    MOST_ENTRIES = 1 << 17, /* 1 MiB; a larger pool has fewer of its keys sampled */
    POOLS_REMEMBERED = 16,
    AGES_IN_POOL = 64, /* the finest step of age is this part of the pool, or less */
    VISITS_PER_TICK = 4,
    HISTORIES_COUNTED = 8, /* counts fade over so many ticks for each entry */
    TICK_MASK = (1 << 24) - 1,
    TAG_MASK = (1 << 26) - 1
};

/*
 * The weight of each prior, in sequences that returned. How a class's rate varies with age takes
 * the most evidence to learn, so that prior weighs the most.
 */
#define COMMON_PRIOR  0.25F
#define FACTOR_PRIOR  2.0F
#define DOUBT_PRIOR   4.0F
#define SHAPE_PRIOR   64.0F
#define FIRST_RETURNS 0.05F /* the share that is taken to return at once, before any has */

static uint32_t ticks_since(const struct kvs_reuse *reuse, uint32_t released_at)
{
    return (reuse->now - released_at) & TICK_MASK;
}

/* Ages go in steps of half an octave: 0, 1, 2, 3, 4, 6, 8, 12 and so on. */
static uint32_t age_of(const struct kvs_reuse *reuse, uint32_t released_at)
{
    uint32_t units = ticks_since(reuse, released_at) >> reuse->age_shift;

    if (units < 4)
        return units;

    uint32_t octave = 31 - (uint32_t)__builtin_clz(units);
    return kvs_min(2 * octave + (units >> (octave - 1) & 1), KVS_REUSE_AGES - 1);
}

static float ticks_in_age(const struct kvs_reuse *reuse, uint32_t age)
{
    return (float)(UINT64_C(1) << (reuse->age_shift + (age < 4 ? 0 : age / 2 - 1)));
}

/* A rate from few events leans on the prior one, which counts as `weight` events. */
static float blend(float events, float exposure, float prior, float weight)
{
    return (events + weight) / (exposure + weight / prior);
}

/* Before anything is known the rate falls with age, which makes the policy LRU. */
static void refresh_common_rates(struct kvs_reuse *reuse)
{
    float elapsed = 0;
    float rate = 0;

    for (uint32_t age = 0; age < KVS_REUSE_AGES; age++) {
        float earlier = elapsed;
        float events = 0;
        float visits = 0;

        for (unsigned class = 0; class < KVS_REUSE_CLASSES; class ++) {
            events += reuse->events[class][age];
            visits += reuse->visits[class][age];
        }
        elapsed += ticks_in_age(reuse, age);
        rate = blend(events, visits * (float)reuse->n_entries,
                     age ? rate * earlier / elapsed : FIRST_RETURNS / elapsed,
                     COMMON_PRIOR * reuse->run_ticks);
        reuse->common_rates[age] = rate;
    }
}

/*
 * The prior for a class is the rates of all classes times one factor. Keys that are released
 * together return together, so in a class of long prompts many events are little evidence.
 */
static void estimate_rates(struct kvs_reuse *reuse, unsigned class, float rates[KVS_REUSE_AGES])
{
    const float *events = reuse->events[class];
    const float *visits = reuse->visits[class];
    float together = (reuse->company[class] + reuse->run_ticks) / (reuse->releases[class] + 1);
    float seen = 0;
    float expected = 0;

    for (uint32_t age = 0; age < KVS_REUSE_AGES; age++) {
        seen += events[age];
        expected += visits[age] * (float)reuse->n_entries * reuse->common_rates[age];
    }

    float factor = blend(seen, expected, 1, FACTOR_PRIOR * together);
    reuse->doubt[class] = 1 + DOUBT_PRIOR / (DOUBT_PRIOR + (seen + expected) / 2 / together);
    for (uint32_t age = 0; age < KVS_REUSE_AGES; age++)
        rates[age] = blend(events[age], visits[age] * (float)reuse->n_entries,
                           factor * reuse->common_rates[age], SHAPE_PRIOR * together);
}

/* What to expect from keeping a block over some ages. */
struct stretch {
    float hits;
    float ticks;
    float stays; /* the chance to get through without a hit */
};

/*
 * Find, for each age, the stretch of further ages with the most hits per tick. Going from the
 * oldest age down, each stretch absorbs the ones after it for as long as they raise that ratio.
 */
static void refresh_class(struct kvs_reuse *reuse, unsigned class)
{
    float rates[KVS_REUSE_AGES];
    struct stretch later[KVS_REUSE_AGES];
    uint32_t n_later = 0;

    estimate_rates(reuse, class, rates);
    reuse->releases[class] *= reuse->decay;
    reuse->company[class] *= reuse->decay;
    for (uint32_t age = KVS_REUSE_AGES; age--;) {
        float ticks = ticks_in_age(reuse, age);
        float stays = 1 / (1 + rates[age] * ticks);
        struct stretch best = {stays * ticks * rates[age], stays * ticks, stays};

        while (n_later &&
               later[n_later - 1].hits * best.ticks > best.hits * later[n_later - 1].ticks) {
            const struct stretch next = later[--n_later];

            best = (struct stretch){best.hits + best.stays * next.hits,
                                    best.ticks + best.stays * next.ticks, best.stays * next.stays};
        }
        later[n_later++] = best;
        reuse->worth[class][age] = best.hits / best.ticks;
        reuse->events[class][age] *= reuse->decay;
        reuse->visits[class][age] *= reuse->decay;
    }
}

uint32_t kvs_reuse_history_entries(uint32_t n_blocks)
{
    uint32_t n = LEAST_ENTRIES;

    while (n < MOST_ENTRIES && n / POOLS_REMEMBERED < n_blocks)
        n *= 2;
    return n;
}

void kvs_reuse_init(struct kvs_reuse *reuse, struct kvs_history_entry *history, uint32_t n_blocks)
{
    uint32_t n_sampled = n_blocks;

    reuse->history = history;
    reuse->n_entries = kvs_reuse_history_entries(n_blocks);
    for (; n_sampled > reuse->n_entries / POOLS_REMEMBERED; n_sampled /= 2)
        reuse->sample_mask = 2 * reuse->sample_mask + 1;
    while (n_sampled >> reuse->age_shift >= 2 * AGES_IN_POOL)
        reuse->age_shift++;
    reuse->refresh_ticks = reuse->n_entries < MOST_ENTRIES ? 8 : 32;
    reuse->decay = 1 - (float)(reuse->refresh_ticks * KVS_REUSE_CLASSES) /
                           (float)(HISTORIES_COUNTED * reuse->n_entries);
    reuse->run_ticks = 1;
    refresh_common_rates(reuse);
    for (unsigned class = 0; class < KVS_REUSE_CLASSES; class ++)
        refresh_class(reuse, class);
}

static struct kvs_history_entry *set_of(const struct kvs_reuse *reuse, uint64_t hash)
{
    return &reuse->history[hash & (reuse->n_entries - KVS_REUSE_WAYS)];
}

static uint32_t tag_of(uint64_t hash)
{
    return (uint32_t)(hash >> 38 | 1);
}

/* Without a branch on each key, which could not be predicted. */
uint32_t kvs_reuse_sample(const struct kvs_reuse *reuse, const struct kvs_key *keys,
                          uint32_t n_keys, uint8_t *sampled)
{
    uint32_t n = 0;

    for (uint32_t i = 0; i < n_keys; i++) {
        sampled[n] = (uint8_t)i;
        n += kvs_reuse_samples(reuse, kvs_reuse_hash(&keys[i]));
    }
    for (uint32_t i = 0; i < n; i++)
        kvs_prefetch_to_write(set_of(reuse, kvs_reuse_hash(&keys[sampled[i]])));
    return n;
}

struct kvs_history_entry *kvs_reuse_find(const struct kvs_reuse *reuse, uint64_t hash)
{
    struct kvs_history_entry *set = set_of(reuse, hash);
    struct kvs_history_entry *found = NULL;

    for (struct kvs_history_entry *entry = set; entry < set + KVS_REUSE_WAYS; entry++)
        found = entry->tag == tag_of(hash) ? entry : found;
    return found;
}

struct kvs_history_entry *kvs_reuse_remember(struct kvs_reuse *reuse, uint64_t hash)
{
    struct kvs_history_entry *set = set_of(reuse, hash);
    struct kvs_history_entry *known = kvs_reuse_find(reuse, hash);
    uint32_t oldest = 0; /* its ticks, and below them its way */

    if (known)
        return known;
    for (uint32_t way = 0; way < KVS_REUSE_WAYS; way++)
        oldest =
            kvs_max(oldest, (set[way].tag ? ticks_since(reuse, set[way].released_at) : TICK_MASK) *
                                    KVS_REUSE_WAYS +
                                way);
    set += oldest % KVS_REUSE_WAYS;
    *set = (struct kvs_history_entry){.tag = tag_of(hash) & TAG_MASK, .uses = 1};
    return set;
}

void kvs_reuse_note_sequence(struct kvs_reuse *reuse, uint32_t n_sampled)
{
    reuse->run_ticks += ((float)n_sampled + 1 - reuse->run_ticks) / 64;
}

void kvs_reuse_note_release(struct kvs_reuse *reuse, struct kvs_history_entry *entry,
                            unsigned class, uint32_t nth)
{
    const struct kvs_history_entry *hand =
        &reuse->history[reuse->now * VISITS_PER_TICK & (reuse->n_entries - 1)];

    for (const struct kvs_history_entry *visited = hand; visited < hand + VISITS_PER_TICK;
         visited++)
        if (visited->away_as)
            reuse->visits[visited->away_as - 1][age_of(reuse, visited->released_at)] +=
                1.0F / VISITS_PER_TICK;
    reuse->releases[class]++;
    reuse->company[class] += (float)(2 * nth - 1); /* n of them add n * n */
    entry->released_at = ++reuse->now & TICK_MASK;
    entry->away_as = (1 + class) & KVS_REUSE_CLASSES;
    if (reuse->now & (reuse->refresh_ticks - 1))
        return;
    if (!reuse->next_class)
        refresh_common_rates(reuse);
    refresh_class(reuse, reuse->next_class);
    reuse->next_class = (reuse->next_class + 1) % KVS_REUSE_CLASSES;
}

void kvs_reuse_note_return(struct kvs_reuse *reuse, struct kvs_history_entry *entry)
{
    if (entry->away_as)
        reuse->events[entry->away_as - 1][age_of(reuse, entry->released_at)]++;
    entry->released_at = reuse->now & TICK_MASK;
    entry->away_as = 0;
}

float kvs_reuse_worth(const struct kvs_reuse *reuse, unsigned class, uint32_t released_at)
{
    return reuse->worth[class][age_of(reuse, released_at)];
}
