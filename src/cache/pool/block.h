/* SPDX-License-Identifier: Apache-2.0 */
/* The record of one block. Only the leader writes it. */
#ifndef KVS_CACHE_POOL_BLOCK_H
#define KVS_CACHE_POOL_BLOCK_H

#include "src/cache/pool/key.h"

/* The bits of a state. A block that is not held is "empty" without a key, or else "cached". */
enum {
    KVS_BLOCK_EMPTY = 0,
    KVS_BLOCK_KEYED = 1, /* it has the key of the prefix that ends with it */
    KVS_BLOCK_HELD = 2,
    KVS_BLOCK_PARTIAL = 4, /* it has tails: keys of prefixes that end inside it */
    KVS_BLOCK_STATES = 8,
};

/*
 * The first five fields are the ground truth. They hold after any store, so they outlive a leader
 * that dies: key, written_step and group are set before KVS_BLOCK_KEYED is, and that bit is
 * cleared before the block can be planned for other data. The rest of the record, the index and
 * the counters can be derived from them and from the rows.
 *
 * A key is stale if released_at is below the pool's invalidated_at: see kvs_pool_invalidate(). So
 * released_at is raised to that before a new key is set, and only after a stale key is cleared.
 *
 * A tail has a record of the same form, behind those of the blocks, so that one index serves both.
 * It is KVS_BLOCK_KEYED while in use, and its owner is ground truth too.
 */
struct kvs_block {
    struct kvs_key key;
    uint64_t written_step; /* the KV is there once this step has committed */
    uint64_t released_at;  /* orders the blocks by their last release */
    uint16_t group;
    uint8_t state;
    uint8_t lane; /* while it is free: see queue.h */
    union {
        uint32_t refs;
        uint32_t owner; /* of a tail */
    };
    uint32_t prev; /* links of the free queue */
    uint32_t next; /* in a tail: the owner's next one, or the next unused one */
};

static inline bool kvs_block_has_key(const struct kvs_block *block)
{
    return block->state & (KVS_BLOCK_KEYED | KVS_BLOCK_PARTIAL);
}

_Static_assert(sizeof(struct kvs_block) == 64, "a block is one cache line");

#endif
