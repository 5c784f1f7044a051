/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The time from publishing a decode step of 256 sequences until every rank's reply is in, with one
 * step in flight. bench/relay.sh runs it on one host and on two.
 *
 *   kvshm run -n RANKS --leader 'relay PAUSE_US' -- relay
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include <kvshm/kvshm.h>

enum {
    N_SEQS = 256,
    N_STEPS = 2000,
    TIMEOUT_MS = 60000
};

static uint32_t tokens[N_SEQS];

static void check(enum kvshm_status status)
{
    if (status) {
        fprintf(stderr, "relay: %s\n", kvshm_last_error());
        exit(1);
    }
}

static double now_us(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void lead(useconds_t pause_us)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = 65536, .max_seq_tokens = 4096};
    const struct kvshm_leader_opts opts = {sizeof(opts), .pool = &pool};
    static double times_us[N_STEPS];
    struct kvshm_leader *leader;
    kvshm_seq seqs[N_SEQS];

    check(kvshm_leader_create(&opts, &leader));
    check(kvshm_leader_wait_ranks(leader, TIMEOUT_MS));
    for (uint32_t i = 0; i < N_SEQS; i++) {
        const struct kvshm_seq_opts seq = {sizeof(seq), .flags = KVSHM_SEQ_NO_LOOKUP,
                                           .tokens = tokens, .n_tokens = 1 + i % 16};

        check(kvshm_seq_create(leader, &seq, &seqs[i]));
        check(kvshm_seq_admit(leader, seqs[i], UINT32_MAX, NULL, NULL));
    }
    for (int step = 0; step < N_STEPS; step++) {
        double start_us = now_us();

        check(kvshm_step_publish(leader, tokens, sizeof(tokens)));
        check(kvshm_step_wait(leader, TIMEOUT_MS, NULL));
        times_us[step] = now_us() - start_us;
        check(kvshm_step_commit(leader, tokens, N_SEQS));
        check(kvshm_seq_extend_many(leader, seqs, NULL, N_SEQS, NULL, NULL));
        if (pause_us)
            usleep(pause_us);
    }
    qsort(times_us, N_STEPS, sizeof(*times_us), by_value);
    printf("median %.0f us, p99 %.0f us\n", times_us[N_STEPS / 2], times_us[N_STEPS * 99 / 100]);
    kvshm_leader_close(leader);
}

int main(int argc, char **argv)
{
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    enum kvshm_status status;

    if (argc > 1) {
        lead((useconds_t)strtoul(argv[1], NULL, 10));
        return 0;
    }
    check(kvshm_worker_attach(NULL, KVSHM_RANK_FROM_ENV, NULL, TIMEOUT_MS, &worker));
    while (!(status = kvshm_worker_next(worker, TIMEOUT_MS, &step))) {
        check(kvshm_worker_upload(worker, NULL));
        check(kvshm_worker_done(worker, tokens, sizeof(tokens), TIMEOUT_MS));
    }
    check(status == KVSHM_CLOSED ? KVSHM_OK : status);
    kvshm_worker_detach(worker);
    return 0;
}
