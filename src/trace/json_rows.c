/* SPDX-License-Identifier: Apache-2.0 */
/* Splits a text into JSON objects, and has json-c parse each that is within the limits. */
#include "src/trace/json_rows.h"

#include <ctype.h>
#include <stdio.h>

#include "src/trace/error.h"
#include "src/trace/text.h"

/* json-c takes about 800 bytes for an object and 60 for a number, however short their text is. */
enum {
    MAX_MIB = 64,
    MAX_DEPTH = 64,
    MAX_CONTAINERS = 100000,
    MAX_VALUES = 1 << 23,
    LONG_DIGITS = 19
};

/* What is known of a row before json-c sees it. */
struct scan {
    size_t n_bytes;
    size_t n_containers;
    size_t n_commas;
    size_t n_digits; /* of the integer that the last byte belongs to */
    int depth;
    bool in_string;
    bool is_escaped;
    bool in_fraction; /* or in an exponent */
};

static void scan_byte(struct scan *scan, char byte)
{
    if (scan->in_string) {
        scan->in_string = scan->is_escaped || byte != '"';
        scan->is_escaped = !scan->is_escaped && byte == '\\';
    } else if (isdigit((unsigned char)byte)) {
        scan->n_digits += !scan->in_fraction;
    } else {
        bool opens = byte == '{' || byte == '[';

        scan->n_digits = 0;
        scan->in_fraction = byte == '.' || byte == 'e' || byte == 'E' ||
                            (scan->in_fraction && (byte == '-' || byte == '+'));
        scan->in_string = byte == '"';
        scan->n_commas += byte == ',';
        scan->n_containers += opens;
        scan->depth += opens - (byte == '}' || byte == ']');
    }
}

static bool ends_long_integer(const struct scan *scan, char byte)
{
    return scan->n_digits >= LONG_DIGITS && !isalnum((unsigned char)byte) && byte != '.';
}

/*
 * Return the next piece for json-c: the buffer up to the end of the row or of a long integer.
 * json-c would clamp such an integer to 64 bits, and so make different ids equal. It keeps the text
 * of a real, so the piece after a long integer is ".0".
 */
static const char *next_piece(struct scan *scan, const struct text *text, size_t *bytes)
{
    const char *at = text->at;

    if (ends_long_integer(scan, *at)) {
        scan->n_digits = 0;
        *bytes = 2;
        return ".0";
    }
    do
        scan_byte(scan, *at++);
    while (at < text->end && scan->depth && !ends_long_integer(scan, *at));
    *bytes = (size_t)(at - text->at);
    scan->n_bytes += *bytes;
    return text->at;
}

static enum kvshm_status check_limits(const struct scan *scan, const struct text *text)
{
    if (scan->n_bytes > (size_t)MAX_MIB << 20)
        return ROW_FAIL(text, "the row is longer than the limit, %d MiB", MAX_MIB);
    if (scan->n_containers > MAX_CONTAINERS)
        return ROW_FAIL(text, "the row has more objects and arrays than the limit, %d",
                        MAX_CONTAINERS);
    if (scan->n_commas >= MAX_VALUES)
        return ROW_FAIL(text, "the row has more values than the limit, %d", MAX_VALUES);
    return KVSHM_OK;
}

static enum kvshm_status fail_expected(const struct text *text, const char *expected, int byte)
{
    if (byte == EOF)
        return ROW_FAIL(text, "expected %s, but the file ends", expected);
    if (byte <= ' ' || byte > '~')
        return ROW_FAIL(text, "expected %s, but found byte 0x%02x", expected, (unsigned)byte);
    return ROW_FAIL(text, "expected %s, but found '%c'", expected, byte);
}

static enum kvshm_status parse_object(struct json_rows *rows, json_object **row)
{
    struct text *text = rows->text;
    enum json_tokener_error error = json_tokener_continue;
    struct scan scan = {0};

    json_tokener_reset(rows->tokener);
    while (error == json_tokener_continue) {
        size_t bytes;

        if (text_peek(text) == EOF) {
            rows->is_cut_off = !text->has_failed;
            return fail_expected(text, "the rest of the row", EOF);
        }
        if (!*text->at)
            return ROW_FAIL(text, "the row has a zero byte; save the file as UTF-8");

        const char *piece = next_piece(&scan, text, &bytes);
        if (check_limits(&scan, text))
            return KVSHM_INVALID;
        *row = json_tokener_parse_ex(rows->tokener, piece, (int)bytes);
        error = json_tokener_get_error(rows->tokener);
        if (piece == text->at)
            text_advance(text, json_tokener_get_parse_end(rows->tokener));
    }
    if (*row)
        return KVSHM_OK;
    if (error == json_tokener_error_depth)
        return ROW_FAIL(text, "the row nests deeper than the limit, %d levels", MAX_DEPTH);
    if (error == json_tokener_success) { /* that is how json-c reports a failed allocation */
        text_set_error(text, "out of memory for the row");
        return KVSHM_NO_MEMORY;
    }
    if (error == json_tokener_error_parse_eof)
        return ROW_FAIL(text, "the row has a zero byte; save the file as UTF-8");
    return ROW_FAIL(text, "the row is not valid JSON: %s", json_tokener_error_desc(error));
}

/* Consume one byte of punctuation, and return the next byte that is not white space. */
static int skip(struct text *text)
{
    text_advance(text, 1);
    return text_start_row(text);
}

enum kvshm_status json_rows_next(struct json_rows *rows, json_object **row)
{
    struct text *text = rows->text;
    int byte = text_start_row(text);
    bool is_first = !rows->tokener;

    *row = NULL;
    if (is_first) {
        rows->is_array = byte == '[';
        rows->tokener = json_tokener_new_ex(MAX_DEPTH);
        if (!rows->tokener)
            return TRACE_FAIL(text->error, KVSHM_NO_MEMORY, "out of memory");
        json_tokener_set_flags(rows->tokener,
                               JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
    }
    if (!rows->is_array && byte == EOF)
        return KVSHM_OK;

    if (rows->is_array) {
        if (is_first)
            byte = skip(text);
        if (byte == ']') {
            byte = skip(text);
            return byte == EOF ? KVSHM_OK : fail_expected(text, "nothing after ']'", byte);
        }
        if (!is_first && byte != ',')
            return fail_expected(text, "',' or ']'", byte);
        if (!is_first)
            byte = skip(text);
    }
    return byte == '{' ? parse_object(rows, row) : fail_expected(text, "a JSON object", byte);
}

void json_rows_free(struct json_rows *rows)
{
    if (rows->tokener)
        json_tokener_free(rows->tokener);
}
