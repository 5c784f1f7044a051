/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/health.h"

#include <stdio.h>

#include "shm/era.h"
#include "shm/life.h"
#include "src/base/clock.h"
#include "src/base/error.h"

struct kvs_activity kvs_health_activity(const struct kvs_rank *rank)
{
    static const char *const names[] = {"absent",    "starting", "idle",  "running",
                                        "listening", "detached", "remote"};
    uint32_t phase = atomic_load(&rank->phase);
    const char *name = phase < KVS_COUNT(names) ? names[phase] : "unknown";
    uint64_t since_ns = atomic_load(&rank->phase_since_ns);
    uint64_t now_ns = kvs_now_ns();
    struct kvs_activity activity;

    if (atomic_load(&rank->declared_until_ns)) {
        name = rank->declared;
        since_ns = atomic_load(&rank->declared_since_ns);
    }
    snprintf(activity.name, sizeof(activity.name), "%.*s", (int)sizeof(activity.name) - 1, name);
    activity.age_ns = phase == KVS_PHASE_ABSENT ? 0 : now_ns - kvs_min64(since_ns, now_ns);
    return activity;
}

/* A rank locks its byte before it leaves KVS_PHASE_ABSENT. */
bool kvs_health_is_gone(const struct kvs_segment *segment, uint32_t r)
{
    const struct kvs_rank *rank = kvs_segment_rank(segment, r);

    return atomic_load(&rank->phase) != KVS_PHASE_ABSENT &&
           (!kvs_life_is_held(segment->sync_fd, r) ||
            kvs_era_is_newcomer(segment->header, rank, r));
}

void kvs_health_blame(const struct kvs_segment *segment, uint32_t r)
{
    const struct kvs_rank *rank = kvs_segment_rank(segment, r);
    const struct kvs_activity activity = kvs_health_activity(rank);
    const char *on = *rank->host ? " on " : "";

    if (atomic_load(&rank->phase) == KVS_PHASE_ABSENT)
        kvs_set_error("rank %u of group \"%s\" (not attached%s%.*s%s) %s", r, segment->name.text,
                      on, KVS_HOST_BYTES, rank->host,
                      kvs_object_is_linked(segment->fd)
                          ? ""
                          : ", nor can it be: the group's objects were removed from " KVS_SHM_DIR
                            ", as systemd's RemoveIPC does at logout",
                      kvshm_last_error());
    else
        kvs_set_error("rank %u of group \"%s\" (pid %d%s%.*s, step %" PRIu64 ", %s for %.1f s) %s",
                      r, segment->name.text, atomic_load(&rank->pid), on, KVS_HOST_BYTES,
                      rank->host, atomic_load(&rank->step), activity.name,
                      (double)activity.age_ns / KVS_S, kvshm_last_error());
}

static bool has_left(const struct kvs_segment *segment, uint32_t r)
{
    return atomic_load(&kvs_segment_rank(segment, r)->phase) == KVS_PHASE_DETACHED;
}

void kvs_health_mourn(const struct kvs_segment *segment, uint32_t r)
{
    if (has_left(segment, r))
        kvs_set_error("has left the group");
    else if (kvs_life_is_held(segment->sync_fd, r))
        kvs_set_error("replaces a process that died, and waits to be admitted");
    else
        kvs_set_error(*kvs_segment_rank(segment, r)->host ? "is dead, or its host is cut off"
                                                          : "is dead");
    kvs_health_blame(segment, r);
}

uint32_t kvs_health_first_dead(const struct kvs_segment *segment, bool or_left)
{
    uint32_t r = 0;

    while (r < segment->params.n_ranks &&
           !(kvs_health_is_gone(segment, r) && (or_left || !has_left(segment, r))))
        r++;
    return r;
}

uint32_t kvs_health_first_unjoined(const struct kvs_segment *segment)
{
    uint32_t era = atomic_load(&segment->header->era);

    for (uint32_t r = 0; kvs_era_is_odd(era) && r < segment->params.n_ranks; r++)
        if (atomic_load(&kvs_segment_rank(segment, r)->era) != era &&
            kvs_life_is_held(segment->sync_fd, r))
            return r;
    return segment->params.n_ranks;
}

/* One that has not taken a step is further behind than one that has not finished it. */
static uint64_t progress(const struct kvs_rank *rank)
{
    return atomic_load(&rank->done) + atomic_load(&rank->step);
}

/*
 * The clock is the group's, not each rank's: ranks wait for each other in collectives, so while one
 * moves, or is in a declared phase, or waits for the leader, the others may well stand still.
 */
enum kvshm_status kvs_health_find_stall(const struct kvs_segment *segment, uint64_t since_ns,
                                        uint32_t *r, uint64_t *due_ns)
{
    const struct kvs_header *header = segment->header;
    uint64_t stall_ns = segment->params.stall_ms * KVS_MS;
    uint64_t now_ns = kvs_now_ns();
    uint64_t published = atomic_load(&header->published);
    uint64_t declared_ns = 0;
    uint64_t owed = UINT64_MAX; /* the oldest step that a rank has not finished */
    uint32_t unjoined = kvs_health_first_unjoined(segment);
    uint32_t declarer = 0;

    *r = 0;
    for (uint32_t i = 0; i < segment->params.n_ranks; i++) {
        const struct kvs_rank *rank = kvs_segment_rank(segment, i);
        uint64_t until_ns = atomic_load(&rank->declared_until_ns);
        bool has_mail = atomic_load(&rank->message_tail) != atomic_load(&header->message_head);

        if (atomic_load(&rank->phase) == KVS_PHASE_LISTENING)
            since_ns = kvs_max64(since_ns, has_mail ? atomic_load(&header->asked_ns) : now_ns);
        since_ns = kvs_max64(since_ns, atomic_load(&rank->phase_since_ns));
        declarer = until_ns > declared_ns ? i : declarer;
        declared_ns = kvs_max64(declared_ns, until_ns);
        owed = kvs_min64(owed, atomic_load(&rank->done) + 1);
        *r = progress(rank) < progress(kvs_segment_rank(segment, *r)) ? i : *r;
    }
    if (unjoined < segment->params.n_ranks) {
        *r = unjoined;
        since_ns = kvs_max64(since_ns, atomic_load(&header->asked_ns));
    } else if (owed <= published) {
        since_ns = kvs_max64(since_ns,
                             atomic_load(&header->published_ns[kvs_segment_slot(segment, owed)]));
    } else {
        since_ns = now_ns;
    }
    since_ns = kvs_min64(since_ns, now_ns);
    *due_ns = kvs_max64(since_ns + stall_ns, declared_ns);
    if (now_ns < *due_ns) {
        *due_ns = kvs_min64(*due_ns, now_ns + stall_ns); /* a declared phase can end early */
        return KVSHM_OK;
    }

    double seconds = (double)(now_ns - since_ns) / KVS_S;
    *r = *due_ns == declared_ns ? declarer : *r;
    if (unjoined < segment->params.n_ranks)
        kvs_set_error("has stalled: a restart has waited for %.1f s", seconds);
    else
        kvs_set_error("has stalled: step %" PRIu64 " has not moved for %.1f s", owed, seconds);
    kvs_health_blame(segment, *r);
    return KVSHM_STALLED;
}
