/* SPDX-License-Identifier: Apache-2.0 */
/* A stream of JSON objects: one after another, or in one array. It holds one object at a time. */
#ifndef KVS_TRACE_JSON_ROWS_H
#define KVS_TRACE_JSON_ROWS_H

#include <json.h>

#include "src/cli/common/cli.h"

#define JSON_ROWS_MAX_MIB   16U
#define JSON_ROWS_MAX_DEPTH 64

struct json_rows {
    const char *name;
    uint64_t row_line; /* where the last row began */

    int fd;
    int read_error;
    bool ended; /* a terminal would go on after its end of file */
    enum {
        JSON_ROWS_UTF8,
        JSON_ROWS_UTF16_LE,
        JSON_ROWS_UTF16_BE
    } encoding;
    enum {
        JSON_ROWS_START,
        JSON_ROWS_LINES,
        JSON_ROWS_ARRAY
    } form;
    json_tokener *tokener;
    uint64_t line;
    size_t at;
    size_t end;
    char buffer[1 << 16];
};

/* "-" is standard input. Both calls complain of what is wrong, and return the exit status. */
int json_rows_open(struct json_rows *rows, const char *path);

/* *row is the caller's to put, or NULL at the end. */
int json_rows_next(struct json_rows *rows, json_object **row);

/* Also after a failed open. */
void json_rows_close(struct json_rows *rows);

#define ROW_FAIL(rows, format, ...)                                                                \
    FAIL(EXIT_USAGE, "%s:%" PRIu64 ": " format, (rows)->name, (rows)->row_line, __VA_ARGS__)

#endif
