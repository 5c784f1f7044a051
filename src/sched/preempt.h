/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Making room by preemption. The victim is always the least urgent running request.
 *
 * Both calls return KVSHM_OK if it is worth asking the leader again, KVSHM_WAIT if a step in flight
 * will bring room without that, and KVSHM_NO_ROOM if nobody can give way.
 */
#ifndef KVS_PREEMPT_H
#define KVS_PREEMPT_H

#include "src/sched/pass.h"

/*
 * For the pass's next running request, which lacks blocks. Any request after it can be the victim.
 * If there is none, it is preempted itself, and that gives KVSHM_NO_ROOM.
 */
enum kvshm_status kvs_preempt_for_running(struct kvs_pass *pass);

/*
 * For a waiting request, which lacks that many blocks, or with zero a row. Only requests of a later
 * priority can be victims, and none is if all of them together would not do.
 */
enum kvshm_status kvs_preempt_for_waiting(struct kvs_pass *pass, const struct kvs_request *request,
                                          uint64_t missing_blocks);

#endif
