/* SPDX-License-Identifier: Apache-2.0 */
/* Checks each row of a trace file, adds it to the trace, and infers the tokens per id. */
#include "src/trace/read.h"

#include <json.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "src/trace/error.h"
#include "src/trace/json_rows.h"
#include "src/trace/trace.h"

#define EXACT_DOUBLE_LIMIT 9007199254740992.0 /* 2^53 */

enum {
    HEX_ID_DIGITS = 16
};

struct reader {
    struct trace *trace;
    struct json_rows *rows;
    struct trace_error *error;
    /* The range of tokens_per_id that is consistent with every row so far. */
    uint32_t least;
    uint32_t most;
};

static const char *shown(json_object *value)
{
    return json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
}

/* Read a whole number, such as 5 or 5.0. Refuses UINT64_MAX, which json-c returns on overflow. */
static bool read_whole(json_object *value, uint64_t *whole)
{
    if (json_object_is_type(value, json_type_int)) {
        *whole = json_object_get_uint64(value);
        return json_object_get_int64(value) >= 0 && *whole != UINT64_MAX;
    }
    if (!json_object_is_type(value, json_type_double))
        return false;

    double real = json_object_get_double(value);
    if (!(real >= 0 && real < EXACT_DOUBLE_LIMIT))
        return false;
    *whole = (uint64_t)real;
    return (double)*whole == real;
}

static bool read_id(json_object *value, uint64_t *id)
{
    if (!json_object_is_type(value, json_type_string))
        return read_whole(value, id);

    const char *text = json_object_get_string(value);
    *id = strtoull(text, NULL, 16);
    return json_object_get_string_len(value) == HEX_ID_DIGITS &&
           strspn(text, "0123456789abcdefABCDEF") == HEX_ID_DIGITS;
}

/* Read a length that may be under either of two keys. A null counts as absent. */
static enum kvshm_status read_length(const struct json_rows *rows, json_object *row,
                                     const char *const keys[2], uint32_t least, uint32_t *length)
{
    bool found = false;

    for (size_t i = 0; i < 2; i++) {
        json_object *value = json_object_object_get(row, keys[i]);
        uint64_t whole;

        if (!value)
            continue;
        if (!read_whole(value, &whole) || whole < least || whole > UINT32_MAX)
            return ROW_FAIL(rows, "%s is %.40s, not a whole number from %u to %u", keys[i],
                            shown(value), least, UINT32_MAX);
        if (found && whole != *length)
            return ROW_FAIL(rows, "%s and %s disagree", keys[0], keys[1]);
        *length = (uint32_t)whole;
        found = true;
    }
    if (found)
        return KVSHM_OK;
    if (json_object_object_get(row, "messages"))
        return ROW_FAIL(rows, "the row has messages in place of %s, and replay has no tokenizer",
                        keys[0]);
    return ROW_FAIL(rows, "the row has neither %s nor %s", keys[0], keys[1]);
}

/* Narrow the range of tokens_per_id: n ids of T tokens need (n - 1) * T < length <= n * T. */
static enum kvshm_status narrow_tokens_per_id(struct reader *reader, uint32_t length, size_t n_ids)
{
    uint32_t least = (uint32_t)((length + n_ids - 1) / n_ids);
    uint32_t most = n_ids > 1 ? (uint32_t)((length - 1) / (n_ids - 1)) : UINT32_MAX;
    uint32_t given = reader->trace->tokens_per_id;

    if (given && (given < least || given > most))
        return ROW_FAIL(reader->rows, "%u tokens at --tokens-per-id %u need %u hash_ids, not %zu",
                        length, given, (length - 1) / given + 1, n_ids);
    if (least > most)
        return ROW_FAIL(reader->rows, "%u tokens cannot be split evenly over %zu hash_ids", length,
                        n_ids);
    if (least > reader->most || most < reader->least)
        return ROW_FAIL(reader->rows,
                        "%zu hash_ids for %u tokens mean %s %u tokens per id, but the rows before "
                        "mean %s %u",
                        n_ids, length, least > reader->most ? "at least" : "at most",
                        least > reader->most ? least : most,
                        least > reader->most ? "at most" : "at least",
                        least > reader->most ? reader->most : reader->least);
    reader->least = least > reader->least ? least : reader->least;
    reader->most = most < reader->most ? most : reader->most;
    return KVSHM_OK;
}

static enum kvshm_status read_ids(struct reader *reader, json_object *ids, uint32_t length)
{
    if (!json_object_is_type(ids, json_type_array))
        return ROW_FAIL(reader->rows, "hash_ids is %.40s, not an array", shown(ids));

    size_t n_ids = json_object_array_length(ids);
    for (size_t i = 0; i < n_ids; i++) {
        json_object *value = json_object_array_get_idx(ids, i);
        uint64_t id;

        if (!read_id(value, &id))
            return ROW_FAIL(reader->rows,
                            "hash_ids[%zu] is %.40s, neither a whole number from 0 to 2^64 - 2 nor "
                            "16 hexadecimal digits",
                            i, shown(value));
        if (trace_add_id(reader->trace, id, reader->error))
            return KVSHM_NO_MEMORY;
    }
    return n_ids ? narrow_tokens_per_id(reader, length, n_ids) : KVSHM_OK;
}

static enum kvshm_status read_row(struct reader *reader, json_object *row)
{
    static const char *const input_keys[] = {"input_length", "input_tokens"};
    static const char *const output_keys[] = {"output_length", "output_tokens"};
    json_object *timestamp = json_object_object_get(row, "timestamp");
    json_object *ids = json_object_object_get(row, "hash_ids");
    uint32_t input_tokens = 0;
    uint32_t output_tokens = 0;

    if (read_length(reader->rows, row, input_keys, 1, &input_tokens) ||
        read_length(reader->rows, row, output_keys, 0, &output_tokens))
        return KVSHM_INVALID;
    if (timestamp && !json_object_is_type(timestamp, json_type_int) &&
        !json_object_is_type(timestamp, json_type_double))
        return ROW_FAIL(reader->rows, "timestamp is %.40s, not a number", shown(timestamp));

    if (trace_add_request(reader->trace, input_tokens, output_tokens, reader->error))
        return KVSHM_NO_MEMORY;
    return ids ? read_ids(reader, ids, input_tokens) : KVSHM_OK;
}

/*
 * Choose the power of two in the range, since that is what trace producers use. A row with two or
 * more ids narrows the range to less than a factor of two, so there is at most one. Without such a
 * row, every value gives the same prompts.
 */
static enum kvshm_status infer_tokens_per_id(const struct reader *reader)
{
    uint64_t power = 1;

    while (power < reader->least)
        power *= 2;
    if (power <= reader->most)
        reader->trace->tokens_per_id = (uint32_t)power;
    else if (reader->least == reader->most || reader->most == UINT32_MAX)
        reader->trace->tokens_per_id = reader->least;
    else
        return ROW_FAIL(reader->rows,
                        "an id could stand for %u to %u tokens; say how many with --tokens-per-id",
                        reader->least, reader->most);
    return KVSHM_OK;
}

enum kvshm_status trace_read(struct trace *trace, const char *path, uint32_t limit,
                             struct trace_error *error)
{
    struct reader reader = {trace, .error = error, .least = 1, .most = UINT32_MAX};
    enum kvshm_status status = json_rows_open(path, error, &reader.rows);

    while (!status && trace->n_requests < limit) {
        json_object *row;

        status = json_rows_next(reader.rows, &row);
        if (status || !row)
            break;
        status = read_row(&reader, row);
        json_object_put(row);
    }
    if (!status && !trace->n_requests)
        status = ROW_FAIL(reader.rows, "the trace has no requests");
    if (!status && !trace->tokens_per_id)
        status = infer_tokens_per_id(&reader);
    json_rows_close(reader.rows);
    return status;
}
