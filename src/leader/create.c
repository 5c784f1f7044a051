/* SPDX-License-Identifier: Apache-2.0 */
/* A group's start: its creation, the wait for its ranks, and the reservation of its pool. */
#include <stdlib.h>

#include "shm/segment_leader.h"
#include "src/base/clock.h"
#include "src/base/opts.h"
#include "src/leader/peers/ranks.h"
#include "src/leader/spec.h"

/* Everything that a step needs in private memory, so that none allocates. */
static uint64_t carve_arrays(struct kvshm_leader *leader, const struct kvs_pool_spec *spec)
{
    const struct kvs_shape *shape = &spec->shape;
    struct kvs_arena arena = {.base = leader->arrays};
    uint32_t n_rows = shape->pool.max_seqs;
    uint32_t n_copies = kvs_shape_max_copies(shape);

    for (uint32_t i = 0; i <= leader->segment.params.steps_in_flight; i++) {
        struct kvs_batch *batch = &leader->batches[i];

        batch->entries = kvs_arena_take(&arena, n_rows, sizeof(*batch->entries));
        batch->seqs = kvs_arena_take(&arena, n_rows, sizeof(*batch->seqs));
        batch->ops.copies = kvs_arena_take(&arena, n_copies, sizeof(struct kvshm_copy));
        batch->ops.pinned = kvs_arena_take(&arena, n_copies, sizeof(int32_t));
        batch->ops.clears = kvs_arena_take(&arena, shape->max_clears, sizeof(int32_t));
        batch->transfers =
            kvs_arena_take(&arena, kvs_shape_max_transfers(shape), sizeof(*batch->transfers));
        batch->moves = kvs_arena_take(&arena, shape->max_moves, sizeof(*batch->moves));
    }
    leader->free_rows = kvs_arena_take(&arena, n_rows, sizeof(*leader->free_rows));
    leader->released = kvs_arena_take(&arena, n_rows, sizeof(*leader->released));
    leader->event_writer.entry_of =
        kvs_arena_take(&arena, shape->events.n_entries, sizeof(uint32_t));
    leader->event_writer.free_entries =
        kvs_arena_take(&arena, shape->events.n_entries, sizeof(uint32_t));
    kvs_tickets_carve(&leader->tickets, &arena, &spec->config);
    return arena.used;
}

static bool has_pool_in_segment(const struct kvshm_leader *leader)
{
    return atomic_load(&leader->segment.header->reserved);
}

static enum kvshm_status open_cache(struct kvshm_leader *leader, const struct kvs_pool_spec *spec)
{
    struct kvs_segment *segment = &leader->segment;
    bool is_there = has_pool_in_segment(leader);
    enum kvshm_status status =
        is_there ? kvs_segment_adopt_pool(segment, &spec->shape, spec->cache_bytes)
                 : kvs_segment_add_pool(segment, &spec->shape, spec->cache_bytes);
    KVS_CHANGING(leader);

    if (!status)
        status = kvs_cache_open(&leader->cache, &spec->config, segment->cache, kvs_random());
    if (!status)
        status = kvs_tickets_start(leader);
    if (!status && is_there)
        status = kvs_recover_rebuild(leader);
    else if (!status)
        kvs_cache_format(&leader->cache);
    return status;
}

static enum kvshm_status add_pool(struct kvshm_leader *leader, const struct kvs_pool_spec *spec)
{
    uint32_t n_rows = spec->config.n_rows;

    leader->arrays = calloc(1, carve_arrays(leader, spec));
    if (!leader->arrays)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %u rows", n_rows);
    carve_arrays(leader, spec);

    enum kvshm_status status = open_cache(leader, spec);
    if (status) {
        kvs_tickets_close(leader);
        kvs_cache_close(&leader->cache);
        free(leader->arrays);
        leader->arrays = NULL;
        leader->tickets = (struct kvs_tickets){0};
        return status;
    }

    while (n_rows--)
        leader->free_rows[leader->n_free_rows++] = n_rows;
    kvs_plan_open(leader);
    kvs_event_writer_start(leader);
    atomic_store_explicit(&leader->segment.header->reserved, 1, memory_order_release);
    kvs_ranks_wake(leader);
    kvs_recover_settle(leader);
    return KVSHM_OK;
}

enum kvshm_status kvshm_leader_create(const struct kvshm_leader_opts *opts,
                                      struct kvshm_leader **leader)
{
    struct kvs_group_spec spec;
    struct kvs_name name;

    if (!leader)
        return KVS_FAIL_NULL("leader");
    *leader = NULL;

    enum kvshm_status status = kvs_spec_read_group(&spec, opts);
    if (!status)
        status = kvs_name_choose(spec.opts.name, &name);
    if (status)
        return KVS_FAIL(status, "cannot create a group: %s", kvshm_last_error());

    struct kvshm_leader *made = calloc(1, sizeof(*made));
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "cannot create group \"%s\": out of memory", name.text);
    made->free_seq = KVS_NO_INDEX;
    made->spin_ns = kvs_spin_ns(spec.opts.spin_us, spec.params.n_ranks);
    made->stats.n_ranks = spec.params.n_ranks;
    made->stats.blamed_rank = -1;
    made->stats.warning = made->segment.placer.warning;
    made->stats.model_id = made->model.now.id;

    const struct kvs_segment_spec wanted = {
        .params = spec.params,
        .shape = spec.opts.pool ? &spec.pool.shape : NULL,
        .model_id = spec.opts.model_id,
        .numa = spec.opts.numa,
        .needed_bytes = spec.shm_bytes,
        .replaces = spec.opts.flags & KVSHM_LEADER_REPLACE,
    };
    status = kvs_segment_create(&made->segment, &name, &wanted);
    if (!status)
        made->requests = kvs_segment_requests(&made->segment);
    if (!status && atomic_load(&made->segment.header->magic))
        kvs_recover_adopt(made);
    if (!status)
        kvs_leader_start_model(made, spec.opts.model_id);
    if (!status && spec.opts.pool)
        status = add_pool(made, &spec.pool);
    if (status) {
        kvs_segment_close(&made->segment);
        free(made);
        return KVS_FAIL(status, "cannot create group \"%s\": %s", name.text, kvshm_last_error());
    }
    kvs_segment_announce(&made->segment);
    *leader = made;
    return KVSHM_OK;
}

enum kvshm_status kvshm_leader_wait_ranks(struct kvshm_leader *leader, uint32_t timeout_ms)
{
    if (!leader)
        return KVS_FAIL_NULL("leader");

    const struct kvs_goal goal = {KVS_GOAL_REPORTED, .end_rank = leader->segment.params.n_ranks};
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    enum kvshm_status status;
    do {
        status = kvs_recover(leader, deadline_ns);
        if (!status)
            status = kvs_ranks_wait(leader, &goal, deadline_ns);
    } while (status == KVSHM_PEER_DEAD && leader->segment.params.recovery_ms);
    if (!status)
        status = kvs_leader_agree_on_model(leader);
    if (!status && leader->plan)
        status = kvs_ranks_check_capacity(leader, leader->cache.config.n_blocks);
    if (!status)
        atomic_fetch_add(&leader->segment.header->n_rank_waits, 1);
    kvs_mail_erase(leader);
    return status;
}

static enum kvshm_status reserve(struct kvshm_leader *leader, const struct kvshm_pool_opts *opts)
{
    const struct kvs_params *params = &leader->segment.params;
    struct kvshm_pool_opts own;
    struct kvs_pool_spec spec;
    uint32_t n_reported;
    uint32_t least = kvs_ranks_capacity(leader, &n_reported);
    enum kvshm_status status = kvs_opts_copy(&own, sizeof(own), opts, "kvshm_pool_opts");

    if (status)
        return status;
    if (leader->plan)
        return KVS_FAIL(KVSHM_INVALID, "it has one already");
    if (has_pool_in_segment(leader)) { /* whatever a new rank has reported */
        least = kvs_min(leader->segment.header->shape.pool.n_blocks, KVSHM_MAX_BLOCKS);
        n_reported = params->n_ranks;
    }
    if (!own.n_blocks && (n_reported < params->n_ranks || least == KVS_UNLIMITED))
        return KVS_FAIL(KVSHM_INVALID,
                        "n_blocks is 0, which needs a report from every rank and a limit from "
                        "one; %u of %u ranks have reported",
                        n_reported, params->n_ranks);

    /* A rank with room for the null block alone is named here, before it makes n_blocks 1. */
    status = kvs_ranks_check_capacity(leader, kvs_max(own.n_blocks, 2));
    if (!status)
        status = kvs_spec_read_pool(&spec, opts, params, kvs_min(least, KVSHM_MAX_BLOCKS));
    return status ? status : add_pool(leader, &spec);
}

enum kvshm_status kvshm_leader_reserve(struct kvshm_leader *leader,
                                       const struct kvshm_pool_opts *opts)
{
    if (!leader)
        return KVS_FAIL_NULL("leader");

    enum kvshm_status status = reserve(leader, opts);
    if (status)
        kvs_set_error("cannot reserve the pool of group \"%s\": %s", leader->segment.name.text,
                      kvshm_last_error());
    return status;
}

const char *kvshm_leader_name(const struct kvshm_leader *leader)
{
    return leader ? leader->segment.name.text : NULL;
}

const struct kvshm_pool_info *kvshm_leader_pool(const struct kvshm_leader *leader)
{
    return kvs_leader_check(leader) ? NULL : &leader->segment.shape.pool;
}

const struct kvshm_stats *kvshm_leader_stats(struct kvshm_leader *leader)
{
    if (!leader)
        return NULL;

    const struct kvs_header *header = leader->segment.header;
    struct kvshm_stats *stats = &leader->stats;
    stats->epoch = leader->model.now.epoch;
    /* An idle leader may make no other call. */
    kvs_mail_erase(leader);
    if (leader->cache.pool.retention)
        kvs_leader_expire_retention(leader);
    if (leader->plan) {
        const struct kvs_pool_counters *counters = leader->cache.pool.counters;
        uint32_t n_free = kvs_pool_free_blocks(&leader->cache.pool);

        stats->published = leader->published;
        stats->committed = leader->committed;
        stats->evictions = counters->evictions;
        stats->active_blocks = leader->cache.pool.n_blocks - 1 - n_free;
        stats->pinned_blocks = counters->pinned;
        stats->empty_blocks = kvs_pool_empty_blocks(&leader->cache.pool);
        stats->cached_blocks = n_free - stats->empty_blocks;
        stats->open_transfers = kvs_tickets_count(&leader->tickets);
        stats->loaded_tokens =
            atomic_load_explicit(&header->totals.loaded_tokens, memory_order_relaxed);
        stats->saved_blocks =
            atomic_load_explicit(&header->totals.saved_blocks, memory_order_relaxed);
        stats->min_free_blocks = counters->min_free;
        stats->used_rows = leader->cache.config.n_rows - leader->n_free_rows;
    }
    return stats;
}
