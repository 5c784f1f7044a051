/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/sched/engine.h"

TEST(prefill_is_chunked_and_shares_its_steps_with_decode)
{
    start((struct kvshm_pool_opts){.n_blocks = 64, .max_step_tokens = 32}, 1, 0);
    SUBMIT(1, 10, 3, );
    SUBMIT(2, 70, 2, );
    SUBMIT(3, 5, 0, );
    assert_step("1:10 2:22");
    assert_step("1:1 2:31");
    assert_step("1:1 2:17 3:5");
    assert_step("2:1");
    assert_memory_equal(n_generated, ((uint32_t[]){0, 3, 2, 0}), 16);
    assert_int_equal(last_output[3].finish, KVSHM_FINISH_LENGTH);
    drain();
}

TEST(a_chunk_limit_lets_a_short_prompt_past_a_long_one)
{
    start((struct kvshm_pool_opts){.n_blocks = 64, .max_step_tokens = 32}, 1, 20);
    SUBMIT(1, 70, 1, );
    SUBMIT(2, 5, 1, );
    assert_step("1:20 2:5");
    drain();
}

TEST(priority_goes_first_and_arrival_breaks_ties)
{
    start((struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 2}, 1, 0);
    SUBMIT(1, 1, 1, .priority = 5);
    SUBMIT(2, 1, 1, .priority = 0);
    SUBMIT(3, 1, 1, .priority = -1);
    SUBMIT(4, 1, 1, .priority = 0);
    SUBMIT(5, 1, 1, .priority = 5);
    assert_step("3:1 2:1");
    assert_step("4:1 1:1");
    assert_step("5:1");
    drain();
}

TEST(the_least_urgent_is_preempted_and_its_first_hit_is_the_one_reported)
{
    start((struct kvshm_pool_opts){.n_blocks = 6}, 1, 0);
    SUBMIT(1, 40, 4, .priority = 1);
    assert_step("1:40");
    SUBMIT(2, 32, 2, );
    assert_step("2:32 1:1");
    assert_step("2:1");
    assert_int_equal(kvshm_sched_stats(sched)->preemptions, 1);
    assert_step("1:10"); /* it hits two blocks of its own */
    drain();
    assert_int_equal(n_generated[1], 4);
    assert_int_equal(last_output[1].hit_tokens, 0);
}

TEST(one_shortage_takes_one_victim_while_its_blocks_are_in_flight)
{
    start((struct kvshm_pool_opts){.n_blocks = 13}, 2, 0);
    for (uint32_t id = 1; id <= 4; id++)
        SUBMIT(id, id == 1 ? 48 : 40, 4, );
    assert_string_equal(publish(), "1:48 2:40 3:40 4:40");
    assert_string_equal(publish(), "2:1 3:1");
    assert_int_equal(kvshm_sched_stats(sched)->preemptions, 1);
    assert_int_equal(kvshm_leader_stats(leader)->wait_step, 1);
    finish_step();
    assert_string_equal(publish(), "1:1 2:1 3:1");
    assert_int_equal(kvshm_sched_stats(sched)->preemptions, 1);
    drain();
}

TEST(nobody_is_preempted_for_blocks_that_an_ending_request_will_release)
{
    start((struct kvshm_pool_opts){.n_blocks = 10}, 2, 0);
    SUBMIT(1, 48, 4, );
    SUBMIT(2, 40, 1, );
    SUBMIT(3, 40, 4, );
    assert_string_equal(publish(), "1:48 2:40 3:40");
    assert_string_equal(publish(), "3:1");
    finish_step();
    assert_string_equal(publish(), "1:1 3:1");
    assert_int_equal(kvshm_sched_stats(sched)->preemptions, 0);
    drain();
}

TEST(a_requests_salt_reaches_its_keys)
{
    static const uint32_t prompt[33];
    const struct kvshm_key_opts tenant = {.size = sizeof(tenant), .salt = "tenant"};

    start((struct kvshm_pool_opts){.n_blocks = 64}, 1, 0);
    SUBMIT(1, 33, 1, .tokens = prompt);
    SUBMIT(2, 33, 1, .tokens = prompt, .keys = &tenant);
    SUBMIT(3, 33, 1, .tokens = prompt, .keys = &tenant);
    assert_step("1:33 2:33 3:1");
    drain();
}

TEST(a_request_that_never_fits_is_refused_at_once_and_the_next_runs)
{
    static const uint32_t prompt[897];
    struct kvshm_request_opts opts = {sizeof(opts), .tokens = prompt, .n_tokens = 897};

    start((struct kvshm_pool_opts){.n_blocks = 8, .block_tokens = 128}, 2, 0);
    assert_status(kvshm_sched_submit(sched, &opts, NULL), KVSHM_NEVER_FITS);
    opts.n_tokens = 2;
    opts.output_tokens = UINT32_MAX;
    assert_status(kvshm_sched_submit(sched, &opts, NULL), KVSHM_NEVER_FITS);
    SUBMIT(1, 896, 0, );
    SUBMIT(2, 800, 96, );
    drain();
    assert_int_equal(last_output[1].finish, KVSHM_FINISH_LENGTH);
    assert_int_equal(n_generated[2], 96);
}

TEST(a_stop_token_or_an_abort_drops_the_output_in_flight)
{
    const uint32_t stops[] = {3, SAMPLED};

    start((struct kvshm_pool_opts){.n_blocks = 64}, 2, 0);
    SUBMIT(1, 8, 100, .stop_tokens = stops, .n_stop_tokens = 2);

    kvshm_seq aborted = SUBMIT(2, 8, 100, );
    assert_string_equal(publish(), "1:8 2:8");
    assert_string_equal(publish(), "1:1 2:1");
    assert_ok(kvshm_sched_abort(sched, aborted));
    assert_status(kvshm_sched_abort(sched, aborted), KVSHM_STALE);
    drain();
    assert_int_equal(last_output[1].finish, KVSHM_FINISH_STOP);
    assert_memory_equal(n_generated, ((uint32_t[]){0, 1, 0}), 12);
}

TEST(a_request_whose_sequence_the_engine_frees_ends)
{
    start((struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 2}, 2, 0);
    kvshm_seq running = SUBMIT(1, 10, 5);
    SUBMIT(2, 10, 5);
    kvshm_seq waiting = SUBMIT(3, 10, 5);
    kvshm_seq aborted = SUBMIT(4, 10, 5);
    SUBMIT(5, 10, 5);

    assert_string_equal(publish(), "1:10 2:10");
    assert_ok(kvshm_seq_free(leader, running));
    assert_ok(kvshm_seq_free(leader, waiting));
    assert_ok(kvshm_seq_free(leader, aborted));
    assert_status(kvshm_sched_abort(sched, aborted), KVSHM_STALE);
    finish_step();
    assert_step("2:1 5:10");
    drain();
    assert_memory_equal(n_generated, ((uint32_t[]){0, 0, 5, 0, 0, 5}), 6 * sizeof(uint32_t));
}

TEST(a_freed_request_is_not_counted_as_preempted)
{
    start((struct kvshm_pool_opts){.n_blocks = 4, .max_seq_tokens = 48}, 1, 0);
    SUBMIT(1, 16, 5);
    SUBMIT(2, 16, 5);
    kvshm_seq last = SUBMIT(3, 16, 5);

    assert_step("1:16 2:16 3:16");
    assert_ok(kvshm_seq_free(leader, last));
    assert_step("1:1");
    assert_int_equal(kvshm_sched_stats(sched)->preemptions, 1);
    drain();
}

TEST(a_request_that_the_engine_admits_or_commits_itself_still_ends)
{
    start((struct kvshm_pool_opts){.n_blocks = 64}, 1, 0);
    admit(leader, SUBMIT(1, 10, 3));
    admit(leader, SUBMIT(2, 10, 1));
    run_step(leader, NULL);
    drain();
    assert_int_equal(n_generated[1], 2);
    assert_int_equal(n_generated[2], 0);
}

TEST(only_its_own_requests_can_be_aborted)
{
    uint64_t engines_own[16] = {0};
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = (uint32_t[]){1}, .n_tokens = 1,
                                        .user = engines_own};
    struct kvshm_sched *other;
    kvshm_seq own;

    start((struct kvshm_pool_opts){.n_blocks = 64}, 1, 0);
    assert_ok(kvshm_seq_create(leader, &opts, &own));
    assert_status(kvshm_sched_abort(sched, own), KVSHM_STALE);
    assert_error_has("not an unfinished request of this scheduler");
    assert_ptr_equal(info_of(leader, own)->user, engines_own);

    assert_ok(kvshm_sched_create(leader, NULL, &other));
    assert_status(kvshm_sched_abort(other, SUBMIT(1, 10, 3)), KVSHM_STALE);
    kvshm_sched_close(other);
    drain();
    assert_int_equal(n_generated[1], 3);
}

TEST(the_engine_plans_its_own_sequences_in_the_same_steps)
{
    uint64_t engines_own[16] = {0};
    const struct kvshm_seq_opts opts = {sizeof(opts), .request_id = 9, .n_tokens = 20,
                                        .tokens = (uint32_t[20]){9}, .user = engines_own};
    kvshm_seq own;

    start((struct kvshm_pool_opts){.n_blocks = 64, .max_step_tokens = 32}, 1, 0);
    assert_ok(kvshm_seq_create(leader, &opts, &own));
    SUBMIT(1, 20, 9);
    admit(leader, own);
    assert_step("9:20 1:12");
    assert_int_equal(info_of(leader, own)->tokens[20], SAMPLED);
    assert_int_equal(n_generated[9], 0);
    assert_memory_equal(engines_own, (uint64_t[16]){0}, sizeof(engines_own));

    assert_ok(kvshm_sched_plan(sched));
    assert_ok(kvshm_seq_extend(leader, own, 1, NULL));
    assert_status(kvshm_sched_plan(sched), KVSHM_INVALID);
    kvshm_sched_close(sched);
    assert_int_equal(kvshm_plan_batch(leader)->n_entries, 1);
    assert_int_equal(kvshm_plan_batch(leader)->seqs[0], own);
}

TEST(requests_outlive_a_cancelled_plan_and_a_discarded_step)
{
    start((struct kvshm_pool_opts){.n_blocks = 64}, 2, 0);
    SUBMIT(1, 40, 3, );
    assert_ok(kvshm_sched_plan(sched));
    assert_status(kvshm_sched_plan(sched), KVSHM_INVALID);
    assert_ok(kvshm_plan_cancel(leader));
    assert_step("1:40");
    assert_string_equal(publish(), "1:1");
    assert_ok(kvshm_step_discard(leader, 0));
    assert_step("1:9");
    drain();
    assert_int_equal(n_generated[1], 3);
}

TEST(under_pressure_every_request_ends_with_exactly_its_output)
{
    static const uint32_t shared_prompt[128];
    uint64_t preemptions = 0;

    for (uint64_t seed = 1; seed <= 30; seed++) {
        uint64_t random = seed;
        kvshm_seq seqs[MAX_REQUESTS / 2];
        uint32_t wanted[MAX_REQUESTS / 2];

        start((struct kvshm_pool_opts){.flags = seed % 2 ? KVSHM_POOL_OVERCOMMIT : 0,
                                       .n_blocks = 12 + seed,
                                       .max_step_tokens = 48},
              1 + seed % 3, 0);
        for (uint32_t id = 0; id < COUNT(seqs); id++) {
            uint32_t victim = next_random(&random, 8 * (id + 1));

            wanted[id] = next_random(&random, 48);
            seqs[id] = SUBMIT(id, 1 + next_random(&random, 128), wanted[id],
                              .tokens = id % 2 ? shared_prompt : NULL,
                              .priority = (int32_t)next_random(&random, 3));
            for (uint32_t n = next_random(&random, 24); n; n--)
                turn();
            if (victim <= id && kvshm_sched_abort(sched, seqs[victim]) == KVSHM_OK)
                wanted[victim] = n_generated[victim];
        }
        preemptions += kvshm_sched_stats(sched)->preemptions;
        drain();
        assert_memory_equal(n_generated, wanted, sizeof(wanted));
        close_group(leader);
    }
    assert_true(preemptions > 100);
}

TEST(drafts_follow_each_decoded_token_as_far_as_the_output_goes)
{
    start((struct kvshm_pool_opts){.n_blocks = 64, .draft_tokens = 3}, 1, 0);
    SUBMIT(1, 10, 8);
    assert_string_equal(publish(), "1:10");
    finish_step();
    assert_string_equal(publish(), "1:4");
    finish_step();
    assert_int_equal(n_generated[1], 5);
    assert_string_equal(publish(), "1:3");
    finish_step();
    assert_int_equal(n_generated[1], 8);
    assert_int_equal(last_output[1].finish, KVSHM_FINISH_LENGTH);
    kvshm_sched_close(sched);
}

TEST(a_stop_token_among_the_drafts_drops_those_behind_it)
{
    const struct kvshm_output *outputs;
    uint32_t n_outputs;

    start((struct kvshm_pool_opts){.n_blocks = 64, .draft_tokens = 3}, 2, 0);
    SUBMIT(1, 10, 100, .stop_tokens = (const uint32_t[]){2}, .n_stop_tokens = 1);
    assert_string_equal(publish(), "1:10");
    assert_string_equal(publish(), "1:4");
    finish_step();
    assert_status(kvshm_sched_plan(sched), KVSHM_WAIT);
    assert_ok(kvshm_sched_commit(sched, (const uint32_t[]){1, 2, 3, 4}, 4, &outputs, &n_outputs));
    assert_int_equal(n_outputs, 2);
    assert_int_equal(outputs[1].finish, KVSHM_FINISH_STOP);
    assert_int_equal(free_blocks(leader), 63);
    kvshm_sched_close(sched);
}

TEST(a_forked_request_starts_where_its_parent_stands)
{
    start((struct kvshm_pool_opts){.n_blocks = 64}, 1, 0);

    kvshm_seq parent = SUBMIT(1, 40, 5);
    publish();
    finish_step();
    SUBMIT(2, 1, 1, .parent = parent, .parent_tokens = 40);
    assert_string_equal(publish(), "1:1 2:1");
    finish_step();
    assert_int_equal(last_output[2].prompt_tokens, 41);
    assert_int_equal(last_output[2].hit_tokens, 40);
    kvshm_sched_close(sched);
}

TEST(a_request_that_lacks_room_is_not_looked_up_again_in_each_decode_step)
{
    start((struct kvshm_pool_opts){.n_blocks = 9}, 1, 0);
    SUBMIT(1, 64, 20);
    SUBMIT(2, 100, 1);
    assert_string_equal(publish(), "1:64");
    assert_error_has("request 2: needs 7 blocks, 4 are free");
    for (finish_step(); !last_output[1].finish; finish_step()) {
        assert_string_equal(publish(), "1:1");
        assert_error_has("4 are free"); /* and not 3 or 2, as a new attempt would say */
    }
    assert_string_equal(publish(), "2:100");
    kvshm_sched_close(sched);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(prefill_is_chunked_and_shares_its_steps_with_decode),
        CASE(a_chunk_limit_lets_a_short_prompt_past_a_long_one),
        CASE(priority_goes_first_and_arrival_breaks_ties),
        CASE(the_least_urgent_is_preempted_and_its_first_hit_is_the_one_reported),
        CASE(one_shortage_takes_one_victim_while_its_blocks_are_in_flight),
        CASE(nobody_is_preempted_for_blocks_that_an_ending_request_will_release),
        CASE(a_requests_salt_reaches_its_keys),
        CASE(a_request_that_never_fits_is_refused_at_once_and_the_next_runs),
        CASE(a_stop_token_or_an_abort_drops_the_output_in_flight),
        CASE(a_request_whose_sequence_the_engine_frees_ends),
        CASE(a_freed_request_is_not_counted_as_preempted),
        CASE(a_request_that_the_engine_admits_or_commits_itself_still_ends),
        CASE(only_its_own_requests_can_be_aborted),
        CASE(the_engine_plans_its_own_sequences_in_the_same_steps),
        CASE(requests_outlive_a_cancelled_plan_and_a_discarded_step),
        CASE(under_pressure_every_request_ends_with_exactly_its_output),
        CASE(drafts_follow_each_decoded_token_as_far_as_the_output_goes),
        CASE(a_stop_token_among_the_drafts_drops_those_behind_it),
        CASE(a_forked_request_starts_where_its_parent_stands),
        CASE(a_request_that_lacks_room_is_not_looked_up_again_in_each_decode_step),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
