/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Reading JSON objects ("rows") one at a time, from JSON Lines or from one JSON array. The input
 * can be a pipe, and UTF-8 or UTF-16.
 */
#ifndef KVS_TRACE_JSON_ROWS_H
#define KVS_TRACE_JSON_ROWS_H

#include <json.h>
#include <stdio.h>

#include <kvshm/status.h>

#include "src/trace/error.h"

struct json_rows;

/*
 * Open a file, or standard input for "-". This and all later calls leave their messages in *error,
 * which must outlive *rows. Call json_rows_close() after a failure too.
 */
enum kvshm_status json_rows_open(const char *path, struct trace_error *error,
                                 struct json_rows **rows);

/* Parse the next row, which the caller frees with json_object_put(). At the end, *row is NULL. */
enum kvshm_status json_rows_next(struct json_rows *rows, json_object **row);

/* Accepts NULL. */
void json_rows_close(struct json_rows *rows);

/* Set the message to "FILE:LINE: ...", with the line on which the latest row began. */
void json_rows_set_error(const struct json_rows *rows, const char *format, ...)
    __attribute__((cold, format(printf, 2, 3)));

#define ROW_FAIL(rows, ...) (json_rows_set_error(rows, __VA_ARGS__), KVSHM_INVALID)

#endif
