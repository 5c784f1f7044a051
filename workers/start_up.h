/* SPDX-License-Identifier: Apache-2.0 */
/* A rank's start-up: reporting its capacity, waiting for the pool, and allocating for it. */
#ifndef KVS_WORKERS_START_UP_H
#define KVS_WORKERS_START_UP_H

#include "workers/worker.h"

/* kvshm_worker_wait_pool(), without the rank's context in the message. After a success, a no-op. */
enum kvshm_status kvs_worker_join_pool(struct kvshm_worker *worker, uint64_t deadline_ns);

#endif
