/* SPDX-License-Identifier: Apache-2.0 */
/* Taking back an allocation, when its sequence is withdrawn from the plan. */
#include "src/cache/allocate.h"

static void undo_keys(struct kvs_cache *cache, uint32_t group, uint32_t row, uint64_t step)
{
    struct kvs_row *record = &cache->tables[group].rows[row];
    const int32_t *ids = kvs_table_row(&cache->tables[group], row);

    for (uint32_t cell = record->undo_keyed; cell < record->keyed; cell++)
        kvs_pool_drop_keys(cache->pool_of[group], (uint32_t)ids[cell], step);
    for (uint32_t cell = record->first; cache->config.has_partial_keys && cell < record->length;
         cell++)
        kvs_pool_drop_partial_keys(cache->pool_of[group], (uint32_t)ids[cell], step);
    record->keyed = record->undo_keyed;
}

/*
 * First move back the spare blocks that the allocation moved. They left null cells just before the
 * row's old end, and they are the first blocks after it, in their old order.
 */
static void undo_growth(struct kvs_cache *cache, const struct kvs_group *group, uint32_t row)
{
    struct kvs_table *table = &cache->tables[group->id];
    const int32_t *ids = kvs_table_row(table, row);
    uint32_t length = table->rows[row].undo_length;
    uint32_t moved = length;

    for (uint32_t cell = kvs_excess(length, group->spare_cells); cell < length; cell++) {
        if (ids[cell] != KVSHM_NULL_BLOCK)
            break;
        while (ids[moved] == KVSHM_NULL_BLOCK)
            moved++;
        kvs_table_set(table, row, cell, ids[moved]);
        kvs_table_set(table, row, moved, KVSHM_NULL_BLOCK);
    }
    kvs_cache_shrink(cache, group->id, row, length);
}

static void undo_block_ops(struct kvs_cache *cache, uint32_t row, struct kvs_block_ops *ops,
                           uint64_t step)
{
    uint32_t n_copies = 0;
    uint32_t n_clears = 0;

    /* The row has just released its new blocks, so those are the listed ones that nobody holds. */
    for (uint32_t i = 0; i < ops->n_clears; i++)
        if (cache->pool.blocks[ops->clears[i]].refs)
            ops->clears[n_clears++] = ops->clears[i];
    ops->n_clears = n_clears;

    for (uint32_t i = 0; i < ops->n_copies; i++) {
        const struct kvshm_copy copy = ops->copies[i];
        struct kvs_pool *pool = cache->pool_of[copy.group];

        if (copy.row != row) {
            ops->pinned[n_copies] = ops->pinned[i];
            ops->copies[n_copies++] = copy;
            continue;
        }
        if (ops->pinned[i] == copy.to) /* the copy took over a running block's partial key */
            kvs_pool_move_partial_key(pool, (uint32_t)copy.to, (uint32_t)copy.from, step - 1);
        kvs_pool_unpin(pool, ops->pinned[i]);
    }
    ops->n_copies = n_copies;
}

void kvs_cache_undo(struct kvs_cache *cache, uint32_t row, struct kvs_block_ops *ops, uint64_t step)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        undo_keys(cache, g, row, step);
        undo_growth(cache, &cache->config.groups[g], row);
    }
    undo_block_ops(cache, row, ops, step);
}
