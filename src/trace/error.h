/* SPDX-License-Identifier: Apache-2.0 */
/*
 * How this folder reports a failure. It prints nothing and never exits: a call returns
 * KVSHM_INVALID for bad input or KVSHM_NO_MEMORY, and leaves a message for the caller to print.
 */
#ifndef KVS_TRACE_ERROR_H
#define KVS_TRACE_ERROR_H

#include <stdio.h>

/* The text can quote the input, control characters included. */
struct trace_error {
    char text[4096];
};

void trace_error_set(struct trace_error *error, const char *format, ...)
    __attribute__((cold, format(printf, 2, 3)));

/* Format a message and pass it to `warn`. */
void trace_warn(void (*warn)(const char *message), const char *format, ...)
    __attribute__((cold, format(printf, 2, 3)));

/* Set the message and evaluate to `status`. */
#define TRACE_FAIL(error, status, ...) (trace_error_set(error, __VA_ARGS__), (status))

#endif
