/* SPDX-License-Identifier: Apache-2.0 */
/* The cache's memory, and the ways in which a row lets go of blocks. */
#include "src/cache/coordinator.h"

#include <stdlib.h>

#include "src/base/error.h"

static void carve(struct kvs_cache *cache, const struct kvs_config *config, struct kvs_arena *arena,
                  uint64_t seed)
{
    kvs_arena_take(arena, 1, sizeof(seed)); /* the memory starts with it */
    cache->owners = kvs_arena_take(arena, config->n_rows, sizeof(*cache->owners));
    kvs_pool_carve(&cache->pool, arena, config->n_blocks, kvs_config_partial_keys(config),
                   config->eviction, seed);
    for (uint32_t g = 0; g < config->n_groups; g++) {
        const struct kvs_group *group = &config->groups[g];

        kvs_table_carve(&cache->tables[g], arena, g, config->n_rows, group->row_width);
        cache->pool_of[g] = group->compact ? &cache->compact_pools[g] : &cache->pool;
        if (group->compact)
            kvs_pool_carve(cache->pool_of[g], arena, group->n_blocks, 0, &kvs_eviction_lru, seed);
    }
}

uint64_t kvs_cache_bytes(const struct kvs_config *config)
{
    struct kvs_arena arena = {0};
    struct kvs_cache measured;

    carve(&measured, config, &arena, 0);
    return arena.used;
}

void kvs_cache_view(struct kvs_cache *cache, const struct kvs_config *config, void *memory)
{
    *cache = (struct kvs_cache){.config = *config};
    carve(cache, config, &(struct kvs_arena){.base = memory}, *(const uint64_t *)memory);
}

enum kvshm_status kvs_cache_open(struct kvs_cache *cache, const struct kvs_config *config,
                                 void *memory, uint64_t seed)
{
    *(uint64_t *)memory = seed;
    kvs_cache_view(cache, config, memory);
    for (uint32_t g = 0; g < config->n_groups; g++) {
        cache->scratch[g] = calloc(config->groups[g].row_width, sizeof(int32_t));
        if (!cache->scratch[g]) {
            kvs_cache_close(cache);
            return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a row of group %u", g);
        }
    }
    return kvs_pool_open(&cache->pool);
}

void kvs_cache_format(struct kvs_cache *cache)
{
    kvs_pool_format(&cache->pool);
    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        if (cache->config.groups[g].compact)
            kvs_pool_format(cache->pool_of[g]);
}

void kvs_cache_close(struct kvs_cache *cache)
{
    kvs_pool_close(&cache->pool);
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        free(cache->scratch[g]);
        cache->scratch[g] = NULL;
    }
}

uint32_t kvs_cache_max_clears(const struct kvs_config *config)
{
    uint64_t cells = 0;

    for (uint32_t g = 0; g < config->n_groups; g++)
        if (config->groups[g].clears)
            cells += (uint64_t)config->n_rows * config->groups[g].row_width;
    return (uint32_t)kvs_min64(cells, config->n_blocks - 1);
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
        blocks +=
            count_blocks(cache, g, row, kvs_group_first_cell(&cache->config.groups[g], n_tokens));
    return blocks;
}

static void release_cells(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t first,
                          uint32_t n)
{
    struct kvs_pool *pool = cache->pool_of[group];
    const int32_t *ids = kvs_table_row(&cache->tables[group], row) + first;

    if (pool->eviction->label && n) {
        const struct kvs_owner *owner = &cache->owners[row];
        uint32_t block_tokens = cache->config.groups[group].block_tokens;
        const struct kvs_release release = {
            ids, n, kvs_min(n, kvs_excess(owner->hit_tokens / block_tokens, first)),
            kvs_excess(owner->prompt_tokens / block_tokens, first), owner->eviction_class};

        pool->eviction->label(pool, &release);
    }
    kvs_pool_release(pool, ids, n);
}

void kvs_cache_trim_group(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t first)
{
    struct kvs_table *table = &cache->tables[group];
    uint32_t old_first = table->rows[row].first;

    if (first <= old_first)
        return;
    release_cells(cache, group, row, old_first, first - old_first);
    kvs_table_trim(table, row, first);
}

void kvs_cache_trim(struct kvs_cache *cache, uint32_t row, uint32_t n_tokens, uint64_t step)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        struct kvs_block *blocks = cache->pool_of[g]->blocks;
        const int32_t *ids = kvs_table_row(&cache->tables[g], row);
        uint32_t first = kvs_group_first_cell(&cache->config.groups[g], n_tokens);

        /* A later step may have given one its key, and could not find it here to take that back. */
        for (uint32_t cell = cache->tables[g].rows[row].first; cell < first; cell++)
            if (blocks[ids[cell]].written_step > step)
                blocks[ids[cell]].written_step = step;
        kvs_cache_trim_group(cache, g, row, first);
    }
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

void kvs_cache_shrink(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t length)
{
    struct kvs_table *table = &cache->tables[group];
    uint32_t from = kvs_max(length, table->rows[row].first);

    release_cells(cache, group, row, from, kvs_excess(table->rows[row].length, from));
    kvs_table_cut(table, row, length);
}

static bool ends_in_visible_block(const struct kvs_cache *cache, const struct kvs_group *group,
                                  uint32_t row, uint32_t n_tokens)
{
    if (group->kind->content != KVSHM_CONTENT_TOKENS || n_tokens % group->block_tokens == 0)
        return false;

    int32_t id = kvs_table_row(&cache->tables[group->id], row)[n_tokens / group->block_tokens];
    return kvs_block_has_key(&cache->pool.blocks[id]) || cache->pool.blocks[id].refs > 1;
}

/* Computing the start of a block again costs less than a copy, and cannot fail for lack of room. */
uint32_t kvs_cache_roll_back(struct kvs_cache *cache, struct kvs_row_state *row_state,
                             uint32_t n_tokens)
{
    const struct kvs_config *config = &cache->config;

    for (uint32_t g = 0; g < config->n_groups; g++)
        if (ends_in_visible_block(cache, &config->groups[g], row_state->row, n_tokens))
            n_tokens = kvs_round_down(n_tokens, config->common_tokens);
    if (!n_tokens || !kvs_cache_can_resume(cache, row_state->row, n_tokens))
        return 0;

    for (uint32_t g = 0; g < config->n_groups; g++) {
        const struct kvs_group *group = &config->groups[g];
        struct kvs_row *record = &cache->tables[g].rows[row_state->row];

        if (group->kind->content != KVSHM_CONTENT_TOKENS)
            continue;
        kvs_cache_shrink(cache, g, row_state->row, kvs_ceil_div(n_tokens, group->block_tokens));
        record->keyed = kvs_min(record->keyed, n_tokens / group->block_tokens);
        record->offered = kvs_min(record->offered, record->keyed);
    }
    *row_state = (struct kvs_row_state){.row = row_state->row};
    return n_tokens;
}

void kvs_cache_release(struct kvs_cache *cache, struct kvs_row_state *row_state)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        kvs_cache_shrink(cache, g, row_state->row, 0);
    *row_state = (struct kvs_row_state){.row = row_state->row};
}

void kvs_cache_end_copies(struct kvs_cache *cache, const struct kvs_block_ops *ops)
{
    for (uint32_t g = 0; ops->n_copies && g < cache->config.n_groups; g++)
        for (uint32_t i = 0; i < ops->n_copies; i++)
            if (ops->copies[i].group == g)
                kvs_pool_unpin(cache->pool_of[g], ops->held[i]);
}
