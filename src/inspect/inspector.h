/* SPDX-License-Identifier: Apache-2.0 */
/* An inspector's read-only view of a worker group, for collect.c to make reports from. */
#ifndef KVS_INSPECT_INSPECTOR_H
#define KVS_INSPECT_INSPECTOR_H

#include <kvshm/inspect.h>

#include "shm/segment.h"
#include "src/cache/coordinator.h"

const struct kvs_segment *kvs_inspector_segment(const struct kvshm_inspector *inspector);

/* Map the pool. Does nothing if that is done already, or if the leader has not reserved it yet. */
enum kvshm_status kvs_inspector_map_pool(struct kvshm_inspector *inspector);

/*
 * The live cache, valid once the segment's `cache` is set. The leader may be changing it or may
 * have died in a change, so check the bounds of every value that is read from it.
 */
const struct kvs_cache *kvs_inspector_cache(const struct kvshm_inspector *inspector);

/*
 * Like kvshm_inspector_health(), but leaves kvshm_inspector_fd()'s descriptor as it is. *due_ns is
 * when to check again if no member dies in the meantime.
 */
enum kvshm_status kvs_inspector_check_health(const struct kvshm_inspector *inspector,
                                             int32_t *culprit, uint64_t *due_ns);

#endif
