/* SPDX-License-Identifier: Apache-2.0 */
/* Planning the next tokens of the running requests. */
#ifndef KVS_RUNNING_H
#define KVS_RUNNING_H

#include "src/sched/pass.h"

/* Plan at least one of the pass's next requests, and none whose priority is later than `priority`.
 */
enum kvshm_status kvs_running_plan(struct kvs_pass *pass, int32_t priority);

#endif
