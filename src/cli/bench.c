/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm bench. docs/performance.md describes the workload. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "src/cli/trace.h"

static const char help[] =
    "usage: kvshm bench decode [OPTION...]\n"
    "\n"
    "Time 512 decode steps of sequences with distinct prompts of 2048 tokens and up:\n"
    "first the manager alone, then whole steps with a rank in another process.\n"
    "\n"
    "  --seqs N      how many sequences (default: 256)\n"
    "  --max-len L   the maximum length, which sizes the tables (default: 128k)\n"
    "  --json        print the result as one JSON object\n";

enum {
    N_STEPS = 512,
    PROMPT_TOKENS = 2048,
    LEAST_BLOCKS = 262144,
    BLOCK_TOKENS = 16,
    MAX_SEQS = 8192,
    TIMEOUT_MS = 60000,
};

struct reply {
    uint64_t upload_bytes; /* of this step */
    uint32_t tokens[];
};

struct decode {
    uint32_t n_seqs;
    uint32_t max_len;
    struct kvshm_leader *leader;
    bool has_rank;
    kvshm_seq *seqs;
    uint32_t *inputs;
    uint32_t *sampled;   /* stands in for the rank's tokens when there is none */
    double upload_bytes; /* of the last step */
};

struct spread {
    double median;
    double p99;
};

/* These wait while a group exists, since dying then would leave its objects behind. */
static const int stop_signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};

static void mask_stop_signals(int how)
{
    sigset_t set;

    sigemptyset(&set);
    for (size_t i = 0; i < COUNT(stop_signals); i++)
        sigaddset(&set, stop_signals[i]);
    sigprocmask(how, &set, NULL);
}

static void stop_if_signalled(struct decode *bench)
{
    sigset_t pending;

    sigpending(&pending);
    for (size_t i = 0; i < COUNT(stop_signals); i++) {
        struct sigaction action;

        if (sigismember(&pending, stop_signals[i]) &&
            sigaction(stop_signals[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN) {
            kvshm_leader_close(bench->leader);
            mask_stop_signals(SIG_UNBLOCK);
        }
    }
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static struct spread spread_of(double samples[N_STEPS])
{
    qsort(samples, N_STEPS, sizeof(*samples), compare_doubles);
    return (struct spread){samples[N_STEPS / 2], samples[N_STEPS * 99 / 100]};
}

/* Publish the plan, wait for it and commit it. */
static enum kvshm_status run_plan(struct decode *bench)
{
    const struct kvshm_batch *batch = kvshm_plan_batch(bench->leader);
    const void *data;
    size_t bytes;
    enum kvshm_status status;

    if (!bench->has_rank) {
        status = kvshm_step_publish(bench->leader, NULL, 0);
        return status ? status : kvshm_step_commit(bench->leader, bench->sampled, batch->n_entries);
    }

    status = kvshm_plan_tokens(bench->leader, bench->inputs, bench->max_len);
    if (!status)
        status =
            kvshm_step_publish(bench->leader, bench->inputs, batch->n_tokens * sizeof(uint32_t));
    if (!status)
        status = kvshm_step_wait(bench->leader, TIMEOUT_MS, NULL);
    if (!status)
        status = kvshm_step_reply(bench->leader, 0, &data, &bytes);
    if (status)
        return status;

    const struct reply *reply = data;
    bench->upload_bytes = (double)reply->upload_bytes;
    return kvshm_step_commit(bench->leader, reply->tokens, batch->n_entries);
}

static enum kvshm_status prefill(struct decode *bench, uint32_t i)
{
    const struct kvshm_seq_opts opts = {.size = sizeof(opts),
                                        .request_id = i,
                                        .tokens = bench->inputs,
                                        .n_tokens = PROMPT_TOKENS + i,
                                        .max_tokens = PROMPT_TOKENS + i + N_STEPS};

    stop_if_signalled(bench);
    for (uint32_t t = 0; t < opts.n_tokens; t++)
        bench->inputs[t] = (uint32_t)(scramble((uint64_t)(i + 1) << 32 | t) >> 47);

    enum kvshm_status status = kvshm_seq_create(bench->leader, &opts, &bench->seqs[i]);
    if (!status)
        status = kvshm_seq_admit(bench->leader, bench->seqs[i], opts.n_tokens, NULL, NULL);
    return status ? status : run_plan(bench);
}

/* With a name the group has one rank, which is waiting for it. */
static enum kvshm_status measure(struct decode *bench, const char *name, struct spread *us,
                                 struct spread *upload_bytes)
{
    uint32_t longest = PROMPT_TOKENS + bench->n_seqs + N_STEPS;
    uint32_t n_blocks = bench->n_seqs * (longest / BLOCK_TOKENS + 1) + 1;
    const struct kvshm_pool_opts pool = {.size = sizeof(pool),
                                         .n_blocks =
                                             n_blocks > LEAST_BLOCKS ? n_blocks : LEAST_BLOCKS,
                                         .max_seqs = bench->n_seqs,
                                         .max_seq_tokens = bench->max_len,
                                         .max_step_tokens = longest};
    const struct kvshm_leader_opts opts = {.size = sizeof(opts),
                                           .flags = name ? 0 : KVSHM_LEADER_NO_RANKS,
                                           .n_ranks = name ? 1 : 0,
                                           .name = name,
                                           .pool = &pool};
    double times[N_STEPS];
    double uploads[N_STEPS];
    enum kvshm_status status = kvshm_leader_create(&opts, &bench->leader);

    bench->has_rank = name;
    for (uint32_t i = 0; !status && i < bench->n_seqs; i++)
        status = prefill(bench, i);
    for (uint32_t step = 0; !status && step < N_STEPS; step++) {
        double start_s = now_s();

        status = kvshm_seq_extend_many(bench->leader, bench->seqs, NULL, bench->n_seqs, NULL, NULL);
        if (!status)
            status = run_plan(bench);
        times[step] = (now_s() - start_s) * 1e6;
        uploads[step] = bench->upload_bytes;
    }
    if (!status) {
        *us = spread_of(times);
        *upload_bytes = spread_of(uploads);
    }
    kvshm_leader_close(bench->leader);
    return status;
}

static void print_result(const struct decode *bench, bool json, struct spread manager,
                         struct spread step, struct spread upload)
{
    const struct figure figures[] = {
        {"seqs", .count = bench->n_seqs},
        {"max_len", .count = bench->max_len},
        {"manager_us", FIGURE_REAL, .real = manager.median},
        {"manager_p99_us", FIGURE_REAL, .real = manager.p99},
        {"step_us", FIGURE_REAL, .real = step.median},
        {"step_p99_us", FIGURE_REAL, .real = step.p99},
        {"upload_bytes", .count = (uint64_t)upload.median},
    };

    if (json) {
        print_json(figures, COUNT(figures));
        return;
    }
    printf("Decode, %u sequences, maximum length %s: medians of %d steps\n\n", bench->n_seqs,
           grouped(bench->max_len).text, N_STEPS);
    printf("  Manager alone           %8.1f us (p99 %.1f)\n", manager.median, manager.p99);
    printf("  Whole step with a rank  %8.1f us (p99 %.1f)\n", step.median, step.p99);
    printf("  Uploaded per step       %8s bytes\n", grouped((uint64_t)upload.median).text);
}

static int bench_decode(struct decode *bench, bool json)
{
    char *rank_argv[] = {own_program(), "as-bench-rank", NULL};
    const struct kvshm_launch_opts opts = {.size = sizeof(opts), .rank_argv = rank_argv};
    struct kvshm_launch *launch = NULL;
    struct spread manager;
    struct spread step;
    struct spread upload;
    enum kvshm_status status = measure(bench, NULL, &manager, &upload);

    if (!status)
        status = kvshm_launch_start(&opts, &launch);
    if (!status)
        status = measure(bench, kvshm_launch_name(launch), &step, &upload);
    if (!status)
        print_result(bench, json, manager, step, upload);

    int exit_status = status ? fail_with(status) : EXIT_OK;
    kvshm_launch_close(launch);
    return exit_status;
}

int cmd_bench(int argc, char **argv)
{
    struct decode bench = {.n_seqs = 256, .max_len = 131072};
    bool json = false;
    const struct option_spec options[] = {
        {"seqs", .count = &bench.n_seqs, .least = 1, .most = MAX_SEQS},
        {"max-len", .count = &bench.max_len, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"json", .flag = &json},
    };
    const struct command_line line = {"bench", help, options, COUNT(options), false};
    int first = parse_options(&line, argc, argv);

    if (argc - first != 1 || strcmp(argv[first], "decode") != 0)
        return FAIL(EXIT_USAGE, "bench needs one workload: decode");
    if (bench.max_len < PROMPT_TOKENS + bench.n_seqs + N_STEPS)
        return FAIL(EXIT_USAGE, "with %u sequences, --max-len must be at least %u", bench.n_seqs,
                    PROMPT_TOKENS + bench.n_seqs + N_STEPS);

    mask_stop_signals(SIG_BLOCK);
    unsetenv("KVSHM_NAME"); /* our groups are our own, even under kvshm run */
    bench.seqs = must_alloc(bench.n_seqs, sizeof(*bench.seqs));
    bench.sampled = must_alloc(bench.n_seqs, sizeof(*bench.sampled));
    bench.inputs = must_alloc(bench.max_len, sizeof(*bench.inputs));
    int status = bench_decode(&bench, json);
    free(bench.seqs);
    free(bench.sampled);
    free(bench.inputs);
    mask_stop_signals(SIG_UNBLOCK);
    return status;
}

int member_bench_rank(int argc, char **argv)
{
    struct reply *reply = must_alloc(1, sizeof(*reply) + MAX_SEQS * sizeof(uint32_t));
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    enum kvshm_status status =
        kvshm_worker_attach(NULL, KVSHM_RANK_FROM_ENV, NULL, TIMEOUT_MS, &worker);

    (void)argc;
    (void)argv;
    while (!status && !(status = kvshm_worker_next(worker, TIMEOUT_MS, &step))) {
        const uint32_t *inputs = step->payload;
        uint64_t before = kvshm_worker_get(worker)->upload_bytes;

        status = kvshm_worker_upload(worker, NULL);
        reply->upload_bytes = kvshm_worker_get(worker)->upload_bytes - before;
        for (uint32_t i = 0; i < step->n_entries; i++)
            reply->tokens[i] = inputs[i] + 1;
        if (!status)
            status = kvshm_worker_done(
                worker, reply, sizeof(*reply) + step->n_entries * sizeof(uint32_t), TIMEOUT_MS);
    }

    int exit_status = status == KVSHM_CLOSED ? EXIT_OK : fail_with(status);
    kvshm_worker_detach(worker);
    free(reply);
    return exit_status;
}
