/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Waiting for the device. It signals nothing that a rank could sleep on, and its work may be a
 * collective with a dead peer, so a rank polls it and watches the other processes meanwhile:
 *
 *   struct kvs_device_wait wait = kvs_device_wait_begin(timeout_ms);
 *   do
 *       status = poll_something();
 *   while (status == KVSHM_WAIT && !(status = kvs_device_wait_pause(worker, &wait)));
 */
#ifndef KVS_WORKERS_DEVICE_WAIT_H
#define KVS_WORKERS_DEVICE_WAIT_H

#include "workers/worker.h"

struct kvs_device_wait {
    uint64_t start_ns;
    uint64_t checked_ns; /* how far into the wait the other processes were last checked */
    uint32_t timeout_ms;
};

struct kvs_device_wait kvs_device_wait_begin(uint32_t timeout_ms);

/*
 * Let a little time pass. Every 50 ms, abort the communicator if a peer is gone.
 * KVSHM_PEER_DEAD: the leader is gone. KVSHM_TIMED_OUT: the wait's time is up.
 */
enum kvshm_status kvs_device_wait_pause(struct kvshm_worker *worker, struct kvs_device_wait *wait);

/* Wait until the work queued behind the upload from a ring entry has ended, well or not. */
enum kvshm_status kvs_device_wait_idle(struct kvshm_worker *worker, uint32_t ring_entry,
                                       uint32_t timeout_ms);

/*
 * The same for the oldest unfinished step, whose results are wanted: it gives KVSHM_PEER_DEAD as
 * soon as the communicator is aborted under that step.
 */
enum kvshm_status kvs_device_wait_result(struct kvshm_worker *worker, uint32_t ring_entry,
                                         uint32_t timeout_ms);

/* Wait until NCCL has queued the kernels of the engine's last call, so that ours follow them. */
enum kvshm_status kvs_device_wait_nccl(struct kvshm_worker *worker);

#endif
