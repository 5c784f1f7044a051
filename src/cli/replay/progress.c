/* SPDX-License-Identifier: Apache-2.0 */
/* Adds up the records of a replay's requests. */
#include "src/cli/replay/progress.h"

#include "src/trace/trace.h"

struct replay_result replay_progress_sum(const struct replay_progress *progress,
                                         const struct trace *trace)
{
    struct replay_result result = progress->result;

    for (uint64_t i = 0; i < trace->n_requests; i++) {
        const struct replay_record *record = &progress->records[i];

        result.refused += record->state == REPLAY_REFUSED;
        if (record->state != REPLAY_COMPLETED)
            continue;
        result.completed++;
        result.prompt_tokens += trace->requests[i].input_tokens;
        result.hit_tokens += record->hit_tokens;
        result.wait_steps += record->wait_steps;
        if (record->wait_steps > result.longest_wait_steps)
            result.longest_wait_steps = record->wait_steps;
        result.output_tokens += record->output_tokens;
    }
    return result;
}
