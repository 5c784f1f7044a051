/* SPDX-License-Identifier: Apache-2.0 */
/* The leader's view of its ranks: waking them, waiting for them, and naming the one at fault. */
#ifndef KVS_LEADER_PEERS_RANKS_H
#define KVS_LEADER_PEERS_RANKS_H

#include "shm/alarm.h"

struct kvs_ranks {
    struct kvs_segment *segment;
    uint32_t n_ranks;
    int32_t blamed; /* the rank that the last error about a rank named, or -1 */
    int32_t lost;   /* the last that was reported dead or detached since a recovery, or -1 */
    uint64_t spin_ns;
    uint64_t awake_since_ns; /* when this process was last found to have been suspended */
    bool saw_stall;          /* and no step has committed since */
    struct kvs_alarm alarm;  /* closed, unless the engine polls */
};

/* What to wait for: a counter of each rank from first_rank up to end_rank reaching `value`. */
struct kvs_goal {
    enum {
        KVS_GOAL_REPORTED,    /* it has reported its capacity; takes no value */
        KVS_GOAL_DONE,        /* it has finished that step */
        KVS_GOAL_READ,        /* it has read the message ring up to that position */
        KVS_GOAL_TRANSFERRED, /* it has reported that many transfers */
        KVS_GOAL_UNFENCED,    /* it has ended all transfers of earlier leaders; takes no value */
        KVS_GOAL_JOINED,      /* it has joined that recovery; a dead one's replacement will do */
        KVS_GOAL_ANSWERED     /* it has replied to that many messages */
    } counter;
    uint64_t value;
    uint32_t first_rank;
    uint32_t end_rank;
    bool heed_failure; /* with KVS_GOAL_DONE: give up as soon as any rank has failed that step */
};

static inline struct kvs_goal kvs_goal_for_all(const struct kvs_ranks *ranks, unsigned counter,
                                               uint64_t value)
{
    return (struct kvs_goal){counter, value, .end_rank = ranks->n_ranks};
}

void kvs_ranks_init(struct kvs_ranks *ranks, struct kvs_segment *segment, uint32_t spin_us);

/* Call this after storing a counter that ranks wait for. */
void kvs_ranks_wake(struct kvs_ranks *ranks);

/* Clear the open alarm, and have it go off at any rank's next signal. */
void kvs_ranks_arm(struct kvs_ranks *ranks);

/* KVSHM_PEER_DEAD or KVSHM_STALLED names a rank, whether or not the leader is waiting for it. */
enum kvshm_status kvs_ranks_check_health(struct kvs_ranks *ranks);

/* Any status but KVSHM_OK comes with a message that names a rank: late, dead, stalled or failed. */
enum kvshm_status kvs_ranks_wait(struct kvs_ranks *ranks, const struct kvs_goal *goal,
                                 uint64_t deadline_ns);

/* The same for a step, without waiting. KVSHM_WAIT: a healthy rank is still running it. */
enum kvshm_status kvs_ranks_poll_step(struct kvs_ranks *ranks, uint64_t step);

/* A step has committed or been discarded, so any stall or death that was noted is over. */
static inline void kvs_ranks_note_progress(struct kvs_ranks *ranks)
{
    ranks->saw_stall = false;
    ranks->segment->header->trouble[0] = '\0';
}

/* Put rank r, its pid, its step and its phase in front of the message, and return `status`. */
enum kvshm_status kvs_ranks_blame(struct kvs_ranks *ranks, uint32_t r, enum kvshm_status status);

/*
 * KVSHM_PEER_DEAD names a rank that has died or detached. A loss that was reported counts until
 * kvs_ranks_note_recovery(), whatever a new probe says: a replacement takes the rank's lock before
 * it counts its restart, and in between it looks like the process that it replaces.
 */
enum kvshm_status kvs_ranks_check_present(struct kvs_ranks *ranks);

static inline bool kvs_ranks_have_loss(const struct kvs_ranks *ranks)
{
    return ranks->lost >= 0;
}

/* Every rank is alive and has joined a recovery. */
static inline void kvs_ranks_note_recovery(struct kvs_ranks *ranks)
{
    ranks->lost = -1;
}

/* KVSHM_INVALID unless the worker group has such a rank. */
enum kvshm_status kvs_ranks_check_index(const struct kvs_ranks *ranks, uint32_t rank);

/* A rank's reply in that ring entry. Call this only once the rank's counter has announced it. */
enum kvshm_status kvs_ranks_reply(struct kvs_ranks *ranks, uint32_t rank, uint32_t ring_entry,
                                  const void **data, size_t *bytes);

/* The least capacity so far, in blocks, or KVS_UNLIMITED. *n_reported counts the reports. */
uint32_t kvs_ranks_capacity(const struct kvs_ranks *ranks, uint32_t *n_reported);

/* KVSHM_NEVER_FITS names a rank that reported room for fewer than n_blocks. */
enum kvshm_status kvs_ranks_check_capacity(struct kvs_ranks *ranks, uint32_t n_blocks);

#endif
