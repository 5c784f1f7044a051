/* SPDX-License-Identifier: Apache-2.0 */
/* An eviction policy keeps the free blocks, keyed or not, and says which one is reused next. */
#ifndef KVS_CACHE_EVICTION_H
#define KVS_CACHE_EVICTION_H

#include "src/cache/block.h"

struct kvs_eviction {
    const char *name;
    /* A block became free. *cursor is the policy's own, and zero as each release begins. */
    void (*add)(struct kvs_block *blocks, uint32_t block, uint32_t *cursor);
    /* A free block was hit. */
    void (*remove)(struct kvs_block *blocks, uint32_t block);
    /* Give up one block. There is one. */
    uint32_t (*pop)(struct kvs_block *blocks);
    /* Check that the policy keeps exactly the n_free blocks that nobody holds. */
    enum kvshm_status (*audit)(const struct kvs_block *blocks, uint32_t n_blocks, uint32_t n_free);
};

extern const struct kvs_eviction kvs_eviction_lru;

#endif
