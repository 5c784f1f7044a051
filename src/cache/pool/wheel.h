/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The retention entries of a pool's blocks, on a timer wheel. This is private memory, so it ends
 * with the leader. retention.h has the rules that use it.
 *
 * A block can be retained at several levels, each until a time of its own, and a pin is the level
 * above all others. The highest level counts, and when that expires the next takes over.
 *
 * Each retained block is in the ring of the tick at which its highest level expires, so finding the
 * expired blocks costs little more than their count. Pins have a wheel of their own, so that all of
 * them can be ended without visiting the other blocks. A ring keeps its blocks in the order in
 * which they were added.
 */
#ifndef KVS_CACHE_POOL_WHEEL_H
#define KVS_CACHE_POOL_WHEEL_H

#include <kvshm/leader.h>

#define KVS_TICK_NS   UINT64_C(100000000) /* 32 bits of these last 13 years from boot */
#define KVS_NEVER     UINT32_MAX
#define KVS_PIN_LEVEL (KVSHM_MAX_LEVEL + 1)

enum {
    KVS_WHEEL_TICKS = 4096,
    KVS_FIRST_PIN_RING = KVS_WHEEL_TICKS,
    KVS_ENDLESS_RING = 2 * KVS_WHEEL_TICKS, /* of the pins that never expire */
    KVS_WHEEL_RINGS
};

struct kvs_retention_entry {
    uint32_t level; /* the highest that has not expired, or zero */
    uint32_t prev;
    uint32_t next;
    uint32_t until_tick[KVS_PIN_LEVEL]; /* for each level, from 1 on */
};

struct kvs_wheel {
    uint32_t now_tick; /* every level that expires by this tick has been ended */
    uint32_t n_blocks;
    struct kvs_retention_entry entries[]; /* one for each block, and then the rings' heads */
};

/* Returns NULL if there is no memory. Free it with free(). */
struct kvs_wheel *kvs_wheel_create(uint32_t n_blocks);

/* The level that counts for a block, or zero. The wheel may be NULL. */
static inline uint32_t kvs_wheel_level(const struct kvs_wheel *wheel, uint32_t block)
{
    return wheel ? wheel->entries[block].level : 0;
}

/* Work out a block's level and its ring again, after its expiry times or now_tick have changed. */
void kvs_wheel_update(struct kvs_wheel *wheel, uint32_t block);

/* Clear a block's entry. */
void kvs_wheel_erase(struct kvs_wheel *wheel, uint32_t block);

/* To walk a ring. Both return n_blocks or more at its end. */
static inline uint32_t kvs_wheel_first(const struct kvs_wheel *wheel, uint32_t ring)
{
    return wheel->entries[wheel->n_blocks + ring].next;
}

static inline uint32_t kvs_wheel_next(const struct kvs_wheel *wheel, uint32_t block)
{
    return wheel->entries[block].next;
}

#endif
