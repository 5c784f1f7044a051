/* SPDX-License-Identifier: Apache-2.0 */
#include <signal.h>
#include <sys/mman.h>

#include "src/leader/leader.h"
#include "tests/support/support.h"

enum {
    MAX_KEYS = 1024,
    N_SEQS = 6
};

/* What a router would keep. */
struct mirror {
    struct kvshm_events *events;
    uint64_t keys[MAX_KEYS];
    uint32_t n_keys;
    uint64_t n_lost;
    uint32_t n_events[KVSHM_EVENT_SNAPSHOT + 1];
};

static struct mirror mirror;

static int close_mirror(void **state)
{
    kvshm_events_close(mirror.events);
    mirror = (struct mirror){0};
    return close_all(state);
}

#undef CASE
#define CASE(name) cmocka_unit_test_teardown(name, close_mirror)

static void follow(const char *name)
{
    assert_ok(kvshm_events_open(name, PATIENCE_MS, &mirror.events));
}

static const struct kvshm_event *expect_event(enum kvshm_event_type type)
{
    const struct kvshm_event *event;

    assert_ok(kvshm_events_next(mirror.events, 0, &event));
    assert_int_equal(event->type, type);
    return event;
}

static void expect_silence(void)
{
    const struct kvshm_event *event;

    assert_status(kvshm_events_next(mirror.events, 0, &event), KVSHM_TIMED_OUT);
}

static uint64_t name_of(const uint8_t *key, uint32_t group)
{
    uint64_t name;

    memcpy(&name, key, sizeof(name));
    return name + group;
}

static uint32_t find(uint64_t name)
{
    uint32_t at = 0;

    while (at < mirror.n_keys && mirror.keys[at] != name)
        at++;
    return at;
}

static enum kvshm_status apply_next(uint32_t timeout_ms)
{
    const struct kvshm_event *event;
    enum kvshm_status status = kvshm_events_next(mirror.events, timeout_ms, &event);

    if (status)
        return status;
    mirror.n_events[event->type]++;
    mirror.n_lost += event->n_lost;
    if (!event->key) {
        mirror.n_keys = 0;
        return KVSHM_OK;
    }

    uint32_t at = find(name_of(event->key, event->group));
    if (event->type == KVSHM_EVENT_STORED) {
        assert_int_equal(at, mirror.n_keys);
        mirror.keys[mirror.n_keys++] = name_of(event->key, event->group);
    } else if (at < mirror.n_keys) {
        mirror.keys[at] = mirror.keys[--mirror.n_keys];
    }
    return KVSHM_OK;
}

static uint64_t mirror_sum(void)
{
    uint64_t sum = 0;

    for (uint32_t i = 0; i < mirror.n_keys; i++)
        sum += mirror.keys[i];
    return sum;
}

static uint64_t index_sum(const struct kvshm_leader *leader)
{
    const struct kvs_index *index = &leader->cache.pool.index;
    uint64_t sum = 0;

    for (uint32_t at = 0; at <= index->mask; at++) {
        const struct kvs_block *record = &index->blocks[index->buckets[at].block];

        sum += index->buckets[at].block ? name_of(record->key.bytes, record->group) : 0;
    }
    return sum;
}

static struct kvshm_leader *open_followed(struct kvshm_pool_opts pool)
{
    pool.event_slots = 64;

    struct kvshm_leader *leader = open_alone(pool);
    follow(kvshm_leader_name(leader));
    assert_int_equal(expect_event(KVSHM_EVENT_SNAPSHOT)->n_lost, 0);
    return leader;
}

TEST(a_key_is_stored_with_its_first_copy_and_removed_with_its_last)
{
    struct kvshm_leader *leader = open_followed((struct kvshm_pool_opts){.n_blocks = 3});

    cache_prompt(leader, 0, 16);
    expect_event(KVSHM_EVENT_STORED);
    cache_prompt(leader, 0, 16);
    assert_int_equal(kvshm_leader_stats(leader)->cached_blocks, 2);
    admit(leader, new_seq(leader, 100, 1));
    expect_silence();
    admit(leader, new_seq(leader, 200, 1));
    expect_event(KVSHM_EVENT_REMOVED);
    expect_silence();
}

TEST(an_event_has_the_sequences_own_key_and_what_a_router_derives_it_from)
{
    struct kvshm_leader *leader = open_followed((struct kvshm_pool_opts){
        .block_tokens = 4, .peek_tokens = 1, GROUPS(GROUP("window", .span_tokens = 9))});
    const uint32_t tokens[] = {1, 2, 3, 4, 5, 6, 7, 8, 9};
    const char *const salts[] = {"A", "B"};

    for (size_t i = 0; i < COUNT(salts); i++) {
        const struct kvshm_key_opts keys = {sizeof(keys), .salt = salts[i], .adapter = "lora"};
        const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = 9,
                                            .keys = &keys};
        kvshm_seq seq;

        assert_ok(kvshm_seq_create(leader, &opts, &seq));
        admit(leader, seq);
        assert_null(expect_event(KVSHM_EVENT_STORED)->parent);

        const struct kvshm_event *event = expect_event(KVSHM_EVENT_STORED);
        assert_memory_equal(event->parent, info_of(leader, seq)->keys, KVSHM_KEY_BYTES);
        assert_memory_equal(event->key, info_of(leader, seq)->keys + KVSHM_KEY_BYTES,
                            KVSHM_KEY_BYTES);
        assert_true(event->first_token == 4 && event->n_tokens == 4 && event->n_peeked == 1);
        assert_memory_equal(event->tokens, tokens + 4, 5 * sizeof(*tokens));
        assert_string_equal(event->adapter, "lora");
        assert_string_equal(event->kind, "window");
        assert_int_equal(event->span_tokens, 9);
    }
}

TEST(a_reader_that_is_overrun_is_told_and_gets_parents_before_children)
{
    struct kvshm_leader *leader = open_followed((struct kvshm_pool_opts){.n_blocks = 81});
    const struct kvshm_event *event;

    for (uint32_t prompt = 0; prompt < 7; prompt++)
        cache_prompt(leader, 1000 * prompt, 20 * 16);
    assert_int_equal(expect_event(KVSHM_EVENT_SNAPSHOT)->n_lost, 200);

    /* More happens before the snapshot is through. */
    cache_prompt(leader, 9000, 3 * 16);
    for (uint32_t i = 0; i < 80; i++) {
        event = expect_event(KVSHM_EVENT_STORED);
        assert_true(!event->parent || find(name_of(event->parent, 0)) < mirror.n_keys);
        mirror.keys[mirror.n_keys++] = name_of(event->key, 0);
    }
    while (apply_next(0) == KVSHM_OK)
        continue;
    assert_int_equal(mirror.n_events[KVSHM_EVENT_REMOVED], 3);
    assert_int_equal(mirror_sum(), index_sum(leader));

    assert_ok(kvshm_events_restart(mirror.events));
    assert_int_equal(expect_event(KVSHM_EVENT_SNAPSHOT)->n_lost, 0);
}

TEST(a_withdrawal_takes_its_keys_back_and_a_refusal_says_nothing)
{
    struct kvshm_leader *leader = open_followed((struct kvshm_pool_opts){.n_blocks = 3});

    admit(leader, new_seq(leader, 0, 17));
    expect_event(KVSHM_EVENT_STORED);
    assert_status(kvshm_seq_admit(leader, new_seq(leader, 100, 17), 17, NULL, NULL), KVSHM_NO_ROOM);
    assert_status(kvshm_leader_reset(leader), KVSHM_BUSY);
    expect_silence();
    assert_ok(kvshm_plan_cancel(leader));
    expect_event(KVSHM_EVENT_REMOVED);
}

TEST(a_reset_or_a_new_epoch_is_one_event_and_old_keys_stay_silent)
{
    struct kvshm_leader *leader = open_followed((struct kvshm_pool_opts){.n_blocks = 5});
    kvshm_seq old = new_seq(leader, 0, 48);

    compute_to(leader, old, 16);
    expect_event(KVSHM_EVENT_STORED);
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    expect_event(KVSHM_EVENT_CLEARED);
    compute_to(leader, old, 48);
    assert_ok(kvshm_seq_free(leader, old));
    cache_prompt(leader, 0, 64);
    for (int i = 0; i < 4; i++)
        expect_event(KVSHM_EVENT_STORED);
    assert_ok(kvshm_leader_reset(leader));
    expect_event(KVSHM_EVENT_CLEARED);
    expect_silence();
}

TEST(a_state_that_moves_to_a_copy_is_no_event)
{
    struct kvshm_leader *leader = open_followed((struct kvshm_pool_opts){
        .block_tokens = 64, .hash_tokens = 16, GROUPS(GROUP("full"), GROUP("mamba"))});
    kvshm_seq seq = new_seq(leader, 0, 40);

    compute_to(leader, seq, 32);
    assert_int_equal(expect_event(KVSHM_EVENT_STORED)->first_token, 16);
    assert_int_equal(expect_event(KVSHM_EVENT_STORED)->group, 1);
    compute_to(leader, seq, 40);
    expect_silence();
}

static void churn(struct kvshm_leader *leader, uint64_t *random, kvshm_seq *seq)
{
    const struct kvshm_slot_opts aligned = {sizeof(aligned), .flags = KVSHM_SLOT_ALIGN};
    uint32_t tokens[40] = {0};
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens,
                                        .n_tokens = 1 + next_random(random, 40)};
    const struct kvshm_seq_info *info;
    uint32_t choice = next_random(random, 20);

    tokens[next_random(random, 40)] = next_random(random, 4);
    if (kvshm_seq_get(leader, *seq, &info))
        REQUIRE(!kvshm_seq_create(leader, &opts, seq));
    else if (choice < 3 || info->planned_tokens == info->n_tokens)
        kvshm_seq_free(leader, *seq);
    else if (info->state == KVSHM_SEQ_WAITING)
        kvshm_seq_admit(leader, *seq, 40, &aligned, NULL);
    else
        kvshm_seq_extend(leader, *seq, info->n_tokens - info->planned_tokens, &aligned);

    if (next_random(random, 2))
        REQUIRE(!kvshm_step_publish(leader, NULL, 0) &&
                !(choice ? kvshm_step_commit(leader, NULL, 0) : kvshm_step_discard(leader, 0)));
}

struct shared {
    _Atomic bool enough;
    uint64_t sum;
};

/* Works flat out until the reader has had enough. */
static void lead(const void *argument)
{
    struct shared *shared = (struct shared *)argument;
    const struct kvshm_pool_opts pool = {sizeof(pool),
                                         .n_blocks = 200,
                                         .block_tokens = 8,
                                         .max_seq_tokens = 64,
                                         .hash_tokens = 2,
                                         .event_slots = 64,
                                         GROUPS(GROUP("full"), GROUP("mamba"))};
    const struct kvshm_leader_opts opts = {sizeof(opts), KVSHM_LEADER_NO_RANKS, .name = test_name(),
                                           .pool = &pool};
    struct kvshm_leader *leader;
    kvshm_seq seqs[N_SEQS] = {0};
    uint64_t random = 1;

    REQUIRE(!kvshm_leader_create(&opts, &leader));
    while (!shared->enough)
        churn(leader, &random, &seqs[next_random(&random, N_SEQS)]);
    shared->sum = index_sum(leader);
    kvshm_leader_close(leader);
}

static struct shared *start_leader(pid_t *pid)
{
    struct shared *shared =
        mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    *pid = spawn(lead, shared);
    follow(test_name());
    return shared;
}

TEST(a_reader_that_races_a_busy_leader_ends_with_exactly_its_keys)
{
    for (uint32_t round = 1; round <= 20; round++) {
        pid_t pid;
        struct shared *shared = start_leader(&pid);
        enum kvshm_status status;

        while ((status = apply_next(PATIENCE_MS)) == KVSHM_OK)
            shared->enough = mirror.n_lost && mirror.n_events[KVSHM_EVENT_STORED] > 500 * round;
        assert_status(status, KVSHM_CLOSED);
        assert_int_equal(join(pid), 0);
        assert_int_equal(mirror_sum(), shared->sum);
        munmap(shared, sizeof(*shared));
        close_mirror(NULL);
    }
}

TEST(a_reader_learns_of_its_leaders_death)
{
    pid_t pid;
    enum kvshm_status status;

    start_leader(&pid);
    kill(pid, SIGKILL);
    while ((status = apply_next(PATIENCE_MS)) == KVSHM_OK)
        continue;
    assert_status(status, KVSHM_PEER_DEAD);
    assert_error_has("died");
}

TEST(events_that_are_off_absent_or_out_of_bounds_are_refused)
{
    const struct kvshm_event *event;

    assert_status(kvshm_events_open(test_name(), 0, &mirror.events), KVSHM_TIMED_OUT);
    assert_error_has("there is no such group");
    assert_status(kvshm_events_open("a/b", 0, &mirror.events), KVSHM_INVALID);
    assert_status(kvshm_events_open(kvshm_leader_name(open_pool(4)), 0, &mirror.events),
                  KVSHM_INVALID);
    assert_error_has("they are off");

    struct kvshm_leader *leader = open_followed((struct kvshm_pool_opts){0});
    cache_prompt(leader, 0, 16);
    kvs_event_log_ring_entry(&leader->segment.events, 1)->event.n_tokens = UINT32_MAX;
    assert_status(kvshm_events_next(mirror.events, 0, &event), KVSHM_CORRUPT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_key_is_stored_with_its_first_copy_and_removed_with_its_last),
        CASE(an_event_has_the_sequences_own_key_and_what_a_router_derives_it_from),
        CASE(a_reader_that_is_overrun_is_told_and_gets_parents_before_children),
        CASE(a_withdrawal_takes_its_keys_back_and_a_refusal_says_nothing),
        CASE(a_reset_or_a_new_epoch_is_one_event_and_old_keys_stay_silent),
        CASE(a_state_that_moves_to_a_copy_is_no_event),
        CASE(a_reader_that_races_a_busy_leader_ends_with_exactly_its_keys),
        CASE(a_reader_learns_of_its_leaders_death),
        CASE(events_that_are_off_absent_or_out_of_bounds_are_refused),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
