/* SPDX-License-Identifier: Apache-2.0 */
/* Taking entries out of the open plan again, with the blocks and keys that they brought. */
#ifndef KVS_LEADER_STEP_WITHDRAW_H
#define KVS_LEADER_STEP_WITHDRAW_H

#include "src/leader/step/steps.h"

/* KVSHM_INVALID: it is not in the plan. KVSHM_BUSY: a later entry has hit its new keys. */
enum kvshm_status kvs_plan_withdraw(struct kvs_steps *steps, struct kvs_seq *seq, kvshm_seq handle);

/* Withdraw all entries. */
void kvs_plan_cancel(struct kvs_steps *steps);

#endif
