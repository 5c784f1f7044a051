/* SPDX-License-Identifier: Apache-2.0 */
/*
 * kvshm_inspector_report(): fills a report from a worker group's segment, or from a snapshot of its
 * cache. The segment may be changing or corrupt, so every index and length from it is bounded here.
 */
#include <string.h>

#include "shm/health.h"
#include "shm/liveness.h"
#include "shm/model.h"
#include "src/base/clock.h"
#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/cache/audit.h"
#include "src/inspect/collect_store.h"
#include "src/inspect/inspector.h"
#include "src/inspect/report.h"
#include "src/inspect/snapshot.h"

enum {
    MAP_CELLS = 4096,
    NODE_SAMPLES = 15,
    SAMPLES_PER_CELL = 8,
    HISTOGRAM_TRIES = 4,
    MAX_FINDINGS = 8 * (KVSHM_MAX_GROUPS + 2)
};

static const char *copy_text(struct kvshm_report *report, const char *text)
{
    return kvs_report_text(report, text, SIZE_MAX);
}

/* The NUMA node that most of the mapping is on, by a majority vote of NODE_SAMPLES pages. */
static uint32_t find_node(const struct kvs_mapping *mapping)
{
    uint32_t node = KVSHM_NO_NODE;
    uint32_t lead = 0;

    for (size_t i = 0; i < NODE_SAMPLES; i++) {
        uint32_t vote = kvs_node_of_page(mapping->start + mapping->bytes / NODE_SAMPLES * i);

        node = lead ? node : vote;
        lead = vote == node ? lead + 1 : lead - 1;
    }
    return node;
}

static void collect_members(struct kvshm_report *report, const struct kvshm_inspector *inspector)
{
    const struct kvs_segment *segment = kvs_inspector_segment(inspector);
    struct timespec now;
    uint64_t due_ns;
    int32_t culprit;
    struct kvs_model model;

    kvs_model_read(&segment->header->model, &model);
    report->model_id = copy_text(report, model.id);
    report->epoch = model.epoch;
    clock_gettime(CLOCK_REALTIME, &now);
    report->time_ms = (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / KVS_MS;
    report->name = copy_text(report, segment->name.text);
    report->version = copy_text(report, kvshm_version());
    report->health = kvs_inspector_check_health(inspector, &culprit, &due_ns);
    report->trouble = copy_text(report, report->health ? kvshm_last_error() : "");
    report->culprit = report->health && report->health != KVSHM_CLOSED ? culprit : KVSHM_NOBODY;
    report->is_ready = !report->health && !kvs_health_check_ready(segment);
    report->awaited =
        copy_text(report, report->health || report->is_ready ? "" : kvshm_last_error());
    report->eviction = copy_text(report, segment->cache ? segment->shape.eviction : "");
    report->shm_bytes = kvs_object_bytes(segment->fd) + kvs_object_bytes(segment->sync_fd);
    report->format = KVS_FORMAT;
    report->leader_pid = (uint32_t)atomic_load(&segment->header->leader_pid);
    report->leader_is_alive = kvs_liveness_is_held(segment->fd, KVS_LOCK_LEADER);
    report->leader_restarts = atomic_load(&segment->header->leader_restarts);
    report->stall_ms = segment->params.stall_ms;
    report->recovery_ms = segment->params.recovery_ms;
    report->warning = kvs_report_text(report, segment->header->warning, KVS_WARNING_BYTES);
    report->node = find_node(segment->cache ? &segment->pool : &segment->control);
    report->is_relayed = segment->header->is_relayed;
    report->committed = atomic_load(&segment->header->committed);
    report->published = atomic_load(&segment->header->published);

    uint32_t n_workers = kvs_params_workers(&segment->params);
    report->ranks = kvs_report_alloc(report, n_workers, sizeof(*report->ranks));
    for (uint32_t r = 0; report->ranks && r < n_workers; r++) {
        const struct kvs_rank *rank = kvs_segment_rank(segment, r);
        const struct kvs_activity activity = kvs_health_activity(rank);
        uint64_t failed_step = atomic_load(&rank->failed_step);

        report->ranks[report->n_ranks++] = (struct kvshm_rank_report){
            .phase = copy_text(report, activity.name),
            .failure = kvs_report_text(report, rank->failure, failed_step ? KVS_FAILURE_BYTES : 0),
            .step = atomic_load(&rank->step),
            .done = atomic_load(&rank->done),
            .failed_step = failed_step,
            .age_ms = activity.age_ns / KVS_MS,
            .pid = (uint32_t)atomic_load(&rank->pid),
            .is_alive = kvs_liveness_is_held(segment->sync_fd, r),
            .restarts = atomic_load(&rank->restarts),
            .gpu_node = atomic_load(&rank->gpu_node),
            .staging_node = atomic_load(&rank->staging_node),
            .tier_node = atomic_load(&rank->tier_node),
            .cpus = kvs_report_text(report, rank->cpus, sizeof(rank->cpus)),
            .warning = kvs_report_text(report, rank->warning, sizeof(rank->warning)),
            .host = kvs_report_text(report, rank->host, sizeof(rank->host)),
        };
    }
}

static void collect_shape(struct kvshm_report *report, const struct kvs_shape *shape)
{
    report->pool = kvs_report_alloc(report, 1, sizeof(*report->pool));
    report->groups = kvs_report_alloc(report, shape->pool.n_groups, sizeof(*report->groups));
    if (!report->pool || !report->groups)
        return;

    *report->pool = shape->pool;
    report->host_blocks = shape->host_blocks;
    for (const struct kvs_group_shape *g = shape->groups; g < shape->groups + shape->pool.n_groups;
         g++)
        report->groups[report->n_groups++] = (struct kvshm_group_report){
            copy_text(report, g->kind), g->flags, g->span_tokens,
            g->kernel_block_tokens * g->split * g->cp_ranks, g->row_width};
}

/*
 * The leader counts a time and then adds it to the sum. So if the sum holds still while the counts
 * are read, it lacks at most the one time that is being added.
 */
static void collect_histogram(struct kvshm_report *report, const struct kvs_histogram *live,
                              struct kvshm_histogram *copy)
{
    copy->buckets = kvs_report_alloc(report, KVS_HISTOGRAM_BUCKETS, sizeof(*copy->buckets));
    if (!copy->buckets)
        return;

    copy->n_buckets = KVS_HISTOGRAM_BUCKETS;
    for (int n_tries = 0; n_tries < HISTOGRAM_TRIES; n_tries++) {
        uint64_t room = UINT64_MAX; /* only a damaged segment has more */

        copy->sum_ns = atomic_load(&live->sum_ns);
        for (uint32_t i = 0; i < KVS_HISTOGRAM_BUCKETS; i++) {
            copy->buckets[i] = (struct kvshm_bucket){
                kvs_histogram_bound_ns(i), kvs_min64(atomic_load(&live->counts[i]), room)};
            room -= copy->buckets[i].count;
        }
        if (copy->sum_ns == atomic_load(&live->sum_ns))
            return;
    }
}

static void collect_counters(struct kvshm_report *report, const struct kvs_header *header,
                             const struct kvs_pool *pool)
{
    const struct kvs_totals *totals = &header->totals;
    struct kvs_pool_counters counters = *pool->counters;
    const struct kvs_pool counted = {.counters = &counters};
    uint32_t n_usable = pool->n_blocks - 1;
    uint32_t n_free = kvs_min(kvs_pool_free_blocks(&counted), n_usable);

    /* First, so that it is never above published. */
    report->committed = atomic_load(&header->committed);
    report->published = atomic_load(&header->published);
    report->evictions = counters.evictions;
    report->hit_tokens = atomic_load(&totals->hit_tokens);
    report->prompt_tokens = atomic_load(&totals->prompt_tokens);
    report->admissions = atomic_load(&totals->admissions);
    report->readmissions = atomic_load(&totals->readmissions);
    report->loaded_tokens = atomic_load(&totals->loaded_tokens);
    report->saved_blocks = atomic_load(&totals->saved_blocks);
    report->pauses = atomic_load(&totals->pauses);
    report->used_rows = atomic_load(&totals->used_rows);
    report->open_transfers = atomic_load(&totals->open_transfers);
    report->generated_tokens = atomic_load(&totals->generated_tokens);
    report->preemptions = atomic_load(&totals->preemptions);
    report->waiting_seqs = atomic_load(&totals->waiting_seqs);
    report->waiting_tokens = atomic_load(&totals->waiting_tokens);
    collect_histogram(report, &totals->step_time, &report->step_time);
    collect_histogram(report, &totals->first_token_time, &report->first_token_time);
    report->active_blocks = n_usable - n_free;
    report->empty_blocks = kvs_min(kvs_pool_empty_blocks(&counted), n_free);
    report->cached_blocks = n_free - report->empty_blocks;
    report->pinned_blocks = kvs_min(counters.pinned, report->active_blocks);
    report->min_free_blocks = kvs_min(counters.min_free, n_usable);
}

static bool can_be_hit(const struct kvs_pool *pool, uint32_t id)
{
    return kvs_block_has_key(&pool->blocks[id]) && !kvs_pool_is_stale(pool, id);
}

/* Split the pool into up to MAP_CELLS ranges, and count the states of some blocks of each. */
static void collect_map(struct kvshm_report *report, const struct kvs_pool *pool)
{
    uint64_t n_usable = pool->n_blocks - 1;
    uint32_t n_cells = kvs_min(pool->n_blocks - 1, MAP_CELLS);

    report->map = kvs_report_alloc(report, n_cells, sizeof(*report->map));
    for (; report->map && report->n_cells < n_cells; report->n_cells++) {
        struct kvshm_map_cell *cell = &report->map[report->n_cells];
        uint64_t first = 1 + report->n_cells * n_usable / n_cells;
        uint64_t end = 1 + (report->n_cells + 1) * n_usable / n_cells;

        for (uint64_t id = first; id < end;
             id += kvs_ceil_div((uint32_t)(end - first), SAMPLES_PER_CELL)) {
            if (pool->blocks[id].state & KVS_BLOCK_HELD)
                cell->active++;
            else
                ++*(can_be_hit(pool, (uint32_t)id) ? &cell->cached : &cell->empty);
        }
    }
}

static void collect_rows(struct kvshm_report *report, const struct kvs_cache *cache)
{
    const struct kvs_config *config = &cache->config;

    report->rows =
        kvs_report_alloc(report, (size_t)config->n_rows * config->n_groups, sizeof(*report->rows));
    for (uint32_t i = 0; report->rows && i < config->n_rows * config->n_groups; i++) {
        uint32_t row = i / config->n_groups;
        const struct kvs_table *table = &cache->tables[i % config->n_groups];
        const struct kvs_owner *owner = &cache->owners[row];
        uint32_t length = kvs_min(table->rows[row].length, table->width);

        if (owner->state == KVSHM_SEQ_WAITING && !length)
            continue;

        int32_t *blocks = kvs_report_alloc(report, length, sizeof(*blocks));
        if (!blocks)
            return;
        report->rows[report->n_rows++] = (struct kvshm_row_report){
            memcpy(blocks, kvs_table_row(table, row), length * sizeof(*blocks)),
            owner->request_id,
            owner->step,
            row,
            table->group,
            owner->state,
            owner->prompt_tokens,
            owner->hit_tokens,
            length};
    }
}

static void collect_request_names(struct kvshm_report *report, const struct kvs_cache *cache)
{
    const char **names = kvs_report_alloc(report, report->n_rows, sizeof(*names));

    report->request_names = names;
    for (uint32_t i = 0; names && i < report->n_rows; i++)
        names[report->n_request_names++] = kvs_report_text(
            report, cache->owner_names[report->rows[i].row].text, KVSHM_MAX_REQUEST_NAME);
}

static void collect_blocks(struct kvshm_report *report, const struct kvs_pool *pool)
{
    report->blocks = kvs_report_alloc(report, pool->n_blocks, sizeof(*report->blocks));
    for (uint32_t id = 0; report->blocks && id < pool->n_blocks; id++) {
        const struct kvs_block *block = &pool->blocks[id];
        const struct kvs_block *keyed = block;

        if (block->state == (block->state & KVS_BLOCK_HELD) + KVS_BLOCK_PARTIAL &&
            pool->n_partial_keys &&
            pool->first_partial_key[id] < pool->n_blocks + pool->n_partial_keys)
            keyed = &pool->blocks[pool->first_partial_key[id]];
        report->blocks[report->n_blocks++] =
            (struct kvshm_block_report){.released_at = block->released_at,
                                        .holds = block->refs,
                                        .pins = pool->pins[id],
                                        .has_key = can_be_hit(pool, id)};
        if (report->blocks[id].has_key) {
            report->blocks[id].written_step = keyed->written_step;
            report->blocks[id].group = keyed->group;
        }
    }
}

static void add_finding(void *context, const char *invariant)
{
    struct kvshm_report *report = context;

    if (report->n_findings < MAX_FINDINGS)
        report->findings[report->n_findings++] =
            (struct kvshm_finding){invariant, copy_text(report, kvshm_last_error())};
}

/* The ranks keep working after the snapshot, so compare their steps with the live header. */
static enum kvshm_status audit_steps(const struct kvshm_report *report,
                                     const struct kvs_segment *segment)
{
    if (report->published - report->committed > segment->params.steps_in_flight)
        return KVS_FAIL(KVSHM_CORRUPT,
                        "step %" PRIu64 " is published and step %" PRIu64
                        " committed, with room for %u in flight",
                        report->published, report->committed, segment->params.steps_in_flight);
    for (uint32_t r = 0; r < segment->params.n_ranks && r < report->n_ranks; r++)
        if (report->ranks[r].done > atomic_load(&segment->header->published))
            return KVS_FAIL(KVSHM_CORRUPT,
                            "rank %u claims to be done with step %" PRIu64
                            ", which was never published",
                            r, report->ranks[r].done);
    return KVSHM_OK;
}

static enum kvshm_status audit(struct kvshm_report *report, const struct kvs_snapshot *snapshot,
                               const struct kvs_segment *segment)
{
    report->findings = kvs_report_alloc(report, MAX_FINDINGS, sizeof(*report->findings));
    if (!report->findings)
        return kvs_report_status(report);
    if (audit_steps(report, segment))
        add_finding(report, "steps");

    enum kvshm_status status =
        kvs_cache_audit(&snapshot->cache, &(struct kvs_auditor){add_finding, report});
    if (report->n_findings && atomic_load(&snapshot->header.changes) % 2) {
        kvs_set_error(
            "the leader died in the middle of a call, which can explain the other findings");
        add_finding(report, "interrupted");
    }
    return status;
}

/* For KVSHM_REPORT_WHOLE: the rows, the blocks and the audit need a consistent snapshot. */
static enum kvshm_status collect_whole(struct kvshm_report *report,
                                       const struct kvshm_inspector *inspector,
                                       uint64_t deadline_ns)
{
    const struct kvs_segment *segment = kvs_inspector_segment(inspector);
    struct kvs_snapshot *snapshot;
    enum kvshm_status status =
        kvs_snapshot_take(segment, kvs_inspector_cache(inspector), deadline_ns, &snapshot);

    if (!status) {
        collect_members(report, inspector);
        collect_counters(report, &snapshot->header, &snapshot->cache.pool);
        collect_rows(report, &snapshot->cache);
        collect_request_names(report, &snapshot->cache);
        collect_blocks(report, &snapshot->cache.pool);
        status = audit(report, snapshot, segment);
    }
    kvs_snapshot_free(snapshot);
    return status;
}

static enum kvshm_status collect(struct kvshm_report *report, struct kvshm_inspector *inspector,
                                 uint64_t deadline_ns)
{
    const struct kvs_segment *segment = kvs_inspector_segment(inspector);
    enum kvshm_status status = kvs_inspector_map_pool(inspector);

    if (status)
        return status;
    if (segment->cache && (report->flags & KVSHM_REPORT_WHOLE)) {
        status = collect_whole(report, inspector, deadline_ns);
    } else {
        collect_members(report, inspector);
        if (segment->cache)
            collect_counters(report, segment->header, &kvs_inspector_cache(inspector)->pool);
    }
    if (segment->cache) {
        collect_shape(report, &segment->shape);
        kvs_collect_store(report, segment);
    }
    if (segment->cache && (report->flags & KVSHM_REPORT_MAP))
        collect_map(report, &kvs_inspector_cache(inspector)->pool);
    return status ? status : kvs_report_status(report);
}

enum kvshm_status kvshm_inspector_report(struct kvshm_inspector *inspector, uint32_t flags,
                                         uint32_t timeout_ms, const struct kvshm_report **report)
{
    if (!inspector || !report)
        return KVS_FAIL_NULL("inspector or report");
    *report = NULL;
    if (kvs_opts_flags(flags, KVSHM_REPORT_MAP | KVSHM_REPORT_WHOLE, "a report"))
        return KVSHM_INVALID;

    struct kvshm_report *made = kvs_report_create();
    enum kvshm_status status = kvs_report_status(made);
    if (!status) {
        made->flags = flags;
        status = collect(made, inspector, kvs_deadline_ns(timeout_ms));
    }
    if (status) {
        kvshm_report_free(made);
        return KVS_FAIL(status, "cannot inspect group \"%s\": %s",
                        kvs_inspector_segment(inspector)->name.text, kvshm_last_error());
    }
    *report = made;
    return KVSHM_OK;
}
