/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/link/membership.h"

void kvs_membership_begin(struct kvs_membership *membership, struct kvs_link *link)
{
    struct kvs_rank *own = link->own;

    if (atomic_load(&own->phase) == KVS_PHASE_ABSENT)
        return;
    membership->awaits_admission = true;
    /*
     * `restarts` goes last. A leader that sees the new count must not find the earlier process's
     * generation beside it, or it would admit a rank that has not joined.
     */
    atomic_store(&own->recovery_generation, 0);
    atomic_store(&own->capacity, 0);
    atomic_store(&own->part_digest, 0);
    atomic_store(&own->comm_request, 0);
    atomic_store(&own->comm_failure, 0);
    atomic_store(&own->declared_until_ns, 0);
    atomic_fetch_add(&own->restarts, 1);
    kvs_link_wake_leader(link);
}

bool kvs_membership_read_point(const struct kvs_membership *membership, const struct kvs_link *link,
                               uint32_t generation, struct kvs_resume_point *point)
{
    const struct kvs_header *header = link->segment.header;

    point->generation = generation;
    point->published = atomic_load(&header->published);
    point->message_head = atomic_load(&header->message_head);
    point->leader_restarts = atomic_load(&header->leader_restarts);
    point->has_new_leader = point->leader_restarts != membership->leader_restarts;

    /*
     * The leader can end the recovery without us, if the process that we replace had joined it. The
     * counters above could then include new steps, which we must not skip.
     */
    return atomic_load(&header->recovery_generation) == generation;
}

void kvs_membership_join(struct kvs_membership *membership, struct kvs_link *link,
                         const struct kvs_resume_point *point)
{
    membership->generation = point->generation;
    membership->leader_restarts = point->leader_restarts;
    kvs_link_note_progress(link);
    atomic_store(&link->own->recovery_generation, point->generation);
    kvs_link_wake_leader(link);
}
