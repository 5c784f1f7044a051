/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/config/groups.h"

#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/cache/kinds/kind.h"

static enum kvshm_status check_fit_for_kind(const struct kvs_group *group)
{
    const struct kvs_kind *kind = group->kind;

    if (kind->span && !group->span_tokens)
        return KVS_FAIL(KVSHM_INVALID, "span_tokens must give %s", kind->span);
    if (!kind->span && group->span_tokens)
        return KVS_FAIL(KVSHM_INVALID, "span_tokens is %u, but %s takes none", group->span_tokens,
                        kind->name);
    if (group->cp_ranks > 1 && !kind->can_be_sharded)
        return KVS_FAIL(KVSHM_INVALID, "cp_ranks is %u, but %s cannot be shared out over ranks",
                        group->cp_ranks, kind->name);
    if (group->cp_ranks > 1 && group->is_replicated)
        return KVS_FAIL(KVSHM_INVALID, "cp_ranks is %u, so its KV is not the same on every rank",
                        group->cp_ranks);
    if (kind->check && kind->check(group))
        return KVSHM_INVALID;
    if (group->compact && (!kind->can_be_compact || group->is_cached))
        return KVS_FAIL(KVSHM_INVALID,
                        "circular buffers can be compact, and states only without caching");
    if (group->checkpoint_align && !kind->checkpoint)
        return KVS_FAIL(KVSHM_INVALID, "checkpoint_align is %u, but %s has no checkpoints",
                        group->checkpoint_align, kind->name);
    return KVSHM_OK;
}

static enum kvshm_status check_divides(const char *name, uint32_t part, uint32_t block_tokens)
{
    if (block_tokens % part)
        return KVS_FAIL(KVSHM_INVALID, "%s is %u, which does not divide a block of %u tokens", name,
                        part, block_tokens);
    return KVSHM_OK;
}

static enum kvshm_status read_group(struct kvs_group *group, const struct kvs_config *config,
                                    const struct kvshm_pool_opts *pool)
{
    struct kvshm_group_opts opts;
    enum kvshm_status status =
        kvs_opts_copy_item(&opts, sizeof(opts), pool->groups, group->id, "kvshm_group_opts");

    if (!status)
        status = kvs_opts_flags(opts.flags,
                                KVSHM_GROUP_DRAFTER | KVSHM_GROUP_COMPACT | KVSHM_GROUP_REPLICATED,
                                "kvshm_group_opts");
    if (!status)
        status = kvs_kind_find(opts.kind, &group->kind);
    if (status)
        return status;

    uint32_t rank_tokens = kvs_or_default(
        opts.block_tokens, kvs_or_default(pool->block_tokens, KVS_DEFAULT_BLOCK_TOKENS));
    group->span_tokens = opts.span_tokens;
    group->checkpoint_align = opts.checkpoint_align;
    group->stages = opts.stages;
    group->is_cached = config->caching && group->kind->find_hit;
    group->drops = config->drops && (opts.flags & KVSHM_GROUP_DRAFTER);
    group->compact = opts.flags & KVSHM_GROUP_COMPACT;
    group->is_replicated = opts.flags & KVSHM_GROUP_REPLICATED;
    group->kernel_block_tokens = kvs_or_default(opts.kernel_block_tokens, rank_tokens);
    group->cp_ranks = kvs_or_default(opts.cp_ranks, 1);
    group->cp_interleave = kvs_or_default(opts.cp_interleave, 1);
    group->int32_stride = opts.int32_stride;
    group->block_tokens = rank_tokens * group->cp_ranks;

    const struct kvs_range ranges[] = {
        {"cp_ranks", group->cp_ranks, 1, KVSHM_MAX_RANKS},
        {"block_tokens", rank_tokens, 1, KVSHM_MAX_TOKENS / group->cp_ranks},
        {"span_tokens", group->span_tokens, 0, KVSHM_MAX_TOKENS},
    };
    status = kvs_opts_ranges(ranges, KVS_COUNT(ranges));
    if (!status)
        status = check_divides("kernel_block_tokens", group->kernel_block_tokens, rank_tokens);
    if (!status)
        status = check_divides("cp_interleave", group->cp_interleave, rank_tokens);
    return status ? status : check_fit_for_kind(group);
}

static enum kvshm_status add_multiple(uint32_t *multiple, uint32_t n_tokens)
{
    uint64_t lcm = kvs_lcm(*multiple, n_tokens);
    const struct kvs_range range = {"the least common multiple of the block sizes", lcm, 1,
                                    KVSHM_MAX_TOKENS};

    *multiple = kvs_max((uint32_t)lcm, 1);
    return kvs_opts_ranges(&range, 1);
}

/* As in vLLM, hits are also multiples of a circular buffer's size, though it has no keys. */
static enum kvshm_status add_block_size(struct kvs_config *config, const struct kvs_group *group,
                                        uint32_t given_hash_tokens)
{
    if (group->kind->is_circular)
        return add_multiple(&config->run_tokens, group->span_tokens) ||
                       add_multiple(&config->common_tokens, group->span_tokens) ||
                       add_multiple(&config->common_tokens, group->block_tokens)
                   ? KVSHM_INVALID
                   : KVSHM_OK;
    if (!group->kind->is_paged && !group->is_cached) /* its blocks do not follow the tokens */
        return KVSHM_OK;

    config->hash_tokens = kvs_gcd(config->hash_tokens, group->block_tokens);
    if (given_hash_tokens && check_divides("hash_tokens", given_hash_tokens, group->block_tokens))
        return KVSHM_INVALID;
    return add_multiple(&config->common_tokens, group->block_tokens);
}

/* An entry has one checkpoint or none, so it must fall in the same place in all groups. */
static enum kvshm_status add_checkpoints(struct kvs_config *config, struct kvs_group *group)
{
    if (!group->is_cached)
        group->checkpoint_align = 0;
    if (!group->checkpoint_align)
        return KVSHM_OK;
    config->checkpoint_group = kvs_min(config->checkpoint_group, group->id);

    const struct kvs_group *first = &config->groups[config->checkpoint_group];
    if (group->block_tokens != first->block_tokens ||
        group->checkpoint_align != first->checkpoint_align)
        return KVS_FAIL(KVSHM_INVALID,
                        "it has checkpoints, so it needs the block_tokens and checkpoint_align of "
                        "cache group %u",
                        first->id);
    return KVSHM_OK;
}

/*
 * States are large, so their blocks stand for many tokens, and a hit that had to end with a block
 * would often be much shorter than the common prefix. Hits then end at any hash unit instead.
 */
static bool hits_may_end_in_blocks(const struct kvs_config *config)
{
    bool coarse = false;

    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++) {
        if (g->is_cached && !g->kind->hits_in_block && g->block_tokens > config->hash_tokens)
            return false;
        coarse |=
            g->cp_ranks > 1 || (g->kind->is_recurrent && g->block_tokens > config->hash_tokens);
    }
    return coarse && config->has_state && config->hash_tokens % config->run_tokens == 0;
}

static enum kvshm_status settle_units(struct kvs_config *config, uint32_t given_hash_tokens)
{
    uint32_t every = config->keep_every_tokens;

    if (given_hash_tokens && config->n_groups == 1 && config->caching &&
        given_hash_tokens != config->hash_tokens)
        return KVS_FAIL(KVSHM_INVALID, "hash_tokens is %u, but a lone group has a key for each %u",
                        given_hash_tokens, config->hash_tokens);
    if (every != KVSHM_KEEP_ALL && every % config->common_tokens)
        return KVS_FAIL(KVSHM_INVALID,
                        "keep_every_tokens is %u, but the groups' blocks end together only at "
                        "multiples of %u",
                        every, config->common_tokens);

    config->hash_tokens = kvs_or_default(given_hash_tokens, kvs_max(config->hash_tokens, 1));
    config->partial_hits = config->caching && hits_may_end_in_blocks(config);
    config->align_tokens = config->partial_hits ? config->hash_tokens : config->common_tokens;
    /* A checkpoint need not be at the end of its cell, even if hits are of whole blocks. */
    config->hits_partial_keys = config->partial_hits || config->checkpoint_group < config->n_groups;
    return KVSHM_OK;
}

static bool are_alike(const struct kvs_group *a, const struct kvs_group *b)
{
    return a->kind == b->kind && a->block_tokens == b->block_tokens &&
           a->span_tokens == b->span_tokens && a->cp_ranks == b->cp_ranks;
}

/* Alike groups are searched as one, so if one of them drops its last block, all do. */
static void join_search(struct kvs_config *config, struct kvs_group *group)
{
    for (uint32_t s = 0; s < config->n_searches; s++) {
        struct kvs_group *member = &config->groups[config->searches[s]];

        if (!are_alike(member, group))
            continue;
        group->drops |= member->drops;
        for (; member->next_alike; member = &config->groups[member->next_alike])
            member->drops = group->drops;
        member->drops = group->drops;
        member->next_alike = group->id;
        return;
    }
    config->searches[config->n_searches++] = (uint8_t)group->id;
}

/*
 * Groups that keep all their blocks are searched first, since their one scan bounds the others'
 * searches. If no group is marked as the drafter's, all of them drop their last block.
 */
static void order_searches(struct kvs_config *config)
{
    struct kvs_group *end = config->groups + config->n_groups;
    bool any_drafter = false;

    for (struct kvs_group *group = config->groups; group < end; group++)
        any_drafter |= group->drops && group->is_cached;
    for (struct kvs_group *group = config->groups; group < end; group++) {
        group->drops |= config->drops && !any_drafter;
        if (group->is_cached && group->kind->keeps_all)
            join_search(config, group);
    }
    for (struct kvs_group *group = config->groups; group < end; group++)
        if (group->is_cached && !group->kind->keeps_all)
            join_search(config, group);
}

static enum kvshm_status check_ids_fit(const struct kvs_group *group)
{
    uint64_t split = kvs_group_split(group);
    uint64_t stride = kvs_max64(split, group->int32_stride);
    uint64_t most = (UINT64_C(1) << 31) / stride;

    if (group->n_blocks > most)
        return KVS_FAIL(
            KVSHM_INVALID,
            "%u blocks of %" PRIu64 " %s each overflow 32 bits, which reach %" PRIu64 " blocks",
            group->n_blocks, stride, stride == split ? "kernel blocks" : "elements", most);
    return KVSHM_OK;
}

/* Such a block need not be cleared itself, but leaves bytes that attention can read as NaN. */
static bool overwrites_block(const struct kvs_kind *kind)
{
    return kind->is_recurrent || kind->is_circular;
}

static enum kvshm_status set_up_group(struct kvs_config *config, struct kvs_group *group)
{
    const struct kvs_kind *kind = group->kind;
    uint32_t dropped_tokens = kvs_min(config->align_tokens, group->block_tokens);

    if (group->drops && group->is_cached && dropped_tokens < config->peek_tokens)
        return KVS_FAIL(KVSHM_INVALID, "dropping %u tokens of a hit does not cover a peek of %u",
                        dropped_tokens, config->peek_tokens);

    group->keys_per_block = group->block_tokens / config->hash_tokens;
    group->clears = config->clears && !overwrites_block(kind);
    group->tokens_per_slot = 1;
    group->most_blocks = UINT32_MAX;
    /* A hit that ends inside a block holds that block until it has been copied. */
    group->extra_blocks = group->is_cached && config->align_tokens < group->block_tokens;
    group->n_blocks = group->compact
                          ? (uint32_t)kvs_compact_blocks(config->n_rows, config->draft_tokens)
                          : config->n_blocks;
    config->has_partial_keys |=
        config->hits_partial_keys ||
        (group->is_cached && kind->partial_key_tokens && group->keys_per_block > 1);
    config->trims |= kind->first_cell != NULL;

    enum kvshm_status status = kind->set_up(group, config);
    if (group->fold_cells)
        config->max_lookahead_tokens = config->max_step_tokens + config->draft_tokens;
    if (group->encoder_tokens)
        config->encoder_tokens =
            kvs_min(kvs_or_default(config->encoder_tokens, UINT32_MAX), group->encoder_tokens);
    return status ? status : check_ids_fit(group);
}

/* A hit or a chunk can end in a compressed run, so its tokens must be kept until it is finished. */
static enum kvshm_status check_run_is_kept(const struct kvs_config *config,
                                           const struct kvs_group *group)
{
    if (group->tokens_per_slot == 1 || config->run_tokens == 1)
        return KVSHM_OK;
    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++)
        if (g->kind->is_circular ? g->span_tokens % group->tokens_per_slot == 0
                                 : g->kind->first_cell && g->span_tokens >= group->tokens_per_slot)
            return KVSHM_OK;
    return KVS_FAIL(KVSHM_INVALID, "no circular buffer or window keeps its runs of %u tokens",
                    group->tokens_per_slot);
}

static enum kvshm_status blame(const struct kvs_group *group)
{
    return KVS_FAIL(KVSHM_INVALID, "cache group %u: %s", group->id, kvshm_last_error());
}

enum kvshm_status kvs_config_read_groups(struct kvs_config *config,
                                         const struct kvshm_pool_opts *opts)
{
    if (!opts->groups != !opts->n_groups)
        return KVS_FAIL(KVSHM_INVALID, "give both n_groups and groups, or neither");

    config->common_tokens = config->run_tokens = 1;
    config->max_lookahead_tokens = KVSHM_MAX_TOKENS;
    config->checkpoint_group = config->n_groups;
    config->is_paged = true;
    for (uint32_t g = 0; g < config->n_groups; g++) {
        struct kvs_group *group = &config->groups[g];

        group->id = g;
        if (read_group(group, config, opts) || add_block_size(config, group, opts->hash_tokens) ||
            add_checkpoints(config, group))
            return blame(group);

        config->is_paged &= group->kind->is_paged;
        config->has_state |= group->kind->is_recurrent;
        config->clears |= overwrites_block(group->kind) && !group->compact;
    }
    if (settle_units(config, opts->hash_tokens))
        return KVSHM_INVALID;

    order_searches(config);
    if (config->caching && !config->n_searches)
        return KVS_FAIL(KVSHM_INVALID,
                        "%s cannot be cached, and there is no cache group that can: "
                        "set KVSHM_POOL_NO_CACHING",
                        config->groups->kind->name);
    for (uint32_t g = 0; g < config->n_groups; g++)
        if (set_up_group(config, &config->groups[g]) ||
            check_run_is_kept(config, &config->groups[g]))
            return blame(&config->groups[g]);
    return KVSHM_OK;
}
