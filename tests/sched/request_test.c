/* SPDX-License-Identifier: Apache-2.0 */
/* What a request can ask for besides its tokens, and what is left of it when it has finished. */
#include "tests/sched/engine.h"

#define STOP_AT_ONCE .stop_tokens = (const uint32_t[]){SAMPLED}, .n_stop_tokens = 1

static uint32_t hit_of(uint32_t id, uint32_t n_tokens)
{
    uint32_t hit_tokens;
    kvshm_seq seq = SUBMIT(id, n_tokens, 1);

    assert_ok(kvshm_seq_lookup(leader, seq, &hit_tokens, NULL));
    assert_ok(kvshm_sched_abort(sched, seq));
    return hit_tokens;
}

/* Serve prompts that together are larger than a pool of 16 blocks. */
static void churn(void)
{
    for (uint32_t id = 100; id < 108; id++)
        SUBMIT(id, 64, 1);
    while (turn())
        continue;
}

TEST(a_finished_requests_handle_lasts_until_the_next_commit)
{
    const struct kvshm_seq_info *info;
    uint32_t n_blocks;

    start((struct kvshm_pool_opts){.n_blocks = 17, .max_seqs = 1, .eviction = "lru"}, 1, 0);

    kvshm_seq seq = SUBMIT(1, 64, 9, STOP_AT_ONCE);
    assert_step("1:64");
    assert_int_equal(free_blocks(leader), 16);
    assert_status(kvshm_sched_abort(sched, seq), KVSHM_STALE);
    assert_string_equal(publish(), "");
    assert_ok(kvshm_seq_retain(leader, seq, NULL, &n_blocks));
    assert_int_equal(n_blocks, 4);
    finish_step();
    assert_status(kvshm_seq_get(leader, seq, &info), KVSHM_STALE);
    churn();
    assert_int_equal(hit_of(1, 65), 64);
    drain();
}

TEST(a_parent_that_stops_at_its_first_token_can_be_forked)
{
    start((struct kvshm_pool_opts){.n_blocks = 64}, 2, 0);

    kvshm_seq parent = SUBMIT(1, 40, 9, STOP_AT_ONCE);
    while (!n_generated[1])
        turn();
    SUBMIT(2, 0, 3, .parent = parent, .parent_tokens = 40);
    drain();
    assert_int_equal(n_generated[2], 3);
    assert_int_equal(last_output[2].hit_tokens, 32);
}

TEST(a_request_can_ask_for_retention_at_its_end)
{
    struct kvshm_retain_opts retain = {sizeof(retain), .n_tokens = 32};

    start(
        (struct kvshm_pool_opts){
            .n_blocks = 17, .max_seqs = 1, .eviction = "lru", .max_pinned_blocks = 2},
        2, 0);
    SUBMIT(1, 64, 2, .retain = &retain);
    SUBMIT(2, 64, 2);
    retain = (struct kvshm_retain_opts){sizeof(retain), .flags = KVSHM_RETAIN_PIN};
    SUBMIT(3, 64, 2, .retain = &retain); /* more than may be pinned */
    churn();
    assert_int_equal(hit_of(1, 65), 32);
    assert_int_equal(hit_of(2, 65), 0);
    assert_int_equal(hit_of(3, 65), 64);
    drain();
}

TEST(bad_options_are_refused_at_once_and_leave_nothing)
{
    static const uint32_t prompt[8];
    const struct kvshm_retain_opts retain = {sizeof(retain), .level = 99};
    const struct {
        struct kvshm_request_opts opts;
        enum kvshm_status status;
        const char *text;
    } cases[] = {
        {{.retain = &retain, .n_samples = 3}, KVSHM_INVALID, "level is 99"},
        {{.n_samples = KVSHM_MAX_SAMPLES + 1}, KVSHM_INVALID, "n_samples is 1025"},
        {{.external_tokens = 9}, KVSHM_INVALID, "external_tokens is 9"},
        {{.data_bytes = 1}, KVSHM_INVALID, "data are at NULL"},
        {{.data = prompt, .data_bytes = (1 << 20) + 1}, KVSHM_TOO_LARGE, "payload_bytes is"},
        {{.flags = 0x400}, KVSHM_INVALID, "unknown flags 0x400"},
    };

    start((struct kvshm_pool_opts){.n_blocks = 64}, 1, 0);
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct kvshm_request_opts opts = cases[i].opts;

        opts.size = sizeof(opts);
        opts.tokens = prompt;
        opts.n_tokens = COUNT(prompt);
        assert_status(kvshm_sched_submit(sched, &opts, NULL), cases[i].status);
        assert_error_has(cases[i].text);
    }
    assert_step("");
    drain();
}

TEST(samples_compute_their_prompt_once_even_without_caching)
{
    start((struct kvshm_pool_opts){.flags = KVSHM_POOL_NO_CACHING,
                                   .n_blocks = 64,
                                   .max_step_tokens = 64},
          1, 0);
    SUBMIT(1, 100, 2, .n_samples = 3);
    assert_int_equal(kvshm_sched_stats(sched)->n_waiting, 3);
    assert_step("1:64");
    assert_step("1:36");
    assert_step("1:1 2:1 3:1");
    assert_step("2:1 3:1");
    for (uint32_t id = 1; id <= 3; id++) {
        assert_int_equal(last_output[id].sample, id - 1);
        assert_int_equal(last_output[id].prompt_tokens, 100);
        assert_int_equal(n_generated[id], 2);
    }
    drain();
}

TEST(samples_outlive_each_other_in_any_order)
{
    start((struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 2}, 2, 0);
    SUBMIT(1, 40, 3, .n_samples = 5);
    assert_ok(kvshm_sched_abort(sched, submitted[2]));
    assert_ok(kvshm_sched_abort(sched, submitted[0]));
    SUBMIT(6, 40, 3, .n_samples = 3, STOP_AT_ONCE);
    drain();
    assert_memory_equal(n_generated, ((uint32_t[]){0, 0, 3, 0, 3, 3, 1, 1, 1}),
                        9 * sizeof(uint32_t));
}

TEST(samples_go_on_when_the_engine_commits_or_admits_one_itself)
{
    start((struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 2}, 1, 0);
    SUBMIT(1, 8, 3, .n_samples = 2);
    assert_ok(kvshm_sched_plan(sched));
    run_step(leader, NULL);
    assert_step("1:1 2:1");
    while (turn())
        continue;
    SUBMIT(3, 8, 3, .n_samples = 3);
    admit(leader, submitted[1]);
    admit(leader, submitted[2]);
    run_step(leader, NULL);
    drain();
    assert_int_equal(n_generated[3], 3);
}

TEST(closing_frees_samples_that_wait_for_their_prompt)
{
    const struct kvshm_seq_info *info;

    start((struct kvshm_pool_opts){.n_blocks = 64, .max_step_tokens = 16}, 1, 0);
    SUBMIT(1, 40, 3, .n_samples = 3);
    assert_step("1:16");
    kvshm_sched_close(sched);
    for (int sample = 0; sample < 3; sample++)
        assert_status(kvshm_seq_get(leader, submitted[sample], &info), KVSHM_STALE);
}

TEST(an_output_names_its_place_among_the_steps_tokens)
{
    const uint32_t tokens[] = {10, KVSHM_NO_TOKEN, KVSHM_NO_TOKEN, 13, 14, KVSHM_NO_TOKEN, 16, 17};
    const struct kvshm_output *outputs;
    uint32_t n_outputs;

    start((struct kvshm_pool_opts){.n_blocks = 64, .draft_tokens = 2}, 1, 20);
    SUBMIT(1, 8, 9);
    SUBMIT(2, 8, 9);
    assert_step("1:8 2:8");
    SUBMIT(3, 40, 9);
    SUBMIT(4, 8, 9);
    assert_string_equal(publish(), "1:3 2:3 3:20 4:8");
    assert_ok(kvshm_sched_commit(sched, tokens, COUNT(tokens), &outputs, &n_outputs));
    assert_int_equal(n_outputs, 4);
    for (uint32_t i = 0; i < n_outputs; i++) {
        assert_int_equal(outputs[i].index, ((uint32_t[]){0, 3, 4, 7})[i]);
        assert_int_equal(outputs[i].token, tokens[outputs[i].index]);
    }
    kvshm_sched_close(sched);
}

TEST(a_request_with_a_grammar_is_planned_only_once_its_last_token_is_known)
{
    start((struct kvshm_pool_opts){.n_blocks = 64, .max_step_tokens = 16}, 2, 0);
    SUBMIT(1, 4, 9);
    SUBMIT(2, 20, 9, .flags = KVSHM_REQUEST_NO_AHEAD);
    assert_string_equal(publish(), "1:4 2:12");
    assert_string_equal(publish(), "1:1 2:8");
    for (int i = 0; i < 3; i++) {
        finish_step();
        assert_string_equal(publish(), "1:1");
        finish_step();
        assert_string_equal(publish(), "1:1 2:1");
    }
    drain();
}

TEST(external_tokens_count_until_a_preemption)
{
    start((struct kvshm_pool_opts){.flags = KVSHM_POOL_NO_CACHING, .n_blocks = 64}, 1, 0);

    kvshm_seq seq = SUBMIT(1, 100, 3, .external_tokens = 96);
    assert_ok(kvshm_sched_plan(sched));
    assert_ok(kvshm_plan_cancel(leader));
    assert_step("1:4");
    assert_int_equal(last_output[1].hit_tokens, 96);
    assert_ok(kvshm_seq_preempt(leader, seq));
    assert_step("1:101");
    drain();
}

TEST(a_held_prefill_keeps_its_blocks_until_the_engine_frees_it)
{
    start((struct kvshm_pool_opts){.n_blocks = 5, .max_seq_tokens = 64}, 2, 0);

    kvshm_seq held = SUBMIT(1, 40, 9, .flags = KVSHM_REQUEST_HOLD, .priority = 9, STOP_AT_ONCE);
    assert_string_equal(publish(), "1:40");
    SUBMIT(2, 40, 1);
    while (turn())
        continue;
    assert_error_has("until the engine frees");
    assert_int_equal(last_output[1].finish, KVSHM_FINISH_STOP);
    assert_int_equal(info_of(leader, held)->committed_tokens, 40);
    assert_row(leader, held, 0, 1, 2, 3);
    assert_ok(kvshm_seq_free(leader, held));
    drain();
    assert_int_equal(n_generated[2], 1);
}

TEST(a_request_whose_sequence_the_engine_finishes_ends)
{
    start((struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 1}, 2, 0);

    kvshm_seq running = SUBMIT(1, 8, 9);
    assert_ok(kvshm_seq_finish(leader, SUBMIT(2, 8, 9)));
    SUBMIT(3, 8, 9);
    publish();
    assert_ok(kvshm_seq_finish(leader, running));
    drain();
    assert_ok(kvshm_seq_free(leader, running));
    assert_memory_equal(n_generated, ((uint32_t[]){0, 0, 0, 9}), 4 * sizeof(uint32_t));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_finished_requests_handle_lasts_until_the_next_commit),
        CASE(a_parent_that_stops_at_its_first_token_can_be_forked),
        CASE(a_request_can_ask_for_retention_at_its_end),
        CASE(bad_options_are_refused_at_once_and_leave_nothing),
        CASE(samples_compute_their_prompt_once_even_without_caching),
        CASE(samples_outlive_each_other_in_any_order),
        CASE(samples_go_on_when_the_engine_commits_or_admits_one_itself),
        CASE(closing_frees_samples_that_wait_for_their_prompt),
        CASE(an_output_names_its_place_among_the_steps_tokens),
        CASE(a_request_with_a_grammar_is_planned_only_once_its_last_token_is_known),
        CASE(external_tokens_count_until_a_preemption),
        CASE(a_held_prefill_keeps_its_blocks_until_the_engine_frees_it),
        CASE(a_request_whose_sequence_the_engine_finishes_ends),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
