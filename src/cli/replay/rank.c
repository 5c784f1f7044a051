/* SPDX-License-Identifier: Apache-2.0 */
/* A replay's rank: the reference worker, with a miniature KV cache in place of a model. */
#include "src/cli/replay/rank.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/clock.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/replay/job.h"
#include "src/cli/replay/mini_kv/mini_kv.h"
#include "src/cli/replay/pipeline.h"
#include "src/cli/replay/protocol.h"

struct rank {
    struct kvshm_worker *worker;
    const struct replay_job *job;
    struct mini_kv *kv;
    struct replay_reply *reply;
    struct replay_rank_totals *totals; /* in the job's shared progress */
    bool reduces;                      /* it has an NCCL communicator */
    uint64_t inherited_bytes;          /* uploaded by earlier processes of this rank */
};

/* If the row starts with a hit, the leader has sent that hit's tokens in a message. */
static enum kvshm_status start_row(struct rank *rank, const struct kvshm_row_event *event)
{
    const struct kvshm_message *hit;

    mini_kv_start_row(rank->kv, event);
    if (!event->computed_tokens)
        return KVSHM_OK;

    enum kvshm_status status = kvshm_worker_recv(rank->worker, REPLAY_TIMEOUT_MS, &hit);
    if (!status)
        mini_kv_add_hit(rank->kv, event->row, hit->data, (uint32_t)(hit->bytes / sizeof(uint32_t)));
    return status;
}

/*
 * Check with an all-reduce that all ranks of the stage have the same digest. It is computed from
 * the slot mapping on the device, so this shows that the devices agree.
 */
static enum kvshm_status compare_digests(struct rank *rank)
{
    uint64_t sum = rank->reply->digest;
    enum kvshm_status status = kvshm_worker_sum(rank->worker, &sum, REPLAY_TIMEOUT_MS);

    if (!status && sum != rank->reply->digest * kvshm_worker_get(rank->worker)->stage_ranks)
        mini_kv_add_mismatch(rank->kv, "the all-reduce shows that the ranks' tables differ");
    rank->totals->reduced_steps += !status;
    return status;
}

static void update_totals(struct rank *rank)
{
    const struct mini_kv_counts counts = mini_kv_counts(rank->kv);

    rank->totals->verified_tokens = counts.verified_tokens;
    rank->totals->mismatches = counts.mismatches;
    rank->totals->upload_bytes =
        rank->inherited_bytes + kvshm_worker_get(rank->worker)->upload_bytes;
}

static enum kvshm_status run_step(struct rank *rank, const struct kvshm_step *step)
{
    struct replay_reply *reply = rank->reply;
    uint32_t n_samples;
    enum kvshm_status status = mini_kv_release_rows(rank->kv, step);

    if (!status)
        status = kvshm_worker_upload(rank->worker, NULL);
    for (uint32_t i = 0; !status && i < step->n_started; i++)
        status = start_row(rank, &step->started[i]);
    if (!status)
        status = replay_await_input(rank->job, rank->worker, step->number);
    if (!status)
        status = mini_kv_forward(rank->kv, step, reply, &n_samples);
    if (!status && rank->reduces)
        status = compare_digests(rank);
    if (status)
        return status;

    update_totals(rank);
    reply->totals = *rank->totals;
    sleep_ms(rank->job->step_ms);
    replay_pass_output(rank->job, rank->worker, step->number);
    return kvshm_worker_done(rank->worker, reply,
                             sizeof(*reply) + n_samples * sizeof(*reply->tokens),
                             REPLAY_TIMEOUT_MS);
}

static enum kvshm_status fail_step(struct rank *rank)
{
    char reason[256];

    snprintf(reason, sizeof(reason), "%s", kvshm_last_error());
    return kvshm_worker_fail(rank->worker, reason, REPLAY_TIMEOUT_MS);
}

/*
 * Set up NCCL if the rank is on a GPU. Ranks that share a GPU, or have no NCCL that kvshm can use,
 * go on without it: the leader compares their digests in any case.
 */
static enum kvshm_status set_up_nccl(struct rank *rank)
{
    const struct kvshm_worker_info *info = kvshm_worker_get(rank->worker);
    void *comm;

    if (*info->warning)
        complain("warning: rank %u: %s", info->rank, info->warning);
    if (strcmp(info->device, "host") == 0)
        return KVSHM_OK;

    enum kvshm_status status = kvshm_worker_comm(rank->worker, REPLAY_TIMEOUT_MS / 2, &comm);
    if (status == KVSHM_INVALID)
        complain("warning: going on without NCCL: %s", kvshm_last_error());
    rank->reduces = !status;
    return status == KVSHM_INVALID ? KVSHM_OK : status;
}

/* Drop a message that holds a hit's tokens for a step that this rank has failed. */
static enum kvshm_status skip_message(struct rank *rank)
{
    const struct kvshm_message *message;
    enum kvshm_status status = kvshm_worker_recv(rank->worker, REPLAY_TIMEOUT_MS, &message);

    return status == KVSHM_STEP_FAILED ? KVSHM_OK : status;
}

static enum kvshm_status run_steps(struct rank *rank, const struct kvshm_pool_info *pool)
{
    const struct replay_job *job = rank->job;

    rank->totals = &job->progress->rank_totals[kvshm_worker_get(rank->worker)->rank];
    rank->kv = mini_kv_create(
        rank->worker, pool, job,
        (struct mini_kv_counts){rank->totals->verified_tokens, rank->totals->mismatches});
    rank->inherited_bytes = rank->totals->upload_bytes;
    rank->reply = must_alloc(1, sizeof(*rank->reply) +
                                    sizeof(uint32_t) * pool->max_seqs * (1 + pool->draft_tokens));
    snprintf(rank->reply->device, sizeof(rank->reply->device), "%s",
             kvshm_worker_get(rank->worker)->device);

    const struct kvshm_buffer pages = mini_kv_buffer(rank->kv);
    enum kvshm_status status =
        replay_job_has_store(job) ? kvshm_worker_register(rank->worker, &pages, 1) : KVSHM_OK;
    for (bool has_failed = false; !status;) {
        const struct kvshm_step *step;

        do
            status = kvshm_worker_next(rank->worker, REPLAY_TIMEOUT_MS, &step);
        while (status == KVSHM_TIMED_OUT);
        if (status == KVSHM_MESSAGE) {
            status = skip_message(rank);
            continue;
        }
        if (status)
            break;
        /* Later steps need a failed step's KV, so fail them too, until the leader starts afresh. */
        has_failed &= !step->is_fresh;
        status = has_failed ? KVSHM_STEP_FAILED : run_step(rank, step);
        has_failed = status == KVSHM_STEP_FAILED || (status == KVSHM_PEER_DEAD && rank->reduces);
        if (has_failed)
            status = fail_step(rank);
    }
    return status;
}

int member_replay_rank(int argc, char **argv)
{
    struct replay_job job;
    int exit_status = replay_job_load(&job, argc, argv);

    if (exit_status || job.progress->is_final)
        return exit_status;

    /* NCCL would listen on a real interface. This comes before the driver starts any thread. */
    if (job.host_ranks == job.n_ranks)
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);

    const struct kvshm_worker_opts opts = {.size = sizeof(opts), .device = job.device};
    const struct kvshm_pool_info *pool;
    struct rank rank = {.job = &job};
    enum kvshm_status status =
        kvshm_worker_attach(NULL, KVSHM_RANK_FROM_ENV, &opts, REPLAY_TIMEOUT_MS, &rank.worker);
    if (!status)
        status = set_up_nccl(&rank);
    if (!status)
        status = kvshm_worker_wait_pool(rank.worker, REPLAY_TIMEOUT_MS, &pool);
    if (!status)
        status = run_steps(&rank, pool);

    exit_status = status == KVSHM_CLOSED ? EXIT_OK : fail_with(status);
    kvshm_worker_detach(rank.worker); /* first, since the pages are registered with it */
    mini_kv_free(rank.kv);
    free(rank.reply);
    return exit_status;
}
