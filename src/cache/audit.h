/* SPDX-License-Identifier: Apache-2.0 */
/* Checks of the cache that trust none of its links, ids or counters. */
#ifndef KVS_CACHE_AUDIT_H
#define KVS_CACHE_AUDIT_H

#include "src/cache/coordinator.h"

/* Is told of each broken invariant, with its first breach in the message. */
struct kvs_auditor {
    void (*found)(void *context, const char *invariant);
    void *context;
};

/* The counters, the eviction order and the index, against the blocks' states. */
enum kvshm_status kvs_pool_audit(const struct kvs_pool *pool);

/* The owner's lanes, against the queue, which has passed that. */
enum kvshm_status kvs_pool_audit_lanes(const struct kvs_pool *pool);

/*
 * The pool's audit, and the rows, and the blocks' holds against the rows and the pins. Without an
 * auditor it stops at the first breach, which KVSHM_CORRUPT names.
 */
enum kvshm_status kvs_cache_audit(const struct kvs_cache *cache, const struct kvs_auditor *auditor);

#endif
