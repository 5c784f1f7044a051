/* SPDX-License-Identifier: Apache-2.0 */
#ifndef KVS_CACHE_POOL_POOL_REBUILD_H
#define KVS_CACHE_POOL_POOL_REBUILD_H

#include "src/cache/pool/pool.h"

/*
 * Derive the index, the free queue and the counters from the blocks' ground truth. A key is kept if
 * the step that wrote its block is `committed` or earlier. Afterwards each block that had pins has
 * one pin and one hold, and all other blocks are free. It is safe to repeat after a crash.
 */
enum kvshm_status kvs_pool_rebuild(struct kvs_pool *pool, uint64_t committed);

#endif
