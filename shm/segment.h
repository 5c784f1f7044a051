/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A segment is one process's view of a worker group's two shared objects: its descriptors, its
 * mappings, and checked private copies of the sizes. This file has what every role needs. Each role
 * gets its segment in its own way:
 *
 *   leader             kvs_segment_create()   shm/segment_leader.h
 *   rank               kvs_segment_attach()   shm/segment_rank.h
 *   reader of events   kvs_segment_watch()    shm/segment_reader.h
 *   inspector          kvs_segment_open()     below; works on a dead worker group too
 */
#ifndef KVS_SHM_SEGMENT_H
#define KVS_SHM_SEGMENT_H

#include "shm/event_log.h"
#include "shm/layout.h"
#include "shm/name.h"
#include "shm/object.h"
#include "shm/placement.h"

struct kvs_segment {
    struct kvs_header *header;
    /* Copied from the header and then checked, so a later write there cannot move any bound. */
    struct kvs_params params;
    struct kvs_shape shape;
    struct kvs_frame frames[KVSHM_MAX_IN_FLIGHT];
    struct kvs_event_log events;
    void *cache; /* not mapped in a rank or a reader of events */

    struct kvs_name name;
    struct kvs_placer placer;      /* only in the process that writes the main object */
    bool unlinks;                  /* closing removes the objects */
    uint64_t leader_lost_ns;       /* when the leader was first found gone, or zero */
    uint32_t leader_lost_restarts; /* the header's leader_restarts at that time */
    int fd;                        /* of the main object; read-only in a rank */
    int sync_fd;
    struct kvs_anchor *liveness; /* keeps this process's locks */
    struct kvs_mapping control;  /* the header and the message ring */
    struct kvs_mapping pool;     /* as much of the rest of the main object as this role needs */
    struct kvs_mapping sync;     /* in a rank, only its own part */
};

/* The size of both objects together. shape is NULL for a worker group that has no pool yet. */
uint64_t kvs_segment_bytes(const struct kvs_params *params, const struct kvs_shape *shape,
                           uint64_t cache_bytes);

/* The part of that size which is added with the pool. */
uint64_t kvs_segment_pool_bytes(const struct kvs_params *params, const struct kvs_shape *shape,
                                uint64_t cache_bytes);

/*
 * Map the header and the whole sync object of the worker group that segment->name names, live or
 * dead. Set both descriptors to -1 first, and close the segment after a failure too.
 * KVSHM_STALE: there is no such worker group. KVSHM_WAIT: its leader has not set it up.
 */
enum kvshm_status kvs_segment_open(struct kvs_segment *segment, bool writes);

/*
 * The first step of attaching, for ranks and readers: map only the header and the message ring,
 * read-only. KVSHM_WAIT unless a live leader has set the worker group up.
 */
enum kvshm_status kvs_segment_open_live(struct kvs_segment *segment);

/*
 * Replace one of a segment's mappings by a range of the object `fd`. KVSHM_CORRUPT if the object is
 * too short, since touching a mapping past its object's end is a SIGBUS.
 */
enum kvshm_status kvs_segment_map_range(int fd, uint64_t offset, uint64_t bytes, int protection,
                                        struct kvs_mapping *mapping);

/* Copy the pool's shape from the header, and check it. Call it after seeing `reserved`. */
enum kvshm_status kvs_segment_read_shape(struct kvs_segment *segment);

/* Map the step ring, the events and cache_bytes of the cache. The shape must have been read. */
enum kvshm_status kvs_segment_map_pool(struct kvs_segment *segment, uint64_t cache_bytes,
                                       int protection);

/*
 * Open one of the objects again, for a lock that gets an anchor: forked children inherit the
 * segment's own descriptors. KVSHM_WAIT: the objects are being removed.
 */
enum kvshm_status kvs_segment_reopen(const struct kvs_segment *segment, enum kvs_object object,
                                     int flags, int *fd);

/*
 * Whether the GPU of a dead process of rank r may still write to a store. It asks about those whose
 * `restarts` were from `first` up to `end`.
 */
bool kvs_segment_has_stray_device(const struct kvs_segment *segment, uint32_t r, uint32_t first,
                                  uint32_t end);

/* Whether the present or last leader has left on purpose, or has been asked to. */
bool kvs_segment_is_handing_over(const struct kvs_segment *segment);

/* How long the ranks wait for a new leader once this one is gone. Zero if they do not wait. */
uint32_t kvs_segment_successor_ms(const struct kvs_segment *segment);

/*
 * KVSHM_OK while the leader lives, or while a new one may still adopt the worker group. After
 * KVSHM_CLOSED or KVSHM_PEER_DEAD, all that the leader wrote is visible. It makes a system call.
 */
enum kvshm_status kvs_segment_check_leader(struct kvs_segment *segment);

/* Call these after storing a counter that the ranks, or the leader, may be waiting for. */
void kvs_segment_wake_ranks(const struct kvs_segment *segment);
void kvs_segment_wake_leader(const struct kvs_segment *segment, struct kvs_rank *rank);

/* Unmap everything and give up this process's locks. With `unlinks`, remove the objects first. */
void kvs_segment_close(struct kvs_segment *segment);

/* A rank's part of the sync object. A rank maps only its own, which is then at index 0. */
static inline struct kvs_rank *kvs_segment_rank(const struct kvs_segment *segment, uint32_t index)
{
    return (struct kvs_rank *)(segment->sync.start +
                               index * kvs_layout_rank_bytes(&segment->params));
}

/* The inspectors' part, which follows the last rank's. It needs the whole sync object mapped. */
static inline struct kvs_requests *kvs_segment_requests(const struct kvs_segment *segment)
{
    return (struct kvs_requests *)kvs_segment_rank(segment, kvs_params_workers(&segment->params));
}

/* The entry of the step ring that holds a step's frame, its tables and its replies. */
static inline uint32_t kvs_segment_ring_entry(const struct kvs_segment *segment, uint64_t step)
{
    return (uint32_t)(step % segment->params.steps_in_flight);
}

#endif
