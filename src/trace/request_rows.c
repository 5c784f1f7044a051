/* SPDX-License-Identifier: Apache-2.0 */
/* Checks a row's lengths, ids, times and session. */
#include "src/trace/request_rows.h"

#include <stdio.h>
#include <string.h>

#include "src/trace/fields.h"
#include "src/trace/recording_rows.h"
#include "src/trace/values.h"

/* A row's two lists of ids. A token counts as an id that stands for one token. */
struct id_lists {
    struct keyed_value prompt;
    struct keyed_value output;
    bool are_tokens;
};

static size_t count_items(struct keyed_value list)
{
    return list.value ? json_object_array_length(list.value) : 0;
}

static enum kvshm_status check_list(const struct text *text, struct keyed_value list)
{
    if (list.value && !json_object_is_type(list.value, json_type_array))
        return ROW_FAIL(text, "%s is %.40s, not an array", list.key, value_shown(list.value));
    return KVSHM_OK;
}

static enum kvshm_status find_lists(const struct text *text, json_object *row,
                                    struct id_lists *lists)
{
    *lists = (struct id_lists){field_of(row, FIELD_IDS), field_of(row, FIELD_OUTPUT_IDS), false};
    if (!lists->prompt.value && field_of(row, FIELD_TOKENS).value)
        *lists = (struct id_lists){field_of(row, FIELD_TOKENS), field_of(row, FIELD_OUTPUT_TOKENS),
                                   true};
    return check_list(text, lists->prompt) ? KVSHM_INVALID : check_list(text, lists->output);
}

/* A row can have a length twice: under Mooncake's key and under Dynamo's, or as its tokens. */
static enum kvshm_status read_length(const struct text *text, struct keyed_value from,
                                     struct keyed_value again, struct keyed_value tokens,
                                     uint32_t *length)
{
    *length = (uint32_t)count_items(tokens);
    if (read_count(text, from, length))
        return KVSHM_INVALID;
    if (tokens.value && *length != count_items(tokens))
        return ROW_FAIL(text, "%s is %u, but %s has %zu", from.key, *length, tokens.key,
                        count_items(tokens));

    uint32_t second = *length;
    if (read_count(text, again, &second))
        return KVSHM_INVALID;
    return second == *length ? KVSHM_OK : ROW_FAIL(text, "%s and %s disagree", from.key, again.key);
}

static enum kvshm_status fail_without_length(const struct text *text, json_object *row)
{
    static const char *const text_keys[] = {"messages", "conversations", "prompt",   "body",
                                            "request",  "text_input",    "custom_id"};

    for (size_t i = 0; i < sizeof(text_keys) / sizeof(*text_keys); i++)
        if (value_under(row, text_keys[i]).value)
            return ROW_FAIL(text,
                            "the row has %s in place of input_length, which needs a tokenizer: "
                            "convert the file with python -m kvshm.convert FILE --model MODEL",
                            text_keys[i]);
    return ROW_FAIL(text, "the row has no prompt length, such as input_length or input_tokens");
}

static enum kvshm_status read_counts(struct request_rows *rows, json_object *row,
                                     const struct id_lists *lists, struct id_counts *counts)
{
    const struct keyed_value none = {0};
    struct keyed_value input = field_of(row, FIELD_INPUT_LENGTH);
    struct keyed_value output = field_of(row, FIELD_OUTPUT_LENGTH);

    *counts = (struct id_counts){.n_ids = count_items(lists->prompt),
                                 .n_output_ids = count_items(lists->output),
                                 .has_output_ids = lists->output.value};
    if (!input.value && !lists->are_tokens)
        return fail_without_length(rows->text, row);
    if (read_length(rows->text, input, value_under(row, "input_tokens"),
                    lists->are_tokens ? lists->prompt : none, &counts->input_tokens) ||
        read_length(rows->text, output, value_under(row, "output_tokens"),
                    lists->are_tokens ? lists->output : none, &counts->output_tokens))
        return KVSHM_INVALID;
    rows->n_without_output += counts->input_tokens && !output.value && !counts->output_tokens;
    return KVSHM_OK;
}

static enum kvshm_status add_ids(struct request_rows *rows, struct keyed_value list)
{
    for (size_t i = 0, n = count_items(list); i < n; i++) {
        json_object *value = json_object_array_get_idx(list.value, i);

        if (!value_is_number(value) && !json_object_is_type(value, json_type_string))
            return ROW_FAIL(rows->text, "%s[%zu] is %.40s, neither a number nor a text", list.key,
                            i, value_shown(value));
        if (trace_add_id(rows->trace, value_as_id(value), rows->text->error))
            return KVSHM_NO_MEMORY;
    }
    return KVSHM_OK;
}

static enum kvshm_status read_ids(struct request_rows *rows, const struct id_lists *lists,
                                  const struct id_counts *counts, struct trace_request *request)
{
    uint32_t given = rows->id_size.given;

    if (lists->are_tokens && given > 1)
        return ROW_FAIL(rows->text, "%s are single tokens, not ids of %u tokens", lists->prompt.key,
                        given);

    enum kvshm_status status = id_size_add_row(&rows->id_size, rows->text, counts);
    if (!status)
        status = add_ids(rows, lists->prompt);
    /* After hash_ids that stop short, the output's ids would land in the wrong place. */
    if (!status && (!given || counts->n_ids == counts->input_tokens / given))
        status = add_ids(rows, lists->output);
    request->ids_cover_answer = counts->has_output_ids;
    rows->has_output_ids |= counts->has_output_ids && !lists->are_tokens;
    rows->has_whole_prompts |= lists->are_tokens;
    return status;
}

static void note_unknown_list(struct request_rows *rows, json_object *row)
{
    json_object_iter item;

    json_object_object_foreachC(row, item)
    {
        if (!*rows->unknown_list && json_object_is_type(item.val, json_type_array) &&
            json_object_array_length(item.val))
            snprintf(rows->unknown_list, sizeof(rows->unknown_list), "%s", item.key);
    }
}

/* Bailian's and BurstGPT's traces are known by their keys. Both have seconds and whole prompts. */
static void note_format(struct request_rows *rows, json_object *row)
{
    const char *length_key = field_of(row, FIELD_INPUT_LENGTH).key;

    if (field_of(row, FIELD_PARENT_CHAT).value || strcmp(length_key, "Request tokens") == 0) {
        rows->arrivals.format_unit_s = 1;
        rows->has_whole_prompts = true;
    }
    rows->arrivals.is_mooncake |=
        field_of(row, FIELD_IDS).value || value_under(row, "input_length").value;
}

static bool is_name(json_object *value)
{
    return value &&
           (!json_object_is_type(value, json_type_string) || json_object_get_string_len(value));
}

/* A turn follows the last row with its session_id, or the row whose chat_id is its parent's. */
static enum kvshm_status read_session(struct request_rows *rows, json_object *row)
{
    json_object *name = field_of(row, FIELD_SESSION).value;
    json_object *follows = name;

    if (!is_name(name)) {
        name = field_of(row, FIELD_CHAT).value;
        follows = field_of(row, FIELD_PARENT_CHAT).value;
    }
    if (is_name(follows))
        sessions_link(&rows->sessions, rows->trace, value_as_id(follows));
    if (!is_name(name))
        return KVSHM_OK;
    return sessions_name(&rows->sessions, rows->trace, value_as_id(name), rows->text->error);
}

enum kvshm_status request_rows_add(struct request_rows *rows, json_object *row)
{
    struct trace *trace = rows->trace;
    struct id_lists lists;
    struct id_counts counts;

    if (find_lists(rows->text, row, &lists) || read_counts(rows, row, &lists, &counts))
        return KVSHM_INVALID;
    if (!counts.input_tokens) {
        rows->n_empty++;
        return KVSHM_OK;
    }
    if (trace_add_request(trace, counts.input_tokens, counts.output_tokens, rows->text->error))
        return KVSHM_NO_MEMORY;

    struct trace_request *request = &trace->requests[trace->n_requests - 1];
    if (arrivals_read(&rows->arrivals, rows->text, field_of(row, FIELD_TIMESTAMP), request) ||
        read_milliseconds(rows->text, field_of(row, FIELD_DELAY), &request->delay_s))
        return KVSHM_INVALID;
    note_format(rows, row);
    if (!trace->n_ids)
        note_unknown_list(rows, row);

    enum kvshm_status status = read_ids(rows, &lists, &counts, request);
    if (status)
        return status;
    return trace->recording ? recording_read_result(trace, rows->text, row)
                            : read_session(rows, row);
}
