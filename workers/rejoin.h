/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Taking a rank through a recovery (shm/recovery.h). Once the rank has finished all that the leader
 * published, each of its parts is set to the point from which the worker group goes on.
 */
#ifndef KVS_WORKERS_REJOIN_H
#define KVS_WORKERS_REJOIN_H

#include "workers/worker.h"

/* Whether kvs_rejoin() has work to do. It only loads counters, so a spinning wait may call it. */
bool kvs_rejoin_is_due(const struct kvshm_worker *worker);

/* Accept the leader's admission of a replacement, and join a running recovery if the rank can. */
void kvs_rejoin(struct kvshm_worker *worker);

#endif
