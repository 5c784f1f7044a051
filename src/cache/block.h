/* SPDX-License-Identifier: Apache-2.0 */
/* The record of one block. Only the leader writes it. */
#ifndef KVS_CACHE_BLOCK_H
#define KVS_CACHE_BLOCK_H

#include "src/cache/key.h"

/* The bits of a state. With neither a block is "empty", with the first alone "cached". */
enum {
    KVS_BLOCK_EMPTY = 0,
    KVS_BLOCK_KEYED = 1,
    KVS_BLOCK_HELD = 2,
    KVS_BLOCK_STATES = 4,
};

/*
 * The first five fields are the ground truth. They hold after any store, so they outlive a leader
 * that dies: key, written_step and group are set before KVS_BLOCK_KEYED is, and that bit is
 * cleared before the block can be planned for other data. The rest of the record, the index and
 * the counters can be derived from them and from the rows.
 */
struct kvs_block {
    struct kvs_key key;
    uint64_t written_step; /* the KV is there once this step has committed */
    uint64_t released_at;  /* orders the blocks by their last release */
    uint16_t group;
    uint16_t state;
    uint32_t refs;
    uint32_t prev; /* the eviction policy's links */
    uint32_t next;
};

_Static_assert(sizeof(struct kvs_block) == 64, "a block is one cache line");

#endif
