/* SPDX-License-Identifier: Apache-2.0 */
/* Checks and stores a recording's engine, steps, results and losses. */
#include "src/trace/recording_rows.h"

#include <stdlib.h>
#include <string.h>

#include "src/trace/array.h"
#include "src/trace/error.h"
#include "src/trace/fields.h"
#include "src/trace/recording.h"
#include "src/trace/values.h"

static enum kvshm_status read_needed_count(const struct text *text, json_object *object,
                                           const char *key, uint32_t *count)
{
    struct keyed_value from = value_under(object, key);

    if (!from.value)
        return ROW_FAIL(text, "the row lacks %s", key);
    return read_count(text, from, count);
}

static enum kvshm_status read_name(const struct text *text, struct keyed_value from, char *name,
                                   size_t room)
{
    if (!json_object_is_type(from.value, json_type_string) ||
        (size_t)json_object_get_string_len(from.value) >= room)
        return ROW_FAIL(text, "%s is %.40s, not a text of at most %zu bytes", from.key,
                        value_shown(from.value), room - 1);
    snprintf(name, room, "%s", json_object_get_string(from.value));
    return KVSHM_OK;
}

static enum kvshm_status read_groups(const struct text *text, json_object *groups,
                                     struct recorded_engine *engine)
{
    if (!json_object_is_type(groups, json_type_array) ||
        json_object_array_length(groups) > KVSHM_MAX_GROUPS)
        return ROW_FAIL(text, "groups is %.40s, not an array of at most %u texts",
                        value_shown(groups), KVSHM_MAX_GROUPS);
    engine->n_groups = (uint32_t)json_object_array_length(groups);
    for (uint32_t g = 0; g < engine->n_groups; g++)
        if (read_name(text, (struct keyed_value){"a group", json_object_array_get_idx(groups, g)},
                      engine->groups[g], sizeof(engine->groups[g])))
            return KVSHM_INVALID;
    return KVSHM_OK;
}

enum kvshm_status recording_start(struct trace *trace, const struct text *text, json_object *engine)
{
    if (!json_object_is_type(engine, json_type_object))
        return ROW_FAIL(text, "engine is %.40s, not an object", value_shown(engine));
    trace->recording = calloc(1, sizeof(*trace->recording));
    if (!trace->recording)
        return TRACE_FAIL(text->error, KVSHM_NO_MEMORY, "out of memory");

    struct recorded_engine *to = &trace->recording->engine;
    if (read_needed_count(text, engine, "ranks", &to->n_ranks) ||
        read_needed_count(text, engine, "stages", &to->n_stages) ||
        read_needed_count(text, engine, "blocks", &to->n_blocks) ||
        read_needed_count(text, engine, "host_blocks", &to->host_blocks) ||
        read_needed_count(text, engine, "max_seqs", &to->max_seqs) ||
        read_needed_count(text, engine, "max_seq_tokens", &to->max_seq_tokens) ||
        read_needed_count(text, engine, "max_step_tokens", &to->max_step_tokens) ||
        read_needed_count(text, engine, "steps_in_flight", &to->steps_in_flight) ||
        read_needed_count(text, engine, "draft_tokens", &to->draft_tokens) ||
        read_name(text, value_under(engine, "eviction"), to->eviction, sizeof(to->eviction)))
        return KVSHM_INVALID;
    return read_groups(text, value_under(engine, "groups").value, to);
}

bool recording_owns_row(json_object *row)
{
    return value_under(row, "step_ms").value || value_under(row, "lost_requests").value;
}

static enum kvshm_status read_step(struct recording *recording, const struct text *text,
                                   json_object *row)
{
    struct recorded_step step = {0};

    if (read_milliseconds(text, value_under(row, "step_ms"), &step.seconds) ||
        read_needed_count(text, row, "sequences", &step.n_seqs) ||
        read_needed_count(text, row, "tokens", &step.n_tokens) ||
        read_large_count(text, value_under(row, "context_tokens"), &step.context_tokens) ||
        read_large_count(text, value_under(row, "pairs"), &step.pairs))
        return KVSHM_INVALID;

    struct recorded_step *steps =
        make_room(recording->steps, recording->n_steps, sizeof(step), text->error);
    if (!steps)
        return KVSHM_NO_MEMORY;
    recording->steps = steps;
    steps[recording->n_steps++] = step;
    return KVSHM_OK;
}

enum kvshm_status recording_read_row(struct recording *recording, const struct text *text,
                                     json_object *row)
{
    if (value_under(row, "step_ms").value)
        return read_step(recording, text, row);
    if (read_large_count(text, value_under(row, "lost_requests"), &recording->lost_requests))
        return KVSHM_INVALID;
    return read_large_count(text, value_under(row, "lost_steps"), &recording->lost_steps);
}

enum kvshm_status recording_read_result(struct trace *trace, const struct text *text,
                                        json_object *row)
{
    struct recording *recording = trace->recording;
    struct recorded_result result = {trace->requests[trace->n_requests - 1].input_tokens,
                                     .first_token_s = -1};

    if (read_count(text, value_under(row, "hit_tokens"), &result.hit_tokens) ||
        read_milliseconds(text, value_under(row, "first_token_ms"), &result.first_token_s))
        return KVSHM_INVALID;

    struct recorded_result *results =
        make_room(recording->results, recording->n_results, sizeof(result), text->error);
    if (!results)
        return KVSHM_NO_MEMORY;
    recording->results = results;
    results[recording->n_results++] = result;
    return KVSHM_OK;
}

/* A recording has no sessions, so a request's filler is its place in the file. */
static int by_arrival(const void *left, const void *right)
{
    const struct trace_request *a = left;
    const struct trace_request *b = right;

    if (a->arrival_s != b->arrival_s)
        return a->arrival_s < b->arrival_s ? -1 : 1;
    return (a->filler > b->filler) - (a->filler < b->filler);
}

void recording_sort_requests(struct trace *trace)
{
    qsort(trace->requests, trace->n_requests, sizeof(*trace->requests), by_arrival);
}
