/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/pool/pool_audit.h"

#include "src/base/error.h"

static enum kvshm_status audit_states(const struct kvs_pool *pool)
{
    if (pool->blocks[KVSHM_NULL_BLOCK].state || pool->blocks[KVSHM_NULL_BLOCK].refs)
        return KVS_FAIL(KVSHM_CORRUPT, "the null block is held or has a key");
    for (uint32_t id = 1; id < pool->n_blocks; id++) {
        const struct kvs_block *block = &pool->blocks[id];

        if (block->state >= KVS_BLOCK_STATES || !block->refs != !(block->state & KVS_BLOCK_HELD))
            return KVS_FAIL(KVSHM_CORRUPT, "block %u has state %u and %u holds", id, block->state,
                            block->refs);
    }
    return KVSHM_OK;
}

static enum kvshm_status audit_counters(const struct kvs_pool *pool)
{
    uint32_t in_state[KVS_BLOCK_STATES] = {0};
    uint32_t n_stale = 0;

    for (uint32_t id = 1; id < pool->n_blocks; id++) {
        const struct kvs_block *block = &pool->blocks[id];

        in_state[block->state % KVS_BLOCK_STATES]++;
        n_stale += kvs_block_has_key(block) && !(block->state & KVS_BLOCK_HELD) &&
                   kvs_pool_is_stale(pool, id);
    }
    for (unsigned state = 0; state < KVS_BLOCK_STATES; state++)
        if (in_state[state] != pool->counters->in_state[state])
            return KVS_FAIL(KVSHM_CORRUPT, "%u blocks are %s, %s a key%s, but the counter says %u",
                            in_state[state], state & KVS_BLOCK_HELD ? "held" : "free",
                            state & KVS_BLOCK_KEYED ? "with" : "without",
                            state & KVS_BLOCK_PARTIAL ? " and with tails" : "",
                            pool->counters->in_state[state]);
    if (n_stale != pool->counters->stale)
        return KVS_FAIL(KVSHM_CORRUPT, "%u free blocks have a stale key, but the counter says %u",
                        n_stale, pool->counters->stale);
    return KVSHM_OK;
}

/* The walk ends: it follows only links that are mirrored, so no block can be entered twice. */
static enum kvshm_status audit_ring(const struct kvs_block *blocks, uint32_t n_blocks,
                                    uint32_t n_free)
{
    uint32_t length = 0;

    for (uint32_t at = KVSHM_NULL_BLOCK;; length++) {
        uint32_t next = blocks[at].next;

        if (next >= n_blocks || blocks[next].prev != at)
            return KVS_FAIL(KVSHM_CORRUPT, "the free queue is broken between blocks %u and %u", at,
                            next);
        if (next == KVSHM_NULL_BLOCK)
            break;
        if (blocks[next].state & KVS_BLOCK_HELD)
            return KVS_FAIL(KVSHM_CORRUPT, "block %u is held, but in the free queue", next);
        at = next;
    }
    if (length != n_free)
        return KVS_FAIL(KVSHM_CORRUPT, "the free queue has %u of the %u free blocks", length,
                        n_free);
    return KVSHM_OK;
}

static enum kvshm_status audit_free_queue(const struct kvs_pool *pool)
{
    uint32_t n_free = 0;

    for (uint32_t id = 1; id < pool->n_blocks; id++)
        n_free += !(pool->blocks[id].state & KVS_BLOCK_HELD);
    return audit_ring(pool->blocks, pool->n_blocks, n_free);
}

/* Walk a block's partial keys, or for the null block the unused ones, and add them to *n_listed. */
static enum kvshm_status audit_partial_key_list(const struct kvs_pool *pool, uint32_t owner,
                                                uint32_t partial, uint32_t *n_listed)
{
    for (; partial; partial = pool->blocks[partial].next) {
        if (partial - pool->n_blocks >= pool->n_partial_keys || ++*n_listed > pool->n_partial_keys)
            return KVS_FAIL(KVSHM_CORRUPT, "the list of block %u's tails is broken", owner);

        const struct kvs_block *record = &pool->blocks[partial];
        if (owner ? record->state != KVS_BLOCK_KEYED || record->owner != owner : record->state)
            return KVS_FAIL(KVSHM_CORRUPT, "block %u lists a tail that is not its own", owner);
    }
    return KVSHM_OK;
}

static enum kvshm_status audit_partial_keys(const struct kvs_pool *pool)
{
    uint32_t n_listed = 0;
    enum kvshm_status status = audit_partial_key_list(
        pool, KVSHM_NULL_BLOCK, pool->counters->unused_partial_key, &n_listed);

    for (uint32_t id = 1; !status && id < pool->n_blocks; id++) {
        uint32_t first = pool->n_partial_keys ? pool->first_partial_key[id] : 0;

        if (!first != !(pool->blocks[id].state & KVS_BLOCK_PARTIAL))
            return KVS_FAIL(KVSHM_CORRUPT, "block %u has state %u, and its first tail is %u", id,
                            pool->blocks[id].state, first);
        status = audit_partial_key_list(pool, id, first, &n_listed);
    }
    if (!status && n_listed != pool->n_partial_keys)
        return KVS_FAIL(KVSHM_CORRUPT, "%u of the %u tails are listed", n_listed,
                        pool->n_partial_keys);
    return status;
}

/* Adds the blocks that share one bucket to *n_indexed. */
static enum kvshm_status audit_duplicates(const struct kvs_pool *pool, uint32_t oldest,
                                          uint32_t *n_indexed)
{
    const struct kvs_duplicates *duplicates = pool->index.duplicates;
    const struct kvs_block *first = &pool->blocks[oldest];
    uint32_t id = oldest;

    do {
        const struct kvs_block *block = &pool->blocks[id];
        uint32_t next = duplicates[id].next;

        if (!(block->state & KVS_BLOCK_KEYED) || block->group != first->group ||
            !kvs_key_equal(&block->key, &first->key))
            return KVS_FAIL(KVSHM_CORRUPT, "block %u is indexed under a key that it lacks", id);
        ++*n_indexed;
        if (!next && id == oldest)
            break;
        if (!next || next >= pool->n_blocks + pool->n_partial_keys || duplicates[next].prev != id)
            return KVS_FAIL(KVSHM_CORRUPT, "the copies of block %u's key are badly linked", id);
        id = next;
    } while (id != oldest);
    return KVSHM_OK;
}

static enum kvshm_status audit_index(const struct kvs_pool *pool)
{
    const struct kvs_index *index = &pool->index;
    uint32_t n_records = pool->n_blocks + pool->n_partial_keys;
    uint32_t n_keyed = 0;
    uint32_t n_used = 0;
    uint32_t n_indexed = 0;

    for (uint32_t id = 1; id < n_records; id++)
        n_keyed += pool->blocks[id].state & KVS_BLOCK_KEYED;
    /* A probe is safe only once every id is known to be in range and some bucket to be unused. */
    for (uint32_t at = 0; at <= index->mask; at++) {
        n_used += index->buckets[at].block != KVSHM_NULL_BLOCK;
        if (index->buckets[at].block >= n_records || n_used >= n_records)
            return KVS_FAIL(KVSHM_CORRUPT, "index slot %u is beyond the pool's blocks", at);
    }
    for (uint32_t at = 0; at <= index->mask; at++) {
        uint32_t id = index->buckets[at].block;

        if (id == KVSHM_NULL_BLOCK)
            continue;
        if (kvs_index_find(index, &pool->blocks[id].key, pool->blocks[id].group) != id)
            return KVS_FAIL(KVSHM_CORRUPT, "a lookup of block %u's key does not find it", id);

        enum kvshm_status status = audit_duplicates(pool, id, &n_indexed);
        if (status)
            return status;
    }
    if (n_indexed != n_keyed)
        return KVS_FAIL(KVSHM_CORRUPT, "%u blocks have a key, but %u are indexed", n_keyed,
                        n_indexed);
    return KVSHM_OK;
}

/* No check relies on another having passed, so an auditor can be told of all that fail. */
static const struct {
    const char *invariant;
    enum kvshm_status (*check)(const struct kvs_pool *pool);
} pool_checks[] = {
    {"states", audit_states},         {"counters", audit_counters}, {"tails", audit_partial_keys},
    {"free-queue", audit_free_queue}, {"index", audit_index},
};

enum kvshm_status kvs_auditor_note(const struct kvs_auditor *auditor, const char *invariant,
                                   enum kvshm_status status)
{
    if (status != KVSHM_CORRUPT || !auditor)
        return status;
    auditor->found(auditor->context, invariant);
    return KVSHM_OK;
}

enum kvshm_status kvs_pool_audit(const struct kvs_pool *pool, const struct kvs_auditor *auditor)
{
    enum kvshm_status status = KVSHM_OK;

    for (size_t i = 0; !status && i < KVS_COUNT(pool_checks); i++)
        status = kvs_auditor_note(auditor, pool_checks[i].invariant, pool_checks[i].check(pool));
    return status;
}

enum kvshm_status kvs_pool_audit_lanes(const struct kvs_pool *pool)
{
    const struct kvs_block *blocks = pool->blocks;
    uint32_t n_listed = 0;

    for (unsigned lane = 0; lane < KVS_LANES; lane++) {
        for (uint32_t id = pool->lanes[lane].first; id; id = blocks[id].next) {
            if (kvs_pool_lane(pool, id) != lane || (blocks[id].state & KVS_BLOCK_HELD))
                return KVS_FAIL(KVSHM_CORRUPT, "block %u is out of place in lane %u", id, lane);
            n_listed++;
            if (id == pool->lanes[lane].last)
                break;
        }
    }
    if (n_listed != kvs_pool_free_blocks(pool))
        return KVS_FAIL(KVSHM_CORRUPT, "the lanes have %u of the %u free blocks", n_listed,
                        kvs_pool_free_blocks(pool));
    return KVSHM_OK;
}
