/* SPDX-License-Identifier: Apache-2.0 */
/* Extension: adding the next tokens of running sequences to the open plan. */
#ifndef KVS_LEADER_STEP_EXTEND_H
#define KVS_LEADER_STEP_EXTEND_H

#include "src/leader/step/steps.h"

/* See kvshm_seq_extend_many(). n_done is not NULL. */
enum kvshm_status kvs_plan_extend(struct kvs_steps *steps, const kvshm_seq *handles,
                                  const uint32_t *n_tokens, uint32_t n_seqs,
                                  const struct kvshm_slot_opts *opts, uint32_t *n_done);

#endif
