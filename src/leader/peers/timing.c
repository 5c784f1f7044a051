/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/peers/timing.h"

void kvs_timing_carve(struct kvs_timing *timing, struct kvs_arena *arena, uint32_t n_rows,
                      uint32_t steps_in_flight)
{
    timing->room = timing->commits_early ? (uint64_t)n_rows * steps_in_flight : 0;
    timing->awaited = kvs_arena_take(arena, timing->room, sizeof(*timing->awaited));
}

void kvs_timing_note_published(struct kvs_timing *timing, uint64_t step)
{
    if (timing->ran + 1 < step)
        return;
    atomic_store(&timing->header->running_since_ns, kvs_now_ns());
    atomic_store(&timing->header->running_step, step);
}

void kvs_timing_begin_commit(struct kvs_timing *timing, uint64_t published_ns)
{
    uint64_t start_ns = kvs_max64(published_ns, timing->commit_ns);

    timing->commit_ns = kvs_now_ns();
    if (!timing->commits_early)
        kvs_histogram_add(&timing->header->totals.step_time, timing->commit_ns - start_ns);
}

void kvs_timing_add_first_token(struct kvs_timing *timing, uint64_t step, uint64_t created_ns)
{
    if (timing->head - timing->tail < timing->room)
        timing->awaited[timing->head++ % timing->room] = (struct kvs_first_token){step, created_ns};
    else
        kvs_histogram_add(&timing->header->totals.first_token_time, timing->commit_ns - created_ns);
}

void kvs_timing_note_ran(struct kvs_timing *timing, uint64_t published)
{
    struct kvs_header *header = timing->header;
    uint64_t now_ns = kvs_now_ns();

    timing->ran++;
    kvs_histogram_add(&header->totals.step_time, now_ns - atomic_load(&header->running_since_ns));
    atomic_store(&header->running_since_ns, now_ns);
    atomic_store(&header->running_step, timing->ran < published ? timing->ran + 1 : 0);
    for (; timing->tail < timing->head; timing->tail++) {
        const struct kvs_first_token *token = &timing->awaited[timing->tail % timing->room];

        if (token->step > timing->ran)
            break;
        kvs_histogram_add(&header->totals.first_token_time, now_ns - token->created_ns);
    }
}
