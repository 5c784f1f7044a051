/* SPDX-License-Identifier: Apache-2.0 */
/* The communicator against the stand-in NCCL. This shows the calls, their order and the waits. */
#include <dlfcn.h>
#include <signal.h>
#include <sys/wait.h>

#include "tests/support/support.h"
#include "tests/workers/fake_cuda.h"
#include "tests/workers/fake_nccl.h"
#include "workers/nccl/library.h"

static struct fake_cuda *cuda;
static struct fake_nccl *nccl;

/* This loads the fake NCCL by its path, as PyTorch does. The library must find that copy. */
static struct kvshm_leader *open_ranks(uint32_t n_ranks, uint32_t recovery_ms, const char *fault)
{
    cuda = dlsym(dlopen("tests/workers/fake/libcuda.so.1", RTLD_NOW), "fake_cuda");
    nccl = dlsym(dlopen("tests/workers/fake/libnccl.so.2", RTLD_NOW), "fake_nccl");
    assert_non_null(nccl);
    *nccl = (struct fake_nccl){0};
    setenv("FAKE_NCCL", fault, 1);
    unsetenv("FAKE_NCCL_VERSION");
    return open_group((struct kvshm_leader_opts){.n_ranks = n_ranks,
                                                 .recovery_ms = recovery_ms,
                                                 .name = test_name()},
                      (struct kvshm_pool_opts){.n_blocks = 8});
}

static struct kvshm_worker *attach_and_connect(const char *device)
{
    struct kvshm_worker *worker = attach(NULL, 0, device);
    void *comm;

    assert_ok(kvshm_worker_comm(worker, PATIENCE_MS, &comm));
    assert_non_null(comm);
    return worker;
}

/* A rank that adds its number to a sum in each step, unless the payload tells it to die or fail. */
static void serve(const void *argument)
{
    const struct kvshm_worker_opts opts = {sizeof(opts), .device = "cuda"};
    int rank = *(const int *)argument;
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    void *comm;

    REQUIRE(!kvshm_worker_attach(test_name(), rank, &opts, PATIENCE_MS, &worker) &&
            !kvshm_worker_comm(worker, PATIENCE_MS, &comm));
    while (kvshm_worker_next(worker, PATIENCE_MS, &step) == KVSHM_OK) {
        const char *order = rank == 1 && step->payload_bytes ? step->payload : "";
        uint64_t sum = (uint64_t)rank;

        if (rank == 1 && step->payload_bytes > strlen("fail"))
            REQUIRE(!kvshm_worker_recv(worker, PATIENCE_MS, &(const struct kvshm_message *){NULL}));
        if (*order == 'd')
            raise(SIGKILL);
        if (*order == 'f' || kvshm_worker_sum(worker, &sum, PATIENCE_MS))
            REQUIRE(!kvshm_worker_fail(worker, "no sum", PATIENCE_MS));
        else
            REQUIRE(!kvshm_worker_done(worker, &sum, sizeof(sum), PATIENCE_MS));
    }
    kvshm_worker_detach(worker);
}

static const int ranks[] = {0, 1, 2, 3};

static void take_step(struct kvshm_leader *leader, struct kvshm_worker *worker, const char *order)
{
    const struct kvshm_step *step;

    assert_ok(kvshm_step_publish(leader, order, strlen(order)));
    assert_ok(kvshm_worker_next(worker, PATIENCE_MS, &step));
}

static void assert_sums_to(struct kvshm_leader *leader, struct kvshm_worker *worker,
                           uint64_t expected)
{
    uint64_t sum = 0;

    take_step(leader, worker, "");
    assert_ok(kvshm_worker_sum(worker, &sum, PATIENCE_MS));
    assert_int_equal(sum, expected);
    assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    commit(leader);
}

TEST(it_calls_id_init_all_reduce_finalize_destroy_with_either_back_end)
{
    for (int i = 0; i < 2; i++) {
        open_ranks(1, 0, "");
        detach(attach_and_connect(i ? "cuda" : "host"));
        assert_string_equal(nccl->log,
                            "GetUniqueId CommInitRankConfig AllReduce CommFinalize CommDestroy ");
        assert_int_equal(cuda->n_resources, 0);
        assert_int_equal(cuda->context_depth, 0);
        close_all(NULL);
    }
}

TEST(it_spans_the_ranks_before_the_pool_exists)
{
    close_group(open_ranks(1, 0, ""));

    struct kvshm_leader *leader = open_group(
        (struct kvshm_leader_opts){.n_ranks = 3, .name = test_name()}, (struct kvshm_pool_opts){0});
    spawn(serve, &ranks[1]);
    spawn(serve, &ranks[2]);

    struct kvshm_worker *worker = attach_and_connect("cuda");
    assert_ok(kvshm_leader_reserve(leader,
                                   &(struct kvshm_pool_opts){sizeof(struct kvshm_pool_opts),
                                                             .n_blocks = 8, .max_seq_tokens = 64}));
    for (int i = 0; i < 5; i++)
        assert_sums_to(leader, worker, 3);
}

TEST(a_rank_that_does_not_come_is_named_and_the_call_can_be_repeated)
{
    void *comm;

    open_ranks(2, 0, "");

    struct kvshm_worker *worker = attach(NULL, 0, "cuda");
    assert_status(kvshm_worker_comm(worker, 5, &comm), KVSHM_TIMED_OUT);
    assert_error_has("rank 1 of group");
    assert_error_has("(not attached) has not joined the communicator");
    spawn(serve, &ranks[1]);
    assert_ok(kvshm_worker_comm(worker, PATIENCE_MS, &comm));
}

TEST(a_start_that_hangs_or_is_wrong_fails_by_its_deadline_and_names_the_phase)
{
    static const char *const cases[][2] = {
        {"slow-init", "NCCL is still initialising after"},
        {"hang", "the first all-reduce has not returned after"},
        {"wrong-sum", "the first all-reduce gave a wrong sum; if the GPUs' peer access"},
        {"duplicate", "\"invalid usage\": Duplicate GPU detected"},
    };

    for (size_t i = 0; i < COUNT(cases); i++) {
        struct kvshm_leader *leader = open_ranks(1, 0, cases[i][0]);
        struct kvshm_worker *worker = attach(NULL, 0, "cuda");
        void *comm;

        assert_int_not_equal(kvshm_worker_comm(worker, i < 2 ? 100 : PATIENCE_MS, &comm), KVSHM_OK);
        assert_error_has(cases[i][1]);
        if (i == 1 || i == 2)
            assert_error_has("set NCCL_P2P_DISABLE=1");
        assert_null(comm);
        assert_status(kvshm_leader_wait_ranks(leader, 0), KVSHM_TIMED_OUT);
        detach(worker);
        check_text(nccl->log, "CommAbort", __FILE__, __LINE__);
        close_all(NULL);
    }
}

TEST(a_version_before_2_27_is_refused_by_its_number_and_path_before_any_call)
{
    static const char *const cases[][2] = {
        {"21806", "2.18.6"}, {"22501", "2.25.1"}, {"22606", "2.26.6"}, {"2804", "2.8.4"}};
    struct kvshm_leader *leader = open_ranks(1, 0, "slow-init");
    struct kvshm_worker *worker = attach(NULL, 0, "cuda");
    void *comm;

    for (size_t i = 0; i < COUNT(cases); i++) {
        setenv("FAKE_NCCL_VERSION", cases[i][0], 1);
        assert_status(kvshm_worker_comm(worker, 0, &comm), KVSHM_INVALID);
        assert_error_has(cases[i][1]);
        assert_error_has("tests/workers/fake/libnccl.so.2");
        assert_error_has("2.27 or later");
        assert_string_equal(nccl->log, "");
    }
    setenv("FAKE_NCCL", "", 1);
    setenv("FAKE_NCCL_VERSION", "22703", 1);
    assert_ok(kvshm_worker_comm(worker, PATIENCE_MS, &comm));
    assert_sums_to(leader, worker, 0);
}

TEST(only_the_primary_context_is_accepted_and_the_check_does_not_create_that)
{
    struct kvs_cuda_driver driver;
    kvs_cu_context primary;
    static char own;
    void *comm;

    for (int has_primary = 0; has_primary < 2; has_primary++) {
        open_ranks(1, 0, "");
        assert_ok(kvs_cuda_load(&driver));
        if (has_primary)
            driver.DevicePrimaryCtxRetain(&primary, 0);

        struct kvshm_worker *worker = attach_with(
            NULL, 0, (struct kvshm_worker_opts){.device = "cuda", .cuda_context = &own});
        *cuda->log = '\0';
        assert_status(kvshm_worker_comm(worker, PATIENCE_MS, &comm), KVSHM_INVALID);
        assert_error_has("not the primary one of GPU 0");
        assert_string_equal(nccl->log, "");
        assert_int_equal(strstr(cuda->log, "cuDevicePrimaryCtxRetain") != NULL, has_primary);
        close_all(NULL);
    }

    open_ranks(1, 0, "");
    assert_ok(kvshm_worker_comm(
        attach_with(NULL, 0, (struct kvshm_worker_opts){.device = "cuda", .cuda_context = primary}),
        PATIENCE_MS, &comm));
    close_all(NULL);
    driver.DevicePrimaryCtxRelease(0);
    assert_int_equal(cuda->n_resources, 0);
}

TEST(a_collective_may_be_queued_when_its_call_returns)
{
    struct kvshm_leader *leader = open_ranks(2, 0, "quick");

    spawn(serve, &ranks[1]);
    assert_sums_to(leader, attach_and_connect("cuda"), 1);
}

TEST(a_rank_detaches_though_destroying_waits_for_a_peer_that_stays)
{
    struct kvshm_leader *leader = open_ranks(2, 0, "linked");
    pid_t pid = spawn(serve, &ranks[1]);
    siginfo_t exit = {0};

    assert_sums_to(leader, attach_and_connect("cuda"), 1);
    close_group(leader);
    assert_eventually(waitid(P_PID, (id_t)pid, &exit, WEXITED | WNOHANG | WNOWAIT) == 0 &&
                      exit.si_pid == pid);
    assert_int_equal(join(pid), 0);
}

/* Queue a collective as an engine does, on a stream of its own. */
static void queue_collective(struct kvshm_worker *worker)
{
    struct kvs_cuda_driver driver;
    struct kvs_nccl calls;
    kvs_cu_context context;
    static uint64_t word;
    void *comm;

    assert_ok(kvs_cuda_load(&driver));
    assert_ok(kvs_nccl_load(&calls));
    assert_ok(kvshm_worker_comm(worker, 0, &comm));
    assert_ok(kvshm_worker_upload(worker, NULL));
    driver.CtxPushCurrent((kvs_cu_context)&word);

    uintptr_t address = 2 * (uintptr_t)&word - (uintptr_t)cuda->host_address(&word);
    void *on_device = (void *)address; /* NOLINT(performance-no-int-to-ptr) */
    assert_int_equal(
        calls.AllReduce(on_device, on_device, 1, KVS_NCCL_UINT64, KVS_NCCL_SUM, comm, NULL),
        KVS_NCCL_IN_PROGRESS);
    driver.CtxPopCurrent(&context);
}

TEST(a_death_ends_both_sorts_of_wait_for_a_collective_and_its_step_cannot_succeed)
{
    for (int waits_first = 0; waits_first < 2; waits_first++) {
        struct kvshm_leader *leader = open_ranks(2, 0, "");
        void *comm;

        spawn(serve, &ranks[1]);

        struct kvshm_worker *worker = attach_and_connect("cuda");
        take_step(leader, worker, "die");
        queue_collective(worker);
        if (waits_first)
            assert_status(kvshm_worker_wait_stream(worker, NULL, PATIENCE_MS), KVSHM_PEER_DEAD);
        assert_status(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS), KVSHM_PEER_DEAD);
        assert_error_has("its communicator was aborted: rank 1 of group");
        assert_error_has("is dead");
        assert_status(kvshm_worker_comm(worker, 0, &comm), KVSHM_PEER_DEAD);
        assert_ok(kvshm_worker_fail(worker, "no sum", PATIENCE_MS));
        assert_string_equal(nccl->log,
                            "GetUniqueId CommInitRankConfig AllReduce AllReduce CommAbort ");
        assert_status(kvshm_step_wait(leader, PATIENCE_MS, NULL), KVSHM_PEER_DEAD);
        assert_error_has("rank 1 of group");
        close_all(NULL);
    }
}

TEST(it_is_made_again_for_a_ranks_successor)
{
    struct kvshm_leader *leader = open_ranks(3, PATIENCE_MS, "");
    pid_t pid = spawn(serve, &ranks[1]);
    const struct kvshm_step *step;
    uint64_t sum = 0;

    spawn(serve, &ranks[2]);

    struct kvshm_worker *worker = attach_and_connect("cuda");
    for (int round = 0; round < 3; round++) {
        take_step(leader, worker, "die");
        assert_status(kvshm_worker_sum(worker, &sum, PATIENCE_MS), KVSHM_PEER_DEAD);
        assert_ok(kvshm_worker_fail(worker, "no sum", PATIENCE_MS));
        join(pid);
        pid = spawn(serve, &ranks[1]);
        for (int i = 0; kvshm_leader_wait_ranks(leader, 1) && i < PATIENCE_MS; i++)
            assert_status(kvshm_worker_next(worker, 1, &step), KVSHM_TIMED_OUT);
        assert_sums_to(leader, worker, 3);
    }
}

TEST(each_stage_has_its_own_and_both_outlive_a_death_in_one)
{
    close_group(open_ranks(1, 0, ""));

    struct kvshm_leader *leader = open_group(
        (struct kvshm_leader_opts){
            .n_ranks = 4, .n_stages = 2, .recovery_ms = PATIENCE_MS, .name = test_name()},
        (struct kvshm_pool_opts){.n_blocks = 8});
    pid_t pid = spawn(serve, &ranks[1]);
    const void *reply;
    uint64_t sum = 0;

    spawn(serve, &ranks[2]);
    spawn(serve, &ranks[3]);

    struct kvshm_worker *worker = attach_and_connect("cuda");
    assert_sums_to(leader, worker, 0 + 1);
    take_step(leader, worker, "die");
    assert_status(kvshm_worker_sum(worker, &sum, PATIENCE_MS), KVSHM_PEER_DEAD);
    assert_ok(kvshm_worker_fail(worker, "no sum", PATIENCE_MS));
    join(pid);
    spawn(serve, &ranks[1]);
    for (int i = 0; kvshm_leader_wait_ranks(leader, 1) && i < PATIENCE_MS; i++)
        assert_status(kvshm_worker_next(worker, 1, &(const struct kvshm_step *){0}),
                      KVSHM_TIMED_OUT);

    take_step(leader, worker, "");
    assert_ok(kvshm_worker_sum(worker, &sum, PATIENCE_MS));
    assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    assert_ok(kvshm_step_wait(leader, PATIENCE_MS, NULL));
    assert_ok(kvshm_step_reply(leader, KVSHM_LAST_STAGE, &reply, &(size_t){0}));
    assert_int_equal(*(const uint64_t *)reply, 2 + 3);
}

TEST(a_failed_step_or_an_error_of_nccls_costs_one_step_and_a_new_communicator)
{
    struct kvshm_leader *leader = open_ranks(2, 0, "");
    const struct kvshm_message *message;

    spawn(serve, &ranks[1]);

    struct kvshm_worker *worker = attach_and_connect("cuda");
    for (int i = 0; i < 2; i++) {
        take_step(leader, worker, i ? "" : "fail when we are in");
        queue_collective(worker);
        if (!i) {
            assert_ok(kvshm_message_send(leader, "", 0, 0, 0));
            assert_ok(kvshm_worker_recv(worker, 0, &message));
        }
        nccl->async_error = i ? 6 : 0;
        assert_status(kvshm_worker_wait_stream(worker, NULL, PATIENCE_MS), KVSHM_PEER_DEAD);
        assert_error_has(i ? "remote error" : "failed step 1");
        assert_ok(kvshm_worker_fail(worker, "no sum", PATIENCE_MS));
        assert_ok(kvshm_step_discard(leader, PATIENCE_MS));
        assert_sums_to(leader, worker, 1);
    }
}

TEST(a_failed_steps_collective_never_meets_that_of_the_next)
{
    struct kvshm_leader *leader = open_ranks(2, 0, "");
    const struct kvshm_step *step;

    spawn(serve, &ranks[1]);

    struct kvshm_worker *worker = attach_and_connect("cuda");
    assert_ok(kvshm_step_publish(leader, "fail", 4));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_status(kvshm_step_wait(leader, PATIENCE_MS, NULL), KVSHM_STEP_FAILED);
    for (int i = 0; i < 2; i++) {
        assert_ok(kvshm_worker_next(worker, PATIENCE_MS, &step));
        if (!i)
            assert_status(kvshm_worker_sum(worker, &(uint64_t){0}, PATIENCE_MS), KVSHM_PEER_DEAD);
        assert_ok(kvshm_worker_fail(worker, "no sum", PATIENCE_MS));
    }
    assert_ok(kvshm_step_discard(leader, PATIENCE_MS));
    assert_sums_to(leader, worker, 1);
}

/* The leader's thread is rank 0 here, so nobody could make the communicator during the discard. */
TEST(a_late_rank_takes_a_discarded_step_without_waiting_for_a_communicator)
{
    struct kvshm_leader *leader = open_ranks(2, 0, "");
    pid_t pid = spawn(serve, &ranks[1]);
    struct kvshm_worker *worker = attach_and_connect("cuda");

    assert_sums_to(leader, worker, 1);
    kill(pid, SIGSTOP);
    waitpid(pid, NULL, WUNTRACED);
    take_step(leader, worker, "");
    assert_ok(kvshm_worker_fail(worker, "no sum", PATIENCE_MS));
    kill(pid, SIGCONT);
    assert_ok(kvshm_step_discard(leader, PATIENCE_MS));
    assert_sums_to(leader, worker, 1);
}

TEST(a_step_is_not_done_before_its_collective_though_the_next_is_uploaded)
{
    struct kvshm_leader *leader = open_ranks(1, 0, "");
    struct kvshm_worker *worker = attach_and_connect("cuda");

    setenv("FAKE_NCCL", "hang", 1);
    take_step(leader, worker, "");
    queue_collective(worker);
    take_step(leader, worker, "");
    assert_ok(kvshm_worker_upload(worker, NULL));
    assert_status(kvshm_worker_done(worker, NULL, 0, 20), KVSHM_TIMED_OUT);

    /* Nor does an abort that never returns hold the rank up. */
    setenv("FAKE_NCCL", "graph", 1);
    assert_ok(kvshm_worker_fail(worker, "stuck", PATIENCE_MS));
    assert_status(kvshm_worker_done(worker, NULL, 0, 0), KVSHM_PEER_DEAD);

    /* Freeing would wait for the stuck device, so that is left to the exit. */
    int n_resources = cuda->n_resources;
    detach(worker);
    assert_int_equal(cuda->n_resources, n_resources);
}

/*
 * The fake driver's allocations are exempt from the leak check. n_resources counts those instead.
 */
const char *__lsan_default_suppressions(void) /* NOLINT: the sanitizer's name */
{
    return "leak:tests/workers/fake_cuda.c";
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(it_calls_id_init_all_reduce_finalize_destroy_with_either_back_end),
        CASE(it_spans_the_ranks_before_the_pool_exists),
        CASE(a_rank_that_does_not_come_is_named_and_the_call_can_be_repeated),
        CASE(a_start_that_hangs_or_is_wrong_fails_by_its_deadline_and_names_the_phase),
        CASE(a_version_before_2_27_is_refused_by_its_number_and_path_before_any_call),
        CASE(only_the_primary_context_is_accepted_and_the_check_does_not_create_that),
        CASE(a_collective_may_be_queued_when_its_call_returns),
        CASE(a_rank_detaches_though_destroying_waits_for_a_peer_that_stays),
        CASE(a_death_ends_both_sorts_of_wait_for_a_collective_and_its_step_cannot_succeed),
        CASE(it_is_made_again_for_a_ranks_successor),
        CASE(each_stage_has_its_own_and_both_outlive_a_death_in_one),
        CASE(a_failed_step_or_an_error_of_nccls_costs_one_step_and_a_new_communicator),
        CASE(a_failed_steps_collective_never_meets_that_of_the_next),
        CASE(a_late_rank_takes_a_discarded_step_without_waiting_for_a_communicator),
        CASE(a_step_is_not_done_before_its_collective_though_the_next_is_uploaded),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
