/* SPDX-License-Identifier: Apache-2.0 */
/* Lists the record types of a dump, and the fields of each in the order of the file. */
#include "src/inspect/dump_format.h"

#include "src/base/arith.h"

/* Describe a member of RECORD, which each table below defines as its struct. */
#define FIELD(member)                                                                                                                                                                                     \
    {                                                                                                                                                                                                     \
        _Generic(((RECORD *)0)->member, uint32_t: KVS_FIELD_U32, int32_t: KVS_FIELD_U32, uint64_t: KVS_FIELD_U64, const char *: KVS_FIELD_TEXT, const int32_t *: KVS_FIELD_IDS), offsetof(RECORD, member) \
    }

#define RECORD struct kvshm_report
static const struct kvs_dump_field report_fields[] = {
    FIELD(name),
    FIELD(version),
    FIELD(trouble),
    FIELD(eviction),
    FIELD(time_ms),
    FIELD(shm_bytes),
    FIELD(format),
    FIELD(flags),
    FIELD(health),
    FIELD(leader_pid),
    FIELD(leader_is_alive),
    FIELD(leader_restarts),
    FIELD(stall_ms),
    FIELD(recovery_ms),
    FIELD(published),
    FIELD(committed),
    FIELD(epoch),
    FIELD(evictions),
    FIELD(admissions),
    FIELD(prompt_tokens),
    FIELD(hit_tokens),
    FIELD(readmissions),
    FIELD(loaded_tokens),
    FIELD(saved_blocks),
    FIELD(pauses),
    FIELD(active_blocks),
    FIELD(cached_blocks),
    FIELD(empty_blocks),
    FIELD(min_free_blocks),
    FIELD(host_blocks),
    FIELD(used_rows),
    FIELD(open_transfers),
    FIELD(warning),
    FIELD(node),
    FIELD(is_relayed),
    FIELD(pinned_blocks),
    FIELD(model_id),
    FIELD(awaited),
    FIELD(is_ready),
    FIELD(culprit),
    FIELD(generated_tokens),
    FIELD(preemptions),
    FIELD(waiting_seqs),
    FIELD(waiting_tokens),
    FIELD(step_time.sum_ns),
    FIELD(first_token_time.sum_ns),
    FIELD(store_name),
    FIELD(store_trouble),
    FIELD(dropped_saves),
    FIELD(fetches),
    FIELD(late_fetches),
};
#undef RECORD

#define RECORD struct kvshm_pool_info
static const struct kvs_dump_field pool_fields[] = {
    FIELD(n_blocks),        FIELD(n_groups),        FIELD(max_seqs),    FIELD(max_seq_tokens),
    FIELD(max_step_tokens), FIELD(steps_in_flight), FIELD(hash_tokens), FIELD(align_tokens),
    FIELD(draft_tokens),    FIELD(peek_tokens),     FIELD(n_stages),    FIELD(checkpoint_margin),
};
#undef RECORD

#define RECORD struct kvshm_rank_report
static const struct kvs_dump_field rank_fields[] = {
    FIELD(phase),        FIELD(failure),   FIELD(step),     FIELD(done),     FIELD(failed_step),
    FIELD(age_ms),       FIELD(pid),       FIELD(is_alive), FIELD(restarts), FIELD(gpu_node),
    FIELD(staging_node), FIELD(tier_node), FIELD(cpus),     FIELD(warning),  FIELD(host),
};
#undef RECORD

#define RECORD struct kvshm_group_report
static const struct kvs_dump_field group_fields[] = {
    FIELD(kind), FIELD(flags), FIELD(span_tokens), FIELD(block_tokens), FIELD(row_width),
};
#undef RECORD

#define RECORD struct kvshm_row_report
static const struct kvs_dump_field row_fields[] = {
    FIELD(request_id), FIELD(step),          FIELD(row),        FIELD(group),
    FIELD(state),      FIELD(prompt_tokens), FIELD(hit_tokens), FIELD(blocks),
};
#undef RECORD

#define RECORD struct kvshm_block_report
static const struct kvs_dump_field block_fields[] = {
    FIELD(written_step), FIELD(released_at), FIELD(holds),
    FIELD(pins),         FIELD(group),       FIELD(has_key),
};
#undef RECORD

#define RECORD struct kvshm_finding
static const struct kvs_dump_field finding_fields[] = {FIELD(invariant), FIELD(text)};
#undef RECORD

#define RECORD struct kvshm_map_cell
static const struct kvs_dump_field cell_fields[] = {FIELD(active), FIELD(cached), FIELD(empty)};
#undef RECORD

#define RECORD struct kvshm_bucket
static const struct kvs_dump_field bucket_fields[] = {FIELD(bound_ns), FIELD(count)};
#undef RECORD

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument is part of a member's name */
#define TIER_FIELDS(tier)                                                                          \
    FIELD(tier.capacity_bytes), FIELD(tier.used_bytes), FIELD(tier.objects),                       \
        FIELD(tier.evictions), FIELD(tier.writes), FIELD(tier.reads), FIELD(tier.dropped_writes),  \
        FIELD(tier.corrupt_objects), FIELD(tier.errors)
/* NOLINTEND(bugprone-macro-parentheses) */

#define RECORD struct kvshm_store_report
static const struct kvs_dump_field store_fields[] = {
    FIELD(name),         FIELD(memory_dir),   FIELD(disk_dir),         FIELD(warning),
    FIELD(is_serving),   FIELD(server_pid),   FIELD(server_starts),    FIELD(n_clients),
    FIELD(has_remote),   FIELD(remote_is_up), FIELD(reserved_objects), FIELD(queued_objects),
    TIER_FIELDS(memory), TIER_FIELDS(disk),   TIER_FIELDS(remote),
};
#undef RECORD

static const struct kvs_dump_field request_name_fields[] = {{KVS_FIELD_TEXT, 0}};

#define TYPE(name, n_required, record, most)                                                       \
    {                                                                                              \
#name, name##_fields, KVS_COUNT(name##_fields), n_required, sizeof(record), most           \
    }

const struct kvs_dump_type kvs_dump_types[KVS_DUMP_TYPES] = {
    TYPE(report, 36, struct kvshm_report, 1),
    TYPE(pool, 10, struct kvshm_pool_info, 1),
    TYPE(rank, 15, struct kvshm_rank_report, KVSHM_MAX_RANKS),
    TYPE(group, 5, struct kvshm_group_report, KVSHM_MAX_GROUPS),
    TYPE(row, 8, struct kvshm_row_report, KVSHM_MAX_SEQS *KVSHM_MAX_GROUPS),
    TYPE(block, 6, struct kvshm_block_report, KVSHM_MAX_BLOCKS),
    TYPE(finding, 2, struct kvshm_finding, 1 << 16),
    TYPE(cell, 3, struct kvshm_map_cell, 1 << 16),
    TYPE(bucket, 2, struct kvshm_bucket, 1 << 10),
    TYPE(bucket, 2, struct kvshm_bucket, 1 << 10),
    TYPE(store, 39, struct kvshm_store_report, 1),
    TYPE(request_name, 1, const char *, KVSHM_MAX_SEQS *KVSHM_MAX_GROUPS),
};

struct kvs_dump_array kvs_dump_get(const struct kvshm_report *report, unsigned type)
{
    const struct kvs_dump_array arrays[KVS_DUMP_TYPES] = {
        {(void *)report, 1},
        {report->pool, report->pool != NULL},
        {report->ranks, report->n_ranks},
        {report->groups, report->n_groups},
        {report->rows, report->n_rows},
        {report->blocks, report->n_blocks},
        {report->findings, report->n_findings},
        {report->map, report->n_cells},
        {report->step_time.buckets, report->step_time.n_buckets},
        {report->first_token_time.buckets, report->first_token_time.n_buckets},
        {report->store, report->store != NULL},
        {(void *)report->request_names, report->n_request_names},
    };

    return arrays[type];
}

void kvs_dump_set(struct kvshm_report *report, unsigned type, struct kvs_dump_array array)
{
    switch (type) {
    case KVS_DUMP_POOL:
        report->pool = array.n ? array.records : NULL;
        break;
    case KVS_DUMP_RANK:
        report->ranks = array.records;
        report->n_ranks = array.n;
        break;
    case KVS_DUMP_GROUP:
        report->groups = array.records;
        report->n_groups = array.n;
        break;
    case KVS_DUMP_ROW:
        report->rows = array.records;
        report->n_rows = array.n;
        break;
    case KVS_DUMP_BLOCK:
        report->blocks = array.records;
        report->n_blocks = array.n;
        break;
    case KVS_DUMP_FINDING:
        report->findings = array.records;
        report->n_findings = array.n;
        break;
    case KVS_DUMP_STEP_BUCKET:
        report->step_time.buckets = array.records;
        report->step_time.n_buckets = array.n;
        break;
    case KVS_DUMP_FIRST_TOKEN_BUCKET:
        report->first_token_time.buckets = array.records;
        report->first_token_time.n_buckets = array.n;
        break;
    case KVS_DUMP_STORE:
        report->store = array.n ? array.records : NULL;
        break;
    case KVS_DUMP_REQUEST_NAME:
        report->request_names = (const char **)array.records;
        report->n_request_names = array.n;
        break;
    default:
        report->map = array.records;
        report->n_cells = array.n;
    }
}
