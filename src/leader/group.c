/* SPDX-License-Identifier: Apache-2.0 */
/* A group's life: creation, the reservation of its pool, and closing. */
#include <stdlib.h>

#include "src/base/clock.h"
#include "src/base/opts.h"
#include "src/leader/ranks.h"

enum {
    MIB = 1 << 20
};

/* A pool's options, checked and measured. */
struct pool_spec {
    struct kvs_config config;
    struct kvs_shape shape;
    uint64_t cache_bytes;
};

/* A group's options, likewise. */
struct group_spec {
    struct kvshm_leader_opts opts;
    struct kvs_params params;
    struct pool_spec pool; /* if opts.pool */
    uint64_t shm_bytes;
};

static struct kvs_event_shape event_shape(const struct kvs_config *config)
{
    uint32_t block_tokens = 0;

    if (!config->event_slots)
        return (struct kvs_event_shape){0};
    for (uint32_t g = 0; g < config->n_groups; g++)
        block_tokens = kvs_max(block_tokens, config->groups[g].block_tokens);
    return (struct kvs_event_shape){config->event_slots,
                                    config->n_blocks + kvs_config_tails(config),
                                    block_tokens + kvs_config_hashed_peek(config)};
}

static enum kvshm_status read_pool(struct pool_spec *spec, const struct kvshm_pool_opts *opts,
                                   const struct kvs_params *params, uint32_t default_blocks)
{
    const struct kvs_config *config = &spec->config;
    enum kvshm_status status =
        kvs_config_read(&spec->config, opts, default_blocks, params->n_slots);

    if (status)
        return status;
    spec->shape = (struct kvs_shape){
        .pool.n_blocks = config->n_blocks,
        .pool.n_groups = config->n_groups,
        .pool.max_seqs = config->n_rows,
        .pool.max_seq_tokens = config->max_seq_tokens,
        .pool.max_step_tokens = config->max_step_tokens,
        .pool.steps_in_flight = params->n_slots,
        .pool.hash_tokens = config->hash_tokens,
        .pool.align_tokens = config->align_tokens,
        .pool.draft_tokens = config->draft_tokens,
        .pool.peek_tokens = config->peek_tokens,
        .max_clears = kvs_cache_max_clears(config),
        .max_moves = kvs_tickets_max_moves(config),
        .host_blocks = config->host_blocks,
        .events = event_shape(config),
    };
    for (uint32_t g = 0; g < config->n_groups; g++) {
        const struct kvs_group *group = &config->groups[g];

        if (params->n_ranks % group->cp_ranks)
            return KVS_FAIL(KVSHM_INVALID,
                            "cache group %u: cp_ranks is %u, which does not divide %u ranks", g,
                            group->cp_ranks, params->n_ranks);
        spec->shape.groups[g] = (struct kvs_group_shape){
            .content = group->kind->content,
            .n_blocks = group->n_blocks,
            .row_width = group->row_width,
            .kernel_block_tokens = group->kernel_block_tokens,
            .split = kvs_group_split(group),
            .cp_ranks = group->cp_ranks,
            .cp_interleave = group->cp_interleave,
            .span_tokens = group->span_tokens,
        };
        memcpy(spec->shape.groups[g].kind, group->kind->name, strlen(group->kind->name));
    }
    spec->cache_bytes = kvs_cache_bytes(config);
    return kvs_shape_check(&spec->shape);
}

static enum kvshm_status count_ranks(const struct kvshm_leader_opts *opts, uint32_t *n_ranks)
{
    bool no_ranks = opts->flags & KVSHM_LEADER_NO_RANKS;

    *n_ranks = opts->n_ranks;
    if (no_ranks && opts->n_ranks)
        return KVS_FAIL(KVSHM_INVALID, "n_ranks is %u with KVSHM_LEADER_NO_RANKS", opts->n_ranks);
    if (no_ranks || opts->n_ranks)
        return KVSHM_OK;

    enum kvshm_status status = kvs_env_number(KVS_ENV_RANKS, n_ranks);
    *n_ranks = kvs_or_default(*n_ranks, 1);
    return status;
}

static enum kvshm_status read_group(struct group_spec *spec, const struct kvshm_leader_opts *given)
{
    struct kvshm_leader_opts *opts = &spec->opts;
    enum kvshm_status status = kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_leader_opts");

    spec->params = (struct kvs_params){
        .n_slots = kvs_or_default(opts->steps_in_flight, 2),
        .payload_bytes = kvs_or_default(opts->payload_bytes, MIB),
        .reply_bytes = kvs_or_default(opts->reply_bytes, MIB / 16),
        .message_bytes = kvs_or_default(opts->message_bytes, MIB),
    };
    spec->pool.cache_bytes = 0;
    if (!status)
        status = kvs_opts_flags(opts->flags, KVSHM_LEADER_NO_RANKS, "kvshm_leader_opts");
    if (!status)
        status = count_ranks(opts, &spec->params.n_ranks);
    if (!status)
        status = kvs_params_check(&spec->params);
    if (!status && opts->pool)
        status = read_pool(&spec->pool, opts->pool, &spec->params, 0);
    if (!status)
        spec->shm_bytes = kvs_segment_bytes(&spec->params, opts->pool ? &spec->pool.shape : NULL,
                                            spec->pool.cache_bytes);
    return status;
}

enum kvshm_status kvshm_leader_shm_bytes(const struct kvshm_leader_opts *opts, uint64_t *bytes)
{
    struct group_spec spec;

    if (!bytes)
        return KVS_FAIL_NULL("bytes");

    enum kvshm_status status = read_group(&spec, opts);
    if (!status)
        *bytes = spec.shm_bytes;
    return status;
}

/* Everything that a step needs in private memory, so that none allocates. */
static uint64_t carve_arrays(struct kvshm_leader *leader, const struct pool_spec *spec)
{
    const struct kvs_shape *shape = &spec->shape;
    struct kvs_arena arena = {.base = leader->arrays};
    uint32_t n_rows = shape->pool.max_seqs;
    uint32_t n_copies = kvs_shape_max_copies(shape);

    for (uint32_t i = 0; i <= leader->segment.params.n_slots; i++) {
        struct kvs_batch *batch = &leader->batches[i];

        batch->entries = kvs_arena_take(&arena, n_rows, sizeof(*batch->entries));
        batch->seqs = kvs_arena_take(&arena, n_rows, sizeof(*batch->seqs));
        batch->orders.copies = kvs_arena_take(&arena, n_copies, sizeof(struct kvshm_copy));
        batch->orders.held = kvs_arena_take(&arena, n_copies, sizeof(int32_t));
        batch->orders.clears = kvs_arena_take(&arena, shape->max_clears, sizeof(int32_t));
        batch->transfers =
            kvs_arena_take(&arena, kvs_shape_max_transfers(shape), sizeof(*batch->transfers));
        batch->moves = kvs_arena_take(&arena, shape->max_moves, sizeof(*batch->moves));
    }
    leader->free_rows = kvs_arena_take(&arena, n_rows, sizeof(*leader->free_rows));
    leader->released = kvs_arena_take(&arena, n_rows, sizeof(*leader->released));
    leader->announcer.entry_of = kvs_arena_take(&arena, shape->events.n_entries, sizeof(uint32_t));
    leader->announcer.free_entries =
        kvs_arena_take(&arena, shape->events.n_entries, sizeof(uint32_t));
    kvs_tickets_carve(&leader->tickets, &arena, &spec->config);
    return arena.used;
}

static enum kvshm_status add_pool(struct kvshm_leader *leader, const struct pool_spec *spec)
{
    struct kvs_segment *segment = &leader->segment;
    uint32_t n_rows = spec->config.n_rows;

    leader->arrays = calloc(1, carve_arrays(leader, spec));
    if (!leader->arrays)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %u rows", n_rows);

    enum kvshm_status status = kvs_segment_add_pool(segment, &spec->shape, spec->cache_bytes);
    if (!status)
        status = kvs_cache_open(&leader->cache, &spec->config, segment->cache, kvs_random());
    carve_arrays(leader, spec);
    if (!status && (status = kvs_tickets_start(leader))) {
        kvs_cache_close(&leader->cache);
        memset(segment->cache, 0, spec->cache_bytes); /* for another attempt */
    }
    if (status) {
        free(leader->arrays);
        leader->arrays = NULL;
        return status;
    }

    while (n_rows--)
        leader->free_rows[leader->n_free_rows++] = n_rows;
    kvs_plan_open(leader);
    kvs_announcer_start(leader);
    atomic_store_explicit(&segment->header->reserved, 1, memory_order_release);
    kvs_ranks_wake(leader);
    return KVSHM_OK;
}

enum kvshm_status kvshm_leader_create(const struct kvshm_leader_opts *opts,
                                      struct kvshm_leader **leader)
{
    struct group_spec spec;
    struct kvs_name name;

    if (!leader)
        return KVS_FAIL_NULL("leader");
    *leader = NULL;

    enum kvshm_status status = read_group(&spec, opts);
    if (!status)
        status =
            kvs_name_choose(spec.opts.name ? spec.opts.name : kvs_env_text(KVS_ENV_NAME), &name);
    if (status)
        return KVS_FAIL(status, "cannot create a group: %s", kvshm_last_error());

    struct kvshm_leader *made = calloc(1, sizeof(*made));
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "cannot create group \"%s\": out of memory", name.text);
    made->free_seq = KVS_NO_INDEX;
    made->spin_ns = kvs_spin_ns(spec.opts.spin_us, spec.params.n_ranks);
    made->stats.n_ranks = spec.params.n_ranks;
    made->stats.blamed_rank = -1;

    status = kvs_segment_create(&made->segment, &name, &spec.params, spec.shm_bytes);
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
    enum kvshm_status status = kvs_ranks_wait(leader, &goal, kvs_deadline_ns(timeout_ms));
    if (status || !leader->plan)
        return status;
    return kvs_ranks_check_capacity(leader, leader->cache.config.n_blocks);
}

static enum kvshm_status reserve(struct kvshm_leader *leader, const struct kvshm_pool_opts *opts)
{
    const struct kvs_params *params = &leader->segment.params;
    struct kvshm_pool_opts own;
    struct pool_spec spec;
    uint32_t n_reported;
    uint32_t least = kvs_ranks_capacity(leader, &n_reported);
    enum kvshm_status status = kvs_opts_copy(&own, sizeof(own), opts, "kvshm_pool_opts");

    if (status)
        return status;
    if (leader->plan)
        return KVS_FAIL(KVSHM_INVALID, "it has one already");
    if (!own.n_blocks && (n_reported < params->n_ranks || least == KVS_UNLIMITED))
        return KVS_FAIL(KVSHM_INVALID,
                        "n_blocks is 0, which needs a report from every rank and a limit from "
                        "one; %u of %u ranks have reported",
                        n_reported, params->n_ranks);

    /* A rank with room for the null block alone is named here, before it makes n_blocks 1. */
    status = kvs_ranks_check_capacity(leader, kvs_max(own.n_blocks, 2));
    if (!status)
        status = read_pool(&spec, opts, params, kvs_min(least, KVSHM_MAX_BLOCKS));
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

void kvshm_leader_close(struct kvshm_leader *leader)
{
    if (!leader)
        return;

    atomic_store_explicit(&leader->segment.header->closed, 1, memory_order_release);
    kvs_ranks_wake(leader);
    kvs_tickets_close(leader);
    kvs_cache_close(&leader->cache);
    kvs_segment_close(&leader->segment);
    for (uint32_t i = 0; i < leader->n_seqs; i++)
        free(leader->seqs[i].keys);
    free(leader->seqs);
    free(leader->arrays);
    free(leader);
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

    struct kvshm_stats *stats = &leader->stats;
    if (leader->plan) {
        const struct kvs_pool_counters *counters = leader->cache.pool.counters;
        uint32_t n_free = kvs_pool_free_blocks(&leader->cache.pool);

        stats->published = leader->published;
        stats->committed = leader->committed;
        stats->epoch = counters->epoch;
        stats->evictions = counters->evictions;
        stats->active_blocks = leader->cache.pool.n_blocks - 1 - n_free;
        stats->empty_blocks = counters->in_state[KVS_BLOCK_EMPTY];
        stats->cached_blocks = n_free - stats->empty_blocks;
        stats->open_transfers = leader->tickets.n_open;
        stats->min_free_blocks = counters->min_free;
        stats->used_rows = leader->cache.config.n_rows - leader->n_free_rows;
    }
    return stats;
}

enum kvshm_status kvshm_leader_reset(struct kvshm_leader *leader)
{
    enum kvshm_status status = kvs_leader_check(leader);

    if (status)
        return status;

    struct kvs_pool *pool = &leader->cache.pool;
    uint32_t n_seqs = leader->cache.config.n_rows - leader->n_free_rows;
    uint32_t n_transfers = leader->tickets.n_open - leader->plan->view.n_transfers;
    if (n_seqs || n_transfers)
        return KVS_FAIL(KVSHM_BUSY,
                        "cannot reset the cache: %u sequences and %u transfers hold blocks", n_seqs,
                        n_transfers);
    kvs_tickets_cancel_unsent(leader);
    if (leader->tickets.connector.reset)
        leader->tickets.connector.reset(leader->tickets.connector.context);
    kvs_announcer_clear(leader);
    kvs_pool_drop_idle_keys(pool);
    return KVSHM_OK;
}

enum kvshm_status kvshm_leader_set_epoch(struct kvshm_leader *leader, uint64_t epoch)
{
    enum kvshm_status status = kvs_leader_check(leader);

    if (status)
        return status;

    /* Running sequences go on keying blocks under their own epoch, so none may come back. */
    struct kvs_pool *pool = &leader->cache.pool;
    if (epoch <= pool->counters->epoch)
        return KVS_FAIL(KVSHM_INVALID,
                        "group \"%s\" is at epoch %" PRIu64 ", so cannot go to %" PRIu64,
                        leader->segment.name.text, pool->counters->epoch, epoch);
    pool->counters->epoch = epoch;
    kvs_announcer_clear(leader);
    kvs_pool_drop_idle_keys(pool); /* nobody can hit them now, so they do not count as cached */
    return KVSHM_OK;
}
