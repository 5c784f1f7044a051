/* SPDX-License-Identifier: Apache-2.0 */
/* The copies and clears that the ranks must carry out before a step runs. */
#ifndef KVS_CACHE_BLOCK_OPS_H
#define KVS_CACHE_BLOCK_OPS_H

#include "src/cache/coordinator.h"

/*
 * One of a copy's two blocks is in the sequence's row. The other is pinned until the step is over,
 * so that it cannot be reused while the ranks may still be copying.
 */
struct kvs_block_ops {
    struct kvshm_copy *copies; /* at most one for each row of each cache group */
    int32_t *pinned;           /* for each copy, the block that is not in the row */
    int32_t *clears;
    uint32_t n_copies;
    uint32_t n_clears;
};

void kvs_block_ops_carve(struct kvs_block_ops *ops, struct kvs_arena *arena,
                         const struct kvs_config *config);

static inline void kvs_block_ops_clear(struct kvs_block_ops *ops)
{
    ops->n_copies = 0;
    ops->n_clears = 0;
}

/* Unpin the blocks of a step's copies, now that the step is over. */
void kvs_cache_end_copies(struct kvs_cache *cache, const struct kvs_block_ops *ops);

/* A step was discarded: drop the keys that first_step or a later one gave to its pinned blocks. */
void kvs_cache_drop_uncopied(struct kvs_cache *cache, const struct kvs_block_ops *ops,
                             uint64_t first_step);

#endif
