/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/rebuild.h"

#include "src/cache/pool/pool_rebuild.h"

/*
 * Give the rows' blocks the newest places in the order of release, last block first. So what was
 * running is evicted last. A second rebuild after a crash only changes that order.
 */
static void release_rows(struct kvs_pool *pool, struct kvs_table *table)
{
    for (uint32_t row = 0; row < table->n_rows; row++) {
        const int32_t *ids = kvs_table_row(table, row);

        for (uint32_t cell = kvs_min(table->rows[row].length, table->width); cell--;)
            if (ids[cell] != KVSHM_NULL_BLOCK)
                kvs_pool_restamp(pool, (uint32_t)ids[cell]);
    }
    kvs_table_clear(table);
}

enum kvshm_status kvs_cache_rebuild(struct kvs_cache *cache, uint64_t committed)
{
    memset(cache->owners, 0, cache->config.n_rows * sizeof(*cache->owners));
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        struct kvs_pool *pool = cache->pool_of[g];

        release_rows(pool, &cache->tables[g]);
        if (!cache->config.groups[g].compact)
            continue;
        kvs_pool_forget_pins(pool);
        if (kvs_pool_rebuild(pool, 0))
            return KVSHM_NO_MEMORY;
    }
    return kvs_pool_rebuild(&cache->pool, committed);
}
