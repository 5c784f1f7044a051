/* SPDX-License-Identifier: Apache-2.0 */
/* The leader's view of its ranks: waking them, waiting for them, and saying which one is wrong. */
#ifndef KVS_LEADER_PEERS_RANKS_H
#define KVS_LEADER_PEERS_RANKS_H

#include "src/leader/leader.h"

/* A wait until a counter of each rank from first_rank up to end_rank has reached `value`. */
struct kvs_goal {
    enum {
        KVS_GOAL_REPORTED,
        KVS_GOAL_DONE,
        KVS_GOAL_READ,
        KVS_GOAL_TRANSFERRED,
        KVS_GOAL_UNFENCED,
        KVS_GOAL_JOINED, /* a dead rank is waited for like any other */
        KVS_GOAL_ANSWERED
    } counter;
    uint64_t value;
    uint32_t first_rank;
    uint32_t end_rank;
    bool heed_failure; /* with KVS_GOAL_DONE: give up as soon as any rank has failed that step */
};

/* Put the rank, its pid, its step and its phase in front of the message. */
enum kvshm_status kvs_ranks_blame(struct kvshm_leader *leader, uint32_t r,
                                  enum kvshm_status status);

void kvs_ranks_wake(struct kvshm_leader *leader);

enum kvshm_status kvs_ranks_wait(struct kvshm_leader *leader, const struct kvs_goal *goal,
                                 uint64_t deadline_ns);

/* Without waiting: KVSHM_OK if all are done with the step, and KVSHM_WAIT if one is still at it. */
enum kvshm_status kvs_ranks_poll_step(struct kvshm_leader *leader, uint64_t step);

/* What a rank wrote into a reply slot, once its counter has announced that. */
enum kvshm_status kvs_ranks_reply(struct kvshm_leader *leader, uint32_t rank, uint32_t ring_entry,
                                  const void **data, size_t *bytes);

enum kvshm_status kvs_ranks_check_index(const struct kvshm_leader *leader, uint32_t rank);

/* The least capacity reported so far, or KVS_UNLIMITED. *n_reported counts the reports. */
uint32_t kvs_ranks_capacity(const struct kvshm_leader *leader, uint32_t *n_reported);

/* KVSHM_NEVER_FITS names a rank that reported room for fewer blocks. */
enum kvshm_status kvs_ranks_check_capacity(struct kvshm_leader *leader, uint32_t n_blocks);

#endif
