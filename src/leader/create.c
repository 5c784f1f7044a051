/* SPDX-License-Identifier: Apache-2.0 */
/* A worker group's start: its creation, the wait for its ranks, and the reservation of its pool. */
#include <stdlib.h>

#include "shm/segment_leader.h"
#include "src/base/clock.h"
#include "src/base/opts.h"
#include "src/leader/identity.h"
#include "src/leader/recover.h"
#include "src/leader/seq/records.h"
#include "src/leader/seq/rows.h"
#include "src/leader/spec.h"
#include "src/store/space.h"

/* Lay out all private memory that a step needs, so that no step allocates. Returns its size. */
static uint64_t carve_arrays(struct kvshm_leader *leader, const struct kvs_pool_spec *spec)
{
    struct kvs_arena arena = {.base = leader->arrays};

    kvs_steps_carve(&leader->steps, &arena, &spec->config);
    kvs_rows_carve(&leader->seqs.rows, &arena, spec->config.n_rows);
    kvs_timing_carve(&leader->seqs.timing, &arena, spec->config.n_rows,
                     spec->shape.pool.steps_in_flight);
    kvs_event_writer_carve(&leader->event_writer, &arena, &spec->shape.events);
    kvs_tickets_carve(&leader->tickets, &arena, &spec->config);
    kvs_store_link_carve(&leader->store, &arena, &spec->config);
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
    KVS_CHANGING(&leader->changes);

    if (!status)
        status = kvs_cache_open(&leader->cache, &spec->config, segment->cache, kvs_random());
    if (!status)
        kvs_tickets_start(&leader->tickets);
    if (!status)
        status = kvs_store_link_start(&leader->store, &leader->tickets, &leader->identity.model);
    if (!status && is_there)
        status = kvs_recover_rebuild(leader);
    else if (!status)
        kvs_cache_format(&leader->cache);
    return status;
}

static enum kvshm_status add_pool(struct kvshm_leader *leader, const struct kvs_pool_spec *spec)
{
    uint32_t n_rows = spec->config.n_rows;

    if (spec->config.store &&
        kvs_space_check_text("model_id", leader->identity.model.id,
                             "the weights; state it in the leader, or in the ranks before "
                             "kvshm_leader_wait_ranks and kvshm_leader_reserve"))
        return KVSHM_INVALID;
    leader->arrays = calloc(1, carve_arrays(leader, spec));
    if (!leader->arrays)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %u rows", n_rows);
    carve_arrays(leader, spec);

    enum kvshm_status status = open_cache(leader, spec);
    if (status) {
        kvs_tickets_close(&leader->tickets);
        kvs_store_link_close(&leader->store);
        kvs_cache_close(&leader->cache);
        free(leader->arrays);
        leader->arrays = NULL;
        kvs_tickets_init(&leader->tickets, &leader->seqs, &leader->ranks, &leader->changes);
        return status;
    }

    kvs_rows_start(&leader->seqs.rows, n_rows);
    kvs_steps_open_plan(&leader->steps);
    kvs_event_writer_start(&leader->event_writer, &leader->segment.events, &leader->cache,
                           leader->recovery.has_adopted);
    /* A rank that sees this must see the pool's shape. */
    atomic_store_explicit(&leader->segment.header->reserved, 1, memory_order_release);
    kvs_ranks_wake(&leader->ranks);
    kvs_recover_settle(leader);
    return KVSHM_OK;
}

/* The segment is open: new, or as an earlier leader left it. */
static enum kvshm_status start(struct kvshm_leader *leader, const struct kvs_group_spec *spec)
{
    struct kvs_segment *segment = &leader->segment;
    bool commits_early = spec->opts.flags & KVSHM_LEADER_COMMITS_EARLY;

    kvs_changes_init(&leader->changes, segment);
    kvs_ranks_init(&leader->ranks, segment, spec->opts.spin_us);
    kvs_mail_init(&leader->mail, &leader->ranks);
    kvs_seqs_init(&leader->seqs, segment, &leader->cache, &leader->steps.timeline);
    kvs_tickets_init(&leader->tickets, &leader->seqs, &leader->ranks, &leader->changes);
    kvs_steps_init(&leader->steps, &leader->tickets, &leader->store, &leader->mail);
    leader->seqs.timing = (struct kvs_timing){segment->header, .commits_early = commits_early};
    kvs_tape_writer_init(&leader->tape_writer, segment, commits_early);

    if (atomic_load(&segment->header->magic))
        kvs_recover_adopt(leader);
    kvs_identity_start(leader, spec->opts.model_id);
    return spec->opts.pool ? add_pool(leader, &spec->pool) : KVSHM_OK;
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
        status = start(made, &spec);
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

    const struct kvs_goal goal = kvs_goal_for_all(&leader->ranks, KVS_GOAL_REPORTED, 0);
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    enum kvshm_status status;
    do {
        status = kvs_recover(leader, deadline_ns);
        if (!status)
            status = kvs_ranks_wait(&leader->ranks, &goal, deadline_ns);
    } while (status == KVSHM_PEER_DEAD && leader->segment.params.recovery_ms);
    if (!status)
        status = kvs_identity_agree(leader);
    if (!status && kvs_leader_has_pool(leader))
        status = kvs_ranks_check_capacity(&leader->ranks, leader->cache.config.n_blocks);
    if (!status)
        atomic_fetch_add(&leader->segment.header->n_rank_waits, 1);
    kvs_mail_erase(&leader->mail);
    return status;
}

static enum kvshm_status reserve(struct kvshm_leader *leader, const struct kvshm_pool_opts *opts)
{
    const struct kvs_params *params = &leader->segment.params;
    struct kvshm_pool_opts own;
    struct kvs_pool_spec spec;
    uint32_t n_reported;
    uint32_t least = kvs_ranks_capacity(&leader->ranks, &n_reported);
    enum kvshm_status status = kvs_opts_copy(&own, sizeof(own), opts, "kvshm_pool_opts");

    if (status)
        return status;
    if (kvs_leader_has_pool(leader))
        return KVS_FAIL(KVSHM_INVALID, "it has one already");
    if (has_pool_in_segment(leader)) { /* an adopted pool keeps its size, whatever ranks report */
        least = kvs_min(leader->segment.header->shape.pool.n_blocks, KVSHM_MAX_BLOCKS);
        n_reported = params->n_ranks;
    }
    if (!own.n_blocks && (n_reported < params->n_ranks || least == KVS_UNLIMITED))
        return KVS_FAIL(KVSHM_INVALID,
                        "n_blocks is 0, which needs a report from every rank and a limit from "
                        "one; %u of %u ranks have reported",
                        n_reported, params->n_ranks);

    /* At least 2, so that a rank with room for only the null block is named in the error. */
    status = kvs_ranks_check_capacity(&leader->ranks, kvs_max(own.n_blocks, 2));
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
