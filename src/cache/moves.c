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

        if (!g->is_cached)
            continue;
        kvs_cache_trim_group(cache, g->id, row, first);
        for (uint32_t cell = kvs_max(first, local_tokens / g->block_tokens);
             cell < kvs_ceil_div(n_tokens, g->block_tokens); cell++) {
            moves[n_moves] = move_of(cache, g, row, cell);
            moves[n_moves].end_tokens = kvs_min(moves[n_moves].end_tokens, n_tokens);
            n_moves++;
        }
    }
    return n_moves;
}

uint32_t kvs_cache_next_partial_save(struct kvs_cache *cache, uint32_t group, uint32_t row,
                                     uint32_t n_tokens)
{
    struct kvs_row *record = &cache->tables[group].rows[row];

    if (record->partial_tokens == record->offered_partial || record->partial_tokens > n_tokens)
        return 0;
    return record->offered_partial = record->partial_tokens;
}

enum kvshm_status kvs_cache_find_partial(const struct kvs_cache *cache, const struct kvs_key *key,
                                         uint32_t group, uint64_t committed_step, int32_t *block)
{
    const struct kvs_pool *pool = &cache->pool;

    *block = (int32_t)kvs_pool_find(pool, key, group);
    if (*block == KVSHM_NULL_BLOCK)
        return KVSHM_STALE;
    /* A row only appends to a block of tokens, but it overwrites a state. */
    if (kvs_pool_last_step(pool, (uint32_t)*block) > committed_step ||
        (cache->config.groups[group].kind->is_recurrent && kvs_pool_is_in_a_row(pool, *block)))
        return KVSHM_WAIT;
    return KVSHM_OK;
}

uint32_t kvs_cache_list_saves(struct kvs_cache *cache, uint32_t row, uint32_t n_keys,
                              uint32_t committed_tokens, struct kvshm_move *moves,
                              uint32_t max_moves)
{
    const struct kvs_config *config = &cache->config;
    uint32_t n_moves = 0;

    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++) {
        struct kvs_row *record = &cache->tables[g->id].rows[row];
        uint32_t n_keyed = g->is_cached ? kvs_min(record->keyed, n_keys / g->keys_per_block) : 0;
        /* A key may come from a later step, which has yet to write the block's end again. */
        uint32_t unsettled =
            g->drops || config->n_groups == 1 ? kvs_config_unsettled_tokens(config) : 0;

        for (; record->offered < n_keyed && n_moves < max_moves; record->offered++) {
            const struct kvshm_move move = move_of(cache, g, row, record->offered);

            if (move.end_tokens + unsettled > committed_tokens)
                break;
            if ((cache->pool.blocks[move.block].state & KVS_BLOCK_KEYED) &&
                cache->pool.blocks[move.block].lane != KVS_LANE_SPARE)
                moves[n_moves++] = move;
        }
    }
    return n_moves;
}

uint32_t kvs_cache_list_last_saves(const struct kvs_cache *cache, const struct kvs_prefix *prefix,
                                   uint64_t committed_step, struct kvshm_move *moves,
                                   uint32_t max_moves)
{
    const struct kvs_config *config = &cache->config;
    uint32_t n_moves = 0;

    if (!config->eviction->keeps_more || config->keep_every_tokens == KVSHM_KEEP_ALL)
        return 0;
    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++) {
        if (!g->is_cached || !g->kind->keeps)
            continue;

        uint32_t dropped = g->drops ? g->block_tokens : 0;
        uint32_t resume =
            kvs_round_down(kvs_excess(prefix->hashed_tokens, dropped), config->common_tokens);
        uint32_t end = resume ? (resume + dropped) / g->block_tokens : 0;

        for (uint32_t cell =
                 kvs_max(kvs_excess(end, g->resume_cells), prefix->prompt_tokens / g->block_tokens);
             cell < end && n_moves < max_moves; cell++) {
            uint32_t id = kvs_pool_find(&cache->pool, kvs_group_key(g, prefix->keys, cell), g->id);

            if ((cache->pool.blocks[id].state & KVS_BLOCK_KEYED) &&
                kvs_pool_last_step(&cache->pool, id) <= committed_step)
                moves[n_moves++] = (struct kvshm_move){.place = KVSHM_NO_PLACE,
                                                       .block = (int32_t)id,
                                                       .group = g->id,
                                                       .end_tokens = (cell + 1) * g->block_tokens};
        }
    }
    return n_moves;
}
