/* SPDX-License-Identifier: Apache-2.0 */
/* A mirror that is built from KV events has exactly the group's objects in its store. */
#include "src/leader/leader.h"
#include "src/store/space.h"
#include "tests/store/stores.h"

enum {
    N_BLOCKS = 17,
    PAGE_BYTES = 8192, /* so a store of 1 MiB has room for 128 blocks */
    MIRROR_KEYS = 1024
};

struct group {
    struct kvshm_leader *leader;
    struct kvshm_worker *worker;
};

struct key_set {
    struct {
        struct kvs_key key;
        uint32_t group;
    } items[MIRROR_KEYS];
    uint32_t n;
};

static struct {
    struct kvshm_events *events;
    struct key_set tiers[KVSHM_TIER_DISK + 1];
    uint32_t n_events[KVSHM_TIER_DISK + 1];
} mirror;

static int tear_down(void **state)
{
    kvshm_events_close(mirror.events);
    memset(&mirror, 0, sizeof(mirror));
    return tear_down_stores(state);
}

#define MIRROR_CASE(name) cmocka_unit_test_setup_teardown(name, set_up_stores, tear_down)

/* ---- Worker groups ---- */

static struct group start_group(const char *model_id, struct kvshm_pool_opts pool)
{
    static char kv[N_BLOCKS * PAGE_BYTES];
    struct group group;

    pool.n_blocks = N_BLOCKS;
    pool.event_slots = pool.event_slots ? pool.event_slots : 4096;
    pool.store = pool.host_blocks ? NULL : test_name();
    pool.kv_format = pool.host_blocks ? NULL : "bytes";
    group.leader = open_group((struct kvshm_leader_opts){.model_id = model_id}, pool);
    group.worker = attach(group.leader, 0, "host");
    assert_ok(kvshm_worker_wait_pool(group.worker, 0, NULL));
    assert_ok(kvshm_worker_register(group.worker, &(struct kvshm_buffer){kv, PAGE_BYTES}, 1));
    return group;
}

#define START(model_id, ...) start_group(model_id, (struct kvshm_pool_opts){.size = 0, __VA_ARGS__})

/* A store that is slow for a moment drops saves, so this can fail. */
static bool try_to_save(struct group group, uint32_t first, uint32_t n_blocks, enum kvshm_tier tier)
{
    kvshm_seq seq = new_seq(group.leader, first, 16 * n_blocks + 1);
    enum kvshm_status status;
    uint32_t n_tokens;

    while ((status = kvshm_seq_admit(group.leader, seq, 1024, NULL, NULL)) == KVSHM_WAIT)
        run_step(group.leader, group.worker);
    assert_ok(status);
    run_step(group.leader, group.worker);
    assert_ok(kvshm_seq_finish(group.leader, seq));
    while ((status = kvshm_seq_wait_stored(group.leader, seq, tier, PATIENCE_MS, &n_tokens)) ==
           KVSHM_WAIT)
        run_step(group.leader, group.worker);
    assert_ok(status);
    assert_ok(kvshm_seq_free(group.leader, seq));
    return n_tokens >= 16 * n_blocks;
}

/* Compute a new prompt of n_blocks, and wait until `tier` has it. */
static void save(struct group group, uint32_t n_blocks, enum kvshm_tier tier)
{
    static uint32_t first;

    assert_eventually(try_to_save(group, first += 1000, n_blocks, tier));
}

/* ---- The mirror ---- */

static uint32_t find(const struct key_set *set, const uint8_t *key, uint32_t group)
{
    uint32_t at = 0;

    while (at < set->n && (set->items[at].group != group ||
                           memcmp(&set->items[at].key, key, KVSHM_KEY_BYTES) != 0))
        at++;
    return at;
}

static void apply(const struct kvshm_event *event)
{
    if (!event->key) {
        assert_int_equal(event->tier, KVSHM_TIER_NONE);
        memset(mirror.tiers, 0, sizeof(mirror.tiers));
        return;
    }
    assert_in_range(event->tier, KVSHM_TIER_POOL, KVSHM_TIER_DISK);
    mirror.n_events[event->tier]++;

    struct key_set *set = &mirror.tiers[event->tier];
    uint32_t at = find(set, event->key, event->group);
    if (event->type == KVSHM_EVENT_REMOVED) {
        assert_true(at < set->n);
        set->items[at] = set->items[--set->n];
        return;
    }
    assert_true(at == set->n && set->n++ < MIRROR_KEYS);
    assert_true(event->tokens && *event->kind);
    assert_int_equal(event->n_tokens, event->tier == KVSHM_TIER_POOL ? 16 : 0);
    memcpy(&set->items[at].key, event->key, KVSHM_KEY_BYTES);
    set->items[at].group = event->group;
}

static void read_events(uint32_t most)
{
    const struct kvshm_event *event;

    for (uint32_t n = 0; n < most; n++) {
        enum kvshm_status status = kvshm_events_next(mirror.events, 0, &event);

        if (status == KVSHM_TIMED_OUT)
            return;
        assert_ok(status);
        apply(event);
    }
}

static void follow(struct group group)
{
    assert_ok(kvshm_events_open(kvshm_leader_name(group.leader), PATIENCE_MS, &mirror.events));
    read_events(UINT32_MAX);
}

/* This goes by the leader's own masks and labels, and its own view of the index. */
static bool equals_index(const struct key_set *set, const struct kvs_store_link *link,
                         const struct kvs_store_index *index)
{
    uint32_t n = 0;

    for (uint32_t record = 1; record < kvs_store_index_end(index); record++) {
        struct kvs_object_name name;

        if (!kvs_found_is_ready(kvs_store_index_read(index, record, &name)))
            continue;
        for (uint32_t g = 0; g < link->config->n_groups; g++) {
            if (name.label != link->labels[g])
                continue;
            if (find(set, kvs_space_apply(&link->masks[g], &name.key).bytes, g) == set->n)
                return false;
            n++;
        }
    }
    return n == set->n;
}

static uint32_t count(enum kvshm_tier tier)
{
    read_events(UINT32_MAX);
    return mirror.tiers[tier].n;
}

static bool is_exact(struct group group)
{
    const struct kvs_store_link *link = &group.leader->store;

    read_events(UINT32_MAX);
    return equals_index(&mirror.tiers[KVSHM_TIER_MEMORY], link, &link->channel.store.memory) &&
           equals_index(&mirror.tiers[KVSHM_TIER_DISK], link, &link->channel.store.disk);
}

/* ---- Tests ---- */

#define WITH_DISK SERVER(.disk_dir = test_folder(), .disk_bytes = 2 * MIB)

TEST(each_tier_announces_the_pools_keys_in_their_cache_groups)
{
    serve(WITH_DISK);

    struct group group = START("a", GROUPS(GROUP("full"), GROUP("full")));
    const struct key_set *pool = &mirror.tiers[KVSHM_TIER_POOL];

    follow(group);
    save(group, 3, KVSHM_TIER_DISK);
    assert_eventually(is_exact(group));
    assert_true(pool->n >= 6);
    for (int tier = KVSHM_TIER_MEMORY; tier <= KVSHM_TIER_DISK; tier++) {
        const struct key_set *set = &mirror.tiers[tier];

        assert_true(set->n >= 6);
        for (uint32_t i = 0; i < set->n; i++)
            assert_true(find(pool, set->items[i].key.bytes, set->items[i].group) < pool->n);
    }
}

TEST(an_idle_group_announces_what_other_groups_save_and_evict)
{
    serve(WITH_DISK);

    struct group group = START("a");
    struct group twin = START("a");
    struct group stranger = START("b");

    save(group, 4, KVSHM_TIER_DISK);
    follow(group);
    save(twin, 8, KVSHM_TIER_DISK);
    assert_eventually(is_exact(group));
    assert_true(count(KVSHM_TIER_MEMORY) >= 12);
    while (count(KVSHM_TIER_MEMORY) || count(KVSHM_TIER_DISK)) {
        save(stranger, 5, KVSHM_TIER_DISK);
        assert_eventually(is_exact(group));
    }
    assert_true(count(KVSHM_TIER_POOL) >= 4);
}

TEST(a_reader_that_the_stores_ring_overtakes_finds_the_difference)
{
    serve(SERVER());

    struct group group = START("a");
    const struct client *client = CLIENT();

    save(group, 4, KVSHM_TIER_MEMORY);
    follow(group);
    for (uint32_t first = 0; first < KVS_STORE_CHANGES; first += 16)
        put_in(client, first, 16, KVSHM_TIER_MEMORY);
    save(group, 3, KVSHM_TIER_MEMORY);
    assert_eventually(is_exact(group));
    assert_true(count(KVSHM_TIER_MEMORY) >= 3);
}

TEST(a_new_server_is_no_event_and_a_new_store_is_followed)
{
    pid_t server = serve(WITH_DISK);
    struct group group = START("a");

    follow(group);
    save(group, 4, KVSHM_TIER_DISK);
    assert_eventually(is_exact(group));

    uint32_t n_in_memory = mirror.n_events[KVSHM_TIER_MEMORY];
    kill_child(server);
    server = serve(WITH_DISK);
    assert_eventually(is_exact(group));
    assert_int_equal(mirror.n_events[KVSHM_TIER_MEMORY], n_in_memory);

    save(group, 2, KVSHM_TIER_DISK);
    end_server(server);
    assert_ok(kvshm_store_remove(test_name()));
    assert_eventually(!count(KVSHM_TIER_MEMORY) && !count(KVSHM_TIER_DISK));

    serve(WITH_DISK);
    assert_eventually(count(KVSHM_TIER_DISK) >= 6);
    assert_int_equal(count(KVSHM_TIER_MEMORY), 0);
    save(group, 2, KVSHM_TIER_DISK);
    assert_eventually(is_exact(group));
    assert_true(count(KVSHM_TIER_MEMORY) >= 2);
}

TEST(the_keys_of_a_shared_store_follow_the_model)
{
    serve(WITH_DISK);

    struct group group = START("a");

    follow(group);
    save(group, 4, KVSHM_TIER_DISK);
    assert_ok(kvshm_leader_set_model(group.leader, "b"));
    assert_int_equal(count(KVSHM_TIER_MEMORY) + count(KVSHM_TIER_DISK), 0);
    save(group, 2, KVSHM_TIER_DISK);
    assert_eventually(is_exact(group));

    assert_ok(kvshm_leader_set_model(group.leader, "a"));
    assert_eventually(is_exact(group));
    assert_true(count(KVSHM_TIER_DISK) >= 4);

    /* After a reset or a bare epoch, the group does not use the store. */
    assert_ok(kvshm_leader_reset(group.leader));
    assert_int_equal(count(KVSHM_TIER_MEMORY) + count(KVSHM_TIER_DISK), 0);
    assert_ok(kvshm_leader_set_model(group.leader, "a"));
    assert_true(count(KVSHM_TIER_DISK) >= 4);
    assert_ok(kvshm_leader_set_epoch(group.leader, 1));
    assert_int_equal(count(KVSHM_TIER_MEMORY) + count(KVSHM_TIER_DISK), 0);
}

TEST(host_blocks_that_can_no_longer_be_hit_are_not_announced)
{
    struct group group = START(NULL, .host_blocks = 8);

    follow(group);
    save(group, 3, KVSHM_TIER_MEMORY);
    assert_int_equal(count(KVSHM_TIER_MEMORY), 3);
    assert_ok(kvshm_leader_set_epoch(group.leader, 1));
    assert_int_equal(count(KVSHM_TIER_MEMORY), 0);
    save(group, 2, KVSHM_TIER_MEMORY);
    assert_int_equal(count(KVSHM_TIER_MEMORY), 2);
    assert_ok(kvshm_leader_reset(group.leader));
    assert_int_equal(count(KVSHM_TIER_MEMORY), 0);
}

/* The same few prompts return in other records. */
TEST(a_reader_that_lags_never_repeats_or_loses_a_key_that_moves)
{
    struct group group = START(NULL, .host_blocks = 7, .event_slots = 1 << 16);
    uint64_t random = 1;

    follow(group);
    for (int round = 0; round < 2000; round++) {
        uint32_t prompt = next_random(&random, 12);

        try_to_save(group, 1000 * prompt, 1 + prompt % 3, KVSHM_TIER_MEMORY);
        read_events(next_random(&random, 4));
        if (round % 50 == 0)
            assert_true(is_exact(group));
        if (round % 333 == 0)
            assert_ok(kvshm_events_restart(mirror.events));
    }
    assert_true(mirror.n_events[KVSHM_TIER_MEMORY] > 1000);
}

/* The pool's short ring overtakes the reader. */
TEST(a_snapshot_has_all_of_a_large_store)
{
    struct group group = START(NULL, .host_blocks = 600, .event_slots = 8);

    follow(group);
    for (int i = 0; i < 70; i++)
        save(group, 10, KVSHM_TIER_MEMORY);
    assert_true(is_exact(group));
    assert_int_equal(count(KVSHM_TIER_MEMORY), 600);
}

TEST(the_pool_and_each_tier_take_turns)
{
    serve(WITH_DISK);

    struct group group = START("a");

    follow(group);
    save(group, 12, KVSHM_TIER_DISK);
    read_events(8);
    for (int tier = KVSHM_TIER_POOL; tier <= KVSHM_TIER_DISK; tier++)
        assert_true(mirror.n_events[tier] > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        MIRROR_CASE(each_tier_announces_the_pools_keys_in_their_cache_groups),
        MIRROR_CASE(an_idle_group_announces_what_other_groups_save_and_evict),
        MIRROR_CASE(a_reader_that_the_stores_ring_overtakes_finds_the_difference),
        MIRROR_CASE(a_new_server_is_no_event_and_a_new_store_is_followed),
        MIRROR_CASE(the_keys_of_a_shared_store_follow_the_model),
        MIRROR_CASE(host_blocks_that_can_no_longer_be_hit_are_not_announced),
        MIRROR_CASE(a_reader_that_lags_never_repeats_or_loses_a_key_that_moves),
        MIRROR_CASE(a_snapshot_has_all_of_a_large_store),
        MIRROR_CASE(the_pool_and_each_tier_take_turns),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
