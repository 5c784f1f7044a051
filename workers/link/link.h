/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rank's connection to its worker group: the segment, and what the rank says about itself in its
 * part of the sync object (its phase, model, capacity and placement).
 *
 * The other files of this folder each speak one protocol over a link:
 *
 *   step_reader.h   taking and finishing steps
 *   inbox.h         messages and their replies
 *   reporter.h      reporting KV transfers
 *   membership.h    joining a recovery
 *
 * None of them waits for the leader, and none knows of the device or of NCCL.
 */
#ifndef KVS_WORKERS_LINK_LINK_H
#define KVS_WORKERS_LINK_LINK_H

#include "shm/health.h"
#include "shm/segment_rank.h"
#include "shm/stages.h"

struct kvs_link {
    struct kvs_segment segment;
    struct kvs_rank *own; /* this rank's part of the sync object */
    uint32_t rank;
    struct kvs_stage stage;
    uint32_t capacity;       /* in blocks; zero until it is reported */
    uint32_t model_id_bytes; /* zero if the rank has stated no model */
    struct kvs_model model;
};

/* Wait for the worker group to exist, and take the rank's lock. model_id may be NULL. */
enum kvshm_status kvs_link_attach(struct kvs_link *link, const struct kvs_name *name, uint32_t rank,
                                  const char *model_id, uint64_t deadline_ns);

/* Show the other processes that the rank is starting, with its pid and its NUMA placement. */
void kvs_link_announce(struct kvs_link *link, uint32_t gpu_node, const struct kvs_placer *placer);

/*
 * Leave the worker group. The last process to leave a crashed one erases the engine's data in it.
 */
void kvs_link_detach(struct kvs_link *link);

/* The id has passed kvs_model_check_id(), or is empty for none. */
void kvs_link_set_model(struct kvs_link *link, const char *id);

/* Tell the leader how many blocks the rank has room for: at least 1, or KVS_UNLIMITED. */
void kvs_link_report_capacity(struct kvs_link *link, uint32_t n_blocks);

/* Map the step ring. KVSHM_NEVER_FITS: the pool is larger than the reported capacity. */
enum kvshm_status kvs_link_map_pool(struct kvs_link *link);

/* For inspectors: the NUMA nodes of the staging buffers and of the host tier. */
void kvs_link_show_staging_node(struct kvs_link *link, uint32_t node);
void kvs_link_show_tier_node(struct kvs_link *link, uint32_t node);

/* ---- What stall detection sees: shm/stall.h ---- */

/* Enter a phase. This counts as progress, and so does kvs_link_note_progress(). */
void kvs_link_set_phase(struct kvs_link *link, enum kvs_phase phase);
void kvs_link_note_progress(struct kvs_link *link);

/* When it last made progress. */
static inline uint64_t kvs_link_worked_ns(const struct kvs_link *link)
{
    return atomic_load_explicit(&link->own->worked_ns, memory_order_relaxed);
}

/* Begin or end a wait for a message in the middle of a step. Neither counts as progress. */
void kvs_link_set_listening(struct kvs_link *link, bool is_listening);

/* As kvshm_worker_declare(). */
enum kvshm_status kvs_link_declare(struct kvs_link *link, const char *phase, uint32_t limit_ms);

/* The rank's phase in words, for a message. */
struct kvs_activity kvs_link_activity(const struct kvs_link *link);

/* ---- Replies, to steps and to messages ---- */

/* KVSHM_TOO_LARGE or KVSHM_INVALID unless the engine's reply can be sent. */
enum kvshm_status kvs_link_check_reply(const struct kvs_link *link, const void *data, size_t bytes);

/* Fill a reply buffer, numbered as for kvs_layout_reply(). The caller then moves a counter. */
struct kvs_reply *kvs_link_write_reply(struct kvs_link *link, uint32_t ring_entry, const void *data,
                                       size_t bytes);

/* ---- The leader ---- */

/*
 * KVSHM_PEER_DEAD if the leader is gone and no new one can still come. A leader that has closed the
 * worker group gives KVSHM_OK. It makes a system call.
 */
enum kvshm_status kvs_link_check_leader(struct kvs_link *link);

/* Start the time allowed for a new leader afresh, because this process was suspended. */
void kvs_link_restart_leader_timeout(struct kvs_link *link);

/* KVSHM_TIMED_OUT, with a message that no `what`, such as "step", has come from the leader. */
enum kvshm_status kvs_link_fail_timed_out(const struct kvs_link *link, const char *what);

/* Spin and then sleep until wait->is_over. The leader's signal ends the sleep. */
static inline enum kvshm_status kvs_link_wait(struct kvs_link *link, const struct kvs_wait *wait)
{
    return kvs_wakeup_wait(&link->own->rank_wakeup, wait);
}

/* Have the leader's next signal set off this rank's alarm. */
static inline void kvs_link_arm(struct kvs_link *link)
{
    kvs_wakeup_arm(&link->own->rank_wakeup);
}

/* Call it after storing a counter that the leader may be waiting for. */
static inline void kvs_link_wake_leader(struct kvs_link *link)
{
    kvs_segment_wake_leader(&link->segment, link->own);
}

static inline bool kvs_link_pool_is_reserved(const struct kvs_link *link)
{
    return atomic_load_explicit(&link->segment.header->reserved, memory_order_acquire);
}

static inline bool kvs_link_is_closed(const struct kvs_link *link)
{
    return atomic_load_explicit(&link->segment.header->closed, memory_order_acquire);
}

static inline bool kvs_link_has_reported(const struct kvs_link *link)
{
    return link->capacity != 0;
}

static inline const struct kvs_params *kvs_link_params(const struct kvs_link *link)
{
    return &link->segment.params;
}

/* All zeros until kvs_link_map_pool(). */
static inline const struct kvs_shape *kvs_link_shape(const struct kvs_link *link)
{
    return &link->segment.shape;
}

static inline uint32_t kvs_link_ring_entry(const struct kvs_link *link, uint64_t step)
{
    return kvs_segment_ring_entry(&link->segment, step);
}

static inline const struct kvs_frame *kvs_link_frame(const struct kvs_link *link,
                                                     uint32_t ring_entry)
{
    return &link->segment.frames[ring_entry];
}

#endif
