/* SPDX-License-Identifier: Apache-2.0 */
/* An engine that has its own workers, and tells the leader of their drafts and loads. */
#include "tests/support/support.h"

#define SLOTS(...) (&(const struct kvshm_slot_opts){sizeof(struct kvshm_slot_opts), __VA_ARGS__})
#define HYBRID     GROUPS(GROUP("full"), GROUP("mamba")), .keep_every_tokens = KVSHM_KEEP_ALL

enum {
    MAX_TOKENS = 128
};

/* The tokens count from 0, so all sequences here have the same keys. */
static const uint32_t *counting(uint32_t first)
{
    static uint32_t tokens[MAX_TOKENS];

    for (uint32_t i = 0; i < MAX_TOKENS; i++)
        tokens[i] = i;
    return tokens + first;
}

static void add_keys(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_tokens)
{
    for (uint32_t i = info_of(leader, seq)->n_keys; i < n_tokens / 16; i++)
        assert_ok(
            kvshm_seq_add_keys(leader, seq, (const uint8_t[KVSHM_KEY_BYTES]){(uint8_t)(i + 1)}, 1));
}

static kvshm_seq keyed_seq(struct kvshm_leader *leader, uint32_t n_tokens)
{
    const struct kvshm_seq_opts opts = {sizeof(opts), KVSHM_SEQ_OWN_KEYS, .tokens = counting(0),
                                        .n_tokens = n_tokens};
    kvshm_seq seq;

    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    add_keys(leader, seq, n_tokens);
    return seq;
}

static uint32_t cached_tokens(struct kvshm_leader *leader)
{
    kvshm_seq seq = keyed_seq(leader, 100);
    uint32_t hit;

    assert_ok(kvshm_leader_audit(leader));
    assert_ok(kvshm_seq_lookup(leader, seq, &hit, NULL));
    assert_ok(kvshm_seq_free(leader, seq));
    return hit;
}

static uint32_t row_length(struct kvshm_leader *leader, kvshm_seq seq, uint32_t group)
{
    const int32_t *ids;
    uint32_t length;

    assert_ok(kvshm_seq_blocks(leader, seq, group, &ids, &length));
    return length;
}

static void set_output(struct kvshm_leader *leader, kvshm_seq seq, uint32_t first, uint32_t end)
{
    assert_ok(kvshm_seq_set_output(leader, seq, first, counting(first), end - first));
    add_keys(leader, seq, end);
}

static kvshm_seq start_load(struct kvshm_leader *leader, uint32_t n_tokens, uint32_t n_external,
                            uint32_t max_tokens)
{
    kvshm_seq seq = keyed_seq(leader, n_tokens);

    assert_ok(kvshm_seq_admit(leader, seq, max_tokens,
                              SLOTS(KVSHM_SLOT_OWN_LOAD, .external_tokens = n_external), NULL));
    run_step(leader, NULL);
    return seq;
}

TEST(drafts_get_slots_and_count_only_once_they_are_output)
{
    struct kvshm_leader *leader = OPEN(.draft_tokens = 4, HYBRID);
    kvshm_seq seq = keyed_seq(leader, 29);

    prefill(leader, seq);
    assert_ok(kvshm_seq_extend(leader, seq, 1, SLOTS(.reach_tokens = 34)));
    assert_int_equal(row_length(leader, seq, 0), 3);
    assert_int_equal(row_length(leader, seq, 1), 3 + 4);
    run_step(leader, NULL);
    assert_int_equal(info_of(leader, seq)->committed_tokens, 30);
    assert_int_equal(cached_tokens(leader), 16);

    set_output(leader, seq, 29, 34);
    assert_int_equal(info_of(leader, seq)->committed_tokens, 33);
    assert_int_equal(cached_tokens(leader), 32);
}

TEST(a_step_in_flight_moves_on_by_the_accepted_drafts)
{
    struct kvshm_leader *leader = OPEN(.draft_tokens = 4);
    kvshm_seq seq = keyed_seq(leader, 29);
    const struct kvshm_seq_info *info = info_of(leader, seq);

    prefill(leader, seq);
    for (uint32_t reach = 34; reach <= 39; reach += 5) {
        assert_ok(kvshm_seq_extend(leader, seq, 1, SLOTS(.reach_tokens = reach)));
        assert_ok(kvshm_step_publish(leader, NULL, 0));
    }
    assert_ok(kvshm_step_commit(leader, (const uint32_t[]){999}, 1));
    set_output(leader, seq, 29, 33);
    assert_int_equal(info->planned_tokens, 33);
    assert_ok(kvshm_step_commit(leader, (const uint32_t[]){999}, 1));
    assert_int_equal(info->committed_tokens, 33);
    assert_int_equal(info->n_tokens, 34);
    assert_memory_equal(info->tokens, counting(0), 33 * sizeof(uint32_t));
}

TEST(a_state_after_drafts_is_not_resumed_in_place)
{
    struct kvshm_leader *leader = OPEN(.draft_tokens = 4, HYBRID);
    kvshm_seq seq = keyed_seq(leader, 20);

    prefill(leader, seq);
    assert_ok(kvshm_seq_extend(leader, seq, 1, SLOTS(.reach_tokens = 25)));
    run_step(leader, NULL);
    assert_ok(kvshm_seq_truncate(leader, seq, 21, counting(21), 9));
    assert_int_equal(info_of(leader, seq)->state, KVSHM_SEQ_WAITING);
}

TEST(output_that_no_step_can_have_made_is_refused)
{
    struct kvshm_leader *leader = open_pool(64);
    kvshm_seq seq = keyed_seq(leader, 20);
    kvshm_seq hashed = new_seq(leader, 500, 20);

    assert_status(kvshm_seq_set_output(leader, seq, 20, counting(20), 1), KVSHM_INVALID);
    assert_error_has("not run yet");
    prefill(leader, seq);
    prefill(leader, hashed);
    assert_status(kvshm_seq_set_output(leader, seq, 19, counting(19), 2), KVSHM_INVALID);
    assert_status(kvshm_seq_set_output(leader, seq, 22, counting(22), 1), KVSHM_INVALID);
    assert_status(kvshm_seq_set_output(leader, seq, 20, counting(20), 14), KVSHM_INVALID);
    assert_error_has("no step has had slots for 33 tokens");
    assert_status(kvshm_seq_set_output(leader, seq, 20, NULL, 1), KVSHM_INVALID);
    assert_status(kvshm_seq_set_output(leader, hashed, 20, counting(20), 1), KVSHM_INVALID);
    assert_status(kvshm_seq_extend(leader, hashed, 1, SLOTS(.reach_tokens = 25)), KVSHM_INVALID);
    assert_status(kvshm_seq_extend(leader, seq, 1, SLOTS(.reach_tokens = 1025)), KVSHM_ROW_FULL);
    assert_int_equal(info_of(leader, seq)->n_tokens, 21);

    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    assert_status(kvshm_seq_set_output(leader, seq, 20, counting(20), 1), KVSHM_WAIT);
}

TEST(a_load_is_cached_only_when_it_has_ended)
{
    for (uint32_t max_tokens = 0; max_tokens <= 32; max_tokens += 32) {
        struct kvshm_leader *leader = open_pool(64);
        kvshm_seq seq = start_load(leader, 70, 32, max_tokens);

        assert_int_equal(cached_tokens(leader), 0);
        assert_ok(kvshm_seq_end_load(leader, seq, 32));
        assert_int_equal(cached_tokens(leader), 32 + max_tokens);
        assert_int_equal(kvshm_leader_stats(leader)->loaded_tokens, 32);
        assert_status(kvshm_seq_end_load(leader, seq, 32), KVSHM_INVALID);
        close_group(leader);
    }
}

TEST(a_short_load_keeps_the_whole_blocks_that_arrived)
{
    struct kvshm_leader *leader = open_pool(64);
    kvshm_seq seq = start_load(leader, 70, 64, 0);

    assert_ok(kvshm_seq_end_load(leader, seq, 40));
    assert_int_equal(info_of(leader, seq)->committed_tokens, 32);
    assert_int_equal(cached_tokens(leader), 32);
    assert_int_equal(free_blocks(leader), 62);
}

TEST(a_short_load_of_a_state_caches_nothing)
{
    struct kvshm_leader *leader = OPEN(HYBRID);
    kvshm_seq seq = start_load(leader, 70, 64, 0);

    assert_ok(kvshm_seq_end_load(leader, seq, 40));
    assert_int_equal(info_of(leader, seq)->state, KVSHM_SEQ_WAITING);
    assert_int_equal(kvshm_leader_stats(leader)->cached_blocks, 0);
}

TEST(a_sequence_that_ends_before_its_load_caches_nothing)
{
    struct kvshm_leader *leader = OPEN(GROUPS(GROUP("full"), GROUP("window", .span_tokens = 32)));

    assert_ok(kvshm_seq_free(leader, start_load(leader, 70, 32, 64)));
    assert_int_equal(kvshm_leader_stats(leader)->cached_blocks, 0);
}

TEST(a_waiting_load_keeps_room_for_its_prompt)
{
    struct kvshm_leader *leader = open_pool(8);

    start_load(leader, 100, 16, 0);
    assert_status(kvshm_seq_admit(leader, new_seq(leader, 500, 32), 32, NULL, NULL), KVSHM_NO_ROOM);
}

/* The peer has computed all 47 tokens, so its window no longer has the first block. */
TEST(a_block_that_a_peer_may_have_dropped_gets_no_key)
{
    for (uint32_t n_external = 46; n_external <= 47; n_external++) {
        struct kvshm_leader *leader = OPEN(GROUPS(GROUP("window", .span_tokens = 32)));

        assert_ok(kvshm_seq_end_load(leader, start_load(leader, 47, n_external, 0), n_external));
        assert_int_equal(cached_tokens(leader), n_external == 47 ? 0 : 32);
        close_group(leader);
    }
}

TEST(a_load_of_the_state_shares_the_cached_attention)
{
    struct kvshm_leader *leader = OPEN(GROUPS(GROUP("full"), GROUP("mamba")), .eviction = "lru");
    const uint32_t flags = KVSHM_SLOT_OWN_LOAD | KVSHM_SLOT_LOADS_STATE;
    kvshm_seq first = keyed_seq(leader, 70);
    kvshm_seq seq = keyed_seq(leader, 40);
    uint32_t hit;

    compute_to(leader, first, 70);
    assert_int_equal(cached_tokens(leader), 0);
    assert_ok(kvshm_seq_lookup_attention(leader, seq, &hit));
    assert_int_equal(hit, 32);
    assert_status(kvshm_seq_admit(leader, seq, 0, SLOTS(flags, .external_tokens = 32), NULL),
                  KVSHM_INVALID);

    uint32_t n_free = free_blocks(leader);
    assert_ok(kvshm_seq_admit(leader, seq, 0, SLOTS(flags, .external_tokens = 39), NULL));
    assert_int_equal(free_blocks(leader), n_free - 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(drafts_get_slots_and_count_only_once_they_are_output),
        CASE(a_step_in_flight_moves_on_by_the_accepted_drafts),
        CASE(a_state_after_drafts_is_not_resumed_in_place),
        CASE(output_that_no_step_can_have_made_is_refused),
        CASE(a_load_is_cached_only_when_it_has_ended),
        CASE(a_short_load_keeps_the_whole_blocks_that_arrived),
        CASE(a_short_load_of_a_state_caches_nothing),
        CASE(a_sequence_that_ends_before_its_load_caches_nothing),
        CASE(a_waiting_load_keeps_room_for_its_prompt),
        CASE(a_block_that_a_peer_may_have_dropped_gets_no_key),
        CASE(a_load_of_the_state_shares_the_cached_attention),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
