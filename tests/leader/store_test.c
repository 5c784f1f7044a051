/* SPDX-License-Identifier: Apache-2.0 */
/* Worker groups on a shared store, with a real server. */
#include <poll.h>
#include <signal.h>

#include "src/leader/store/hits.h"
#include "tests/leader/stored_group.h"

static pid_t serve_memory(void)
{
    return serve(SERVER(.memory_bytes = 8 * MIB));
}

static pid_t serve_disk(void)
{
    return serve(SERVER(.memory_bytes = 8 * MIB, .disk_dir = test_folder(), .disk_bytes = 8 * MIB));
}

TEST(a_decode_group_computes_only_the_last_block_in_every_kind)
{
    const struct kvshm_pool_opts pools[] = {
        {.n_groups = 0},
        {GROUPS(GROUP("full"), GROUP("window", .span_tokens = 100))},
        {GROUPS(GROUP("full"), GROUP("chunked", .span_tokens = 128))},
        {HYBRID},
        {GROUPS(GROUP("full", .block_tokens = 512), GROUP("mamba", .block_tokens = 512)),
         .hash_tokens = 16},
    };

    serve_memory();
    for (size_t i = 0; i < COUNT(pools); i++) {
        struct kvshm_pool_opts pool = pools[i];

        pool.store = test_name();
        pool.n_blocks = 200;

        struct group *prefill = open_engine((struct kvshm_leader_opts){0}, pool);
        struct group *decode = open_engine((struct kvshm_leader_opts){0}, pool);
        assert_int_equal(hand_over(prefill, 0, 1000, KVSHM_TIER_MEMORY), 992);
        assert_int_equal(ask(decode, 0, 1000), 992);
        assert_int_equal(STATS(decode)->loaded_tokens, 992);
        close_engine(prefill);
        close_engine(decode);
    }
}

TEST(another_model_format_layout_or_number_of_ranks_hits_nothing)
{
    const struct {
        struct kvshm_leader_opts opts;
        struct kvshm_pool_opts pool;
        uint32_t hit;
    } others[] = {
        {.opts = {.model_id = "other"}},
        {.opts = {.n_ranks = 1}},
        {.pool = {.kv_format = "i64"}},
        {.pool = {.layout_digest = 1}},
        {.pool = {GROUPS(GROUP("full", .kernel_block_tokens = 8))}},
        {.pool = {GROUPS(GROUP("window", .span_tokens = 2000))}},
        {.pool = {GROUPS(GROUP("full", .flags = KVSHM_GROUP_REPLICATED))}},
        {.pool = {.n_blocks = 99, .max_seqs = 3, .eviction = "lru"}, .hit = 96},
    };

    serve_memory();

    struct group *group = SHARED();
    assert_int_equal(hand_over(group, 0, 100, KVSHM_TIER_MEMORY), 96);
    close_engine(group);
    for (size_t i = 0; i < COUNT(others); i++) {
        struct kvshm_pool_opts pool = others[i].pool;

        pool.store = test_name();

        struct group *other = open_engine(others[i].opts, pool);
        assert_int_equal(look_up(other, 0, 100, KVSHM_TIER_DISK), others[i].hit);
        close_engine(other);
    }
}

TEST(a_pool_that_cannot_name_its_kv_is_refused)
{
    struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 9, .max_seq_tokens = 64,
                                   .store = test_name(), .kv_format = "u64"};
    struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 1, .name = test_name(),
                                     .pool = &pool};
    struct kvshm_leader *leader;

    assert_status(kvshm_leader_create(&opts, &leader), KVSHM_INVALID);
    assert_error_has("a shared store needs a model_id");
    assert_false(object_exists(test_name(), ""));
    opts.model_id = "model";
    pool.kv_format = NULL;
    assert_status(kvshm_leader_create(&opts, &leader), KVSHM_INVALID);
    assert_error_has("a shared store needs a kv_format");
    pool.host_blocks = 8;
    assert_status(kvshm_leader_create(&opts, &leader), KVSHM_INVALID);
    assert_error_has("either a shared store or host_blocks");
}

TEST(after_a_bare_epoch_or_a_reset_a_group_shares_nothing_until_it_names_its_weights)
{
    serve_memory();

    struct group *group = SHARED();
    hand_over(group, 0, 100, KVSHM_TIER_MEMORY);
    group->weights = 1;
    assert_ok(kvshm_leader_reset(group->leader));
    assert_int_equal(hand_over(group, 0, 200, KVSHM_TIER_MEMORY), 0);
    assert_int_equal(group->last_hit, 0);
    check_text(STATS(group)->store_trouble, "may have changed at a reset", __FILE__, __LINE__);

    group->weights = 2;
    assert_ok(kvshm_leader_set_epoch(group->leader, 7));
    assert_ok(kvshm_leader_set_model(group->leader, "model"));
    assert_int_equal(hand_over(group, 0, 200, KVSHM_TIER_MEMORY), 0);
    assert_int_equal(report_of(test_name())->memory.writes, 6);

    assert_ok(kvshm_leader_set_model(group->leader, "tuned"));
    assert_int_equal(hand_over(group, 0, 200, KVSHM_TIER_MEMORY), 192);
    assert_string_equal(STATS(group)->store_trouble, "");

    struct group *fresh = open_engine((struct kvshm_leader_opts){.model_id = "tuned"}, group->pool);
    fresh->weights = 2;
    assert_int_equal(ask(fresh, 0, 200), 192);
}

TEST(replicated_kv_is_kept_once)
{
    serve_memory();

    struct group *group = SHARED(GROUPS(GROUP("full", .flags = KVSHM_GROUP_REPLICATED)));
    assert_int_equal(hand_over(group, 0, 200, KVSHM_TIER_MEMORY), 192);
    assert_int_equal(group->leader->store.channel.store.memory.records[1].name.bytes,
                     sizeof(group->pages[0][0]));
    assert_int_equal(ask(open_engine(group->opts, group->pool), 0, 200), 192);
}

TEST(a_store_is_picked_up_when_it_comes_and_after_it_was_replaced)
{
    struct group *group = SHARED();
    uint32_t first = 0;

    assert_int_equal(hand_over(group, first, 100, KVSHM_TIER_MEMORY), 0);
    check_text(STATS(group)->store_trouble, "does not exist", __FILE__, __LINE__);
    for (int round = 0; round < 2; round++) {
        pid_t server = serve_memory();

        assert_eventually(hand_over(group, first += 1000, 100, KVSHM_TIER_MEMORY) == 96);
        assert_true(report_of(test_name())->memory.objects >= 6);
        kill_child(server);
        assert_ok(kvshm_store_remove(test_name()));
    }
}

/* The store has the first two blocks, and the pool the four after them. */
TEST(a_lookup_in_the_tiers_gives_the_hit_of_an_admission)
{
    struct group *group = SHARED();

    assert_int_equal(hand_over(group, 0, 100, KVSHM_TIER_MEMORY), 0);
    assert_ok(kvshm_seq_forget(group->leader, new_seq(group->leader, 0, 33), 0, NULL));
    serve_memory();
    assert_int_equal(hand_over(SHARED(), 0, 33, KVSHM_TIER_MEMORY), 32);
    assert_eventually(look_up(group, 0, 100, KVSHM_TIER_MEMORY) > 0);
    assert_int_equal(STATS(group)->cached_blocks, 4);
    assert_int_equal(look_up(group, 0, 100, KVSHM_TIER_MEMORY), 32);
    assert_int_equal(ask(group, 0, 100), 32);
}

TEST(a_stopped_server_costs_saves_but_neither_hits_nor_blocks)
{
    pid_t server = serve_memory();
    struct group *group = SHARED(.eviction = "lru");

    hand_over(group, 0, 1025, KVSHM_TIER_MEMORY);
    stop_child(server);
    flush_pool(group);
    assert_true(USE(group)->dropped_saves >= 128);
    assert_int_equal(ask(group, 0, 1025), 1024);
    assert_int_equal(free_blocks(group->leader), 70);
    check_text(STATS(group)->store_trouble, "server is not running", __FILE__, __LINE__);

    kill(server, SIGCONT);
    for (uint32_t first = 5000; hand_over(group, first, 100, KVSHM_TIER_MEMORY) != 96;)
        first += 1000;
    assert_int_equal(report_of(test_name())->reserved_objects, 0);
}

TEST(a_wait_for_the_store_ends_in_transfer_wait_even_if_a_lookup_finds_the_server_gone)
{
    pid_t server = serve_memory();
    struct group *group = SHARED();

    hand_over(group, 0, 100, KVSHM_TIER_MEMORY);
    stop_child(server);

    _Atomic uint64_t *heartbeat_ns = &group->leader->store.channel.store.header->heartbeat_ns;
    atomic_store(heartbeat_ns, INT64_MAX);
    submit(group, 5000, 1025, 0);
    submit(group, 9000, 1025, 0);
    while (try_step(group))
        continue;
    assert_int_equal(group->n_open, 1); /* it needs the blocks that wait to be saved */
    atomic_store(heartbeat_ns, 0);
    assert_int_equal(look_up(group, 0, 100, KVSHM_TIER_MEMORY), 96);
    assert_true(STATS(group)->open_transfers);
    assert_ok(kvshm_transfer_wait(group->leader, 0));
    run_until_idle(group);
}

static struct group *restart_from_disk(struct kvshm_pool_opts pool, pid_t *server)
{
    pool.store = test_name();
    *server = serve_disk();
    assert_int_equal(
        hand_over(open_engine((struct kvshm_leader_opts){0}, pool), 0, 1000, KVSHM_TIER_DISK), 992);
    kill_child(*server);
    assert_ok(kvshm_store_remove(test_name()));
    *server = serve_disk();
    return open_engine((struct kvshm_leader_opts){0}, pool);
}

TEST(the_disk_is_read_ahead_while_a_request_queues_and_defers_only_that_request)
{
    pid_t server;
    struct group *group =
        restart_from_disk((struct kvshm_pool_opts){.n_blocks = 200, HYBRID}, &server);

    submit(group, 0, 1000, 0);
    assert_eventually(report_of(test_name())->disk.reads == 62 + 1);
    submit(group, 5000, 10, 0);
    assert_true(try_step(group));
    run_until_idle(group);
    assert_int_equal(group->last_hit, 992);
    assert_int_equal(USE(group)->fetches, 1);
    assert_int_equal(report_of(test_name())->disk.reads, 62 + 1);
}

/* Twelve documents fit on the disk, but long prompts that never return pass between their uses. */
TEST(the_disk_learns_from_requests_that_finish_before_their_blocks_are_saved)
{
    serve(
        SERVER(.memory_bytes = 128 * MIB, .disk_dir = test_folder(), .disk_bytes = MIB + MIB / 8));

    struct group *group = SHARED();
    uint64_t random = 1;
    uint32_t n_tokens = 0;

    for (uint32_t round = 0; round < 200; round++) {
        ask(group, 1000 * next_random(&random, 12), 257);
        hand_over(group, 100000 + 1000 * round, 961, KVSHM_TIER_DISK);
    }
    for (uint32_t document = 0; document < 12; document++) {
        kvshm_seq seq = new_seq(group->leader, 1000 * document, 257);

        n_tokens += kvs_store_lookup_only(
            &group->leader->store, kvs_seq_record(&group->leader->seqs, seq), KVSHM_TIER_DISK);
    }
    assert_in_range(n_tokens, 9 * 256, 12 * 256);
}

TEST(a_fetch_that_is_late_is_given_up_and_its_tokens_are_computed)
{
    pid_t server;
    struct group *group =
        restart_from_disk((struct kvshm_pool_opts){.store_timeout_ms = 20}, &server);

    stop_child(server);
    atomic_store(&group->leader->store.channel.store.header->heartbeat_ns, INT64_MAX);
    submit(group, 0, 1000, 0);
    submit(group, 5000, 10, 0);
    assert_true(try_step(group));
    assert_int_equal(group->n_open, 1);
    while (group->n_open)
        if (!try_step(group))
            assert_ok(kvshm_transfer_wait(group->leader, PATIENCE_MS));
    assert_int_equal(group->last_hit, 0);
    assert_int_equal(USE(group)->late_fetches, 1);
}

TEST(an_event_loop_learns_that_a_fetch_is_over)
{
    pid_t server;
    struct group *group = restart_from_disk((struct kvshm_pool_opts){0}, &server);
    struct pollfd readable = {.events = POLLIN};
    uint64_t n_steps = STATS(group)->published;

    assert_ok(kvshm_leader_fd(group->leader, &readable.fd));
    submit(group, 0, 1000, 0);
    while (group->n_open) {
        if (try_step(group))
            continue;
        assert_int_equal(poll(&readable, 1, PATIENCE_MS), 1);
        assert_ok(kvshm_leader_poll(group->leader));
    }
    assert_int_equal(group->last_hit, 992);
    assert_true(STATS(group)->published <= n_steps + 3); /* it has not spun on empty steps */
}

TEST(a_load_whose_objects_are_evicted_under_it_comes_short)
{
    serve(SERVER(.memory_bytes = MIB));

    struct group *group = SHARED();
    struct group *reader = SHARED();
    const struct kvshm_batch *batch = kvshm_plan_batch(reader->leader);
    const struct kvshm_output *outputs;
    uint32_t n;

    hand_over(group, 0, 1025, KVSHM_TIER_MEMORY);
    submit(reader, 0, 1025, 0);
    assert_ok(kvshm_sched_plan(reader->sched));
    assert_int_equal(batch->entries[0].computed_tokens, 1024);
    assert_ok(kvshm_step_publish(reader->leader, NULL, 0));
    assert_eventually(kvs_channel_has_answer(&reader->leader->store.channel)); /* to its touches */
    for (uint32_t i = 1; i <= 7; i++) /* 224 objects, so 32 of the first 64 must go */
        hand_over(group, 5000 * i, 513, KVSHM_TIER_MEMORY);
    run_on_ranks(reader, batch);
    assert_ok(kvshm_sched_commit(reader->sched, &(uint32_t){0}, 1, &outputs, &n));
    run_until_idle(reader);
    assert_int_equal(reader->last_hit, 512);
}

TEST(what_a_closed_leader_had_reserved_stays_its_ranks_until_they_are_gone)
{
    serve_memory();

    struct group *group = SHARED();
    submit(group, 0, 100, 0);
    while (group->n_open)
        try_step(group);
    while (!kvshm_plan_batch(group->leader)->n_transfers)
        assert_ok(kvshm_transfer_wait(group->leader, PATIENCE_MS));
    close_sched(group);
    close_group(group->leader);
    assert_int_equal(report_of(test_name())->n_clients, 1);
    assert_int_equal(report_of(test_name())->reserved_objects, 6);
    for (uint32_t r = 0; r < MAX_RANKS; r++)
        detach(group->ranks[r]);
    assert_eventually(report_of(test_name())->reserved_objects == 0);
    assert_int_equal(report_of(test_name())->memory.objects, 0);
}

TEST(a_rank_that_is_replaced_saves_nothing_that_its_predecessor_computed)
{
    serve_memory();

    struct group *group =
        open_engine((struct kvshm_leader_opts){.recovery_ms = PATIENCE_MS},
                    (struct kvshm_pool_opts){.store = test_name(), .kv_format = "u64"});
    submit(group, 0, 100, 0);
    while (group->n_open)
        try_step(group);
    assert_true(STATS(group)->open_transfers);
    replace_rank(group, 1);
    assert_int_equal(hand_over(group, 5000, 100, KVSHM_TIER_MEMORY), 96);
    assert_int_equal(ask(group, 0, 100), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        GROUP_CASE(a_decode_group_computes_only_the_last_block_in_every_kind),
        GROUP_CASE(another_model_format_layout_or_number_of_ranks_hits_nothing),
        GROUP_CASE(a_pool_that_cannot_name_its_kv_is_refused),
        GROUP_CASE(after_a_bare_epoch_or_a_reset_a_group_shares_nothing_until_it_names_its_weights),
        GROUP_CASE(replicated_kv_is_kept_once),
        GROUP_CASE(a_store_is_picked_up_when_it_comes_and_after_it_was_replaced),
        GROUP_CASE(a_lookup_in_the_tiers_gives_the_hit_of_an_admission),
        GROUP_CASE(a_stopped_server_costs_saves_but_neither_hits_nor_blocks),
        GROUP_CASE(
            a_wait_for_the_store_ends_in_transfer_wait_even_if_a_lookup_finds_the_server_gone),
        GROUP_CASE(the_disk_is_read_ahead_while_a_request_queues_and_defers_only_that_request),
        GROUP_CASE(the_disk_learns_from_requests_that_finish_before_their_blocks_are_saved),
        GROUP_CASE(a_fetch_that_is_late_is_given_up_and_its_tokens_are_computed),
        GROUP_CASE(an_event_loop_learns_that_a_fetch_is_over),
        GROUP_CASE(a_load_whose_objects_are_evicted_under_it_comes_short),
        GROUP_CASE(what_a_closed_leader_had_reserved_stays_its_ranks_until_they_are_gone),
        GROUP_CASE(a_rank_that_is_replaced_saves_nothing_that_its_predecessor_computed),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
