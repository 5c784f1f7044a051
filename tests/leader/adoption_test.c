/* SPDX-License-Identifier: Apache-2.0 */
/* Which successor may adopt a group, what it inherits, and the planned hand-over. */
#include "tests/leader/restarts.h"

/* The ranks then have nothing left to finish. */
static void lose_the_first_leader(void)
{
    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    work(ranks[1]);
}

static void assert_refused(struct kvshm_leader_opts opts, struct kvshm_pool_opts other,
                           const char *text)
{
    struct kvshm_leader *leader;

    opts.pool = &other;
    assert_status(kvshm_leader_create(&opts, &leader), KVSHM_INVALID);
    assert_error_has(text);
}

#define ASSERT_POOL_REFUSED(change, text)                                                          \
    do {                                                                                           \
        struct kvshm_pool_opts other = plain;                                                      \
        other.change;                                                                              \
        assert_refused(group_opts(), other, text);                                                 \
    } while (0)

TEST(a_successor_with_another_option_is_refused_by_its_name_and_the_group_stays)
{
    struct kvshm_leader_opts opts = group_opts();

    lose_the_first_leader();
    ASSERT_POOL_REFUSED(max_step_tokens = 512, "its max_step_tokens is 8192, not 512 (");
    ASSERT_POOL_REFUSED(max_seq_tokens = 1000, "its max_seq_tokens is 1024, not 1000 (");
    ASSERT_POOL_REFUSED(block_tokens = 32, "cache group 0's block_tokens is 16, not 32");
    ASSERT_POOL_REFUSED(eviction = "lru", "eviction is adaptive, not lru");
    ASSERT_POOL_REFUSED(max_pinned_blocks = 2, "max_pinned_blocks");
    opts.recovery_ms = 0;
    opts.n_ranks = 3;
    assert_refused(opts, plain, "its n_ranks is 2, not 3; recovery_ms is 60000, not 0");

    pool.watermark = 0.1; /* which only the leader uses */

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    recover(leader);
    assert_int_equal(probe(leader, 100, 33), 32);
}

TEST(a_successor_with_another_model_is_refused_with_both_and_the_group_stays)
{
    struct kvshm_leader_opts opts = group_opts();

    model_id = "llama@1";
    lose_the_first_leader();
    model_id = NULL;
    opts.model_id = "llama@2";
    assert_refused(opts, plain, "its model is \"llama@1\", not \"llama@2\"");

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    recover(leader);
    assert_string_equal(kvshm_leader_stats(leader)->model_id, "llama@1");
    assert_int_equal(probe(leader, 100, 33), 32);
}

TEST(a_successor_is_held_to_the_model_that_only_the_ranks_have_stated)
{
    struct kvshm_leader_opts opts = group_opts();

    lose_the_first_leader();
    assert_ok(kvshm_worker_set_model(ranks[1], "a"));
    opts.model_id = "b";
    assert_refused(opts, plain, "its model is \"a\", not \"b\"");

    opts.model_id = "a";

    struct kvshm_leader *leader = open_group(opts, pool);
    recover(leader);
    assert_int_equal(kvshm_leader_stats(leader)->empty_blocks, 8); /* nothing named their weights */
}

static void serve_in_epoch_1(struct kvshm_leader *leader)
{
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    cache_prompt(leader, 100, 33);
}

TEST(a_successor_that_repeats_an_epoch_hits_nothing_of_its_predecessors)
{
    uint8_t old_key[KVSHM_KEY_BYTES];

    pool = plain;
    run_first_leader(serve_in_epoch_1, 1);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    recover(leader);
    assert_int_equal(probe(leader, 100, 33), 32);
    memcpy(old_key, info_of(leader, new_seq(leader, 100, 17))->keys, sizeof(old_key));
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    assert_int_equal(probe(leader, 100, 33), 0);
    /* Nor in a connector's store. */
    assert_memory_not_equal(info_of(leader, new_seq(leader, 100, 17))->keys, old_key,
                            sizeof(old_key));

    admit(leader, new_seq(leader, 100, 33));
    step_on_both(leader);
    assert_ok(kvshm_leader_set_epoch(leader, 1));
    assert_int_equal(probe(leader, 100, 33), 32);
}

TEST(an_epoch_that_is_set_before_the_pool_is_adopted_empties_it_too)
{
    pool = plain;
    run_first_leader(serve_in_epoch_1, 1);

    struct kvshm_leader *leader = open_group(group_opts(), (struct kvshm_pool_opts){0});
    assert_ok(kvshm_leader_set_epoch(leader, 0));
    let_ranks_look();
    assert_ok(kvshm_leader_wait_ranks(leader, 0));
    assert_ok(kvshm_leader_reserve(leader, &plain));
    assert_int_equal(kvshm_leader_stats(leader)->empty_blocks, 8);
}

TEST(a_leader_that_chooses_to_replace_a_group_starts_anew_and_the_old_ranks_are_told)
{
    struct kvshm_leader_opts opts = group_opts();
    const struct kvshm_step *step;

    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    pool.n_blocks++;
    opts.flags = KVSHM_LEADER_REPLACE;
    assert_int_equal(kvshm_leader_stats(open_group(opts, pool))->leader_restarts, 0);
    assert_status(kvshm_worker_next(ranks[0], PATIENCE_MS, &step), KVSHM_PEER_DEAD);
    assert_error_has("no other has adopted the group");
}

TEST(a_leader_that_starts_in_two_phases_adopts_the_pool_when_it_reserves)
{
    lose_the_first_leader();

    struct kvshm_leader *leader = open_group(group_opts(), (struct kvshm_pool_opts){0});
    let_ranks_look();
    assert_ok(kvshm_leader_wait_ranks(leader, 0));
    pool.max_seqs++;
    assert_status(kvshm_leader_reserve(leader, &pool), KVSHM_INVALID);
    assert_error_has("a pool of other options: its max_seqs is 16, not 17");
    pool = plain;
    pool.n_blocks = 0;
    assert_ok(kvshm_leader_reserve(leader, &pool));
    assert_int_equal(probe(leader, 300, 49), 16);
    step_on_both(leader);
}

/* Without recovery_ms, which a hand-over does not need. */
static struct kvshm_leader *lead_unrestartable(void)
{
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 2, .name = test_name(),
                                           .pool = &pool};
    struct kvshm_leader *leader;

    assert_ok(kvshm_leader_create(&opts, &leader));
    return leader;
}

TEST(a_hand_over_keeps_the_ranks_the_cache_and_the_fence_around_open_transfers)
{
    pool = plain;
    pool.connector = &loader;
    n_ended = 0;

    struct kvshm_leader *leader = lead_unrestartable();
    assert_status(kvshm_leader_hand_over(leader), KVSHM_WAIT);
    assert_error_has("rank 0 has not attached");
    for (int r = 0; r < 2; r++)
        ranks[r] = attach(NULL, r, "host");
    admit(leader, new_seq(leader, 1000, 33));
    admit(leader, new_seq(leader, 0, 49));
    step_on_both(leader);
    assert_ok(kvshm_leader_hand_over(leader));
    assert_true(n_ended == 1 && last_valid_tokens == 0);
    let_ranks_look();

    const struct kvshm_report *report = report_on(test_name());
    assert_true(report->health == KVSHM_OK && !report->is_ready && !report->leader_is_alive);
    kvshm_report_free(report);

    leader = lead_unrestartable();
    recover(leader);
    assert_int_equal(probe(leader, 1000, 33), 32);
    assert_int_equal(free_blocks(leader), 8 - 3);
    assert_int_equal(kvshm_leader_stats(leader)->rank_restarts, 0);
    assert_true(step_on_both(leader)->is_fresh);

    /* That was for one successor. */
    kvshm_leader_abandon(leader);
    assert_status(kvshm_worker_next(ranks[0], 0, &(const struct kvshm_step *){0}), KVSHM_CLOSED);
}

TEST(a_rank_that_dies_in_a_hand_over_ends_a_group_without_recovery_ms)
{
    pool = plain;

    struct kvshm_leader *leader = lead_unrestartable();
    for (int r = 0; r < 2; r++)
        ranks[r] = attach(NULL, r, "host");
    assert_ok(kvshm_leader_hand_over(leader));
    detach(ranks[0]);
    leader = lead_unrestartable();
    assert_status(kvshm_leader_wait_ranks(leader, PATIENCE_MS), KVSHM_PEER_DEAD);
    assert_error_has("rank 0 of group");
    kvshm_leader_close(leader);
    assert_status(kvshm_leader_hand_over(open_pool(8)), KVSHM_INVALID);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_successor_with_another_option_is_refused_by_its_name_and_the_group_stays),
        CASE(a_successor_with_another_model_is_refused_with_both_and_the_group_stays),
        CASE(a_successor_is_held_to_the_model_that_only_the_ranks_have_stated),
        CASE(a_successor_that_repeats_an_epoch_hits_nothing_of_its_predecessors),
        CASE(an_epoch_that_is_set_before_the_pool_is_adopted_empties_it_too),
        CASE(a_leader_that_chooses_to_replace_a_group_starts_anew_and_the_old_ranks_are_told),
        CASE(a_leader_that_starts_in_two_phases_adopts_the_pool_when_it_reserves),
        CASE(a_hand_over_keeps_the_ranks_the_cache_and_the_fence_around_open_transfers),
        CASE(a_rank_that_dies_in_a_hand_over_ends_a_group_without_recovery_ms),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
