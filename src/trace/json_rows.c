/* SPDX-License-Identifier: Apache-2.0 */
#include "src/trace/json_rows.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define UTF8_BOM "\xef\xbb\xbf"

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

/* UTF-16 is what PowerShell's ">" writes. Nothing that we read of a row lies outside ASCII. */
static void convert_utf16(struct json_rows *rows)
{
    size_t low = rows->encoding == JSON_ROWS_UTF16_BE;

    while (rows->end % 2 && read_more(rows))
        continue;
    rows->end /= 2;
    for (size_t i = 0; i < rows->end; i++) {
        char unit = rows->buffer[2 * i + low];

        rows->buffer[i] = (char)(rows->buffer[2 * i + 1 - low] || (unit & 0x80) ? '?' : unit);
    }
}

/* The next byte, which stays unread, or EOF. */
static int peek(struct json_rows *rows)
{
    if (rows->at == rows->end) {
        rows->at = rows->end = 0;
        if (read_more(rows) && rows->encoding != JSON_ROWS_UTF8)
            convert_utf16(rows);
    }
    return rows->at < rows->end ? (unsigned char)rows->buffer[rows->at] : EOF;
}

static void advance(struct json_rows *rows, size_t bytes)
{
    for (; bytes; bytes--)
        rows->line += rows->buffer[rows->at++] == '\n';
}

/* Files that were joined with cat have a byte-order mark each, so one counts as space too. */
static int peek_past_space(struct json_rows *rows)
{
    int byte;

    while ((byte = peek(rows)) > 0 && strchr(" \t\r\n" UTF8_BOM, byte))
        advance(rows, 1);
    rows->row_line = rows->line;
    return byte;
}

int json_rows_open(struct json_rows *rows, const char *path)
{
    bool is_stdin = strcmp(path, "-") == 0;

    *rows = (struct json_rows){.name = is_stdin ? "standard input" : path, .line = 1};
    rows->fd = is_stdin ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
    if (rows->fd < 0)
        return FAIL(EXIT_USAGE, "cannot read %s: %s", rows->name, strerror(errno));
    rows->tokener = json_tokener_new_ex(JSON_ROWS_MAX_DEPTH);
    if (!rows->tokener)
        return FAIL(EXIT_FAILED, "out of memory");
    json_tokener_set_flags(rows->tokener, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);

    while (rows->end < 2 && read_more(rows))
        continue;
    if (memcmp(rows->buffer, "\x1f\x8b", 2) == 0)
        return FAIL(EXIT_USAGE, "%s:1: it is compressed; pipe it through zcat", rows->name);
    if (memcmp(rows->buffer, "\xff\xfe", 2) == 0 || memcmp(rows->buffer, "\xfe\xff", 2) == 0) {
        rows->encoding = rows->buffer[0] == '\xff' ? JSON_ROWS_UTF16_LE : JSON_ROWS_UTF16_BE;
        convert_utf16(rows);
        rows->at = 1;
    }
    return EXIT_OK;
}

void json_rows_close(struct json_rows *rows)
{
    if (rows->tokener)
        json_tokener_free(rows->tokener);
    if (rows->fd > STDIN_FILENO)
        close(rows->fd);
}

static int check_read(const struct json_rows *rows)
{
    if (rows->read_error)
        return FAIL(EXIT_USAGE, "cannot read %s: %s", rows->name, strerror(rows->read_error));
    return EXIT_OK;
}

static int fail_expected(const struct json_rows *rows, const char *expected, int byte)
{
    if (check_read(rows))
        return EXIT_USAGE;
    if (byte == EOF)
        return ROW_FAIL(rows, "expected %s, but the file ends", expected);
    if (byte <= ' ' || byte > '~')
        return ROW_FAIL(rows, "expected %s, but found byte 0x%02x", expected, (unsigned)byte);
    return ROW_FAIL(rows, "expected %s, but found '%c'", expected, byte);
}

static int parse_object(struct json_rows *rows, json_object **row)
{
    enum json_tokener_error error = json_tokener_continue;
    size_t row_bytes = 0;

    json_tokener_reset(rows->tokener);
    while (error == json_tokener_continue) {
        if (row_bytes > JSON_ROWS_MAX_MIB << 20)
            return ROW_FAIL(rows, "the row is longer than the limit, %u MiB", JSON_ROWS_MAX_MIB);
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
        return ROW_FAIL(rows, "the row nests deeper than the limit, %d levels",
                        JSON_ROWS_MAX_DEPTH);
    if (!*row)
        return ROW_FAIL(rows, "the row is not valid JSON: %s", json_tokener_error_desc(error));
    return EXIT_OK;
}

static int skip(struct json_rows *rows)
{
    advance(rows, 1);
    return peek_past_space(rows);
}

int json_rows_next(struct json_rows *rows, json_object **row)
{
    int byte = peek_past_space(rows);
    bool first = rows->form == JSON_ROWS_START;

    *row = NULL;
    if (first)
        rows->form = byte == '[' ? JSON_ROWS_ARRAY : JSON_ROWS_LINES;
    if (rows->form == JSON_ROWS_LINES && byte == EOF)
        return check_read(rows);

    if (rows->form == JSON_ROWS_ARRAY) {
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
