/* SPDX-License-Identifier: Apache-2.0 */
/* Who gets rows, blocks and tokens when there are too few, and who holds up whom. */
#include "tests/sched/engine.h"

/* How many more steps commit until the request has a token. */
static uint64_t steps_until_output(uint32_t id)
{
    uint64_t before = kvshm_leader_stats(leader)->committed;

    while (!n_generated[id])
        assert_true(turn());
    return kvshm_leader_stats(leader)->committed - before;
}

static void turn_until_output(uint32_t id, uint32_t n_tokens)
{
    while (n_generated[id] < n_tokens)
        assert_true(turn());
}

static uint64_t preemptions(void)
{
    return kvshm_sched_stats(sched)->preemptions;
}

static uint32_t n_later; /* how many more times request 1 gets no answer */

static uint32_t match_later(void *context, const struct kvshm_seq_info *seq, uint32_t local_tokens,
                            uint32_t *flags)
{
    (void)context;
    if (seq->request_id == 1 && n_later) {
        n_later--;
        *flags = KVSHM_MATCH_LATER;
    }
    return local_tokens;
}

static const struct kvshm_connector slow_connector = {sizeof(slow_connector), .match = match_later,
                                                      .begin = save_nothing, .end = end_nothing};

TEST(a_request_that_awaits_its_connector_holds_up_nobody)
{
    n_later = 100;
    start((struct kvshm_pool_opts){.n_blocks = 64, .connector = &slow_connector}, 1, 0);
    SUBMIT(1, 40, 1);
    SUBMIT(2, 40, 1);
    assert_int_equal(steps_until_output(2), 1);
    assert_int_equal(steps_until_output(1), 100);
    drain();
}

TEST(a_deferred_request_keeps_its_place_among_its_equals)
{
    n_later = 1;
    start((struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 1, .connector = &slow_connector}, 1,
          0);
    SUBMIT(1, 8, 1);
    SUBMIT(2, 8, 2);
    SUBMIT(3, 8, 1);
    assert_step("2:8");
    assert_step("2:1");
    assert_step("1:8");
    drain();
}

TEST(an_urgent_request_takes_the_row_of_the_least_urgent)
{
    for (uint32_t in_flight = 1; in_flight <= 3; in_flight++) {
        start((struct kvshm_pool_opts){.n_blocks = 128, .max_seqs = 2}, in_flight, 0);
        SUBMIT(1, 8, 500, .priority = 9);
        SUBMIT(2, 8, 500, .priority = 9);
        turn_until_output(2, 5);
        SUBMIT(3, 8, 1);
        assert_int_equal(steps_until_output(3), in_flight);
        assert_int_equal(preemptions(), 1);
        turn_until_output(1, 500);
        assert_true(n_generated[2] < 500);
        drain();
        close_group(leader);
    }
}

TEST(a_burst_of_urgent_requests_is_admitted_in_one_step)
{
    start((struct kvshm_pool_opts){.n_blocks = 1024, .max_seqs = 64}, 2, 0);
    for (uint32_t id = 0; id < 64; id++)
        SUBMIT(id, 8, 100, .priority = 9);
    turn_until_output(63, 5);
    for (uint32_t id = 64; id < 104; id++)
        SUBMIT(id, 8, 10);
    assert_int_equal(steps_until_output(103), 2);
    assert_int_equal(preemptions(), 40);
    drain();
}

TEST(an_urgent_request_takes_only_the_blocks_that_it_needs)
{
    start((struct kvshm_pool_opts){.n_blocks = 17}, 2, 0);
    for (uint32_t id = 1; id <= 4; id++)
        SUBMIT(id, 49, 14, .priority = 9);
    turn_until_output(4, 2);
    SUBMIT(5, 100, 1);
    assert_int_equal(steps_until_output(5), 2);
    assert_int_equal(preemptions(), 2);
    drain();
}

TEST(nobody_is_preempted_for_a_request_that_would_still_not_fit)
{
    start((struct kvshm_pool_opts){.n_blocks = 11}, 1, 0);
    SUBMIT(1, 100, 5);
    SUBMIT(2, 20, 12, .priority = 9);
    assert_step("1:100 2:20");
    SUBMIT(3, 140, 1);
    SUBMIT(4, 1, 1, .priority = 9);
    for (int i = 0; i < 4; i++)
        assert_step("1:1 2:1");
    assert_int_equal(preemptions(), 0);
    assert_step("3:140");
    drain();
}

TEST(a_victim_is_not_counted_on_for_blocks_that_others_share_or_for_its_row_alone)
{
    static const uint32_t shared[65] = {99};

    for (uint32_t n_rows = 3; n_rows <= 4; n_rows++) {
        start((struct kvshm_pool_opts){.n_blocks = 11, .max_seqs = n_rows}, 1, 0);
        for (uint32_t id = 1; id <= 3; id++)
            SUBMIT(id, 65, 10, .tokens = shared, .priority = id == 1 ? 0 : 9);
        assert_step("1:65 2:1 3:1");
        SUBMIT(4, 96, 1);
        assert_step("1:1 2:1 3:1");
        assert_int_equal(preemptions(), 0);
        drain();
        close_group(leader);
    }
}

TEST(the_watermark_does_not_protect_the_last_victim)
{
    start((struct kvshm_pool_opts){.n_blocks = 101, .max_seq_tokens = 1600, .watermark = 0.1}, 2,
          0);
    SUBMIT(1, 8, 300, .priority = 9);
    turn_until_output(1, 2);
    SUBMIT(2, 93 * 16, 1);
    assert_int_equal(steps_until_output(2), 2);
    drain();
}

TEST(a_request_that_runs_alone_waits_for_the_engines_blocks)
{
    start((struct kvshm_pool_opts){.flags = KVSHM_POOL_OVERCOMMIT,
                                   .n_blocks = 9,
                                   .max_seq_tokens = 128},
          1, 16);

    kvshm_seq held = SUBMIT(1, 80, 1, .flags = KVSHM_REQUEST_HOLD);
    turn_until_output(1, 1);
    SUBMIT(2, 100, 1);
    for (int turns = 0; turn(); turns++)
        assert_true(turns < 100);
    assert_int_equal(preemptions(), 0);
    assert_ok(kvshm_seq_free(leader, held));
    drain();
}

TEST(a_slow_save_holds_up_neither_a_decode_nor_a_deferred_request)
{
    const struct kvshm_connector connector = {sizeof(connector), .match = match_later,
                                              .begin = save_all, .end = end_nothing};

    n_later = 3;
    start((struct kvshm_pool_opts){.n_blocks = 9, .max_seq_tokens = 128, .connector = &connector},
          2, 0);
    SUBMIT(2, 65, 1);
    turn_until_output(2, 1);
    SUBMIT(1, 8, 8, .priority = 9);
    turn_until_output(1, 1);
    SUBMIT(3, 100, 1); /* fits once the save has ended */
    turn_until_output(1, 8);
    assert_int_equal(kvshm_leader_stats(leader)->open_transfers, 1);
    kvshm_sched_close(sched);
}

TEST(an_equal_never_preempts_to_be_admitted)
{
    start((struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 1}, 2, 0);
    SUBMIT(1, 8, 50);
    SUBMIT(2, 8, 1);
    turn_until_output(2, 1);
    assert_int_equal(n_generated[1], 50);
    assert_int_equal(preemptions(), 0);
    drain();
}

TEST(an_urgent_prompt_gets_its_tokens_before_a_running_prefill)
{
    start(
        (struct kvshm_pool_opts){.n_blocks = 2048, .max_seq_tokens = 32768, .max_step_tokens = 256},
        2, 0);
    SUBMIT(1, 25600, 1, .priority = 9);
    assert_string_equal(publish(), "1:256");
    SUBMIT(2, 16, 1);
    assert_string_equal(publish(), "2:16 1:240");
    assert_int_equal(steps_until_output(2), 2);
    drain();
}

TEST(chunked_prompts_are_admitted_only_if_all_of_them_fit)
{
    uint32_t n_computed = 0;

    start((struct kvshm_pool_opts){.n_blocks = 100, .max_step_tokens = 512}, 1, 64);
    for (uint32_t id = 0; id < 8; id++)
        SUBMIT(id, 1000, 1);
    while (!n_generated[7]) {
        const struct kvshm_batch *batch = kvshm_plan_batch(leader);

        publish();
        n_computed += batch->n_tokens;
        finish_step();
    }
    assert_int_equal(n_computed, 8000);
    assert_int_equal(preemptions(), 0);
    drain();
}

TEST(an_urgent_request_takes_the_blocks_that_a_prefill_has_reserved)
{
    start((struct kvshm_pool_opts){.n_blocks = 100, .max_step_tokens = 512}, 1, 64);
    SUBMIT(1, 1000, 1, .priority = 9);
    assert_step("1:64");
    SUBMIT(2, 1000, 1);
    assert_step("2:64");
    drain();
}

static uint64_t n_looks;

__typeof__(kvshm_seq_get) __real_kvshm_seq_get;

enum kvshm_status __wrap_kvshm_seq_get(const struct kvshm_leader *asked, kvshm_seq seq,
                                       const struct kvshm_seq_info **info)
{
    n_looks++;
    return __real_kvshm_seq_get(asked, seq, info);
}

TEST(a_plan_that_runs_out_of_blocks_looks_at_each_request_a_few_times)
{
    enum {
        N = 2560
    };
    static const uint32_t tokens[N];
    const struct kvshm_output *outputs;
    uint32_t n_outputs;

    start(
        (struct kvshm_pool_opts){
            .n_blocks = N + 1, .max_seqs = N, .max_seq_tokens = 64, .max_step_tokens = 16 * N},
        1, 0);
    for (uint32_t id = 0; id < N; id++)
        SUBMIT(id, 16, 20);
    assert_ok(kvshm_sched_plan(sched));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_sched_commit(sched, tokens, N, &outputs, &n_outputs));
    n_looks = 0;
    assert_ok(kvshm_sched_plan(sched));
    assert_int_equal(preemptions(), N / 2);
    assert_in_range(n_looks, 1, 3 * N);
    kvshm_sched_close(sched);
}

TEST(an_idle_scheduler_publishes_one_empty_step_and_then_waits)
{
    start((struct kvshm_pool_opts){.n_blocks = 64}, 2, 0);
    for (uint32_t id = 1; id <= 2; id++) {
        assert_step("");
        assert_status(kvshm_sched_plan(sched), KVSHM_WAIT);
        assert_error_has("there is no request");
        SUBMIT(id, 8, 1);
        publish();
        finish_step();
    }
    drain();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_request_that_awaits_its_connector_holds_up_nobody),
        CASE(a_deferred_request_keeps_its_place_among_its_equals),
        CASE(an_urgent_request_takes_the_row_of_the_least_urgent),
        CASE(a_burst_of_urgent_requests_is_admitted_in_one_step),
        CASE(an_urgent_request_takes_only_the_blocks_that_it_needs),
        CASE(nobody_is_preempted_for_a_request_that_would_still_not_fit),
        CASE(a_victim_is_not_counted_on_for_blocks_that_others_share_or_for_its_row_alone),
        CASE(the_watermark_does_not_protect_the_last_victim),
        CASE(a_request_that_runs_alone_waits_for_the_engines_blocks),
        CASE(a_slow_save_holds_up_neither_a_decode_nor_a_deferred_request),
        CASE(an_equal_never_preempts_to_be_admitted),
        CASE(an_urgent_prompt_gets_its_tokens_before_a_running_prefill),
        CASE(chunked_prompts_are_admitted_only_if_all_of_them_fit),
        CASE(an_urgent_request_takes_the_blocks_that_a_prefill_has_reserved),
        CASE(a_plan_that_runs_out_of_blocks_looks_at_each_request_a_few_times),
        CASE(an_idle_scheduler_publishes_one_empty_step_and_then_waits),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
