/* SPDX-License-Identifier: Apache-2.0 */
/* Parsing a command's options from a table. */
#ifndef KVS_CLI_COMMON_OPTIONS_H
#define KVS_CLI_COMMON_OPTIONS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* One option, such as {"ranks", 'n', .count = &n_ranks, .least = 1, .most = 64}. */
struct option_spec {
    const char *name;
    char letter; /* the short form, or zero */
    /* Set exactly one of these six. It receives the value. */
    bool *flag;
    const char **text;
    uint32_t *count; /* accepts a suffix, as in 64k or 2MiB */
    uint64_t *bytes; /* a size above zero, such as 1.5GiB, rounded down to whole bytes */
    double *real;
    double *seconds; /* a time with its unit, such as 1.5s or 40us */
    double least;    /* the range of a count or a real; a time has only `least` */
    double most;
    uint32_t *n_texts; /* if set, the option may repeat: `text` is an array of `most` items */
    /* If set, the value is a list such as 1,2,4. `count`, `bytes` or `real` is then an array. */
    uint32_t *n_items;
    bool takes_zero; /* for `bytes` */
    bool *is_given;  /* if set, it becomes true when the option is used; options may share one */
};

#define MAX_LIST_ITEMS 64U

struct command_line {
    const char *command;
    const char *help;
    const struct option_spec *options;
    size_t n_options;
    bool stop_at_operand; /* the words after the first operand belong to another program */
};

/*
 * Store the options and return the index in argv of the first operand. Does not return after --help
 * or bad usage, but exits with EXIT_OK or EXIT_USAGE.
 */
int parse_options(const struct command_line *line, int argc, char **argv);

/*
 * Like parse_options(), but return the operands, and exit unless there are exactly n_operands.
 * `wanted` describes them in the message, as in "a group's name".
 */
char **parse_operands(const struct command_line *line, int argc, char **argv, int n_operands,
                      const char *wanted);

/*
 * Parse a count such as 512 or 64k. If the text is no count from `least` to `most`, print a message
 * that starts with `what` and return false.
 */
bool parse_count(const char *what, const char *text, uint32_t least, uint32_t most,
                 uint32_t *count);

/* The same for a time of up to a day, such as 1.5s or 40us. */
bool parse_seconds(const char *what, const char *text, double *seconds);

#endif
