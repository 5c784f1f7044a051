/* SPDX-License-Identifier: Apache-2.0 */
/*
 * For scripts/check-gpu: a worker group whose last rank is killed in mid-step, and replaced.
 *
 *   kvshm run -n RANKS --restart 1 --leader 'gpu-nccl lead' -- gpu-nccl
 *
 * The ranks all-reduce in each step, so the others are inside a collective at the death. They must
 * get out of it, and go on with the replacement on a new communicator. A single rank is not killed.
 *
 *   kvshm run -n 2 --restart 1 --leader 'gpu-nccl lead --fork' -- gpu-nccl
 *
 * The ranks use no NCCL, and the last one leaves a forked child. That child has the driver's
 * descriptors, through which the driver keeps the dead rank's address space. The rank must be seen
 * dead and be replaced while the child lives.
 *
 * The leader's last line is the result.
 */
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <kvshm/kvshm.h>

#include "src/base/clock.h"
#include "src/base/opts.h"

enum {
    TIMEOUT_MS = 40000,
    DEATH_MS = 10000, /* to see a death; less than the child's life, which is TIMEOUT_MS */
    DYING_MS = 200,   /* for the other ranks to enter their collective */
    N_STEPS = 40,
    PING = SIGURG /* between the leader and the child. Any other process would ignore it. */
};

/* A step's payload, which is an order to the last rank. */
enum order {
    WORK,
    FORK, /* and reply with the child's pid */
    DIE
};

/* The leader's model_id tells each rank, a replacement too, what to check. */
#define WITH_NCCL  "nccl"
#define WITH_CHILD "fork"

static _Noreturn void fail(const char *reason)
{
    fprintf(stderr, "gpu-nccl: %s\n", reason);
    exit(1);
}

static void check(enum kvshm_status status)
{
    if (status)
        fail(kvshm_last_error());
}

static double ms_since(uint64_t start_ns)
{
    return ((double)kvs_now_ns() - (double)start_ns) / KVS_MS;
}

static sigset_t block_pings(void)
{
    sigset_t set;

    sigemptyset(&set);
    sigaddset(&set, PING);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    return set;
}

/* The sender's pid, or zero if there was none in time. */
static pid_t await_ping(uint32_t timeout_ms)
{
    const sigset_t set = block_pings();
    siginfo_t info;

    return sigtimedwait(&set, &info, &(struct timespec){timeout_ms / 1000, 0}) == PING ? info.si_pid
                                                                                       : 0;
}

/* ---- The leader ---- */

static enum kvshm_status run_order(struct kvshm_leader *leader, enum order order,
                                   uint32_t timeout_ms)
{
    check(kvshm_step_publish(leader, &order, sizeof(order)));
    return kvshm_step_wait(leader, timeout_ms, NULL);
}

static void run_steps(struct kvshm_leader *leader, int n_steps)
{
    for (int i = 0; i < n_steps; i++) {
        check(run_order(leader, WORK, TIMEOUT_MS));
        check(kvshm_step_commit(leader, NULL, 0));
    }
}

static pid_t order_child(struct kvshm_leader *leader, uint32_t rank)
{
    const void *reply;
    size_t bytes;

    check(run_order(leader, FORK, TIMEOUT_MS));
    check(kvshm_step_reply(leader, rank, &reply, &bytes));

    pid_t child = bytes == sizeof(child) ? *(const pid_t *)reply : 0;
    check(kvshm_step_commit(leader, NULL, 0));
    if (child <= 0)
        fail("the rank could not fork");
    return child;
}

/* Both count from the death. */
struct recovery {
    double seen_ms;
    double replaced_ms; /* until the end of the next step */
};

static struct recovery kill_last_rank(struct kvshm_leader *leader)
{
    uint64_t death_ns = kvs_deadline_ns(DYING_MS);
    enum kvshm_status status = run_order(leader, DIE, DEATH_MS);
    struct recovery recovery = {.seen_ms = ms_since(death_ns)};

    if (status == KVSHM_OK || status == KVSHM_TIMED_OUT)
        fail("the killed rank still counts as alive");
    if (status != KVSHM_PEER_DEAD)
        check(status);
    check(kvshm_leader_wait_ranks(leader, TIMEOUT_MS));
    run_steps(leader, 1);
    recovery.replaced_ms = ms_since(death_ns);
    return recovery;
}

static int lead(bool forks)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 8, .max_seq_tokens = 64};
    const struct kvshm_leader_opts opts = {sizeof(opts), .pool = &pool,
                                           .model_id = forks ? WITH_CHILD : WITH_NCCL};
    struct kvshm_leader *leader;
    struct recovery recovery = {0};

    block_pings(); /* before any thread starts */
    check(kvshm_leader_create(&opts, &leader));

    uint32_t n_ranks = kvshm_leader_stats(leader)->n_ranks;
    if (kvshm_leader_stats(leader)->leader_restarts)
        fail("the first leader has failed");
    if (forks && n_ranks < 2)
        fail("--fork needs two ranks");
    check(kvshm_leader_wait_ranks(leader, TIMEOUT_MS));
    run_steps(leader, N_STEPS / 2);

    pid_t child = forks ? order_child(leader, n_ranks - 1) : 0;
    if (n_ranks > 1)
        recovery = kill_last_rank(leader);
    if (forks && (kill(child, PING) != 0 || await_ping(DEATH_MS) != child))
        fail("the child has ended before its parent was replaced");

    uint64_t start_ns = kvs_now_ns();
    run_steps(leader, N_STEPS / 2);

    double step_us = 1000 * ms_since(start_ns) / (N_STEPS / 2.0);
    if (kvshm_leader_stats(leader)->rank_restarts != (n_ranks > 1))
        fail("a rank has ended that was not killed");
    kvshm_leader_close(leader);

    if (n_ranks == 1)
        printf("sums right on 1 rank, %.0f us a step\n", step_us);
    else if (forks)
        printf("child alive; ");
    else
        printf("sums right on %u ranks; ", n_ranks);
    if (n_ranks > 1)
        printf("death seen in %.0f ms, replaced in %.1f s\n", recovery.seen_ms,
               recovery.replaced_ms / 1000);
    return 0;
}

/* ---- The ranks ---- */

/* The child answers the leader's ping and ends. Without a ping it ends after TIMEOUT_MS. */
static pid_t leave_child(void)
{
    /*
     * Before a restart the launcher kills the dead rank's orphans, which it knows by the rank in
     * /proc/PID/environ. Overwrite that in place, so that the child passes for one of rank 0's.
     */
    char *rank = getenv(KVS_ENV_RANK);

    if (rank)
        memset(rank, '0', strlen(rank));
    block_pings();

    pid_t child = fork();
    if (child == 0) {
        pid_t leader = await_ping(TIMEOUT_MS);

        _exit(!leader || kill(leader, PING) != 0);
    }
    return child;
}

static void run_step(struct kvshm_worker *worker, const struct kvshm_step *step, bool has_nccl)
{
    const struct kvshm_worker_info *info = kvshm_worker_get(worker);
    enum order order = *(const enum order *)step->payload;
    bool is_last = info->rank == info->n_ranks - 1;
    uint64_t death_ns = kvs_deadline_ns(DYING_MS);
    uint64_t sum = step->number + info->rank;

    check(kvshm_worker_upload(worker, NULL));
    if (order == DIE && is_last) {
        kvs_sleep_ns(DYING_MS * KVS_MS);
        raise(SIGKILL);
    }
    if (!has_nccl) {
        pid_t child = order == FORK && is_last ? leave_child() : 0;

        check(kvshm_worker_done(worker, &child, sizeof(child), TIMEOUT_MS));
        return;
    }

    enum kvshm_status status = kvshm_worker_sum(worker, &sum, TIMEOUT_MS);
    if (order == DIE && status == KVSHM_PEER_DEAD) {
        check(kvshm_worker_fail(worker, "a peer died", TIMEOUT_MS));
        printf("rank %u was out of the collective %.0f ms after the death\n", info->rank,
               ms_since(death_ns));
        fflush(stdout); /* before the leader's last line */
        return;
    }
    check(status);
    check(sum == step->number * info->n_ranks + info->n_ranks * (info->n_ranks - 1) / 2
              ? kvshm_worker_done(worker, NULL, 0, TIMEOUT_MS)
              : kvshm_worker_fail(worker, "the sum is wrong", TIMEOUT_MS));
}

static bool leader_wants_nccl(const char *name)
{
    struct kvshm_inspector *inspector;
    const struct kvshm_report *report;

    check(kvshm_inspector_open(name, &inspector));
    check(kvshm_inspector_report(inspector, 0, TIMEOUT_MS, &report));

    bool wants_nccl = strcmp(report->model_id, WITH_CHILD) != 0;
    kvshm_report_free(report);
    kvshm_inspector_close(inspector);
    return wants_nccl;
}

static int serve(void)
{
    const struct kvshm_worker_opts opts = {sizeof(opts), .device = "cuda"};
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    enum kvshm_status status;
    void *comm;

    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    check(kvshm_worker_attach(NULL, KVSHM_RANK_FROM_ENV, &opts, TIMEOUT_MS, &worker));

    bool has_nccl = leader_wants_nccl(kvshm_worker_get(worker)->name);
    if (has_nccl)
        check(kvshm_worker_comm(worker, TIMEOUT_MS, &comm));
    while (!(status = kvshm_worker_next(worker, TIMEOUT_MS, &step)))
        run_step(worker, step, has_nccl);
    check(status == KVSHM_CLOSED ? KVSHM_OK : status);
    kvshm_worker_detach(worker);
    return 0;
}

int main(int argc, char **argv)
{
    bool forks = argc == 3 && strcmp(argv[2], "--fork") == 0;

    if (argc == 1)
        return serve();
    if (strcmp(argv[1], "lead") == 0 && (argc == 2 || forks))
        return lead(forks);
    fputs("usage: gpu-nccl [lead [--fork]]\n", stderr);
    return 2;
}
