/* SPDX-License-Identifier: Apache-2.0 */
/* Restarts after a death, case by case. */
#include "shm/segment_rank.h"
#include "src/leader/leader.h"
#include "tests/leader/restarts.h"
#include "tests/support/clock.h"

static void replace_rank(int r)
{
    detach(ranks[r]);
    ranks[r] = attach(NULL, r, "host");
}

TEST(a_new_leader_keeps_what_was_committed_and_waits_for_what_was_published)
{
    const struct kvshm_step *step;
    const struct kvshm_view *view;

    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    assert_status(kvshm_worker_next(ranks[0], 1, &step), KVSHM_TIMED_OUT);
    assert_error_has("which is gone and may yet be replaced");
    assert_status(kvshm_group_remove(test_name()), KVSHM_BUSY);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    assert_int_equal(kvshm_leader_stats(leader)->leader_restarts, 1);
    assert_status(kvshm_step_publish(leader, NULL, 0), KVSHM_PEER_DEAD);
    assert_error_has("call kvshm_leader_wait_ranks");
    assert_status(kvshm_worker_next(ranks[0], 0, &step), KVSHM_TIMED_OUT);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    assert_error_has("rank 1 of group");
    work(ranks[1]);
    recover(leader);

    assert_int_equal(free_blocks(leader), 8);
    assert_int_equal(probe(leader, 100, 33), 32);
    assert_int_equal(probe(leader, 200, 17), 16);
    assert_int_equal(admit(leader, new_seq(leader, 300, 17)), 16);
    assert_int_equal(probe(leader, 300, 49), 16);

    step = step_on_both(leader);
    assert_int_equal(step->number, 5);
    assert_true(step->is_fresh && step->n_released == 1 && step->released->request_id == 300);
    assert_ok(kvshm_worker_view(ranks[0], 0, &view));
    assert_memory_equal(view->table, leader->cache.tables[0].cells,
                        sizeof(int32_t) * 16 * view->row_width);
    assert_false(step_on_both(leader)->is_fresh);
}

TEST(the_order_of_eviction_survives_and_what_ran_goes_last)
{
    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    work(ranks[1]);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    recover(leader);
    admit(leader, new_seq(leader, 1000, 5 * 16));
    assert_int_equal(probe(leader, 100, 33), 16);
    admit(leader, new_seq(leader, 2000, 2 * 16));
    assert_int_equal(probe(leader, 100, 33) + probe(leader, 200, 17), 0);
    assert_int_equal(probe(leader, 300, 17), 16);
}

static void leave_a_pin(struct kvshm_leader *leader)
{
    const struct kvshm_retain_opts pin = {sizeof(pin), .flags = KVSHM_RETAIN_PIN};

    cache_prompt(leader, 100, 33);
    assert_ok(kvshm_seq_retain(leader, new_seq(leader, 100, 33), &pin, NULL));
}

TEST(a_pin_ends_with_its_leader_and_its_blocks_stay_cached)
{
    pool = plain;
    pool.max_pinned_blocks = 2;
    run_first_leader(leave_a_pin, 1);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    recover(leader);
    assert_int_equal(free_blocks(leader), pool.n_blocks - 1);
    assert_int_equal(probe(leader, 100, 33), 32);
}

TEST(with_a_rank_dead_too_the_start_is_cold)
{
    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);
    work(ranks[0]);
    detach(ranks[1]);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    assert_status(kvshm_worker_next(ranks[0], 0, &(const struct kvshm_step *){0}), KVSHM_TIMED_OUT);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    assert_error_has("no process has taken its place");
    ranks[1] = attach(NULL, 1, "host");
    recover(leader);
    assert_int_equal(kvshm_leader_stats(leader)->empty_blocks, 8);
    assert_int_equal(step_on_both(leader)->number, 5);
}

static void ask_and_leave_half_a_message(struct kvshm_leader *leader)
{
    static const char text[1000];

    assert_ok(kvshm_message_send(leader, "?", 1, KVSHM_MESSAGE_WANTS_REPLY, 0));
    assert_status(kvshm_message_send(leader, text, sizeof(text), 0, 0), KVSHM_TIMED_OUT);
    for (uint32_t r = 0; r < 2; r++)
        assert_eventually(atomic_load(&kvs_segment_rank(&leader->segment, r)->phase));
}

TEST(before_the_pool_whole_messages_arrive_and_half_ones_are_dropped)
{
    const struct kvshm_message *message;
    const void *reply;
    size_t bytes;

    pool = (struct kvshm_pool_opts){0};
    run_first_leader(ask_and_leave_half_a_message, 0);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    for (int r = 0; r < 2; r++) {
        assert_ok(kvshm_worker_recv(ranks[r], 0, &message));
        assert_status(kvshm_worker_recv(ranks[r], PATIENCE_MS, &message), KVSHM_STEP_FAILED);
        assert_error_has("cut the message short");
        assert_ok(kvshm_worker_reply(ranks[r], "stale", 5));
    }
    assert_ok(kvshm_message_send(leader, "new", 3, KVSHM_MESSAGE_WANTS_REPLY, 0));
    assert_status(kvshm_message_reply(leader, 0, 0, &reply, &bytes), KVSHM_TIMED_OUT);
    assert_ok(kvshm_worker_recv(ranks[0], 0, &message));
    assert_memory_equal(message->data, "new", 3);
    assert_ok(kvshm_worker_reply(ranks[0], "ok", 2));
    assert_ok(kvshm_message_reply(leader, 0, 0, &reply, &bytes));
    assert_int_equal(bytes, 2);
    assert_ok(kvshm_leader_reserve(leader, &plain));
}

static void leave_a_load_open(struct kvshm_leader *leader)
{
    admit(leader, new_seq(leader, 0, 81));
    run_step(leader, NULL);
}

TEST(blocks_under_a_dead_leaders_transfer_stay_fenced_while_the_rest_serve)
{
    pool = plain;
    pool.connector = &loader;
    run_first_leader(leave_a_load_open, 1);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    uint64_t orphan = leader->segment.frames[1].transfers->ticket;
    recover(leader);
    assert_int_equal(free_blocks(leader), 3);
    assert_status(kvshm_seq_admit(leader, new_seq(leader, 1000, 64), 64, NULL, NULL), KVSHM_WAIT);

    n_ended = 0;
    admit(leader, new_seq(leader, 100, 17));
    uint64_t ticket = step_on_both(leader)->transfers->ticket;
    assert_ok(kvshm_worker_end_transfer(ranks[0], orphan, KVSHM_ALL_TOKENS));
    for (int r = 0; r < 2; r++)
        assert_ok(kvshm_worker_end_transfer(ranks[r], ticket, KVSHM_ALL_TOKENS));
    assert_ok(kvshm_transfer_wait(leader, 0));
    assert_status(kvshm_transfer_wait(leader, 0), KVSHM_TIMED_OUT);
    assert_error_has("has not ended an earlier leader's transfers");
    assert_int_equal(free_blocks(leader), 2);

    assert_ok(kvshm_worker_end_transfer(ranks[1], orphan, 0));
    assert_ok(kvshm_transfer_wait(leader, 0));
    assert_int_equal(free_blocks(leader), 7);
    assert_int_equal(n_ended, 1);
}

TEST(a_reader_of_events_gets_a_snapshot_of_what_was_kept)
{
    const struct kvshm_event *event;
    struct kvshm_events *events;

    pool = plain;
    run_first_leader(leave_steps_in_flight, 3);

    struct kvshm_leader *leader = open_group(group_opts(), pool);
    assert_ok(kvshm_events_open(test_name(), 0, &events));
    assert_ok(kvshm_events_next(events, 0, &event));
    for (int i = 0; i < 4; i++) {
        assert_ok(kvshm_events_next(events, 0, &event));
        assert_int_equal(event->type, KVSHM_EVENT_STORED);
        assert_int_equal(
            probe(leader, event->tokens[0] - event->first_token, event->first_token + 17),
            event->first_token + 16);
    }
    assert_status(kvshm_events_next(events, 0, &event), KVSHM_TIMED_OUT);
    admit(leader, new_seq(leader, 1000, 5 * 16));
    assert_ok(kvshm_events_next(events, 0, &event));
    assert_int_equal(event->type, KVSHM_EVENT_REMOVED);
    kvshm_events_close(events);
}

static struct kvshm_leader *open_with_ranks(void)
{
    struct kvshm_leader *leader = open_group(group_opts(), pool);

    for (int r = 0; r < 2; r++)
        ranks[r] = attach(NULL, r, "host");
    return leader;
}

TEST(a_new_rank_voids_the_cache_and_gets_whole_tables)
{
    const struct kvshm_view *view;

    pool = plain;

    struct kvshm_leader *leader = open_with_ranks();
    kvshm_seq seq = new_seq(leader, 0, 40);
    admit(leader, seq);
    step_on_both(leader);
    replace_rank(1);

    /* The leader has not noticed, and the newcomer must not pass for its predecessor. */
    assert_ok(kvshm_seq_extend(leader, seq, 1, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(ranks[0]);
    let_ranks_look();
    assert_status(kvshm_step_wait(leader, PATIENCE_MS, NULL), KVSHM_PEER_DEAD);
    assert_error_has("replaces a process that died");

    recover(leader);
    assert_int_equal(kvshm_leader_stats(leader)->rank_restarts, 1);
    assert_int_equal(kvshm_leader_stats(leader)->empty_blocks, 8);
    assert_int_equal(info_of(leader, seq)->n_tokens, 41);
    assert_int_equal(admit(leader, seq), 0);
    assert_int_equal(step_on_both(leader)->n_released, 1);
    assert_ok(kvshm_worker_view(ranks[1], 0, &view));
    assert_memory_equal(view->table, leader->cache.tables[0].cells,
                        sizeof(int32_t) * 16 * view->row_width);
}

TEST(a_rank_that_dies_in_a_recovery_is_waited_for_again)
{
    pool = plain;

    struct kvshm_leader *leader = open_with_ranks();
    replace_rank(1);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    let_ranks_look();
    detach(ranks[0]);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    assert_int_equal(kvshm_leader_stats(leader)->blamed_rank, 0);
    ranks[0] = attach(NULL, 0, "host");
    recover(leader);
    assert_int_equal(kvshm_leader_stats(leader)->rank_restarts, 2);
    step_on_both(leader);
}

TEST(a_reported_death_starts_a_recovery_while_the_replacement_is_still_attaching)
{
    static const char text[2048];
    struct kvshm_leader_opts opts = group_opts();
    const struct kvshm_message *message;
    struct kvs_segment attaching;

    opts.message_bytes = sizeof(text) / 2;

    struct kvshm_leader *leader = open_group(opts, plain);
    ranks[0] = attach(leader, 0, "host");
    detach(attach(leader, 1, "host"));
    assert_status(kvshm_message_send(leader, text, sizeof(text), 0, PATIENCE_MS), KVSHM_PEER_DEAD);

    /* It has the rank's lock and has not yet counted its restart, so it looks like the old one. */
    assert_ok(kvs_segment_attach(&attaching, &leader->segment.name, 1, NULL));
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    kvs_segment_close(&attaching);

    ranks[1] = attach(leader, 1, "host");
    assert_status(kvshm_worker_recv(ranks[0], PATIENCE_MS, &message), KVSHM_STEP_FAILED);
    recover(leader);
    assert_int_equal(kvshm_leader_stats(leader)->rank_restarts, 1);
    step_on_both(leader);

    /* That death is dealt with, so another wait keeps the step in flight. */
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_leader_wait_ranks(leader, 0));
    work(ranks[0]);
    work(ranks[1]);
    commit(leader);
}

TEST(a_transfer_fails_with_a_dead_rank_but_ends_only_when_the_others_let_go)
{
    pool = plain;
    pool.connector = &loader;
    n_ended = 0;

    struct kvshm_leader *leader = open_with_ranks();
    admit(leader, new_seq(leader, 0, 81));

    uint64_t ticket = step_on_both(leader)->transfers->ticket;
    replace_rank(1);
    recover(leader);
    assert_int_equal(free_blocks(leader), 3);
    assert_int_equal(n_ended, 0);
    assert_ok(kvshm_worker_end_transfer(ranks[0], ticket, KVSHM_ALL_TOKENS));
    assert_ok(kvshm_transfer_wait(leader, 0));
    assert_true(n_ended == 1 && last_valid_tokens == 0);
    assert_int_equal(kvshm_leader_stats(leader)->empty_blocks, 8);
}

static void lead_briefly(const void *argument)
{
    struct kvshm_leader_opts opts = group_opts();
    struct kvshm_leader *leader;

    (void)argument;
    opts.n_ranks = 1;
    opts.recovery_ms = 20;
    REQUIRE(!kvshm_leader_create(&opts, &leader) && !kvshm_leader_wait_ranks(leader, PATIENCE_MS));
}

TEST(a_rank_gives_up_on_a_successor_after_recovery_ms)
{
    spawn(lead_briefly, NULL);
    assert_status(kvshm_worker_wait_pool(attach(NULL, 0, NULL), PATIENCE_MS, NULL),
                  KVSHM_PEER_DEAD);
}

TEST(a_rank_waits_for_a_successor_for_exactly_recovery_ms)
{
    pid_t pid = spawn(lead_briefly, NULL);
    struct kvshm_worker *worker = attach(NULL, 0, NULL);

    assert_status(kvshm_worker_wait_pool(worker, 0, NULL), KVSHM_TIMED_OUT);
    assert_int_equal(join(pid), 0);
    assert_status(kvshm_worker_wait_pool(worker, 0, NULL), KVSHM_TIMED_OUT);
    advance_clock(20 * KVS_MS - 1);
    assert_status(kvshm_worker_wait_pool(worker, 0, NULL), KVSHM_TIMED_OUT);
    advance_clock(1);
    assert_status(kvshm_worker_wait_pool(worker, 0, NULL), KVSHM_PEER_DEAD);
}

TEST(a_new_rank_on_its_leaders_thread_has_joined_once_it_is_attached)
{
    struct kvshm_leader_opts opts = group_opts();

    opts.n_ranks = 1;

    struct kvshm_leader *leader = open_group(opts, plain);
    detach(attach(leader, 0, NULL));
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    attach(leader, 0, NULL);
    assert_ok(kvshm_message_send(leader, "hello", 5, 0, 0));
    assert_int_equal(kvshm_leader_stats(leader)->rank_restarts, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_new_leader_keeps_what_was_committed_and_waits_for_what_was_published),
        CASE(the_order_of_eviction_survives_and_what_ran_goes_last),
        CASE(a_pin_ends_with_its_leader_and_its_blocks_stay_cached),
        CASE(with_a_rank_dead_too_the_start_is_cold),
        CASE(before_the_pool_whole_messages_arrive_and_half_ones_are_dropped),
        CASE(blocks_under_a_dead_leaders_transfer_stay_fenced_while_the_rest_serve),
        CASE(a_reader_of_events_gets_a_snapshot_of_what_was_kept),
        CASE(a_new_rank_voids_the_cache_and_gets_whole_tables),
        CASE(a_rank_that_dies_in_a_recovery_is_waited_for_again),
        CASE(a_reported_death_starts_a_recovery_while_the_replacement_is_still_attaching),
        CASE(a_transfer_fails_with_a_dead_rank_but_ends_only_when_the_others_let_go),
        CASE(a_rank_gives_up_on_a_successor_after_recovery_ms),
        CLOCK_CASE(a_rank_waits_for_a_successor_for_exactly_recovery_ms),
        CASE(a_new_rank_on_its_leaders_thread_has_joined_once_it_is_attached),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
