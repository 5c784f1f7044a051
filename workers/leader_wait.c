/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/leader_wait.h"

#include "src/base/clock.h"
#include "workers/rejoin.h"

enum {
    COMM_POLL_MS = 2 /* while a communicator is being made */
};

struct waiter {
    struct kvshm_worker *worker;
    unsigned wanted;
};

/* Steps are polled before messages, so a rank that sees a step sees the messages before it. */
unsigned kvs_worker_poll(const struct kvshm_worker *worker, unsigned wanted)
{
    const struct kvs_link *link = &worker->link;
    unsigned found = kvs_link_pool_is_reserved(link) ? KVS_AWAIT_POOL : 0;

    if (kvs_membership_awaits_admission(&worker->membership))
        return found & wanted;
    if ((wanted & KVS_AWAIT_STEP) && kvs_step_reader_has_next(&worker->steps, link)) {
        /* Hide messages too: one sent after the step would make the caller take the step. */
        if (worker->awaits_comm)
            return found & wanted;
        found |= KVS_AWAIT_STEP;
    }
    if (kvs_inbox_has_piece(&worker->inbox, link))
        found |= KVS_AWAIT_MESSAGE;
    if ((wanted & KVS_AWAIT_ABORT) && (kvs_inbox_was_interrupted(&worker->inbox) ||
                                       kvs_step_reader_is_aborted(&worker->steps, link)))
        found |= KVS_AWAIT_ABORT;
    return found & wanted;
}

static bool should_wake(void *context)
{
    const struct waiter *waiter = context;

    return kvs_worker_poll(waiter->worker, waiter->wanted) || kvs_rejoin_is_due(waiter->worker) ||
           kvs_link_is_closed(&waiter->worker->link);
}

static enum kvshm_status check_leader(void *context, bool was_suspended)
{
    struct kvs_link *link = &((const struct waiter *)context)->worker->link;

    if (was_suspended)
        kvs_link_restart_leader_timeout(link);
    return kvs_link_check_leader(link);
}

/* Other ranks do not signal our wakeup, so this also sets a time at which to look at them again. */
static enum kvshm_status advance_comm(struct kvshm_worker *worker, uint64_t deadline_ns,
                                      uint64_t *wake_ns)
{
    struct kvs_comm *comm = &worker->comm;
    enum kvshm_status status = kvs_comm_advance(comm);

    worker->awaits_comm = !kvs_link_is_closed(&worker->link) && kvs_comm_delays_step(comm);

    uint64_t due_ns = kvs_deadline_ns(kvs_comm_is_ready(comm) ? KVS_SLICE_MS : COMM_POLL_MS);
    *wake_ns = kvs_min64(deadline_ns, due_ns);
    kvs_alarm_hasten(&worker->alarm, due_ns);
    return status;
}

static enum kvshm_status fail_timed_out(const struct kvshm_worker *worker, unsigned wanted)
{
    if (worker->awaits_comm)
        return KVS_FAIL(KVSHM_TIMED_OUT, "its communicator is being made again");
    if (wanted & KVS_AWAIT_POOL)
        return kvs_link_fail_timed_out(&worker->link, "pool");
    return kvs_link_fail_timed_out(&worker->link, wanted & KVS_AWAIT_STEP ? "step" : "message");
}

/* The leader may have published something between our last poll and its closing. */
static enum kvshm_status poll_after_close(const struct kvshm_worker *worker, unsigned wanted)
{
    if (kvs_worker_poll(worker, wanted))
        return KVSHM_OK;
    return KVS_FAIL(KVSHM_CLOSED, "the leader has closed the group");
}

enum kvshm_status kvs_worker_wait(struct kvshm_worker *worker, unsigned wanted,
                                  uint64_t deadline_ns)
{
    struct waiter waiter = {worker, wanted};
    struct kvs_wait wait = {should_wake, check_leader, &waiter, worker->spin_ns, deadline_ns};
    enum kvshm_status status;

    for (;; wait.spin_ns = 0) {
        kvs_rejoin(worker);
        /* Check right before handing out a step: a peer may just have aborted the communicator. */
        if (!kvs_comm_is_off(&worker->comm) &&
            (status = advance_comm(worker, deadline_ns, &wait.deadline_ns)))
            return status;
        if (kvs_worker_poll(worker, wanted))
            return KVSHM_OK;

        status = kvs_link_wait(&worker->link, &wait);
        if (!status && kvs_link_is_closed(&worker->link))
            return poll_after_close(worker, wanted);
        if (status == KVSHM_TIMED_OUT && wait.deadline_ns == deadline_ns)
            return fail_timed_out(worker, wanted);
        if (status && status != KVSHM_TIMED_OUT)
            return status;
    }
}
