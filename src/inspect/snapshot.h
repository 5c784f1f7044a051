/* SPDX-License-Identifier: Apache-2.0 */
/* A consistent private copy of a worker group's cache, taken while its leader runs. */
#ifndef KVS_INSPECT_SNAPSHOT_H
#define KVS_INSPECT_SNAPSHOT_H

#include "shm/segment.h"
#include "src/cache/coordinator.h"

/* The header and the cache as they were at one moment. Other files only read it. */
struct kvs_snapshot {
    struct kvs_header header;
    struct kvs_cache cache; /* points into `memory` */
    struct kvs_mapping memory;
};

/*
 * Copy `cache`, which lies in `segment`. This may make the leader pause, for KVS_PAUSE_MS at most
 * each time. KVSHM_TIMED_OUT: no copy was consistent by the deadline. Free *snapshot after a
 * failure too.
 */
enum kvshm_status kvs_snapshot_take(const struct kvs_segment *segment,
                                    const struct kvs_cache *cache, uint64_t deadline_ns,
                                    struct kvs_snapshot **snapshot);

/* Accepts NULL. */
void kvs_snapshot_free(struct kvs_snapshot *snapshot);

#endif
