/* SPDX-License-Identifier: Apache-2.0 */
/* Where windows and states are cached by default, so that later requests can resume there. */
#include "src/leader/leader.h"
#include "tests/support/support.h"

#define WINDOW GROUP("window", .span_tokens = 128)
#define STATES GROUP("mamba", .block_tokens = 512)

#define ROOMY(...) OPEN(.n_blocks = 2048, .max_seq_tokens = 8192, __VA_ARGS__)

/* The tokens count up from `first`, and so does the answer. */
static void converse(struct kvshm_leader *leader, uint32_t first, uint32_t n_prompt,
                     uint32_t n_output)
{
    kvshm_seq seq = new_seq(leader, first, n_prompt);

    prefill(leader, seq);
    while (info_of(leader, seq)->n_tokens < n_prompt + n_output) {
        assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
        run_step(leader, NULL);
    }
    assert_ok(kvshm_seq_free(leader, seq));
    assert_ok(kvshm_leader_audit(leader));
}

/* The hit of a prompt that has the first n_same tokens of that text, and 30 others. */
static uint32_t hit_after(struct kvshm_leader *leader, uint32_t n_same)
{
    static uint32_t tokens[8192];
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = n_same + 30};
    uint32_t hit;
    kvshm_seq seq;

    for (uint32_t i = 0; i < opts.n_tokens; i++)
        tokens[i] = i < n_same ? i : 7;
    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    assert_ok(kvshm_seq_lookup(leader, seq, &hit, NULL));
    assert_ok(kvshm_seq_free(leader, seq));
    return hit;
}

static void evict_spares(struct kvshm_leader *leader)
{
    struct kvs_pool *pool = &leader->cache.pool;
    static int32_t ids[2048];
    uint32_t n = 0;

    while (pool->lanes[KVS_LANE_EMPTY].first || pool->lanes[KVS_LANE_SPARE].first)
        assert_ok(kvs_pool_take(pool, 1, &ids[n++]));
    assert_ok(kvs_pool_release(pool, ids, n));
}

static uint32_t hit_of_second(struct kvshm_leader *leader, uint32_t n_prompt, uint32_t n_output,
                              uint32_t n_same)
{
    converse(leader, 0, n_prompt, n_output);
    evict_spares(leader);

    uint32_t hit = hit_after(leader, n_same);
    close_group(leader);
    return hit;
}

TEST(a_prompt_that_parts_shortly_before_the_end_of_another_hits)
{
    assert_int_equal(hit_of_second(ROOMY(GROUPS(GROUP("full"), WINDOW)), 2050, 1, 2046), 2032);
    assert_int_equal(hit_of_second(ROOMY(GROUPS(GROUP("full"), STATES)), 2050, 1, 2046), 1536);
    assert_int_equal(hit_of_second(ROOMY(GROUPS(GROUP("full"), WINDOW, STATES)), 2050, 1, 2046),
                     1536);
    assert_int_equal(hit_of_second(ROOMY(GROUPS(GROUP("full"), WINDOW)), 5000, 1, 4500), 4496);
}

TEST(the_next_turn_hits_to_the_end_of_the_answer)
{
    assert_int_equal(hit_of_second(ROOMY(GROUPS(GROUP("full"), WINDOW)), 1000, 2000, 3000), 2992);
    assert_int_equal(hit_of_second(ROOMY(GROUPS(GROUP("full"), STATES)), 1000, 2000, 3000), 2560);
    assert_int_equal(hit_of_second(ROOMY(GROUPS(GROUP("full"), WINDOW, STATES)), 1000, 2000, 3000),
                     2560);
}

/* Full attention alone shows what there is to hit. */
TEST(so_it_does_wherever_the_answer_ends_with_any_window_and_a_drafter)
{
    for (uint32_t n_output = 200; n_output < 264; n_output++) {
        for (uint32_t variant = 0; variant < 6; variant++) {
            uint32_t flags = variant % 2 ? KVSHM_POOL_DROP_LAST : 0;
            uint32_t span = variant < 2 ? 32 : 41;
            uint32_t block = variant < 4 ? 16 : 64;
            uint32_t best = hit_of_second(
                OPEN(.flags = flags, .peek_tokens = variant % 2, .block_tokens = block), 20,
                n_output, 20 + n_output);
            struct kvshm_leader *leader = OPEN(.flags = flags, .peek_tokens = variant % 2,
                                               GROUPS(GROUP("full", .block_tokens = block),
                                                      GROUP("window", .span_tokens = span)));

            assert_in_range(hit_of_second(leader, 20, n_output, 20 + n_output),
                            variant == 5 ? best - block : best, best);
        }
    }
}

TEST(a_long_answer_leaves_one_state_that_is_not_spare)
{
    struct kvshm_leader *leader = OPEN(GROUPS(GROUP("full"), GROUP("mamba")));

    converse(leader, 0, 10, 800);
    assert_int_equal(hit_after(leader, 400), 400);
    evict_spares(leader);
    assert_int_equal(kvshm_leader_stats(leader)->cached_blocks, 800 / 16 + 1);
    assert_int_equal(hit_after(leader, 810), 800);
    converse(leader, 0, 10, 800);
    evict_spares(leader);
    assert_int_equal(kvshm_leader_stats(leader)->cached_blocks, 2 * (800 / 16 + 1));
}

TEST(spare_windows_serve_any_prefix_and_give_way_first)
{
    struct kvshm_leader *leader = ROOMY(GROUPS(GROUP("full"), WINDOW));

    cache_prompt(leader, 50000, 100);
    cache_prompt(leader, 0, 4000);
    assert_int_equal(hit_after(leader, 1000), 992);
    evict_spares(leader);
    assert_int_equal(hit_after(leader, 1000), 0);
    assert_int_equal(hit_after(leader, 4000), 4000);
    assert_int_equal(probe(leader, 50000, 100), 96);
}

TEST(a_spare_window_that_was_hit_is_spare_no_more)
{
    static uint32_t tokens[3000];
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = COUNT(tokens)};

    for (uint32_t i = 0; i < 1000; i++)
        tokens[i] = i;
    for (uint32_t drops = 0; drops < 2; drops++) {
        struct kvshm_leader *leader = ROOMY(.flags = drops ? KVSHM_POOL_DROP_LAST : 0,
                                            .peek_tokens = drops, GROUPS(GROUP("full"), WINDOW));
        kvshm_seq seq;

        cache_prompt(leader, 0, 4000);
        assert_ok(kvshm_seq_create(leader, &opts, &seq));
        assert_int_equal(prefill(leader, seq), 992 - 16 * drops);
        assert_ok(kvshm_seq_free(leader, seq));
        evict_spares(leader);
        assert_int_equal(hit_after(leader, 1000), 992 - 16 * drops);
    }
}

TEST(a_pool_that_just_fits_under_lru_fits_by_default_and_still_keeps_an_answers_end)
{
    struct kvshm_pool_opts pool = {.n_blocks = 64 + 11,
                                   .max_step_tokens = 16,
                                   .eviction = "lru",
                                   GROUPS(GROUP("full"), WINDOW)};

    assert_in_range(kvshm_leader_pool(open_alone(pool))->max_seq_tokens, 1, 1023);
    pool.n_blocks++;
    assert_int_equal(kvshm_leader_pool(open_alone(pool))->max_seq_tokens, 1024);
    pool.eviction = NULL;

    struct kvshm_leader *leader = open_alone(pool);
    assert_int_equal(kvshm_leader_pool(leader)->max_seq_tokens, 1024);
    assert_int_equal(hit_of_second(leader, 20, 300, 320), 304);
}

TEST(a_preempted_sequence_resumes_from_its_last_window)
{
    struct kvshm_leader *leader = OPEN(GROUPS(GROUP("full"), WINDOW));
    kvshm_seq seq = new_seq(leader, 0, 100);

    prefill(leader, seq);
    for (int i = 0; i < 500; i++) {
        assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
        run_step(leader, NULL);
    }
    assert_ok(kvshm_seq_preempt(leader, seq));
    assert_int_equal(admit(leader, seq), 592);
}

/* Its full blocks are held all that time, and would be useless without the window. */
TEST(the_window_of_a_prompt_outlasts_other_traffic_while_its_answer_runs)
{
    struct kvshm_leader *leader = OPEN(GROUPS(GROUP("full"), WINDOW));
    kvshm_seq seq = new_seq(leader, 0, 500);

    prefill(leader, seq);
    for (uint32_t i = 0; i < 400; i++) {
        assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
        run_step(leader, NULL);
        cache_prompt(leader, 1000 * (i + 1), 100);
    }
    assert_ok(kvshm_seq_free(leader, seq));
    assert_int_equal(hit_after(leader, 500), 496);
}

TEST(an_answer_is_evicted_before_its_prompt)
{
    struct kvshm_leader *leader = ROOMY(GROUPS(GROUP("full"), WINDOW));
    int32_t id;

    converse(leader, 0, 2050, 1200);
    evict_spares(leader);

    uint32_t n_empty = kvshm_leader_stats(leader)->empty_blocks;
    for (uint32_t i = 0; i < n_empty + 64; i++)
        assert_ok(kvs_pool_take(&leader->cache.pool, 1, &id));
    assert_int_equal(hit_after(leader, 2050), 2048);
}

TEST(lru_keeps_only_what_vllm_keeps)
{
    assert_int_equal(
        hit_of_second(ROOMY(.eviction = "lru", GROUPS(GROUP("full"), WINDOW)), 2050, 1, 2046), 0);
    assert_int_equal(
        hit_of_second(ROOMY(.eviction = "lru", GROUPS(GROUP("full"), WINDOW)), 1000, 2000, 3000),
        992);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_prompt_that_parts_shortly_before_the_end_of_another_hits),
        CASE(the_next_turn_hits_to_the_end_of_the_answer),
        CASE(so_it_does_wherever_the_answer_ends_with_any_window_and_a_drafter),
        CASE(a_long_answer_leaves_one_state_that_is_not_spare),
        CASE(spare_windows_serve_any_prefix_and_give_way_first),
        CASE(a_spare_window_that_was_hit_is_spare_no_more),
        CASE(a_pool_that_just_fits_under_lru_fits_by_default_and_still_keeps_an_answers_end),
        CASE(a_preempted_sequence_resumes_from_its_last_window),
        CASE(the_window_of_a_prompt_outlasts_other_traffic_while_its_answer_runs),
        CASE(an_answer_is_evicted_before_its_prompt),
        CASE(lru_keeps_only_what_vllm_keeps),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
