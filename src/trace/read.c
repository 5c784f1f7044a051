/* SPDX-License-Identifier: Apache-2.0 */
/* Passes each row of a trace file to its reader, and then completes the trace. */
#include "src/trace/read.h"

#include <inttypes.h>
#include <json.h>
#include <stdbool.h>
#include <stdio.h>

#include "src/trace/arrivals.h"
#include "src/trace/csv_rows.h"
#include "src/trace/fields.h"
#include "src/trace/id_size.h"
#include "src/trace/json_rows.h"
#include "src/trace/recording_rows.h"
#include "src/trace/request_rows.h"
#include "src/trace/sessions.h"
#include "src/trace/text.h"
#include "src/trace/values.h"

enum {
    FORMAT_VERSION = 1
};

struct reader {
    struct trace *trace;
    const struct trace_options *options;
    struct text text;
    struct json_rows json;
    struct csv_rows *csv; /* NULL for JSON */
    struct request_rows requests;
    bool has_header;
};

/* Converted traces that were joined with cat have a header each. */
static enum kvshm_status read_header(struct reader *reader, json_object *row)
{
    const struct text *text = &reader->text;
    json_object *version = value_under(row, "kvshm_trace").value;
    json_object *engine = value_under(row, "engine").value;
    uint32_t *given = &reader->requests.id_size.given;
    uint32_t stated = *given;

    if (!value_is_number(version) || json_object_get_double(version) != FORMAT_VERSION)
        return ROW_FAIL(text, "the trace has version %.40s, but this kvshm reads only version %d",
                        value_shown(version), FORMAT_VERSION);
    if (reader->trace->recording || (engine && reader->trace->n_requests))
        return ROW_FAIL(text, "a recording cannot be joined with another trace");
    if (reader->trace->n_requests && !(reader->has_header && *given))
        return ROW_FAIL(text, "kvshm_trace must be in the first row");
    if (read_count(text, value_under(row, "tokens_per_id"), &stated))
        return KVSHM_INVALID;
    if (!stated && value_under(row, "tokens_per_id").value)
        return ROW_FAIL(text, "tokens_per_id must be at least 1");
    if (*given && stated != *given)
        return ROW_FAIL(text, "tokens_per_id is %u, but %s %u", stated,
                        reader->has_header ? "the rows before have" : "--tokens-per-id is", *given);

    *given = stated;
    reader->has_header = true;
    reader->requests.has_whole_prompts = true;
    reader->requests.arrivals.format_unit_s = 1e-3;
    return engine ? recording_start(reader->trace, text, engine) : KVSHM_OK;
}

static enum kvshm_status read_row(struct reader *reader, json_object *row)
{
    if (value_under(row, "kvshm_trace").value)
        return read_header(reader, row);
    if (reader->trace->recording && recording_owns_row(row))
        return recording_read_row(reader->trace->recording, &reader->text, row);
    return request_rows_add(&reader->requests, row);
}

static enum kvshm_status next_row(struct reader *reader, json_object **row)
{
    uint64_t last_row_line = reader->text.row_line;
    enum kvshm_status status =
        reader->csv ? csv_rows_next(reader->csv, row) : json_rows_next(&reader->json, row);

    if (reader->json.is_cut_off && reader->trace->recording) { /* its recorder was killed */
        trace_warn(reader->options->warn, "%s: the recording's last row is cut off, and is skipped",
                   reader->text.name);
        status = KVSHM_OK;
    }
    if (status || *row)
        return status;
    reader->text.row_line = last_row_line; /* for a message about the whole file */
    return reader->text.has_failed ? KVSHM_INVALID : KVSHM_OK;
}

static enum kvshm_status read_rows(struct reader *reader)
{
    int first = text_start_row(&reader->text);
    bool is_json = first == '{' || first == '[' || first == EOF;
    enum kvshm_status status = is_json ? KVSHM_OK : csv_rows_open(&reader->text, &reader->csv);

    while (!status && reader->trace->n_requests < reader->options->limit) {
        json_object *row;

        status = next_row(reader, &row);
        if (status || !row)
            break;
        status = read_row(reader, row);
        json_object_put(row);
    }
    return status;
}

static void warn_of_gaps(const struct reader *reader)
{
    const struct request_rows *rows = &reader->requests;
    const struct recording *recording = reader->trace->recording;
    void (*warn)(const char *) = reader->options->warn;
    const char *name = reader->text.name;

    if (!reader->trace->n_ids)
        trace_warn(warn,
                   "%s: no row has ids in hash_ids, so only a session's turns share tokens%s%s",
                   name, *rows->unknown_list ? "; if these are the ids, rename the key: " : "",
                   rows->unknown_list);
    if (rows->n_empty)
        trace_warn(warn, "%s: skipped %" PRIu64 " empty request%s", name, rows->n_empty,
                   rows->n_empty == 1 ? "" : "s");
    if (rows->n_without_output)
        trace_warn(warn, "%s: output_length is missing in %" PRIu64 " row%s, and is taken as 0",
                   name, rows->n_without_output, rows->n_without_output == 1 ? "" : "s");
    if (recording && (recording->lost_requests || recording->lost_steps))
        trace_warn(warn, "%s: the recorder lost %" PRIu64 " requests and %" PRIu64 " steps", name,
                   recording->lost_requests, recording->lost_steps);
}

static enum kvshm_status finish(struct reader *reader)
{
    const struct request_rows *rows = &reader->requests;
    struct trace *trace = reader->trace;
    struct text *text = &reader->text;
    enum trace_turns turns = reader->options->turns;

    if (!trace->n_requests)
        return ROW_FAIL(text, "the trace has no requests%s",
                        rows->n_empty ? " but empty ones" : "");
    if (id_size_choose(&rows->id_size, text, &trace->tokens_per_id))
        return KVSHM_INVALID;
    if (rows->has_output_ids && turns == TRACE_TURNS_NEW)
        return TRACE_FAIL(text->error, KVSHM_INVALID,
                          "%s: rows with output_hash_ids hold whole prompts; leave out --turns new",
                          text->name);
    if (!turns && (rows->has_whole_prompts || rows->has_output_ids))
        turns = TRACE_TURNS_WHOLE;

    enum kvshm_status status = sessions_join_turns(trace, turns, text->name, text->error);
    if (status)
        return status;
    reader->requests.arrivals.is_mooncake &= !reader->csv;
    arrivals_finish(&rows->arrivals, reader->options, text->name, trace);
    if (trace->recording)
        recording_sort_requests(trace);
    warn_of_gaps(reader);
    return KVSHM_OK;
}

enum kvshm_status trace_read(struct trace *trace, const char *path,
                             const struct trace_options *options, struct trace_error *error)
{
    struct reader reader = {
        .trace = trace,
        .options = options,
        .json = {.text = &reader.text},
        .requests = {trace, &reader.text, .id_size = id_size_start(options->tokens_per_id)},
    };
    enum kvshm_status status = text_open(&reader.text, path, error);

    if (!status)
        status = read_rows(&reader);
    if (!status)
        status = finish(&reader);
    sessions_free(&reader.requests.sessions);
    csv_rows_close(reader.csv);
    json_rows_free(&reader.json);
    text_close(&reader.text);
    return status;
}
