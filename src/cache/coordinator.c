/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/coordinator.h"

#include <stdlib.h>

#include "src/base/error.h"

static void carve(struct kvs_cache *cache, const struct kvs_config *config, struct kvs_arena *arena,
                  uint64_t seed)
{
    kvs_pool_carve(&cache->pool, arena, config->n_blocks, config->eviction, seed);
    for (uint32_t g = 0; g < config->n_groups; g++)
        kvs_table_carve(&cache->tables[g], arena, g, config->n_rows, config->groups[g].row_width);
}

uint64_t kvs_cache_bytes(const struct kvs_config *config)
{
    struct kvs_arena arena = {0};
    struct kvs_cache measured;

    carve(&measured, config, &arena, 0);
    return arena.used;
}

enum kvshm_status kvs_cache_open(struct kvs_cache *cache, const struct kvs_config *config,
                                 void *memory, uint64_t seed)
{
    struct kvs_arena arena = {.base = memory};

    *cache = (struct kvs_cache){.config = *config};
    for (uint32_t g = 0; g < config->n_groups; g++) {
        cache->scratch[g] = calloc(config->groups[g].row_width, sizeof(int32_t));
        if (!cache->scratch[g]) {
            kvs_cache_close(cache);
            return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a row of group %u", g);
        }
    }
    carve(cache, config, &arena, seed);
    kvs_pool_format(&cache->pool);
    return KVSHM_OK;
}

void kvs_cache_close(struct kvs_cache *cache)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        free(cache->scratch[g]);
        cache->scratch[g] = NULL;
    }
}

/* Any prefix of a full-attention hit is a hit too, so one pass over the groups settles it. */
uint32_t kvs_cache_lookup(struct kvs_cache *cache, const struct kvs_key *keys, uint32_t n_tokens)
{
    const struct kvs_config *config = &cache->config;
    uint32_t length = config->caching ? n_tokens - 1 : 0; /* the last token gives the logits */

    for (uint32_t g = 0; g < config->n_groups; g++) {
        const struct kvs_group *group = &config->groups[g];

        length = group->kind->find_hit(group, &cache->pool.index, keys, length, cache->scratch[g]);
        length = kvs_round_down(length, config->align_tokens);
    }
    return length;
}

/* Checks the rows' widths, and counts the blocks that would leave the free queue. */
static enum kvshm_status measure(const struct kvs_cache *cache, uint32_t row,
                                 const struct kvs_ask *ask, uint64_t *demand)
{
    uint32_t reach_tokens = kvs_max(ask->slot_tokens, ask->external_tokens);
    uint64_t for_slots = 0;
    uint64_t for_whole = 0;
    uint64_t idle_hits = 0;

    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_group *group = &cache->config.groups[g];
        uint32_t n_hit = ask->hit_tokens / group->block_tokens;
        uint32_t held = cache->tables[g].rows[row].length + n_hit;
        uint32_t n_new = kvs_excess(kvs_ceil_div(reach_tokens, group->block_tokens), held);
        enum kvshm_status status = kvs_table_check_room(&cache->tables[g], row, n_hit + n_new);

        if (status)
            return status;
        for_slots += n_new;
        if (ask->whole_tokens)
            for_whole += kvs_excess(group->kind->footprint(group, ask->whole_tokens), held);
        for (uint32_t i = 0; i < n_hit; i++)
            idle_hits += cache->pool.blocks[cache->scratch[g][i]].refs == 0;
    }
    *demand = idle_hits + (for_whole > for_slots ? for_whole : for_slots);
    return KVSHM_OK;
}

/*
 * Grow every group's row to cover n_tokens; a row that is longer already stays as it is. Returns
 * the tokens that all the rows now have room for. measure() has shown that nothing will refuse.
 */
static uint32_t grow(struct kvs_cache *cache, uint32_t row, uint32_t n_tokens)
{
    uint32_t room_tokens = UINT32_MAX;

    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        struct kvs_table *table = &cache->tables[g];
        uint32_t block_tokens = cache->config.groups[g].block_tokens;
        uint32_t n = kvs_excess(kvs_ceil_div(n_tokens, block_tokens), table->rows[row].length);

        if (n && kvs_pool_take(&cache->pool, n, cache->scratch[g]) == KVSHM_OK)
            kvs_table_append(table, row, cache->scratch[g], n);
        room_tokens = kvs_min(room_tokens, table->rows[row].length * block_tokens);
    }
    return room_tokens;
}

enum kvshm_status kvs_cache_allocate(struct kvs_cache *cache, struct kvs_hold *hold,
                                     const struct kvs_ask *ask, uint64_t *missing)
{
    uint32_t n_free = kvs_pool_free_blocks(&cache->pool);
    uint64_t demand;
    enum kvshm_status status = measure(cache, hold->row, ask, &demand);

    if (status)
        return status;
    if (demand + ask->watermark_blocks > n_free) {
        *missing = demand + ask->watermark_blocks - n_free;
        return KVS_FAIL(KVSHM_NO_ROOM, "needs %" PRIu64 " blocks%s, %u are free",
                        demand + ask->watermark_blocks,
                        ask->watermark_blocks ? " with the watermark" : "", n_free);
    }

    /* Every group holds its hit before any group takes a block, which might evict that hit. */
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        struct kvs_table *table = &cache->tables[g];

        table->rows[hold->row].undo_length = table->rows[hold->row].length;
        if (ask->hit_tokens) {
            uint32_t n_hit = ask->hit_tokens / cache->config.groups[g].block_tokens;

            kvs_pool_hold(&cache->pool, cache->scratch[g], n_hit);
            kvs_table_append(table, hold->row, cache->scratch[g], n_hit);
            hold->keyed_tokens = ask->hit_tokens;
        }
    }
    if (ask->external_tokens)
        grow(cache, hold->row, ask->external_tokens);
    hold->room_tokens = grow(cache, hold->row, ask->slot_tokens);
    kvs_cache_give_keys(cache, hold, ask->keys, ask->key_tokens, ask->step);
    return KVSHM_OK;
}

void kvs_cache_give_keys(struct kvs_cache *cache, struct kvs_hold *hold, const struct kvs_key *keys,
                         uint32_t key_tokens, uint64_t step)
{
    if (!kvs_cache_keys_due(cache, hold, key_tokens))
        return;
    key_tokens = kvs_round_down(key_tokens, cache->config.align_tokens);

    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_group *group = &cache->config.groups[g];
        const int32_t *ids = kvs_table_row(&cache->tables[g], hold->row);
        uint32_t end = key_tokens / group->block_tokens;

        for (uint32_t i = hold->keyed_tokens / group->block_tokens; i < end; i++) {
            if (i + KVS_INDEX_AHEAD < end)
                kvs_index_prefetch(&cache->pool.index,
                                   kvs_group_key(group, keys, i + KVS_INDEX_AHEAD), g);
            kvs_pool_give_key(&cache->pool, (uint32_t)ids[i], kvs_group_key(group, keys, i), g,
                              step);
        }
    }
    hold->keyed_tokens = key_tokens;
}

bool kvs_cache_keys_were_hit(const struct kvs_cache *cache, const struct kvs_hold *hold,
                             uint32_t from_tokens)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const int32_t *ids = kvs_table_row(&cache->tables[g], hold->row);
        uint32_t block_tokens = cache->config.groups[g].block_tokens;

        for (uint32_t i = from_tokens / block_tokens; i < hold->keyed_tokens / block_tokens; i++)
            if (cache->pool.blocks[ids[i]].refs > 1)
                return true;
    }
    return false;
}

static void shrink(struct kvs_cache *cache, struct kvs_table *table, uint32_t row, uint32_t length)
{
    kvs_pool_release(&cache->pool, kvs_table_row(table, row) + length,
                     kvs_excess(table->rows[row].length, length));
    kvs_table_cut(table, row, length);
}

void kvs_cache_undo(struct kvs_cache *cache, struct kvs_hold *hold, const struct kvs_hold *before)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        struct kvs_table *table = &cache->tables[g];
        const int32_t *ids = kvs_table_row(table, hold->row);
        uint32_t block_tokens = cache->config.groups[g].block_tokens;

        for (uint32_t i = before->keyed_tokens / block_tokens;
             i < hold->keyed_tokens / block_tokens; i++)
            kvs_pool_drop_key(&cache->pool, (uint32_t)ids[i]);
        /* With the room unchanged no row grew, and undo_length may be an older allocation's. */
        if (hold->room_tokens != before->room_tokens)
            shrink(cache, table, hold->row, table->rows[hold->row].undo_length);
    }
    *hold = *before;
}

void kvs_cache_drop_unwritten(struct kvs_cache *cache, const struct kvs_hold *hold,
                              uint64_t committed)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const int32_t *ids = kvs_table_row(&cache->tables[g], hold->row);

        for (uint32_t i = 0; i < cache->tables[g].rows[hold->row].length; i++)
            if (cache->pool.blocks[ids[i]].written_step > committed)
                kvs_pool_drop_key(&cache->pool, (uint32_t)ids[i]);
    }
}

uint64_t kvs_cache_held_blocks(const struct kvs_cache *cache, const struct kvs_hold *hold)
{
    uint64_t blocks = 0;

    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        blocks += cache->tables[g].rows[hold->row].length;
    return blocks;
}

void kvs_cache_release(struct kvs_cache *cache, struct kvs_hold *hold)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        shrink(cache, &cache->tables[g], hold->row, 0);
    hold->room_tokens = 0;
    hold->keyed_tokens = 0;
}
