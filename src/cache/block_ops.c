/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/block_ops.h"

void kvs_block_ops_carve(struct kvs_block_ops *ops, struct kvs_arena *arena,
                         const struct kvs_config *config)
{
    uint32_t max_copies = config->n_rows * config->n_groups;

    ops->copies = kvs_arena_take(arena, max_copies, sizeof(*ops->copies));
    ops->pinned = kvs_arena_take(arena, max_copies, sizeof(*ops->pinned));
    ops->clears = kvs_arena_take(arena, kvs_cache_max_clears(config), sizeof(*ops->clears));
}

/* Group by group, which is the order in which vLLM frees them. */
void kvs_cache_end_copies(struct kvs_cache *cache, const struct kvs_block_ops *ops)
{
    for (uint32_t g = 0; ops->n_copies && g < cache->config.n_groups; g++)
        for (uint32_t i = 0; i < ops->n_copies; i++)
            if (ops->copies[i].group == g)
                kvs_pool_unpin(cache->pool_of[g], ops->pinned[i]);
}

void kvs_cache_drop_uncopied(struct kvs_cache *cache, const struct kvs_block_ops *ops,
                             uint64_t first_step)
{
    for (uint32_t i = 0; i < ops->n_copies; i++)
        kvs_pool_drop_keys(cache->pool_of[ops->copies[i].group], (uint32_t)ops->pinned[i],
                           first_step);
}
