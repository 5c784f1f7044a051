/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/moves.h"

#include "src/cache/row.h"

static struct kvshm_move move_of(const struct kvs_cache *cache, const struct kvs_group *group,
                                 uint32_t row, uint32_t cell)
{
    return (struct kvshm_move){
        .place = KVSHM_NO_PLACE,
        .block = kvs_table_row(&cache->tables[group->id], row)[cell],
        .group = group->id,
        .end_tokens = (cell + 1) * group->block_tokens,
    };
}

uint32_t kvs_cache_list_loads(struct kvs_cache *cache, uint32_t row, uint32_t local_tokens,
                              uint32_t n_tokens, struct kvshm_move *moves)
{
    const struct kvs_config *config = &cache->config;
    uint32_t n_moves = 0;

    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++) {
        /* A window can hold blocks that it never reads, and the connector need not have those. */
        uint32_t first = kvs_group_first_cell(g, n_tokens + g->unread_tokens);

        kvs_cache_trim_group(cache, g->id, row, first);
        for (uint32_t cell = kvs_max(first, local_tokens / g->block_tokens);
             cell < n_tokens / g->block_tokens; cell++)
            moves[n_moves++] = move_of(cache, g, row, cell);
    }
    return n_moves;
}

uint32_t kvs_cache_list_saves(struct kvs_cache *cache, uint32_t row, uint32_t n_keys,
                              uint32_t committed_tokens, struct kvshm_move *moves,
                              uint32_t max_moves)
{
    const struct kvs_config *config = &cache->config;
    uint32_t n_moves = 0;

    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++) {
        struct kvs_row *record = &cache->tables[g->id].rows[row];
        uint32_t n_keyed = kvs_min(record->keyed, n_keys / g->keys_per_block);

        for (; record->offered < n_keyed && n_moves < max_moves; record->offered++) {
            const struct kvshm_move move = move_of(cache, g, row, record->offered);

            if (move.end_tokens > committed_tokens)
                break;
            if (cache->pool.blocks[move.block].state & KVS_BLOCK_KEYED)
                moves[n_moves++] = move;
        }
    }
    return n_moves;
}
