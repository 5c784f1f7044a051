/* SPDX-License-Identifier: Apache-2.0 */
/* Turns the options of kvshm size into an engine, a cost and the choices on each axis. */
#include "src/cli/size/sweep/study.h"

#include <stdio.h>
#include <stdlib.h>

#include "src/cli/common/errors.h"
#include "src/cli/simulate/clients.h"

#define GIB (UINT64_C(1) << 30)

static uint32_t first_of(uint32_t given, uint32_t otherwise)
{
    return given ? given : otherwise;
}

static int check_args(const struct size_args *args)
{
    if (args->model.path && args->token_bytes)
        return FAIL(EXIT_USAGE, "--model gives the size of a token, so leave out --token-bytes");
    if (args->blocks.n && args->kv_memory.n)
        return FAIL(EXIT_USAGE, "size the pool with --blocks or with --kv-memory, not with both");
    if (args->eviction && !*args->eviction)
        return FAIL(EXIT_USAGE, "--eviction needs a value");
    return check_model_args(&args->model, args->n_groups);
}

/* ---- The engine ---- */

static int read_cost(struct study *study, const struct recording *recording)
{
    const struct size_args *args = study->args;

    study->is_timed = recording || args->step_cost;
    if (recording && (args->fit || !args->step_cost)) {
        study->fit = fit_step_cost(recording->steps, recording->n_steps);
        study->base.cost = study->fit.cost;
        if (study->fit.n_steps < FIT_MIN_STEPS)
            return FAIL(EXIT_USAGE, "the recording has %s steps, and a fit takes at least %u",
                        with_commas(study->fit.n_steps).text, FIT_MIN_STEPS);
    }
    if (recording && (recording->engine.n_stages > 1 || recording->engine.draft_tokens))
        complain("warning: the recorded engine has %s, which the simulation leaves out",
                 recording->engine.draft_tokens ? "speculative decoding" : "pipeline stages");
    if (args->step_cost && step_cost_parse(&study->base.cost, args->step_cost))
        return EXIT_USAGE;
    if (study->is_timed && !*step_cost_format(&study->base.cost).text)
        return FAIL(EXIT_USAGE, "--step-cost needs a price above zero");
    if (!study->is_timed && (study_has_target(study) || args->n_rates))
        return FAIL(EXIT_USAGE,
                    "a rate or a target needs the cost of a step: add --step-cost or --fit");
    return EXIT_OK;
}

/* `engine` is all zeros if nothing was recorded. */
static void read_settings(struct study *study, const struct recorded_engine *engine)
{
    const struct size_args *args = study->args;
    struct scenario *base = &study->base;

    study->n_ranks = first_of(args->n_ranks, first_of(engine->n_ranks, 1));
    base->takes_turns = args->round_robin;
    base->steps_in_flight = first_of(args->steps_in_flight, first_of(engine->steps_in_flight, 2));
    base->sched = (struct kvshm_sched_opts){sizeof(base->sched), .chunk_tokens = args->chunk_tokens,
                                            .max_overtakes = args->max_overtakes};
    base->pool = (struct kvshm_pool_opts){
        .size = sizeof(base->pool),
        .block_tokens = args->block_tokens,
        .max_seqs = first_of(args->max_seqs, first_of(engine->max_seqs, 256)),
        .max_seq_tokens = first_of(args->max_len, engine->max_seq_tokens),
        .max_step_tokens = first_of(args->batch_tokens, first_of(engine->max_step_tokens, 8192)),
        .keep_every_tokens = args->keep_every_tokens,
        .eviction = args->eviction      ? args->eviction
                    : *engine->eviction ? engine->eviction
                                        : NULL,
    };
}

static bool has_kv_for_each_token(const struct kvshm_group_opts *group)
{
    return strcmp(group->kind, "full") == 0 || strcmp(group->kind, "window") == 0 ||
           strcmp(group->kind, "chunked") == 0;
}

static int read_groups(struct study *study, const struct trace *recorded)
{
    const struct size_args *args = study->args;
    const struct recorded_engine *engine =
        recorded->recording && !args->n_groups ? &recorded->recording->engine : NULL;
    struct kvshm_pool_opts *pool = &study->base.pool;

    pool->n_groups = engine ? engine->n_groups : args->n_groups;
    pool->groups = pool->n_groups ? study->groups : NULL;
    pool->hash_tokens = engine && !args->block_tokens ? recorded->tokens_per_id : 0;
    for (uint32_t g = 0; g < pool->n_groups; g++) {
        if (cache_group_parse(&study->parsed_groups[g],
                              engine ? engine->groups[g] : args->groups[g]))
            return EXIT_USAGE;
        study->groups[g] = cache_group_opts(&study->parsed_groups[g]);
        if (engine && args->block_tokens)
            study->groups[g].block_tokens = 0;
    }
    if (args->token_bytes && pool->n_groups &&
        (pool->n_groups > 1 || !has_kv_for_each_token(pool->groups)))
        return FAIL(EXIT_USAGE,
                    "--token-bytes can size only one full, window or chunked group: use --model");
    study->stored_block_bytes = (uint64_t)args->token_bytes * study_block_tokens(study) *
                                first_of(study->groups->cp_ranks, 1);
    study->block_bytes = (study->stored_block_bytes + study->n_ranks - 1) / study->n_ranks;
    return EXIT_OK;
}

/* The caller frees *model. Without kv_bytes, the layout is that of the first of --blocks. */
static int lay_out_model(const struct study *study, uint64_t kv_bytes,
                         const struct kvshm_model **model)
{
    struct kvshm_pool_opts pool = study->base.pool;
    const struct kvshm_model_opts opts = {
        .n_ranks = study->n_ranks, .pool = &pool, .kv_bytes = kv_bytes};

    pool.n_blocks = study->args->blocks.items[0];
    return load_model(&study->args->model, opts, model);
}

/* A shared store keeps one copy of a block that every rank has alike. */
static int read_model(struct study *study)
{
    if (lay_out_model(study, study->args->kv_memory.items[0], &study->model))
        return EXIT_USAGE;

    const struct kvshm_layout *layout = study->model->layout;
    bool is_replicated = true;
    for (uint32_t g = 0; g < layout->pool->n_groups; g++)
        is_replicated &= (layout->pool->groups[g].flags & KVSHM_GROUP_REPLICATED) != 0;
    study->block_bytes = layout->block_bytes;
    study->stored_block_bytes = layout->block_bytes * (is_replicated ? 1 : study->n_ranks);
    return EXIT_OK;
}

/* ---- The choices ---- */

static void add_choice(struct choices *choices, struct choice choice)
{
    uint32_t at = 0;

    while (at < choices->n && choices->items[at].amount < choice.amount)
        at++;
    if (at < choices->n && choices->items[at].amount == choice.amount)
        return;
    memmove(&choices->items[at + 1], &choices->items[at], (choices->n++ - at) * sizeof(choice));
    choices->items[at] = choice;
}

static struct choice in_blocks(uint32_t n_blocks, uint64_t block_bytes)
{
    struct choice choice = {n_blocks, n_blocks * block_bytes, {"none"}};

    if (n_blocks)
        snprintf(choice.label.text, sizeof(choice.label.text), "%.20s blocks",
                 with_commas(n_blocks).text);
    return choice;
}

static int add_size(struct choices *choices, const char *option, uint64_t bytes,
                    uint64_t block_bytes)
{
    if (!bytes) {
        add_choice(choices, in_blocks(0, 0));
        return EXIT_OK;
    }
    if (!block_bytes)
        return FAIL(EXIT_USAGE, "%s needs the size of a token: add --model or --token-bytes",
                    option);

    uint64_t n_blocks = bytes / block_bytes;
    if (n_blocks < 2 || n_blocks >= KVSHM_MAX_BLOCKS)
        return FAIL(EXIT_USAGE, "%s %s is %s blocks of %s, and must be 2 to %s", option,
                    in_units(bytes).text, with_commas(n_blocks).text, in_units(block_bytes).text,
                    with_commas(KVSHM_MAX_BLOCKS - 1).text);
    add_choice(choices, (struct choice){(double)n_blocks, bytes, in_units(bytes)});
    return EXIT_OK;
}

static int add_model_pool(struct study *study, uint64_t bytes)
{
    const struct kvshm_model *model;

    if (lay_out_model(study, bytes, &model))
        return EXIT_USAGE;
    add_choice(&study->axes[AXIS_POOL],
               (struct choice){model->layout->pool->n_blocks, bytes, in_units(bytes)});
    kvshm_model_free(model);
    return EXIT_OK;
}

static int choose_sizes(struct study *study, const struct recorded_engine *engine)
{
    const struct size_args *args = study->args;
    struct choices *axes = study->axes;
    int status = EXIT_OK;

    for (uint32_t i = 0; i < args->blocks.n; i++)
        add_choice(&axes[AXIS_POOL], in_blocks(args->blocks.items[i], study->block_bytes));
    for (uint32_t i = 0; !status && i < args->kv_memory.n; i++)
        status = study->model ? add_model_pool(study, args->kv_memory.items[i])
                              : add_size(&axes[AXIS_POOL], "--kv-memory", args->kv_memory.items[i],
                                         study->block_bytes);
    for (uint32_t i = 0; !status && i < args->store_memory.n; i++)
        status = add_size(&axes[AXIS_MEMORY], "--store-memory", args->store_memory.items[i],
                          study->stored_block_bytes);
    for (uint32_t i = 0; !status && i < first_of(args->store_disk.n, 1); i++)
        status = add_size(&axes[AXIS_DISK], "--store-disk", args->store_disk.items[i],
                          study->stored_block_bytes);
    if (status)
        return status;

    if (!axes[AXIS_POOL].n)
        add_choice(&axes[AXIS_POOL], in_blocks(engine->n_blocks, study->block_bytes));
    if (!axes[AXIS_MEMORY].n)
        add_choice(&axes[AXIS_MEMORY], in_blocks(engine->host_blocks, study->stored_block_bytes));
    if (study_uses(study, AXIS_DISK) && !study_uses(study, AXIS_MEMORY))
        return FAIL(EXIT_USAGE, "a store's disk is behind its memory: add --store-memory");
    return EXIT_OK;
}

static struct choice in_number(double amount)
{
    return (struct choice){.amount = amount, .label = in_three_digits(amount)};
}

static int choose_load(struct study *study)
{
    const struct size_args *args = study->args;
    const struct trace *trace = study->base.trace;
    double own_rate = trace_rate(trace);

    for (uint32_t i = 0; i < first_of(args->replicas.n, 1); i++)
        add_choice(&study->axes[AXIS_REPLICAS], in_number(first_of(args->replicas.items[i], 1)));
    for (uint32_t i = 0; i < args->n_rates; i++)
        add_choice(&study->axes[AXIS_RATE], in_number(args->rates[i]));
    if (args->n_rates)
        return EXIT_OK;
    if (own_rate == 0 && study->is_timed)
        return FAIL(EXIT_USAGE, "the trace has no arrival times that differ: add --rate");
    add_choice(&study->axes[AXIS_RATE], in_number(own_rate > 0 ? own_rate : 1));
    return EXIT_OK;
}

static void price_loads(struct study *study)
{
    const struct size_args *args = study->args;

    if (!study->is_timed)
        return;
    study->base.memory_block_s =
        (double)study->block_bytes /
        (double)(args->memory_bandwidth ? args->memory_bandwidth : 20 * GIB);
    study->base.disk_block_s = (double)study->stored_block_bytes /
                               (double)(args->disk_bandwidth ? args->disk_bandwidth : 3 * GIB);
    if (!study->block_bytes && study_uses(study, AXIS_MEMORY))
        complain("warning: without --model or --token-bytes, loads from the store take no time");
}

int study_init(struct study *study, const struct size_args *args, const struct trace *trace)
{
    static const struct recorded_engine no_engine;

    *study = (struct study){.args = args, .base.trace = trace};

    int status = check_args(args);
    if (!status && args->fit)
        status = load_trace(&study->fit_trace, &(struct trace_args){.path = args->fit});
    if (status)
        return status;
    if (args->fit && !study->fit_trace.recording)
        return FAIL(EXIT_USAGE, "--fit takes what kvshm record writes, and %s is not that",
                    args->fit);

    const struct trace *recorded = args->fit ? &study->fit_trace : trace;
    const struct recorded_engine *engine =
        recorded->recording ? &recorded->recording->engine : &no_engine;
    bool keeps_blocks = !args->model.path && !args->n_groups && !args->block_tokens;
    if (!args->blocks.n && !args->kv_memory.n && !(engine->n_blocks && keeps_blocks))
        return FAIL(EXIT_USAGE,
                    "a simulation needs the size of the pool: add --kv-memory or --blocks");

    read_settings(study, engine);
    if ((status = read_cost(study, recorded->recording)) ||
        (status = args->model.path ? read_model(study) : read_groups(study, recorded)) ||
        (status = choose_sizes(study, keeps_blocks ? engine : &no_engine)) ||
        (status = choose_load(study)))
        return status;
    if (study->model)
        study->base.pool = *study->model->layout->pool;
    if (engine->host_blocks && !keeps_blocks && !args->store_memory.n)
        complain(
            "warning: the recorded engine's store is left out; give its size with --store-memory");
    study->max_len = first_of(study->base.pool.max_seq_tokens, KVSHM_MAX_TOKENS);
    /* Rows that are wider than the longest request would only take memory. */
    study->base.pool.max_seq_tokens = trace_longest(trace, true, study->max_len);
    price_loads(study);
    return EXIT_OK;
}

void study_free(struct study *study)
{
    kvshm_model_free(study->model);
    trace_free(&study->fit_trace);
    free(study->rows);
}
