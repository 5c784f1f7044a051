/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/kinds/search.h"

/* kvs_search_run() for one cache group. The pool is too large for the CPU's caches. */
static uint32_t run_in_group(const struct kvs_search *search, uint32_t g, struct kvs_cells cells)
{
    const struct kvs_pool *pool = search->pool;
    const struct kvs_index index = pool->index; /* a copy, which no store to the row can change */
    const size_t stride = search->group->keys_per_block;
    const struct kvs_key *key = kvs_group_key(search->group, search->keys, cells.start);
    int32_t *row = search->rows[g];
    uint32_t cell = cells.start;

    for (; cell < cells.end; cell++, key += stride) {
        if (cell + 2 * KVS_INDEX_AHEAD < cells.end) {
            kvs_index_prefetch(&index, key + stride * 2 * KVS_INDEX_AHEAD, g);
            kvs_index_prefetch_block(&index, key + stride * KVS_INDEX_AHEAD, g);
        }
        row[cell] = (int32_t)kvs_pool_hit_of(pool, kvs_index_find(&index, key, g));
        if (row[cell] == KVSHM_NULL_BLOCK)
            break;
    }
    return cell;
}

bool kvs_search_probe_set(const struct kvs_search *search, const struct kvs_key *key)
{
    uint32_t g = search->group->id;

    if (key < search->keys + search->set->given_tokens / search->config->hash_tokens)
        return true;
    do {
        if (!search->set->has(search->set, key, g))
            return false;
        g = search->config->groups[g].next_alike;
    } while (g);
    return true;
}

static uint32_t run_in_set(const struct kvs_search *search, struct kvs_cells cells)
{
    uint32_t cell = kvs_max(
        cells.start, kvs_min(cells.end, search->set->given_tokens / search->group->block_tokens));

    while (cell < cells.end &&
           kvs_search_probe_set(search, kvs_group_key(search->group, search->keys, cell)))
        cell++;
    return cell;
}

uint32_t kvs_search_run(const struct kvs_search *search, struct kvs_cells cells)
{
    uint32_t keys_per_block = search->group->keys_per_block;
    uint32_t g = search->group->id;

    cells.end = kvs_min(cells.end, search->n_keys / keys_per_block);
    if (search->set)
        return run_in_set(search, cells);
    while (cells.start < cells.end) {
        cells.end = run_in_group(search, g, cells);
        if (!(g = search->config->groups[g].next_alike))
            break;
    }
    return kvs_max(cells.start, cells.end);
}

void kvs_search_skip(const struct kvs_search *search, uint32_t n_cells)
{
    uint32_t g = search->group->id;

    if (search->set)
        return;
    do {
        memset(search->rows[g], 0, n_cells * sizeof(int32_t));
        g = search->config->groups[g].next_alike;
    } while (g);
}
