/* SPDX-License-Identifier: Apache-2.0 */
/* A replay's leader: an engine's main loop, with a trace in place of its clients. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/cli/replay.h"

/* Prompts are made only shortly before they can run, which bounds the memory. */
enum {
    MAX_WAITING_TOKENS = 1 << 22
};

struct server {
    const struct replay_job *job;
    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    uint32_t timeout_ms;
    uint32_t *prompt;
    uint32_t *payload;
    uint64_t n_fed;
    uint64_t n_disagreements;
    double next_progress_s;
    struct replay_result result;
};

/* A trace has no encoder lengths, so they are spread over all that fit. */
static uint32_t encoder_tokens(const struct replay_job *job, uint64_t request)
{
    return job->encoder_tokens ? 1 + (uint32_t)(scramble(request) % job->encoder_tokens) : 0;
}

static enum kvshm_status feed(struct server *server)
{
    const struct replay_job *job = server->job;

    for (; server->n_fed < job->trace.n_requests; server->n_fed++) {
        const struct kvshm_sched_stats *queue = kvshm_sched_stats(server->sched);
        const struct trace_request *request = &job->trace.requests[server->n_fed];
        const struct kvshm_request_opts opts = {
            .size = sizeof(opts),
            .request_id = server->n_fed,
            .tokens = server->prompt,
            .n_tokens = request->input_tokens,
            .output_tokens = job->prompts_only ? 0 : request->output_tokens,
            .encoder_tokens = encoder_tokens(job, server->n_fed),
        };
        enum kvshm_status status = KVSHM_NEVER_FITS;

        if (queue->n_waiting >= job->max_seqs || queue->waiting_tokens >= MAX_WAITING_TOKENS)
            break;
        if (opts.n_tokens <= job->max_len) {
            trace_prompt(&job->trace, server->n_fed, server->prompt);
            status = kvshm_sched_submit(server->sched, &opts, NULL);
        }
        if (status == KVSHM_NEVER_FITS)
            server->result.refused++;
        else if (status)
            return status;
    }
    return KVSHM_OK;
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

/* Takes the ranks' totals, and counts each rank that disagrees with rank 0 as a mismatch. */
static enum kvshm_status read_replies(struct server *server, const struct kvshm_batch *batch,
                                      const uint32_t **tokens)
{
    struct replay_result *result = &server->result;
    size_t token_bytes = batch->n_samples * sizeof(**tokens);
    const struct replay_reply *first = NULL;

    result->verified_tokens = 0;
    result->mismatches = server->n_disagreements;
    for (uint32_t rank = 0; rank < server->job->n_ranks; rank++) {
        const void *data;
        size_t bytes;
        enum kvshm_status status = kvshm_step_reply(server->leader, rank, &data, &bytes);

        if (status)
            return status;

        const struct replay_reply *reply = data;
        first = first ? first : reply;
        if (bytes != sizeof(*reply) + token_bytes || reply->digest != first->digest ||
            memcmp(reply->tokens, first->tokens, token_bytes) != 0) {
            if (!server->n_disagreements++)
                complain("rank %u disagrees with rank 0 on step %" PRIu64, rank, batch->step);
            result->mismatches++;
        }
        result->verified_tokens += reply->verified_tokens;
        result->mismatches += reply->mismatches;
        result->upload_bytes = reply->upload_bytes;
        memcpy(result->device, reply->device, sizeof(result->device) - 1);
        *tokens = first->tokens;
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

static enum kvshm_status commit(struct server *server)
{
    struct replay_result *result = &server->result;
    const struct kvshm_batch *batch;
    const struct kvshm_output *outputs;
    const uint32_t *tokens = NULL;
    uint32_t n_outputs = 0;
    enum kvshm_status status = kvshm_step_wait(server->leader, server->timeout_ms, &batch);

    if (!status)
        status = read_replies(server, batch, &tokens);
    if (!status)
        status = kvshm_sched_commit(server->sched, tokens, batch->n_samples, &outputs, &n_outputs);
    if (status)
        return status;

    count_drafts(result, batch, tokens);
    result->copied_blocks += batch->n_copies;
    for (uint32_t i = 0; i < n_outputs; i++) {
        result->output_tokens += outputs[i].token != KVSHM_NO_TOKEN;
        if (outputs[i].finish) {
            result->completed++;
            result->prompt_tokens += outputs[i].prompt_tokens;
            result->hit_tokens += outputs[i].hit_tokens;
        }
    }
    return KVSHM_OK;
}

static void show_progress(struct server *server)
{
    const struct replay_result *result = &server->result;

    if (now_s() < server->next_progress_s)
        return;
    server->next_progress_s = now_s() + 0.1;
    /* Wrapping is off for the line, so that a narrow terminal cuts it short. */
    fprintf(stderr,
            "\r\033[?7l%s of %s requests, %s steps, %.1f%% of prompt tokens hit\033[K\033[?7h",
            grouped(result->completed + result->refused).text,
            grouped(server->job->trace.n_requests).text,
            grouped(kvshm_leader_stats(server->leader)->committed).text,
            result->completed ? 100.0 * (double)result->hit_tokens / (double)result->prompt_tokens
                              : 0.0);
}

/* It ends with an empty step, which tells the ranks of the last releases, so they check those. */
static enum kvshm_status serve(struct server *server, bool on_terminal)
{
    const struct replay_result *result = &server->result;

    for (;;) {
        enum kvshm_status status = feed(server);

        if (!status)
            status = kvshm_sched_plan(server->sched);

        const struct kvshm_stats *stats = kvshm_leader_stats(server->leader);
        if (status == KVSHM_OK) {
            bool is_last = !stats->open_transfers &&
                           result->completed + result->refused == server->job->trace.n_requests;

            status = publish(server);
            if (!status && is_last)
                return commit(server);
        } else if (status == KVSHM_WAIT) {
            status = stats->published > stats->committed
                         ? commit(server)
                         : kvshm_transfer_wait(server->leader, server->timeout_ms);
        }
        if (status)
            return status;
        if (on_terminal)
            show_progress(server);
    }
}

static int conclude(struct server *server)
{
    struct replay_result *result = &server->result;
    const struct kvshm_stats *stats = kvshm_leader_stats(server->leader);
    uint32_t n_usable = server->job->n_blocks - 1;

    result->steps = stats->committed;
    result->evictions = stats->evictions;
    result->loaded_tokens = stats->loaded_tokens;
    result->saved_blocks = stats->saved_blocks;
    result->leaked_blocks = n_usable - stats->cached_blocks - stats->empty_blocks;
    result->peak_blocks = n_usable - stats->min_free_blocks;
    result->preemptions = kvshm_sched_stats(server->sched)->preemptions;
    replay_print(server->job, result);

    if (kvshm_leader_audit(server->leader))
        return FAIL(EXIT_FAILED, "the cache fails its audit: %s", kvshm_last_error());
    if (result->mismatches || result->leaked_blocks)
        return FAIL(EXIT_FAILED, "the run has %" PRIu64 " mismatches and %u leaked blocks",
                    result->mismatches, result->leaked_blocks);
    return EXIT_OK;
}

int member_replay_leader(int argc, char **argv)
{
    struct replay_job job;
    struct replay_opts opts;
    int exit_status = replay_job_load(&job, argc, argv);

    if (exit_status)
        return exit_status;
    replay_job_opts(&job, &opts);
    signal(SIGPIPE, SIG_IGN); /* a closed pipe is an error of writing, not a death */

    struct server server = {
        .job = &job,
        .timeout_ms = REPLAY_TIMEOUT_MS + 2 * (uint32_t)job.step_ms,
        .prompt = must_alloc(job.max_len, sizeof(uint32_t)),
        .payload = must_alloc(job.batch_tokens + job.max_seqs, sizeof(uint32_t)),
    };
    const struct kvshm_sched_opts sched_opts = {sizeof(sched_opts),
                                                .lookahead_tokens = job.draft_tokens};
    enum kvshm_status status = kvshm_leader_create(&opts.leader, &server.leader);
    if (!status)
        status = kvshm_sched_create(server.leader, &sched_opts, &server.sched);
    if (!status)
        status = kvshm_leader_wait_ranks(server.leader, server.timeout_ms);
    if (!status) {
        bool on_terminal = isatty(STDERR_FILENO);
        double start_s = now_s();

        status = serve(&server, on_terminal);
        server.result.seconds = now_s() - start_s;
        if (on_terminal)
            fputs("\r\033[K", stderr);
    }

    exit_status = status ? fail_with(status) : conclude(&server);
    kvshm_sched_close(server.sched);
    kvshm_leader_close(server.leader);
    free(server.prompt);
    free(server.payload);
    return exit_status;
}
