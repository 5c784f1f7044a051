/* SPDX-License-Identifier: Apache-2.0 */
/* Receiving the leader's messages, and replying to them. */
#include "src/base/clock.h"
#include "workers/leader_wait.h"

static enum kvshm_status wait_for_piece(struct kvshm_worker *worker, uint64_t deadline_ns)
{
    enum kvshm_status status =
        kvs_worker_wait(worker, KVS_AWAIT_MESSAGE | KVS_AWAIT_ABORT, deadline_ns);

    if (status)
        return status;
    if (kvs_inbox_was_interrupted(&worker->inbox)) {
        kvs_inbox_clear_interruption(&worker->inbox);
        return KVS_FAIL(KVSHM_STEP_FAILED, "a restart has cut the message short: go on without it");
    }
    if (!kvs_worker_poll(worker, KVS_AWAIT_MESSAGE))
        return KVS_FAIL(KVSHM_STEP_FAILED,
                        "the leader is discarding step %" PRIu64 ": finish it without the message",
                        kvs_worker_cursor(worker)->done + 1);
    return KVSHM_OK;
}

static enum kvshm_status receive(struct kvshm_worker *worker, uint64_t deadline_ns,
                                 const struct kvshm_message **message)
{
    enum kvshm_status status;

    do {
        if ((status = wait_for_piece(worker, deadline_ns)))
            return status;
        status = kvs_inbox_read(&worker->inbox, &worker->link, message);
    } while (status == KVSHM_WAIT);
    return status;
}

enum kvshm_status kvshm_worker_recv(struct kvshm_worker *worker, uint32_t timeout_ms,
                                    const struct kvshm_message **message)
{
    if (!worker || !message)
        return KVS_FAIL_NULL("worker or message");

    /* If the step stalls during this wait, the leader is to blame and not this rank. */
    bool is_in_step = kvs_worker_is_in_step(worker);
    if (is_in_step)
        kvs_link_set_listening(&worker->link, true);

    enum kvshm_status status = receive(worker, kvs_deadline_ns(timeout_ms), message);
    /* An event loop goes on waiting after a timeout, on its descriptor. */
    if (is_in_step && !(status == KVSHM_TIMED_OUT && kvs_alarm_is_open(&worker->alarm)))
        kvs_link_set_listening(&worker->link, false);
    return kvs_worker_explain(worker, status);
}

enum kvshm_status kvshm_worker_reply(struct kvshm_worker *worker, const void *data, size_t bytes)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    return kvs_worker_explain(worker, kvs_inbox_reply(&worker->inbox, &worker->link, data, bytes));
}
