/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The segment as its writer uses it: creating a worker group's objects, or adopting those of an
 * earlier leader. The writer is the leader, or on another host the relay that acts for it.
 */
#ifndef KVS_SHM_SEGMENT_LEADER_H
#define KVS_SHM_SEGMENT_LEADER_H

#include "shm/adoption.h"
#include "shm/segment.h"

/*
 * Take the name and create the objects. Ranks can attach once kvs_segment_announce() has run.
 *
 * If the name belongs to a worker group that waits for a new leader, its objects are adopted
 * unchanged instead; the caller can tell by the header's magic, which is then set already.
 * KVSHM_BUSY: the name has a live leader. On failure the segment is closed.
 */
enum kvshm_status kvs_segment_create(struct kvs_segment *segment, const struct kvs_name *name,
                                     const struct kvs_segment_spec *spec);

/* Store the header's magic, which lets other processes attach. */
void kvs_segment_announce(struct kvs_segment *segment);

/*
 * Add the step ring, the events and cache_bytes for the cache, all zeroed. Ranks map the ring once
 * the caller has set `reserved`. May be repeated after a failure.
 */
enum kvshm_status kvs_segment_add_pool(struct kvs_segment *segment, const struct kvs_shape *shape,
                                       uint64_t cache_bytes);

/* Map the pool of an adopted worker group. KVSHM_INVALID: its shape is not `shape`. */
enum kvshm_status kvs_segment_adopt_pool(struct kvs_segment *segment, const struct kvs_shape *shape,
                                         uint64_t cache_bytes);

#endif
