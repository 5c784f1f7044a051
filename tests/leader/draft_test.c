/* SPDX-License-Identifier: Apache-2.0 */
/* Speculative decoding. */
#include "tests/support/support.h"

#define NONE KVSHM_NO_TOKEN
#define ALL_KINDS                                                                                  \
    GROUPS(GROUP("full"), GROUP("window", .span_tokens = 24), GROUP("mamba")),                     \
        .keep_every_tokens = KVSHM_KEEP_ALL

#define COMMIT(leader, ...)                                                                        \
    kvshm_step_commit(leader, (const uint32_t[]){__VA_ARGS__},                                     \
                      COUNT(((const uint32_t[]){__VA_ARGS__})))

/* It has 30 tokens, and four drafts in flight behind the last. */
static kvshm_seq start_verifying(struct kvshm_leader *leader)
{
    kvshm_seq seq = new_seq(leader, 0, 29);

    prefill(leader, seq);
    assert_ok(extend_with_drafts(leader, seq, 4));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    return seq;
}

TEST(rejected_drafts_are_never_cached)
{
    struct kvshm_leader *leader = OPEN(.draft_tokens = 4, ALL_KINDS);
    kvshm_seq seq = start_verifying(leader);

    assert_int_equal(probe(leader, 0, 34), 16);
    assert_ok(COMMIT(leader, 30, 99, NONE, NONE, NONE));
    assert_int_equal(info_of(leader, seq)->n_tokens, 32);
    assert_int_equal(info_of(leader, seq)->planned_tokens, 31);
    assert_int_equal(probe(leader, 0, 34), 16);
    compute_to(leader, seq, 32);
    assert_int_equal(probe(leader, 0, 34), 16);
}

TEST(accepted_drafts_are_cached_at_the_commit)
{
    struct kvshm_leader *leader = OPEN(.draft_tokens = 4, ALL_KINDS);
    kvshm_seq seq = start_verifying(leader);

    assert_ok(COMMIT(leader, 30, 31, 32, 33, NONE));
    assert_int_equal(info_of(leader, seq)->committed_tokens, 33);
    assert_int_equal(probe(leader, 0, 34), 32);
}

TEST(a_sequence_with_drafts_in_flight_waits_for_their_commit)
{
    struct kvshm_leader *leader = OPEN(.draft_tokens = 4);
    kvshm_seq seq = start_verifying(leader);

    assert_status(kvshm_seq_extend(leader, seq, 1, NULL), KVSHM_WAIT);
    assert_int_equal(kvshm_leader_stats(leader)->wait_step, 2);
    assert_status(COMMIT(leader, 30), KVSHM_INVALID);
    assert_error_has("step 2 has 1 entries and 4 drafts, but got 1 tokens");
    commit(leader);
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
}

TEST(drafts_can_follow_a_pending_token)
{
    struct kvshm_leader *leader = OPEN(.draft_tokens = 2);
    kvshm_seq seq = new_seq(leader, 0, 10);
    uint32_t inputs[3];

    admit(leader, seq);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(extend_with_drafts(leader, seq, 2));
    assert_ok(kvshm_plan_tokens(leader, inputs, 3));
    assert_memory_equal(inputs, ((const uint32_t[]){NONE, NONE, NONE}), sizeof(inputs));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(COMMIT(leader, 10));
    assert_ok(COMMIT(leader, 11, 12, 13));
    assert_int_equal(info_of(leader, seq)->n_tokens, 14);
    assert_int_equal(info_of(leader, seq)->tokens[13], 13);
}

TEST(drafts_out_of_place_or_over_a_limit_are_refused)
{
    struct kvshm_leader *leader = OPEN(.draft_tokens = 4, .max_seq_tokens = 32);
    const struct kvshm_slot_opts drafts = {sizeof(drafts), .draft_tokens = 2};
    kvshm_seq seq = new_seq(leader, 0, 24);

    assert_status(kvshm_seq_admit(leader, seq, 24, &drafts, NULL), KVSHM_INVALID);
    compute_to(leader, seq, 20);
    assert_status(extend_with_drafts(leader, seq, 2), KVSHM_INVALID);
    assert_status(kvshm_seq_extend(leader, seq, 4, &drafts), KVSHM_INVALID);
    compute_to(leader, seq, 24);

    uint64_t before = cache_digest(leader);
    assert_status(extend_with_drafts(leader, seq, 5), KVSHM_TOO_LARGE);
    assert_status(extend_with_drafts(leader, seq, 8), KVSHM_ROW_FULL);
    assert_status(extend_with_drafts(leader, seq, (uint32_t)-1), KVSHM_ROW_FULL);
    assert_int_equal(cache_digest(leader), before);
}

/* The hit of a prompt that has another token at `position` than the 49 that are cached. */
static uint32_t hit_when_changed(uint32_t flags, uint32_t position)
{
    struct kvshm_leader *leader =
        OPEN(.flags = flags, .peek_tokens = 1, .max_step_tokens = 16, ALL_KINDS);
    uint32_t tokens[49];
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = 49};
    kvshm_seq seq;

    for (uint32_t i = 0; i < 49; i++)
        tokens[i] = i == position ? 1000 : i;
    cache_prompt(leader, 0, 49);
    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    return admit(leader, seq);
}

TEST(another_token_behind_a_block_loses_that_block_in_every_group)
{
    assert_int_equal(hit_when_changed(0, 32), 16);
    assert_int_equal(hit_when_changed(0, 33), 32);
    assert_int_equal(hit_when_changed(0, 49), 48);
}

TEST(the_drop_gives_up_the_last_block_whatever_follows_it)
{
    assert_int_equal(hit_when_changed(KVSHM_POOL_DROP_LAST, 32), 16);
    assert_int_equal(hit_when_changed(KVSHM_POOL_DROP_LAST, 33), 16);
    assert_int_equal(hit_when_changed(KVSHM_POOL_DROP_LAST, 49), 32);
}

TEST(one_call_gives_drafts_to_a_whole_batch)
{
    struct kvshm_leader *leader = OPEN(.draft_tokens = 2);
    const struct kvshm_slot_opts drafts = {sizeof(drafts), .draft_tokens = 2};
    const kvshm_seq seqs[] = {new_seq(leader, 0, 5), new_seq(leader, 100, 5)};

    prefill(leader, seqs[0]);
    prefill(leader, seqs[1]);
    assert_ok(kvshm_seq_extend_many(leader, seqs, NULL, 2, &drafts, NULL));
    run_step(leader, NULL);
    assert_ok(kvshm_seq_extend_many(leader, seqs, NULL, 2, &drafts, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(COMMIT(leader, 7, NONE, NONE, 107, 108, NONE));
    assert_int_equal(info_of(leader, seqs[0])->n_tokens, 8);
    assert_int_equal(info_of(leader, seqs[1])->n_tokens, 9);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(rejected_drafts_are_never_cached),
        CASE(accepted_drafts_are_cached_at_the_commit),
        CASE(a_sequence_with_drafts_in_flight_waits_for_their_commit),
        CASE(drafts_can_follow_a_pending_token),
        CASE(drafts_out_of_place_or_over_a_limit_are_refused),
        CASE(another_token_behind_a_block_loses_that_block_in_every_group),
        CASE(the_drop_gives_up_the_last_block_whatever_follows_it),
        CASE(one_call_gives_drafts_to_a_whole_batch),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
