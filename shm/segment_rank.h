/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The segment as a rank uses it: the main object read-only, and its own part of the sync object for
 * writing. The relay on the leader's host attaches in the same way, for the other hosts' ranks.
 */
#ifndef KVS_SHM_SEGMENT_RANK_H
#define KVS_SHM_SEGMENT_RANK_H

#include "shm/segment.h"

/* A rank's position in the step ring. Steps count from 1, and done <= taken. */
struct kvs_step_cursor {
    uint64_t taken; /* the newest step handed to the engine */
    uint64_t done;  /* the newest step that the engine has finished or failed */
};

static inline bool kvs_cursor_is_in_step(const struct kvs_step_cursor *cursor)
{
    return cursor->done < cursor->taken;
}

/*
 * Try once to become `rank`, and hold its liveness lock. model_id may be NULL.
 * KVSHM_WAIT: no live worker group has that name yet. KVSHM_BUSY: the rank is taken.
 * On failure the segment is closed.
 */
enum kvshm_status kvs_segment_attach(struct kvs_segment *segment, const struct kvs_name *name,
                                     uint32_t rank, const char *model_id);

/* The same for a beacon. */
enum kvshm_status kvs_segment_attach_beacon(struct kvs_segment *segment,
                                            const struct kvs_name *name, uint32_t rank);

/* The same for a relay, which maps every rank's part for writing and takes no lock yet. */
enum kvshm_status kvs_segment_stand_in(struct kvs_segment *segment, const struct kvs_name *name);

/* Read the shape and map the step ring. Call it after seeing `reserved`. */
enum kvshm_status kvs_segment_map_ring(struct kvs_segment *segment);

/*
 * Make a copy of a rank's segment see every rank's part, read-only. The copy shares all else with
 * the original, so do not close it: unmap its `sync`.
 */
enum kvshm_status kvs_segment_map_peers(struct kvs_segment *copy);

/* Hold KVS_LOCK_DEVICE until *anchor is unmapped, or the address space is gone. */
enum kvshm_status kvs_segment_lock_device(const struct kvs_segment *segment, uint32_t rank,
                                          struct kvs_mapping *anchor);

#endif
