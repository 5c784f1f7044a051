/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A trace file as a stream of text, with its line numbers. The file can be a pipe, compressed, and
 * in UTF-16 or UTF-32 with a byte-order mark. Any other bytes are passed on as they are.
 */
#ifndef KVS_TRACE_TEXT_H
#define KVS_TRACE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <kvshm/status.h>

#include "src/trace/error.h"

#define UTF8_BOM "\xef\xbb\xbf"

struct text {
    const char *name; /* for messages */
    struct trace_error *error;
    bool has_failed;   /* reading has ended early, and *error says why */
    uint64_t line;     /* of the next byte */
    uint64_t row_line; /* on which the latest row began */
    const char *at;    /* the unread bytes of the buffer */
    const char *end;
    char last_byte;
    struct text_source *source;
};

/*
 * Open a file, or standard input for "-". This and all later calls leave their messages in *error.
 * Call text_close() after a failure too.
 */
enum kvshm_status text_open(struct text *text, const char *path, struct trace_error *error);

void text_close(struct text *text);

/* Return the next byte, which is then at text->at. Returns EOF at the end, and after a failure. */
int text_peek(struct text *text);

/* Consume bytes of the buffer. */
void text_advance(struct text *text, size_t bytes);

/* Skip white space and byte-order marks, take the next byte as a row's first, and peek at it. */
int text_start_row(struct text *text);

/* Set the message to "FILE:LINE: ...", with row_line. The message of a failed read is kept. */
void text_set_error(const struct text *text, const char *format, ...)
    __attribute__((cold, format(printf, 2, 3)));

#define ROW_FAIL(text, ...) (text_set_error(text, __VA_ARGS__), KVSHM_INVALID)

#endif
