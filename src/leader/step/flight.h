/* SPDX-License-Identifier: Apache-2.0 */
/* The steps in flight: waiting for the oldest and committing it, or discarding them all. */
#ifndef KVS_LEADER_STEP_FLIGHT_H
#define KVS_LEADER_STEP_FLIGHT_H

#include "src/leader/step/steps.h"

/* KVSHM_INVALID if no step is in flight. */
enum kvshm_status kvs_steps_check_in_flight(const struct kvs_steps *steps);

/* KVSHM_STEP_FAILED if a discard has begun and has yet to finish. */
enum kvshm_status kvs_steps_check_not_aborted(const struct kvs_steps *steps);

/* These three are about the oldest step in flight, and need both checks to have passed. */
enum kvshm_status kvs_steps_wait(struct kvs_steps *steps, uint64_t deadline_ns,
                                 const struct kvshm_batch **batch);
enum kvshm_status kvs_steps_reply(struct kvs_steps *steps, uint32_t rank, const void **data,
                                  size_t *bytes);
enum kvshm_status kvs_steps_commit(struct kvs_steps *steps, const uint32_t *tokens,
                                   uint32_t n_tokens);

/* Abort, wait until the ranks are through with the steps, and drop them. */
enum kvshm_status kvs_steps_discard(struct kvs_steps *steps, uint64_t deadline_ns);

/* Tell the ranks that no step in flight will commit. */
void kvs_steps_abort(struct kvs_steps *steps);

/*
 * Cancel the plan, take back the keys of the steps in flight, and preempt their sequences. No rank
 * may still be running one of those steps.
 */
void kvs_steps_drop(struct kvs_steps *steps);

#endif
