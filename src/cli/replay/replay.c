/* SPDX-License-Identifier: Apache-2.0 */
/* Checks the options and the trace of kvshm replay, runs a worker group on them, and reports. */
#include "src/cli/replay/replay.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/cache_group.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/hosts.h"
#include "src/cli/common/launch.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/model_input.h"
#include "src/cli/common/options.h"
#include "src/cli/common/programs.h"
#include "src/cli/common/trace_input.h"
#include "src/cli/replay/job.h"
#include "src/cli/replay/progress.h"
#include "src/cli/replay/summary.h"
#include "src/trace/trace.h"

/* A build without the kernels cannot use a GPU, and "auto" fails where there is one. */
#ifdef HAVE_CUDA_KERNEL
#define DEFAULT_DEVICE "auto"
#else
#define DEFAULT_DEVICE "host"
#endif

/* clang-format off */
static const char help[] =
    "usage: kvshm replay (TRACE | - | --synthetic chat|agent|decode) [OPTION...]\n"
    "\n"
    "Serve a request trace on a real group of processes. In place of a model, each\n"
    "rank keeps a miniature KV cache and verifies all that it reads from it.\n"
    "TRACE has a JSON object for each request: input_length, output_length, hash_ids.\n"
    "It can also be CSV, and compressed; see traces.md.\n"
    "\n"
    "  -n, --ranks RANKS     how many ranks (default: 1)\n"
    "  --stages S            divide the ranks into a pipeline of S stages (default: 1)\n"
    "  --steps-in-flight N   published and not yet committed (default: S + 1)\n"
    "  --name NAME           the group's name (default: a fresh one)\n"
    "  --json                print the result as one JSON object\n"
    "  --blocks N            blocks in the pool, the null block included (default: 64k)\n"
    "  --block-size B        tokens in a block (default: 16)\n"
    "  --max-len L           longest sequence, prompt and output (default: the trace's)\n"
    "  --max-seqs S          sequences that hold blocks at once (default: 256)\n"
    "  --max-waiting W       requests that are kept in the queue (default: S)\n"
    "  --max-overtakes N     admit those with the longest hit first, and overtake no\n"
    "                        request more than N times (default: 0, by arrival)\n"
    "  --batch-tokens T      tokens in a step (default: 8k)\n"
    MODEL_HELP
    "  --kv-memory SIZE      with --model: for KV on each GPU, in place of --blocks\n"
    "  --group KIND[,SETTING...]\n"
    "                        add a cache group (default: one of full attention): full,\n"
    "                        window=W, chunked=C, compressed=R, mamba, circular=R or\n"
    "                        cross[=E]; with block-size=B, kernel-block-size=K,\n"
    "                        cp-ranks=C, cp-interleave=I, checkpoint-align=A, compact, or\n"
    "                        stage=N for each stage that has it (default: all)\n"
    "  --draft-tokens K      verify up to K drafts with each decoded token\n"
    "  --hash-size H         tokens under one key (default: what divides all blocks)\n"
    "  --keep-every N|all    cache windows and states at every multiple of this\n"
    "                        (default: where requests are likely to resume)\n"
    "  --no-caching          give no keys and no hits\n"
    "  --host-blocks N       blocks in a private store, in each rank's host memory\n"
    "  --store NAME          use a shared store: see kvshm store; needs --model-id\n"
    "  --model-id TEXT       names the model, and changes all its KV\n"
    "  --token-bytes BYTES   of a token's KV on each rank, of which 4 are verified\n"
    "                        (default: 4)\n"
    "  --events N            keep the last N KV events, for kvshm events\n"
    "  --eviction adaptive|lru\n"
    "                        the eviction policy (default: adaptive)\n"
    TRACE_HELP
    "  --prompts-only        end each request with its prompt\n"
    "  --step-time MS        each rank sleeps this long in each step\n"
    "  --restart N           start a member that dies again, up to N times in all\n"
    "  --mpi                 under mpirun, one process on each host: RANKS is per host\n"
    "  --device auto|host|cuda\n"
    "                        where ranks keep their tables (default: auto)\n";
/* clang-format on */

struct arguments {
    struct trace_args trace;
    struct model_args model;
    uint64_t kv_bytes;
    const char *name;
    const char *eviction;
    const char *device;
    const char *store;
    const char *model_id;
    const char *keep_every;
    const char *groups[KVSHM_MAX_GROUPS];
    bool mpi;
    struct hosts hosts;
};

static int read_store(struct replay_job *job, const struct arguments *args)
{
    if ((args->store && !*args->store) || (args->model_id && !*args->model_id))
        return FAIL(EXIT_USAGE, "--store and --model-id each need a value");
    if (args->store && !args->model_id)
        return FAIL(EXIT_USAGE, "a shared store needs a model identity: add --model-id TEXT");
    if (args->store && args->mpi)
        return FAIL(EXIT_USAGE, "a shared store is of one host: with --mpi, use --host-blocks");
    if (job->token_bytes % sizeof(uint32_t))
        return FAIL(EXIT_USAGE, "--token-bytes takes a multiple of 4, not %u", job->token_bytes);
    snprintf(job->store, sizeof(job->store), "%s", args->store ? args->store : "");
    snprintf(job->model_id, sizeof(job->model_id), "%s", args->model_id ? args->model_id : "");
    return EXIT_OK;
}

static int parse(struct replay_job *job, struct arguments *args, int argc, char **argv)
{
    const struct option_spec options[] = {
        {"ranks", 'n', .count = &job->n_ranks, .least = 1, .most = KVSHM_MAX_RANKS},
        {"stages", .count = &job->n_stages, .least = 1, .most = KVSHM_MAX_STAGES},
        {"steps-in-flight", .count = &job->steps_in_flight, .least = 1,
         .most = KVSHM_MAX_IN_FLIGHT},
        TRACE_OPTIONS(&args->trace),
        MODEL_OPTIONS(&args->model),
        {"kv-memory", .bytes = &args->kv_bytes},
        {"name", .text = &args->name},
        {"json", .flag = &job->json},
        {"blocks", .count = &job->n_blocks, .least = 2, .most = KVSHM_MAX_BLOCKS},
        {"block-size", .count = &job->block_tokens, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"max-len", .count = &job->max_len, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"max-seqs", .count = &job->max_seqs, .least = 1, .most = KVSHM_MAX_SEQS},
        {"max-waiting", .count = &job->max_waiting, .least = 1, .most = KVSHM_MAX_SEQS},
        {"max-overtakes", .count = &job->max_overtakes, .most = UINT32_MAX},
        {"batch-tokens", .count = &job->batch_tokens, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"group", .text = args->groups, .n_texts = &job->n_groups, .most = KVSHM_MAX_GROUPS},
        {"draft-tokens", .count = &job->draft_tokens, .most = KVSHM_MAX_DRAFTS},
        {"hash-size", .count = &job->hash_tokens, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"keep-every", .text = &args->keep_every},
        {"no-caching", .flag = &job->no_caching},
        {"host-blocks", .count = &job->host_blocks, .most = KVSHM_MAX_BLOCKS - 1},
        {"store", .text = &args->store},
        {"model-id", .text = &args->model_id},
        {"token-bytes", .count = &job->token_bytes, .least = 4, .most = 1 << 24},
        {"events", .count = &job->event_slots, .most = KVSHM_MAX_BLOCKS},
        {"eviction", .text = &args->eviction},
        {"prompts-only", .flag = &job->prompts_only},
        {"step-time", .real = &job->step_ms, .most = 3600000},
        {"restart", .count = &job->restarts, .most = UINT32_MAX},
        {"mpi", .flag = &args->mpi},
        {"device", .text = &args->device},
    };
    const struct command_line line = {"replay", help, options, COUNT(options), false};
    int first = parse_options(&line, argc, argv);

    if (choose_trace(&args->trace, "replay", argc - first, argv + first) ||
        check_model_args(&args->model, job->n_groups))
        return EXIT_USAGE;
    if (args->kv_bytes && (job->n_blocks || !args->model.path))
        return FAIL(EXIT_USAGE, "--kv-memory needs --model, and takes the place of --blocks");
    job->n_blocks = job->n_blocks || args->kv_bytes ? job->n_blocks : 65536;
    if (strcmp(args->device, "auto") != 0 && strcmp(args->device, "host") != 0 &&
        strcmp(args->device, "cuda") != 0)
        return FAIL(EXIT_USAGE, "--device takes auto, host or cuda, not \"%s\"", args->device);
    if (args->eviction && !*args->eviction)
        return FAIL(EXIT_USAGE, "--eviction needs a value");
    if (!parse_keep_every(args->keep_every, &job->keep_every_tokens))
        return EXIT_USAGE;

    if (args->mpi && find_hosts(&args->hosts, job->n_ranks, job->restarts))
        return EXIT_USAGE;
    job->max_waiting = job->max_waiting ? job->max_waiting : job->max_seqs;
    job->host_ranks = job->n_ranks;
    job->n_ranks *= args->mpi ? args->hosts.n_hosts : 1;
    snprintf(job->device, sizeof(job->device), "%s", args->device);
    snprintf(job->eviction, sizeof(job->eviction), "%s", args->eviction ? args->eviction : "");
    return read_store(job, args);
}

static int parse_groups(struct replay_job *job, const struct arguments *args)
{
    bool can_cache = false;

    job->block_tokens = job->block_tokens ? job->block_tokens : 16;
    job->n_groups += !job->n_groups;
    for (uint32_t g = 0; g < job->n_groups; g++) {
        const struct cache_group *group = &job->groups[g];

        if (cache_group_parse(&job->groups[g], args->groups[g]))
            return EXIT_USAGE;
        if (strcmp(group->kind, "cross") != 0) {
            can_cache |= strcmp(group->kind, "circular") != 0;
            continue;
        }
        if (!job->encoder_tokens || group->opts.span_tokens < job->encoder_tokens)
            job->encoder_tokens = group->opts.span_tokens;
    }
    job->no_caching |= !can_cache;
    return EXIT_OK;
}

/* Take the groups and the pool's size from the model, and in *longest its maximum length. */
static int read_model(struct replay_job *job, const struct arguments *args, uint32_t *longest)
{
    struct replay_opts given;
    const struct kvshm_model *model;

    replay_job_opts(job, &given);
    given.pool.groups = NULL;

    const struct kvshm_model_opts opts = {.n_ranks = job->n_ranks,
                                          .n_stages = job->n_stages,
                                          .pool = &given.pool,
                                          .kv_bytes = args->kv_bytes};
    if (load_model(&args->model, opts, &model))
        return EXIT_USAGE;

    const struct kvshm_pool_opts *pool = model->layout->pool;
    job->n_blocks = pool->n_blocks;
    job->block_tokens = pool->block_tokens;
    job->n_groups = pool->n_groups;
    for (uint32_t g = 0; g < pool->n_groups; g++) {
        snprintf(job->groups[g].kind, sizeof(job->groups[g].kind), "%s", pool->groups[g].kind);
        job->groups[g].opts = pool->groups[g];
        job->groups[g].opts.flags &=
            ~KVSHM_GROUP_REPLICATED; /* each rank has its own fingerprints */
    }
    *longest = pool->max_seq_tokens;
    kvshm_model_free(model);
    return EXIT_OK;
}

/*
 * Set max_len, which sizes the block tables, to --max-len or else to the longest request. Never go
 * above `most` or what the pool can hold, since longer requests are refused anyway.
 */
static void fit_max_len(struct replay_job *job, uint64_t most)
{
    for (uint32_t g = 0; g < job->n_groups; g++) {
        const struct kvshm_group_opts *opts = &job->groups[g].opts;
        uint64_t holds = (uint64_t)(job->n_blocks - 1) *
                         (opts->block_tokens ? opts->block_tokens : job->block_tokens);

        if (strcmp(job->groups[g].kind, "full") == 0 && holds < most && opts->cp_ranks <= 1)
            most = holds;
    }
    if (job->max_len)
        job->max_len = job->max_len < most ? job->max_len : (uint32_t)most;
    else
        job->max_len = trace_longest(&job->trace, !job->prompts_only, (uint32_t)most);
}

/* Check the options before any member starts, so that a bad one gives one message and status 2. */
static int check_configuration(const struct replay_job *job)
{
    struct replay_opts opts;
    uint64_t bytes;

    replay_job_opts(job, &opts);

    enum kvshm_status status = kvshm_leader_shm_bytes(&opts.leader, &bytes);
    return status ? fail_with(status) : EXIT_OK;
}

static int report_result(const struct replay_job *job, uint32_t restarts)
{
    struct replay_result result = replay_progress_sum(job->progress, &job->trace);

    if (!job->progress->is_final)
        return FAIL(EXIT_FAILED, "the group ended before the trace did");
    result.restarts = restarts;
    signal(SIGPIPE, SIG_IGN); /* report a closed pipe as a write error */
    replay_print(job, &result);
    if (result.mismatches || result.leaked_blocks)
        return FAIL(EXIT_FAILED, "the run has %" PRIu64 " mismatches and %u leaked blocks",
                    result.mismatches, result.leaked_blocks);
    return job->progress->fails_audit ? EXIT_FAILED : EXIT_OK;
}

static int run_job(const struct replay_job *job, const struct arguments *args, int fd)
{
    char fd_text[16];
    char *leader_argv[] = {own_program(), "as-replay-leader", fd_text, NULL};
    char *rank_argv[] = {own_program(), "as-replay-rank", fd_text, NULL};
    const struct kvshm_launch_opts opts = {sizeof(opts), job->host_ranks,
                                           args->name,   rank_argv,
                                           leader_argv,  .restarts = job->restarts};
    struct group_result group;

    snprintf(fd_text, sizeof(fd_text), "%d", fd);

    int status = run_group(&opts, &args->hosts, &group);
    if (status || (args->hosts.host && !group.outcome.status))
        return status;
    /* Under --restart, a member that dies after the last step does not fail the replay. */
    if (!group.outcome.status || (job->restarts && job->progress->is_final)) {
        if (group.outcome.has_remains)
            kvshm_group_remove(group.name);
        return report_result(job, group.outcome.restarts);
    }

    if (group.outcome.signo && isatty(STDERR_FILENO))
        fputc('\n', stderr); /* ends the progress line */
    if (group.forwarded_signo && (group.outcome.signo || group.outcome.rank == KVSHM_THE_RELAY))
        return pass_on_interrupt(FAIL(128 + group.forwarded_signo, "the replay was interrupted"));
    if (group.outcome.signo) /* a member that exited has printed its own reason */
        complain_of_member(&group);
    point_to_leftovers(&group);
    return EXIT_FAILED;
}

int cmd_replay(int argc, char **argv)
{
    struct replay_job job = {
        .n_ranks = 1, .n_stages = 1, .max_seqs = 256, .batch_tokens = 8192, .token_bytes = 4};
    struct arguments args = {.trace.ignores_times = true,
                             .device = DEFAULT_DEVICE,
                             .keep_every = "0",
                             .groups = {"full"}};
    uint32_t longest = KVSHM_MAX_TOKENS;
    int fd = -1;
    int status = parse(&job, &args, argc, argv);

    if (!status)
        status = args.model.path ? read_model(&job, &args, &longest) : parse_groups(&job, &args);
    if (!status && !args.hosts.host) /* only the leader reads the trace */
        status = load_trace(&job.trace, &args.trace);
    if (!status) {
        fit_max_len(&job, longest);
        status = check_configuration(&job);
    }
    if (!status)
        status = replay_job_save(&job, &fd);
    if (!status)
        status = run_job(&job, &args, fd);
    trace_free(&job.trace);
    return status;
}
