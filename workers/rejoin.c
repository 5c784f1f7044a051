/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/rejoin.h"

static bool has_caught_up(const struct kvshm_worker *worker)
{
    const struct kvs_link *link = &worker->link;

    return kvs_step_reader_has_finished_all(&worker->steps, link) &&
           !kvs_inbox_has_piece(&worker->inbox, link) && !kvs_offload_is_busy(&worker->offload) &&
           (!kvs_membership_has_new_leader(&worker->membership, link) ||
            kvs_reporter_can_change_leader(&worker->reporter));
}

/* A replacement has no KV, so it skips the old steps and messages instead of catching up. */
static bool can_join(const struct kvshm_worker *worker)
{
    return kvs_membership_awaits_admission(&worker->membership) || has_caught_up(worker);
}

bool kvs_rejoin_is_due(const struct kvshm_worker *worker)
{
    return (kvs_membership_unjoined(&worker->membership, &worker->link) && can_join(worker)) ||
           kvs_membership_has_new_admission(&worker->membership, &worker->link);
}

static void join(struct kvshm_worker *worker, const struct kvs_resume_point *point)
{
    struct kvs_link *link = &worker->link;

    kvs_step_reader_rejoin(&worker->steps, link, point->published);
    kvs_inbox_rejoin(&worker->inbox, link, point->message_head);
    kvs_reporter_rejoin(&worker->reporter, link, point->has_new_leader);
    if (point->has_new_leader)
        kvs_host_memory_leave_lease(&worker->host_memory);
    kvs_views_invalidate(&worker->views);
    worker->offloaded_step = point->published;
    kvs_membership_join(&worker->membership, link, point);
}

void kvs_rejoin(struct kvshm_worker *worker)
{
    struct kvs_membership *membership = &worker->membership;
    uint32_t generation = kvs_membership_unjoined(membership, &worker->link);
    struct kvs_resume_point point;

    /*
     * The admission is checked after the generation is read, and before joining it. A rank that was
     * admitted before this recovery began may have steps to run, and must not skip them.
     */
    if (kvs_membership_has_new_admission(membership, &worker->link))
        kvs_membership_accept_admission(membership);
    if (generation && can_join(worker) &&
        kvs_membership_read_point(membership, &worker->link, generation, &point))
        join(worker, &point);
}
