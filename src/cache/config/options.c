/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/config/options.h"

#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/cache/config/groups.h"
#include "src/cache/eviction/policies.h"
#include "src/cache/kinds/kind.h"

#define POOL_FLAGS                                                                                 \
    (KVSHM_POOL_NO_CACHING | KVSHM_POOL_OVERCOMMIT | KVSHM_POOL_CLEAR_BLOCKS | KVSHM_POOL_DROP_LAST)

static uint64_t pool_blocks(const struct kvs_group *group, uint32_t n_tokens)
{
    return group->compact ? 0
                          : (uint64_t)kvs_group_footprint(group, n_tokens) + group->extra_blocks;
}

uint64_t kvs_config_footprint(const struct kvs_config *config, uint32_t n_tokens)
{
    uint64_t blocks = 0;

    for (uint32_t g = 0; g < config->n_groups; g++)
        blocks += pool_blocks(&config->groups[g], n_tokens);
    return blocks;
}

/* A binary search over the footprint, so that max_seq_tokens is exactly what admission accepts. */
static uint32_t longest_that_fits(const struct kvs_config *config)
{
    uint32_t fits = 0;
    uint32_t too_long = config->model_tokens + 1;

    while (too_long - fits > 1) {
        uint32_t middle = fits + (too_long - fits) / 2;

        if (kvs_config_footprint(config, middle) + config->max_pinned_blocks <=
            config->n_blocks - 1)
            fits = middle;
        else
            too_long = middle;
    }
    return fits;
}

static enum kvshm_status fail_too_small(const struct kvs_config *config)
{
    const struct kvs_group *largest = config->groups;

    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++)
        if (pool_blocks(g, 1) > pool_blocks(largest, 1))
            largest = g;
    return KVS_FAIL(KVSHM_INVALID,
                    "n_blocks is %u, but one token needs %" PRIu64 " besides the null block, "
                    "%" PRIu64 " of them in cache group %u (%s)",
                    config->n_blocks, kvs_config_footprint(config, 1), pool_blocks(largest, 1),
                    largest->id, largest->kind->name);
}

static enum kvshm_status check_numbers(const struct kvs_config *config,
                                       const struct kvshm_pool_opts *opts)
{
    const struct kvs_range ranges[] = {
        {"n_blocks", config->n_blocks, 2, KVSHM_MAX_BLOCKS},
        {"max_pinned_blocks", opts->max_pinned_blocks, 0, kvs_excess(config->n_blocks, 2)},
        {"max_seqs", config->n_rows, 1, KVSHM_MAX_SEQS},
        {"max_seq_tokens", config->model_tokens, 1, KVSHM_MAX_TOKENS},
        {"max_step_tokens", config->max_step_tokens, 1, KVSHM_MAX_TOKENS},
        {"n_groups", config->n_groups, 1, KVSHM_MAX_GROUPS},
        {"host_blocks", opts->host_blocks, 0, KVSHM_MAX_BLOCKS - 1},
        {"store_timeout_ms", opts->store_timeout_ms, 0, UINT32_MAX},
        {"event_slots", opts->event_slots, 0, KVSHM_MAX_BLOCKS},
        {"draft_tokens", config->draft_tokens, 0, KVSHM_MAX_DRAFTS},
        {"peek_tokens", config->peek_tokens, 0, KVSHM_MAX_DRAFTS},
    };

    if (!(opts->watermark >= 0 && opts->watermark < 1))
        return KVS_FAIL(KVSHM_INVALID, "watermark is %g, but must be at least 0 and below 1",
                        opts->watermark);
    if (opts->event_slots && !config->caching)
        return KVS_FAIL(KVSHM_INVALID,
                        "event_slots is set, but without caching there are no keys to tell of");
    if ((opts->flags & KVSHM_POOL_DROP_LAST) && !config->peek_tokens)
        return KVS_FAIL(KVSHM_INVALID, "KVSHM_POOL_DROP_LAST is for a drafter: set peek_tokens");
    return kvs_opts_ranges(ranges, KVS_COUNT(ranges));
}

static enum kvshm_status read_transfers(struct kvs_config *config,
                                        const struct kvshm_pool_opts *opts)
{
    struct kvshm_connector *connector = &config->connector;
    enum kvshm_status status =
        kvs_opts_copy(connector, sizeof(*connector), opts->connector, "kvshm_connector");

    config->host_blocks = (uint32_t)opts->host_blocks;
    config->store = opts->store;
    config->kv_format = opts->kv_format;
    config->store_timeout_ms = kvs_or_default((uint32_t)opts->store_timeout_ms, 5000);
    config->has_store = opts->store || opts->host_blocks;
    config->has_transfers = opts->connector || config->has_store;
    if (!status)
        status = kvs_opts_flags(connector->flags, 0, "kvshm_connector");
    if (status || !config->has_transfers)
        return status;
    if (!config->caching)
        return KVS_FAIL(KVSHM_INVALID,
                        "a connector, a store or host_blocks needs keys, and so caching");
    if (opts->connector && (!connector->begin || !connector->end))
        return KVS_FAIL(KVSHM_INVALID, "a connector needs begin and end");
    if (opts->store && opts->host_blocks)
        return KVS_FAIL(KVSHM_INVALID, "a pool has either a shared store or host_blocks, not both");
    return KVSHM_OK;
}

static enum kvshm_status read_rules(struct kvs_config *config, const struct kvshm_pool_opts *opts,
                                    uint32_t default_blocks, uint32_t steps_in_flight, bool may_lag)
{
    struct kvshm_pool_opts own;
    enum kvshm_status status = kvs_opts_copy(&own, sizeof(own), opts, "kvshm_pool_opts");

    if (!status)
        status = kvs_opts_flags(own.flags, POOL_FLAGS, "kvshm_pool_opts");
    if (status)
        return status;

    bool caching = !(own.flags & KVSHM_POOL_NO_CACHING);
    *config = (struct kvs_config){
        .caching = caching,
        .may_lag = may_lag,
        .overcommit = own.flags & KVSHM_POOL_OVERCOMMIT,
        .drops = caching && (own.flags & KVSHM_POOL_DROP_LAST),
        .clears = own.flags & KVSHM_POOL_CLEAR_BLOCKS,
        .n_blocks = kvs_or_default(own.n_blocks, default_blocks),
        .n_rows = kvs_or_default(own.max_seqs, KVS_DEFAULT_SEQS),
        .model_tokens = own.max_seq_tokens,
        .max_step_tokens = kvs_or_default(own.max_step_tokens, 8192),
        .layout_digest = own.layout_digest,
        .keep_every_tokens = own.keep_every_tokens,
        .draft_tokens = own.draft_tokens,
        .peek_tokens = own.peek_tokens,
        .max_pinned_blocks = (uint32_t)own.max_pinned_blocks,
        .event_slots = (uint32_t)own.event_slots,
        .n_groups = kvs_or_default(own.n_groups, 1),
    };
    config->flight_tokens = steps_in_flight * config->max_step_tokens;
    status = check_numbers(config, &own);
    if (!status)
        status = kvs_eviction_find(own.eviction, &config->eviction);
    if (!status)
        status = read_transfers(config, &own);
    if (!status)
        status = kvs_config_read_groups(config, &own);
    if (!status)
        config->watermark_blocks = (uint32_t)(own.watermark * config->n_blocks);
    return status;
}

enum kvshm_status kvs_config_read_rules(struct kvs_config *config,
                                        const struct kvshm_pool_opts *opts, uint32_t default_blocks,
                                        uint32_t steps_in_flight)
{
    return read_rules(config, opts, default_blocks, steps_in_flight, false);
}

/* A lag only saves time, so it must never be what makes the longest sequence shorter. */
enum kvshm_status kvs_config_read(struct kvs_config *config, const struct kvshm_pool_opts *opts,
                                  uint32_t default_blocks, uint32_t steps_in_flight)
{
    enum kvshm_status status = read_rules(config, opts, default_blocks, steps_in_flight, true);

    if (!status && longest_that_fits(config) < config->model_tokens)
        status = read_rules(config, opts, default_blocks, steps_in_flight, false);
    if (status)
        return status;
    config->max_seq_tokens = longest_that_fits(config);
    return config->max_seq_tokens ? KVSHM_OK : fail_too_small(config);
}
