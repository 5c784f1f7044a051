/* SPDX-License-Identifier: Apache-2.0 */
/* A replay's rank: the reference worker, with a miniature KV cache in place of a model. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "src/cli/replay/mini_kv/pages.h"
#include "src/cli/replay/replay.h"

struct rank {
    struct kvshm_worker *worker;
    double step_ms;
    struct mini_pages kv;
    struct replay_reply *reply;
    struct replay_rank_totals *totals; /* in the ledger */
    bool reduces;                      /* it has a communicator */
    uint64_t inherited_bytes;          /* uploaded by its predecessors */
};

/* Before the upload, while the device's table still has the rows and nothing is overwritten. */
static void release_rows(struct rank *rank, const struct kvshm_step *step)
{
    for (uint32_t i = 0; i < step->n_released; i++) {
        const struct kvshm_row_event *event = &step->released[i];
        struct mini_context *context = &rank->kv.contexts[event->row];

        if (step->is_fresh) { /* its blocks may be anyone's by now */
            mini_context_restart(context, 0, 0);
            continue;
        }
        if (event->request_id != context->request_id || event->computed_tokens != context->n_tokens)
            mini_mismatch(&rank->kv, event->row, context->n_tokens, 1,
                          "the leader releases another request or length");
        if (context->has_run) {
            mini_read_states(&rank->kv, event->row, context->n_tokens);
            mini_read_context(&rank->kv, event->row, context->n_tokens);
        }
        mini_context_restart(context, 0, 0);
    }
}

static enum kvshm_status start_row(struct rank *rank, const struct kvshm_row_event *event)
{
    struct mini_context *context = &rank->kv.contexts[event->row];
    const struct kvshm_message *hit;

    if (context->n_tokens)
        mini_mismatch(&rank->kv, event->row, 0, 1, "its row is reused before its release");
    mini_context_restart(context, event->request_id, event->encoder_tokens);
    if (!event->computed_tokens)
        return KVSHM_OK;

    for (uint32_t g = 0; g < rank->kv.pool->n_groups; g++)
        context->state_cells[g] =
            (event->computed_tokens - 1) / rank->kv.groups[g].view->block_tokens;

    enum kvshm_status status = kvshm_worker_recv(rank->worker, REPLAY_TIMEOUT_MS, &hit);
    if (!status)
        mini_context_append(context, hit->data, (uint32_t)(hit->bytes / sizeof(uint32_t)));
    return status;
}

/* Reads the states that the step starts from, and puts its samples into the reply. */
static uint32_t run_model(struct rank *rank, const struct kvshm_step *step)
{
    const uint32_t *tokens = step->payload;
    const uint32_t *next_tokens = tokens + step->n_tokens;
    uint32_t *samples = rank->reply->tokens;

    for (uint32_t i = 0; i < step->n_entries; i++) {
        const struct kvshm_entry *entry = &step->entries[i];
        struct mini_context *context = &rank->kv.contexts[entry->row];
        uint32_t own_sample = mini_context_sample(context);

        if (entry->computed_tokens != context->n_tokens)
            mini_mismatch(&rank->kv, entry->row, context->n_tokens, 1,
                          "the step goes on from another position");
        if (entry->n_tokens)
            mini_read_states(&rank->kv, entry->row, context->n_tokens);
        mini_context_append(context, entry->flags & KVSHM_ENTRY_PENDING ? &own_sample : tokens,
                            entry->n_tokens - entry->n_drafts);
        *samples = KVSHM_NO_TOKEN;
        if (entry->flags & KVSHM_ENTRY_SAMPLES)
            mini_context_decode(context, entry->n_drafts, samples);
        else
            mini_context_peek(context, next_tokens[i]);
        tokens += entry->n_tokens;
        samples += 1 + entry->n_drafts;
    }
    return (uint32_t)(samples - rank->reply->tokens);
}

static void sleep_ms(double ms)
{
    int64_t ns = (int64_t)(ms * 1e6);
    struct timespec left = {.tv_sec = ns / 1000000000, .tv_nsec = ns % 1000000000};

    if (ns)
        nanosleep(&left, NULL);
}

/* The slots in the digest came from the device's table, so this shows that the devices agree. */
static enum kvshm_status compare_digests(struct rank *rank)
{
    uint64_t sum = rank->reply->digest;
    enum kvshm_status status = kvshm_worker_sum(rank->worker, &sum, REPLAY_TIMEOUT_MS);

    if (!status && sum != rank->reply->digest * kvshm_worker_get(rank->worker)->n_ranks)
        mini_mismatch(&rank->kv, 0, 0, 1, "the all-reduce shows that the ranks' tables differ");
    rank->totals->reduced_steps += !status;
    return status;
}

/* As in a model, attention reads once all of the step's KV is written: a hit may be of this step.
 */
static enum kvshm_status run_step(struct rank *rank, const struct kvshm_step *step)
{
    struct replay_reply *reply = rank->reply;

    release_rows(rank, step);

    enum kvshm_status status =
        rank->kv.status ? rank->kv.status : kvshm_worker_upload(rank->worker, NULL);
    for (uint32_t i = 0; !status && i < step->n_started; i++)
        status = start_row(rank, &step->started[i]);
    if (status)
        return status;

    mini_clear_and_copy(&rank->kv, step);

    uint32_t n_samples = run_model(rank, step);
    reply->digest = step->number;
    mini_write(&rank->kv, step, &reply->digest);
    for (const struct kvshm_entry *e = step->entries; e < step->entries + step->n_entries; e++) {
        struct mini_context *context = &rank->kv.contexts[e->row];

        if (!e->n_tokens)
            continue;
        if (!context->has_run && e->computed_tokens <= context->n_tokens)
            mini_read_context(&rank->kv, e->row, e->computed_tokens);
        context->has_run = true;
        mini_read_passing(&rank->kv, e);
    }
    if ((status = rank->kv.status) || (rank->reduces && (status = compare_digests(rank))))
        return status;

    *rank->totals = reply->totals = (struct replay_rank_totals){
        rank->kv.verified_tokens, rank->kv.mismatches,
        rank->inherited_bytes + kvshm_worker_get(rank->worker)->upload_bytes,
        rank->totals->reduced_steps};
    sleep_ms(rank->step_ms);
    return kvshm_worker_done(rank->worker, reply,
                             sizeof(*reply) + n_samples * sizeof(*reply->tokens),
                             REPLAY_TIMEOUT_MS);
}

static enum kvshm_status give_up_step(struct rank *rank)
{
    char reason[256];

    snprintf(reason, sizeof(reason), "%s", kvshm_last_error());
    return kvshm_worker_fail(rank->worker, reason, REPLAY_TIMEOUT_MS);
}

/* Ranks that share a GPU, or have no NCCL, still compare their digests through the leader. */
static enum kvshm_status set_up(struct rank *rank)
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

/* It belongs to a step that this rank has given up. */
static enum kvshm_status skip_message(struct rank *rank)
{
    const struct kvshm_message *message;
    enum kvshm_status status = kvshm_worker_recv(rank->worker, REPLAY_TIMEOUT_MS, &message);

    return status == KVSHM_STEP_FAILED ? KVSHM_OK : status;
}

static enum kvshm_status run_steps(struct rank *rank, const struct kvshm_pool_info *pool,
                                   const struct replay_job *job)
{
    mini_pages_create(&rank->kv, rank->worker, pool, job);
    rank->totals = &job->progress->rank_totals[kvshm_worker_get(rank->worker)->rank];
    rank->kv.verified_tokens = rank->totals->verified_tokens;
    rank->kv.mismatches = rank->totals->mismatches;
    rank->inherited_bytes = rank->totals->upload_bytes;
    rank->reply = must_alloc(1, sizeof(*rank->reply) +
                                    sizeof(uint32_t) * pool->max_seqs * (1 + pool->draft_tokens));
    snprintf(rank->reply->device, sizeof(rank->reply->device), "%s",
             kvshm_worker_get(rank->worker)->device);

    const struct kvshm_buffer pages = {rank->kv.pages, rank->kv.page_tokens * sizeof(uint32_t)};
    enum kvshm_status status =
        job->host_blocks ? kvshm_worker_register(rank->worker, &pages, 1) : KVSHM_OK;
    for (bool is_lost = false; !status;) {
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
        /* The steps that follow a failed one rest on it, up to the restart. */
        is_lost &= !step->is_fresh;
        status = is_lost ? KVSHM_STEP_FAILED : run_step(rank, step);
        is_lost = status == KVSHM_STEP_FAILED || (status == KVSHM_PEER_DEAD && rank->reduces);
        if (is_lost)
            status = give_up_step(rank);
    }
    mini_pages_free(&rank->kv);
    free(rank->reply);
    return status;
}

int member_replay_rank(int argc, char **argv)
{
    struct replay_job job;
    int exit_status = replay_job_load(&job, argc, argv);

    if (exit_status || job.progress->is_final)
        return exit_status;

    const struct kvshm_worker_opts opts = {.size = sizeof(opts), .device = job.device};
    const struct kvshm_pool_info *pool;
    struct rank rank = {.step_ms = job.step_ms};
    enum kvshm_status status =
        kvshm_worker_attach(NULL, KVSHM_RANK_FROM_ENV, &opts, REPLAY_TIMEOUT_MS, &rank.worker);
    if (!status)
        status = set_up(&rank);
    if (!status)
        status = kvshm_worker_wait_pool(rank.worker, REPLAY_TIMEOUT_MS, &pool);
    if (!status)
        status = run_steps(&rank, pool, &job);

    exit_status = status == KVSHM_CLOSED ? EXIT_OK : fail_with(status);
    kvshm_worker_detach(rank.worker);
    return exit_status;
}
