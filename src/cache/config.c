/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/config.h"

#include "src/base/error.h"
#include "src/base/opts.h"

/* The first of each is the default. */
static const struct kvs_kind *const kinds[] = {&kvs_kind_full};
static const struct kvs_eviction *const evictions[] = {&kvs_eviction_lru};

static enum kvshm_status find_kind(const char *name, const struct kvs_kind **kind)
{
    for (size_t i = 0; i < KVS_COUNT(kinds); i++) {
        *kind = kinds[i];
        if (!name || strcmp(name, kinds[i]->name) == 0)
            return KVSHM_OK;
    }
    kvs_set_error("there is no cache kind \"%.40s\"; choose from:", name);
    for (size_t i = 0; i < KVS_COUNT(kinds); i++)
        kvs_set_error("%s %s", kvshm_last_error(), kinds[i]->name);
    return KVSHM_INVALID;
}

static enum kvshm_status find_eviction(const char *name, const struct kvs_eviction **eviction)
{
    for (size_t i = 0; i < KVS_COUNT(evictions); i++) {
        *eviction = evictions[i];
        if (!name || strcmp(name, evictions[i]->name) == 0)
            return KVSHM_OK;
    }
    kvs_set_error("there is no eviction policy \"%.40s\"; choose from:", name);
    for (size_t i = 0; i < KVS_COUNT(evictions); i++)
        kvs_set_error("%s %s", kvshm_last_error(), evictions[i]->name);
    return KVSHM_INVALID;
}

static enum kvshm_status read_group(struct kvs_config *config, const struct kvshm_pool_opts *pool,
                                    uint32_t id)
{
    /* The caller's struct may be of another release, so its own size is the array's stride. */
    const char *given =
        pool->groups ? (const char *)pool->groups + (size_t)id * pool->groups->size : NULL;
    struct kvs_group *group = &config->groups[id];
    struct kvshm_group_opts opts;
    enum kvshm_status status = kvs_opts_copy(&opts, sizeof(opts), given, "kvshm_group_opts");

    if (status)
        return status;
    group->id = id;
    group->block_tokens = kvs_or_default(opts.block_tokens, kvs_or_default(pool->block_tokens, 16));

    uint32_t common = kvs_gcd(config->align_tokens, group->block_tokens);
    uint64_t lcm = (uint64_t)(config->align_tokens / common) * group->block_tokens;
    const struct kvs_range ranges[] = {
        {"block_tokens", group->block_tokens, 1, KVSHM_MAX_TOKENS},
        {"the least common multiple of the block sizes", lcm, 1, KVSHM_MAX_TOKENS},
    };
    status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));
    if (!status)
        status = find_kind(opts.kind, &group->kind);
    if (status)
        return status;

    group->row_width = group->kind->row_width(group, config->model_tokens);
    config->hash_tokens = kvs_gcd(config->hash_tokens, group->block_tokens);
    config->align_tokens = (uint32_t)lcm;
    return KVSHM_OK;
}

static enum kvshm_status read_groups(struct kvs_config *config, const struct kvshm_pool_opts *opts)
{
    if (!opts->groups != !opts->n_groups)
        return KVS_FAIL(KVSHM_INVALID, "give both n_groups and groups, or neither");

    config->align_tokens = 1;
    for (uint32_t id = 0; id < config->n_groups; id++) {
        enum kvshm_status status = read_group(config, opts, id);

        if (status)
            return KVS_FAIL(status, "cache group %u: %s", id, kvshm_last_error());
    }
    for (uint32_t id = 0; id < config->n_groups; id++)
        config->groups[id].keys_per_block = config->groups[id].block_tokens / config->hash_tokens;
    return KVSHM_OK;
}

uint64_t kvs_config_footprint(const struct kvs_config *config, uint32_t n_tokens)
{
    uint64_t blocks = 0;

    for (uint32_t id = 0; id < config->n_groups; id++)
        blocks += config->groups[id].kind->footprint(&config->groups[id], n_tokens);
    return blocks;
}

/* Bisects the footprint, so that what is advertised is exactly what admission accepts. */
static uint32_t longest_that_fits(const struct kvs_config *config)
{
    uint32_t fits = 0;
    uint32_t too_long = config->model_tokens + 1;

    while (too_long - fits > 1) {
        uint32_t middle = fits + (too_long - fits) / 2;

        if (kvs_config_footprint(config, middle) <= config->n_blocks - 1)
            fits = middle;
        else
            too_long = middle;
    }
    return fits;
}

enum kvshm_status kvs_config_read(struct kvs_config *config, const struct kvshm_pool_opts *opts,
                                  uint32_t default_blocks)
{
    struct kvshm_pool_opts own;
    enum kvshm_status status = kvs_opts_copy(&own, sizeof(own), opts, "kvshm_pool_opts");

    if (!status)
        status = kvs_opts_flags(own.flags, KVSHM_POOL_NO_CACHING | KVSHM_POOL_OVERCOMMIT,
                                "kvshm_pool_opts");
    if (status)
        return status;

    *config = (struct kvs_config){
        .caching = !(own.flags & KVSHM_POOL_NO_CACHING),
        .overcommit = own.flags & KVSHM_POOL_OVERCOMMIT,
        .n_blocks = kvs_or_default(own.n_blocks, default_blocks),
        .n_rows = kvs_or_default(own.max_seqs, 256),
        .model_tokens = own.max_seq_tokens,
        .max_step_tokens = kvs_or_default(own.max_step_tokens, 8192),
        .n_groups = kvs_or_default(own.n_groups, 1),
    };
    const struct kvs_range ranges[] = {
        {"n_blocks", config->n_blocks, 2, KVSHM_MAX_BLOCKS},
        {"max_seqs", config->n_rows, 1, KVSHM_MAX_SEQS},
        {"max_seq_tokens", config->model_tokens, 1, KVSHM_MAX_TOKENS},
        {"max_step_tokens", config->max_step_tokens, 1, KVSHM_MAX_TOKENS},
        {"n_groups", config->n_groups, 1, KVSHM_MAX_GROUPS},
    };
    status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));
    if (!status)
        status = find_eviction(own.eviction, &config->eviction);
    if (!status)
        status = read_groups(config, &own);
    if (status)
        return status;

    if (!(own.watermark >= 0 && own.watermark < 1))
        return KVS_FAIL(KVSHM_INVALID, "watermark is %g, but must be at least 0 and below 1",
                        own.watermark);
    config->watermark_blocks = (uint32_t)(own.watermark * config->n_blocks);

    config->max_seq_tokens = longest_that_fits(config);
    if (!config->max_seq_tokens)
        return KVS_FAIL(KVSHM_INVALID,
                        "n_blocks is %u, but one token needs %" PRIu64 " besides the null block",
                        config->n_blocks, kvs_config_footprint(config, 1));
    return KVSHM_OK;
}
