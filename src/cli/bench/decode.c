/* SPDX-License-Identifier: Apache-2.0 */
/* The workloads decode and handoff: which sorts of step they time, and what they print. */
#include "src/cli/bench/decode.h"

#include <stdio.h>
#include <stdlib.h>

#include "src/cli/bench/floor.h"
#include "src/cli/bench/rank.h"
#include "src/cli/bench/steps.h"
#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/stop_signals.h"

/* Time only the hashing of a decode step, which fills one block for each 16 sequences. */
static double time_bare_hashes(const struct bench *bench)
{
    uint32_t n_blocks = (bench->n_seqs + BENCH_BLOCK_TOKENS - 1) / BENCH_BLOCK_TOKENS;
    uint32_t *tokens = must_alloc(n_blocks, BENCH_BLOCK_TOKENS * sizeof(*tokens));
    double times[BENCH_STEPS / 4];

    for (size_t i = 0; i < COUNT(times); i++) {
        begin_step(bench);
        times[i] = time_bare_chain(tokens, n_blocks);
    }
    free(tokens);
    return spread_of(times, COUNT(times)).median;
}

static void print_time(const char *title, struct spread us)
{
    printf("  %-22s %8.1f us (mean %.1f, p99 %.1f)\n", title, us.median, us.mean, us.p99);
}

enum kvshm_status bench_decode(const struct bench *bench)
{
    struct step_times manager;
    struct step_times step;
    struct step_times scheduled;
    struct step_times loop;
    enum kvshm_status status = time_steps(bench, MANAGER, &manager);

    if (status || (status = time_steps(bench, WHOLE_STEP, &step)) ||
        (status = time_steps(bench, SCHEDULED_STEP, &scheduled)) ||
        (status = time_steps(bench, ENGINE_LOOP, &loop)))
        return status;

    double hash_us = time_bare_hashes(bench);
    const struct field fields[] = {
        {"seqs", .count = bench->n_seqs},
        {"max_seq_tokens", .count = bench->max_len},
        {"blocks", .count = bench->n_blocks},
        {"ranks", .count = bench->n_ranks},
        {"manager_us", FIELD_REAL, .real = manager.us.median},
        {"manager_p99_us", FIELD_REAL, .real = manager.us.p99},
        {"manager_mean_us", FIELD_REAL, .real = manager.us.mean},
        {"step_us", FIELD_REAL, .real = step.us.median},
        {"step_p99_us", FIELD_REAL, .real = step.us.p99},
        {"step_mean_us", FIELD_REAL, .real = step.us.mean},
        {"scheduled_us", FIELD_REAL, .real = scheduled.us.median},
        {"scheduled_p99_us", FIELD_REAL, .real = scheduled.us.p99},
        {"scheduled_mean_us", FIELD_REAL, .real = scheduled.us.mean},
        {"loop_us", FIELD_REAL, .real = loop.us.median},
        {"loop_p99_us", FIELD_REAL, .real = loop.us.p99},
        {"loop_mean_us", FIELD_REAL, .real = loop.us.mean},
        {"hash_only_us", FIELD_REAL, .real = hash_us},
        {"upload_bytes", .count = (uint64_t)step.upload_bytes.median},
    };
    if (bench->json) {
        print_json(fields, COUNT(fields));
        return KVSHM_OK;
    }
    printf("Decode, %u sequences, maximum length %s: medians of %d steps\n\n", bench->n_seqs,
           with_commas(bench->max_len).text, BENCH_STEPS);
    print_time("Manager alone", manager.us);
    print_time("Whole step with ranks", step.us);
    print_time("Through the scheduler", scheduled.us);
    print_time("With two in flight", loop.us);
    printf("  Its bare hashes        %8.1f us\n", hash_us);
    printf("  Uploaded per step      %8s bytes\n",
           with_commas((uint64_t)step.upload_bytes.median).text);
    return KVSHM_OK;
}

enum kvshm_status bench_handoff(const struct bench *bench)
{
    size_t out_bytes = bench->n_seqs * (sizeof(struct kvshm_entry) + sizeof(uint32_t));
    struct step_times handoff;
    enum kvshm_status status = time_steps(bench, HANDOFF, &handoff);

    if (status)
        return status;
    unblock_stop_signals(); /* the worker group is closed, so a signal may kill us */

    const struct spread floor = time_bare_exchange(bench, out_bytes, reply_bytes(bench->n_seqs));
    const struct field fields[] = {
        {"seqs", .count = bench->n_seqs},
        {"ranks", .count = bench->n_ranks},
        {"round_trip_us", FIELD_REAL, .real = handoff.us.median},
        {"round_trip_p99_us", FIELD_REAL, .real = handoff.us.p99},
        {"floor_us", FIELD_REAL, .real = floor.median},
        {"floor_p99_us", FIELD_REAL, .real = floor.p99},
    };
    if (bench->json) {
        print_json(fields, COUNT(fields));
        return KVSHM_OK;
    }
    printf("Hand-off of %s bytes, and %s back: medians of %d steps\n\n",
           with_commas(out_bytes).text, with_commas(reply_bytes(bench->n_seqs)).text, BENCH_STEPS);
    printf("  Round trip     %8.2f us (p99 %.2f)\n", handoff.us.median, handoff.us.p99);
    printf("  Bare exchange  %8.2f us (p99 %.2f)\n", floor.median, floor.p99);
    return KVSHM_OK;
}
