/* SPDX-License-Identifier: Apache-2.0 */
/* Times decode steps: in the leader alone, with ranks, and only their hand-off to the ranks. */
#include "src/cli/bench/decode.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/cli/bench/age.h"
#include "src/cli/bench/floor.h"
#include "src/cli/bench/rank.h"
#include "src/cli/bench/spread.h"
#include "src/cli/bench/workload.h"
#include "src/cli/common/clock.h"
#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/programs.h"
#include "src/cli/common/stop_signals.h"

struct decode {
    const struct bench *bench;
    enum {
        MANAGER,
        WHOLE_STEP,
        SCHEDULED_STEP, /* the same, planned and committed by the scheduler */
        HANDOFF         /* the ranks do not upload, and only publishing until the reply is timed */
    } part;
    struct spread us;
    struct spread upload_bytes;

    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    kvshm_seq *seqs;
    uint32_t *inputs;
    struct reply *reply;
    double handoff_s; /* of the last step */
};

/* Publish the plan, wait for it and commit it. */
static enum kvshm_status run_plan(struct decode *decode)
{
    struct kvshm_leader *leader = decode->leader;
    const struct kvshm_batch *batch = kvshm_plan_batch(leader);
    const struct kvshm_output *outputs;
    uint32_t n_outputs;
    const void *data;
    size_t bytes;
    enum kvshm_status status;

    if (decode->part == MANAGER) {
        status = kvshm_step_publish(leader, NULL, 0);
        return status ? status : kvshm_step_commit(leader, decode->reply->tokens, batch->n_entries);
    }

    status = kvshm_plan_tokens(leader, decode->inputs, decode->bench->max_len);

    double start_s = decode->part == HANDOFF ? now_s() : 0;
    if (!status)
        status = kvshm_step_publish(leader, decode->inputs, batch->n_tokens * sizeof(uint32_t));
    if (!status)
        status = kvshm_step_wait(leader, BENCH_TIMEOUT_MS, NULL);
    if (!status)
        status = kvshm_step_reply(leader, 0, &data, &bytes);
    if (status)
        return status;
    memcpy(decode->reply, data, reply_bytes(batch->n_entries));
    if (decode->part == HANDOFF)
        decode->handoff_s = now_s() - start_s;
    if (decode->sched)
        return kvshm_sched_commit(decode->sched, decode->reply->tokens, batch->n_entries, &outputs,
                                  &n_outputs);
    return kvshm_step_commit(leader, decode->reply->tokens, batch->n_entries);
}

static enum kvshm_status prefill(struct decode *decode, uint32_t i)
{
    const struct kvshm_seq_opts opts = {.size = sizeof(opts),
                                        .request_id = i,
                                        .tokens = decode->inputs,
                                        .n_tokens = BENCH_PROMPT_TOKENS + i,
                                        .max_tokens = BENCH_PROMPT_TOKENS + i + BENCH_STEPS};

    stop_if_signalled(decode->leader);
    make_prompt(decode->inputs, opts.n_tokens, i);

    /*
     * The scheduler would mix prefill with decode, so admit each sequence here. Then every part of
     * the benchmark decodes the same sequences.
     */
    const struct kvshm_request_opts request = {sizeof(request), .request_id = i,
                                               .tokens = opts.tokens, .n_tokens = opts.n_tokens,
                                               .output_tokens = BENCH_STEPS + 1};
    enum kvshm_status status = decode->sched
                                   ? kvshm_sched_submit(decode->sched, &request, &decode->seqs[i])
                                   : kvshm_seq_create(decode->leader, &opts, &decode->seqs[i]);
    if (!status)
        status = kvshm_seq_admit(decode->leader, decode->seqs[i], opts.n_tokens, NULL, NULL);
    return status ? status : run_plan(decode);
}

static enum kvshm_status run_steps(struct decode *decode)
{
    const struct bench *bench = decode->bench;
    double times[BENCH_STEPS];
    double uploads[BENCH_STEPS];
    enum kvshm_status status = bench->is_aged ? age_pool(decode->leader) : KVSHM_OK;

    for (uint32_t i = 0; !status && i < bench->n_seqs; i++)
        status = prefill(decode, i);
    /* The scheduler learns of those admissions in its first plan, which must not be timed. */
    if (!status && decode->sched && !(status = kvshm_sched_plan(decode->sched)))
        status = kvshm_plan_cancel(decode->leader);
    for (uint32_t step = 0; !status && step < BENCH_STEPS; step++) {
        if (bench->pace_ms > 0)
            stop_if_signalled(decode->leader);

        double start_s = begin_step(bench);
        status = decode->sched ? kvshm_sched_plan(decode->sched)
                               : kvshm_seq_extend_many(decode->leader, decode->seqs, NULL,
                                                       bench->n_seqs, NULL, NULL);
        if (!status)
            status = run_plan(decode);
        times[step] = (decode->part == HANDOFF ? decode->handoff_s : now_s() - start_s) * 1e6;
        uploads[step] = (double)decode->reply->upload_bytes;
    }
    if (!status) {
        decode->us = spread_of(times, BENCH_STEPS);
        decode->upload_bytes = spread_of(uploads, BENCH_STEPS);
    }
    return status;
}

static enum kvshm_status measure(struct decode *decode)
{
    const struct bench *bench = decode->bench;
    bool has_ranks = decode->part != MANAGER;
    char *rank_argv[] = {own_program(), "as-bench-rank", decode->part == HANDOFF ? NULL : "upload",
                         NULL};
    const struct kvshm_launch_opts launch_opts = {sizeof(launch_opts), .n_ranks = bench->n_ranks,
                                                  .rank_argv = rank_argv};
    struct kvshm_launch *launch = NULL;
    enum kvshm_status status = has_ranks ? kvshm_launch_start(&launch_opts, &launch) : KVSHM_OK;
    const struct kvshm_pool_opts pool = {.size = sizeof(pool),
                                         .n_blocks = bench->n_blocks,
                                         .max_seqs = bench->n_seqs,
                                         .max_seq_tokens = bench->max_len,
                                         .max_step_tokens = BENCH_PROMPT_TOKENS + bench->n_seqs};
    const struct kvshm_leader_opts opts = {.size = sizeof(opts),
                                           .flags = has_ranks ? 0 : KVSHM_LEADER_NO_RANKS,
                                           .n_ranks = has_ranks ? bench->n_ranks : 0,
                                           .name = launch ? kvshm_launch_name(launch) : NULL,
                                           .pool = &pool};

    decode->seqs = must_alloc(bench->n_seqs, sizeof(*decode->seqs));
    decode->reply = must_alloc(1, reply_bytes(bench->n_seqs));
    decode->inputs = must_alloc(bench->max_len, sizeof(*decode->inputs));
    if (!status)
        status = kvshm_leader_create(&opts, &decode->leader);
    if (!status && decode->part == SCHEDULED_STEP)
        status = kvshm_sched_create(decode->leader, NULL, &decode->sched);
    if (!status)
        status = run_steps(decode);
    kvshm_sched_close(decode->sched);
    kvshm_leader_close(decode->leader);
    kvshm_launch_close(launch);
    free(decode->seqs);
    free(decode->reply);
    free(decode->inputs);
    return status;
}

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

enum kvshm_status bench_decode(const struct bench *bench)
{
    struct decode manager = {bench, .part = MANAGER};
    struct decode step = {bench, .part = WHOLE_STEP};
    struct decode scheduled = {bench, .part = SCHEDULED_STEP};
    enum kvshm_status status = measure(&manager);

    if (status || (status = measure(&step)) || (status = measure(&scheduled)))
        return status;

    double hash_us = time_bare_hashes(bench);
    const struct field fields[] = {
        {"seqs", .count = bench->n_seqs},
        {"max_seq_tokens", .count = bench->max_len},
        {"blocks", .count = bench->n_blocks},
        {"ranks", .count = bench->n_ranks},
        {"manager_us", FIELD_REAL, .real = manager.us.median},
        {"manager_p99_us", FIELD_REAL, .real = manager.us.p99},
        {"step_us", FIELD_REAL, .real = step.us.median},
        {"step_p99_us", FIELD_REAL, .real = step.us.p99},
        {"scheduled_us", FIELD_REAL, .real = scheduled.us.median},
        {"scheduled_p99_us", FIELD_REAL, .real = scheduled.us.p99},
        {"hash_only_us", FIELD_REAL, .real = hash_us},
        {"upload_bytes", .count = (uint64_t)step.upload_bytes.median},
    };
    if (bench->json) {
        print_json(fields, COUNT(fields));
        return KVSHM_OK;
    }
    printf("Decode, %u sequences, maximum length %s: medians of %d steps\n\n", bench->n_seqs,
           with_commas(bench->max_len).text, BENCH_STEPS);
    printf("  Manager alone          %8.1f us (p99 %.1f)\n", manager.us.median, manager.us.p99);
    printf("  Whole step with ranks  %8.1f us (p99 %.1f)\n", step.us.median, step.us.p99);
    printf("  Through the scheduler  %8.1f us (p99 %.1f)\n", scheduled.us.median, scheduled.us.p99);
    printf("  Its bare hashes        %8.1f us\n", hash_us);
    printf("  Uploaded per step      %8s bytes\n",
           with_commas((uint64_t)step.upload_bytes.median).text);
    return KVSHM_OK;
}

enum kvshm_status bench_handoff(const struct bench *bench)
{
    size_t out_bytes = bench->n_seqs * (sizeof(struct kvshm_entry) + sizeof(uint32_t));
    struct decode handoff = {bench, .part = HANDOFF};
    enum kvshm_status status = measure(&handoff);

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
