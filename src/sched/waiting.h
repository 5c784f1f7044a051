/* SPDX-License-Identifier: Apache-2.0 */
/* Admitting waiting requests. */
#ifndef KVS_WAITING_H
#define KVS_WAITING_H

#include "src/sched/pass.h"

/*
 * Deal with the first waiting request. It is admitted, or deferred so that the next is the first;
 * or else it lacks room, and the pass admits no more.
 */
enum kvshm_status kvs_waiting_plan(struct kvs_pass *pass);

#endif
