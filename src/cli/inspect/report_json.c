/* SPDX-License-Identifier: Apache-2.0 */
/* Converts the parts of a report to JSON objects. */
#include "src/cli/inspect/report_json.h"

#include <json.h>

#include "src/cli/common/json_output.h"
#include "src/cli/common/store_json.h"
#include "src/cli/inspect/histogram.h"
#include "src/cli/inspect/report.h"

#define OBJECT(...)                                                                                \
    fields_to_json((const struct field[]){__VA_ARGS__},                                            \
                   sizeof((const struct field[]){__VA_ARGS__}) / sizeof(struct field))

static struct field node_field(const char *key, uint32_t node)
{
    return (struct field){key, node == KVSHM_NO_NODE ? FIELD_JSON : FIELD_COUNT, .count = node};
}

static json_object *ranks_to_json(const struct kvshm_report *report)
{
    json_object *ranks = json_object_new_array();

    for (const struct kvshm_rank_report *r = report->ranks; r < report->ranks + report->n_ranks;
         r++)
        json_object_array_add(
            ranks,
            OBJECT({"rank", .count = (uint64_t)(r - report->ranks)}, {"pid", .count = r->pid},
                   {"alive", FIELD_BOOL, .count = r->is_alive}, {"step", .count = r->step},
                   {"done", .count = r->done}, {"phase", FIELD_TEXT, .text = r->phase},
                   {"age_ms", .count = r->age_ms}, {"restarts", .count = r->restarts},
                   {"failed_step", .count = r->failed_step},
                   {"failure", FIELD_TEXT, .text = r->failure},
                   {"host", FIELD_TEXT, .text = r->host}, {"cpus", FIELD_TEXT, .text = r->cpus},
                   node_field("gpu_node", r->gpu_node), node_field("staging_node", r->staging_node),
                   node_field("tier_node", r->tier_node),
                   {"warning", FIELD_TEXT, .text = r->warning}));
    return ranks;
}

static json_object *pool_to_json(const struct kvshm_report *report)
{
    const struct kvshm_pool_info *pool = report->pool;

    if (!pool)
        return NULL;

    json_object *groups = json_object_new_array();
    for (const struct kvshm_group_report *g = report->groups; g < report->groups + report->n_groups;
         g++)
        json_object_array_add(
            groups,
            OBJECT({"kind", FIELD_TEXT, .text = g->kind}, {"span_tokens", .count = g->span_tokens},
                   {"block_tokens", .count = g->block_tokens}, {"row_width", .count = g->row_width},
                   {"compact", FIELD_BOOL, .count = g->flags & KVSHM_GROUP_COMPACT}));
    return OBJECT(
        {"eviction", FIELD_TEXT, .text = report->eviction}, {"max_seqs", .count = pool->max_seqs},
        {"max_seq_tokens", .count = pool->max_seq_tokens},
        {"max_step_tokens", .count = pool->max_step_tokens},
        {"steps_in_flight", .count = pool->steps_in_flight},
        {"n_stages", .count = pool->n_stages ? pool->n_stages : 1}, /* an older dump has none */
        {"hash_tokens", .count = pool->hash_tokens}, {"draft_tokens", .count = pool->draft_tokens},
        {"host_blocks", .count = report->host_blocks}, {"groups", FIELD_JSON, .json = groups});
}

static json_object *histogram_to_json(const struct kvshm_histogram *histogram)
{
    if (!histogram->n_buckets)
        return NULL;

    json_object *buckets = json_object_new_array();
    for (const struct kvshm_bucket *b = histogram->buckets;
         b < histogram->buckets + histogram->n_buckets; b++)
        if (b->count)
            json_object_array_add(
                buckets, OBJECT({"bound_ns", b->bound_ns == UINT64_MAX ? FIELD_JSON : FIELD_COUNT,
                                 .count = b->bound_ns},
                                {"count", .count = b->count}));
    return OBJECT({"count", .count = histogram_count(histogram, NULL)},
                  {"sum_ns", .count = histogram->sum_ns}, {"buckets", FIELD_JSON, .json = buckets});
}

json_object *report_to_json(const struct kvshm_report *report)
{
    json_object *leader = OBJECT({"pid", .count = report->leader_pid},
                                 {"alive", FIELD_BOOL, .count = report->leader_is_alive},
                                 {"restarts", .count = report->leader_restarts});
    json_object *blocks = OBJECT(
        {"total", .count = report->pool ? report->pool->n_blocks - 1 : 0},
        {"active", .count = report->active_blocks}, {"cached", .count = report->cached_blocks},
        {"empty", .count = report->empty_blocks}, {"pinned", .count = report->pinned_blocks},
        {"min_free", .count = report->min_free_blocks});

    return OBJECT(
        {"name", FIELD_TEXT, .text = report->name}, {"format", .count = report->format},
        {"version", FIELD_TEXT, .text = report->version}, {"time_ms", .count = report->time_ms},
        {"state", FIELD_TEXT, .text = report_state(report)},
        {"ready", FIELD_BOOL, .count = report->is_ready},
        {"trouble", FIELD_TEXT, .text = report->trouble}, {"step", .count = report->published},
        {"committed", .count = report->committed}, {"leader", FIELD_JSON, .json = leader},
        {"ranks", FIELD_JSON, .json = ranks_to_json(report)},
        {"blocks", FIELD_JSON, .json = blocks}, {"pool", FIELD_JSON, .json = pool_to_json(report)},
        {"shm_bytes", .count = report->shm_bytes}, {"stall_ms", .count = report->stall_ms},
        {"recovery_ms", .count = report->recovery_ms},
        {"model_id", FIELD_TEXT, .text = report->model_id}, {"epoch", .count = report->epoch},
        {"used_rows", .count = report->used_rows}, {"admissions", .count = report->admissions},
        {"readmissions", .count = report->readmissions},
        {"prompt_tokens", .count = report->prompt_tokens},
        {"hit_tokens", .count = report->hit_tokens}, {"evictions", .count = report->evictions},
        {"loaded_tokens", .count = report->loaded_tokens},
        {"saved_blocks", .count = report->saved_blocks},
        {"open_transfers", .count = report->open_transfers}, {"pauses", .count = report->pauses},
        node_field("node", report->node), {"warning", FIELD_TEXT, .text = report->warning},
        {"relayed", FIELD_BOOL, .count = report->is_relayed},
        {"generated_tokens", .count = report->generated_tokens},
        {"preemptions", .count = report->preemptions},
        {"waiting_seqs", .count = report->waiting_seqs},
        {"waiting_tokens", .count = report->waiting_tokens},
        {"step_time", FIELD_JSON, .json = histogram_to_json(&report->step_time)},
        {"first_token_time", FIELD_JSON, .json = histogram_to_json(&report->first_token_time)},
        {"store_name", FIELD_TEXT, .text = report->store_name},
        {"store_trouble", FIELD_TEXT, .text = report->store_trouble},
        {"dropped_saves", .count = report->dropped_saves}, {"fetches", .count = report->fetches},
        {"late_fetches", .count = report->late_fetches},
        {"store", FIELD_JSON, .json = report->store ? store_to_json(report->store) : NULL});
}

static struct field name_field(const struct kvshm_report *report,
                               const struct kvshm_row_report *row)
{
    return (struct field){"request_name", FIELD_TEXT, .text = row_name(report, row)};
}

json_object *rows_to_json(const struct kvshm_report *report, const char *request)
{
    json_object *seqs = json_object_new_array();
    json_object *rows = NULL;

    for (const struct kvshm_row_report *row = report->rows; row < report->rows + report->n_rows;
         row++) {
        if (!row_is_of(report, row, request))
            continue;
        if (!rows || row[-1].row != row->row) {
            rows = json_object_new_array();
            json_object_array_add(seqs, OBJECT({"request_id", .count = row->request_id},
                                               name_field(report, row), {"row", .count = row->row},
                                               {"state", FIELD_TEXT, .text = row_state(row)},
                                               {"step", .count = row->step},
                                               {"prompt_tokens", .count = row->prompt_tokens},
                                               {"hit_tokens", .count = row->hit_tokens},
                                               {"blocks", FIELD_JSON, .json = rows}));
        }

        json_object *ids = json_object_new_array();
        for (uint32_t cell = 0; cell < row->n_blocks; cell++)
            json_object_array_add(ids, json_object_new_int(row->blocks[cell]));
        json_object_array_put_idx(rows, row->group, ids);
    }
    return seqs;
}

json_object *findings_to_json(const struct kvshm_report *report)
{
    json_object *findings = json_object_new_array();

    for (const struct kvshm_finding *f = report->findings;
         f < report->findings + report->n_findings; f++)
        json_object_array_add(findings, OBJECT({"invariant", FIELD_TEXT, .text = f->invariant},
                                               {"text", FIELD_TEXT, .text = f->text}));
    return findings;
}

json_object *block_to_json(const struct kvshm_report *report, uint32_t id)
{
    const struct kvshm_block_report *block = &report->blocks[id];
    json_object *holders = json_object_new_array();

    for (const struct kvshm_row_report *row = report->rows; row < report->rows + report->n_rows;
         row++)
        for (uint32_t cell = 0; cell < row->n_blocks; cell++)
            if (row_has_block(report, row, cell, id))
                json_object_array_add(
                    holders, OBJECT({"request_id", .count = row->request_id},
                                    name_field(report, row), {"row", .count = row->row},
                                    {"group", .count = row->group}, {"cell", .count = cell}));
    return OBJECT({"id", .count = id}, {"state", FIELD_TEXT, .text = block_state(block)},
                  {"has_key", FIELD_BOOL, .count = block->has_key},
                  {"group", .count = block->group}, {"written_step", .count = block->written_step},
                  {"released_at", .count = block->released_at}, {"holds", .count = block->holds},
                  {"pins", .count = block->pins}, {"holders", FIELD_JSON, .json = holders});
}
