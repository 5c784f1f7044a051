/* SPDX-License-Identifier: Apache-2.0 */
/* Admission: giving a waiting sequence a row, its hit, and its first entry in the open plan. */
#ifndef KVS_LEADER_STEP_ADMIT_H
#define KVS_LEADER_STEP_ADMIT_H

#include "src/leader/seq/victims.h"
#include "src/leader/step/steps.h"

/* See kvshm_seq_admit(). On success, the sequence's entry is the plan's last. */
enum kvshm_status kvs_plan_admit(struct kvs_steps *steps, struct kvs_seq *seq, kvshm_seq handle,
                                 uint32_t max_tokens, const struct kvshm_slot_opts *given);

/* See kvshm_seq_count_victims(). */
enum kvshm_status kvs_plan_count_victims(struct kvs_steps *steps, struct kvs_seq *seq,
                                         uint32_t max_tokens, const struct kvshm_slot_opts *given,
                                         struct kvs_candidates candidates, uint32_t *n_victims);

#endif
