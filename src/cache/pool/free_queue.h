/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The queue of free blocks. It is divided into lanes, which are sub-queues that each keep their
 * blocks in the order of arrival. The pool takes from the first lane that is not empty.
 *
 * In shared memory all free blocks form one ring through the null block, which an inspector can
 * check. Each lane is a stretch of that ring, and only the leader knows where it begins and ends.
 */
#ifndef KVS_CACHE_POOL_FREE_QUEUE_H
#define KVS_CACHE_POOL_FREE_QUEUE_H

#include "src/cache/pool/block.h"

enum {
    KVS_LANE_EMPTY,    /* blocks with no key or a stale one */
    KVS_LANE_SPARE,    /* windows and states at which no request is likely to resume */
    KVS_LANE_POLICY,   /* the eviction policy chooses among these */
    KVS_LANE_RETAINED, /* one for each level, from 1 up */
    KVS_LANES = KVS_LANE_RETAINED + KVSHM_MAX_LEVEL
};

/* Both are the null block while the lane is empty. */
struct kvs_lane {
    uint32_t first;
    uint32_t last;
};

/* Insert a block after `prev`, which is in the lane; or at the front if prev is the null block. */
static inline void kvs_queue_insert(struct kvs_block *blocks, struct kvs_lane *lanes, unsigned lane,
                                    uint32_t prev, uint32_t block)
{
    struct kvs_lane ends = lanes[lane];
    uint32_t before = prev ? prev : blocks[ends.first].prev; /* a new lane goes to the ring's end */
    uint32_t after = blocks[before].next;

    blocks[block].lane = (uint8_t)lane;
    blocks[block].prev = before;
    blocks[block].next = after;
    blocks[before].next = block;
    blocks[after].prev = block;
    lanes[lane] =
        (struct kvs_lane){prev ? ends.first : block, prev == ends.last ? block : ends.last};
}

static inline void kvs_queue_append(struct kvs_block *blocks, struct kvs_lane *lanes, unsigned lane,
                                    uint32_t block)
{
    kvs_queue_insert(blocks, lanes, lane, lanes[lane].last, block);
}

static inline void kvs_queue_remove(struct kvs_block *blocks, struct kvs_lane *lanes,
                                    uint32_t block)
{
    struct kvs_lane *lane = &lanes[blocks[block].lane];
    uint32_t prev = blocks[block].prev;
    uint32_t next = blocks[block].next;

    blocks[prev].next = next;
    blocks[next].prev = prev;
    if (lane->first == lane->last)
        *lane = (struct kvs_lane){0};
    else if (lane->first == block)
        lane->first = next;
    else if (lane->last == block)
        lane->last = prev;
}

/* Move a whole lane behind the blocks of another. Their records still name the old lane. */
static inline void kvs_queue_splice(struct kvs_block *blocks, struct kvs_lane *lanes, unsigned from,
                                    unsigned to)
{
    const struct kvs_lane moved = lanes[from];
    uint32_t before = lanes[to].last;

    if (!moved.first)
        return;
    blocks[blocks[moved.first].prev].next = blocks[moved.last].next;
    blocks[blocks[moved.last].next].prev = blocks[moved.first].prev;

    uint32_t after = blocks[before].next;
    blocks[moved.first].prev = before;
    blocks[moved.last].next = after;
    blocks[before].next = moved.first;
    blocks[after].prev = moved.last;
    lanes[to] = (struct kvs_lane){before ? lanes[to].first : moved.first, moved.last};
    lanes[from] = (struct kvs_lane){0};
}

/* Move the blocks at the front of a lane, up to and including `last`, to its end. */
static inline void kvs_queue_rotate(struct kvs_block *blocks, struct kvs_lane *lanes, unsigned lane,
                                    uint32_t last)
{
    struct kvs_lane pair[] = {{lanes[lane].first, last}, {blocks[last].next, lanes[lane].last}};

    if (last == lanes[lane].last)
        return;
    kvs_queue_splice(blocks, pair, 0, 1);
    lanes[lane] = pair[1];
}

#endif
