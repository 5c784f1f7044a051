/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/row.h"

/* For NULL, a visit without keys. */
static struct kvs_visit visit_of(const struct kvs_config *config, const struct kvs_prefix *prefix)
{
    struct kvs_visit visit = {.pool_keys =
                                  (uint64_t)config->n_blocks *
                                  kvs_max(config->groups[config->searches[0]].keys_per_block, 1)};

    if (prefix) {
        visit.keys = prefix->keys;
        visit.n_keys = prefix->hashed_tokens / config->hash_tokens;
        visit.n_prompt_keys = kvs_min(visit.n_keys, prefix->prompt_tokens / config->hash_tokens);
    }
    return visit;
}

void kvs_cache_set_owner(struct kvs_cache *cache, uint32_t row, const struct kvs_owner *owner,
                         const struct kvs_prefix *prefix)
{
    const struct kvs_visit visit = visit_of(&cache->config, prefix);
    uint32_t early = cache->owners[row].early; /* the allocation may have set it */

    cache->owners[row] = *owner;
    cache->owners[row].early = early;
    kvs_pool_begin_visit(&cache->pool, &visit);
}

static uint32_t count_blocks(const struct kvs_cache *cache, uint32_t group, uint32_t row,
                             uint32_t end)
{
    const struct kvs_table *table = &cache->tables[group];
    const int32_t *ids = kvs_table_row(table, row);
    uint32_t n = 0;

    for (uint32_t cell = table->rows[row].first; cell < end; cell++)
        n += ids[cell] != KVSHM_NULL_BLOCK;
    return cache->config.groups[group].compact ? 0 : n;
}

uint64_t kvs_cache_held_blocks(const struct kvs_cache *cache, uint32_t row)
{
    uint64_t blocks = 0;

    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        blocks += count_blocks(cache, g, row, cache->tables[g].rows[row].length);
    return blocks;
}

uint64_t kvs_cache_passed_blocks(const struct kvs_cache *cache, uint32_t row, uint32_t n_tokens)
{
    uint64_t blocks = 0;

    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        blocks += count_blocks(cache, g, row,
                               kvs_group_first_held_cell(&cache->config.groups[g], n_tokens));
    return blocks;
}

void kvs_cache_label_early(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t cell,
                           int32_t id)
{
    struct kvs_pool *pool = cache->pool_of[group];
    uint32_t keys_per_block = cache->config.groups[group].keys_per_block;
    const struct kvs_release release = {&id, 1, cell * keys_per_block, keys_per_block,
                                        &cache->owners[row].early};

    kvs_pool_label(pool, &release);
}

/* `is_last`: the policy has been told of the sequence's end, which a later turn may resume from. */
static void release_cells(struct kvs_cache *cache, uint32_t g, uint32_t row, struct kvs_cells cells,
                          bool is_last)
{
    const struct kvs_group *group = &cache->config.groups[g];
    struct kvs_pool *pool = cache->pool_of[g];
    struct kvs_owner *owner = &cache->owners[row];
    const int32_t *ids = kvs_table_row(&cache->tables[g], row);
    const struct kvs_release release = {ids + cells.start, kvs_excess(cells.end, cells.start),
                                        cells.start * group->keys_per_block, group->keys_per_block,
                                        is_last ? NULL : &owner->early};

    for (uint32_t cell = cells.start; group->kind->keeps && cell < cells.end; cell++)
        if (is_last || (cell + 1) * group->block_tokens > owner->prompt_tokens)
            kvs_pool_set_spare(pool, ids[cell], false);
    kvs_pool_label(pool, &release);
    kvs_pool_release(pool, release.ids, release.n_ids);
}

void kvs_cache_trim_group(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t first)
{
    struct kvs_table *table = &cache->tables[group];
    uint32_t old_first = table->rows[row].first;

    if (first <= old_first)
        return;
    release_cells(cache, group, row, (struct kvs_cells){old_first, first}, false);
    kvs_table_trim(table, row, first);
}

uint32_t kvs_cache_trim(struct kvs_cache *cache, uint32_t row, uint32_t n_tokens, uint64_t step)
{
    uint32_t next = UINT32_MAX;

    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const int32_t *ids = kvs_table_row(&cache->tables[g], row);
        uint32_t first = kvs_group_first_held_cell(&cache->config.groups[g], n_tokens);

        /*
         * A step in flight may have given one of these blocks its key. If that step is discarded,
         * the block will no longer be in the row to be found. Its KV is complete by now, so let the
         * key depend on the committed step instead.
         */
        for (uint32_t cell = cache->tables[g].rows[row].first; cell < first; cell++)
            kvs_pool_mark_written(cache->pool_of[g], ids[cell], step);
        kvs_cache_trim_group(cache, g, row, first);
        next = kvs_min(next, kvs_group_first_cell_moves(&cache->config.groups[g], n_tokens));
    }
    return next;
}

bool kvs_cache_can_resume(const struct kvs_cache *cache, uint32_t row, uint32_t n_tokens)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_group *group = &cache->config.groups[g];
        const int32_t *ids = kvs_table_row(&cache->tables[g], row);
        uint32_t end = group->kind->keeps_all ? 0 : kvs_ceil_div(n_tokens, group->block_tokens);

        for (uint32_t cell = kvs_group_first_cell(group, n_tokens); cell < end; cell++)
            if (ids[cell] == KVSHM_NULL_BLOCK)
                return false;
    }
    return true;
}

static void shrink(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t length,
                   bool is_last)
{
    struct kvs_table *table = &cache->tables[group];
    const struct kvs_cells cells = {kvs_max(length, table->rows[row].first),
                                    table->rows[row].length};

    release_cells(cache, group, row, cells, is_last);
    kvs_table_cut(table, row, length);
}

void kvs_cache_shrink(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t length)
{
    shrink(cache, group, row, length, false);
}

/* Whether going on from n_tokens would write into a block that others hold or can hit. */
static bool ends_in_visible_block(const struct kvs_cache *cache, const struct kvs_group *group,
                                  uint32_t row, uint32_t n_tokens)
{
    if (!group->kind->is_paged || n_tokens % group->block_tokens == 0)
        return false;

    int32_t id = kvs_table_row(&cache->tables[group->id], row)[n_tokens / group->block_tokens];
    return kvs_block_has_key(&cache->pool.blocks[id]) || cache->pool.blocks[id].refs > 1;
}

/* Computing the start of a block again costs less than a copy, and cannot fail for lack of room. */
uint32_t kvs_cache_roll_back(struct kvs_cache *cache, struct kvs_row_state *row_state,
                             uint32_t n_tokens)
{
    const struct kvs_config *config = &cache->config;

    n_tokens = kvs_round_down(n_tokens, config->run_tokens);
    for (uint32_t g = 0; g < config->n_groups; g++)
        if (ends_in_visible_block(cache, &config->groups[g], row_state->row, n_tokens))
            n_tokens = kvs_round_down(n_tokens, config->common_tokens);
    if (!n_tokens || !kvs_cache_can_resume(cache, row_state->row, n_tokens))
        return 0;

    for (uint32_t g = 0; g < config->n_groups; g++) {
        const struct kvs_group *group = &config->groups[g];
        struct kvs_row *record = &cache->tables[g].rows[row_state->row];

        if (!group->kind->is_paged)
            continue;
        kvs_cache_shrink(cache, g, row_state->row, kvs_ceil_div(n_tokens, group->block_tokens));
        record->keyed = kvs_min(record->keyed, n_tokens / group->block_tokens);
        record->offered = kvs_min(record->offered, record->keyed);
    }
    *row_state = (struct kvs_row_state){.row = row_state->row};
    return n_tokens;
}

void kvs_cache_release(struct kvs_cache *cache, struct kvs_row_state *row_state,
                       const struct kvs_prefix *finished)
{
    const struct kvs_visit visit = visit_of(&cache->config, finished);
    struct kvs_owner *owner = &cache->owners[row_state->row];

    kvs_pool_end_visit(&cache->pool, &visit, owner->early);
    owner->early = 0;
    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        shrink(cache, g, row_state->row, 0, true);
    *row_state = (struct kvs_row_state){.row = row_state->row};
}
