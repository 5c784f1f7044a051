/* SPDX-License-Identifier: Apache-2.0 */
/* A replay's rank: the reference worker, with a miniature KV cache in place of a model. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "src/cli/mini_kv.h"
#include "src/cli/replay.h"

struct rank {
    struct kvshm_worker *worker;
    double step_ms;
    struct mini_kv kv;
    struct replay_reply *reply;
};

/* Greedy, like a model at temperature zero: the same tokens give the same next one. */
static uint32_t sample(const struct mini_context *context)
{
    return (uint32_t)(scramble(context->chain) >> 33);
}

/* Before the upload, while the device's table still has the rows and nothing is overwritten. */
static enum kvshm_status release_rows(struct rank *rank, const struct kvshm_step *step)
{
    enum kvshm_status status = KVSHM_OK;

    for (uint32_t i = 0; !status && i < step->n_released; i++) {
        const struct kvshm_row_event *event = &step->released[i];
        const struct mini_context *context = &rank->kv.contexts[event->row];

        if (event->request_id != context->request_id || event->computed_tokens != context->n_tokens)
            mini_kv_mismatch(&rank->kv, event->row, context->n_tokens, 1,
                             "the leader releases another request or length");
        status = mini_kv_verify(&rank->kv, event->row, context->n_tokens);
        mini_kv_restart(&rank->kv, event->row, 0);
    }
    return status;
}

static enum kvshm_status start_row(struct rank *rank, const struct kvshm_row_event *event)
{
    const struct kvshm_message *hit;

    if (rank->kv.contexts[event->row].n_tokens)
        mini_kv_mismatch(&rank->kv, event->row, 0, 1, "its row is reused before its release");
    mini_kv_restart(&rank->kv, event->row, event->request_id);
    if (!event->computed_tokens)
        return KVSHM_OK;

    enum kvshm_status status = kvshm_worker_recv(rank->worker, REPLAY_TIMEOUT_MS, &hit);
    if (!status)
        mini_kv_append(&rank->kv, event->row, hit->data, (uint32_t)(hit->bytes / sizeof(uint32_t)));
    return status;
}

static void read_inputs(struct rank *rank, const struct kvshm_step *step)
{
    const uint32_t *tokens = step->payload;

    for (uint32_t i = 0; i < step->n_entries; i++) {
        const struct kvshm_entry *entry = &step->entries[i];
        const struct mini_context *context = &rank->kv.contexts[entry->row];
        uint32_t own_sample = sample(context);

        if (entry->computed_tokens != context->n_tokens)
            mini_kv_mismatch(&rank->kv, entry->row, context->n_tokens, 1,
                             "the step goes on from another position");
        mini_kv_append(&rank->kv, entry->row,
                       entry->flags & KVSHM_ENTRY_PENDING ? &own_sample : tokens, entry->n_tokens);
        tokens += entry->n_tokens;
        rank->reply->tokens[i] =
            entry->flags & KVSHM_ENTRY_SAMPLES ? sample(context) : KVSHM_NO_TOKEN;
    }
}

static void sleep_ms(double ms)
{
    int64_t ns = (int64_t)(ms * 1e6);
    struct timespec left = {.tv_sec = ns / 1000000000, .tv_nsec = ns % 1000000000};

    if (ns)
        nanosleep(&left, NULL);
}

/* As in a model, all of a step's KV is written before any is read: a hit may be of this step. */
static enum kvshm_status run_step(struct rank *rank, const struct kvshm_step *step)
{
    struct replay_reply *reply = rank->reply;
    enum kvshm_status status = release_rows(rank, step);

    if (!status)
        status = kvshm_worker_upload(rank->worker, NULL);
    for (uint32_t i = 0; !status && i < step->n_started; i++)
        status = start_row(rank, &step->started[i]);
    if (status)
        return status;

    read_inputs(rank, step);
    reply->digest = step->number;
    status = mini_kv_write(&rank->kv, step, &reply->digest);
    for (uint32_t i = 0; !status && i < step->n_started; i++) {
        uint32_t row = step->started[i].row;

        if (step->started[i].computed_tokens <= rank->kv.contexts[row].n_tokens)
            status = mini_kv_verify(&rank->kv, row, step->started[i].computed_tokens);
    }
    if (status)
        return status;

    sleep_ms(rank->step_ms);
    reply->verified_tokens = rank->kv.verified_tokens;
    reply->mismatches = rank->kv.mismatches;
    reply->upload_bytes = kvshm_worker_get(rank->worker)->upload_bytes;
    return kvshm_worker_done(rank->worker, reply,
                             sizeof(*reply) + step->n_entries * sizeof(*reply->tokens),
                             REPLAY_TIMEOUT_MS);
}

static enum kvshm_status run_steps(struct rank *rank, const struct kvshm_pool_info *pool)
{
    enum kvshm_status status;

    mini_kv_open(&rank->kv, rank->worker, pool);
    rank->reply = must_alloc(1, sizeof(*rank->reply) + pool->max_seqs * sizeof(uint32_t));
    snprintf(rank->reply->device, sizeof(rank->reply->device), "%s",
             kvshm_worker_get(rank->worker)->device);
    for (;;) {
        const struct kvshm_step *step;

        status = kvshm_worker_next(rank->worker, REPLAY_TIMEOUT_MS, &step);
        if (status == KVSHM_TIMED_OUT)
            continue;
        if (status || (status = run_step(rank, step)))
            break;
    }
    mini_kv_close(&rank->kv);
    free(rank->reply);
    return status;
}

int member_replay_rank(int argc, char **argv)
{
    struct replay_job job;
    int exit_status = replay_job_load(&job, argc, argv);

    if (exit_status)
        return exit_status;

    const struct kvshm_worker_opts opts = {.size = sizeof(opts), .device = job.device};
    const struct kvshm_pool_info *pool;
    struct rank rank = {.step_ms = job.step_ms};
    enum kvshm_status status =
        kvshm_worker_attach(NULL, KVSHM_RANK_FROM_ENV, &opts, REPLAY_TIMEOUT_MS, &rank.worker);
    if (!status)
        status = kvshm_worker_wait_pool(rank.worker, REPLAY_TIMEOUT_MS, &pool);
    if (!status)
        status = run_steps(&rank, pool);

    exit_status = status == KVSHM_CLOSED ? EXIT_OK : fail_with(status);
    kvshm_worker_detach(rank.worker);
    return exit_status;
}
