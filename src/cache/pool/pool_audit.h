/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Checks of a pool's invariants. They trust none of its links, ids or counters, since an inspector
 * runs them on whatever it finds in shared memory.
 */
#ifndef KVS_CACHE_POOL_POOL_AUDIT_H
#define KVS_CACHE_POOL_POOL_AUDIT_H

#include "src/cache/pool/pool.h"

/* Collects findings. found() is called once for each broken invariant, with the message set. */
struct kvs_auditor {
    void (*found)(void *context, const char *invariant);
    void *context;
};

/* Hand a KVSHM_CORRUPT to the auditor, if there is one, and go on. Returns any other status. */
enum kvshm_status kvs_auditor_note(const struct kvs_auditor *auditor, const char *invariant,
                                   enum kvshm_status status);

/*
 * Check the counters, the free queue and the index against the blocks' states. If auditor is NULL,
 * this stops at the first broken invariant and returns KVSHM_CORRUPT.
 */
enum kvshm_status kvs_pool_audit(const struct kvs_pool *pool, const struct kvs_auditor *auditor);

/* Check the lanes, which only the leader has. The pool must have passed kvs_pool_audit(). */
enum kvshm_status kvs_pool_audit_lanes(const struct kvs_pool *pool);

#endif
