/* SPDX-License-Identifier: Apache-2.0 */
/* The launcher as a library. tests/cli/run.sh covers the order of signals, through the command. */
#include <pthread.h>
#include <signal.h>

#include "shm/name_reservation.h"
#include "tests/support/support.h"

static struct kvshm_launch *start(uint32_t n_ranks, const char *script)
{
    char *argv[] = {"sh", "-c", (char *)script, NULL};
    const struct kvshm_launch_opts opts = {sizeof(opts), n_ranks, test_name(), .rank_argv = argv};
    struct kvshm_launch *launch;

    return kvshm_launch_start(&opts, &launch) == KVSHM_OK ? launch : NULL;
}

static struct kvshm_exit finish(struct kvshm_launch *launch)
{
    const struct kvshm_exit *outcome;

    assert_ok(kvshm_launch_wait(launch, PATIENCE_MS, &outcome));

    struct kvshm_exit copy = *outcome;
    kvshm_launch_close(launch);
    return copy;
}

TEST(the_first_failure_is_reported_and_stops_the_rest)
{
    struct kvshm_exit outcome = finish(start(3, "[ $KVSHM_RANK = 2 ] && exit 7; exec sleep 600"));

    assert_int_equal(outcome.status, 7);
    assert_int_equal(outcome.rank, 2);
    assert_int_equal(outcome.signo, 0);
}

static void *start_from_thread(void *script)
{
    return start(2, script);
}

TEST(a_spawning_thread_that_exits_kills_nobody)
{
    const struct kvshm_exit *outcome;
    pthread_t thread;
    void *launch;

    assert_int_equal(pthread_create(&thread, NULL, start_from_thread, "exec sleep 600"), 0);
    assert_int_equal(pthread_join(thread, &launch), 0);
    assert_status(kvshm_launch_wait(launch, 300, &outcome), KVSHM_TIMED_OUT);
    assert_status(kvshm_launch_signal(launch, 0), KVSHM_INVALID);
    for (int i = 0; i < 20; i++) /* more than the supervisor may live to read */
        kvshm_launch_signal(launch, SIGINT);
    assert_int_equal(finish(launch).signo, SIGINT);
}

TEST(a_program_that_cannot_run_is_an_error_of_the_start)
{
    char *leader_argv[] = {"sleep", "600", NULL};
    char *rank_argv[] = {"/nonexistent/engine", NULL};
    const struct kvshm_launch_opts opts = {sizeof(opts), 2, NULL, rank_argv,
                                           .leader_argv = leader_argv};
    struct kvshm_launch *launch;

    assert_status(kvshm_launch_start(&opts, &launch), KVSHM_INVALID);
    assert_error_has("cannot run \"/nonexistent/engine\": No such file");
}

/* What the process of a rank does just before its exec, once the leader has made the group. */
static void (*before_rank_exec)(void);

int __real_execvpe(const char *file, char *const argv[], char *const env[]);

int __wrap_execvpe(const char *file, char *const argv[], char *const env[])
{
    if (before_rank_exec && strcmp(file, "/nonexistent/engine") == 0) {
        for (int ms = 0; !object_exists(test_name(), ".sync"); ms++, usleep(1000))
            REQUIRE(ms < PATIENCE_MS);
        before_rank_exec();
    }
    return __real_execvpe(file, argv, env);
}

static void do_nothing(void)
{
}

static void kill_supervisor(void)
{
    kill(getppid(), SIGKILL);
}

/* The leader runs below a shell, so the kernel does not kill it together with the supervisor. */
static enum kvshm_status start_until_rank_exec(void (*action)(void))
{
    char *leader_argv[] = {"sh", "-c", "./examples/leader; true", NULL};
    char *rank_argv[] = {"/nonexistent/engine", NULL};
    const struct kvshm_launch_opts opts = {sizeof(opts), 2, test_name(), rank_argv,
                                           .leader_argv = leader_argv};
    struct kvshm_launch *launch;

    before_rank_exec = action;

    enum kvshm_status status = kvshm_launch_start(&opts, &launch);
    before_rank_exec = NULL;
    return status;
}

TEST(a_rank_that_cannot_run_leaves_nothing_of_the_leaders_group)
{
    assert_status(start_until_rank_exec(do_nothing), KVSHM_INVALID);
    assert_error_has("cannot run \"/nonexistent/engine\": No such file");
    assert_false(object_exists(test_name(), "") || object_exists(test_name(), ".sync"));
}

TEST(a_supervisor_that_is_killed_during_the_start_leaves_nothing)
{
    assert_status(start_until_rank_exec(kill_supervisor), KVSHM_PEER_DEAD);
    assert_error_has("was killed");
    assert_false(object_exists(test_name(), "") || object_exists(test_name(), ".sync"));
}

TEST(a_start_that_fails_leaves_the_callers_own_group_alone)
{
    char *rank_argv[] = {"/nonexistent/engine", NULL};
    const struct kvshm_launch_opts opts = {sizeof(opts), 1, test_name(), .rank_argv = rank_argv};
    struct kvshm_launch *launch;

    open_group((struct kvshm_leader_opts){.name = test_name()}, (struct kvshm_pool_opts){0});
    assert_status(kvshm_launch_start(&opts, &launch), KVSHM_INVALID);
    assert_error_has("cannot run");
    assert_true(object_exists(test_name(), ""));
}

TEST(the_caller_may_lead_and_keeps_its_group)
{
    open_group((struct kvshm_leader_opts){.name = test_name()}, (struct kvshm_pool_opts){0});
    assert_int_equal(finish(start(1, "test -e /dev/shm/kvshm.$KVSHM_NAME")).status, 0);
    assert_true(object_exists(test_name(), ""));
}

static void lead_for_ever(const void *argument)
{
    const struct kvshm_leader_opts opts = {sizeof(opts), .name = test_name()};
    struct kvshm_leader *leader;

    (void)argument;
    REQUIRE(!kvshm_leader_create(&opts, &leader));
    pause();
}

TEST(ranks_are_not_started_into_another_live_group)
{
    spawn(lead_for_ever, NULL);
    attach(NULL, 0, NULL);
    assert_null(start(1, "true"));
    assert_error_has("a live group has that name");
}

TEST(a_caller_that_ignores_sigchld_still_gets_the_status)
{
    signal(SIGCHLD, SIG_IGN);

    struct kvshm_exit outcome = finish(start(1, "exit 3"));
    signal(SIGCHLD, SIG_DFL);
    assert_int_equal(outcome.status, 3);
}

/* Every member holds the pipe open, so its end shows that all of them are gone. */
static void assert_all_gone(int pipe_ends[2])
{
    char byte;

    close(pipe_ends[1]);
    alarm(PATIENCE_MS / 1000);
    assert_int_equal(read(pipe_ends[0], &byte, 1), 0);
    alarm(0);
    close(pipe_ends[0]);
}

TEST(closing_stops_the_members_and_their_children)
{
    int pipe_ends[2];

    assert_int_equal(pipe(pipe_ends), 0);

    struct kvshm_launch *launch = start(2, "sleep 600 & exec sleep 600");
    assert_non_null(launch);
    kvshm_launch_close(launch);
    assert_all_gone(pipe_ends);
}

TEST(a_killed_supervisor_takes_the_group_with_it)
{
    const struct kvshm_exit *outcome;
    int pipe_ends[2];
    char script[128];

    assert_int_equal(pipe(pipe_ends), 0);
    snprintf(script, sizeof(script), "sleep 600 & read go </dev/fd/%d; kill -9 $PPID; wait",
             pipe_ends[0]);

    struct kvshm_launch *launch = start(1, script);
    assert_int_equal(write(pipe_ends[1], "\n", 1), 1);
    assert_status(kvshm_launch_wait(launch, PATIENCE_MS, &outcome), KVSHM_PEER_DEAD);
    kvshm_launch_close(launch);
    assert_all_gone(pipe_ends);
}

/* A whole engine in one member. Its rank leaves, and its leader notices that and closes. */
static void lose_rank_and_close(void)
{
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 1};
    const struct kvshm_worker_opts worker_opts = {sizeof(worker_opts), .device = "host"};
    struct kvshm_leader *leader;
    struct kvshm_worker *worker;

    REQUIRE(!kvshm_leader_create(&opts, &leader));
    REQUIRE(!kvshm_worker_attach(NULL, 0, &worker_opts, PATIENCE_MS, &worker));
    kvshm_worker_detach(worker);
    REQUIRE(kvshm_leader_wait_ranks(leader, PATIENCE_MS) == KVSHM_PEER_DEAD);
    kvshm_leader_close(leader);
}

TEST(a_group_whose_rank_has_left_stays_only_if_a_member_fails)
{
    struct kvshm_exit outcome = finish(start(1, "tests/launch/launch_test lose-rank && exit 3"));

    assert_int_equal(outcome.status, 3);
    assert_true(outcome.has_remains && object_exists(test_name(), ""));
    assert_ok(kvshm_group_remove(test_name()));

    outcome = finish(start(1, "tests/launch/launch_test lose-rank"));
    assert_int_equal(outcome.status, 0);
    assert_false(outcome.has_remains || object_exists(test_name(), ""));
}

TEST(a_leader_that_no_launcher_started_removes_a_group_whose_rank_has_left)
{
    setenv("KVSHM_NAME", test_name(), 1);
    lose_rank_and_close();
    unsetenv("KVSHM_NAME");
    assert_false(object_exists(test_name(), ""));

    /* A launcher that started only the ranks may be gone before the leader is. */
    struct kvshm_leader *leader = open_group(
        (struct kvshm_leader_opts){.name = test_name(), .n_ranks = 1}, (struct kvshm_pool_opts){0});
    int reservation;
    assert_ok(kvs_name_reserve(test_name(), false, &reservation));
    detach(attach(leader, 0, NULL));
    assert_status(kvshm_leader_wait_ranks(leader, PATIENCE_MS), KVSHM_PEER_DEAD);
    close_group(leader);
    close(reservation);
    assert_false(object_exists(test_name(), ""));
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "lose-rank") == 0) {
        lose_rank_and_close();
        return 0;
    }

    const struct CMUnitTest tests[] = {
        CASE(the_first_failure_is_reported_and_stops_the_rest),
        CASE(a_spawning_thread_that_exits_kills_nobody),
        CASE(a_program_that_cannot_run_is_an_error_of_the_start),
        CASE(a_rank_that_cannot_run_leaves_nothing_of_the_leaders_group),
        CASE(a_supervisor_that_is_killed_during_the_start_leaves_nothing),
        CASE(a_start_that_fails_leaves_the_callers_own_group_alone),
        CASE(the_caller_may_lead_and_keeps_its_group),
        CASE(ranks_are_not_started_into_another_live_group),
        CASE(a_caller_that_ignores_sigchld_still_gets_the_status),
        CASE(closing_stops_the_members_and_their_children),
        CASE(a_killed_supervisor_takes_the_group_with_it),
        CASE(a_group_whose_rank_has_left_stays_only_if_a_member_fails),
        CASE(a_leader_that_no_launcher_started_removes_a_group_whose_rank_has_left),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
