/* SPDX-License-Identifier: Apache-2.0 */
/* Waiting for the leader: for its pool, its next step or a message. */
#ifndef KVS_WORKERS_LEADER_WAIT_H
#define KVS_WORKERS_LEADER_WAIT_H

#include "workers/worker.h"

/* What a rank can wait for. It may wait for several at once. */
enum {
    KVS_AWAIT_POOL = 1,
    KVS_AWAIT_STEP = 2,
    KVS_AWAIT_MESSAGE = 4,
    KVS_AWAIT_ABORT = 8 /* the leader is discarding our step, or a recovery cut a message short */
};

/* Those of `wanted` that are there now. */
unsigned kvs_worker_poll(const struct kvshm_worker *worker, unsigned wanted);

/*
 * Wait for any of `wanted`, joining recoveries and advancing the communicator meanwhile.
 * KVSHM_CLOSED: the leader has closed the worker group, and none of them is left.
 */
enum kvshm_status kvs_worker_wait(struct kvshm_worker *worker, unsigned wanted,
                                  uint64_t deadline_ns);

#endif
