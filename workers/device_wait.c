/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/device_wait.h"

#include "src/base/clock.h"

struct kvs_device_wait kvs_device_wait_begin(uint32_t timeout_ms)
{
    return (struct kvs_device_wait){.start_ns = kvs_now_ns(), .timeout_ms = timeout_ms};
}

/* A sleep of 1/32 of the time waited makes a long wait about 3% longer at most. */
static uint64_t nap_ns(uint64_t waited_ns)
{
    return kvs_min64(20 * KVS_US + waited_ns / 32, 5 * KVS_MS);
}

enum kvshm_status kvs_device_wait_pause(struct kvshm_worker *worker, struct kvs_device_wait *wait)
{
    uint64_t waited_ns = kvs_now_ns() - wait->start_ns;
    bool timed_out = waited_ns >= wait->timeout_ms * KVS_MS;

    if (timed_out || waited_ns - wait->checked_ns >= KVS_SLICE_MS * KVS_MS) {
        wait->checked_ns = waited_ns;
        kvs_comm_watch(&worker->comm);
        if (kvs_link_check_leader(&worker->link))
            return KVSHM_PEER_DEAD;
    }
    if (timed_out) {
        /* An event loop waits in many calls, so count from when the rank took its step. */
        uint64_t now_ns = wait->start_ns + waited_ns;

        kvs_alarm_hasten(&worker->alarm,
                         now_ns + nap_ns(now_ns - kvs_link_worked_ns(&worker->link)));
        return KVS_FAIL(KVSHM_TIMED_OUT, "its device is still busy after %u ms", wait->timeout_ms);
    }
    if (waited_ns >= worker->spin_ns)
        kvs_sleep_ns(nap_ns(waited_ns));
    return KVSHM_OK;
}

/* NCCL is asked first, since it may have kernels of the step that it has yet to queue. */
static enum kvshm_status poll_step(struct kvshm_worker *worker, uint32_t ring_entry)
{
    enum kvshm_status status = kvs_comm_poll(&worker->comm);

    if (!status)
        return kvs_device_poll(&worker->device, ring_entry);
    if (status != KVSHM_WAIT)
        kvs_comm_watch(&worker->comm);
    return KVSHM_WAIT;
}

enum kvshm_status kvs_device_wait_idle(struct kvshm_worker *worker, uint32_t ring_entry,
                                       uint32_t timeout_ms)
{
    struct kvs_device_wait wait = kvs_device_wait_begin(timeout_ms);
    enum kvshm_status status;

    do
        status = poll_step(worker, ring_entry);
    while (status == KVSHM_WAIT && !(status = kvs_device_wait_pause(worker, &wait)));
    return status;
}

enum kvshm_status kvs_device_wait_result(struct kvshm_worker *worker, uint32_t ring_entry,
                                         uint32_t timeout_ms)
{
    struct kvs_device_wait wait = kvs_device_wait_begin(timeout_ms);
    enum kvshm_status status;

    do {
        status = kvs_comm_check_step(&worker->comm, kvs_worker_cursor(worker)->done + 1);
        if (!status)
            status = poll_step(worker, ring_entry);
    } while (status == KVSHM_WAIT && !(status = kvs_device_wait_pause(worker, &wait)));
    return status;
}

enum kvshm_status kvs_device_wait_nccl(struct kvshm_worker *worker)
{
    if (!kvs_comm_is_ready(&worker->comm))
        return KVSHM_OK;

    struct kvs_device_wait wait = kvs_device_wait_begin(kvs_link_params(&worker->link)->stall_ms);
    enum kvshm_status status = KVSHM_OK;
    while (!status && kvs_comm_poll(&worker->comm) == KVSHM_WAIT)
        status = kvs_device_wait_pause(worker, &wait);
    return status;
}
