/* SPDX-License-Identifier: Apache-2.0 */
/* A worker group with host_blocks. */
#include <sys/shm.h>

#include "tests/leader/stored_group.h"

TEST(four_requests_on_one_offloaded_prefix_share_one_load)
{
    struct group *group = PRIVATE(.n_blocks = 300, .host_blocks = 1000);

    ask(group, 0, 1025);
    flush_pool(group);
    assert_int_equal(look_up(group, 0, 1025, KVSHM_TIER_POOL), 0);
    assert_int_equal(look_up(group, 0, 1025, KVSHM_TIER_MEMORY), 1024);
    group->most_active = 0;
    for (int i = 0; i < 4; i++)
        submit(group, 0, 1025, 0);
    run_until_idle(group);
    assert_int_equal(STATS(group)->loaded_tokens, 1024);
    assert_int_equal(group->most_active, 68);
    assert_int_equal(group->last_hit, 1024);
}

TEST(a_prefix_that_came_in_chunks_is_evicted_from_its_end)
{
    struct group *group = PRIVATE(.n_blocks = 70, .host_blocks = 120, .eviction = "lru");

    ask(group, 0, 1025);
    ask(group, 5000, 1025);
    assert_int_equal(ask(group, 0, 1025), (120 - 64) * 16);
}

TEST(a_state_inside_a_block_is_hit_from_the_store_as_from_the_pool)
{
    struct group *group = PRIVATE(.host_blocks = 500, .eviction = "lru", HYBRID);

    ask(group, 0, 500);
    assert_int_equal(ask(group, 0, 500), 496);
    assert_int_equal(STATS(group)->loaded_tokens, 0);
    flush_pool(group);
    assert_int_equal(ask(group, 0, 500), 496);
    assert_int_equal(STATS(group)->loaded_tokens, 496);
}

TEST(the_end_of_an_answer_is_saved_and_spare_windows_are_not)
{
    struct group *group = PRIVATE(.n_blocks = 128, .host_blocks = 900,
                                  GROUPS(GROUP("full"), GROUP("window", .span_tokens = 32)));

    answer(group, 0, 400, 300);
    assert_int_equal(STATS(group)->saved_blocks, 699 / 16 + (400 - 304) / 16 + 2);
    flush_pool(group);
    assert_int_equal(look_up(group, 0, 750, KVSHM_TIER_POOL), 0);
    assert_int_equal(ask(group, 0, 750), 688);
    close_engine(group);

    group = PRIVATE(.host_blocks = 900, HYBRID);
    answer(group, 0, 400, 650);
    flush_pool(group);
    assert_int_equal(ask(group, 0, 1060), 1024);
}

TEST(host_blocks_outlive_each_rank)
{
    struct group *group =
        open_engine((struct kvshm_leader_opts){.recovery_ms = PATIENCE_MS, .model_id = "model"},
                    (struct kvshm_pool_opts){.host_blocks = 200});

    ask(group, 0, 1025);
    for (uint32_t r = 0; r < MAX_RANKS; r++) {
        replace_rank(group, r);
        assert_int_equal(look_up(group, 0, 1025, KVSHM_TIER_POOL), 0);
        assert_int_equal(ask(group, 0, 1025), 1024);
    }
}

TEST(host_blocks_of_unnamed_weights_end_with_the_last_rank_that_had_those)
{
    for (uint32_t has_epoch = 0; has_epoch < 2; has_epoch++) {
        struct group *group =
            open_engine((struct kvshm_leader_opts){.recovery_ms = PATIENCE_MS,
                                                   .model_id = has_epoch ? "model" : NULL},
                        (struct kvshm_pool_opts){.host_blocks = 200});

        assert_ok(kvshm_leader_set_epoch(group->leader, has_epoch));
        for (; group->weights < 2; group->weights++) {
            assert_int_equal(ask(group, 0, 1025), 0);
            for (int i = 0; i < 2; i++) {
                replace_rank(group, 0);
                assert_int_equal(ask(group, 0, 1025), 1024);
            }
            replace_rank(group, 1);
        }
        close_engine(group);
    }
}

static void replace_leader(struct group *group)
{
    close_sched(group);
    hand_over_group(group->leader);
    group->leader = open_group(group->opts, group->pool);
    for (uint32_t r = 0; r < MAX_RANKS; r++)
        kvshm_worker_next(group->ranks[r], 0, &(const struct kvshm_step *){0});
    assert_ok(kvshm_leader_wait_ranks(group->leader, PATIENCE_MS));
    assert_ok(kvshm_sched_create(group->leader, NULL, &group->sched));
}

TEST(host_blocks_outlive_the_leader)
{
    struct group *group =
        open_engine((struct kvshm_leader_opts){.recovery_ms = PATIENCE_MS, .name = test_name()},
                    (struct kvshm_pool_opts){.host_blocks = 500, .eviction = "lru"});

    ask(group, 0, 1025);
    flush_pool(group);
    replace_leader(group);
    assert_int_equal(look_up(group, 0, 1025, KVSHM_TIER_POOL), 0);
    assert_int_equal(ask(group, 0, 1025), 1024);
}

/* Twelve documents would fit, but long prompts that never return pass between their uses. */
static uint32_t percent_of_hits(struct group *group, uint32_t n_rounds)
{
    static uint32_t next_scan = 100000;
    static uint64_t random = 1;
    uint32_t n_hits = 0;

    for (uint32_t round = 0; round < n_rounds; round++) {
        n_hits += ask(group, 1000 * next_random(&random, 12), 257);
        ask(group, next_scan += 1000, 961);
    }
    return 100 * n_hits / (256 * n_rounds);
}

TEST(what_the_pool_and_the_host_blocks_have_learned_outlives_the_leader)
{
    const struct kvshm_pool_opts pools[] = {{.n_blocks = 256, .host_blocks = 1},
                                            {.host_blocks = 256}};

    for (size_t i = 0; i < COUNT(pools); i++) {
        struct group *group = open_engine(
            (struct kvshm_leader_opts){.recovery_ms = PATIENCE_MS, .name = test_name()}, pools[i]);

        assert_in_range(percent_of_hits(group, 20), 0, 50);
        percent_of_hits(group, 200);
        replace_leader(group);
        assert_in_range(percent_of_hits(group, 20), 90, 100);
        close_engine(group);
    }
}

TEST(host_blocks_that_are_lost_with_a_rank_and_its_leader_are_not_hit)
{
    struct group *group =
        open_engine((struct kvshm_leader_opts){.recovery_ms = PATIENCE_MS, .name = test_name()},
                    (struct kvshm_pool_opts){.host_blocks = 500});

    ask(group, 0, 1025);
    close_sched(group);
    hand_over_group(group->leader);
    detach(group->ranks[1]);
    group->leader = open_group(group->opts, group->pool);
    kvshm_worker_next(group->ranks[0], 0, &(const struct kvshm_step *){0});
    attach_rank(group, 1);
    assert_ok(kvshm_leader_wait_ranks(group->leader, PATIENCE_MS));
    assert_ok(kvshm_sched_create(group->leader, NULL, &group->sched));
    assert_int_equal(ask(group, 0, 1025), 0);
    flush_pool(group);
    assert_int_equal(ask(group, 0, 1025), 1024);
}

TEST(host_blocks_go_on_after_loads_have_filled_the_ring_of_commands)
{
    struct group *group = PRIVATE(.host_blocks = 500, .eviction = "lru");

    ask(group, 0, 1025);
    flush_pool(group);
    submit(group, 0, 1025, 0);
    while (!group->leader->store.backlog.n_waiting) {
        assert_ok(kvshm_seq_admit(group->leader, group->last_seq, 1, NULL, NULL));
        assert_ok(kvshm_plan_cancel(group->leader));
    }
    run_until_idle(group);
    assert_int_equal(group->last_hit, 1024);
}

TEST(a_block_is_not_saved_while_a_drafter_has_yet_to_write_its_end_again)
{
    struct group *group = PRIVATE(.host_blocks = 500, .peek_tokens = 3);
    const struct kvshm_batch *batch = kvshm_plan_batch(group->leader);

    submit(group, 0, 100, 0);
    assert_ok(kvshm_seq_admit(group->leader, group->last_seq, 32, NULL, NULL));
    assert_ok(kvshm_step_publish(group->leader, NULL, 0));
    run_on_ranks(group, batch);
    assert_ok(kvshm_seq_extend(group->leader, group->last_seq, 8, NULL));
    assert_ok(kvshm_step_commit(group->leader, NULL, 0));
    for (int i = 0; i < 2; i++) { /* the first block goes with this step, and the second after it */
        batch = kvshm_plan_batch(group->leader);
        assert_ok(kvshm_step_publish(group->leader, NULL, 0));
        assert_int_equal(batch->n_moves, 1);
        run_on_ranks(group, batch);
        assert_ok(kvshm_step_commit(group->leader, NULL, 0));
    }
}

TEST(host_blocks_take_no_room_in_dev_shm_and_end_with_their_group)
{
    struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 71, .max_seq_tokens = 1100,
                                   .host_blocks = 1};
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 1, .pool = &pool};
    uint64_t bytes[2];

    assert_ok(kvshm_leader_shm_bytes(&opts, &bytes[0]));
    pool.host_blocks = 1 << 24;
    assert_ok(kvshm_leader_shm_bytes(&opts, &bytes[1]));
    assert_int_equal(bytes[0], bytes[1]);

    struct group *group = PRIVATE(.host_blocks = 1 << 24);
    ask(group, 0, 100);

    const uint64_t ids[] = {USE(group)->index.id, group->leader->store.arenas[1].id.id};
    for (size_t i = 0; i < COUNT(ids); i++)
        assert_int_equal(shmctl((int)ids[i], IPC_STAT, &(struct shmid_ds){0}), 0);
    close_sched(group);
    close_all(NULL);
    for (size_t i = 0; i < COUNT(ids); i++)
        assert_int_equal(shmctl((int)ids[i], IPC_STAT, &(struct shmid_ds){0}), -1);
}

TEST(a_reset_or_an_epoch_leaves_nothing_to_hit_in_host_blocks_which_go_on_working)
{
    struct group *group = PRIVATE(.host_blocks = 1000, .eviction = "lru");

    ask(group, 0, 1025);
    for (group->weights = 1; group->weights <= 2; group->weights++) {
        assert_ok(group->weights == 1 ? kvshm_leader_reset(group->leader)
                                      : kvshm_leader_set_epoch(group->leader, 1));
        assert_int_equal(ask(group, 0, 1025), 0);
        flush_pool(group);
        assert_int_equal(ask(group, 0, 1025), 1024);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GROUP_CASE(four_requests_on_one_offloaded_prefix_share_one_load),
        GROUP_CASE(a_prefix_that_came_in_chunks_is_evicted_from_its_end),
        GROUP_CASE(a_state_inside_a_block_is_hit_from_the_store_as_from_the_pool),
        GROUP_CASE(the_end_of_an_answer_is_saved_and_spare_windows_are_not),
        GROUP_CASE(host_blocks_outlive_each_rank),
        GROUP_CASE(host_blocks_of_unnamed_weights_end_with_the_last_rank_that_had_those),
        GROUP_CASE(host_blocks_outlive_the_leader),
        GROUP_CASE(what_the_pool_and_the_host_blocks_have_learned_outlives_the_leader),
        GROUP_CASE(host_blocks_that_are_lost_with_a_rank_and_its_leader_are_not_hit),
        GROUP_CASE(host_blocks_go_on_after_loads_have_filled_the_ring_of_commands),
        GROUP_CASE(a_block_is_not_saved_while_a_drafter_has_yet_to_write_its_end_again),
        GROUP_CASE(host_blocks_take_no_room_in_dev_shm_and_end_with_their_group),
        GROUP_CASE(a_reset_or_an_epoch_leaves_nothing_to_hit_in_host_blocks_which_go_on_working),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
