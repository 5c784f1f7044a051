/* SPDX-License-Identifier: Apache-2.0 */
/* Waiting for a busy device, which has no bell to ring. */
#include "src/base/clock.h"
#include "workers/worker.h"

struct kvs_vigil kvs_vigil_begin(uint32_t timeout_ms)
{
    return (struct kvs_vigil){.start_ns = kvs_now_ns(), .timeout_ms = timeout_ms};
}

/* After the spin, each sleep is a small part of the time waited, which bounds the delay it adds. */
enum kvshm_status kvs_vigil_pause(struct kvshm_worker *worker, struct kvs_vigil *vigil)
{
    uint64_t waited_ns = kvs_now_ns() - vigil->start_ns;
    bool timed_out = waited_ns >= vigil->timeout_ms * KVS_MS;

    if (timed_out || waited_ns - vigil->probed_ns >= KVS_SLICE_MS * KVS_MS) {
        vigil->probed_ns = waited_ns;
        kvs_comm_watch(worker);
        if (kvs_worker_check_leader(worker))
            return KVSHM_PEER_DEAD;
    }
    if (timed_out)
        return KVS_FAIL(KVSHM_TIMED_OUT, "its device is still busy after %u ms", vigil->timeout_ms);
    if (waited_ns >= worker->spin_ns)
        kvs_sleep_ns(kvs_min64(20 * KVS_US + waited_ns / 32, 5 * KVS_MS));
    return KVSHM_OK;
}

enum kvshm_status kvs_vigil_wait_slot(struct kvshm_worker *worker, uint32_t slot,
                                      uint32_t timeout_ms, bool needs_result)
{
    struct kvs_vigil vigil = kvs_vigil_begin(timeout_ms);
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
            status = worker->backend->poll(worker->device, slot);
        }
    } while (status == KVSHM_WAIT && !(status = kvs_vigil_pause(worker, &vigil)));
    return status;
}
