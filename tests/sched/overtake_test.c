/* SPDX-License-Identifier: Apache-2.0 */
/* Cache-aware admission. */
#include "tests/sched/engine.h"

static uint32_t text[256];

/* The first `n_cached` tokens of `text` are cached. */
static void start_with(struct kvshm_pool_opts pool, uint64_t max_overtakes, uint32_t n_cached)
{
    const struct kvshm_sched_opts opts = {sizeof(opts), .max_overtakes = max_overtakes};

    start(pool, 1, 0);
    kvshm_sched_close(sched);
    assert_ok(kvshm_sched_create(leader, &opts, &sched));
    for (uint32_t i = 0; i < COUNT(text); i++)
        text[i] = 1000 + i;
    if (n_cached)
        cache_prompt(leader, 1000, n_cached);
}

TEST(the_longest_hit_goes_first_and_equals_go_by_arrival)
{
    start_with((struct kvshm_pool_opts){.n_blocks = 64}, 100, 64);
    SUBMIT(1, 20, 1);
    SUBMIT(2, 20, 1);
    SUBMIT(3, 33, 1, .tokens = text);
    SUBMIT(4, 65, 1, .tokens = text);
    assert_step("4:1 3:1 1:20 2:20");
    assert_int_equal(kvshm_sched_stats(sched)->overtakes, 2);
    drain();
}

TEST(by_default_nobody_overtakes)
{
    start_with((struct kvshm_pool_opts){.n_blocks = 64}, 0, 64);
    SUBMIT(1, 20, 1);
    SUBMIT(2, 65, 1, .tokens = text);
    assert_step("1:20 2:1");
    drain();
}

TEST(a_prefix_that_is_being_computed_counts)
{
    start_with((struct kvshm_pool_opts){.n_blocks = 64}, 100, 0);
    SUBMIT(1, 64, 1, .tokens = text);
    SUBMIT(2, 20, 1);
    SUBMIT(3, 70, 1, .tokens = text);
    assert_step("1:64 3:6 2:20");
    drain();
}

TEST(nobody_is_overtaken_more_often_than_the_bound)
{
    start_with((struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 1}, 3, 64);
    SUBMIT(1, 20, 1);
    for (uint32_t id = 2; id < 10; id++)
        SUBMIT(id, 65, 1, .tokens = text);
    while (!n_generated[1])
        assert_true(turn());
    assert_int_equal(kvshm_sched_stats(sched)->overtakes, 3);
    assert_int_equal(kvshm_sched_stats(sched)->n_waiting, 5);
    drain();
}

TEST(a_hit_never_beats_a_priority)
{
    start_with((struct kvshm_pool_opts){.n_blocks = 64}, 100, 64);
    SUBMIT(1, 65, 1, .tokens = text, .priority = 1);
    SUBMIT(2, 20, 1);
    assert_step("2:20 1:1");
    drain();
}

TEST(nobody_overtakes_a_request_that_was_preempted)
{
    start_with((struct kvshm_pool_opts){.n_blocks = 64}, 100, 64);

    kvshm_seq first = SUBMIT(1, 10, 5);
    assert_step("1:10");
    assert_ok(kvshm_seq_preempt(leader, first));
    SUBMIT(2, 65, 1, .tokens = text);
    assert_step("1:11 2:1");
    drain();
}

TEST(an_overtaker_that_is_preempted_resumes_before_those_that_it_overtook)
{
    start_with((struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 1}, 1, 64);
    SUBMIT(1, 20, 1);

    kvshm_seq overtaker = SUBMIT(2, 65, 5, .tokens = text);
    assert_step("2:1");
    assert_ok(kvshm_seq_preempt(leader, overtaker));
    assert_step("2:2");
    drain();
}

/* Full attention has 96 tokens of the first forty, but their state is at 64. */
TEST(a_shared_prefix_that_lacks_its_state_hides_no_longer_hit)
{
    struct kvshm_leader *own = OPEN(GROUPS(GROUP("full"), GROUP("mamba", .block_tokens = 64)));
    uint32_t tokens[120] = {0};
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = COUNT(tokens)};
    kvshm_seq seqs[41];
    uint32_t index;

    cache_prompt(own, 0, 120);
    cache_prompt(own, 1000, 200);
    for (uint32_t i = 0; i < 96; i++)
        tokens[i] = i;
    for (uint32_t i = 0; i < 40; i++)
        assert_ok(kvshm_seq_create(own, &opts, &seqs[i]));
    seqs[40] = new_seq(own, 1000, 200);
    assert_ok(kvshm_seq_find_longest_hit(own, seqs, COUNT(seqs), &index));
    assert_int_equal(index, 40);
}

TEST(a_favourite_that_does_not_fit_holds_up_nobody)
{
    start_with((struct kvshm_pool_opts){.n_blocks = 20}, 100, 32);

    SUBMIT(3, 150, 10);
    assert_step("3:150");
    SUBMIT(1, 20, 1);
    SUBMIT(2, 200, 1, .tokens = text);
    assert_step("3:1 1:20");
    drain();
}

TEST(the_longest_hit_is_found_among_stale_and_running_sequences_and_with_a_drafter)
{
    for (uint32_t drops = 0; drops < 2; drops++) {
        struct kvshm_leader *own =
            OPEN(.flags = drops ? KVSHM_POOL_DROP_LAST : 0, .peek_tokens = drops);
        uint32_t index;

        cache_prompt(own, 0, 160);

        const kvshm_seq seqs[] = {new_seq(own, 0, 200), new_seq(own, 0, 200), new_seq(own, 7, 200),
                                  new_seq(own, 0, 97),  new_seq(own, 0, 113), new_seq(own, 0, 120)};
        assert_ok(kvshm_seq_free(own, seqs[0]));
        admit(own, seqs[1]);
        assert_ok(kvshm_seq_find_longest_hit(own, seqs, COUNT(seqs), &index));
        assert_int_equal(index, 4);
        assert_ok(kvshm_seq_find_longest_hit(own, seqs, 3, &index));
        assert_int_equal(index, 0);
        assert_status(kvshm_seq_find_longest_hit(own, seqs, 0, &index), KVSHM_INVALID);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(the_longest_hit_goes_first_and_equals_go_by_arrival),
        CASE(by_default_nobody_overtakes),
        CASE(a_prefix_that_is_being_computed_counts),
        CASE(nobody_is_overtaken_more_often_than_the_bound),
        CASE(a_hit_never_beats_a_priority),
        CASE(nobody_overtakes_a_request_that_was_preempted),
        CASE(an_overtaker_that_is_preempted_resumes_before_those_that_it_overtook),
        CASE(a_shared_prefix_that_lacks_its_state_hides_no_longer_hit),
        CASE(a_favourite_that_does_not_fit_holds_up_nobody),
        CASE(the_longest_hit_is_found_among_stale_and_running_sequences_and_with_a_drafter),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
