/* SPDX-License-Identifier: Apache-2.0 */
/* A replay's result, for people and for programs. */
#include "src/cli/replay/replay.h"

struct replay_result replay_add_up(const struct replay_job *job)
{
    struct replay_result result = job->ledger->result;

    for (uint64_t i = 0; i < job->trace.n_requests; i++) {
        const struct replay_record *record = &job->ledger->records[i];

        result.refused += record->state == REPLAY_REFUSED;
        if (record->state != REPLAY_COMPLETED)
            continue;
        result.completed++;
        result.prompt_tokens += job->trace.requests[i].input_tokens;
        result.hit_tokens += record->hit_tokens;
        result.output_tokens += record->output_tokens;
    }
    return result;
}

static void print_figures(const struct replay_job *job, const struct replay_result *result)
{
    const struct figure figures[] = {
        {"ranks", .count = job->n_ranks},
        {"requests", .count = job->trace.n_requests},
        {"completed", .count = result->completed},
        {"refused", .count = result->refused},
        {"prompt_tokens", .count = result->prompt_tokens},
        {"hit_tokens", .count = result->hit_tokens},
        {"output_tokens", .count = result->output_tokens},
        {"steps", .count = result->steps},
        {"preemptions", .count = result->preemptions},
        {"restarts", .count = result->restarts},
        {"verified_tokens", .count = result->verified_tokens},
        {"mismatches", .count = result->mismatches},
        {"leaked_blocks", .count = result->leaked_blocks},
        {"upload_bytes", .count = result->upload_bytes},
        {"device", FIGURE_TEXT, .text = result->device},
        {"reduced_steps", .count = result->reduced_steps},
        {"evictions", .count = result->evictions},
        {"peak_blocks", .count = result->peak_blocks},
        {"drafted_tokens", .count = result->draft_tokens},
        {"accepted_tokens", .count = result->accepted_tokens},
        {"copied_blocks", .count = result->copied_blocks},
        {"loaded_tokens", .count = result->loaded_tokens},
        {"saved_blocks", .count = result->saved_blocks},
        {"tokens_per_id", .count = job->trace.tokens_per_id},
        {"seconds", FIGURE_REAL, .real = result->seconds},
    };

    print_json(figures, COUNT(figures));
}

static void print_summary(const struct replay_job *job, const struct replay_result *result)
{
    printf("Served %s of %s requests on %u rank%s in %.1f s (device: %s).\n\n",
           grouped(result->completed).text, grouped(job->trace.n_requests).text, job->n_ranks,
           job->n_ranks == 1 ? "" : "s", result->seconds, result->device);
    if (result->refused)
        printf("  Refused   %s, longer than --blocks or --max-len allow\n",
               grouped(result->refused).text);
    printf("  Prompts   %s tokens", grouped(result->prompt_tokens).text);
    if (job->trace.n_ids)
        printf(", at %u for each of the trace's ids\n", job->trace.tokens_per_id);
    else
        printf(", all distinct, since the trace has no hash_ids\n");
    printf("  Hits      %s tokens (%.1f%%) came from the cache, not from the model\n",
           grouped(result->hit_tokens).text, percent(result->hit_tokens, result->prompt_tokens));
    if (job->host_blocks)
        printf("  Host tier %s tokens loaded, %s blocks saved\n",
               grouped(result->loaded_tokens).text, grouped(result->saved_blocks).text);
    printf("  Output    %s tokens in %s steps\n", grouped(result->output_tokens).text,
           grouped(result->steps).text);
    if (job->draft_tokens)
        printf("  Drafts    %s verified, %s (%.1f%%) accepted\n",
               grouped(result->draft_tokens).text, grouped(result->accepted_tokens).text,
               percent(result->accepted_tokens, result->draft_tokens));
    printf("  Pool      %s blocks, at most %.0f%% in use; %s evicted, %s leaked\n",
           grouped(job->n_blocks - 1).text, percent(result->peak_blocks, job->n_blocks - 1),
           grouped(result->evictions).text, grouped(result->leaked_blocks).text);
    printf("  Preempted %s times, when running requests ran out of blocks\n",
           grouped(result->preemptions).text);
    if (job->restarts)
        printf("  Restarts  %s\n", grouped(result->restarts).text);
    printf("  Uploads   %s bytes a step to each rank's device\n",
           grouped(result->upload_bytes / result->steps).text);
    if (result->reduced_steps)
        printf("  NCCL      %s steps had their digest all-reduced\n",
               grouped(result->reduced_steps).text);
    printf("  Verified  %s tokens that ranks read back from their KV: %s mismatches\n",
           grouped(result->verified_tokens).text, grouped(result->mismatches).text);
}

void replay_print(const struct replay_job *job, const struct replay_result *result)
{
    if (job->json)
        print_figures(job, result);
    else
        print_summary(job, result);
}
