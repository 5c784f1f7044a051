/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Blocks that the engine wants kept. A retained block that is free waits in the lane of its
 * priority, and is given up only when the policy has none left. A pinned one has a hold, and so is
 * not free. None of this outlives the leader.
 */
#ifndef KVS_CACHE_RETENTION_H
#define KVS_CACHE_RETENTION_H

#include "src/cache/pool.h"

struct kvs_claim {
    uint32_t until_s;
    uint8_t priority; /* zero if there is no claim */
    bool is_pinned;
};

struct kvs_retention {
    struct kvs_claim *claims; /* for each block */
    uint32_t *claimed;        /* the blocks that have had one since the last expiry, each once */
    bool *is_listed;
    uint32_t n_claimed;
    uint32_t n_pinned;
    uint32_t next_expiry_s;
};

/* The first use allocates. The blocks have keys, and differ. KVSHM_TOO_LARGE: over max_pinned. */
enum kvshm_status kvs_retain(struct kvs_pool *pool, const int32_t *ids, uint32_t n,
                             struct kvs_claim claim, uint32_t max_pinned);

/* End a block's claim, if it has one. */
void kvs_retention_end(struct kvs_pool *pool, uint32_t block);

/* End the claims whose time has come by now_s. UINT32_MAX ends all. */
void kvs_retention_expire(struct kvs_pool *pool, uint32_t now_s);

#endif
