/* SPDX-License-Identifier: Apache-2.0 */
/* Choosing which of a row's blocks are loaded or saved. A move names one such block. */
#ifndef KVS_CACHE_MOVES_H
#define KVS_CACHE_MOVES_H

#include <kvshm/transfer.h>

#include "src/cache/coordinator.h"

/*
 * List the blocks that must be loaded to take a row from local_tokens to n_tokens, and return their
 * count. `moves` has room for kvs_config_row_cells(). Also releases the blocks at the start of a
 * window that no token will read.
 */
uint32_t kvs_cache_list_loads(struct kvs_cache *cache, uint32_t row, uint32_t local_tokens,
                              uint32_t n_tokens, struct kvshm_move *moves);

/*
 * List up to max_moves blocks that have a key, are not spare, lie within committed_tokens and the
 * sequence's n_keys, and were not listed before. Returns their count.
 */
uint32_t kvs_cache_list_saves(struct kvs_cache *cache, uint32_t row, uint32_t n_keys,
                              uint32_t committed_tokens, struct kvshm_move *moves,
                              uint32_t max_moves);

/*
 * For a sequence that has finished, list up to max_moves more: the windows and states at the end of
 * its answer, which were spare or had no keys until now. `moves` has room for
 * kvs_config_row_cells().
 */
uint32_t kvs_cache_list_last_saves(const struct kvs_cache *cache, const struct kvs_prefix *prefix,
                                   uint64_t committed_step, struct kvshm_move *moves,
                                   uint32_t max_moves);

/* The length of a partial key that the row has got within n_tokens and not yet offered; or zero. */
uint32_t kvs_cache_next_partial_save(struct kvs_cache *cache, uint32_t group, uint32_t row,
                                     uint32_t n_tokens);

/*
 * The block that has a partial key, if its KV is written and will stay. These come with no message.
 * KVSHM_WAIT: that is not so yet. KVSHM_STALE: no block has the key.
 */
enum kvshm_status kvs_cache_find_partial(const struct kvs_cache *cache, const struct kvs_key *key,
                                         uint32_t group, uint64_t committed_step, int32_t *block);

/* Below this many committed tokens, kvs_cache_list_saves() lists nothing. */
static inline uint32_t kvs_cache_next_save_tokens(const struct kvs_cache *cache, uint32_t row)
{
    uint32_t next = UINT32_MAX;

    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        if (cache->config.groups[g].is_cached)
            next = kvs_min(next, (cache->tables[g].rows[row].offered + 1) *
                                     cache->config.groups[g].block_tokens);
    return next;
}

#endif
