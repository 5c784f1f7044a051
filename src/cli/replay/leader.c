/* SPDX-License-Identifier: Apache-2.0 */
/* A replay's leader: an engine's main loop, with a trace in place of its clients. */
#include "src/cli/replay/leader.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/clock.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/replay/feed.h"
#include "src/cli/replay/job.h"
#include "src/cli/replay/progress.h"
#include "src/cli/replay/protocol.h"
#include "src/trace/scramble.h"
#include "src/trace/trace.h"

enum {
    /* A prompt's tokens are generated when it is submitted, so this limit bounds the memory. */
    MAX_WAITING_TOKENS = 1 << 22,
    N_ENCODER_INPUTS = 3
};

struct server {
    const struct replay_job *job;
    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    uint32_t timeout_ms;
    uint32_t *prompt;
    uint32_t *payload;
    struct replay_feed feed;
    uint64_t n_open; /* submitted, and not finished */
    uint64_t inherited_preemptions;
    double next_progress_s;
    struct replay_progress *progress;
};

/*
 * A trace has no encoder inputs. So each request gets one of a few, and requests that share a
 * prefix may or may not share their input too. An input is known by its length.
 */
static uint32_t encoder_tokens(const struct replay_job *job, uint64_t request)
{
    uint64_t input = scramble(request) % N_ENCODER_INPUTS;

    return job->encoder_tokens ? 1 + (uint32_t)(scramble(input) % job->encoder_tokens) : 0;
}

static void end_request(struct server *server, uint64_t request, bool is_refused)
{
    server->progress->records[request].state = is_refused ? REPLAY_REFUSED : REPLAY_COMPLETED;
    replay_feed_note_end(&server->feed, request);
}

static enum kvshm_status submit_request(struct server *server, uint64_t number)
{
    const struct replay_job *job = server->job;
    const struct trace_request *request = &job->trace.requests[number];
    struct replay_record *record = &server->progress->records[number];
    const struct number_text encoder_id = with_commas(encoder_tokens(job, number));
    const struct kvshm_key_opts keys = {sizeof(keys), .encoder_id = encoder_id.text};
    const struct kvshm_request_opts opts = {
        .size = sizeof(opts),
        .request_id = number,
        .tokens = server->prompt,
        .n_tokens = request->input_tokens,
        .output_tokens = job->prompts_only ? 0 : request->output_tokens,
        .keys = job->encoder_tokens ? &keys : NULL,
        .encoder_tokens = encoder_tokens(job, number),
    };
    enum kvshm_status status = KVSHM_NEVER_FITS;

    if (opts.n_tokens <= job->max_len) {
        record->output_tokens = 0;
        record->submitted_step = kvshm_leader_stats(server->leader)->published;
        trace_prompt(&job->trace, number, server->prompt);
        status = kvshm_sched_submit(server->sched, &opts, NULL);
    }
    if (status && status != KVSHM_NEVER_FITS)
        return status;
    replay_feed_take(&server->feed);
    if (status)
        end_request(server, number, true);
    server->n_open += !status;
    return KVSHM_OK;
}

/* Fill the scheduler's queue from the trace. */
static enum kvshm_status submit_requests(struct server *server)
{
    enum kvshm_status status = KVSHM_OK;

    for (uint64_t request; !status && replay_feed_peek(&server->feed, &request);) {
        const struct kvshm_sched_stats *queue = kvshm_sched_stats(server->sched);

        if (queue->n_waiting >= server->job->max_waiting ||
            queue->waiting_tokens >= MAX_WAITING_TOKENS)
            break;
        status = submit_request(server, request);
    }
    return status;
}

static enum kvshm_status write_payload(struct server *server, const struct kvshm_batch *batch)
{
    uint32_t *next_tokens = server->payload + batch->n_tokens;
    enum kvshm_status status =
        kvshm_plan_tokens(server->leader, server->payload, server->job->batch_tokens);

    for (uint32_t i = 0; !status && i < batch->n_entries; i++) {
        const struct kvshm_entry *entry = &batch->entries[i];
        const struct kvshm_seq_info *info;

        next_tokens[i] = KVSHM_NO_TOKEN;
        if (entry->flags & KVSHM_ENTRY_SAMPLES)
            continue;
        status = kvshm_seq_get(server->leader, batch->seqs[i], &info);
        if (!status)
            next_tokens[i] = info->tokens[entry->computed_tokens + entry->n_tokens];
    }
    return status;
}

/* Publish the plan, and send the tokens of each new hit. protocol.h has the format. */
static enum kvshm_status publish(struct server *server)
{
    const struct kvshm_batch *batch = kvshm_plan_batch(server->leader);
    enum kvshm_status status = write_payload(server, batch);

    if (!status)
        status =
            kvshm_step_publish(server->leader, server->payload,
                               (batch->n_tokens + batch->n_entries) * sizeof(*server->payload));

    for (uint32_t i = 0; !status && i < batch->n_entries; i++) {
        const struct kvshm_entry *entry = &batch->entries[i];
        const struct kvshm_seq_info *info;

        if (!(entry->flags & KVSHM_ENTRY_STARTS) || !entry->computed_tokens)
            continue;
        status = kvshm_seq_get(server->leader, batch->seqs[i], &info);
        if (!status)
            status = kvshm_message_send(server->leader, info->tokens,
                                        entry->computed_tokens * sizeof(*info->tokens), 0,
                                        server->timeout_ms);
    }
    return status;
}

/*
 * Add up the ranks' totals, and point *tokens at the last stage's samples. All ranks must have the
 * same samples, and those of a stage the same digest. A reply that differs counts as a mismatch.
 */
static enum kvshm_status read_replies(struct server *server, const struct kvshm_batch *batch,
                                      const uint32_t **tokens)
{
    struct replay_result *result = &server->progress->result;
    size_t token_bytes = batch->n_samples * sizeof(**tokens);
    uint32_t stage_ranks = server->job->n_ranks / server->job->n_stages;
    const struct replay_reply *before = NULL;

    result->verified_tokens = 0;
    result->mismatches = server->progress->n_disagreements;
    for (uint32_t rank = 0; rank < server->job->n_ranks; rank++) {
        const void *data;
        size_t bytes;
        enum kvshm_status status = kvshm_step_reply(server->leader, rank, &data, &bytes);

        if (status)
            return status;

        const struct replay_reply *reply = data;
        before = before ? before : reply;
        if (bytes != sizeof(*reply) + token_bytes ||
            (rank % stage_ranks && reply->digest != before->digest) ||
            memcmp(reply->tokens, before->tokens, token_bytes) != 0) {
            if (!server->progress->n_disagreements++)
                complain("rank %u disagrees with the rank before it on step %" PRIu64, rank,
                         batch->step);
            result->mismatches++;
        }
        result->verified_tokens += reply->totals.verified_tokens;
        result->mismatches += reply->totals.mismatches;
        result->upload_bytes = reply->totals.upload_bytes;
        result->reduced_steps = reply->totals.reduced_steps;
        memcpy(result->device, reply->device, sizeof(result->device) - 1);
        *tokens = reply->tokens;
        before = reply;
    }
    return KVSHM_OK;
}

static void count_drafts(struct replay_result *result, const struct kvshm_batch *batch,
                         const uint32_t *tokens)
{
    result->draft_tokens += batch->n_samples - batch->n_entries;
    for (uint32_t i = 0; tokens && i < batch->n_entries; tokens += 1 + batch->entries[i++].n_drafts)
        for (uint32_t draft = 1; draft <= batch->entries[i].n_drafts; draft++)
            result->accepted_tokens += tokens[draft] != KVSHM_NO_TOKEN;
}

/*
 * Record a request's hit where it first computes, since a load can come short. After a preemption
 * or a restart it hits blocks that it computed itself, which would inflate the hit rate.
 */
static void note_first_hits(struct server *server, const struct kvshm_batch *batch)
{
    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const struct kvshm_seq_info *info;

        if (!batch->entries[i].n_tokens || (batch->entries[i].flags & KVSHM_ENTRY_PENDING) ||
            kvshm_seq_get(server->leader, batch->seqs[i], &info))
            continue;

        struct replay_record *record = &server->progress->records[info->request_id];
        if (record->state == REPLAY_NEW) {
            record->hit_tokens = batch->entries[i].computed_tokens;
            record->wait_steps = batch->step - 1 - record->submitted_step;
            record->state = REPLAY_STARTED;
        }
    }
}

static enum kvshm_status commit(struct server *server)
{
    struct replay_result *result = &server->progress->result;
    const struct kvshm_batch *batch;
    const struct kvshm_output *outputs;
    const uint32_t *tokens = NULL;
    uint32_t n_outputs = 0;
    enum kvshm_status status = kvshm_step_wait(server->leader, server->timeout_ms, &batch);

    if (!status)
        status = read_replies(server, batch, &tokens);
    if (!status)
        note_first_hits(server, batch);
    if (!status)
        status = kvshm_sched_commit(server->sched, tokens, batch->n_samples, &outputs, &n_outputs);
    if (status)
        return status;

    count_drafts(result, batch, tokens);
    for (uint32_t i = 0; i < batch->n_entries; i++)
        result->checkpoints += (batch->entries[i].flags & KVSHM_ENTRY_CHECKPOINT) != 0;
    result->copied_blocks += batch->n_copies;
    result->preemptions =
        server->inherited_preemptions + kvshm_sched_stats(server->sched)->preemptions;
    for (const struct kvshm_output *output = outputs; output < outputs + n_outputs; output++) {
        struct replay_record *record = &server->progress->records[output->request_id];

        record->output_tokens += output->token != KVSHM_NO_TOKEN;
        if (output->finish) {
            end_request(server, output->request_id, false);
            server->n_open--;
        }
    }
    return KVSHM_OK;
}

static void show_progress(struct server *server)
{
    if (now_s() < server->next_progress_s)
        return;

    const struct replay_result sum = replay_progress_sum(server->progress, &server->job->trace);
    const struct replay_result *result = &sum;
    server->next_progress_s = now_s() + 0.1;
    /* Turn wrapping off, or on a narrow terminal \r would return to the wrong line. */
    fprintf(stderr,
            "\r\033[?7l%s of %s requests, %s steps, %.1f%% of prompt tokens hit\033[K\033[?7h",
            with_commas(result->completed + result->refused).text,
            with_commas(server->job->trace.n_requests).text,
            with_commas(kvshm_leader_stats(server->leader)->committed).text,
            result->completed ? 100.0 * (double)result->hit_tokens / (double)result->prompt_tokens
                              : 0.0);
}

static bool has_step_in_flight(const struct server *server)
{
    const struct kvshm_stats *stats = kvshm_leader_stats(server->leader);

    return stats->published > stats->committed;
}

/*
 * Publish one step, or wait for a step or a transfer if nothing can run. The last step is empty: it
 * tells the ranks of the last released rows, so that they verify those too.
 */
static enum kvshm_status run_iteration(struct server *server, bool *is_last)
{
    enum kvshm_status status = submit_requests(server);

    if (!status)
        status = kvshm_sched_plan(server->sched);
    if (status == KVSHM_WAIT && has_step_in_flight(server))
        return commit(server);

    bool has_transfers = kvshm_leader_stats(server->leader)->open_transfers;
    if (status == KVSHM_WAIT && has_transfers)
        return kvshm_transfer_wait(server->leader, server->timeout_ms);

    uint64_t next;
    *is_last = !has_transfers && !server->n_open && !replay_feed_peek(&server->feed, &next);
    if (!status || (status == KVSHM_WAIT && *is_last))
        status = publish(server);
    while (!status && *is_last && has_step_in_flight(server))
        status = commit(server);
    return status;
}

static enum kvshm_status serve(struct server *server)
{
    bool on_terminal = isatty(STDERR_FILENO);
    enum kvshm_status status = kvshm_leader_wait_ranks(server->leader, server->timeout_ms);

    if (server->progress->start_s == 0)
        server->progress->start_s = now_s();
    for (bool is_last = false; !status && !is_last;) {
        status = run_iteration(server, &is_last);
        if (status == KVSHM_PEER_DEAD && server->job->restarts) {
            is_last = false;
            status = kvshm_leader_wait_ranks(server->leader, server->timeout_ms);
            if (!status)
                status = kvshm_plan_cancel(server->leader);
        }
        if (on_terminal)
            show_progress(server);
    }
    if (on_terminal)
        fputs("\r\033[K", stderr);
    return status;
}

static void warn_of_store(struct server *server)
{
    const char *trouble = kvshm_leader_stats(server->leader)->store_trouble;

    if (*trouble)
        complain("warning: at the end, the store was not in full use: %s", trouble);
}

static void finish_progress(struct server *server)
{
    struct replay_result *result = &server->progress->result;
    const struct kvshm_stats *stats = kvshm_leader_stats(server->leader);
    uint32_t n_usable = server->job->n_blocks - 1;

    result->seconds = now_s() - server->progress->start_s;
    result->steps = stats->committed;
    result->evictions = stats->evictions;
    result->loaded_tokens = stats->loaded_tokens;
    result->saved_blocks = stats->saved_blocks;
    result->leaked_blocks = n_usable - stats->cached_blocks - stats->empty_blocks;
    result->peak_blocks = n_usable - stats->min_free_blocks;
    if (kvshm_leader_audit(server->leader)) {
        server->progress->fails_audit = true;
        complain("the cache fails its audit: %s", kvshm_last_error());
    }
    warn_of_store(server);
    server->progress->is_final = true;
}

int member_replay_leader(int argc, char **argv)
{
    struct replay_job job;
    struct replay_opts opts;
    int exit_status = replay_job_load(&job, argc, argv);

    if (exit_status || job.progress->is_final)
        return exit_status;
    replay_job_opts(&job, &opts);

    struct server server = {
        .job = &job,
        .timeout_ms = REPLAY_TIMEOUT_MS + replay_job_step_ms(&job),
        .prompt = must_alloc(job.max_len, sizeof(uint32_t)),
        .payload = must_alloc(job.batch_tokens + job.max_seqs, sizeof(uint32_t)),
        .feed = replay_feed_start(&job.trace, job.progress),
        .inherited_preemptions = job.progress->result.preemptions,
        .progress = job.progress,
    };
    const struct kvshm_sched_opts sched_opts = {sizeof(sched_opts),
                                                .lookahead_tokens = job.draft_tokens,
                                                .max_overtakes = job.max_overtakes};
    enum kvshm_status status = kvshm_leader_create(&opts.leader, &server.leader);
    if (!status && *kvshm_leader_stats(server.leader)->warning)
        complain("warning: %s", kvshm_leader_stats(server.leader)->warning);
    if (!status)
        status = kvshm_sched_create(server.leader, &sched_opts, &server.sched);
    if (!status)
        status = serve(&server);
    if (!status)
        finish_progress(&server);

    exit_status = status ? fail_with(status) : EXIT_OK;
    kvshm_sched_close(server.sched);
    kvshm_leader_close(server.leader);
    replay_feed_free(&server.feed);
    free(server.prompt);
    free(server.payload);
    return exit_status;
}
