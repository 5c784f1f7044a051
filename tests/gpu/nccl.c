/* SPDX-License-Identifier: Apache-2.0 */
/*
 * For scripts/check-gpu: a worker group whose ranks all-reduce in each step. Run it as
 *
 *   kvshm run -n RANKS --restart 1 --leader 'gpu-nccl lead' -- gpu-nccl
 *
 * With several ranks, the last is killed while the others are inside a collective. They must get
 * out of it, and go on with its replacement on a new communicator.
 */
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <kvshm/kvshm.h>

#include "src/base/clock.h"

enum {
    TIMEOUT_MS = 120000,
    N_STEPS = 40,
    DYING_MS = 200
};

static void check(enum kvshm_status status)
{
    if (status) {
        fprintf(stderr, "gpu-nccl: %s\n", kvshm_last_error());
        exit(1);
    }
}

static int lead(void)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 8, .max_seq_tokens = 64};
    const struct kvshm_leader_opts opts = {sizeof(opts), .pool = &pool};
    struct kvshm_leader *leader;

    check(kvshm_leader_create(&opts, &leader));
    check(kvshm_leader_wait_ranks(leader, TIMEOUT_MS));

    const struct kvshm_stats first = *kvshm_leader_stats(leader);
    for (int i = 0; i < N_STEPS; i++) {
        bool kills = first.n_ranks > 1 && i == N_STEPS / 2;

        check(kvshm_step_publish(leader, "!", kills));

        enum kvshm_status status = kvshm_step_wait(leader, TIMEOUT_MS, NULL);
        if (kills && status == KVSHM_PEER_DEAD) {
            check(kvshm_leader_wait_ranks(leader, TIMEOUT_MS));
        } else {
            check(status);
            check(kvshm_step_commit(leader, NULL, 0));
        }
    }

    uint32_t n_restarts = kvshm_leader_stats(leader)->rank_restarts;
    printf("%u ranks had the right sum in every step, with %u restarted\n", first.n_ranks,
           n_restarts);
    kvshm_leader_close(leader);
    return first.leader_restarts || n_restarts != (first.n_ranks > 1);
}

static void run_step(struct kvshm_worker *worker, const struct kvshm_step *step)
{
    const struct kvshm_worker_info *info = kvshm_worker_get(worker);
    uint64_t start_ns = kvs_now_ns();
    uint64_t sum = step->number + info->rank;

    if (step->payload_bytes && info->rank == info->n_ranks - 1) {
        kvs_sleep_ns(DYING_MS * KVS_MS);
        raise(SIGKILL);
    }
    check(kvshm_worker_upload(worker, NULL));

    enum kvshm_status status = kvshm_worker_sum(worker, &sum, TIMEOUT_MS);
    if (step->payload_bytes && status == KVSHM_PEER_DEAD) {
        check(kvshm_worker_fail(worker, "a peer died", TIMEOUT_MS));
        printf("rank %u was out of the collective %.0f ms after the death\n", info->rank,
               (double)(kvs_now_ns() - start_ns) / KVS_MS - DYING_MS);
        return;
    }
    check(status);
    check(sum == step->number * info->n_ranks + info->n_ranks * (info->n_ranks - 1) / 2
              ? kvshm_worker_done(worker, NULL, 0, TIMEOUT_MS)
              : kvshm_worker_fail(worker, "the sum is wrong", TIMEOUT_MS));
}

int main(int argc, char **argv)
{
    const struct kvshm_worker_opts opts = {sizeof(opts), .device = "cuda"};
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    enum kvshm_status status;
    void *comm;

    if (argc > 1 && *argv[1])
        return lead();
    check(kvshm_worker_attach(NULL, KVSHM_RANK_FROM_ENV, &opts, TIMEOUT_MS, &worker));
    check(kvshm_worker_comm(worker, TIMEOUT_MS, &comm));
    while (!(status = kvshm_worker_next(worker, TIMEOUT_MS, &step)))
        run_step(worker, step);
    check(status == KVSHM_CLOSED ? KVSHM_OK : status);
    kvshm_worker_detach(worker);
    return 0;
}
