/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cli/bench/steps.h"

#include <stdlib.h>
#include <string.h>

#include "src/cli/bench/age.h"
#include "src/cli/bench/rank.h"
#include "src/cli/common/clock.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/programs.h"
#include "src/cli/common/stop_signals.h"

struct engine {
    const struct bench *bench;
    enum step_part part;
    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    kvshm_seq *seqs;
    uint32_t *inputs;
    uint32_t max_inputs;
    struct reply *reply;
    uint32_t n_ids;   /* in the manager's standing reply */
    double handoff_s; /* of the last step */
};

static void save_every_block(void *context, const struct kvshm_transfer *transfer,
                             const struct kvshm_seq_info *seq, struct kvshm_move *moves)
{
    (void)context;
    (void)seq;
    for (uint32_t i = 0; i < transfer->n_moves; i++)
        moves[i].place = (uint64_t)moves[i].block;
}

static void forget_transfer(void *context, const struct kvshm_transfer *transfer,
                            const struct kvshm_move *moves, uint32_t valid_tokens)
{
    (void)context;
    (void)transfer;
    (void)moves;
    (void)valid_tokens;
}

/* Without ranks, each step gets the same tokens as the first of its size. */
static enum kvshm_status run_alone(struct engine *engine)
{
    const struct kvshm_batch *batch = kvshm_plan_batch(engine->leader);
    enum kvshm_status status = kvshm_step_publish(engine->leader, NULL, 0);

    if (engine->n_ids != batch->n_samples)
        engine->n_ids = sample_tokens(batch->entries, batch->n_entries, batch->n_tokens,
                                      engine->inputs, engine->reply->tokens);
    for (uint32_t i = 0; !status && i < batch->n_transfers; i++)
        status = kvshm_transfer_end(engine->leader, batch->transfers[i].ticket, KVSHM_ALL_TOKENS);
    return status ? status
                  : kvshm_step_commit(engine->leader, engine->reply->tokens, engine->n_ids);
}

static enum kvshm_status publish(struct engine *engine)
{
    uint32_t n_tokens = kvshm_plan_batch(engine->leader)->n_tokens;
    enum kvshm_status status =
        kvshm_plan_tokens(engine->leader, engine->inputs, engine->max_inputs);

    if (engine->part == HANDOFF)
        engine->handoff_s = -now_s();
    return status ? status
                  : kvshm_step_publish(engine->leader, engine->inputs, n_tokens * sizeof(uint32_t));
}

static enum kvshm_status wait_by_polling(struct kvshm_leader *leader,
                                         const struct kvshm_batch **batch)
{
    int fd;
    enum kvshm_status status = kvshm_leader_fd(leader, &fd);

    while (!status && (status = kvshm_step_wait(leader, 0, batch)) == KVSHM_TIMED_OUT) {
        await_readable(fd);
        status = kvshm_leader_poll(leader);
    }
    return status;
}

static enum kvshm_status wait_and_commit(struct engine *engine)
{
    const struct kvshm_output *outputs;
    const struct kvshm_batch *batch;
    uint32_t n_outputs;
    const void *data;
    size_t bytes;
    enum kvshm_status status = engine->bench->polls
                                   ? wait_by_polling(engine->leader, &batch)
                                   : kvshm_step_wait(engine->leader, BENCH_TIMEOUT_MS, &batch);

    if (status || (status = kvshm_step_reply(engine->leader, 0, &data, &bytes)))
        return status;
    memcpy(engine->reply, data, reply_bytes(batch->n_samples));
    if (engine->part == HANDOFF)
        engine->handoff_s += now_s();
    if (engine->sched)
        return kvshm_sched_commit(engine->sched, engine->reply->tokens, batch->n_samples, &outputs,
                                  &n_outputs);
    return kvshm_step_commit(engine->leader, engine->reply->tokens, batch->n_samples);
}

static enum kvshm_status run_plan(struct engine *engine)
{
    if (engine->part == MANAGER)
        return run_alone(engine);

    enum kvshm_status status = publish(engine);
    return status ? status : wait_and_commit(engine);
}

static enum kvshm_status prefill(struct engine *engine, uint32_t i)
{
    uint32_t n_outputs = bench_output_tokens(engine->bench);
    const struct kvshm_seq_opts opts = {.size = sizeof(opts),
                                        .request_id = i,
                                        .tokens = engine->inputs,
                                        .n_tokens = BENCH_PROMPT_TOKENS + i,
                                        .max_tokens = BENCH_PROMPT_TOKENS + i + n_outputs};

    stop_if_signalled(engine->leader);
    make_prompt(engine->inputs, opts.n_tokens, i);

    /*
     * The scheduler would mix prefill with decode, so admit each sequence here. Then every part of
     * the benchmark decodes the same sequences.
     */
    const struct kvshm_request_opts request = {sizeof(request), .request_id = i,
                                               .tokens = opts.tokens, .n_tokens = opts.n_tokens,
                                               .output_tokens = n_outputs + 1};
    enum kvshm_status status = engine->sched
                                   ? kvshm_sched_submit(engine->sched, &request, &engine->seqs[i])
                                   : kvshm_seq_create(engine->leader, &opts, &engine->seqs[i]);
    while (!status &&
           (status = kvshm_seq_admit(engine->leader, engine->seqs[i], opts.n_tokens, NULL, NULL)) &&
           kvshm_leader_stats(engine->leader)->waits_for_store)
        status = kvshm_transfer_wait(engine->leader, BENCH_TIMEOUT_MS);
    return status ? status : run_plan(engine);
}

static enum kvshm_status run_step(struct engine *engine)
{
    const struct kvshm_slot_opts drafts = {sizeof(drafts), .draft_tokens = engine->bench->n_drafts};
    enum kvshm_status status;

    if (engine->part == ENGINE_LOOP) {
        while (!(status = kvshm_sched_plan(engine->sched)) && !(status = publish(engine)))
            continue;
        return status == KVSHM_WAIT ? wait_and_commit(engine) : status;
    }
    if (engine->sched)
        status = kvshm_sched_plan(engine->sched);
    else
        status = kvshm_seq_extend_many(engine->leader, engine->seqs, NULL, engine->bench->n_seqs,
                                       drafts.draft_tokens ? &drafts : NULL, NULL);
    return status ? status : run_plan(engine);
}

/* The prompts' saves are no part of a decode step. Exits if the store is not in use. */
static enum kvshm_status finish_saves(struct engine *engine)
{
    struct kvshm_leader *leader = engine->leader;
    struct kvshm_sched *sched = engine->sched;
    enum kvshm_status status = KVSHM_OK;

    engine->sched = NULL;
    while (!status && kvshm_leader_stats(leader)->open_transfers)
        status = kvshm_plan_batch(leader)->n_transfers
                     ? run_plan(engine)
                     : kvshm_transfer_wait(leader, BENCH_TIMEOUT_MS);
    engine->sched = sched;
    if (!status && *kvshm_leader_stats(leader)->store_trouble) {
        complain("%s", kvshm_leader_stats(leader)->store_trouble);
        kvshm_leader_close(leader);
        exit(EXIT_FAILED);
    }
    return status;
}

static enum kvshm_status run_steps(struct engine *engine, struct step_times *result)
{
    const struct bench *bench = engine->bench;
    double times[BENCH_STEPS];
    double uploads[BENCH_STEPS];
    enum kvshm_status status = bench->is_aged ? age_pool(engine->leader) : KVSHM_OK;

    for (uint32_t i = 0; !status && i < bench->n_seqs; i++)
        status = prefill(engine, i);

    if (!status && bench->store)
        status = finish_saves(engine);

    /* The scheduler learns of those admissions in its first plan, which must not be timed. */
    if (!status && engine->sched && !(status = kvshm_sched_plan(engine->sched)))
        status = kvshm_plan_cancel(engine->leader);
    for (uint32_t step = 0; !status && step < BENCH_STEPS; step++) {
        if (bench->pace_ms > 0)
            stop_if_signalled(engine->leader);

        double start_s = begin_step(bench);
        status = run_step(engine);
        times[step] = (engine->part == HANDOFF ? engine->handoff_s : now_s() - start_s) * 1e6;
        uploads[step] = (double)engine->reply->upload_bytes;
    }
    if (!status)
        *result =
            (struct step_times){spread_of(times, BENCH_STEPS), spread_of(uploads, BENCH_STEPS)};
    return status;
}

static enum kvshm_status create_leader(struct engine *engine, const char *name)
{
    const struct bench *bench = engine->bench;
    const struct kvshm_connector connector = {sizeof(connector), .begin = save_every_block,
                                              .end = forget_transfer};
    const struct kvshm_group_opts groups[] = {
        {sizeof(*groups), .kind = "full"},
        {sizeof(*groups), .kind = "window", .span_tokens = bench->window_tokens},
    };
    const struct kvshm_pool_opts pool = {.size = sizeof(pool),
                                         .n_blocks = bench->n_blocks,
                                         .max_seqs = bench->n_seqs,
                                         .max_seq_tokens = bench->max_len,
                                         .max_step_tokens = engine->max_inputs,
                                         .n_groups = bench_groups(bench),
                                         .groups = groups,
                                         .draft_tokens = bench->n_drafts,
                                         .connector = bench->has_connector ? &connector : NULL,
                                         .store = name ? bench->store : NULL,
                                         .kv_format = "bench"};
    size_t most_reply_bytes = reply_bytes(bench->n_seqs * (1 + bench->n_drafts));
    const struct kvshm_leader_opts opts = {.size = sizeof(opts),
                                           .flags = name ? 0 : KVSHM_LEADER_NO_RANKS,
                                           .n_ranks = name ? bench->n_ranks : 0,
                                           .reply_bytes = (uint32_t)most_reply_bytes,
                                           .name = name,
                                           .model_id = pool.store ? name : NULL, /* a new one */
                                           .pool = &pool};

    engine->reply = must_alloc(1, most_reply_bytes);
    return kvshm_leader_create(&opts, &engine->leader);
}

enum kvshm_status time_steps(const struct bench *bench, enum step_part part,
                             struct step_times *times)
{
    struct engine engine = {
        bench, part, .max_inputs = BENCH_PROMPT_TOKENS + bench->n_seqs * (1 + bench->n_drafts)};
    char letters[] = {part == HANDOFF ? '-' : 'u', bench->polls ? 'p' : '-',
                      bench->store ? 's' : '-', '\0'};
    char *rank_argv[] = {own_program(), "as-bench-rank", letters, NULL};
    const struct kvshm_launch_opts launch_opts = {sizeof(launch_opts), .n_ranks = bench->n_ranks,
                                                  .rank_argv = rank_argv};
    struct kvshm_launch *launch = NULL;
    enum kvshm_status status =
        part == MANAGER ? KVSHM_OK : kvshm_launch_start(&launch_opts, &launch);

    engine.seqs = must_alloc(bench->n_seqs, sizeof(*engine.seqs));
    engine.inputs = must_alloc(engine.max_inputs, sizeof(*engine.inputs));
    if (!status)
        status = create_leader(&engine, launch ? kvshm_launch_name(launch) : NULL);
    if (!status && (part == SCHEDULED_STEP || part == ENGINE_LOOP))
        status = kvshm_sched_create(engine.leader, NULL, &engine.sched);
    if (!status)
        status = run_steps(&engine, times);
    kvshm_sched_close(engine.sched);
    kvshm_leader_close(engine.leader);
    kvshm_launch_close(launch);
    free(engine.seqs);
    free(engine.reply);
    free(engine.inputs);
    return status;
}
