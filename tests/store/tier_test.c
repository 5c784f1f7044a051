/* SPDX-License-Identifier: Apache-2.0 */
/* Random reservations, commits, drops, uses and restarts of a tier's writer, against a model. */
#include "src/cache/eviction/policies.h"
#include "src/store/index/finishing.h"
#include "src/store/index/tier_audit.h"
#include "tests/support/support.h"

enum {
    N_KEYS = 80,
    MAX_UNITS = 128,
    UNIT_BYTES = 16,
    N_OWNERS = 3,
    N_STEPS = 1500
};

struct object {
    struct kvs_found found; /* its record is zero if the tier must not have it */
    uint16_t owner;
    uint64_t used_at;
};

struct run {
    uint64_t random;
    const struct kvs_eviction *eviction;
    uint32_t one_size; /* in units; zero for mixed sizes */
    void *memory;
    struct kvs_store_index index;
    struct kvs_tier tier;
    struct object objects[N_KEYS];
    uint64_t clock;
};

static struct kvs_key key_of(const struct run *run, const struct object *object)
{
    return (struct kvs_key){{(uint8_t)(object - run->objects), 1}};
}

static bool is_reserved(const struct object *object)
{
    return object->found.record && !kvs_found_is_ready(object->found);
}

static uint32_t units_of(const struct object *object)
{
    return kvs_ceil_div(object->found.bytes, UNIT_BYTES);
}

static void forget(const struct run *run, struct object *object)
{
    assert_false(kvs_store_index_holds(&run->index, kvs_found_receipt(object->found)));
    *object = (struct object){0};
}

static void compare(const struct run *run)
{
    bool is_taken[MAX_UNITS] = {0};

    assert_ok(kvs_tier_audit(&run->tier));
    for (const struct object *object = run->objects; object < run->objects + N_KEYS; object++) {
        const struct kvs_key key = key_of(run, object);
        const struct kvs_found found = kvs_store_index_find(&run->index, &key);

        assert_memory_equal(&found, &object->found, sizeof(found));
        assert_int_equal(kvs_tier_find_word(&run->tier, kvs_key_word(&key)), found.record);
        for (uint32_t unit = found.first_unit; unit < found.first_unit + units_of(object); unit++) {
            assert_true(unit < run->index.shape.n_units && !is_taken[unit]);
            is_taken[unit] = true;
        }
    }
}

static struct object *least_recent(struct run *run)
{
    struct object *oldest = NULL;

    for (struct object *object = run->objects; object < run->objects + N_KEYS; object++)
        if (object->found.record && (!oldest || object->used_at < oldest->used_at))
            oldest = object;
    return oldest;
}

static uint32_t count(const struct run *run, bool only_reserved)
{
    uint32_t n = 0;

    for (const struct object *object = run->objects; object < run->objects + N_KEYS; object++)
        n += only_reserved ? is_reserved(object) : object->found.record != 0;
    return n;
}

/* Only a full tier evicts, and then only one. A reservation that is passed over counts as used. */
static void follow_exactly(struct run *run, bool has_succeeded)
{
    const struct kvs_tier_shape shape = run->index.shape;
    uint32_t room = kvs_min(shape.n_units / run->one_size, shape.n_records - 1);

    assert_int_equal(has_succeeded, count(run, true) < room);
    if (!has_succeeded || count(run, false) < room)
        return;
    while (is_reserved(least_recent(run)))
        least_recent(run)->used_at = ++run->clock;
    forget(run, least_recent(run));
}

static uint32_t longest_unreserved_stretch(const struct run *run)
{
    bool is_held[MAX_UNITS] = {0};
    uint32_t longest = 0;

    for (const struct object *object = run->objects; object < run->objects + N_KEYS; object++)
        if (is_reserved(object))
            memset(is_held + object->found.first_unit, true, units_of(object));
    for (uint32_t unit = 0, length = 0; unit < run->index.shape.n_units; unit++) {
        length = is_held[unit] ? 0 : length + 1;
        longest = kvs_max(longest, length);
    }
    return longest;
}

/* Any ready object may go. A gap that barely fits may be overlooked, but no larger one. */
static void follow_loosely(struct run *run, bool has_succeeded, uint32_t n_units)
{
    uint32_t n_freed = 0;

    for (struct object *object = run->objects; object < run->objects + N_KEYS; object++) {
        if (kvs_found_is_ready(object->found) &&
            !kvs_store_index_holds(&run->index, kvs_found_receipt(object->found))) {
            n_freed += units_of(object);
            forget(run, object);
        }
    }
    assert_true(has_succeeded || longest_unreserved_stretch(run) < 2 * n_units ||
                n_freed >= 8 * n_units || count(run, true) == run->index.shape.n_records - 1);
}

static void reserve(struct run *run, struct object *object)
{
    uint32_t most_units = next_random(&run->random, 8) ? 4 : 40;
    uint32_t n_units = run->one_size ? run->one_size : 1 + next_random(&run->random, most_units);
    const struct kvs_object_name name = {
        key_of(run, object), .bytes = n_units * UNIT_BYTES - next_random(&run->random, UNIT_BYTES)};
    uint16_t owner = (uint16_t)next_random(&run->random, N_OWNERS);
    _Atomic uint64_t receipt = 0;
    const struct kvs_found found = kvs_tier_reserve(&run->tier, &name, owner, &receipt);

    assert_int_equal(receipt, kvs_found_receipt(found));
    if (run->one_size && run->eviction == &kvs_eviction_lru)
        follow_exactly(run, found.record);
    else
        follow_loosely(run, found.record, n_units);
    *object = (struct object){found, owner, .used_at = ++run->clock};
    assert_true(!found.record || (is_reserved(object) && found.bytes == name.bytes));
}

static void reopen(struct run *run, bool keeps_reserved)
{
    kvs_tier_close(&run->tier);
    assert_ok(kvs_tier_open(&run->tier, &run->index, run->eviction, keeps_reserved));
    for (struct object *object = run->objects; object < run->objects + N_KEYS; object++)
        if (is_reserved(object) && !keeps_reserved)
            forget(run, object);
}

static void drop_reserved(struct run *run, uint16_t owner)
{
    kvs_tier_drop_reserved(&run->tier, owner);
    for (struct object *object = run->objects; object < run->objects + N_KEYS; object++)
        if (is_reserved(object) && object->owner == owner)
            forget(run, object);
}

static void note_use(struct run *run, struct object *object)
{
    object->used_at = ++run->clock;
}

/* A sequence of some keys from this one on, of which the tier may lack any. */
static void release(struct run *run, struct object *first)
{
    for (uint32_t i = 1 + next_random(&run->random, (uint32_t)(run->objects + N_KEYS - first)) % 9;
         i--;) {
        const struct kvs_key key = key_of(run, &first[i]);

        kvs_tier_release(&run->tier, kvs_key_word(&key),
                         (i ? 0 : KVS_RELEASE_ENDS) | (i > 4 ? KVS_RELEASE_OUTPUT : 0));
        note_use(run, &first[i]);
    }
}

static void step(struct run *run)
{
    struct object *object = &run->objects[next_random(&run->random, N_KEYS)];
    uint32_t choice = next_random(&run->random, 100);

    if (choice < 3) {
        reopen(run, choice);
    } else if (choice < 4) {
        drop_reserved(run, (uint16_t)next_random(&run->random, N_OWNERS));
    } else if (!object->found.record) {
        reserve(run, object);
    } else if (choice < 25) {
        kvs_tier_drop(&run->tier, object->found.record);
        forget(run, object);
    } else if (choice < 60) {
        release(run, object);
    } else {
        kvs_tier_touch(&run->tier, object->found.record);
        note_use(run, object);
    }
    if (is_reserved(object) && next_random(&run->random, 4)) {
        kvs_tier_commit(&run->tier, object->found.record);
        object->found.version++;
    }
}

static void open_tier(struct run *run, struct kvs_tier_shape shape)
{
    struct kvs_arena arena = {0};

    kvs_store_index_carve(&run->index, &arena, shape, UNIT_BYTES, 0);
    run->memory = memset(aligned_alloc(KVS_CACHE_LINE, arena.used), 0, arena.used);
    kvs_store_index_carve(&run->index, &(struct kvs_arena){.base = run->memory}, shape, UNIT_BYTES,
                          run->random * UINT64_C(0x9e3779b97f4a7c15));
    reopen(run, true);
}

static void close_tier(struct run *run)
{
    kvs_tier_close(&run->tier);
    free(run->memory);
}

static void run_seed(uint64_t seed, uint32_t one_size, const struct kvs_eviction *eviction)
{
    struct run run = {.random = seed, .eviction = eviction, .one_size = one_size};
    uint32_t n_units = 20 + next_random(&run.random, 20 + 15 * (one_size ? one_size : 5));

    open_tier(&run, (struct kvs_tier_shape){n_units, seed % 4 ? n_units + 1 : 9});
    for (uint32_t i = 0; i < N_STEPS; i++) {
        step(&run);
        compare(&run);
    }
    assert_true(run.index.head->evictions > 0);
    close_tier(&run);
}

TEST(objects_of_one_size_fill_the_tier_and_go_in_the_order_of_their_uses)
{
    for (uint64_t seed = 1; seed <= 40; seed++)
        run_seed(seed, 1 + (uint32_t)seed % 5, &kvs_eviction_lru);
}

TEST(objects_of_mixed_sizes_never_overlap_and_never_evict_a_reservation)
{
    for (uint64_t seed = 1; seed <= 40; seed++)
        run_seed(seed, 0, seed % 3 ? &kvs_eviction_adaptive : &kvs_eviction_lru);
}

TEST(object_that_fits_between_no_reservations_does_not_empty_the_tier)
{
    struct run run = {.random = 1, .eviction = &kvs_eviction_adaptive};

    open_tier(&run, (struct kvs_tier_shape){250, 251});
    for (uint8_t i = 0; i < 250; i++) {
        const struct kvs_object_name name = {{{i}}, .bytes = UNIT_BYTES};
        uint32_t id = kvs_tier_reserve(&run.tier, &name, 0, NULL).record;

        if (i % 5)
            kvs_tier_commit(&run.tier, id);
    }

    const struct kvs_object_name large = {{{250}}, .bytes = 5 * UNIT_BYTES};
    assert_int_equal(kvs_tier_reserve(&run.tier, &large, 0, NULL).record, 0);
    assert_in_range(run.index.head->evictions, 0, 9 * 5);
    assert_ok(kvs_tier_audit(&run.tier));
    close_tier(&run);
}

/* Six documents come back, and each round also brings a text that does not. */
TEST(an_object_that_the_policy_would_evict_at_once_gets_time_to_reach_the_disk)
{
    enum {
        TEXT = 8,
        ROUNDS_TO_WRITE = 2
    };
    struct run run = {.random = 1, .eviction = &kvs_eviction_adaptive};
    struct kvs_found texts[400][TEXT];
    uint32_t n_hits = 0;

    open_tier(&run, (struct kvs_tier_shape){80, 81});
    for (uint64_t round = 0; round < 2 * COUNT(texts); round++) {
        uint64_t first = TEXT * (round % 2 ? 100 + round : 1 + round / 2 % 6);

        for (uint64_t word = first; word < first + TEXT; word++) {
            struct kvs_object_name name = {.bytes = UNIT_BYTES};

            memcpy(name.key.bytes, &word, sizeof(word));
            if (kvs_tier_find_word(&run.tier, word)) {
                n_hits++;
                continue;
            }

            const struct kvs_found found = kvs_tier_reserve(&run.tier, &name, 0, NULL);
            kvs_tier_commit(&run.tier, found.record);
            if (round % 2) {
                run.index.records[found.record].copies = KVS_COPY_TO_DISK;
                texts[round / 2][word - first] = kvs_store_index_find(&run.index, &name.key);
            }
        }
        for (uint32_t i = TEXT; i--;)
            kvs_tier_release(&run.tier, first + i, i ? 0 : KVS_RELEASE_ENDS);
        for (uint32_t i = 0; round % 2 && round / 2 >= ROUNDS_TO_WRITE && i < TEXT; i++) {
            const struct kvs_found written = texts[round / 2 - ROUNDS_TO_WRITE][i];

            assert_true(kvs_store_index_holds(&run.index, kvs_found_receipt(written)));
            run.index.records[written.record].copies = 0;
        }
    }
    assert_in_range(n_hits, COUNT(texts) * TEXT / 2, UINT32_MAX); /* where LRU has none */
    assert_ok(kvs_tier_audit(&run.tier));
    close_tier(&run);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(objects_of_one_size_fill_the_tier_and_go_in_the_order_of_their_uses),
        CASE(objects_of_mixed_sizes_never_overlap_and_never_evict_a_reservation),
        CASE(object_that_fits_between_no_reservations_does_not_empty_the_tier),
        CASE(an_object_that_the_policy_would_evict_at_once_gets_time_to_reach_the_disk),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
