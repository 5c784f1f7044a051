/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rank's KV transfers. With a connector, the engine moves the bytes and reports each transfer.
 * With a store, the library does both, as a side effect of the calls for a step.
 */
#ifndef KVS_WORKERS_TRANSFER_H
#define KVS_WORKERS_TRANSFER_H

#include "workers/worker.h"

/* Queue the store's copies for the unfinished steps up to `step`, unless they are queued. */
void kvs_worker_start_offloads(struct kvshm_worker *worker, uint64_t step);

/* Report the store's transfers that have finished. It never waits. */
enum kvshm_status kvs_worker_report_offloads(struct kvshm_worker *worker);

/* Give back the store's memory, unless the device may be using it. The device is still open. */
void kvs_worker_close_offloads(struct kvshm_worker *worker);

#endif
