/* SPDX-License-Identifier: Apache-2.0 */
/* Waiting for a busy device, which has no bell to ring. */
#include "src/base/clock.h"
#include "workers/worker.h"

struct kvs_device_wait kvs_device_wait_begin(uint32_t timeout_ms)
{
    return (struct kvs_device_wait){.start_ns = kvs_now_ns(), .timeout_ms = timeout_ms};
}

/* After the spin, each sleep is a small part of the time waited, which bounds the delay it adds. */
enum kvshm_status kvs_device_wait_pause(struct kvshm_worker *worker,
                                        struct kvs_device_wait *device_wait)
{
    uint64_t waited_ns = kvs_now_ns() - device_wait->start_ns;
    bool timed_out = waited_ns >= device_wait->timeout_ms * KVS_MS;

    if (timed_out || waited_ns - device_wait->probed_ns >= KVS_SLICE_MS * KVS_MS) {
        device_wait->probed_ns = waited_ns;
        kvs_comm_watch(worker);
        if (kvs_worker_check_leader(worker))
            return KVSHM_PEER_DEAD;
    }
    if (timed_out)
        return KVS_FAIL(KVSHM_TIMED_OUT, "its device is still busy after %u ms",
                        device_wait->timeout_ms);
    if (waited_ns >= worker->spin_ns)
        kvs_sleep_ns(kvs_min64(20 * KVS_US + waited_ns / 32, 5 * KVS_MS));
    return KVSHM_OK;
}

enum kvshm_status kvs_device_wait_step(struct kvshm_worker *worker, uint32_t ring_entry,
                                       uint32_t timeout_ms, bool needs_result)
{
    struct kvs_device_wait device_wait = kvs_device_wait_begin(timeout_ms);
    const struct kvs_comm *comm = &worker->comm;
    enum kvshm_status status;

    do {
        if (needs_result && (status = kvs_comm_check_step(comm, worker->done + 1)))
            return status;
        /* Until then NCCL may have kernels of the step left to queue. */
        status =
            comm->state == KVS_COMM_READY ? kvs_nccl_poll(&comm->nccl, comm->handle) : KVSHM_OK;
        if (kvs_nccl_has_failed(status)) {
            kvs_comm_watch(worker);
            status = KVSHM_WAIT;
        } else if (!status) {
            status = worker->backend->poll(worker->device, ring_entry);
        }
    } while (status == KVSHM_WAIT && !(status = kvs_device_wait_pause(worker, &device_wait)));
    return status;
}
