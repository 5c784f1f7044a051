/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Exit statuses and error messages. Throughout src/cli, a function that returns an exit status has
 * already printed the reason for a failure.
 */
#ifndef KVS_CLI_COMMON_ERRORS_H
#define KVS_CLI_COMMON_ERRORS_H

#include <stdio.h>

#include <kvshm/kvshm.h>

enum {
    EXIT_OK = 0,
    EXIT_FAILED = 1,
    EXIT_USAGE = 2 /* a bad option or a bad input file */
};

/* Print "kvshm: MESSAGE" as one line on standard error. Control characters become '?'. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Print a message and evaluate to `result`: return FAIL(EXIT_USAGE, "no such rank"); */
#define FAIL(result, ...) (complain(__VA_ARGS__), (result))

/* Print kvshm_last_error(). Returns EXIT_USAGE for KVSHM_INVALID, and otherwise EXIT_FAILED. */
int fail_with(enum kvshm_status status);

/* Flush standard output. Returns exit_status, or EXIT_FAILED if any write to it has failed. */
int flush_output(int exit_status);

#endif
