/* SPDX-License-Identifier: Apache-2.0 */
/* Parses the options of kvshm size, and chooses between its two ways to serve a trace. */
#include "src/cli/size/size.h"

#include <sys/stat.h>

#include "src/cli/common/cache_group.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/size/args.h"
#include "src/cli/size/curves/one_by_one.h"
#include "src/cli/size/sweep/sweep.h"

/* clang-format off */
static const char help[] =
    "usage: kvshm size (TRACE | - | --synthetic chat|agent|decode) [OPTION...]\n"
    "\n"
    "Say how much cache a trace needs. With only the first group of options, its\n"
    "prompts go through the real manager one at a time, for each pool size and eviction\n"
    "policy. \"clairvoyant\" knows the future, and so is the most that any could hit.\n"
    "\n"
    "  --blocks N,...        the sizes (default: doubling, up to all distinct prompts)\n"
    "  --block-size B        tokens in a block (default: those under one id, at least 16;\n"
    "                        in a simulation, the model's or 16)\n"
    "  --token-bytes BYTES   one token's KV in all layers and ranks, in place of --model\n"
    "  --plot FILE.svg       draw the result too\n"
    "  --json                print the result as one JSON object\n"
    TRACE_HELP
    "\n"
    "Any option below simulates a deployment instead: the real scheduler serves whole\n"
    "requests on a virtual clock, once for each combination of the lists.\n"
    "\n"
    MODEL_HELP
    "  -n, --ranks RANKS     the GPUs of one replica (default: 1)\n"
    "  --group KIND[,SETTING...]\n"
    "                        in place of --model: a cache group, as for kvshm replay\n"
    "  --kv-memory SIZE,...  for KV on each GPU, in place of --blocks\n"
    "  --store-memory SIZE,...\n"
    "  --store-disk SIZE,... the tiers of each replica's store (default: 0)\n"
    "  --replicas N,...      engines behind a cache-aware router (default: 1)\n"
    "  --round-robin         route in turn instead\n"
    "  --rate R,...          requests a second (default: by the trace's times)\n"
    "\n"
    "  --fit RECORDING       take the step's cost and the engine's settings from\n"
    "                        kvshm record's output (default: TRACE, if it is that; the\n"
    "                        cost then only without --step-cost)\n"
    "  --step-cost step=T,sequence=T,token=T,context=T,pair=T\n"
    "                        any of the prices of a step's work, as in step=8ms\n"
    "  --memory-bandwidth BYTES\n"
    "                        a second, from host memory to each GPU (default: 20G)\n"
    "  --disk-bandwidth BYTES\n"
    "                        a second, from a store's disk (default: 3G)\n"
    "  --ttft-target TIME    find the highest rate at which the p99 of the time to the\n"
    "  --tbt-target TIME     first token, or between tokens, is within this, as in 2s\n"
    "\n"
    "  --max-len L, --max-seqs S, --batch-tokens T, --steps-in-flight N,\n"
    "  --max-overtakes N, --keep-every N|all, --eviction adaptive|lru\n"
    "                        as for kvshm replay\n"
    "  --chunk-tokens C      the most for one request in a step (default: T)\n";
/* clang-format on */

static int parse(struct size_args *args, int argc, char **argv)
{
    const char *keep_every = "0";
    const struct option_spec for_both[] = {
        TRACE_OPTIONS(&args->trace),
        {"blocks", .count = args->blocks.items, .least = 2, .most = KVSHM_MAX_BLOCKS,
         .n_items = &args->blocks.n},
        {"block-size", .count = &args->block_tokens, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"token-bytes", .count = &args->token_bytes, .least = 1, .most = UINT32_MAX},
        {"plot", .text = &args->plot},
        {"json", .flag = &args->json},
    };
    const struct option_spec for_simulation[] = {
        MODEL_OPTIONS(&args->model),
        {"ranks", 'n', .count = &args->n_ranks, .least = 1, .most = KVSHM_MAX_RANKS},
        {"group", .text = args->groups, .n_texts = &args->n_groups, .most = KVSHM_MAX_GROUPS},
        {"kv-memory", .bytes = args->kv_memory.items, .n_items = &args->kv_memory.n},
        {"store-memory", .bytes = args->store_memory.items, .n_items = &args->store_memory.n,
         .takes_zero = true},
        {"store-disk", .bytes = args->store_disk.items, .n_items = &args->store_disk.n,
         .takes_zero = true},
        {"replicas", .count = args->replicas.items, .least = 1, .most = MAX_REPLICAS,
         .n_items = &args->replicas.n},
        {"round-robin", .flag = &args->round_robin},
        {"rate", .real = args->rates, .least = 0.001, .most = 1e6, .n_items = &args->n_rates},
        {"fit", .text = &args->fit},
        {"step-cost", .text = &args->step_cost},
        {"memory-bandwidth", .bytes = &args->memory_bandwidth},
        {"disk-bandwidth", .bytes = &args->disk_bandwidth},
        {"ttft-target", .seconds = &args->target.first_token_s, .least = 1e-6},
        {"tbt-target", .seconds = &args->target.between_tokens_s, .least = 1e-6},
        {"max-len", .count = &args->max_len, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"max-seqs", .count = &args->max_seqs, .least = 1, .most = KVSHM_MAX_SEQS},
        {"batch-tokens", .count = &args->batch_tokens, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"chunk-tokens", .count = &args->chunk_tokens, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"steps-in-flight", .count = &args->steps_in_flight, .least = 1,
         .most = KVSHM_MAX_IN_FLIGHT},
        {"max-overtakes", .count = &args->max_overtakes, .most = UINT32_MAX},
        {"eviction", .text = &args->eviction},
        {"keep-every", .text = &keep_every},
    };
    struct option_spec options[COUNT(for_both) + COUNT(for_simulation)];

    memcpy(options, for_both, sizeof(for_both));
    for (size_t i = 0; i < COUNT(for_simulation); i++) {
        options[COUNT(for_both) + i] = for_simulation[i];
        options[COUNT(for_both) + i].is_given = &args->simulates;
    }

    const struct command_line line = {"size", help, options, COUNT(options), false};
    int first = parse_options(&line, argc, argv);
    if ((args->blocks.n || args->simulates) && argc - first + (args->trace.synthetic != NULL) > 1)
        return FAIL(EXIT_USAGE, "\"%s\" is one word too many: put commas between the sizes",
                    argv[argc - 1]);
    if (!parse_keep_every(keep_every, &args->keep_every_tokens))
        return EXIT_USAGE;
    return choose_trace(&args->trace, "size", argc - first, argv + first);
}

static bool are_one_file(const char *path, const char *other_path)
{
    struct stat file;
    struct stat other;

    return path && other_path && stat(path, &file) == 0 && stat(other_path, &other) == 0 &&
           file.st_dev == other.st_dev && file.st_ino == other.st_ino;
}

int cmd_size(int argc, char **argv)
{
    struct size_args args = {0};
    struct trace trace = {0};

    if (parse(&args, argc, argv))
        return EXIT_USAGE;

    const char *const inputs[] = {args.trace.path, args.fit, args.model.path};
    for (size_t i = 0; i < COUNT(inputs); i++)
        if (are_one_file(args.plot, inputs[i]))
            return FAIL(EXIT_USAGE, "the plot would overwrite an input, %s", args.plot);

    args.trace.ignores_times = !args.simulates;

    int status = load_trace(&trace, &args.trace);
    if (!status)
        status = (args.simulates ? size_by_simulation : size_one_by_one)(&args, &trace);
    trace_free(&trace);
    return status;
}
