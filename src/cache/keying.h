/* SPDX-License-Identifier: Apache-2.0 */
/* Giving keys to a row's blocks, so that others can hit them, and taking keys back. */
#ifndef KVS_CACHE_KEYING_H
#define KVS_CACHE_KEYING_H

#include "src/cache/row.h"

/*
 * Give keys to those blocks of the first n_tokens that are due them. Their KV is there once `step`
 * has committed. ends_step says that the step ends at exactly n_tokens, with no drafts after them.
 */
void kvs_cache_give_keys(struct kvs_cache *cache, struct kvs_row_state *row_state,
                         const struct kvs_prefix *prefix, uint32_t n_tokens, bool ends_step,
                         uint64_t step);

/*
 * The row is about to be released, with n_tokens committed by `step`. Give keys to its last
 * windows, so that the conversation's next turn, or the sequence itself after a preemption, can
 * resume there.
 */
void kvs_cache_key_last(struct kvs_cache *cache, uint32_t row, const struct kvs_prefix *prefix,
                        uint32_t n_tokens, uint64_t step);

/* Once the row has been prefetched: the block that gets the next key, and that key's bucket. */
static inline void kvs_cache_prefetch_keying(const struct kvs_cache *cache, uint32_t row,
                                             const struct kvs_key *key)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        const struct kvs_table *table = &cache->tables[g];

        if (table->rows[row].keyed < table->rows[row].length)
            kvs_prefetch_to_write(
                &cache->pool_of[g]->blocks[kvs_table_row(table, row)[table->rows[row].keyed]]);
        kvs_index_prefetch(&cache->pool.index, key, g);
    }
}

/* Where a prefill chunk from `start` should end, at `end` or before, for the most to be cached. */
uint32_t kvs_cache_chunk_end(const struct kvs_cache *cache, const struct kvs_prefix *prefix,
                             uint32_t start, uint32_t end);

/* The length at which a chunk of known tokens from `start` to `end` has a checkpoint; or zero. */
static inline uint32_t kvs_cache_checkpoint(const struct kvs_cache *cache,
                                            const struct kvs_prefix *prefix, uint32_t start,
                                            uint32_t end)
{
    const struct kvs_config *config = &cache->config;
    const struct kvs_group *group = config->groups + config->checkpoint_group;

    if (config->checkpoint_group == config->n_groups)
        return 0;
    return group->kind->checkpoint(group, config, prefix, start, end);
}

/*
 * Give the checkpoint that `step` stores its key, if it is worth one. Call this before
 * kvs_cache_give_keys(), which would take its block for one that ends with its cell.
 */
void kvs_cache_key_checkpoint(struct kvs_cache *cache, uint32_t row,
                              const struct kvs_prefix *prefix, const struct kvs_reach *reach,
                              uint64_t step);

/* Whether other_row has hit a block that got its key in `row`'s last allocation. */
bool kvs_cache_keys_were_hit(const struct kvs_cache *cache, uint32_t row, uint32_t other_row);

/* A step was discarded: drop the row's keys that first_step or a later step was to write. */
void kvs_cache_drop_unwritten(struct kvs_cache *cache, uint32_t row, uint64_t first_step);

#endif
