/* SPDX-License-Identifier: Apache-2.0 */
/* Turning the sampled tokens of a committed step into the requests' outputs. */
#ifndef KVS_SCHED_OUTPUTS_H
#define KVS_SCHED_OUTPUTS_H

#include "src/sched/request_set.h"

/*
 * `batch` has just been committed with `tokens`, which may be NULL. Write one output for each token
 * that a request got, and end the requests that are finished. Returns the number of outputs, which
 * is at most batch->n_samples.
 */
uint32_t kvs_outputs_collect(struct kvs_request_set *requests, const struct kvshm_batch *batch,
                             const uint32_t *tokens, struct kvshm_output *outputs);

#endif
