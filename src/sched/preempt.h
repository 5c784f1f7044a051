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
 * If there is none, the result is KVSHM_NO_ROOM, and it is preempted itself unless it runs alone.
 */
enum kvshm_status kvs_preempt_for_running(struct kvs_pass *pass);

/* Preempt the last n running requests, for a waiting one. Never returns KVSHM_NO_ROOM. */
enum kvshm_status kvs_preempt_last(struct kvs_pass *pass, uint32_t n);

#endif
