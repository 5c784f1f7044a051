/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/audit.h"

#include <stdlib.h>

#include "src/base/error.h"
#include "src/cache/pool/wheel.h"

static bool is_folded_right(const struct kvs_table *table, uint32_t row)
{
    const struct kvs_folded_row *folded = kvs_folded_row(table->shared, table->n_slots, row);
    const struct kvs_row *record = &table->rows[row];

    for (uint32_t cell = kvs_max(record->first, kvs_excess(record->length, table->n_slots));
         cell < record->length; cell++)
        if (cell < folded->shown.start || folded->shown.end != record->length ||
            folded->slots[cell % table->n_slots] != kvs_table_row(table, row)[cell])
            return false;
    return true;
}

static enum kvshm_status audit_row(const struct kvs_cache *cache, const struct kvs_table *table,
                                   uint32_t row)
{
    const int32_t *ids = kvs_table_row(table, row);
    uint32_t n_blocks = cache->pool_of[table->group]->n_blocks;
    uint32_t length = table->rows[row].length;

    if (length > table->width)
        return KVS_FAIL(KVSHM_CORRUPT, "row %u of group %u has %u blocks in %u cells", row,
                        table->group, length, table->width);
    if (length && cache->owners[row].state == KVSHM_SEQ_WAITING)
        return KVS_FAIL(KVSHM_CORRUPT, "row %u of group %u has %u blocks and no owner", row,
                        table->group, length);
    for (uint32_t i = 0; i < table->width; i++)
        if ((uint32_t)ids[i] >= n_blocks ||
            ((i < table->rows[row].first || i >= length) && ids[i] != KVSHM_NULL_BLOCK))
            return KVS_FAIL(KVSHM_CORRUPT, "row %u of group %u, of length %u, has %d in cell %u",
                            row, table->group, length, ids[i], i);
    if (table->n_slots && !is_folded_right(table, row))
        return KVS_FAIL(KVSHM_CORRUPT, "row %u of group %u is folded wrongly", row, table->group);
    return KVSHM_OK;
}

static enum kvshm_status audit_rows(const struct kvs_cache *cache)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        for (uint32_t row = 0; row < cache->config.n_rows; row++)
            if (audit_row(cache, &cache->tables[g], row))
                return KVSHM_CORRUPT;
    return KVSHM_OK;
}

static void count_cells(const struct kvs_table *table, uint32_t n_blocks, uint32_t *in_rows)
{
    for (uint32_t row = 0; row < table->n_rows; row++) {
        const int32_t *ids = kvs_table_row(table, row);

        for (uint32_t i = kvs_min(table->rows[row].length, table->width); i--;)
            if ((uint32_t)ids[i] < n_blocks)
                in_rows[ids[i]]++;
    }
}

static enum kvshm_status audit_holds(const struct kvs_cache *cache, const struct kvs_pool *pool)
{
    uint32_t *in_rows = calloc(pool->n_blocks, sizeof(*in_rows));
    enum kvshm_status status = KVSHM_OK;
    bool sees_all = true; /* an inspector has only the cells that folded rows show */

    if (!in_rows)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to audit %u blocks", pool->n_blocks);
    for (uint32_t g = 0; g < cache->config.n_groups; g++) {
        if (cache->pool_of[g] == pool)
            count_cells(&cache->tables[g], pool->n_blocks, in_rows);
        sees_all &= !cache->tables[g].lacks_cells;
    }
    for (uint32_t id = 1; !status && id < pool->n_blocks; id++) {
        uint64_t seen = (uint64_t)in_rows[id] + pool->pins[id];

        if (seen > pool->blocks[id].refs || (sees_all && seen < pool->blocks[id].refs))
            status =
                KVS_FAIL(KVSHM_CORRUPT,
                         "block %u counts %u holds, but rows have %u, and copies and transfers %u",
                         id, pool->blocks[id].refs, in_rows[id], pool->pins[id]);
    }
    free(in_rows);
    return status;
}

static enum kvshm_status audit_pool_and_holds(const struct kvs_cache *cache,
                                              const struct kvs_pool *pool,
                                              const struct kvs_auditor *auditor)
{
    enum kvshm_status status = kvs_pool_audit(pool, auditor);

    return status ? status : kvs_auditor_note(auditor, "holds", audit_holds(cache, pool));
}

enum kvshm_status kvs_cache_audit(const struct kvs_cache *cache, const struct kvs_auditor *auditor)
{
    enum kvshm_status status = kvs_auditor_note(auditor, "rows", audit_rows(cache));

    if (!status)
        status = audit_pool_and_holds(cache, &cache->pool, auditor);
    for (uint32_t g = 0; !status && g < cache->config.n_groups; g++)
        if (cache->config.groups[g].compact)
            status = audit_pool_and_holds(cache, cache->pool_of[g], auditor);
    return status;
}

enum kvshm_status kvs_cache_audit_pins(const struct kvs_cache *cache,
                                       const struct kvs_open_ops *open, uint32_t *pins)
{
    const struct kvs_pool *pool = &cache->pool;

    if (kvs_pool_audit_lanes(pool))
        return KVSHM_CORRUPT;
    for (uint32_t s = 0; s < open->n_steps; s++)
        for (uint32_t i = 0; i < open->steps[s]->n_copies; i++)
            if (cache->pool_of[open->steps[s]->copies[i].group] == pool)
                pins[open->steps[s]->pinned[i]]++;
    for (uint32_t id = 1; id < pool->n_blocks; id++) {
        pins[id] += kvs_wheel_level(pool->retention, id) == KVS_PIN_LEVEL;
        if (pins[id] != pool->pins[id])
            return KVS_FAIL(KVSHM_CORRUPT,
                            "block %u counts %u pins, but copies and transfers have %u", id,
                            pool->pins[id], pins[id]);
    }
    return KVSHM_OK;
}

/*
 * Whether a block has no key, and is held only by one row and by the copies that it is part of. The
 * tokens under a partial key may also be being saved, since the row writes only behind them.
 */
static bool is_private(const struct kvs_cache *cache, const struct kvs_open_ops *open,
                       const struct kvs_group *group, int32_t id, bool is_loading)
{
    const struct kvs_block *block = &cache->pool_of[group->id]->blocks[id];
    bool may_save_partial = cache->config.has_store && cache->config.hits_partial_keys;
    uint32_t n_holds = 1;

    for (uint32_t s = 0; s < open->n_steps; s++)
        for (uint32_t i = 0; i < open->steps[s]->n_copies; i++)
            n_holds +=
                open->steps[s]->copies[i].group == group->id && open->steps[s]->pinned[i] == id;
    if (is_loading || (may_save_partial && !group->kind->is_recurrent))
        n_holds = 1 + cache->pool_of[group->id]->pins[id];
    return !(block->state & KVS_BLOCK_KEYED) && block->refs == n_holds;
}

/* Having no key can be right too: only a kind that keeps all its blocks gives each one a key. */
static bool has_right_key(const struct kvs_cache *cache, const struct kvs_expected_row *expected,
                          const struct kvs_group *group, uint32_t cell)
{
    const struct kvs_table *table = &cache->tables[group->id];
    const struct kvs_block *block =
        &cache->pool_of[group->id]->blocks[kvs_table_row(table, expected->row)[cell]];

    if (!(block->state & KVS_BLOCK_KEYED))
        return cell >= table->rows[expected->row].keyed || !group->kind->keeps_all ||
               expected->is_fork || expected->is_stale;
    if ((cell + 1) * group->keys_per_block > expected->n_keys)
        return expected->is_fork;
    return block->group == group->id &&
           kvs_key_equal(&block->key, kvs_group_key(group, expected->keys, cell));
}

static enum kvshm_status audit_cells(const struct kvs_cache *cache, const struct kvs_open_ops *open,
                                     const struct kvs_expected_row *expected,
                                     const struct kvs_group *group)
{
    const struct kvs_row *row = &cache->tables[group->id].rows[expected->row];
    const int32_t *ids = kvs_table_row(&cache->tables[group->id], expected->row);
    uint32_t planned = expected->planned_tokens;
    const struct kvs_reach reach = {planned, planned, planned,
                                    .encoder_tokens = expected->encoder_tokens};
    /* What a fork could share without a copy is what the sequence has finished writing. */
    const struct kvs_shared written = kvs_group_shared(group, &reach, planned);
    uint32_t first_unwritten = written.cells.end - written.copies_last;

    if (kvs_group_cells(group, &reach).end > row->length)
        return KVS_FAIL(KVSHM_CORRUPT, "%u blocks of group %u cannot hold its %u tokens",
                        row->length, group->id, planned);
    for (uint32_t cell = row->first; cell < row->length; cell++)
        if ((group->kind->keeps_all && ids[cell] == KVSHM_NULL_BLOCK) ||
            (cell < first_unwritten
                 ? !has_right_key(cache, expected, group, cell)
                 : !is_private(cache, open, group, ids[cell], expected->is_loading)))
            return KVS_FAIL(KVSHM_CORRUPT,
                            "block %d, cell %u of group %u, has the wrong key or is shared",
                            ids[cell], cell, group->id);
    return KVSHM_OK;
}

enum kvshm_status kvs_cache_audit_row(const struct kvs_cache *cache,
                                      const struct kvs_open_ops *open,
                                      const struct kvs_expected_row *expected)
{
    for (uint32_t g = 0; g < cache->config.n_groups; g++)
        if (audit_cells(cache, open, expected, &cache->config.groups[g]))
            return KVSHM_CORRUPT;
    if (cache->owners[expected->row].state != expected->state)
        return KVS_FAIL(KVSHM_CORRUPT, "row %u shows another state", expected->row);
    return KVSHM_OK;
}
