/* SPDX-License-Identifier: Apache-2.0 */
/* The two ends of a step: taking it from the leader, and finishing or failing it. */
#include "src/base/clock.h"
#include "workers/device_wait.h"
#include "workers/leader_wait.h"
#include "workers/start_up.h"
#include "workers/transfer.h"

#define OFFLOAD_POLL_NS (KVS_MS / 2)

/* The store's copies signal no wakeup when they end, so while any runs this wakes to poll. */
static enum kvshm_status wait_for_step_or_message(struct kvshm_worker *worker, uint64_t deadline_ns)
{
    for (;;) {
        enum kvshm_status status = kvs_worker_report_offloads(worker);
        uint64_t until_ns = deadline_ns;

        if (kvs_offload_is_busy(&worker->offload)) {
            uint64_t due_ns = kvs_now_ns() + OFFLOAD_POLL_NS;

            until_ns = kvs_min64(deadline_ns, due_ns);
            kvs_alarm_hasten(&worker->alarm, due_ns);
        }
        if (!status)
            status = kvs_worker_wait(worker, KVS_AWAIT_STEP | KVS_AWAIT_MESSAGE, until_ns);
        if (status != KVSHM_TIMED_OUT || until_ns == deadline_ns)
            return status;
    }
}

enum kvshm_status kvshm_worker_next(struct kvshm_worker *worker, uint32_t timeout_ms,
                                    const struct kvshm_step **step)
{
    if (!worker || !step)
        return KVS_FAIL_NULL("worker or step");

    struct kvs_link *link = &worker->link;
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    enum kvshm_status status = kvs_worker_join_pool(worker, deadline_ns);
    if (!status)
        status = wait_for_step_or_message(worker, deadline_ns);
    kvs_inbox_clear_interruption(&worker->inbox);
    /* If a message ended the wait and does not come first, the step before it is published. */
    if (!status)
        status = kvs_inbox_check_none_first(&worker->inbox, link, kvs_worker_cursor(worker)->taken);
    if (!status)
        status = kvs_step_reader_take(&worker->steps, link, step);
    if (status)
        return kvs_worker_explain(worker, status);

    kvs_reporter_add_step(&worker->reporter, link, *step);
    return KVSHM_OK;
}

static enum kvshm_status check_in_step(const struct kvshm_worker *worker)
{
    if (!kvs_worker_is_in_step(worker))
        return KVS_FAIL(KVSHM_INVALID, "there is no step to finish: call kvshm_worker_next");
    return KVSHM_OK;
}

enum kvshm_status kvshm_worker_check_step(struct kvshm_worker *worker)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");

    enum kvshm_status status = check_in_step(worker);
    if (!status && kvs_step_reader_is_aborted(&worker->steps, &worker->link))
        status = KVS_FAIL(KVSHM_STEP_FAILED, "the leader is discarding the step");
    if (!status)
        status = kvs_segment_check_leader(&worker->link.segment);
    return kvs_worker_explain(worker, status);
}

static enum kvshm_status check_can_succeed(const struct kvshm_worker *worker, uint32_t ring_entry)
{
    uint32_t n_loads = kvs_reporter_n_awaited(&worker->reporter, ring_entry);

    if (kvs_step_reader_has_failed(&worker->steps))
        return KVS_FAIL(KVSHM_INVALID, "it has failed the step: call kvshm_worker_fail again");
    if (n_loads)
        return KVS_FAIL(KVSHM_INVALID,
                        "the step has %u loads left to report: call kvshm_worker_end_transfer",
                        n_loads);
    return KVSHM_OK;
}

enum kvshm_status kvshm_worker_done(struct kvshm_worker *worker, const void *reply,
                                    size_t reply_bytes, uint32_t timeout_ms)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");

    struct kvs_link *link = &worker->link;
    uint64_t step = kvs_worker_cursor(worker)->done + 1;
    uint32_t ring_entry = kvs_link_ring_entry(link, step);
    enum kvshm_status status = check_in_step(worker);
    if (!status)
        status = kvs_link_check_reply(link, reply, reply_bytes);
    if (!status)
        status = check_can_succeed(worker, ring_entry);
    if (status)
        return kvs_worker_explain(worker, status);

    kvs_worker_start_offloads(worker, step);
    status = kvs_device_wait_result(worker, ring_entry, timeout_ms);
    if (!status)
        status = kvs_worker_report_offloads(worker);
    if (status)
        return kvs_worker_explain(worker, status);

    kvs_link_write_reply(link, ring_entry, reply, reply_bytes);
    kvs_step_reader_finish(&worker->steps, link);
    return KVSHM_OK;
}

/* The rank may have skipped a collective, so its next one would pair with its peers' last. */
static void abort_collectives(struct kvshm_worker *worker, uint64_t failed_step)
{
    if (kvs_comm_is_ready(&worker->comm)) {
        kvs_set_error("it failed step %" PRIu64, failed_step);
        kvs_comm_abort(&worker->comm);
    }
}

enum kvshm_status kvshm_worker_fail(struct kvshm_worker *worker, const char *text,
                                    uint32_t timeout_ms)
{
    if (!worker || !text)
        return KVS_FAIL_NULL("worker or text");
    if (check_in_step(worker))
        return kvs_worker_explain(worker, KVSHM_INVALID);

    struct kvs_link *link = &worker->link;
    uint64_t step = kvs_worker_cursor(worker)->done + 1;

    /* The leader is told before the wait below, since the failure is often a stuck device. */
    if (!kvs_step_reader_has_failed(&worker->steps)) {
        kvs_step_reader_report_failure(&worker->steps, link, text);
        abort_collectives(worker, step);
    }
    kvs_worker_start_offloads(worker, step);

    /* The step's blocks may be reused only once its work has ended, or the device has halted. */
    enum kvshm_status status =
        kvs_device_wait_idle(worker, kvs_link_ring_entry(link, step), timeout_ms);
    if (status && !(status == KVSHM_DEVICE && kvs_device_has_halted(&worker->device)))
        return kvs_worker_explain(worker, status);
    kvs_step_reader_finish(&worker->steps, link);
    return KVSHM_OK;
}
