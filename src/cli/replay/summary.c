/* SPDX-License-Identifier: Apache-2.0 */
/* Prints a replay's result, as text or as JSON. */
#include "src/cli/replay/summary.h"

#include <stdio.h>

#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/replay/job.h"
#include "src/cli/replay/progress.h"

static uint64_t mean_wait_steps(const struct replay_result *result)
{
    return result->completed ? result->wait_steps / result->completed : 0;
}

static void print_as_json(const struct replay_job *job, const struct replay_result *result)
{
    const struct field fields[] = {
        {"ranks", .count = job->n_ranks},
        {"stages", .count = job->n_stages},
        {"requests", .count = job->trace.n_requests},
        {"completed", .count = result->completed},
        {"refused", .count = result->refused},
        {"prompt_tokens", .count = result->prompt_tokens},
        {"hit_tokens", .count = result->hit_tokens},
        {"output_tokens", .count = result->output_tokens},
        {"steps", .count = result->steps},
        {"preemptions", .count = result->preemptions},
        {"mean_wait_steps", .count = mean_wait_steps(result)},
        {"longest_wait_steps", .count = result->longest_wait_steps},
        {"restarts", .count = result->restarts},
        {"verified_tokens", .count = result->verified_tokens},
        {"mismatches", .count = result->mismatches},
        {"leaked_blocks", .count = result->leaked_blocks},
        {"upload_bytes", .count = result->upload_bytes},
        {"device", FIELD_TEXT, .text = result->device},
        {"reduced_steps", .count = result->reduced_steps},
        {"evictions", .count = result->evictions},
        {"peak_blocks", .count = result->peak_blocks},
        {"drafted_tokens", .count = result->draft_tokens},
        {"accepted_tokens", .count = result->accepted_tokens},
        {"copied_blocks", .count = result->copied_blocks},
        {"checkpoints", .count = result->checkpoints},
        {"loaded_tokens", .count = result->loaded_tokens},
        {"saved_blocks", .count = result->saved_blocks},
        {"tokens_per_id", .count = job->trace.tokens_per_id},
        {"seconds", FIELD_REAL, .real = result->seconds},
    };

    print_json(fields, COUNT(fields));
}

static void print_summary(const struct replay_job *job, const struct replay_result *result)
{
    printf("Served %s of %s requests on %u rank%s in %.1f s (device: %s).\n\n",
           with_commas(result->completed).text, with_commas(job->trace.n_requests).text,
           job->n_ranks, job->n_ranks == 1 ? "" : "s", result->seconds, result->device);
    if (job->n_stages > 1)
        printf("  Pipeline  %u stages, %.0f steps a second\n", job->n_stages,
               (double)result->steps / result->seconds);
    if (result->refused)
        printf("  Refused   %s, longer than --blocks or --max-len allow\n",
               with_commas(result->refused).text);
    printf("  Prompts   %s tokens", with_commas(result->prompt_tokens).text);
    if (job->trace.n_ids)
        printf(", at %u for each of the trace's ids\n", job->trace.tokens_per_id);
    else
        printf(", all distinct, since the trace has no hash_ids\n");
    printf("  Hits      %s tokens (%.1f%%) came from the cache, not from the model\n",
           with_commas(result->hit_tokens).text,
           percent(result->hit_tokens, result->prompt_tokens));
    if (replay_job_has_store(job))
        printf("  %-9s %s tokens loaded, %s blocks saved\n",
               job->host_blocks ? "Host tier" : "Store", with_commas(result->loaded_tokens).text,
               with_commas(result->saved_blocks).text);
    printf("  Output    %s tokens in %s steps\n", with_commas(result->output_tokens).text,
           with_commas(result->steps).text);
    if (job->draft_tokens)
        printf("  Drafts    %s verified, %s (%.1f%%) accepted\n",
               with_commas(result->draft_tokens).text, with_commas(result->accepted_tokens).text,
               percent(result->accepted_tokens, result->draft_tokens));
    printf("  Pool      %s blocks, at most %.0f%% in use; %s evicted, %s leaked\n",
           with_commas(job->n_blocks - 1).text, percent(result->peak_blocks, job->n_blocks - 1),
           with_commas(result->evictions).text, with_commas(result->leaked_blocks).text);
    printf("  Queue     a request waited %s steps on average, and at most %s\n",
           with_commas(mean_wait_steps(result)).text, with_commas(result->longest_wait_steps).text);
    printf("  Preempted %s times, when running requests ran out of blocks\n",
           with_commas(result->preemptions).text);
    if (job->restarts)
        printf("  Restarts  %s\n", with_commas(result->restarts).text);
    printf("  Uploads   %s bytes a step to each rank's device\n",
           with_commas(result->upload_bytes / result->steps).text);
    if (result->reduced_steps)
        printf("  NCCL      %s steps had their digest all-reduced\n",
               with_commas(result->reduced_steps).text);
    printf("  Verified  %s tokens that ranks read back from their KV: %s mismatches\n",
           with_commas(result->verified_tokens).text, with_commas(result->mismatches).text);
}

void replay_print(const struct replay_job *job, const struct replay_result *result)
{
    if (job->json)
        print_as_json(job, result);
    else
        print_summary(job, result);
}
