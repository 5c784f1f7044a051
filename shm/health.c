/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/health.h"

#include <stdio.h>

#include "shm/liveness.h"
#include "shm/recovery.h"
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
    uint32_t beat = atomic_load(&rank->beat);
    const char *prefix = "";
    struct kvs_activity activity;

    if (atomic_load(&rank->declared_until_ns)) {
        name = rank->declared;
        since_ns = atomic_load(&rank->declared_since_ns);
    } else if (phase == KVS_PHASE_RUNNING && atomic_load(&rank->n_phases)) { /* it is a beacon */
        name = rank->declared;
        prefix = beat == KVSHM_BEAT_WAITS ? "waiting in " : "";
    } else if (beat == KVSHM_BEAT_BUSY) {
        name = "busy";
    }
    snprintf(activity.name, sizeof(activity.name), "%s%.*s", prefix, (int)KVS_PHASE_BYTES - 1,
             name);
    activity.age_ns = phase == KVS_PHASE_ABSENT ? 0 : now_ns - kvs_min64(since_ns, now_ns);
    return activity;
}

/* A rank locks its byte before it leaves KVS_PHASE_ABSENT. */
bool kvs_health_is_gone(const struct kvs_segment *segment, uint32_t r)
{
    const struct kvs_rank *rank = kvs_segment_rank(segment, r);

    return atomic_load(&rank->phase) != KVS_PHASE_ABSENT &&
           (!kvs_liveness_is_held(segment->sync_fd, r) ||
            kvs_recovery_is_replacement(segment->header, rank, r));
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

void kvs_health_report_dead(const struct kvs_segment *segment, uint32_t r)
{
    if (has_left(segment, r))
        kvs_set_error("has left the group");
    else if (kvs_liveness_is_held(segment->sync_fd, r))
        kvs_set_error("replaces a process that died, and waits to be admitted");
    else
        kvs_set_error(*kvs_segment_rank(segment, r)->host ? "is dead, or its host is cut off"
                                                          : "is dead");
    kvs_health_blame(segment, r);
}

uint32_t kvs_health_first_dead(const struct kvs_segment *segment, bool or_left)
{
    uint32_t r = 0;

    while (r < kvs_params_workers(&segment->params) &&
           !(kvs_health_is_gone(segment, r) && (or_left || !has_left(segment, r))))
        r++;
    return r;
}

uint32_t kvs_health_first_unjoined(const struct kvs_segment *segment)
{
    uint32_t recovery_generation = atomic_load(&segment->header->recovery_generation);

    for (uint32_t r = 0;
         kvs_recovery_is_running(recovery_generation) && r < segment->params.n_ranks; r++)
        if (atomic_load(&kvs_segment_rank(segment, r)->recovery_generation) !=
                recovery_generation &&
            kvs_liveness_is_held(segment->sync_fd, r))
            return r;
    return segment->params.n_ranks;
}

/* A relayed segment does not have the capacity of another host's rank, so that is not checked. */
enum kvshm_status kvs_health_check_ready(const struct kvs_segment *segment)
{
    const struct kvs_header *header = segment->header;

    if (kvs_segment_is_handing_over(segment))
        return KVS_FAIL(KVSHM_WAIT, "its leader is being replaced");
    for (uint32_t r = 0; r < kvs_params_workers(&segment->params); r++) {
        const struct kvs_rank *rank = kvs_segment_rank(segment, r);
        uint32_t phase = atomic_load(&rank->phase);

        if (phase == KVS_PHASE_ABSENT)
            return KVS_FAIL(KVSHM_WAIT, "rank %u has not attached", r);
        if (phase != KVS_PHASE_REMOTE && !atomic_load(&rank->capacity))
            return KVS_FAIL(KVSHM_WAIT, "rank %u is still starting", r);
    }
    if (kvs_recovery_is_running(atomic_load(&header->recovery_generation)))
        return KVS_FAIL(KVSHM_WAIT, "it is in the middle of a restart");
    if (!atomic_load(&header->reserved) || atomic_load(&header->has_unadopted_pool))
        return KVS_FAIL(KVSHM_WAIT, "its leader has not reserved the pool");
    return KVSHM_OK;
}

enum kvshm_status kvs_health_check_hand_over(const struct kvs_segment *segment)
{
    if (!segment->params.n_ranks)
        return KVS_FAIL(KVSHM_INVALID, "it has no ranks to keep it for a successor");
    for (uint32_t r = 0; r < segment->params.n_ranks; r++) {
        const struct kvs_rank *rank = kvs_segment_rank(segment, r);

        if (*rank->host)
            return KVS_FAIL(KVSHM_INVALID, "it is on several hosts");
        if (atomic_load(&rank->phase) == KVS_PHASE_ABSENT)
            return KVS_FAIL(KVSHM_WAIT, "rank %u has not attached", r);
    }
    return KVSHM_OK;
}
