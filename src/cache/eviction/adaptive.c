/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Evict the block that promises the fewest hits for the time that it would take up room. That ratio
 * is the block's worth, or hit density, after Beckmann, Chen and Cidon's LHD (NSDI 2018). reuse.h
 * learns it from the traffic.
 *
 * Blocks are sorted into classes by what is known of their sequence, with one lane for each class.
 * The blocks of one class that a sequence releases together are a run, and a run is always evicted
 * from its end towards its start. Worth can rise with age before it falls, as while a person reads
 * an answer, so both the oldest and the newest run of each lane are candidates. Estimates are noisy
 * and traffic changes, so LRU's choice stands unless another block is worth MARGIN times less.
 */
#include <stdlib.h>

#include "src/cache/eviction/policies.h"
#include "src/cache/eviction/reuse.h"
#include "src/cache/pool/pool.h"

enum {
    MARGIN = 2,
    MOST_USES = 15, /* a history entry counts uses and turns up to this */
    N_SIZES = 8,    /* octaves of a sequence's new tokens, from SMALL_TOKENS on */
    SMALL_TOKENS = 512,
    N_TURNS = 5,                            /* octaves: 0, 1, 2 to 3, 4 to 7, and more */
    CLASSIFIED = (MOST_USES + 1) * N_SIZES, /* in an eviction class, above its turn and size */

    CLASS_UNKNOWN = 0, /* as after an adoption */
    CLASS_PREEMPTED,
    CLASS_OUTPUT,                          /* by turn */
    CLASS_SHARED = CLASS_OUTPUT + N_TURNS, /* used by more than one conversation, by its uses */
    CLASS_PROMPT = CLASS_SHARED + N_TURNS, /* by turn and by size */
    N_CLASSES = CLASS_PROMPT + N_TURNS * N_SIZES
};

_Static_assert((int)N_CLASSES <= (int)KVS_REUSE_CLASSES, "each class has a lane");

/* What the policy notes of each block. Between label() and add(), its class is in its `lane`. */
struct mark {
    uint32_t released_at; /* the same in all of a run */
    uint32_t run_start;   /* in a run's newest block: its oldest */
};

struct adaptive {
    struct kvs_reuse reuse;
    uint32_t victim; /* the next block of the run that is being given up, or the null block */
    struct mark *marks;
    _Alignas(KVS_CACHE_LINE) struct kvs_history_entry history[];
};

static void *adaptive_make_state(uint32_t n_blocks)
{
    size_t bytes = sizeof(struct adaptive) +
                   kvs_reuse_history_entries(n_blocks) * sizeof(struct kvs_history_entry);
    size_t all_bytes = kvs_round_up(bytes + n_blocks * sizeof(struct mark), KVS_CACHE_LINE);
    struct adaptive *state = aligned_alloc(KVS_CACHE_LINE, all_bytes);

    if (!state)
        return NULL;
    memset(state, 0, all_bytes);
    state->marks = (struct mark *)((char *)state + bytes);
    kvs_reuse_init(&state->reuse, state->history, n_blocks);
    return state;
}

static unsigned octave(uint64_t value, unsigned n_octaves)
{
    return kvs_min(value ? 64 - (unsigned)__builtin_clzll(value) : 0, n_octaves - 1);
}

/*
 * Guess the sequence's turn in its conversation from the last of its keys that the history knows.
 * If only one sequence has used that key, this is the next turn after that one. If several have,
 * the key is of a shared prefix, and this is a first turn.
 */
static uint32_t adaptive_meet(struct kvs_pool *pool, const struct kvs_key *keys, uint32_t n_keys,
                              uint32_t hash_tokens, uint32_t eviction_class)
{
    struct kvs_reuse *reuse = &((struct adaptive *)pool->policy)->reuse;
    uint32_t n_sampled = 0;
    uint32_t n_known = 0;
    uint32_t turn = 0;

    for (uint32_t first = 0; first < n_keys; first += KVS_REUSE_BATCH) {
        uint8_t sampled[KVS_REUSE_BATCH];
        uint32_t n = kvs_reuse_sample(reuse, keys + first, kvs_min(n_keys - first, KVS_REUSE_BATCH),
                                      sampled);

        for (uint32_t i = 0; i < n; i++) {
            struct kvs_history_entry *entry =
                kvs_reuse_find(reuse, kvs_reuse_hash(&keys[first + sampled[i]]));

            if (!entry)
                continue;
            kvs_reuse_note_return(reuse, entry);
            turn = entry->uses == 1 ? kvs_min(entry->turn + 1U, MOST_USES) : 0;
            entry->uses = kvs_min(entry->uses + (eviction_class ? 0U : 1U), MOST_USES) & MOST_USES;
            n_known = first + sampled[i] + 1;
        }
        n_sampled += n;
    }
    if (eviction_class)
        return eviction_class;
    kvs_reuse_note_sequence(reuse, n_sampled);
    return CLASSIFIED + turn * N_SIZES +
           octave((uint64_t)(n_keys - n_known) * hash_tokens / SMALL_TOKENS, N_SIZES);
}

static uint32_t turn_of(uint32_t eviction_class)
{
    return eviction_class / N_SIZES & MOST_USES;
}

static unsigned class_of(uint32_t eviction_class, uint32_t uses, bool is_output)
{
    uint32_t turn = turn_of(eviction_class);

    if (uses > turn + 1)
        return CLASS_SHARED + octave(uses - 1, N_TURNS);
    if (eviction_class & KVS_CLASS_PREEMPTED)
        return CLASS_PREEMPTED;
    if (is_output)
        return CLASS_OUTPUT + octave(turn, N_TURNS);
    return CLASS_PROMPT + octave(turn, N_TURNS) * N_SIZES + eviction_class % N_SIZES;
}

static bool is_sampled(const struct kvs_reuse *reuse, const struct kvs_block *block)
{
    return (block->state & KVS_BLOCK_KEYED) &&
           kvs_reuse_samples(reuse, kvs_reuse_hash(&block->key));
}

/* The uses of the first sampled key among these, or `guess`. */
static uint32_t first_uses(const struct kvs_pool *pool, const int32_t *ids, uint32_t n,
                           uint32_t guess)
{
    const struct kvs_reuse *reuse = &((const struct adaptive *)pool->policy)->reuse;

    for (const int32_t *id = ids; id < ids + n; id++) {
        if (is_sampled(reuse, &pool->blocks[*id])) {
            const struct kvs_history_entry *entry =
                kvs_reuse_find(reuse, kvs_reuse_hash(&pool->blocks[*id].key));

            return entry ? entry->uses : guess;
        }
    }
    return guess;
}

/*
 * Only sampled keys have a count of uses. Any other block takes the count of the sampled key before
 * it, or at the start of the hit or of the new blocks, that of the first one after it. A block is
 * useless without the blocks before it, so it never joins a class that is worth more than theirs.
 */
static void adaptive_label(struct kvs_pool *pool, const struct kvs_release *release)
{
    struct adaptive *state = pool->policy;
    struct kvs_reuse *reuse = &state->reuse;
    const int32_t *ids = release->ids;
    uint32_t uses = first_uses(pool, ids, release->n_hit_ids, MOST_USES);
    uint32_t now = reuse->now;
    uint32_t n_alike = 0;
    unsigned sampled_class = N_CLASSES;
    unsigned joined = N_CLASSES;
    unsigned class = N_CLASSES; /* until it is worked out again */

    for (uint32_t i = 0; i < release->n_ids; i++) {
        struct kvs_block *block = &pool->blocks[ids[i]];
        struct kvs_history_entry *entry = NULL;

        if (i == release->n_hit_ids)
            uses = first_uses(pool, ids + i, release->n_ids - i, 1);
        if (is_sampled(reuse, block)) {
            entry = kvs_reuse_remember(reuse, kvs_reuse_hash(&block->key));
            uses = entry->uses;
        }
        if (entry || !i || i == release->n_hit_ids || i == release->n_prompt_ids) {
            class = class_of(release->eviction_class, uses, i >= release->n_prompt_ids);
            if (!i || reuse->worth[class][0] <= reuse->worth[joined][0])
                joined = class;
        }
        if (entry) {
            entry->turn = turn_of(release->eviction_class) & MOST_USES;
            n_alike = class == sampled_class ? n_alike + 1 : 1;
            sampled_class = class;
            kvs_reuse_note_release(reuse, entry, class, n_alike);
        }
        if (kvs_block_has_key(block)) {
            block->lane = (uint8_t)(KVS_LANE_POLICY + joined);
            state->marks[ids[i]].released_at = now;
        }
    }
}

static bool are_one_run(const struct kvs_pool *pool, uint32_t block, uint32_t other)
{
    const struct mark *marks = ((const struct adaptive *)pool->policy)->marks;

    return other && !(pool->blocks[other].state & KVS_BLOCK_HELD) &&
           pool->blocks[other].lane == pool->blocks[block].lane &&
           marks[other].released_at == marks[block].released_at;
}

/* A block without a class, such as one whose retention has just ended, starts at age zero. */
static void adaptive_add(struct kvs_pool *pool, uint32_t block)
{
    struct adaptive *state = pool->policy;
    struct mark *mark = &state->marks[block];
    unsigned lane = pool->blocks[block].lane;

    if (lane - KVS_LANE_POLICY >= N_CLASSES) {
        lane = KVS_LANE_POLICY + CLASS_UNKNOWN;
        mark->released_at = state->reuse.now;
    }

    uint32_t last = pool->lanes[lane].last;
    kvs_queue_append(pool->blocks, pool->lanes, lane, block);
    mark->run_start = last && state->marks[last].released_at == mark->released_at
                          ? state->marks[last].run_start
                          : block;
    state->victim = KVSHM_NULL_BLOCK;
}

static void adaptive_remove(struct kvs_pool *pool, uint32_t block)
{
    struct adaptive *state = pool->policy;
    uint32_t next = pool->blocks[block].next;
    struct mark *newest = &state->marks[pool->lanes[pool->blocks[block].lane].last];

    if (newest->run_start == block)
        newest->run_start = next;
    if (state->victim == block)
        state->victim = are_one_run(pool, block, next) ? next : KVSHM_NULL_BLOCK;
}

static void adaptive_clear(struct kvs_pool *pool)
{
    ((struct adaptive *)pool->policy)->victim = KVSHM_NULL_BLOCK;
}

/* The upper bound of a block's estimated worth if at_most is set, and otherwise the lower bound. */
static float worth_of(const struct kvs_pool *pool, uint32_t block, bool at_most)
{
    const struct adaptive *state = pool->policy;
    unsigned class = pool->blocks[block].lane - (unsigned)KVS_LANE_POLICY;
    float worth = kvs_reuse_worth(&state->reuse, class, state->marks[block].released_at);

    return at_most ? worth * state->reuse.doubt[class] : worth / state->reuse.doubt[class];
}

static uint32_t adaptive_choose(struct kvs_pool *pool)
{
    struct adaptive *state = pool->policy;
    const struct kvs_lane *lanes = pool->lanes + KVS_LANE_POLICY;
    uint32_t victim = KVSHM_NULL_BLOCK;

    if (state->victim)
        return state->victim;
    for (const struct kvs_lane *lane = lanes; lane < lanes + N_CLASSES; lane++)
        if (lane->first &&
            (!victim || pool->blocks[lane->first].released_at < pool->blocks[victim].released_at))
            victim = lane->first;

    float least = victim ? worth_of(pool, victim, false) / MARGIN : 0;
    for (const struct kvs_lane *lane = lanes; lane < lanes + N_CLASSES; lane++) {
        if (!lane->first)
            continue;

        /* A hit in the middle of an older run can have made its start out of date. */
        uint32_t start = state->marks[lane->last].run_start;
        const uint32_t ends[] = {lane->first,
                                 are_one_run(pool, lane->last, start) ? start : lane->last};
        for (size_t i = 0; i < KVS_COUNT(ends); i++) {
            if (worth_of(pool, ends[i], true) < least) {
                least = worth_of(pool, ends[i], true);
                victim = ends[i];
            }
        }
    }
    return state->victim = victim;
}

const struct kvs_eviction kvs_eviction_adaptive = {
    .name = "adaptive",
    .add = adaptive_add,
    .choose = adaptive_choose,
    .make_state = adaptive_make_state,
    .remove = adaptive_remove,
    .clear = adaptive_clear,
    .meet = adaptive_meet,
    .label = adaptive_label,
};
