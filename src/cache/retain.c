/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/retain.h"

#include <stdlib.h>

#include "src/base/error.h"

/* `ids` has room for a block of each cache group for each key. Returns the count. */
static uint32_t find_blocks(const struct kvs_cache *cache, const struct kvs_key *keys,
                            uint32_t n_keys, int32_t *ids)
{
    int32_t last[KVSHM_MAX_GROUPS] = {0}; /* one block can have several of the keys */
    uint32_t n = 0;

    for (uint32_t i = 0; i < n_keys; i++) {
        for (uint32_t g = 0; g < cache->config.n_groups; g++) {
            int32_t id = (int32_t)kvs_pool_find(&cache->pool, &keys[i], g);

            if (id != KVSHM_NULL_BLOCK && id != last[g])
                last[g] = ids[n++] = id;
        }
    }
    return n;
}

/*
 * Leave out two sorts of block that may still change. One has a key from a step that has not
 * committed, which could yet be taken back. The other has only a partial key and is in a row, whose
 * sequence may go on writing to it.
 */
static uint32_t keep_finished(const struct kvs_pool *pool, int32_t *ids, uint32_t n,
                              uint64_t committed)
{
    uint32_t n_kept = 0;

    for (uint32_t i = 0; i < n; i++) {
        uint32_t id = (uint32_t)ids[i];

        if (kvs_pool_last_step(pool, id) <= committed &&
            ((pool->blocks[id].state & KVS_BLOCK_KEYED) || !kvs_pool_is_in_a_row(pool, ids[i])))
            ids[n_kept++] = ids[i];
    }
    return n_kept;
}

enum kvshm_status kvs_cache_retain(struct kvs_cache *cache, const struct kvs_key *keys,
                                   uint32_t n_keys, const struct kvs_retain_request *request,
                                   uint32_t *n_blocks)
{
    int32_t *ids = reallocarray(NULL, 1 + (size_t)n_keys * cache->config.n_groups, sizeof(*ids));
    enum kvshm_status status = KVSHM_OK;

    if (!ids)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");

    uint32_t n = find_blocks(cache, keys, n_keys, ids);
    if (request->level) {
        n = keep_finished(&cache->pool, ids, n, request->committed);
        status = kvs_retention_extend(&cache->pool, ids, n, request->level, request->until_tick,
                                      cache->config.max_pinned_blocks);
    } else {
        for (uint32_t i = n; i--;)
            kvs_retention_end(&cache->pool, (uint32_t)ids[i]);
    }
    free(ids);
    if (!status)
        *n_blocks = n;
    return status;
}

/* Several blocks can have the same key, so this walks all its duplicates. */
static uint32_t forget_key(struct kvs_pool *pool, const struct kvs_key *key, uint32_t group)
{
    uint32_t record = kvs_index_find(&pool->index, key, group);
    uint32_t newest = kvs_index_newest_duplicate(&pool->index, record);
    uint32_t n = 0;

    while (record && !kvs_pool_is_stale(pool, record)) {
        uint32_t next = record == newest ? 0 : kvs_index_next_duplicate(&pool->index, record);
        uint32_t block = kvs_pool_block_of(pool, record);

        kvs_retention_end(pool, block);
        if (!pool->blocks[block].refs) {
            kvs_pool_drop_keys(pool, block, 0);
            kvs_pool_requeue(pool, block);
            n++;
        }
        record = next;
    }
    return n;
}

uint32_t kvs_cache_forget(struct kvs_cache *cache, const struct kvs_key *keys, uint32_t n_keys)
{
    uint32_t n = 0;

    for (uint32_t i = 0; i < n_keys; i++)
        for (uint32_t g = 0; g < cache->config.n_groups; g++)
            n += forget_key(&cache->pool, &keys[i], g);
    return n;
}
