/* SPDX-License-Identifier: Apache-2.0 */
/* What the commands share: errors, options, output, and running a group. */
#ifndef KVS_CLI_COMMON_CLI_H
#define KVS_CLI_COMMON_CLI_H

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>

#include <kvshm/kvshm.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

enum {
    EXIT_OK = 0,
    EXIT_FAILED = 1,
    EXIT_USAGE = 2
};

int cmd_run(int argc, char **argv);
int cmd_replay(int argc, char **argv);
int cmd_size(int argc, char **argv);
int cmd_ls(int argc, char **argv);
int cmd_rm(int argc, char **argv);
int cmd_health(int argc, char **argv);
int cmd_hand_over(int argc, char **argv);
int cmd_top(int argc, char **argv);
int cmd_metrics(int argc, char **argv);
int cmd_inspect(int argc, char **argv);
int cmd_check(int argc, char **argv);
int cmd_dump(int argc, char **argv);
int cmd_events(int argc, char **argv);
int cmd_bench(int argc, char **argv);

/* The members that those commands start. They are not for users. */
int member_replay_leader(int argc, char **argv);
int member_replay_rank(int argc, char **argv);
int member_bench_rank(int argc, char **argv);

/* ---- output.c ---- */

/* One line on standard error, with any control characters in it made harmless. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define FAIL(exit_status, ...) (complain(__VA_ARGS__), (exit_status))

/* Print the library's message, and give the exit status for its failure. */
int fail_with(enum kvshm_status status);

/* Returns the status, or EXIT_FAILED if standard output could not be written. */
int flush_output(int exit_status);

/* Allocate zeroed, or resize. Both exit when memory runs out. */
void *must_alloc(size_t count, size_t item_bytes);
void *must_resize(void *items, size_t count, size_t item_bytes);

struct field {
    const char *key;
    enum {
        FIELD_COUNT,
        FIELD_REAL,
        FIELD_TEXT,
        FIELD_BOOL, /* of `count` */
        FIELD_JSON
    } type;
    uint64_t count;
    double real;
    const char *text;
    struct json_object *json; /* which is given away */
};

struct json_object *fields_to_json(const struct field *fields, size_t n_fields);

/* One JSON object on one line of standard output. The first frees it. */
void print_object(struct json_object *object);
void print_json(const struct field *fields, size_t n_fields);

/* 1234567 as "1,234,567". */
struct with_commas {
    char text[32];
};
struct with_commas with_commas(uint64_t value);

double percent(uint64_t part, uint64_t whole);

double now_s(void);

/* ---- options.c ---- */

struct option_spec {
    const char *name;
    char letter;
    /* Exactly one of these four receives the option. */
    bool *flag;
    const char **text;
    uint32_t *count; /* with an optional suffix such as k or MiB */
    double *real;
    double least; /* for a count or a real */
    double most;
    uint32_t *n_texts; /* makes `text` an array for up to `most` uses of the option */
};

struct command_line {
    const char *command;
    const char *help;
    const struct option_spec *options;
    size_t n_options;
    bool stop_at_operand; /* what follows is another program's */
};

/* Returns the index of the first operand. Exits on --help and on bad usage. */
int parse_options(const struct command_line *line, int argc, char **argv);

/* Complains and returns false unless text is a count within the bounds. */
bool parse_count(const char *what, const char *text, uint32_t least, uint32_t most,
                 uint32_t *count);

/* ---- supervise.c ---- */

struct hosts {
    uint32_t n_hosts; /* zero without --mpi */
    uint32_t host;
};

struct group_result {
    struct hosts hosts;
    struct kvshm_exit outcome;
    int forwarded_signo; /* the first signal that told the group to stop, or zero */
    char name[KVSHM_MAX_NAME + 1];
};

/* Run a group to its end, forwarding our signals. Returns EXIT_OK if it could be run at all. */
int run_to_end(const struct kvshm_launch_opts *opts, struct group_result *result);

/*
 * Returns the status, unless it stands for a Ctrl-C at our terminal. Then we die of that signal,
 * since a shell stops its loop or script only for a command that did.
 */
int pass_on_interrupt(int exit_status);

/* Say which member failed, and how. */
void complain_of_member(const struct group_result *result);

/* Say so if the group has crashed and left its objects. */
void point_to_leftovers(const struct group_result *result);

/* This program, for starting it again as a member. */
char *own_program(void);

/* ---- signals.c ---- */

/* Between these two, a signal to stop waits. */
void block_stop_signals(void);
void unblock_stop_signals(void);

/* If one is waiting, close the group and die of it. */
void stop_if_signalled(struct kvshm_leader *leader);

/* ---- hosts.c ---- */

/* For --mpi. Complains of a flaw, and returns the exit status. */
int find_hosts(struct hosts *hosts, uint32_t host_ranks, uint32_t restarts);

/* As supervise(), for this host's share of the group. */
int run_group(const struct kvshm_launch_opts *opts, const struct hosts *hosts,
              struct group_result *result);

#endif
