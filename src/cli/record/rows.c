/* SPDX-License-Identifier: Apache-2.0 */
/* Turns records into JSON. */
#include "src/cli/record/rows.h"

#include "src/cli/common/cache_group.h"
#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/simulate/step_cost.h"

static json_object *engine_json(const struct kvshm_recorder_info *info)
{
    json_object *groups = must_exist(json_object_new_array());

    for (uint32_t g = 0; g < info->pool->n_groups; g++)
        json_object_array_add(
            groups, must_exist(json_object_new_string(cache_group_format(&info->groups[g]).text)));

    const struct field fields[] = {
        {"ranks", .count = info->n_ranks},
        {"stages", .count = info->pool->n_stages},
        {"blocks", .count = info->pool->n_blocks},
        {"host_blocks", .count = info->host_blocks},
        {"max_seqs", .count = info->pool->max_seqs},
        {"max_seq_tokens", .count = info->pool->max_seq_tokens},
        {"max_step_tokens", .count = info->pool->max_step_tokens},
        {"steps_in_flight", .count = info->pool->steps_in_flight},
        {"draft_tokens", .count = info->pool->draft_tokens},
        {"eviction", FIELD_TEXT, .text = info->eviction},
        {"groups", FIELD_JSON, .json = groups},
    };
    return fields_to_json(fields, COUNT(fields));
}

void print_first_row(const struct kvshm_recorder_info *info)
{
    const struct field fields[] = {{"kvshm_trace", .count = 1},
                                   {"tokens_per_id", .count = info->pool->hash_tokens},
                                   {"engine", FIELD_JSON, .json = engine_json(info)}};

    print_json(fields, COUNT(fields));
}

void print_step_row(const struct kvshm_record *record)
{
    const struct recorded_step work = count_work(record->entries, record->n_entries);
    const struct field fields[] = {
        {"step_ms", FIELD_REAL, .real = (double)record->step_ns / 1e6},
        {"sequences", .count = work.n_seqs},
        {"tokens", .count = work.n_tokens},
        {"context_tokens", .count = work.context_tokens},
        {"pairs", .count = work.pairs},
    };

    print_json(fields, COUNT(fields));
}

static json_object *ids_json(const uint64_t *ids, uint32_t n_ids)
{
    json_object *array = must_exist(json_object_new_array());

    for (uint32_t i = 0; i < n_ids; i++)
        json_object_array_add(array, must_exist(json_object_new_uint64(ids[i])));
    return array;
}

void print_request_row(const struct kvshm_record *record, uint32_t hash_tokens)
{
    uint32_t n_whole = record->prompt_tokens / hash_tokens;
    uint32_t n_prompt = record->n_ids < n_whole ? record->n_ids : n_whole;
    const struct field fields[] = {
        {"timestamp", FIELD_REAL, .real = (double)record->arrival_ns / 1e6},
        {"input_length", .count = record->prompt_tokens},
        {"output_length", .count = record->output_tokens},
        {"hit_tokens", .count = record->hit_tokens},
        {"first_token_ms", record->first_token_ns ? FIELD_REAL : FIELD_JSON,
         .real = (double)record->first_token_ns / 1e6},
        {"hash_ids", FIELD_JSON, .json = ids_json(record->ids, n_prompt)},
        {"output_hash_ids", FIELD_JSON,
         .json = ids_json(record->ids + n_prompt, record->n_ids - n_prompt)},
    };

    print_json(fields, COUNT(fields));
}

void print_last_row(const struct kvshm_recorder_info *info)
{
    const struct field fields[] = {{"lost_requests", .count = info->lost_requests},
                                   {"lost_steps", .count = info->lost_steps}};

    print_json(fields, COUNT(fields));
}
