/* SPDX-License-Identifier: Apache-2.0 */
/* Parses the options of kvshm bench, and runs the benchmark that they name. */
#include "src/cli/bench/bench.h"

#include <string.h>

#include <kvshm/kvshm.h>

#include "src/cli/bench/admit.h"
#include "src/cli/bench/decode.h"
#include "src/cli/bench/store/store.h"
#include "src/cli/bench/workload.h"
#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/options.h"
#include "src/cli/common/stop_signals.h"

static const char help[] =
    "usage: kvshm bench decode|admit|handoff|store [OPTION...]\n"
    "\n"
    "  decode    512 steps of sequences with distinct prompts of 2048 tokens and up: the\n"
    "            manager alone, then whole steps with ranks in other processes\n"
    "  admit     a prompt of 32,768 tokens into a full pool, cold and warm, and its bare hash\n"
    "  handoff   a decode step to the ranks and back, and a bare exchange of its bytes\n"
    "  store     a store's client, with objects of 64 KiB and 2 MiB: lookups, puts and gets\n"
    "            beside memcpy, gets from disk, and a restart of the server\n"
    "\n"
    "  --json          print the result as one JSON object\n"
    "For store:\n"
    "  --data SIZE     what a pass moves (default: 1G); it needs 3 times that in memory\n"
    "  --objects N     how many of 4 KiB are on disk at the restart (default: a million)\n"
    "  --disk DIR      where to make a temporary folder for them (default: $TMPDIR)\n"
    "For the others:\n"
    "  --blocks N      the pool's size (default: 256k, or 64k for admit)\n"
    "  --aged          fill the pool first, and shuffle it by freeing in a random order\n"
    "  --max-len L     the maximum length, which sizes the tables (default: 128k)\n"
    "For decode and handoff:\n"
    "  --seqs N        how many sequences (default: 256)\n"
    "  -n, --ranks N   how many ranks (default: 1)\n"
    "  --pace MS       sleep this long before each step, so that the ranks sleep too\n"
    "  --poll          wait through descriptors, as an event loop does\n"
    "For decode:\n"
    "  --window TOKENS add a cache group with a sliding window\n"
    "  --drafts N      verify N drafts in each entry\n"
    "  --connector     save every block through a connector\n"
    "  --store NAME    save every block to that store, in the steps with ranks\n";

/* Returns an exit status, which is zero unless a size that was given is too small. */
static int fill_in_sizes(struct bench *bench, bool admits)
{
    bench->n_seqs = bench->n_seqs ? bench->n_seqs : 256;
    bench->max_len = bench->max_len ? bench->max_len : 131072;
    bench->n_ranks = bench->n_ranks ? bench->n_ranks : 1;

    uint32_t longest = admits ? BENCH_LONG_TOKENS
                              : BENCH_PROMPT_TOKENS + bench->n_seqs + bench_output_tokens(bench);
    uint32_t least_blocks =
        (admits ? 1 : bench->n_seqs * bench_groups(bench)) * (longest / BENCH_BLOCK_TOKENS + 1) + 1;
    if (bench->max_len < longest)
        return FAIL(EXIT_USAGE, "for this workload, --max-len must be at least %u", longest);
    if (bench->n_blocks && bench->n_blocks < least_blocks)
        return FAIL(EXIT_USAGE, "for this workload, --blocks must be at least %u", least_blocks);
    if (!bench->n_blocks)
        bench->n_blocks = admits ? 65536 : least_blocks > 262144 ? least_blocks : 262144;
    return EXIT_OK;
}

static bool has_group_options(const struct bench *bench)
{
    return bench->n_seqs || bench->max_len || bench->n_blocks || bench->n_ranks ||
           bench->pace_ms > 0 || bench->window_tokens || bench->n_drafts || bench->has_connector ||
           bench->store || bench->polls || bench->is_aged;
}

static int run_group_workload(const char *name, struct bench *bench)
{
    enum kvshm_status (*run)(const struct bench *) = strcmp(name, "decode") == 0    ? bench_decode
                                                     : strcmp(name, "admit") == 0   ? bench_admit
                                                     : strcmp(name, "handoff") == 0 ? bench_handoff
                                                                                    : NULL;

    if (!run)
        return FAIL(EXIT_USAGE, "bench needs one workload: decode, admit, handoff or store");
    if (run == bench_admit &&
        (bench->n_seqs || bench->n_ranks || bench->pace_ms > 0 || bench->polls))
        return FAIL(EXIT_USAGE, "bench admit takes no --seqs, --ranks, --pace or --poll");
    if (run != bench_decode &&
        (bench->window_tokens || bench->n_drafts || bench->has_connector || bench->store))
        return FAIL(EXIT_USAGE,
                    "only bench decode takes --window, --drafts, --connector and --store");

    int exit_status = fill_in_sizes(bench, run == bench_admit);
    if (exit_status)
        return exit_status;
    block_stop_signals();

    enum kvshm_status status = run(bench);
    unblock_stop_signals();
    return status ? fail_with(status) : EXIT_OK;
}

int cmd_bench(int argc, char **argv)
{
    struct bench bench = {0};
    struct store_options store = {0};
    const struct option_spec options[] = {
        {"seqs", .count = &bench.n_seqs, .least = 1, .most = BENCH_MAX_SEQS},
        {"max-len", .count = &bench.max_len, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"blocks", .count = &bench.n_blocks, .least = 2, .most = KVSHM_MAX_BLOCKS},
        {"ranks", 'n', .count = &bench.n_ranks, .least = 1, .most = KVSHM_MAX_RANKS},
        {"pace", .real = &bench.pace_ms, .most = 100},
        {"window", .count = &bench.window_tokens, .least = 2, .most = KVSHM_MAX_TOKENS},
        {"drafts", .count = &bench.n_drafts, .least = 1, .most = BENCH_MAX_DRAFTS},
        {"connector", .flag = &bench.has_connector},
        {"store", .text = &bench.store},
        {"poll", .flag = &bench.polls},
        {"aged", .flag = &bench.is_aged},
        {"data", .bytes = &store.data_bytes},
        {"objects", .count = &store.n_objects, .least = 2, .most = 1 << 21},
        {"disk", .text = &store.disk_dir},
        {"json", .flag = &bench.json},
    };
    const struct command_line line = {"bench", help, options, COUNT(options), false};
    int first = parse_options(&line, argc, argv);
    const char *name = argc - first == 1 ? argv[first] : "";

    if (strcmp(name, "store") == 0)
        return has_group_options(&bench)
                   ? FAIL(EXIT_USAGE, "bench store takes only --data, --objects, --disk and --json")
                   : bench_store(&store, bench.json);
    if (store.data_bytes || store.n_objects || store.disk_dir)
        return FAIL(EXIT_USAGE, "only bench store takes --data, --objects and --disk");
    return run_group_workload(name, &bench);
}
