/* SPDX-License-Identifier: Apache-2.0 */
/* Real processes: steps that cross between them, sleeping, stalls and deaths. */
#include <signal.h>
#include <sys/wait.h>

#include "src/leader/leader.h"
#include "tests/support/support.h"

enum {
    N_RANKS = 4,
    N_STEPS = 10000,
    PAYLOAD_WORDS = 64
};

static const int ranks[N_RANKS] = {0, 1, 2, 3};

static struct kvshm_leader *start(void (*body)(const void *), pid_t pids[N_RANKS])
{
    for (int r = 0; r < N_RANKS; r++)
        pids[r] = spawn(body, &ranks[r]);

    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.n_ranks = N_RANKS, .name = test_name()},
                   (struct kvshm_pool_opts){.n_blocks = 64, .max_seqs = 4, .max_seq_tokens = 128});
    assert_ok(kvshm_leader_wait_ranks(leader, PATIENCE_MS));
    return leader;
}

static uint64_t digest_of(uint64_t digest, const int32_t *cells, size_t n)
{
    while (n--)
        digest = digest * 1000003 + (uint32_t)*cells++;
    return digest;
}

/* A rank that checks each payload, pauses at random, and replies with a digest of its table. */
static void check_and_digest(const void *argument)
{
    uint64_t random = (uint64_t) * (const int *)argument;
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    const struct kvshm_view *view;
    uint64_t number = 0;

    REQUIRE(!kvshm_worker_attach(test_name(), (int)random, NULL, PATIENCE_MS, &worker));
    while (kvshm_worker_next(worker, PATIENCE_MS, &step) == KVSHM_OK) {
        if (next_random(&random, 100) == 0)
            usleep(next_random(&random, 300));
        REQUIRE(step->number == ++number);
        for (uint64_t i = 0; i < PAYLOAD_WORDS; i++)
            REQUIRE(((const uint64_t *)step->payload)[i] == number * (i + 1));
        REQUIRE(!kvshm_worker_upload(worker, NULL) && !kvshm_worker_view(worker, 0, &view));

        uint64_t digest = digest_of(number, view->table, 32);
        REQUIRE(!kvshm_worker_done(worker, &digest, sizeof(digest), PATIENCE_MS));
    }
    REQUIRE(number == N_STEPS);
}

static void commit_digest(struct kvshm_leader *leader, uint64_t expected)
{
    assert_ok(kvshm_step_wait(leader, PATIENCE_MS, NULL));
    for (uint32_t r = 0; r < N_RANKS; r++) {
        const void *reply;
        size_t bytes;

        assert_ok(kvshm_step_reply(leader, r, &reply, &bytes));
        assert_int_equal(*(const uint64_t *)reply, expected);
    }
    assert_ok(kvshm_step_commit(leader, NULL, 0));
}

TEST(lagging_ranks_all_see_every_step_whole)
{
    pid_t pids[N_RANKS];
    struct kvshm_leader *leader = start(check_and_digest, pids);
    kvshm_seq seqs[2] = {0};
    uint64_t random = 1;
    uint64_t previous = 0;

    for (uint64_t step = 1; step <= N_STEPS; step++) {
        uint64_t payload[PAYLOAD_WORDS];
        kvshm_seq *seq = &seqs[step % 2];

        if (*seq)
            assert_ok(kvshm_seq_free(leader, *seq));
        *seq = new_seq(leader, next_random(&random, 8), 1 + next_random(&random, 128));
        assert_ok(kvshm_seq_admit(leader, *seq, 128, NULL, NULL));
        for (uint64_t i = 0; i < PAYLOAD_WORDS; i++)
            payload[i] = step * (i + 1);
        assert_ok(kvshm_step_publish(leader, payload, sizeof(payload)));

        uint64_t digest = digest_of(step, leader->cache.tables[0].cells, 32);
        if (step > 1)
            commit_digest(leader, previous);
        previous = digest;
    }
    commit_digest(leader, previous);
    close_group(leader);
    for (int r = 0; r < N_RANKS; r++)
        assert_int_equal(join(pids[r]), 0);
}

TEST(idle_ranks_go_to_sleep)
{
    pid_t pids[N_RANKS];
    struct kvshm_leader *leader = start(serve_as_rank, pids);

    for (uint32_t r = 0; r < N_RANKS; r++) {
        struct kvs_wakeup *wakeup = &kvs_segment_rank(&leader->segment, r)->rank_wakeup;

        assert_eventually(atomic_load(&wakeup->waiters));
    }
    run_step(leader, NULL);
}

TEST(a_stalled_rank_is_named_with_its_pid_step_and_phase)
{
    pid_t pids[N_RANKS];
    struct kvshm_leader *leader = start(serve_as_rank, pids);
    char expected[64];
    int status;

    for (int i = 0; i < 40; i++)
        run_step(leader, NULL);
    kill(pids[2], SIGSTOP);
    assert_int_equal(waitpid(pids[2], &status, WUNTRACED), pids[2]);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    do /* until the lower ranks have finished the step */
        assert_status(kvshm_step_wait(leader, 20, NULL), KVSHM_TIMED_OUT);
    while (kvshm_leader_stats(leader)->blamed_rank != 2);
    snprintf(expected, sizeof(expected), "(pid %d, step 40, ", pids[2]);
    assert_error_has(expected);
    assert_error_has(" s) has not finished step 41");
    kill(pids[2], SIGCONT);
    commit(leader);
}

TEST(a_dead_rank_is_found_while_the_leader_waits_for_another)
{
    pid_t pids[N_RANKS];
    struct kvshm_leader *leader = start(serve_as_rank, pids);
    int status;

    kill(pids[0], SIGSTOP); /* as if in a collective with the victim */
    assert_int_equal(waitpid(pids[0], &status, WUNTRACED), pids[0]);
    kill(pids[3], SIGKILL); /* and it stays a zombie */
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_status(kvshm_step_wait(leader, PATIENCE_MS, NULL), KVSHM_PEER_DEAD);
    assert_status(kvshm_step_commit(leader, NULL, 0), KVSHM_PEER_DEAD);
    assert_error_has("is dead");
    assert_int_equal(kvshm_leader_stats(leader)->blamed_rank, 3);
}

TEST(a_rank_that_has_left_fails_only_what_it_did_not_finish)
{
    struct kvshm_leader *leader = open_group((struct kvshm_leader_opts){.n_ranks = 2},
                                             (struct kvshm_pool_opts){.n_blocks = 8});
    struct kvshm_worker *leaving = attach(leader, 0, NULL);
    struct kvshm_worker *staying = attach(leader, 1, NULL);

    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(leaving);
    detach(leaving);
    assert_status(kvshm_step_wait(leader, 0, NULL), KVSHM_TIMED_OUT);
    work(staying);
    commit(leader);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_status(kvshm_step_wait(leader, PATIENCE_MS, NULL), KVSHM_PEER_DEAD);
    assert_error_has("has left the group");
}

/* A leader whose forked child lives on until the test closes the pipe. */
static void lead_and_fork(const void *argument)
{
    const int *pipe_ends = argument;
    const struct kvshm_leader_opts opts = {sizeof(opts), .name = test_name()};
    struct kvshm_leader *leader;
    char byte;

    REQUIRE(!kvshm_leader_create(&opts, &leader));
    close(pipe_ends[1]);
    if (fork() == 0)
        _exit((int)read(pipe_ends[0], &byte, 1));
    REQUIRE(!kvshm_leader_wait_ranks(leader, PATIENCE_MS));
    raise(SIGKILL);
}

TEST(a_rank_learns_of_the_leaders_death_though_its_child_lives)
{
    const struct kvshm_step *step;
    int pipe_ends[2];

    assert_int_equal(pipe(pipe_ends), 0);
    spawn(lead_and_fork, pipe_ends);
    assert_status(kvshm_worker_next(attach(NULL, 0, NULL), PATIENCE_MS, &step), KVSHM_PEER_DEAD);
    assert_error_has("died");
    close(pipe_ends[0]);
    close(pipe_ends[1]);

    struct kvshm_worker *late;
    assert_status(kvshm_worker_attach(test_name(), 0, NULL, 1, &late), KVSHM_TIMED_OUT);
    assert_error_has("its leader is gone");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(lagging_ranks_all_see_every_step_whole),
        CASE(idle_ranks_go_to_sleep),
        CASE(a_stalled_rank_is_named_with_its_pid_step_and_phase),
        CASE(a_dead_rank_is_found_while_the_leader_waits_for_another),
        CASE(a_rank_that_has_left_fails_only_what_it_did_not_finish),
        CASE(a_rank_learns_of_the_leaders_death_though_its_child_lives),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
