/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/coordinator.h"

#include <stdlib.h>

#include "src/base/error.h"
#include "src/cache/pool/retention.h"

static void carve(struct kvs_cache *cache, const struct kvs_config *config, struct kvs_arena *arena,
                  uint64_t seed)
{
    kvs_arena_take(arena, 1, sizeof(seed)); /* the index's seed comes first */
    cache->owners = kvs_arena_take(arena, config->n_rows, sizeof(*cache->owners));
    kvs_pool_carve(&cache->pool, arena, config->n_blocks, kvs_config_partial_keys(config),
                   config->eviction, seed);
    for (uint32_t g = 0; g < config->n_groups; g++) {
        const struct kvs_group *group = &config->groups[g];

        kvs_table_carve(&cache->tables[g], arena, g, config->n_rows, group->row_width,
                        group->fold_cells);
        cache->pool_of[g] = group->compact ? &cache->compact_pools[g] : &cache->pool;
        if (group->compact)
            kvs_pool_carve(cache->pool_of[g], arena, group->n_blocks, 0, &kvs_eviction_lru, seed);
    }
    cache->owner_names = kvs_arena_take(arena, config->n_rows, sizeof(*cache->owner_names));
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

enum kvshm_status kvs_cache_unfold(struct kvs_cache *cache)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        if (kvs_table_unfold(&cache->tables[g]))
            return KVSHM_NO_MEMORY;
    return KVSHM_OK;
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
    return kvs_cache_unfold(cache) ? KVSHM_NO_MEMORY : kvs_pool_open(&cache->pool);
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
        kvs_table_close(&cache->tables[g]);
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

void kvs_cache_invalidate(struct kvs_cache *cache)
{
    kvs_pool_invalidate(&cache->pool);
    kvs_retention_end_pins(&cache->pool);
}

void kvs_cache_count_blocks(const struct kvs_cache *cache, struct kvshm_stats *stats)
{
    const struct kvs_pool *pool = &cache->pool;
    uint32_t n_free = kvs_pool_free_blocks(pool);

    stats->evictions = pool->counters->evictions;
    stats->active_blocks = pool->n_blocks - 1 - n_free;
    stats->pinned_blocks = pool->counters->pinned;
    stats->empty_blocks = kvs_pool_empty_blocks(pool);
    stats->cached_blocks = n_free - stats->empty_blocks;
    stats->min_free_blocks = pool->counters->min_free;
}
