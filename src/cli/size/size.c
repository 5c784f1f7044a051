/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm size */
#include "src/cli/size/size.h"

#include <json.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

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

const char *const size_names[SIZE_CURVES] = {"lru", "adaptive", "clairvoyant"};

static int by_blocks(const void *left, const void *right)
{
    uint32_t a = ((const struct size_point *)left)->n_blocks;
    uint32_t b = ((const struct size_point *)right)->n_blocks;

    return (a > b) - (a < b);
}

static int parse_sizes(struct sizing *sizing, const char *list)
{
    char *copy = memcpy(must_alloc(strlen(list) + 1, 1), list, strlen(list) + 1);
    int status = EXIT_OK;

    if (strpbrk(list, "Bb"))
        status = FAIL(EXIT_USAGE, "--blocks counts blocks, not bytes as in \"%s\"", list);
    for (char *rest = copy; rest && !status;)
        if (sizing->n_points == SIZE_MAX_POINTS)
            status = FAIL(EXIT_USAGE, "--blocks takes at most %d sizes", SIZE_MAX_POINTS);
        else if (!parse_count("--blocks", strsep(&rest, ","), 2, KVSHM_MAX_BLOCKS,
                              &sizing->points[sizing->n_points++].n_blocks))
            status = EXIT_USAGE;
    free(copy);
    qsort(sizing->points, sizing->n_points, sizeof(*sizing->points), by_blocks);
    return status;
}

/* From the least that holds the longest prompt, to the least that never evicts. */
static void choose_sizes(struct sizing *sizing)
{
    uint32_t longest_blocks = sizing->longest / sizing->block_tokens + 1;
    uint32_t n_blocks = 4;

    while (n_blocks <= longest_blocks)
        n_blocks *= 2;
    do
        sizing->points[sizing->n_points++].n_blocks = n_blocks;
    while (n_blocks <= sizing->n_prefixes + longest_blocks && (n_blocks *= 2) <= KVSHM_MAX_BLOCKS);
}

/* The prefixes' numbers stand in for digests, which saves hashing the trace for each pool. */
static enum kvshm_status serve_prompt(struct kvshm_leader *leader,
                                      const struct kvshm_seq_opts *opts, const uint32_t *prefixes,
                                      uint32_t n_keys, uint64_t (*digests)[4], uint64_t *hit_tokens)
{
    struct kvshm_entry entry = {0};
    kvshm_seq seq;
    enum kvshm_status status = kvshm_seq_create(leader, opts, &seq);

    for (uint32_t i = 0; i < n_keys; i++)
        digests[i][0] = scramble(prefixes[i] + UINT64_C(1));
    if (!status)
        status = kvshm_seq_add_keys(leader, seq, (const uint8_t *)digests, n_keys);
    if (!status)
        status = kvshm_seq_admit(leader, seq, UINT32_MAX, NULL, &entry);
    if (!status)
        status = kvshm_step_publish(leader, NULL, 0);
    if (!status)
        status = kvshm_step_commit(leader, NULL, 0);
    *hit_tokens += entry.computed_tokens;
    return status ? status : kvshm_seq_free(leader, seq);
}

static enum kvshm_status measure(const struct sizing *sizing, struct size_point *point, int curve)
{
    const struct kvshm_pool_opts pool = {sizeof(pool),
                                         .n_blocks = point->n_blocks,
                                         .block_tokens = sizing->block_tokens,
                                         .max_seqs = 1,
                                         .max_seq_tokens = sizing->longest,
                                         .max_step_tokens = sizing->longest,
                                         .eviction = size_names[curve]};
    const struct kvshm_leader_opts opts = {sizeof(opts), KVSHM_LEADER_NO_RANKS, .pool = &pool};
    uint64_t(*digests)[4] = must_alloc(sizing->longest / sizing->block_tokens + 1, KVSHM_KEY_BYTES);
    uint32_t *tokens = must_alloc(sizing->longest, sizeof(*tokens));
    const uint32_t *prefixes = sizing->prefixes;
    struct kvshm_leader *leader;
    enum kvshm_status status = kvshm_leader_create(&opts, &leader);

    point->refused = 0;
    for (uint64_t r = 0; !status && r < sizing->trace.n_requests; r++) {
        uint32_t n_tokens = sizing->trace.requests[r].input_tokens;
        uint32_t n_keys = n_tokens / sizing->block_tokens;
        const struct kvshm_seq_opts seq = {sizeof(seq), KVSHM_SEQ_OWN_KEYS, r,
                                           tokens,      n_tokens,           .max_tokens = n_tokens};

        stop_if_signalled(leader);
        if (n_tokens > kvshm_leader_pool(leader)->max_seq_tokens)
            point->refused++;
        else
            status =
                serve_prompt(leader, &seq, prefixes, n_keys, digests, &point->hit_tokens[curve]);
        prefixes += n_keys;
    }
    kvshm_leader_close(leader);
    free(tokens);
    free(digests);
    return status;
}

static void print_table(const struct sizing *sizing)
{
    printf("Hits among %s prompt tokens of %s requests, in blocks of %u tokens:\n\n%12s%16s%s",
           with_commas(sizing->prompt_tokens).text, with_commas(sizing->trace.n_requests).text,
           sizing->block_tokens, "Blocks", "Tokens", sizing->token_bytes ? "         GiB" : "");
    for (int curve = 0; curve < SIZE_CURVES; curve++)
        printf(" %12s", size_names[curve]);
    for (const struct size_point *p = sizing->points; p < sizing->points + sizing->n_points; p++) {
        printf("\n%12s%16s", with_commas(p->n_blocks).text,
               with_commas((uint64_t)p->n_blocks * sizing->block_tokens).text);
        if (sizing->token_bytes)
            printf("%12.2f", size_gib(sizing, p->n_blocks));
        for (int curve = 0; curve < SIZE_CURVES; curve++)
            printf(" %11.1f%%", percent(p->hit_tokens[curve], sizing->prompt_tokens));
        if (p->refused)
            printf("   (%s prompts do not fit)", with_commas(p->refused).text);
    }
    putchar('\n');
    if (sizing->n_prefixes == sizing->n_uses)
        puts("\nNo two prompts share a block. Does the trace have hash_ids?");
}

static void print_points(const struct sizing *sizing)
{
    json_object *points = json_object_new_array();

    for (const struct size_point *p = sizing->points; p < sizing->points + sizing->n_points; p++) {
        const struct field hits[] = {
            {size_names[SIZE_LRU], .count = p->hit_tokens[SIZE_LRU]},
            {size_names[SIZE_ADAPTIVE], .count = p->hit_tokens[SIZE_ADAPTIVE]},
            {size_names[SIZE_CLAIRVOYANT], .count = p->hit_tokens[SIZE_CLAIRVOYANT]},
        };
        const struct field fields[] = {
            {"blocks", .count = p->n_blocks},
            {"tokens", .count = (uint64_t)p->n_blocks * sizing->block_tokens},
            {"gib", sizing->token_bytes ? FIELD_REAL : FIELD_JSON,
             .real = size_gib(sizing, p->n_blocks)},
            {"refused", .count = p->refused},
            {"hit_tokens", FIELD_JSON, .json = fields_to_json(hits, COUNT(hits))},
        };

        json_object_array_add(points, fields_to_json(fields, COUNT(fields)));
    }

    const struct field fields[] = {{"requests", .count = sizing->trace.n_requests},
                                   {"prompt_tokens", .count = sizing->prompt_tokens},
                                   {"block_tokens", .count = sizing->block_tokens},
                                   {"sizes", FIELD_JSON, .json = points}};
    print_json(fields, COUNT(fields));
}

static int measure_all(struct sizing *sizing)
{
    const struct trace *trace = &sizing->trace;

    if (!sizing->block_tokens)
        sizing->block_tokens = trace->tokens_per_id < 16 ? 16 : trace->tokens_per_id;
    for (const struct trace_request *r = trace->requests; r < trace->requests + trace->n_requests;
         r++) {
        if (r->input_tokens > KVSHM_MAX_TOKENS)
            return FAIL(EXIT_USAGE, "a prompt has %u tokens, and the most is %u", r->input_tokens,
                        KVSHM_MAX_TOKENS);
        sizing->longest = r->input_tokens > sizing->longest ? r->input_tokens : sizing->longest;
        sizing->prompt_tokens += r->input_tokens;
    }
    if (size_number_prefixes(sizing))
        return EXIT_USAGE;
    if (!sizing->n_points)
        choose_sizes(sizing);

    for (struct size_point *p = sizing->points; p < sizing->points + sizing->n_points; p++) {
        block_stop_signals();

        enum kvshm_status status = measure(sizing, p, SIZE_LRU);
        if (!status)
            status = measure(sizing, p, SIZE_ADAPTIVE);
        unblock_stop_signals();
        if (status) { /* as when /dev/shm is too small for it; the smaller ones stand */
            sizing->n_points = (uint32_t)(p - sizing->points);
            return fail_with(status);
        }
        p->hit_tokens[SIZE_CLAIRVOYANT] = size_clairvoyant(sizing, p->n_blocks);
    }
    return EXIT_OK;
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
    struct sizing sizing = {0};
    const char *synthetic = NULL;
    const char *blocks = NULL;
    const char *plot = NULL;
    uint32_t limit = UINT32_MAX;
    bool json = false;
    const struct option_spec options[] = {
        {"synthetic", .text = &synthetic},
        {"blocks", .text = &blocks},
        {"block-size", .count = &sizing.block_tokens, .least = 1, .most = KVSHM_MAX_TOKENS},
        {"token-bytes", .count = &sizing.token_bytes, .least = 1, .most = UINT32_MAX},
        {"plot", .text = &plot},
        {"limit", .count = &limit, .least = 1, .most = UINT32_MAX},
        {"tokens-per-id", .count = &sizing.trace.tokens_per_id, .least = 1, .most = UINT32_MAX},
        {"json", .flag = &json},
    };
    int first = parse_options(&(struct command_line){"size", help, options, COUNT(options), false},
                              argc, argv);

    if (blocks && argc - first + (synthetic != NULL) > 1)
        return FAIL(EXIT_USAGE, "\"%s\" is one word too many: put commas between the sizes",
                    argv[argc - 1]);
    if (synthetic && sizing.trace.tokens_per_id)
        return FAIL(EXIT_USAGE, "--tokens-per-id is for a file, not for --synthetic");
    if (argc - first + (synthetic != NULL) != 1)
        return FAIL(EXIT_USAGE,
                    "size needs one trace: a file, - or --synthetic chat; see kvshm size --help");
    if (plot && !synthetic && are_one_file(plot, argv[first]))
        return FAIL(EXIT_USAGE, "the plot would overwrite the trace, %s", plot);
    sizing.title = synthetic ? synthetic : basename(argv[first]);

    int status = blocks ? parse_sizes(&sizing, blocks) : EXIT_OK;
    if (!status)
        status = synthetic ? trace_synthesize(&sizing.trace, synthetic, limit)
                           : trace_read(&sizing.trace, argv[first], limit);
    if (!status)
        status = measure_all(&sizing);
    if (!status || (status == EXIT_FAILED && sizing.n_points && sizing.n_uses))
        (json ? print_points : print_table)(&sizing);
    if (!status && plot)
        status = size_plot(&sizing, plot);
    free(sizing.prefixes);
    trace_free(&sizing.trace);
    return status;
}
