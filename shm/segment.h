/* SPDX-License-Identifier: Apache-2.0 */
/* One process's hold on a group's objects, as their leader, as a rank or as a reader. */
#ifndef KVS_SHM_SEGMENT_H
#define KVS_SHM_SEGMENT_H

#include "shm/event_log.h"
#include "shm/layout.h"
#include "shm/name.h"
#include "shm/object.h"

struct kvs_segment {
    struct kvs_header *header;
    struct kvs_params params; /* private copies, checked once */
    struct kvs_shape shape;
    struct kvs_frame frames[KVSHM_MAX_IN_FLIGHT];
    struct kvs_event_log events;
    void *cache; /* the leader's alone */

    struct kvs_name name;
    bool leads;
    int fd; /* read-only in a rank */
    int sync_fd;
    void *life;
    struct kvs_mapping control;
    struct kvs_mapping pool;
    struct kvs_mapping sync; /* every rank's part in the leader, its own in a rank */
};

/* Both objects together. shape is NULL for a group that has no pool yet. */
uint64_t kvs_segment_bytes(const struct kvs_params *params, const struct kvs_shape *shape,
                           uint64_t cache_bytes);

/*
 * Claim the name and make the objects. Ranks can attach once kvs_segment_announce() has run.
 * needed_bytes is what the group will take in the end, so that a lack of room shows at once.
 */
enum kvshm_status kvs_segment_create(struct kvs_segment *segment, const struct kvs_name *name,
                                     const struct kvs_params *params, uint64_t needed_bytes);
void kvs_segment_announce(struct kvs_segment *segment);

/* Add the step ring and cache_bytes of zeroed memory. Ranks see them once `reserved` is set. */
enum kvshm_status kvs_segment_add_pool(struct kvs_segment *segment, const struct kvs_shape *shape,
                                       uint64_t cache_bytes);

/* One attempt. KVSHM_WAIT: there is no live group of that name yet. */
enum kvshm_status kvs_segment_attach(struct kvs_segment *segment, const struct kvs_name *name,
                                     uint32_t rank);

/* A rank maps the step ring, after it has seen `reserved`. */
enum kvshm_status kvs_segment_map_ring(struct kvs_segment *segment);

/*
 * One attempt to attach as a reader, which the group does not notice, to the name that is set.
 * KVSHM_WAIT as above.
 */
enum kvshm_status kvs_segment_watch(struct kvs_segment *segment);

/* A reader maps the events, after it has seen `reserved`. KVSHM_INVALID: they are off. */
enum kvshm_status kvs_segment_map_events(struct kvs_segment *segment);

/* The leader also removes the objects. */
void kvs_segment_close(struct kvs_segment *segment);

/* In a rank, index 0 is its own part. */
static inline struct kvs_rank *kvs_segment_rank(const struct kvs_segment *segment, uint32_t index)
{
    return (struct kvs_rank *)(segment->sync.start +
                               index * kvs_layout_rank_bytes(&segment->params));
}

static inline uint32_t kvs_segment_slot(const struct kvs_segment *segment, uint64_t step)
{
    return (uint32_t)(step % segment->params.n_slots);
}

#endif
