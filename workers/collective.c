/* SPDX-License-Identifier: Apache-2.0 */
/* The engine's calls for NCCL: getting the communicator, and waiting for collectives safely. */
#include "workers/device_wait.h"
#include "workers/rejoin.h"

static enum kvshm_status connect_ranks(struct kvshm_worker *worker, uint32_t timeout_ms)
{
    struct kvs_comm *comm = &worker->comm;
    struct kvs_device_wait wait = kvs_device_wait_begin(timeout_ms);
    const struct kvs_gpu *gpu;
    enum kvshm_status status = kvs_device_gpu(&worker->device, &gpu);

    if (status || (status = kvs_comm_request(comm, gpu)))
        return status;
    while ((status = kvs_comm_poll_ready(comm)) == KVSHM_WAIT) {
        kvs_rejoin(worker); /* a recovery must not have to wait for the communicator */
        status = kvs_device_wait_pause(worker, &wait);
        if (status == KVSHM_TIMED_OUT)
            kvs_comm_explain_delay(comm);
        if (status)
            break;
    }
    return status;
}

enum kvshm_status kvshm_worker_comm(struct kvshm_worker *worker, uint32_t timeout_ms, void **comm)
{
    if (!worker || !comm)
        return KVS_FAIL_NULL("worker or comm");
    if (kvs_comm_is_off(&worker->comm) && kvs_worker_is_in_step(worker))
        return kvs_worker_explain(
            worker, KVS_FAIL(KVSHM_INVALID, "it cannot make a communicator in mid-step"));

    enum kvshm_status status = connect_ranks(worker, timeout_ms);
    if (status)
        kvs_comm_note_failure(&worker->comm, status);
    *comm = status ? NULL : kvs_comm_handle(&worker->comm);
    return kvs_worker_explain(worker, status);
}

/*
 * Wait for the result of kvs_comm_start_sum(), or if `sum` is NULL for the engine's stream. An
 * abort lets a stream drain too, but leaves garbage in its buffers, so that is a failure.
 */
static enum kvshm_status wait_for_collectives(struct kvshm_worker *worker,
                                              const struct kvs_gpu *gpu, void *stream,
                                              uint64_t *sum, uint32_t timeout_ms)
{
    struct kvs_comm *comm = &worker->comm;
    struct kvs_device_wait wait = kvs_device_wait_begin(timeout_ms);
    bool was_ready = kvs_comm_is_ready(comm);
    enum kvshm_status status;

    do {
        status = kvs_comm_poll(comm);
        if (kvs_nccl_has_failed(status))
            kvs_comm_abort(comm);
        else if (!status)
            status = sum ? kvs_comm_poll_sum(comm, sum) : kvs_gpu_poll_stream(gpu, stream);

        if (status == KVSHM_WAIT && !(status = kvs_device_wait_pause(worker, &wait)))
            status = KVSHM_WAIT;
        if (was_ready && !kvs_comm_is_ready(comm))
            return kvs_comm_fail_aborted(comm);
    } while (status == KVSHM_WAIT);

    if (status || !kvs_worker_is_in_step(worker))
        return status;
    return kvs_comm_check_step(comm, kvs_worker_cursor(worker)->taken);
}

enum kvshm_status kvshm_worker_wait_stream(struct kvshm_worker *worker, void *stream,
                                           uint32_t timeout_ms)
{
    const struct kvs_gpu *gpu;

    if (!worker)
        return KVS_FAIL_NULL("worker");

    enum kvshm_status status = kvs_device_gpu(&worker->device, &gpu);
    if (!status)
        status = wait_for_collectives(worker, gpu, stream, NULL, timeout_ms);
    return kvs_worker_explain(worker, status);
}

static enum kvshm_status sum_over_ranks(struct kvshm_worker *worker, uint64_t *value,
                                        uint32_t timeout_ms)
{
    struct kvs_comm *comm = &worker->comm;
    const struct kvs_gpu *gpu;
    enum kvshm_status status = kvs_device_gpu(&worker->device, &gpu);

    if (status || (status = kvs_gpu_enter(gpu)))
        return status;
    status = kvs_comm_start_sum(comm, *value);
    if (!status)
        status = wait_for_collectives(worker, gpu, NULL, value, timeout_ms);
    /* After any failure, the ranks may disagree on which collective comes next. */
    if (status && kvs_comm_is_ready(comm)) {
        kvs_comm_abort(comm);
        status = kvs_comm_fail_aborted(comm);
    }
    return kvs_gpu_leave(gpu, status);
}

enum kvshm_status kvshm_worker_sum(struct kvshm_worker *worker, uint64_t *value,
                                   uint32_t timeout_ms)
{
    void *handle;

    if (!worker || !value)
        return KVS_FAIL_NULL("worker or value");

    enum kvshm_status status = kvshm_worker_comm(worker, timeout_ms, &handle);
    return status ? status : kvs_worker_explain(worker, sum_over_ranks(worker, value, timeout_ms));
}
