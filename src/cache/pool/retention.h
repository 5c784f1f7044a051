/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Blocks that the engine wants kept. A retained block that is free waits in the lane of its level,
 * and is given up only when the policy has none left. A pinned one has a hold, and so is not free.
 * None of this outlives the leader.
 *
 * A block can be claimed at several levels, each until a time of its own, and a pin is the level
 * above all others. The highest level counts. When that expires, the next takes over.
 *
 * A block hangs on a timer wheel, in the ring of the tick at which its highest level expires, so
 * ending claims costs little more than their count. Pins have a wheel of their own, so that they
 * can all be ended without visiting the other claims. A ring is in the order of release: a prefix
 * comes behind its suffixes.
 */
#ifndef KVS_CACHE_POOL_RETENTION_H
#define KVS_CACHE_POOL_RETENTION_H

#include "src/cache/pool/pool.h"

#define KVS_TICK_NS   UINT64_C(100000000) /* 32 bits of these last 13 years from boot */
#define KVS_NEVER     UINT32_MAX
#define KVS_PIN_LEVEL (KVSHM_MAX_LEVEL + 1)

struct kvs_retention_entry {
    uint32_t level; /* the highest that has not expired, or zero */
    uint32_t prev;
    uint32_t next;
    uint32_t until_tick[KVS_PIN_LEVEL]; /* for each level, from 1 on */
};

struct kvs_retention {
    uint32_t now_tick;                    /* no level is left that expires by then */
    struct kvs_retention_entry entries[]; /* for each block, and then the rings' heads */
};

/*
 * Claim blocks that have keys, and differ. The first use allocates.
 * KVSHM_TOO_LARGE: more than max_pinned would be pinned.
 */
enum kvshm_status kvs_retain(struct kvs_pool *pool, const int32_t *ids, uint32_t n, uint32_t level,
                             uint32_t until_tick, uint32_t max_pinned);

/* For a block that is being reused, and so is not pinned. */
void kvs_retention_erase(struct kvs_retention *retention, uint32_t block);

/* End all claims on one block; or on every pinned block; or the claims whose time has come. */
void kvs_retention_end(struct kvs_pool *pool, uint32_t block);
void kvs_retention_end_pins(struct kvs_pool *pool);
void kvs_retention_expire(struct kvs_pool *pool, uint32_t now_tick);

#endif
