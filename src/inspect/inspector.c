/* SPDX-License-Identifier: Apache-2.0 */
/* Opens a worker group from outside, without joining it, and checks its health. */
#include "src/inspect/inspector.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "shm/alarm.h"
#include "shm/health.h"
#include "shm/liveness.h"
#include "shm/stall.h"
#include "src/base/clock.h"
#include "src/base/error.h"

struct kvshm_inspector {
    struct kvs_segment segment;
    struct kvs_cache cache; /* points into the segment, once the pool is mapped */
    struct kvs_alarm alarm;
};

enum kvshm_status kvshm_inspector_open(const char *name, struct kvshm_inspector **inspector)
{
    if (!name || !inspector)
        return KVS_FAIL_NULL("name or inspector");

    struct kvshm_inspector *made = calloc(1, sizeof(*made));
    *inspector = NULL;
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    made->segment.fd = made->segment.sync_fd = -1;
    kvs_alarm_init(&made->alarm);

    enum kvshm_status status = kvs_name_choose(name, &made->segment.name);
    if (!status && (status = kvs_segment_open(&made->segment, false)))
        kvs_set_error("cannot inspect group \"%s\": %s", name, kvshm_last_error());
    if (status)
        kvshm_inspector_close(made);
    else
        *inspector = made;
    return status;
}

void kvshm_inspector_close(struct kvshm_inspector *inspector)
{
    if (!inspector)
        return;

    kvs_alarm_close(&inspector->alarm);
    kvs_segment_close(&inspector->segment);
    free(inspector);
}

const struct kvs_segment *kvs_inspector_segment(const struct kvshm_inspector *inspector)
{
    return &inspector->segment;
}

const struct kvs_cache *kvs_inspector_cache(const struct kvshm_inspector *inspector)
{
    return &inspector->cache;
}

enum kvshm_status kvs_inspector_map_pool(struct kvshm_inspector *inspector)
{
    struct kvs_segment *segment = &inspector->segment;
    const struct kvs_shape *shape = &segment->shape;

    if (segment->cache || segment->header->is_relayed ||
        !atomic_load_explicit(&segment->header->reserved, memory_order_acquire))
        return KVSHM_OK;

    enum kvshm_status status = kvs_segment_read_shape(segment);
    if (status)
        return status;

    struct kvs_config sizes = {.n_blocks = shape->pool.n_blocks,
                               .n_rows = shape->pool.max_seqs,
                               .n_groups = shape->pool.n_groups,
                               .has_partial_keys = shape->n_partial_keys};
    for (uint32_t g = 0; g < sizes.n_groups; g++)
        sizes.groups[g] =
            (struct kvs_group){.row_width = shape->groups[g].row_width,
                               .fold_cells = shape->groups[g].fold_cells,
                               .n_blocks = shape->groups[g].n_blocks,
                               .compact = shape->groups[g].flags & KVSHM_GROUP_COMPACT};
    if (kvs_eviction_find(shape->eviction, &sizes.eviction))
        return KVS_FAIL(KVSHM_CORRUPT, "the segment is corrupt: %s", kvshm_last_error());

    status = kvs_segment_map_pool(segment, kvs_cache_bytes(&sizes), PROT_READ);
    if (!status)
        kvs_cache_view(&inspector->cache, &sizes, segment->cache);
    return status;
}

enum kvshm_status kvs_inspector_check_health(const struct kvshm_inspector *inspector,
                                             int32_t *culprit, uint64_t *due_ns)
{
    const struct kvs_segment *segment = &inspector->segment;
    const struct kvs_header *header = segment->header;
    /* Check for a hand-over before and after probing the lock: one can begin or end in between. */
    bool was_handing_over = kvs_segment_is_handing_over(segment);
    bool has_leader = kvs_liveness_is_held(segment->fd, KVS_LOCK_LEADER);
    bool awaits_successor = !has_leader && kvs_liveness_any_rank(segment->sync_fd) &&
                            (was_handing_over || kvs_segment_is_handing_over(segment));
    uint32_t r = kvs_health_first_dead(segment, has_leader);

    /* Read this last. If the group closed while we probed, its members have left and not died. */
    bool is_closed = atomic_load(&header->closed);
    *culprit = KVSHM_THE_LEADER;
    *due_ns = kvs_deadline_ns(KVS_SLICE_MS); /* inotify does not report a new leader */
    if (is_closed)
        return KVS_FAIL(KVSHM_CLOSED, "the leader (pid %d) has closed group \"%s\"%s%.*s",
                        atomic_load(&header->leader_pid), segment->name.text,
                        *header->trouble ? "; it had seen that " : "", KVS_TROUBLE_BYTES,
                        header->trouble);
    if (r < kvs_params_workers(&segment->params)) {
        *culprit = (int32_t)r;
        if (!has_leader && !kvs_liveness_any_rank(segment->sync_fd))
            return KVS_FAIL(KVSHM_PEER_DEAD, "every member of group \"%s\" is dead; %s%.*s",
                            segment->name.text,
                            *header->trouble ? "the leader had seen that "
                                             : "the launcher has printed which died first",
                            KVS_TROUBLE_BYTES, header->trouble);
        kvs_health_report_dead(segment, r);
        if (!has_leader)
            kvs_set_error("%s, and so is the leader (pid %d)", kvshm_last_error(),
                          atomic_load(&header->leader_pid));
        return KVSHM_PEER_DEAD;
    }
    if (awaits_successor)
        return KVSHM_OK;
    if (!has_leader)
        return KVS_FAIL(
            KVSHM_PEER_DEAD, "the leader of group \"%s\" (pid %d, step %" PRIu64 ") is dead",
            segment->name.text, atomic_load(&header->leader_pid), atomic_load(&header->published));

    struct kvs_stall stall;
    enum kvshm_status status = kvs_stall_find(segment, 0, false, &stall);
    if (status)
        *culprit = stall.culprit;
    else
        *due_ns = stall.due_ns;
    return status;
}

enum kvshm_status kvshm_inspector_health(struct kvshm_inspector *inspector, int32_t *culprit)
{
    uint64_t due_ns;
    int32_t found;

    if (!inspector)
        return KVS_FAIL_NULL("inspector");
    kvs_alarm_drain(&inspector->alarm);

    enum kvshm_status status = kvs_inspector_check_health(inspector, &found, &due_ns);
    kvs_alarm_set(&inspector->alarm, due_ns);
    if (culprit)
        *culprit = found;
    return status;
}

enum kvshm_status kvshm_inspector_fd(struct kvshm_inspector *inspector, int *fd)
{
    if (!inspector || !fd)
        return KVS_FAIL_NULL("inspector or fd");
    return kvs_alarm_open(&inspector->alarm, &inspector->segment, KVS_ALARM_INSPECTOR, fd);
}
