/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The descriptors of a leader and its ranks. The clock stands still, so no timer goes off, and a
 * descriptor becomes readable only for the reason that a test gives it.
 */
#include <poll.h>
#include <signal.h>

#include "tests/support/clock.h"
#include "tests/support/support.h"

static struct kvshm_leader *leader;
static struct kvshm_worker *workers[2];
static int leader_fd;
static int worker_fds[2];

static bool is_readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

static void open_leader(struct kvshm_leader_opts opts, struct kvshm_pool_opts pool)
{
    hold_timers();
    opts.name = test_name();
    pool.n_blocks = 64;
    leader = open_group(opts, pool);
    assert_ok(kvshm_leader_fd(leader, &leader_fd));
}

/* Clear all three descriptors, and check that they are clear. */
static void poll_all(void)
{
    assert_ok(kvshm_leader_poll(leader));
    assert_false(is_readable(leader_fd, 0));
    for (int r = 0; r < 2; r++) {
        assert_ok(kvshm_worker_poll(workers[r]));
        assert_false(is_readable(worker_fds[r], 0));
    }
}

static void open_all(struct kvshm_leader_opts opts, struct kvshm_pool_opts pool)
{
    opts.n_ranks = 2;
    open_leader(opts, pool);
    for (int r = 0; r < 2; r++) {
        workers[r] = attach(leader, r, NULL);
        assert_ok(kvshm_worker_fd(workers[r], &worker_fds[r]));
        assert_true(is_readable(worker_fds[r], PATIENCE_MS));
    }
    poll_all();
}

/* Who has been woken, such as "01" for both ranks, or "L" for the leader. Clears all. */
static const char *woken(void)
{
    static char text[4];

    snprintf(text, sizeof(text), "%s%s%s", is_readable(leader_fd, 0) ? "L" : "",
             is_readable(worker_fds[0], 0) ? "0" : "", is_readable(worker_fds[1], 0) ? "1" : "");
    poll_all();
    return text;
}

TEST(a_step_wakes_the_ranks_and_its_end_only_the_leader)
{
    open_all((struct kvshm_leader_opts){0}, (struct kvshm_pool_opts){0});
    for (int i = 0; i < 3; i++) {
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        assert_string_equal(woken(), "01");
        for (int r = 0; r < 2; r++) {
            assert_status(kvshm_step_wait(leader, 0, NULL), KVSHM_TIMED_OUT);
            work(workers[r]);
            assert_string_equal(woken(), "L");
        }
        commit(leader);
        assert_string_equal(woken(), "");
    }
}

TEST(a_message_in_pieces_and_its_replies_move_without_blocking)
{
    static const char question[1000] = "why?";
    const struct kvshm_message *message;
    const void *reply;
    size_t bytes;

    open_all((struct kvshm_leader_opts){.message_bytes = 256}, (struct kvshm_pool_opts){0});
    while (kvshm_message_send(leader, question, sizeof(question), KVSHM_MESSAGE_WANTS_REPLY, 0)) {
        assert_string_equal(woken(), "01");
        for (int r = 0; r < 2; r++)
            assert_status(kvshm_worker_recv(workers[r], 0, &message), KVSHM_TIMED_OUT);
        assert_string_equal(woken(), "L");
    }
    assert_ok(kvshm_worker_recv(workers[1], 0, &message));
    assert_memory_equal(message->data, question, sizeof(question));
    poll_all();
    assert_ok(kvshm_worker_reply(workers[1], "so", 2));
    assert_string_equal(woken(), "L");
    assert_ok(kvshm_message_reply(leader, 1, 0, &reply, &bytes));
}

/* Returns its ticket. */
static uint64_t open_save(void)
{
    uint64_t ticket = 0;

    admit(leader, new_seq(leader, 0, 20));
    for (int i = 0; i < 2; i++) {
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        work(workers[0]);
        ticket = work(workers[1])->transfers[0].ticket;
        commit(leader);
    }
    return ticket;
}

TEST(polling_ends_a_transfer_that_all_ranks_have_reported)
{
    const struct kvshm_connector connector = {sizeof(connector), .begin = save_all,
                                              .end = end_nothing};

    open_all((struct kvshm_leader_opts){0}, (struct kvshm_pool_opts){.connector = &connector});

    uint64_t ticket = open_save();
    for (int r = 0; r < 2; r++) {
        poll_all();
        assert_int_equal(kvshm_leader_stats(leader)->open_transfers, 1);
        assert_ok(kvshm_worker_end_transfer(workers[r], ticket, KVSHM_ALL_TOKENS));
        assert_string_equal(woken(), "L");
    }
    assert_int_equal(kvshm_leader_stats(leader)->open_transfers, 0);
}

TEST(a_leader_without_ranks_is_woken_by_its_own_step)
{
    open_leader((struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS},
                (struct kvshm_pool_opts){0});
    assert_ok(kvshm_leader_poll(leader));
    assert_false(is_readable(leader_fd, 0));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_true(is_readable(leader_fd, PATIENCE_MS));
}

TEST(an_idle_leader_learns_of_a_death)
{
    const int rank = 0;
    pid_t pid = spawn(serve_as_rank, &rank);

    open_leader((struct kvshm_leader_opts){0}, (struct kvshm_pool_opts){0});
    for (assert_ok(kvshm_leader_poll(leader)); kvshm_leader_wait_ranks(leader, 0);
         assert_ok(kvshm_leader_poll(leader)))
        if (!is_readable(leader_fd, 10))
            advance_clock(20 * KVS_MS); /* for a rank that naps before it tries to attach again */
    assert_ok(kvshm_leader_poll(leader));
    kill(pid, SIGKILL);
    join(pid);
    assert_true(is_readable(leader_fd, 0));
    assert_status(kvshm_leader_poll(leader), KVSHM_PEER_DEAD);
    assert_error_has("rank 0");
}

TEST(a_rank_learns_of_a_close)
{
    const struct kvshm_step *step;

    open_all((struct kvshm_leader_opts){0}, (struct kvshm_pool_opts){0});
    close_group(leader);
    assert_true(is_readable(worker_fds[0], 0));
    assert_ok(kvshm_worker_poll(workers[0]));
    assert_status(kvshm_worker_next(workers[0], 0, &step), KVSHM_CLOSED);
}

TEST(a_stall_is_found_without_a_wait_and_a_suspension_is_none)
{
    open_all((struct kvshm_leader_opts){.stall_ms = 1500}, (struct kvshm_pool_opts){0});
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    advance_clock(60 * KVS_S);
    for (int seconds = 0; seconds < 2; seconds++, advance_clock(KVS_S))
        assert_ok(kvshm_leader_poll(leader));
    assert_status(kvshm_leader_poll(leader), KVSHM_STALLED);
}

TEST(a_transfer_that_an_event_loop_awaits_can_stall)
{
    const struct kvshm_connector connector = {sizeof(connector), .begin = save_all,
                                              .end = end_nothing};

    open_all((struct kvshm_leader_opts){.stall_ms = 2500},
             (struct kvshm_pool_opts){.connector = &connector});
    open_save();
    for (int seconds = 0; seconds < 3; seconds++, advance_clock(KVS_S + KVS_MS))
        assert_status(kvshm_transfer_wait(leader, 0), KVSHM_TIMED_OUT);
    assert_status(kvshm_transfer_wait(leader, 0), KVSHM_STALLED);
    assert_error_has("has not ended a transfer");
}

TEST(a_rank_that_awaits_a_message_in_a_step_is_not_blamed)
{
    const struct kvshm_message *message;
    const struct kvshm_step *step;

    open_all((struct kvshm_leader_opts){.stall_ms = 500}, (struct kvshm_pool_opts){0});
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(workers[0]);
    assert_ok(kvshm_worker_next(workers[1], 0, &step));
    assert_status(kvshm_worker_recv(workers[1], 0, &message), KVSHM_TIMED_OUT);
    advance_clock(KVS_S);
    assert_ok(kvshm_leader_poll(leader));
}

TEST(another_groups_start_wakes_nobody)
{
    open_all((struct kvshm_leader_opts){0}, (struct kvshm_pool_opts){0});
    close_group(open_pool(8));
    assert_string_equal(woken(), "");
}

TEST(a_descriptor_also_becomes_readable_as_time_passes)
{
    leader = open_pool(8);
    assert_ok(kvshm_leader_fd(leader, &leader_fd));
    assert_ok(kvshm_leader_poll(leader));
    assert_true(is_readable(leader_fd, PATIENCE_MS));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CLOCK_CASE(a_step_wakes_the_ranks_and_its_end_only_the_leader),
        CLOCK_CASE(a_message_in_pieces_and_its_replies_move_without_blocking),
        CLOCK_CASE(polling_ends_a_transfer_that_all_ranks_have_reported),
        CLOCK_CASE(a_leader_without_ranks_is_woken_by_its_own_step),
        CLOCK_CASE(an_idle_leader_learns_of_a_death),
        CLOCK_CASE(a_rank_learns_of_a_close),
        CLOCK_CASE(a_stall_is_found_without_a_wait_and_a_suspension_is_none),
        CLOCK_CASE(a_transfer_that_an_event_loop_awaits_can_stall),
        CLOCK_CASE(a_rank_that_awaits_a_message_in_a_step_is_not_blamed),
        CLOCK_CASE(another_groups_start_wakes_nobody),
        CLOCK_CASE(a_descriptor_also_becomes_readable_as_time_passes),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
