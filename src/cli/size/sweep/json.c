/* SPDX-License-Identifier: Apache-2.0 */
/* Prints a study as one JSON object. What is unknown or was not asked for is null. */
#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/size/sweep/as_recorded.h"
#include "src/cli/size/sweep/report.h"

static json_object *percentiles_json(struct percentiles percentiles, bool is_known)
{
    const struct field fields[] = {{"p50", FIELD_REAL, .real = 1000 * percentiles.p50_s},
                                   {"p99", FIELD_REAL, .real = 1000 * percentiles.p99_s}};

    return is_known && percentiles.p99_s > 0 ? fields_to_json(fields, COUNT(fields)) : NULL;
}

static struct field bytes_field(const char *key, const struct choice *choice)
{
    return (struct field){key, choice->bytes || choice->amount == 0 ? FIELD_COUNT : FIELD_JSON,
                          .count = choice->bytes};
}

static struct field real_field(const char *key, double value, bool is_known)
{
    return (struct field){key, is_known ? FIELD_REAL : FIELD_JSON, .real = value};
}

static json_object *row_json(const struct study *study, const struct row *row)
{
    const struct outcome *outcome = &row->outcome;
    const double n_replicas = row->chosen[AXIS_REPLICAS]->amount;
    const struct field hits[] = {{"pool", .count = outcome->hit_tokens[KVSHM_TIER_POOL]},
                                 {"memory", .count = outcome->hit_tokens[KVSHM_TIER_MEMORY]},
                                 {"disk", .count = outcome->hit_tokens[KVSHM_TIER_DISK]}};
    const struct field fields[] = {
        {"blocks", .count = (uint64_t)row->chosen[AXIS_POOL]->amount},
        bytes_field("kv_bytes", row->chosen[AXIS_POOL]),
        bytes_field("store_memory_bytes", row->chosen[AXIS_MEMORY]),
        bytes_field("store_disk_bytes", row->chosen[AXIS_DISK]),
        {"replicas", .count = (uint64_t)n_replicas},
        real_field("rate", row->chosen[AXIS_RATE]->amount, study->is_timed),
        {"refused", .count = outcome->refused},
        {"hit_percent", FIELD_REAL,
         .real = percent(outcome_hit_tokens(outcome), outcome->prompt_tokens)},
        {"hit_tokens", FIELD_JSON, .json = fields_to_json(hits, COUNT(hits))},
        {"ttft_ms", FIELD_JSON, .json = percentiles_json(outcome->first_token, study->is_timed)},
        {"tbt_ms", FIELD_JSON, .json = percentiles_json(outcome->between_tokens, study->is_timed)},
        {"preemptions", .count = outcome->preemptions},
        {"saved_blocks", .count = outcome->saved_blocks},
        {"outruns_disk", FIELD_BOOL, .count = row_outruns_disk(study, row)},
        real_field("seconds", outcome->seconds, study->is_timed),
        real_field("busy_seconds", outcome->busy_s / n_replicas, study->is_timed),
        real_field("highest_rate", row->highest.met, row->highest.met > 0),
        real_field("missed_at_rate", row->highest.missed, row->highest.missed > 0),
    };

    return fields_to_json(fields, COUNT(fields));
}

static json_object *model_json(const struct study *study)
{
    const struct field fields[] = {
        {"type", FIELD_TEXT, .text = study->model->type},
        {"kv_type", FIELD_TEXT, .text = study->model->kv_type},
        {"ranks", .count = study->n_ranks},
        {"token_bytes", .count = study->model->token_bytes},
        {"state_bytes", .count = study->model->state_bytes},
        {"block_bytes", .count = study->block_bytes},
        {"groups", .count = study->base.pool.n_groups},
    };

    return fields_to_json(fields, COUNT(fields));
}

static json_object *fit_json(const struct fit *fit)
{
    const struct field fields[] = {{"steps", .count = fit->n_steps},
                                   {"outliers", .count = fit->n_outliers},
                                   {"error_percent", FIELD_REAL, .real = 100 * fit->error}};

    return fields_to_json(fields, COUNT(fields));
}

static json_object *recorded_json(const struct recording *recording)
{
    const struct as_recorded recorded = as_recorded(recording);
    const struct field fields[] = {
        {"hit_percent", FIELD_REAL, .real = percent(recorded.hit_tokens, recorded.prompt_tokens)},
        {"ttft_ms", FIELD_JSON, .json = percentiles_json(recorded.first_token, true)},
    };

    return fields_to_json(fields, COUNT(fields));
}

void print_study_json(const struct study *study)
{
    const struct trace *trace = study->base.trace;
    const struct step_cost_text cost = step_cost_format(&study->base.cost);
    json_object *runs = must_exist(json_object_new_array());

    for (const struct row *row = study->rows; row < study->rows + study->n_rows; row++)
        json_object_array_add(runs, row_json(study, row));

    const struct field fields[] = {
        {"requests", .count = trace->n_requests},
        {"prompt_tokens", .count = study->rows->outcome.prompt_tokens},
        {"block_tokens", .count = study_block_tokens(study)},
        {"max_len", .count = study->max_len},
        {"model", FIELD_JSON, .json = study->model ? model_json(study) : NULL},
        {"step_cost", study->is_timed ? FIELD_TEXT : FIELD_JSON, .text = cost.text},
        {"fit", FIELD_JSON, .json = study->fit.n_steps ? fit_json(&study->fit) : NULL},
        {"recorded", FIELD_JSON, .json = trace->recording ? recorded_json(trace->recording) : NULL},
        {"runs", FIELD_JSON, .json = runs},
    };
    print_json(fields, COUNT(fields));
}
