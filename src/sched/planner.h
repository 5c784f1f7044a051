/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Continuous batching: choosing the requests and token counts of the next step.
 *
 * The step's tokens go to one priority after the other, and within each to the running requests and
 * then to the waiting ones. A request that lacks a row or blocks preempts others (preempt.h). If it
 * still does not fit, nobody behind it is admitted, so that it does not starve. A request that
 * waits for anything else, such as a connector's answer, is deferred: it keeps its place, and
 * others may pass it.
 *
 * In a pipeline, a request's next token is known only when its step has left the last stage. So
 * each step decodes only its share of the requests, and the steps that follow it take the others.
 */
#ifndef KVS_PLANNER_H
#define KVS_PLANNER_H

#include "src/sched/pass.h"

/* The options are checked already. */
void kvs_planner_init(struct kvs_planner *planner, struct kvs_request_set *requests,
                      const struct kvshm_sched_opts *opts);

/* Does the work of kvshm_sched_plan(), and returns its status. */
enum kvshm_status kvs_planner_plan(struct kvs_planner *planner);

#endif
