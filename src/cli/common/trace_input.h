/* SPDX-License-Identifier: Apache-2.0 */
/* Loading the trace that the command line of kvshm replay or kvshm size names. */
#ifndef KVS_CLI_COMMON_TRACE_INPUT_H
#define KVS_CLI_COMMON_TRACE_INPUT_H

#include <stdbool.h>
#include <stdint.h>

#include "src/trace/trace.h"

/* Zero selects each default. */
struct trace_args {
    const char *path;
    const char *synthetic;
    uint32_t limit;
    uint32_t tokens_per_id;
    const char *time_unit;
    const char *turns;
    bool ignores_times; /* set by a command that has no use for them */
};

/* The items for a command's array of struct option_spec, and their lines of its help. */
/* clang-format off */
#define TRACE_OPTIONS(args)                                                                        \
    {"synthetic", .text = &(args)->synthetic},                                                     \
    {"time-unit", .text = &(args)->time_unit},                                                     \
    {"turns", .text = &(args)->turns},                                                             \
    {"limit", .count = &(args)->limit, .least = 1, .most = UINT32_MAX},                            \
    {"tokens-per-id", .count = &(args)->tokens_per_id, .least = 1, .most = UINT32_MAX}
/* clang-format on */

#define TRACE_HELP                                                                                 \
    "  --limit REQUESTS      read no more than this many requests\n"                               \
    "  --tokens-per-id N     tokens under one of the hash_ids (default: inferred)\n"               \
    "  --turns whole|new     a session's later rows hold whole prompts, or only new\n"             \
    "                        tokens (default: inferred)\n"                                         \
    "  --time-unit s|ms|us|ns\n"                                                                   \
    "                        of numeric timestamps (default: that of the format)\n"

/* Set args->path from the command's operands, and check the options. Returns an exit status. */
int choose_trace(struct trace_args *args, const char *command, int n_operands, char **operands);

/* Prints any warnings, and returns an exit status. Call trace_free() after a failure too. */
int load_trace(struct trace *trace, const struct trace_args *args);

#endif
