/* SPDX-License-Identifier: Apache-2.0 */
/* Parses the options of kvshm size, chooses the pool sizes, and measures each. */
#include "src/cli/size/size.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/options.h"
#include "src/cli/common/trace_input.h"
#include "src/cli/size/curves.h"
#include "src/cli/size/measure.h"
#include "src/cli/size/plot.h"
#include "src/cli/size/prompts.h"
#include "src/trace/trace.h"

static const char help[] =
    "usage: kvshm size (TRACE | - | --synthetic chat|agent|decode) [OPTION...]\n"
    "\n"
    "Say how much cache a trace needs. Its prompts go through the real manager one at\n"
    "a time, for each pool size and eviction policy. \"clairvoyant\" knows the future,\n"
    "and so is the most that any policy could hit.\n"
    "\n"
    "  --blocks N,N,...      the sizes (default: doubling, up to all distinct prompts)\n"
    "  --block-size B        tokens in a block (default: those under one id, at least 16)\n"
    "  --token-bytes BYTES   one token's KV in all layers and ranks, to give the sizes in\n"
    "                        GiB too; for full attention and MLA, see eviction.md\n"
    "  --plot FILE.svg       draw the curves too\n"
    "  --limit REQUESTS      read no more than this many requests\n"
    "  --tokens-per-id N     tokens under one of the hash_ids (default: inferred)\n"
    "  --json                print the result as one JSON object\n";

static int by_blocks(const void *left, const void *right)
{
    uint32_t a = ((const struct point *)left)->n_blocks;
    uint32_t b = ((const struct point *)right)->n_blocks;

    return (a > b) - (a < b);
}

static int parse_sizes(struct curves *curves, const char *list)
{
    char *copy = memcpy(must_alloc(strlen(list) + 1, 1), list, strlen(list) + 1);
    int status = EXIT_OK;

    if (strpbrk(list, "Bb"))
        status = FAIL(EXIT_USAGE, "--blocks counts blocks, not bytes as in \"%s\"", list);
    for (char *rest = copy; rest && !status;)
        if (curves->n_points == MAX_POINTS)
            status = FAIL(EXIT_USAGE, "--blocks takes at most %d sizes", MAX_POINTS);
        else if (!parse_count("--blocks", strsep(&rest, ","), 2, KVSHM_MAX_BLOCKS,
                              &curves->points[curves->n_points++].n_blocks))
            status = EXIT_USAGE;
    free(copy);
    qsort(curves->points, curves->n_points, sizeof(*curves->points), by_blocks);
    return status;
}

/* Powers of two, from the first that holds the longest prompt to the first that never evicts. */
static void choose_sizes(struct curves *curves)
{
    uint32_t longest_blocks = curves->prompts->longest / curves->prompts->block_tokens + 1;
    uint32_t n_blocks = 4;

    while (n_blocks <= longest_blocks)
        n_blocks *= 2;
    do
        curves->points[curves->n_points++].n_blocks = n_blocks;
    while (n_blocks <= curves->prompts->n_prefixes + longest_blocks &&
           (n_blocks *= 2) <= KVSHM_MAX_BLOCKS);
}

/* If a pool cannot be made, keep the points before it, which are those of the smaller pools. */
static int measure_all(struct curves *curves)
{
    for (uint32_t i = 0; i < curves->n_points; i++) {
        enum kvshm_status status = measure_point(curves->prompts, &curves->points[i]);

        if (status) {
            curves->n_points = i;
            return fail_with(status);
        }
    }
    return EXIT_OK;
}

static int measure_and_print(struct curves *curves, bool json)
{
    if (!curves->n_points)
        choose_sizes(curves);

    int status = measure_all(curves);
    if (!status || (status == EXIT_FAILED && curves->n_points && curves->prompts->n_uses))
        (json ? curves_print_json : curves_print_table)(curves);
    return status;
}

static bool are_one_file(const char *path, const char *other_path)
{
    struct stat file;
    struct stat other;

    return stat(path, &file) == 0 && stat(other_path, &other) == 0 && file.st_dev == other.st_dev &&
           file.st_ino == other.st_ino;
}

int cmd_size(int argc, char **argv)
{
    struct trace trace = {0};
    struct prompts prompts = {0};
    struct curves curves = {.prompts = &prompts};
    uint32_t block_tokens = 0;
    const char *synthetic = NULL;
    const char *blocks = NULL;
    const char *plot = NULL;
    uint32_t limit = UINT32_MAX;
    bool json = false;
    const struct option_spec options[] = {
        {"synthetic", .text = &synthetic},
        {"blocks", .text = &blocks},
        {"block-size", .count = &block_tokens, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"token-bytes", .count = &curves.token_bytes, .least = 1, .most = UINT32_MAX},
        {"plot", .text = &plot},
        {"limit", .count = &limit, .least = 1, .most = UINT32_MAX},
        {"tokens-per-id", .count = &trace.tokens_per_id, .least = 1, .most = UINT32_MAX},
        {"json", .flag = &json},
    };
    int first = parse_options(&(struct command_line){"size", help, options, COUNT(options), false},
                              argc, argv);

    if (blocks && argc - first + (synthetic != NULL) > 1)
        return FAIL(EXIT_USAGE, "\"%s\" is one word too many: put commas between the sizes",
                    argv[argc - 1]);
    if (synthetic && trace.tokens_per_id)
        return FAIL(EXIT_USAGE, "--tokens-per-id is for a file, not for --synthetic");
    if (argc - first + (synthetic != NULL) != 1)
        return FAIL(EXIT_USAGE,
                    "size needs one trace: a file, - or --synthetic chat; see kvshm size --help");
    if (plot && !synthetic && are_one_file(plot, argv[first]))
        return FAIL(EXIT_USAGE, "the plot would overwrite the trace, %s", plot);

    int status = blocks ? parse_sizes(&curves, blocks) : EXIT_OK;
    if (!status)
        status = load_trace(&trace, synthetic, argv[first], limit);
    if (!block_tokens)
        block_tokens = trace.tokens_per_id < 16 ? 16 : trace.tokens_per_id;
    if (!status)
        status = prompts_init(&prompts, &trace, block_tokens);
    if (!status)
        status = measure_and_print(&curves, json);
    if (!status && plot)
        status = plot_curves(&curves, synthetic ? synthetic : basename(argv[first]), plot);
    prompts_free(&prompts);
    trace_free(&trace);
    return status;
}
