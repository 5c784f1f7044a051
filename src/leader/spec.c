/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/spec.h"

#include "shm/limits.h"
#include "shm/model.h"
#include "src/base/opts.h"
#include "src/base/sha256.h"
#include "src/cache/config/options.h"
#include "src/leader/transfer/tickets.h"
#include "src/store/space.h"
#include "src/store/store.h"

enum {
    MIB = 1 << 20,
    DEFAULT_STALL_MS = 300000
};

static struct kvs_event_shape event_shape(const struct kvs_config *config)
{
    uint32_t block_tokens = 0;

    if (!config->event_slots)
        return (struct kvs_event_shape){0};
    for (uint32_t g = 0; g < config->n_groups; g++)
        if (config->groups[g].is_cached)
            block_tokens = kvs_max(block_tokens, config->groups[g].block_tokens);
    return (struct kvs_event_shape){config->event_slots,
                                    config->n_blocks + kvs_config_partial_keys(config),
                                    block_tokens + kvs_config_hashed_peek(config)};
}

static enum kvshm_status read_store(struct kvs_shape *shape, const struct kvs_config *config,
                                    const struct kvs_params *params)
{
    struct kvs_name name;

    if (!config->store)
        return KVSHM_OK;
    if (!params->n_ranks)
        return KVS_FAIL(KVSHM_INVALID, "a shared store needs ranks, which move its KV");
    if (kvs_store_read_name(config->store, &name))
        return KVS_FAIL(KVSHM_INVALID, "the store's name: %s", kvshm_last_error());
    if (kvs_space_check_text("kv_format", config->kv_format,
                             "the element type and the order in a page, such as \"bf16 NHD\""))
        return KVSHM_INVALID;
    memcpy(shape->store, name.text, strlen(name.text));
    shape->kv_format = (uint32_t)kvs_sha256_short(config->kv_format);
    return KVSHM_OK;
}

enum kvshm_status kvs_spec_read_pool(struct kvs_pool_spec *spec, const struct kvshm_pool_opts *opts,
                                     const struct kvs_params *params, uint32_t default_blocks)
{
    const struct kvs_config *config = &spec->config;
    uint32_t stage_ranks = params->n_ranks / params->n_stages;
    enum kvshm_status status =
        kvs_config_read(&spec->config, opts, default_blocks, params->steps_in_flight);

    if (status)
        return status;
    spec->shape = (struct kvs_shape){
        .pool.n_blocks = config->n_blocks,
        .pool.n_groups = config->n_groups,
        .pool.max_seqs = config->n_rows,
        .pool.max_seq_tokens = config->max_seq_tokens,
        .pool.max_step_tokens = config->max_step_tokens,
        .pool.steps_in_flight = params->steps_in_flight,
        .pool.hash_tokens = config->hash_tokens,
        .pool.align_tokens = config->align_tokens,
        .pool.draft_tokens = config->draft_tokens,
        .pool.peek_tokens = config->peek_tokens,
        .pool.n_stages = params->n_stages,
        .pool.checkpoint_margin = kvs_config_hit_margin(config, config->align_tokens),
        .model_tokens = config->model_tokens,
        .max_clears = kvs_cache_max_clears(config),
        .max_moves = kvs_tickets_max_moves(config),
        .has_connector = config->connector.begin != NULL,
        .host_blocks = config->host_blocks,
        .n_partial_keys = kvs_config_partial_keys(config),
        .caching = config->caching,
        .events = event_shape(config),
    };
    memcpy(spec->shape.eviction, config->eviction->name, strlen(config->eviction->name));
    for (uint32_t g = 0; g < config->n_groups; g++) {
        const struct kvs_group *group = &config->groups[g];

        if (stage_ranks % group->cp_ranks)
            return KVS_FAIL(KVSHM_INVALID,
                            "cache group %u: cp_ranks is %u, which does not divide %u ranks", g,
                            group->cp_ranks, stage_ranks);
        spec->shape.groups[g] = (struct kvs_group_shape){
            .content = group->kind->content,
            .n_blocks = group->n_blocks,
            .row_width = group->row_width,
            .fold_cells = group->fold_cells,
            .kernel_block_tokens = group->kernel_block_tokens,
            .split = kvs_group_split(group),
            .cp_ranks = group->cp_ranks,
            .cp_interleave = group->cp_interleave,
            .tokens_per_slot = group->tokens_per_slot,
            .checkpoint_align = group->checkpoint_align,
            .stages = kvs_or_default(group->stages, (1U << params->n_stages) - 1),
            .span_tokens = group->span_tokens,
            .flags = (group->drops ? KVSHM_GROUP_DRAFTER : 0) |
                     (group->compact ? KVSHM_GROUP_COMPACT : 0) |
                     (group->is_replicated ? KVSHM_GROUP_REPLICATED : 0),
        };
        memcpy(spec->shape.groups[g].kind, group->kind->name, strlen(group->kind->name));
    }
    if (!params->n_ranks) /* only ranks need a step's cells to be within a folded row */
        spec->config.max_lookahead_tokens = KVSHM_MAX_TOKENS;
    spec->cache_bytes = kvs_cache_bytes(config);
    status = read_store(&spec->shape, config, params);
    return status ? status : kvs_shape_check(&spec->shape, params);
}

/* A leader without ranks is no part of another launcher's job, so it ignores that job's name. */
static enum kvshm_status read_job(struct kvs_group_spec *spec)
{
    struct kvshm_leader_opts *opts = &spec->opts;
    bool no_ranks = opts->flags & KVSHM_LEADER_NO_RANKS;

    spec->params.n_ranks = opts->n_ranks;
    if (no_ranks && opts->n_ranks)
        return KVS_FAIL(KVSHM_INVALID, "n_ranks is %u with KVSHM_LEADER_NO_RANKS", opts->n_ranks);
    if (!no_ranks && (opts->flags & KVSHM_LEADER_COMMITS_EARLY))
        return KVS_FAIL(KVSHM_INVALID, "KVSHM_LEADER_COMMITS_EARLY needs KVSHM_LEADER_NO_RANKS");
    opts->name = opts->name ? opts->name : kvs_env_text(KVS_ENV_NAME);
    if (no_ranks || (opts->n_ranks && opts->name))
        return KVSHM_OK;

    enum kvshm_status status = kvs_job_read(&spec->job);
    if (!opts->n_ranks)
        spec->params.n_ranks =
            spec->job.n_ranks == KVS_UNKNOWN ? 1 : kvs_or_default(spec->job.n_ranks, 1);
    if (!opts->name && *spec->job.name)
        opts->name = spec->job.name;
    return status;
}

enum kvshm_status kvs_spec_read_group(struct kvs_group_spec *spec,
                                      const struct kvshm_leader_opts *given)
{
    struct kvshm_leader_opts *opts = &spec->opts;
    enum kvshm_status status = kvs_opts_copy(opts, sizeof(*opts), given, "kvshm_leader_opts");
    uint32_t n_stages = kvs_or_default(opts->n_stages, 1);

    /* Each stage runs one step, and another is ready for the first. */
    spec->params = (struct kvs_params){
        .steps_in_flight = kvs_or_default(opts->steps_in_flight, n_stages + 1),
        .payload_bytes = kvs_or_default(opts->payload_bytes, MIB),
        .reply_bytes = kvs_or_default(opts->reply_bytes, MIB / 16),
        .message_bytes = kvs_or_default(opts->message_bytes, MIB),
        .stall_ms = kvs_or_default(opts->stall_ms, DEFAULT_STALL_MS),
        .recovery_ms = opts->recovery_ms,
        .n_stages = n_stages,
        .n_beacons = opts->n_beacons,
    };
    spec->pool.cache_bytes = 0;
    if (!status)
        status = kvs_opts_flags(
            opts->flags, KVSHM_LEADER_NO_RANKS | KVSHM_LEADER_REPLACE | KVSHM_LEADER_COMMITS_EARLY,
            "kvshm_leader_opts");
    if (!status && opts->n_beacons && !(opts->flags & KVSHM_LEADER_COMMITS_EARLY))
        status = KVS_FAIL(KVSHM_INVALID, "n_beacons needs KVSHM_LEADER_COMMITS_EARLY");
    if (!status && opts->model_id)
        status = kvs_model_check_id(opts->model_id);
    if (!status)
        status = read_job(spec);
    if (!status && !opts->stall_ms)
        status = kvs_env_number(KVS_ENV_STALL, &spec->params.stall_ms);
    if (!status && !opts->recovery_ms)
        status = kvs_env_number(KVS_ENV_RECOVERY, &spec->params.recovery_ms);
    if (!status)
        status = kvs_params_check(&spec->params);
    if (!status && opts->pool)
        status = kvs_spec_read_pool(&spec->pool, opts->pool, &spec->params, 0);
    if (!status)
        spec->shm_bytes = kvs_segment_bytes(&spec->params, opts->pool ? &spec->pool.shape : NULL,
                                            spec->pool.cache_bytes);
    return status;
}

enum kvshm_status kvshm_leader_shm_bytes(const struct kvshm_leader_opts *opts, uint64_t *bytes)
{
    struct kvs_group_spec spec;

    if (!bytes)
        return KVS_FAIL_NULL("bytes");

    enum kvshm_status status = kvs_spec_read_group(&spec, opts);
    if (!status)
        *bytes = spec.shm_bytes;
    return status;
}
