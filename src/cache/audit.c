/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/audit.h"

#include <stdlib.h>

#include "src/base/error.h"

static enum kvshm_status audit_states(const struct kvs_pool *pool)
{
    uint32_t in_state[KVS_BLOCK_STATES] = {0};

    if (pool->blocks[KVSHM_NULL_BLOCK].state || pool->blocks[KVSHM_NULL_BLOCK].refs)
        return KVS_FAIL(KVSHM_CORRUPT, "the null block is held or has a key");
    for (uint32_t id = 1; id < pool->n_blocks; id++) {
        const struct kvs_block *block = &pool->blocks[id];

        if (block->state >= KVS_BLOCK_STATES || !block->refs != !(block->state & KVS_BLOCK_HELD))
            return KVS_FAIL(KVSHM_CORRUPT, "block %u has state %u and %u holds", id, block->state,
                            block->refs);
        in_state[block->state]++;
    }
    for (unsigned state = 0; state < KVS_BLOCK_STATES; state++)
        if (in_state[state] != pool->counters->in_state[state])
            return KVS_FAIL(KVSHM_CORRUPT, "%u blocks have state %u, but the counter says %u",
                            in_state[state], state, pool->counters->in_state[state]);
    return KVSHM_OK;
}

/* Follows a list of tails, and adds its length to *n_listed. The null block owns the unused ones.
 */
static enum kvshm_status audit_tail_list(const struct kvs_pool *pool, uint32_t owner, uint32_t tail,
                                         uint32_t *n_listed)
{
    for (; tail; tail = pool->blocks[tail].next) {
        if (tail - pool->n_blocks >= pool->n_tails || ++*n_listed > pool->n_tails)
            return KVS_FAIL(KVSHM_CORRUPT, "the list of block %u's tails is broken", owner);

        const struct kvs_block *record = &pool->blocks[tail];
        if (owner ? record->state != KVS_BLOCK_KEYED || record->owner != owner : record->state)
            return KVS_FAIL(KVSHM_CORRUPT, "block %u lists a tail that is not its own", owner);
    }
    return KVSHM_OK;
}

static enum kvshm_status audit_tails(const struct kvs_pool *pool)
{
    uint32_t n_listed = 0;
    enum kvshm_status status =
        audit_tail_list(pool, KVSHM_NULL_BLOCK, pool->counters->unused_tail, &n_listed);

    for (uint32_t id = 1; !status && id < pool->n_blocks; id++) {
        uint32_t first = pool->n_tails ? pool->first_tail[id] : 0;

        if (!first != !(pool->blocks[id].state & KVS_BLOCK_TAILED))
            return KVS_FAIL(KVSHM_CORRUPT, "block %u has state %u, and its first tail is %u", id,
                            pool->blocks[id].state, first);
        status = audit_tail_list(pool, id, first, &n_listed);
    }
    if (!status && n_listed != pool->n_tails)
        return KVS_FAIL(KVSHM_CORRUPT, "%u of the %u tails are listed", n_listed, pool->n_tails);
    return status;
}

/* Adds the blocks that hang from one slot to *n_indexed. */
static enum kvshm_status audit_twins(const struct kvs_pool *pool, uint32_t oldest,
                                     uint32_t *n_indexed)
{
    const struct kvs_twins *twins = pool->index.twins;
    const struct kvs_block *first = &pool->blocks[oldest];
    uint32_t id = oldest;

    do {
        const struct kvs_block *block = &pool->blocks[id];
        uint32_t next = twins[id].next;

        if (!(block->state & KVS_BLOCK_KEYED) || block->group != first->group ||
            !kvs_key_equal(&block->key, &first->key))
            return KVS_FAIL(KVSHM_CORRUPT, "block %u is indexed under a key that it lacks", id);
        ++*n_indexed;
        if (!next && id == oldest)
            break;
        if (!next || next >= pool->n_blocks + pool->n_tails || twins[next].prev != id)
            return KVS_FAIL(KVSHM_CORRUPT, "the copies of block %u's key are badly linked", id);
        id = next;
    } while (id != oldest);
    return KVSHM_OK;
}

static enum kvshm_status audit_index(const struct kvs_pool *pool)
{
    const struct kvs_index *index = &pool->index;
    uint32_t n_records = pool->n_blocks + pool->n_tails;
    uint32_t n_keyed = 0;
    uint32_t n_used = 0;
    uint32_t n_indexed = 0;

    for (uint32_t id = 1; id < n_records; id++)
        n_keyed += pool->blocks[id].state & KVS_BLOCK_KEYED;
    /* A probe is safe only once every id is known to be in range and some slot to be unused. */
    for (uint32_t at = 0; at <= index->mask; at++) {
        n_used += index->slots[at].block != KVSHM_NULL_BLOCK;
        if (index->slots[at].block >= n_records || n_used >= n_records)
            return KVS_FAIL(KVSHM_CORRUPT, "index slot %u is beyond the pool's blocks", at);
    }
    for (uint32_t at = 0; at <= index->mask; at++) {
        uint32_t id = index->slots[at].block;

        if (id == KVSHM_NULL_BLOCK)
            continue;
        if (kvs_index_find(index, &pool->blocks[id].key, pool->blocks[id].group) != id)
            return KVS_FAIL(KVSHM_CORRUPT, "a lookup of block %u's key does not find it", id);

        enum kvshm_status status = audit_twins(pool, id, &n_indexed);
        if (status)
            return status;
    }
    if (n_indexed != n_keyed)
        return KVS_FAIL(KVSHM_CORRUPT, "%u blocks have a key, but %u are indexed", n_keyed,
                        n_indexed);
    return KVSHM_OK;
}

enum kvshm_status kvs_pool_audit(const struct kvs_pool *pool)
{
    enum kvshm_status status = audit_states(pool);

    if (!status)
        status = audit_tails(pool);
    if (!status)
        status = pool->eviction->audit(pool->blocks, pool->n_blocks, kvs_pool_free_blocks(pool));
    return status ? status : audit_index(pool);
}

/* Adds the row's holds to refs. */
static enum kvshm_status audit_row(const struct kvs_table *table, uint32_t row, uint32_t n_blocks,
                                   uint32_t *refs)
{
    const int32_t *ids = kvs_table_row(table, row);
    uint32_t length = table->rows[row].length;

    if (length > table->width)
        return KVS_FAIL(KVSHM_CORRUPT, "row %u of group %u has %u blocks in %u cells", row,
                        table->group, length, table->width);
    for (uint32_t i = 0; i < table->width; i++) {
        if ((uint32_t)ids[i] >= n_blocks ||
            ((i < table->rows[row].first || i >= length) && ids[i] != KVSHM_NULL_BLOCK))
            return KVS_FAIL(KVSHM_CORRUPT, "row %u of group %u, of length %u, has %d in cell %u",
                            row, table->group, length, ids[i], i);
        refs[ids[i]] += ids[i] != KVSHM_NULL_BLOCK;
    }
    return KVSHM_OK;
}

/* Adds the holds of a group's rows and copies to refs. */
static enum kvshm_status audit_group(const struct kvs_cache *cache, uint32_t group,
                                     const struct kvs_orders *orders, uint32_t n_orders,
                                     uint32_t *refs)
{
    enum kvshm_status status = KVSHM_OK;

    for (uint32_t row = 0; !status && row < cache->config.n_rows; row++)
        status = audit_row(&cache->tables[group], row, cache->pool_of[group]->n_blocks, refs);
    for (const struct kvs_orders *step = orders; step < orders + n_orders; step++)
        for (uint32_t i = 0; i < step->n_copies; i++)
            if (step->copies[i].group == group)
                refs[step->held[i]]++;
    return status;
}

static enum kvshm_status audit_holds(const struct kvs_cache *cache, const struct kvs_pool *pool,
                                     const struct kvs_orders *orders, uint32_t n_orders,
                                     const uint32_t *other_refs)
{
    uint32_t *refs = calloc(pool->n_blocks, sizeof(*refs));

    if (!refs)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory to audit %u blocks", pool->n_blocks);
    if (other_refs)
        memcpy(refs, other_refs, pool->n_blocks * sizeof(*refs));

    enum kvshm_status status = kvs_pool_audit(pool);
    for (uint32_t g = 0; !status && g < cache->config.n_groups; g++)
        if (cache->pool_of[g] == pool)
            status = audit_group(cache, g, orders, n_orders, refs);
    for (uint32_t id = 1; !status && id < pool->n_blocks; id++)
        if (refs[id] != pool->blocks[id].refs)
            status = KVS_FAIL(KVSHM_CORRUPT, "block %u counts %u holds, but its holders have %u",
                              id, pool->blocks[id].refs, refs[id]);
    free(refs);
    return status;
}

enum kvshm_status kvs_cache_audit(const struct kvs_cache *cache, const struct kvs_orders *orders,
                                  uint32_t n_orders, const uint32_t *other_refs)
{
    enum kvshm_status status = audit_holds(cache, &cache->pool, orders, n_orders, other_refs);

    for (uint32_t g = 0; !status && g < cache->config.n_groups; g++)
        if (cache->config.groups[g].compact)
            status = audit_holds(cache, cache->pool_of[g], orders, n_orders, NULL);
    return status;
}
