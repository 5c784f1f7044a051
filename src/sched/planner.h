/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Continuous batching: choosing the requests and token counts of the next step.
 *
 * Running requests are served first, most urgent first. When blocks run out, the least urgent is
 * preempted. Waiting requests are then admitted in the same order, with the tokens that the step
 * has left. The first that does not fit holds up those behind it, so that none starves.
 */
#ifndef KVS_SCHED_PLANNER_H
#define KVS_SCHED_PLANNER_H

#include "src/sched/request_set.h"

/* Private to planner.c, except that `preemptions` may be read. */
struct kvs_planner {
    struct kvshm_leader *leader;
    const struct kvshm_pool_info *pool;
    struct kvs_request_set *requests;
    uint32_t chunk_tokens;
    struct kvshm_slot_opts slot_opts;
    uint64_t preemptions;
    kvshm_seq *batch; /* the sequences for one call of kvshm_seq_extend_many() */

    /* The last admission that failed for lack of room, and how full the pool was then. */
    struct kvs_refusal {
        kvshm_seq seq;
        uint32_t n_free;
        uint32_t used_rows;
    } refusal;
};

/* The options are checked already. Returns false if memory runs out. */
bool kvs_planner_init(struct kvs_planner *planner, struct kvs_request_set *requests,
                      const struct kvshm_sched_opts *opts);

/* Accepts a zeroed struct. */
void kvs_planner_destroy(struct kvs_planner *planner);

/* Does the work of kvshm_sched_plan(), and returns its status. */
enum kvshm_status kvs_planner_plan(struct kvs_planner *planner);

#endif
