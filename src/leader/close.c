/* SPDX-License-Identifier: Apache-2.0 */
/* The ways in which a leader ends: it closes the worker group, or leaves it to a successor. */
#include <stdlib.h>
#include <unistd.h>

#include "shm/health.h"
#include "shm/leftovers.h"
#include "shm/name_reservation.h"
#include "src/leader/leader.h"
#include "src/leader/seq/records.h"

/*
 * To a successor, a leader that leaves is like one that has died between two calls. So nothing in
 * the segment is tidied up, and the blocks under open transfers stay pinned.
 */
static void destroy(struct kvshm_leader *leader)
{
    const struct kvs_name name = leader->segment.name;
    bool leaves_objects = !leader->segment.unlinks;

    kvs_alarm_close(&leader->ranks.alarm);
    kvs_tickets_close(&leader->tickets);
    kvs_store_link_close(&leader->store);
    kvs_tape_writer_close(&leader->tape_writer);
    kvs_seqs_close(&leader->seqs);
    kvs_cache_close(&leader->cache);
    kvs_segment_close(&leader->segment);
    if (leaves_objects)
        kvs_leftovers_erase(name.text);
    free(leader->arrays);
    free(leader);
}

static void leave(struct kvshm_leader *leader)
{
    leader->segment.unlinks = false;
    destroy(leader);
}

static void hand_over(struct kvshm_leader *leader)
{
    struct kvs_header *header = leader->segment.header;

    atomic_store(&header->handed_over, kvs_header_term(header));
    leave(leader);
}

/*
 * Whether the objects must stay for an inspector: after a death or a stall, and perhaps after a
 * rank has left while it was needed. Only a launcher learns whether that rank has failed, so under
 * one the objects stay, and the launcher removes them if no member has.
 */
static bool may_have_crashed(const struct kvshm_leader *leader)
{
    const struct kvs_segment *segment = &leader->segment;

    return leader->ranks.saw_stall ||
           kvs_health_first_dead(segment, false) < segment->params.n_ranks ||
           (kvs_ranks_have_loss(&leader->ranks) &&
            kvs_name_is_reserved_by_our_launcher(segment->name.text));
}

void kvshm_leader_close(struct kvshm_leader *leader)
{
    if (!leader)
        return;
    if (kvs_segment_is_handing_over(&leader->segment)) {
        hand_over(leader);
        return;
    }

    /* Decide this first, because the ranks begin to exit as soon as they see `closed`. */
    leader->segment.unlinks = !may_have_crashed(leader);
    atomic_store_explicit(&leader->segment.header->closed, 1, memory_order_release);
    kvs_ranks_wake(&leader->ranks);
    destroy(leader);
}

enum kvshm_status kvshm_leader_hand_over(struct kvshm_leader *leader)
{
    if (!leader)
        return KVS_FAIL_NULL("leader");

    enum kvshm_status status = kvs_health_check_hand_over(&leader->segment);
    if (status)
        return KVS_FAIL(status, "cannot hand over group \"%s\": %s", leader->segment.name.text,
                        kvshm_last_error());
    hand_over(leader);
    return KVSHM_OK;
}

struct abandoned {
    struct kvs_name name;
    uint64_t instance;
    uint32_t leader_restarts;
    pid_t pid; /* a forked child inherits the exit handlers */
};

static void close_after_success(int exit_status, void *argument)
{
    struct abandoned *group = argument;

    if (exit_status == 0 && group->pid == getpid())
        kvs_leftovers_close(group->name.text, group->instance, group->leader_restarts);
    free(group);
}

void kvshm_leader_abandon(struct kvshm_leader *leader)
{
    /* A successor could do nothing for a worker group whose rank has stalled. */
    if (!leader || !leader->segment.params.recovery_ms || !leader->segment.params.n_ranks ||
        leader->ranks.saw_stall || kvs_segment_is_handing_over(&leader->segment)) {
        kvshm_leader_close(leader);
        return;
    }

    struct abandoned *group = malloc(sizeof(*group));
    if (group)
        *group = (struct abandoned){leader->segment.name, leader->segment.header->instance,
                                    leader->recovery.leader_restarts, getpid()};
    if (group && on_exit(close_after_success, group) != 0)
        free(group);
    leave(leader);
}
