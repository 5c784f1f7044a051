/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Cache-aware admission. In a pool that running sequences fill, a prefix is evicted long before a
 * request for it gets to the head of the queue. So such a request may overtake others of its
 * priority, while its prefix is still there.
 */
#ifndef KVS_OVERTAKE_H
#define KVS_OVERTAKE_H

#include "src/sched/pass.h"

/*
 * An overtaker would be the first to be preempted, and then wait behind all that it has overtaken.
 * So at its admission each request is put before all that have yet to be admitted.
 */
void kvs_note_admission(struct kvs_planner *planner, struct kvs_request *request, bool overtakes);

/* Whether another request may be admitted before this one, which is at the head of the queue. */
static inline bool kvs_may_overtake(const struct kvs_pass *pass, const struct kvs_request *head)
{
    const struct kvs_request_set *requests = pass->planner->requests;

    return requests->n_overtakes - head->overtakes_before < pass->planner->max_overtakes &&
           head->arrival >= KVS_FIRST_ARRIVAL && pass->searches_left;
}

/* The waiting request of the head's priority that has the longest hit. Ties go to the head. */
struct kvs_request *kvs_best_to_admit(const struct kvs_planner *planner);

#endif
