/* SPDX-License-Identifier: Apache-2.0 */
/* Making a whole cache out of what a dead leader left in shared memory. */
#ifndef KVS_CACHE_REBUILD_H
#define KVS_CACHE_REBUILD_H

#include "src/cache/coordinator.h"

/* Empty all rows, as if their sequences had been freed, and kvs_pool_rebuild() the pools. */
enum kvshm_status kvs_cache_rebuild(struct kvs_cache *cache, uint64_t committed);

#endif
