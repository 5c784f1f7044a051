/* SPDX-License-Identifier: Apache-2.0 */
/* Checks of the cache that trust none of its links, ids or counters. */
#ifndef KVS_CACHE_AUDIT_H
#define KVS_CACHE_AUDIT_H

#include "src/cache/coordinator.h"

/* The counters, the eviction order and the index, against the blocks' states. */
enum kvshm_status kvs_pool_audit(const struct kvs_pool *pool);

/*
 * That, and the blocks' holds against the rows and the copies of unfinished steps, and
 * against other_refs, which has a count for each block of the pool.
 * KVSHM_CORRUPT names the first breach.
 */
enum kvshm_status kvs_cache_audit(const struct kvs_cache *cache, const struct kvs_orders *orders,
                                  uint32_t n_orders, const uint32_t *other_refs);

#endif
