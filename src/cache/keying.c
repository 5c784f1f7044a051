/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/keying.h"

/*
 * How many of n_tokens may get keys. A hit ends at a multiple of align_tokens, so blocks after the
 * last such multiple are of no use yet, except for the one block that a drafter's group drops.
 */
static uint32_t key_limit(const struct kvs_config *config, const struct kvs_group *group,
                          uint32_t n_tokens)
{
    uint32_t settled = kvs_excess(n_tokens, kvs_config_unsettled_tokens(config));

    if (config->n_groups == 1)
        return settled;
    if (config->partial_hits)
        return group->drops ? settled : n_tokens;

    uint32_t aligned = kvs_round_down(n_tokens, config->align_tokens);
    if (!group->drops || !aligned)
        return aligned;
    return kvs_min(settled, kvs_round_down(settled, config->align_tokens) + group->block_tokens);
}

/* The key of the prefix that ends at `end`. Its event will list the last n_tokens of that. */
static struct kvs_grant grant_of(const struct kvs_keying *keying, const struct kvs_group *group,
                                 uint32_t end, uint32_t n_tokens, uint64_t step)
{
    return (struct kvs_grant){
        .key = &keying->prefix->keys[end / keying->config->hash_tokens - 1],
        .step = step,
        .group = group->id,
        .first_token = end - n_tokens,
        .n_tokens = n_tokens,
        .owner = keying->prefix->owner,
    };
}

/*
 * A spare block of the output has just got its key. An answer may end anywhere, so the latest ones
 * are kept as if they were not spare. Demote the one that no resume can need from now on.
 */
static void demote_superseded(struct kvs_cache *cache, const struct kvs_group *group,
                              const struct kvs_keying *keying, uint32_t cell)
{
    uint32_t period = keying->config->common_tokens / group->block_tokens;
    uint32_t back = (uint32_t)kvs_round_up(period + group->resume_cells - 1, period);

    if (cell < keying->prefix->prompt_tokens / group->block_tokens + back ||
        group->kind->keeps(group, keying, cell - back) != KVS_KEEP_SPARE)
        return;

    const struct kvs_key *key = kvs_group_key(group, keying->prefix->keys, cell - back);
    uint32_t oldest = kvs_index_find(&cache->pool.index, key, group->id);

    /* If the same answer was given before, the row's own block is the newest with that key. */
    kvs_pool_demote(&cache->pool, kvs_pool_hit_of(&cache->pool, kvs_index_newest_duplicate(
                                                                    &cache->pool.index, oldest)));
}

/* Decide on the block in a cell of a kind that does not keep all. Returns whether it gets a key. */
static bool choose_block(struct kvs_cache *cache, const struct kvs_group *group,
                         const struct kvs_keying *keying, uint32_t cell, int32_t id)
{
    enum kvs_keep keep = group->kind->keeps(group, keying, cell);

    if (keep == KVS_KEEP_NOT)
        return false;
    kvs_pool_set_spare(&cache->pool, id, keep == KVS_KEEP_SPARE);
    if (keep == KVS_KEEP_SPARE)
        demote_superseded(cache, group, keying, cell);
    return true;
}

static void key_blocks(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                       const struct kvs_keying *keying, uint32_t end_cell, uint64_t step)
{
    const struct kvs_key *keys = keying->prefix->keys;
    const int32_t *ids = kvs_table_row(&cache->tables[group->id], row);
    struct kvs_row *record = &cache->tables[group->id].rows[row];
    uint32_t end = kvs_min(end_cell, kvs_min(keying->limit_tokens, keying->prefix->hashed_tokens) /
                                         group->block_tokens);

    for (uint32_t cell = record->keyed; cell < end; cell++) {
        if (ids[cell] == KVSHM_NULL_BLOCK ||
            (group->kind->keeps && !choose_block(cache, group, keying, cell, ids[cell])))
            continue;
        if (cell + KVS_INDEX_AHEAD < end)
            kvs_index_prefetch(&cache->pool.index,
                               kvs_group_key(group, keys, cell + KVS_INDEX_AHEAD), group->id);
        const struct kvs_grant grant =
            grant_of(keying, group, (cell + 1) * group->block_tokens, group->block_tokens, step);
        kvs_pool_give_key(&cache->pool, (uint32_t)ids[cell], &grant);
    }
    record->keyed = kvs_max(record->keyed, end);
}

/* Give the block in a cell the key of n_tokens: as its own key if the cell ends there. */
static void key_cell(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                     uint32_t cell, const struct kvs_keying *keying, uint32_t n_tokens,
                     uint64_t step)
{
    uint32_t id = (uint32_t)kvs_table_row(&cache->tables[group->id], row)[cell];
    bool is_whole = n_tokens == (cell + 1) * group->block_tokens;

    if (n_tokens > keying->prefix->hashed_tokens)
        return;

    const struct kvs_grant grant =
        grant_of(keying, group, n_tokens,
                 is_whole ? group->block_tokens : keying->config->hash_tokens, step);
    if (is_whole) {
        kvs_pool_give_key(&cache->pool, id, &grant);
    } else {
        kvs_pool_give_partial_key(&cache->pool, id, &grant);
        cache->tables[group->id].rows[row].partial_tokens = n_tokens;
    }
}

static void give_partial_key(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row,
                             const struct kvs_keying *keying, uint64_t step)
{
    uint32_t partial = group->kind->partial_key_tokens(group, keying);

    if (partial % group->block_tokens)
        key_cell(cache, group, row, partial / group->block_tokens, keying, partial, step);
}

void kvs_cache_key_checkpoint(struct kvs_cache *cache, uint32_t row,
                              const struct kvs_prefix *prefix, const struct kvs_reach *reach,
                              uint64_t step)
{
    const struct kvs_config *config = &cache->config;

    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++) {
        if (!g->checkpoint_align)
            continue;

        const struct kvs_keying keying = {config, prefix,
                                          .limit_tokens = key_limit(config, g, reach->end_tokens)};
        uint32_t cell = kvs_group_cells(g, reach).start;

        if (!prefix->gets_no_keys)
            key_blocks(cache, g, row, &keying, cell, step);
        cache->tables[g->id].rows[row].keyed = cell + 1; /* its state is not that of its end */
        if (!prefix->gets_no_keys &&
            g->kind->keeps_checkpoint(g, config, prefix, reach->checkpoint_tokens))
            key_cell(cache, g, row, cell, &keying, reach->checkpoint_tokens, step);
    }
}

void kvs_cache_give_keys(struct kvs_cache *cache, struct kvs_row_state *row_state,
                         const struct kvs_prefix *prefix, uint32_t n_tokens, bool ends_step,
                         uint64_t step)
{
    const struct kvs_config *config = &cache->config;

    if (!config->caching || prefix->gets_no_keys)
        row_state->due_tokens = UINT32_MAX;
    if (n_tokens < row_state->due_tokens)
        return;

    for (uint32_t g = 0; g < config->n_groups; g++) {
        const struct kvs_group *group = &config->groups[g];
        uint32_t limit = key_limit(config, group, n_tokens);
        const struct kvs_keying keying = {config, prefix, limit, ends_step && limit == n_tokens};

        if (!group->is_cached)
            continue;
        key_blocks(cache, group, row_state->row, &keying, UINT32_MAX, step);
        if (config->has_partial_keys && group->kind->partial_key_tokens)
            give_partial_key(cache, group, row_state->row, &keying, step);
    }

    /* Nothing is due before the next hash unit is full, unless some keys could not be given yet. */
    uint32_t units = kvs_round_down(n_tokens, config->hash_tokens);
    bool caught_up =
        prefix->hashed_tokens >= units && n_tokens - units >= kvs_config_unsettled_tokens(config);
    row_state->due_tokens = caught_up ? units + config->hash_tokens : 0;
}

/* Only cells that key_blocks() has passed over, and that the row's own steps have written. */
void kvs_cache_key_last(struct kvs_cache *cache, uint32_t row, const struct kvs_prefix *prefix,
                        uint32_t n_tokens, uint64_t step)
{
    const struct kvs_config *config = &cache->config;

    if (!config->eviction->keeps_more || prefix->gets_no_keys)
        return;
    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++) {
        if (!g->is_cached || !g->kind->keeps || !g->kind->is_paged)
            continue;

        const struct kvs_keying keying = {.config = config, .prefix = prefix};
        const struct kvs_row *record = &cache->tables[g->id].rows[row];
        const int32_t *ids = kvs_table_row(&cache->tables[g->id], row);
        uint32_t end = kvs_min(record->keyed, key_limit(config, g, n_tokens) / g->block_tokens);

        for (uint32_t cell =
                 kvs_max(record->first, cache->owners[row].hit_tokens / g->block_tokens);
             cell < end; cell++)
            if (ids[cell] != KVSHM_NULL_BLOCK && !kvs_block_has_key(&cache->pool.blocks[ids[cell]]))
                key_cell(cache, g, row, cell, &keying, (cell + 1) * g->block_tokens, step);
    }
}

uint32_t kvs_cache_chunk_end(const struct kvs_cache *cache, const struct kvs_prefix *prefix,
                             uint32_t start, uint32_t end)
{
    const struct kvs_config *config = &cache->config;

    for (uint32_t g = 0; config->caching && g < config->n_groups; g++)
        if (config->groups[g].kind->chunk_end)
            end = config->groups[g].kind->chunk_end(&config->groups[g], config, prefix, start, end);
    return end;
}

/* A block has the same cell in every row, but for a checkpoint, which its own step cannot hit. */
bool kvs_cache_keys_were_hit(const struct kvs_cache *cache, uint32_t row, uint32_t other_row)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_table *table = &cache->tables[g];
        const int32_t *ids = kvs_table_row(table, row);
        const int32_t *others = kvs_table_row(table, other_row);

        for (uint32_t cell = table->rows[row].undo_keyed; cell < table->rows[row].keyed; cell++)
            if (ids[cell] == others[cell] && ids[cell] != KVSHM_NULL_BLOCK)
                return true;
    }
    return false;
}

void kvs_cache_drop_unwritten(struct kvs_cache *cache, uint32_t row, uint64_t first_step)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_table *table = &cache->tables[g];
        const int32_t *ids = kvs_table_row(table, row);

        for (uint32_t cell = table->rows[row].first; cell < table->rows[row].length; cell++)
            kvs_pool_drop_keys(cache->pool_of[g], (uint32_t)ids[cell], first_step);
    }
}
