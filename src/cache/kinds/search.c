/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/kinds/search.h"

uint32_t kvs_search_run(const struct kvs_search *search, struct kvs_cells cells)
{
    const struct kvs_group *group = search->group;
    const struct kvs_index *index = &search->pool->index;
    uint32_t cell = cells.start;

    cells.end = kvs_min(cells.end, search->n_keys / group->keys_per_block);
    for (; cell < cells.end; cell++) {
        if (cell + 2 * KVS_INDEX_AHEAD < cells.end) {
            kvs_index_prefetch(
                index, kvs_group_key(group, search->keys, cell + 2 * KVS_INDEX_AHEAD), group->id);
            kvs_index_prefetch_block(
                index, kvs_group_key(group, search->keys, cell + KVS_INDEX_AHEAD), group->id);
        }
        if (!kvs_search_probe(search, kvs_group_key(group, search->keys, cell), cell))
            break;
    }
    return cell;
}

void kvs_search_skip(const struct kvs_search *search, uint32_t n_cells)
{
    uint32_t g = search->group->id;

    do {
        memset(search->rows[g], 0, n_cells * sizeof(int32_t));
        g = search->config->groups[g].next_alike;
    } while (g);
}
