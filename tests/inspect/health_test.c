/* SPDX-License-Identifier: Apache-2.0 */
/* Deaths and stalls, as the leader, the other ranks and an inspector learn of them. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>

#include "src/leader/leader.h"
#include "tests/support/clock.h"
#include "tests/support/reports.h"

enum {
    N_RANKS = 4,
    ABORTED = 3
};

static const int ranks[N_RANKS] = {0, 1, 2, 3};

static struct kvshm_leader *open_ranks(uint32_t n_ranks, uint32_t stall_ms)
{
    return open_group(
        (struct kvshm_leader_opts){.n_ranks = n_ranks, .stall_ms = stall_ms, .name = test_name()},
        (struct kvshm_pool_opts){.n_blocks = 8});
}

/* Check the health whenever the descriptor is readable, as an engine's event loop would. */
static enum kvshm_status poll_inspector(struct kvshm_inspector *inspector, int32_t *culprit)
{
    struct pollfd watched = {.events = POLLIN};
    enum kvshm_status status = kvshm_inspector_fd(inspector, &watched.fd);

    while (!status)
        status = poll(&watched, 1, PATIENCE_MS) == 1 ? kvshm_inspector_health(inspector, culprit)
                                                     : KVSHM_TIMED_OUT;
    return status;
}

static enum kvshm_status poll_for_trouble(int32_t *culprit)
{
    struct kvshm_inspector *inspector;
    enum kvshm_status status = kvshm_inspector_open(test_name(), &inspector);

    if (!status)
        status = poll_inspector(inspector, culprit);
    kvshm_inspector_close(inspector);
    return status;
}

TEST(a_stopped_rank_stalls_the_group_by_name_and_leaves_a_post_mortem)
{
    struct kvshm_leader *leader = open_ranks(N_RANKS, 1000);
    pid_t pids[N_RANKS];
    char expected[64];
    int32_t culprit = -2;

    run_clock();
    for (int r = 0; r < N_RANKS; r++)
        pids[r] = spawn(serve_as_rank, &ranks[r]);
    assert_ok(kvshm_leader_wait_ranks(leader, PATIENCE_MS));
    for (int i = 0; i < 40; i++)
        run_step(leader, NULL);
    kill(pids[2], SIGSTOP);
    assert_int_equal(waitpid(pids[2], NULL, WUNTRACED), pids[2]);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    for (uint32_t r = 0; r < N_RANKS; r++)
        assert_eventually(r == 2 ||
                          atomic_load(&kvs_segment_rank(&leader->segment, r)->done) == 41);
    advance_clock(980 * KVS_MS); /* the rest is real time, so that the descriptor's timer fires */

    snprintf(expected, sizeof(expected), "(pid %d, step 40, ", pids[2]);
    assert_status(poll_for_trouble(&culprit), KVSHM_STALLED);
    assert_int_equal(culprit, 2);
    assert_status(kvshm_step_wait(leader, PATIENCE_MS, NULL), KVSHM_STALLED);
    assert_error_has("rank 2 of group");
    assert_error_has(expected);
    assert_error_has(" s) has stalled: step 41 has not moved for");

    const struct kvshm_report *report = report_on(test_name());
    assert_true(report->health == KVSHM_STALLED && report->ranks[2].age_ms >= 1000);
    check_text(report->trouble, expected, __FILE__, __LINE__);
    kvshm_report_free(report);
    close_group(leader);
    report = report_on(test_name());
    check_text(report->trouble, "; it had seen that rank 2 of group", __FILE__, __LINE__);
    kvshm_report_free(report);
}

static enum kvshm_status step_status_after(struct kvshm_leader *leader, uint64_t ns)
{
    advance_clock(ns);
    return kvshm_step_wait(leader, 0, NULL);
}

static void *listen_once(void *worker)
{
    const struct kvshm_message *message;

    REQUIRE(!kvshm_worker_recv(worker, PATIENCE_MS, &message));
    return NULL;
}

TEST(idling_a_declared_phase_and_waiting_for_the_leader_are_no_stalls)
{
    struct kvshm_leader *leader = open_ranks(2, 1);
    struct kvshm_worker *workers[] = {attach(leader, 0, NULL), attach(leader, 1, NULL)};
    const struct kvshm_message *message;
    const struct kvshm_step *step;

    advance_clock(KVS_S);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    assert_status(kvshm_worker_declare(workers[1], "", 1), KVSHM_INVALID);
    assert_ok(kvshm_worker_declare(workers[1], "warm-up", PATIENCE_MS));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_status(step_status_after(leader, 10 * KVS_S), KVSHM_TIMED_OUT);

    assert_ok(kvshm_worker_declare(workers[1], "warm-up", 500));
    assert_status(step_status_after(leader, 500 * KVS_MS - 1), KVSHM_TIMED_OUT);
    assert_status(step_status_after(leader, 1), KVSHM_STALLED);
    assert_error_has("rank 1 of group");
    assert_error_has("step 0, warm-up for");

    work(workers[1]);
    assert_ok(kvshm_worker_next(workers[0], 0, &step));

    pthread_t listener;
    assert_int_equal(pthread_create(&listener, NULL, listen_once, workers[0]), 0);
    assert_eventually(atomic_load(&kvs_segment_rank(&leader->segment, 0)->phase) ==
                      KVS_PHASE_LISTENING);
    assert_status(step_status_after(leader, 10 * KVS_MS), KVSHM_TIMED_OUT);
    assert_error_has("step 1, listening for");
    assert_ok(kvshm_message_send(leader, "mask", 4, 0, 0));
    pthread_join(listener, NULL);

    /* One that has given up listening is at work again. */
    assert_status(kvshm_worker_recv(workers[0], 0, &message), KVSHM_TIMED_OUT);
    assert_status(step_status_after(leader, KVS_MS - 1), KVSHM_TIMED_OUT);
    assert_status(step_status_after(leader, 1), KVSHM_STALLED);
    assert_ok(kvshm_worker_done(workers[0], NULL, 0, 0));
    commit(leader);
    close_group(leader);
    assert_false(object_exists(test_name(), ""));
}

TEST(a_declaration_that_ran_out_long_ago_takes_no_blame)
{
    struct kvshm_leader *leader = open_ranks(2, 20);
    struct kvshm_worker *workers[] = {attach(leader, 0, NULL), attach(leader, 1, NULL)};
    const struct kvshm_step *step;

    assert_ok(kvshm_worker_declare(workers[1], "warm-up", 1));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_worker_next(workers[1], 0, &step));
    assert_status(step_status_after(leader, 20 * KVS_MS - 1), KVSHM_TIMED_OUT);
    assert_status(step_status_after(leader, 1), KVSHM_STALLED);
    assert_error_has("rank 0 of group");
}

TEST(a_rank_that_holds_up_a_restart_has_stalled)
{
    struct kvshm_leader *leader = open_group(
        (struct kvshm_leader_opts){.n_ranks = 2, .stall_ms = 20, .recovery_ms = PATIENCE_MS},
        (struct kvshm_pool_opts){.n_blocks = 8});

    attach(leader, 1, NULL);
    detach(attach(leader, 0, NULL));
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    advance_clock(20 * KVS_MS - 1);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
    advance_clock(1);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_STALLED);
    assert_error_has("rank 1 of group");
    assert_error_has("a restart has waited for");
}

TEST(the_descriptor_is_quiet_while_all_is_well)
{
    struct kvshm_leader *leader = open_ranks(1, 0);
    struct kvshm_worker *worker = attach(leader, 0, NULL);
    struct pollfd watched = {.events = POLLIN};
    struct kvshm_inspector *inspector;

    assert_ok(kvshm_inspector_open(test_name(), &inspector));
    assert_ok(kvshm_inspector_fd(inspector, &watched.fd));
    assert_ok(kvshm_inspector_health(inspector, NULL));
    run_step(leader, worker);
    assert_int_equal(poll(&watched, 1, 120), 0);
    close_group(leader);
    assert_int_equal(poll(&watched, 1, PATIENCE_MS), 1);
    assert_status(kvshm_inspector_health(inspector, NULL), KVSHM_CLOSED);
    kvshm_inspector_close(inspector);
}

/* A collective that nobody ever completes. Each rank says that it is in by finishing step 1. */
static void enter_collective(const void *argument)
{
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    int32_t culprit = -2;

    REQUIRE(!kvshm_worker_attach(test_name(), *(const int *)argument, NULL, PATIENCE_MS, &worker));
    REQUIRE(!kvshm_worker_next(worker, PATIENCE_MS, &step) &&
            !kvshm_worker_done(worker, NULL, 0, 0));
    REQUIRE(poll_for_trouble(&culprit) == KVSHM_PEER_DEAD && culprit >= 0);
    _exit(ABORTED);
}

TEST(every_survivor_in_a_collective_hears_of_a_dead_rank)
{
    struct kvshm_leader *leader = open_ranks(N_RANKS, 0);
    pid_t pids[N_RANKS];

    for (int r = 0; r < N_RANKS; r++)
        pids[r] = spawn(enter_collective, &ranks[r]);
    run_step(leader, NULL);
    kill(pids[1], SIGKILL);
    for (int r = 0; r < N_RANKS; r++)
        assert_int_equal(join(pids[r]), r == 1 ? 128 + SIGKILL : ABORTED);
    assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_PEER_DEAD);
    close_group(leader);

    const struct kvshm_report *report = report_on(test_name());
    assert_true(!report->leader_is_alive && !report->ranks[1].is_alive && report->committed == 1);
    kvshm_report_free(report);
    assert_ok(kvshm_group_remove(test_name()));
}

static void lead_until_killed(const void *argument)
{
    struct kvshm_leader *leader = open_ranks(1, 0);

    (void)argument;
    REQUIRE(!kvshm_leader_wait_ranks(leader, PATIENCE_MS));
    pause();
}

TEST(a_rank_that_waits_for_something_else_hears_of_a_dead_leader)
{
    pid_t pid = spawn(lead_until_killed, NULL);
    struct kvshm_inspector *inspector;
    int32_t culprit = -2;

    assert_ok(kvshm_worker_report(attach(NULL, 0, NULL), 8));
    assert_ok(kvshm_inspector_open(test_name(), &inspector));
    assert_ok(kvshm_inspector_fd(inspector, &(int){0}));
    assert_ok(kvshm_inspector_health(inspector, NULL));
    kill(pid, SIGKILL);
    assert_status(poll_inspector(inspector, &culprit), KVSHM_PEER_DEAD);
    assert_int_equal(culprit, KVSHM_THE_LEADER);
    assert_error_has("step 0) is dead");
    kvshm_inspector_close(inspector);
}

TEST(garbage_in_a_ranks_part_gives_the_leader_an_error_or_nothing)
{
    uint64_t random = 1;
    int n_errors = 0;

    for (int round = 0; round < 300; round++) {
        struct kvshm_leader *leader =
            open_group((struct kvshm_leader_opts){.reply_bytes = 64, .name = test_name()},
                       (struct kvshm_pool_opts){.n_blocks = 8, .host_blocks = 4});
        struct kvshm_worker *worker = attach(leader, 0, NULL);
        struct kvs_rank *part = kvs_segment_rank(&leader->segment, 0);
        uint32_t *words[] = {(uint32_t *)part, (uint32_t *)part->reports,
                             (uint32_t *)kvs_layout_reply(&leader->segment.params, part, 0)};
        const uint32_t n_words[] = {offsetof(struct kvs_rank, rank_wakeup) / 4, 4, 16};
        const void *reply;
        size_t bytes = 0;
        uint32_t kv[8] = {0};

        assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
        assert_ok(kvshm_worker_register(worker, &(struct kvshm_buffer){kv, sizeof(*kv)}, 1));
        admit(leader, new_seq(leader, 0, 40));
        run_step(leader, worker);
        assert_ok(kvshm_step_publish(leader, NULL, 0));
        work(worker);
        for (size_t i = 0; i < 30; i++)
            words[i % 3][next_random(&random, n_words[i % 3])] =
                next_random(&random, i % 2 ? 4 : UINT32_MAX);
        n_errors += kvshm_step_wait(leader, 0, NULL) ||
                    kvshm_step_reply(leader, 0, &reply, &bytes) ||
                    kvshm_step_commit(leader, NULL, 0);
        assert_in_range(bytes, 0, 64);
        assert_ok(kvshm_leader_audit(leader));
        close_all(NULL);
    }
    assert_true(n_errors > 100);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CLOCK_CASE(a_stopped_rank_stalls_the_group_by_name_and_leaves_a_post_mortem),
        CLOCK_CASE(idling_a_declared_phase_and_waiting_for_the_leader_are_no_stalls),
        CLOCK_CASE(a_declaration_that_ran_out_long_ago_takes_no_blame),
        CLOCK_CASE(a_rank_that_holds_up_a_restart_has_stalled),
        CASE(the_descriptor_is_quiet_while_all_is_well),
        CASE(every_survivor_in_a_collective_hears_of_a_dead_rank),
        CASE(a_rank_that_waits_for_something_else_hears_of_a_dead_leader),
        CASE(garbage_in_a_ranks_part_gives_the_leader_an_error_or_nothing),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
