/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rank's side of the recovery protocol in shm/recovery.h: which recovery generation it has
 * joined, and whether the leader has admitted it. workers/rejoin.c decides when to join.
 */
#ifndef KVS_WORKERS_LINK_MEMBERSHIP_H
#define KVS_WORKERS_LINK_MEMBERSHIP_H

#include "shm/recovery.h"
#include "workers/link/link.h"

struct kvs_membership {
    uint32_t generation;      /* the last recovery generation that the rank has joined */
    uint32_t leader_restarts; /* the header's, at that time */
    bool awaits_admission;    /* it replaces an earlier process, so it may take no step yet */
};

/* Where all ranks go on from after a recovery. */
struct kvs_resume_point {
    uint32_t generation;
    uint32_t leader_restarts;
    uint64_t published;
    uint64_t message_head;
    bool has_new_leader;
};

/* Call it right after attaching. If another process was this rank before, take its place. */
void kvs_membership_begin(struct kvs_membership *membership, struct kvs_link *link);

/* Read the resume point of a recovery. False if that recovery has ended meanwhile. */
bool kvs_membership_read_point(const struct kvs_membership *membership, const struct kvs_link *link,
                               uint32_t generation, struct kvs_resume_point *point);

/* Tell the leader that the rank has joined. Its counters must be at the point by now. */
void kvs_membership_join(struct kvs_membership *membership, struct kvs_link *link,
                         const struct kvs_resume_point *point);

/* The generation of a running recovery that the rank has not joined, or zero. */
static inline uint32_t kvs_membership_unjoined(const struct kvs_membership *membership,
                                               const struct kvs_link *link)
{
    uint32_t generation =
        atomic_load_explicit(&link->segment.header->recovery_generation, memory_order_acquire);

    return kvs_recovery_is_running(generation) && generation != membership->generation ? generation
                                                                                       : 0;
}

static inline bool kvs_membership_has_new_leader(const struct kvs_membership *membership,
                                                 const struct kvs_link *link)
{
    return atomic_load(&link->segment.header->leader_restarts) != membership->leader_restarts;
}

static inline bool kvs_membership_awaits_admission(const struct kvs_membership *membership)
{
    return membership->awaits_admission;
}

/* Whether the leader has admitted the rank, and the rank has yet to accept that. */
static inline bool kvs_membership_has_new_admission(const struct kvs_membership *membership,
                                                    const struct kvs_link *link)
{
    return membership->awaits_admission &&
           !kvs_recovery_is_replacement(link->segment.header, link->own, link->rank);
}

static inline void kvs_membership_accept_admission(struct kvs_membership *membership)
{
    membership->awaits_admission = false;
}

#endif
