/* SPDX-License-Identifier: Apache-2.0 */
/* Reads the header of a worker group's segment, and checks for a stall. */
#include "src/launch/watch.h"

#include "shm/health.h"
#include "shm/stall.h"
#include "src/base/clock.h"

void kvs_watch_init(struct kvs_watch *watch, const struct kvs_name *name)
{
    *watch = (struct kvs_watch){.name = name, .segment = {.fd = -1, .sync_fd = -1}};
}

void kvs_watch_reset_stall_timer(struct kvs_watch *watch)
{
    watch->awake_since_ns = kvs_now_ns();
}

/* Open the segment, or open it again if a restart of all members has made a new one. */
static bool find_group(struct kvs_segment *segment, const struct kvs_name *name)
{
    if (segment->header && kvs_object_is_linked(segment->fd))
        return true;
    kvs_segment_close(segment);
    segment->name = *name;
    if (kvs_segment_open(segment, false) != KVSHM_OK)
        kvs_segment_close(segment);
    return segment->header;
}

/*
 * The leader's own waits report a stalled rank to it, so it gets another stall_ms to react before
 * the worker group counts as hung.
 */
static void check_for_stall(struct kvs_watch *watch, struct kvs_group_state *state)
{
    const struct kvs_segment *segment = &watch->segment;
    struct kvs_stall stall;
    bool has_stalled = kvs_stall_find(segment, watch->awake_since_ns, false, &stall) &&
                       kvs_health_first_dead(segment, true) >= segment->params.n_ranks;

    state->has_stalled_rank = has_stalled && stall.culprit != KVSHM_THE_LEADER;
    if (!state->has_stalled_rank || !watch->rank_stalled_ns)
        watch->rank_stalled_ns = state->has_stalled_rank ? watch->polled_ns : 0;
    state->is_hung =
        has_stalled && (!state->has_stalled_rank || watch->polled_ns - watch->rank_stalled_ns >=
                                                        segment->params.stall_ms * KVS_MS);
}

struct kvs_group_state kvs_watch_poll(struct kvs_watch *watch)
{
    struct kvs_group_state state = {0};
    uint64_t now_ns = kvs_now_ns();

    if (now_ns - watch->polled_ns > KVS_S)
        watch->awake_since_ns = now_ns;
    watch->polled_ns = now_ns;
    if (!find_group(&watch->segment, watch->name) || atomic_load(&watch->segment.header->closed))
        return state;

    const struct kvs_header *header = watch->segment.header;
    uint32_t term = kvs_header_term(header);
    state.leader_has_left = atomic_load(&header->handed_over) == term;
    if (state.leader_has_left ||
        atomic_load(&kvs_segment_requests(&watch->segment)->hand_over) == term)
        state.hand_over = header->instance << 32 | term;
    state.rank_wait = header->instance << 32 | (atomic_load(&header->n_rank_waits) + 1);
    state.leader_pid = atomic_load(&header->leader_pid);
    check_for_stall(watch, &state);
    return state;
}
