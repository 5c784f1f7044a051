/* SPDX-License-Identifier: Apache-2.0 */
/* One process's hold on a group's objects, as their leader, as a rank or as a reader. */
#ifndef KVS_SHM_SEGMENT_H
#define KVS_SHM_SEGMENT_H

#include "shm/event_log.h"
#include "shm/layout.h"
#include "shm/name.h"
#include "shm/object.h"
#include "shm/placement.h"

struct kvs_segment {
    struct kvs_header *header;
    struct kvs_params params; /* private copies, checked once */
    struct kvs_shape shape;
    struct kvs_frame frames[KVSHM_MAX_IN_FLIGHT];
    struct kvs_event_log events;
    void *cache; /* not in a rank */

    struct kvs_name name;
    struct kvs_placer placer;      /* only in a leader or a relay */
    bool unlinks;                  /* closing removes the objects */
    uint64_t leader_lost_ns;       /* since when the leader has been missed, or zero */
    uint32_t leader_lost_restarts; /* which leader that is */
    int fd;                        /* read-only in a rank */
    int sync_fd;
    void *liveness;
    struct kvs_mapping control;
    struct kvs_mapping pool;
    struct kvs_mapping sync; /* in a rank only its own part */
};

/* Both objects together. shape is NULL for a group that has no pool yet. */
uint64_t kvs_segment_bytes(const struct kvs_params *params, const struct kvs_shape *shape,
                           uint64_t cache_bytes);

/* What the pool adds to that. */
uint64_t kvs_segment_pool_bytes(const struct kvs_params *params, const struct kvs_shape *shape,
                                uint64_t cache_bytes);

/* The group that a leader wants. */
struct kvs_segment_spec {
    struct kvs_params params;
    const struct kvs_shape *shape; /* these three may be NULL */
    const char *model_id;
    const char *numa;
    uint64_t needed_bytes; /* what it will take in the end, so that a lack of room shows at once */
    bool replaces;         /* a group that cannot be adopted */
};

/*
 * Claim the name and make the objects. Ranks can attach once kvs_segment_announce() has run.
 * The objects of a group that waits for a leader are adopted unchanged, and so with their magic:
 * see shm/adoption.h.
 */
enum kvshm_status kvs_segment_create(struct kvs_segment *segment, const struct kvs_name *name,
                                     const struct kvs_segment_spec *spec);
void kvs_segment_announce(struct kvs_segment *segment);

/* Add the step ring and cache_bytes of zeroed memory. Ranks see them once `reserved` is set. */
enum kvshm_status kvs_segment_add_pool(struct kvs_segment *segment, const struct kvs_shape *shape,
                                       uint64_t cache_bytes);

/* Map the pool that an adopted group has. KVSHM_INVALID: it is of another shape. */
enum kvshm_status kvs_segment_adopt_pool(struct kvs_segment *segment, const struct kvs_shape *shape,
                                         uint64_t cache_bytes);

/*
 * Map the header and the sync object of the group, live or dead, whose name is set. Close the
 * segment after a failure too. KVSHM_STALE: there is none. KVSHM_WAIT: it is not set up.
 */
enum kvshm_status kvs_segment_open(struct kvs_segment *segment, bool writes);

/* Both follow `reserved`. The first checks the shape and takes a copy, which the second needs. */
enum kvshm_status kvs_segment_read_shape(struct kvs_segment *segment);
enum kvshm_status kvs_segment_map_pool(struct kvs_segment *segment, uint64_t cache_bytes,
                                       int protection);

/* Whether the present or last leader has left on purpose, or has been asked to. */
bool kvs_segment_is_handing_over(const struct kvs_segment *segment);

/* How long the group waits for another leader once this one is gone. Zero if not at all. */
uint32_t kvs_segment_successor_ms(const struct kvs_segment *segment);

/*
 * KVSHM_OK while the leader lives, or another may still adopt the group. After KVSHM_CLOSED or
 * KVSHM_PEER_DEAD, all that the leader wrote is visible.
 */
enum kvshm_status kvs_segment_check_leader(struct kvs_segment *segment);

/* One attempt. model_id may be NULL. KVSHM_WAIT: there is no live group of that name yet. */
enum kvshm_status kvs_segment_attach(struct kvs_segment *segment, const struct kvs_name *name,
                                     uint32_t rank, const char *model_id);

/* Likewise for a relay, which maps all ranks' parts. */
enum kvshm_status kvs_segment_stand_in(struct kvs_segment *segment, const struct kvs_name *name);

/* In a copy of a rank's segment: map all parts, read-only. Afterwards unmap only `sync`. */
enum kvshm_status kvs_segment_map_peers(struct kvs_segment *copy);

/* A rank maps the step ring, after it has seen `reserved`. */
enum kvshm_status kvs_segment_map_ring(struct kvs_segment *segment);

/*
 * One attempt to attach as a reader, which the group does not notice, to the name that is set.
 * KVSHM_WAIT as above.
 */
enum kvshm_status kvs_segment_watch(struct kvs_segment *segment);

/* A reader maps the events, after it has seen `reserved`. KVSHM_INVALID: they are off. */
enum kvshm_status kvs_segment_map_events(struct kvs_segment *segment);

void kvs_segment_close(struct kvs_segment *segment);

/* In a rank, index 0 is its own part. */
static inline struct kvs_rank *kvs_segment_rank(const struct kvs_segment *segment, uint32_t index)
{
    return (struct kvs_rank *)(segment->sync.start +
                               index * kvs_layout_rank_bytes(&segment->params));
}

static inline struct kvs_requests *kvs_segment_requests(const struct kvs_segment *segment)
{
    return (struct kvs_requests *)kvs_segment_rank(segment, segment->params.n_ranks);
}

static inline uint32_t kvs_segment_ring_entry(const struct kvs_segment *segment, uint64_t step)
{
    return (uint32_t)(step % segment->params.steps_in_flight);
}

#endif
