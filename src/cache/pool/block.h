/* SPDX-License-Identifier: Apache-2.0 */
/* The record of one block, in shared memory. */
#ifndef KVS_CACHE_POOL_BLOCK_H
#define KVS_CACHE_POOL_BLOCK_H

#include "src/cache/pool/key.h"

/* The bits of a state. A block that is not held is "empty" without a key, or else "cached". */
enum {
    KVS_BLOCK_EMPTY = 0,
    KVS_BLOCK_KEYED = 1, /* it has the key of the prefix that ends with it */
    KVS_BLOCK_HELD = 2,
    KVS_BLOCK_PARTIAL = 4, /* it has partial keys: those of prefixes that end inside it */
    KVS_BLOCK_STATES = 8,
};

/*
 * Only the leader writes these records, and no rank maps them, so they need no lock. There are two
 * other readers. An inspector copies them, and checks every id in its copy before it follows one.
 * A successor reads them after the leader has died, which can happen between any two stores.
 *
 * For the successor's sake, the first five fields are ground truth: they are right after every
 * single store. The leader writes key, written_step and group before it sets KVS_BLOCK_KEYED, and
 * clears that bit before the block can be planned for other data. So if the bit is set and
 * written_step has committed, the ranks have that key's KV in the block. A crash in between costs
 * at most that one key. The other fields, the index and most counters may be half updated, and the
 * successor derives them again.
 *
 * A key is stale if released_at is below the pool's invalidated_at: see kvs_pool_invalidate(). So
 * the leader raises released_at before it sets a new key, but only after it has cleared a stale
 * one. No crash can therefore bring a stale key back.
 *
 * A partial key has a record of the same form, after those of the blocks, so that one index serves
 * both. Its state is KVS_BLOCK_KEYED while it is in use, and its `owner` is ground truth too.
 */
struct kvs_block {
    struct kvs_key key;
    uint64_t written_step; /* the KV is there once this step has committed */
    uint64_t released_at;  /* orders the blocks by their last release */
    uint16_t group;
    uint8_t state;
    uint8_t lane; /* while it is free, or the one that it is meant for: see free_queue.h */
    union {
        uint32_t refs;
        uint32_t owner; /* in a partial key: its block */
    };
    uint32_t prev; /* links of the free queue */
    uint32_t next; /* in a partial key: the owner's next one, or the next unused one */
};

static inline bool kvs_block_has_key(const struct kvs_block *block)
{
    return block->state & (KVS_BLOCK_KEYED | KVS_BLOCK_PARTIAL);
}

_Static_assert(sizeof(struct kvs_block) == 64, "a block is one cache line");

#endif
