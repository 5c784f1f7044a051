/* SPDX-License-Identifier: Apache-2.0 */
/*
 * vLLM's order: one queue, taken from its head. A released block goes to the tail if it has a key
 * and to the head if not. The queue is a ring through the null block, so it has no special ends.
 */
#include "src/base/error.h"
#include "src/cache/eviction.h"

static void insert_after(struct kvs_block *blocks, uint32_t prev, uint32_t block)
{
    uint32_t next = blocks[prev].next;

    blocks[block].prev = prev;
    blocks[block].next = next;
    blocks[prev].next = block;
    blocks[next].prev = block;
}

/* The cursor is this release's last block without a key, which keeps those in their order. */
static void lru_add(struct kvs_block *blocks, uint32_t block, uint32_t *cursor)
{
    if (kvs_block_has_key(&blocks[block])) {
        insert_after(blocks, blocks[KVSHM_NULL_BLOCK].prev, block);
    } else {
        insert_after(blocks, *cursor, block);
        *cursor = block;
    }
}

static void lru_remove(struct kvs_block *blocks, uint32_t block)
{
    blocks[blocks[block].prev].next = blocks[block].next;
    blocks[blocks[block].next].prev = blocks[block].prev;
}

static uint32_t lru_pop(struct kvs_block *blocks)
{
    uint32_t block = blocks[KVSHM_NULL_BLOCK].next;

    lru_remove(blocks, block);
    return block;
}

/* The walk ends: it follows only links that are mirrored, so no block can be entered twice. */
static enum kvshm_status lru_audit(const struct kvs_block *blocks, uint32_t n_blocks,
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

const struct kvs_eviction kvs_eviction_lru = {
    .name = "lru",
    .add = lru_add,
    .remove = lru_remove,
    .pop = lru_pop,
    .audit = lru_audit,
};
