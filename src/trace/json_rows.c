/* SPDX-License-Identifier: Apache-2.0 */
/* Splits a stream into JSON objects, which json-c parses, and keeps count of the lines. */
#include "src/trace/json_rows.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <json.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/trace/error.h"

#define UTF8_BOM "\xef\xbb\xbf"

#define MAX_MIB   16U
#define MAX_DEPTH 64

struct json_rows {
    const char *name; /* for messages */
    struct trace_error *error;
    int fd;
    int read_error; /* an errno value, or zero */
    bool ended;     /* read() must not be called again: a terminal would wait for more input */
    enum {
        UTF8,
        UTF16_LE,
        UTF16_BE
    } encoding;
    enum {
        FORM_UNKNOWN,
        FORM_LINES,
        FORM_ARRAY
    } form;
    json_tokener *tokener;
    uint64_t line;     /* of the next byte */
    uint64_t row_line; /* on which the latest row began */
    size_t at;         /* the unread bytes are buffer[at] to buffer[end - 1] */
    size_t end;
    char buffer[1 << 16];
};

void json_rows_set_error(const struct json_rows *rows, const char *format, ...)
{
    struct trace_error cause;
    va_list args;

    va_start(args, format);
    vsnprintf(cause.text, sizeof(cause.text), format, args);
    va_end(args);
    trace_error_set(rows->error, "%s:%" PRIu64 ": %s", rows->name, rows->row_line, cause.text);
}

/* Returns false at the end of the input, and on an error. */
static bool read_more(struct json_rows *rows)
{
    ssize_t got;

    if (rows->ended)
        return false;
    do
        got = read(rows->fd, rows->buffer + rows->end, sizeof(rows->buffer) - rows->end);
    while (got < 0 && errno == EINTR);
    if (got < 0)
        rows->read_error = errno;
    rows->end += got > 0 ? (size_t)got : 0;
    rows->ended = got <= 0;
    return got > 0;
}

/*
 * Convert the buffer from UTF-16, which PowerShell's ">" writes, in place. Every key and value that
 * a trace needs is ASCII, so other characters just become '?'.
 */
static void convert_utf16(struct json_rows *rows)
{
    size_t low = rows->encoding == UTF16_BE;

    while (rows->end % 2 && read_more(rows))
        continue;
    rows->end /= 2;
    for (size_t i = 0; i < rows->end; i++) {
        char unit = rows->buffer[2 * i + low];

        rows->buffer[i] = (char)(rows->buffer[2 * i + 1 - low] || (unit & 0x80) ? '?' : unit);
    }
}

/* Return the next byte without consuming it, or EOF. */
static int peek(struct json_rows *rows)
{
    if (rows->at == rows->end) {
        rows->at = rows->end = 0;
        if (read_more(rows) && rows->encoding != UTF8)
            convert_utf16(rows);
    }
    return rows->at < rows->end ? (unsigned char)rows->buffer[rows->at] : EOF;
}

static void advance(struct json_rows *rows, size_t bytes)
{
    for (; bytes; bytes--)
        rows->line += rows->buffer[rows->at++] == '\n';
}

/* Skip white space, and UTF-8 byte-order marks: files joined with cat have one each. */
static int peek_past_space(struct json_rows *rows)
{
    int byte;

    while ((byte = peek(rows)) > 0 && strchr(" \t\r\n" UTF8_BOM, byte))
        advance(rows, 1);
    rows->row_line = rows->line;
    return byte;
}

/* Look at the first two bytes for the magic number of gzip, or the byte-order mark of UTF-16. */
static enum kvshm_status detect_encoding(struct json_rows *rows)
{
    while (rows->end < 2 && read_more(rows))
        continue;
    if (memcmp(rows->buffer, "\x1f\x8b", 2) == 0)
        return ROW_FAIL(rows, "it is compressed; pipe it through zcat");
    if (memcmp(rows->buffer, "\xff\xfe", 2) == 0 || memcmp(rows->buffer, "\xfe\xff", 2) == 0) {
        rows->encoding = rows->buffer[0] == '\xff' ? UTF16_LE : UTF16_BE;
        convert_utf16(rows);
        rows->at = 1;
    }
    return KVSHM_OK;
}

enum kvshm_status json_rows_open(const char *path, struct trace_error *error,
                                 struct json_rows **rows)
{
    bool is_stdin = strcmp(path, "-") == 0;
    struct json_rows *made = *rows = calloc(1, sizeof(*made));

    if (!made)
        return TRACE_FAIL(error, KVSHM_NO_MEMORY, "out of memory");
    made->name = is_stdin ? "standard input" : path;
    made->error = error;
    made->line = made->row_line = 1;
    made->fd = is_stdin ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
    if (made->fd < 0)
        return TRACE_FAIL(error, KVSHM_INVALID, "cannot read %s: %s", made->name, strerror(errno));
    made->tokener = json_tokener_new_ex(MAX_DEPTH);
    if (!made->tokener)
        return TRACE_FAIL(error, KVSHM_NO_MEMORY, "out of memory");
    json_tokener_set_flags(made->tokener, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
    return detect_encoding(made);
}

void json_rows_close(struct json_rows *rows)
{
    if (!rows)
        return;
    if (rows->tokener)
        json_tokener_free(rows->tokener);
    if (rows->fd > STDIN_FILENO)
        close(rows->fd);
    free(rows);
}

static enum kvshm_status check_read(const struct json_rows *rows)
{
    if (rows->read_error)
        return TRACE_FAIL(rows->error, KVSHM_INVALID, "cannot read %s: %s", rows->name,
                          strerror(rows->read_error));
    return KVSHM_OK;
}

static enum kvshm_status fail_expected(const struct json_rows *rows, const char *expected, int byte)
{
    if (check_read(rows))
        return KVSHM_INVALID;
    if (byte == EOF)
        return ROW_FAIL(rows, "expected %s, but the file ends", expected);
    if (byte <= ' ' || byte > '~')
        return ROW_FAIL(rows, "expected %s, but found byte 0x%02x", expected, (unsigned)byte);
    return ROW_FAIL(rows, "expected %s, but found '%c'", expected, byte);
}

static enum kvshm_status parse_object(struct json_rows *rows, json_object **row)
{
    enum json_tokener_error error = json_tokener_continue;
    size_t row_bytes = 0;

    json_tokener_reset(rows->tokener);
    while (error == json_tokener_continue) {
        if (row_bytes > MAX_MIB << 20)
            return ROW_FAIL(rows, "the row is longer than the limit, %u MiB", MAX_MIB);
        if (peek(rows) == EOF)
            return fail_expected(rows, "the rest of the row", EOF);

        *row = json_tokener_parse_ex(rows->tokener, rows->buffer + rows->at,
                                     (int)(rows->end - rows->at));
        error = json_tokener_get_error(rows->tokener);

        size_t used = json_tokener_get_parse_end(rows->tokener);
        advance(rows, used);
        row_bytes += used;
    }
    if (error == json_tokener_error_depth)
        return ROW_FAIL(rows, "the row nests deeper than the limit, %d levels", MAX_DEPTH);
    if (!*row)
        return ROW_FAIL(rows, "the row is not valid JSON: %s", json_tokener_error_desc(error));
    return KVSHM_OK;
}

/* Consume one byte of punctuation, and return the next byte that is not white space. */
static int skip(struct json_rows *rows)
{
    advance(rows, 1);
    return peek_past_space(rows);
}

static enum kvshm_status parse_next(struct json_rows *rows, json_object **row)
{
    int byte = peek_past_space(rows);
    bool first = rows->form == FORM_UNKNOWN;

    *row = NULL;
    if (first)
        rows->form = byte == '[' ? FORM_ARRAY : FORM_LINES;
    if (rows->form == FORM_LINES && byte == EOF)
        return check_read(rows);

    if (rows->form == FORM_ARRAY) {
        if (first)
            byte = skip(rows);
        if (byte == ']') {
            byte = skip(rows);
            return byte == EOF ? check_read(rows) : fail_expected(rows, "nothing after ']'", byte);
        }
        if (!first && byte != ',')
            return fail_expected(rows, "',' or ']'", byte);
        if (!first)
            byte = skip(rows);
    }
    return byte == '{' ? parse_object(rows, row) : fail_expected(rows, "a JSON object", byte);
}

enum kvshm_status json_rows_next(struct json_rows *rows, json_object **row)
{
    uint64_t last_row_line = rows->row_line;
    enum kvshm_status status = parse_next(rows, row);

    if (!status && !*row) /* a message about the whole file then names its last row */
        rows->row_line = last_row_line;
    return status;
}
