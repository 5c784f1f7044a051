/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Blocks that the engine wants kept. A retained block that is free waits in the lane of its level,
 * and is given up only when the policy has none left. A pinned one has a hold, and so is not free.
 * None of this outlives the leader.
 *
 * Claims hang on a wheel, in one ring for each second of expiry, so ending them costs little more
 * than their count. A ring is in the order of release: a prefix comes behind its suffixes.
 */
#ifndef KVS_CACHE_RETENTION_H
#define KVS_CACHE_RETENTION_H

#include "src/cache/pool.h"

#define KVS_NEVER_S UINT32_MAX

struct kvs_claim {
    uint32_t until_s;
    uint8_t level; /* zero if there is no claim */
    bool is_pinned;
    uint32_t prev;
    uint32_t next;
};

struct kvs_retention {
    uint32_t expired_s;        /* no claim is left that ends by then */
    struct kvs_claim claims[]; /* one for each block, and then the rings' heads */
};

/* The first use allocates. The blocks have keys, and differ. KVSHM_TOO_LARGE: over max_pinned. */
enum kvshm_status kvs_retain(struct kvs_pool *pool, const int32_t *ids, uint32_t n,
                             struct kvs_claim claim, uint32_t max_pinned);

/* For a block that is being reused, and so is not pinned. */
void kvs_retention_erase(struct kvs_retention *retention, uint32_t block);

/* End a block's claim, if it has one; or all claims; or those whose time has come. */
void kvs_retention_end(struct kvs_pool *pool, uint32_t block);
void kvs_retention_end_all(struct kvs_pool *pool);
void kvs_retention_expire(struct kvs_pool *pool, uint32_t now_s);

#endif
