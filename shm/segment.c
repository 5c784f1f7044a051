/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shm/limits.h"
#include "shm/liveness.h"
#include "src/base/clock.h"
#include "src/base/error.h"

uint64_t kvs_segment_pool_bytes(const struct kvs_params *params, const struct kvs_shape *shape,
                                uint64_t cache_bytes)
{
    return kvs_layout_ring_bytes(params, shape) + kvs_event_log_layout(&shape->events, NULL, NULL) +
           kvs_round_up(cache_bytes, KVS_REGION_BYTES);
}

uint64_t kvs_segment_bytes(const struct kvs_params *params, const struct kvs_shape *shape,
                           uint64_t cache_bytes)
{
    return kvs_layout_control_bytes(params) + kvs_layout_sync_bytes(params) +
           (shape ? kvs_segment_pool_bytes(params, shape, cache_bytes) : 0);
}

enum kvshm_status kvs_segment_map_range(int fd, uint64_t offset, uint64_t bytes, int protection,
                                        struct kvs_mapping *mapping)
{
    uint64_t object_bytes = kvs_object_bytes(fd);

    if (object_bytes < offset + bytes)
        return KVS_FAIL(KVSHM_CORRUPT, "an object has %" PRIu64 " bytes, but should have %" PRIu64,
                        object_bytes, offset + bytes);
    kvs_object_unmap(mapping);
    return kvs_object_map(fd, offset, bytes, protection, mapping);
}

static enum kvshm_status read_header(struct kvs_segment *segment)
{
    const struct kvs_header *header = (const struct kvs_header *)segment->control.start;
    uint64_t magic = atomic_load_explicit(&header->magic, memory_order_acquire);

    if (magic == 0)
        return KVS_FAIL(KVSHM_WAIT, "its leader has not set it up");
    if (magic != KVS_MAGIC)
        return KVS_FAIL(KVSHM_CORRUPT, "its object is not a kvshm segment");
    if (header->format != KVS_FORMAT)
        return KVS_FAIL(KVSHM_CORRUPT, "its segment has format %u, and this library reads %u",
                        header->format, KVS_FORMAT);
    segment->params = header->params;
    if (kvs_params_check(&segment->params))
        return KVS_FAIL(KVSHM_CORRUPT, "the segment is corrupt: %s", kvshm_last_error());
    return KVSHM_OK;
}

static enum kvshm_status map_main(struct kvs_segment *segment, int protection)
{
    if (kvs_object_bytes(segment->fd) == 0)
        return KVS_FAIL(KVSHM_WAIT, "its leader has not set it up");

    enum kvshm_status status =
        kvs_segment_map_range(segment->fd, 0, KVS_REGION_BYTES, PROT_READ, &segment->control);
    if (!status)
        status = read_header(segment);
    if (!status)
        status = kvs_segment_map_range(segment->fd, 0, kvs_layout_control_bytes(&segment->params),
                                       protection, &segment->control);
    segment->header = (struct kvs_header *)segment->control.start;
    return status;
}

enum kvshm_status kvs_segment_open_live(struct kvs_segment *segment)
{
    enum kvshm_status status =
        kvs_object_open(segment->name.text, KVS_MAIN, O_RDONLY, &segment->fd);

    if (status)
        return status;
    if (segment->fd < 0)
        return KVS_FAIL(KVSHM_WAIT, "there is no such group: no leader has created it");
    if (!kvs_liveness_is_held(segment->fd, KVS_LOCK_LEADER))
        return KVS_FAIL(KVSHM_WAIT, "its leader is gone");
    if (kvs_object_bytes(segment->fd) < KVS_REGION_BYTES)
        return KVS_FAIL(KVSHM_WAIT, "its leader has not set it up");
    return map_main(segment, PROT_READ);
}

enum kvshm_status kvs_segment_open(struct kvs_segment *segment, bool writes)
{
    const char *name = segment->name.text;
    int flags = writes ? O_RDWR : O_RDONLY;
    int protection = writes ? PROT_READ | PROT_WRITE : PROT_READ;
    enum kvshm_status status = kvs_object_open(name, KVS_MAIN, flags, &segment->fd);

    if (!status && segment->fd < 0)
        return KVS_FAIL(KVSHM_STALE, "there is no such group");
    if (!status)
        status = map_main(segment, protection);
    if (!status)
        status = kvs_object_open(name, KVS_SYNC, flags, &segment->sync_fd);
    if (!status && segment->sync_fd < 0)
        return KVS_FAIL(KVSHM_CORRUPT, "its sync object is gone");
    if (!status)
        status = kvs_segment_map_range(segment->sync_fd, 0, kvs_layout_sync_bytes(&segment->params),
                                       protection, &segment->sync);
    if (!status && kvs_params_workers(&segment->params) &&
        kvs_segment_rank(segment, 0)->instance != segment->header->instance)
        return KVS_FAIL(KVSHM_CORRUPT, "its sync object belongs to another group");
    return status;
}

enum kvshm_status kvs_segment_read_shape(struct kvs_segment *segment)
{
    segment->shape = segment->header->shape;
    if (kvs_shape_check(&segment->shape, &segment->params))
        return KVS_FAIL(KVSHM_CORRUPT, "the segment is corrupt: %s", kvshm_last_error());
    return KVSHM_OK;
}

enum kvshm_status kvs_segment_map_pool(struct kvs_segment *segment, uint64_t cache_bytes,
                                       int protection)
{
    const struct kvs_shape *shape = &segment->shape;
    enum kvshm_status status = kvs_segment_map_range(
        segment->fd, segment->control.bytes,
        kvs_segment_pool_bytes(&segment->params, shape, cache_bytes), protection, &segment->pool);

    if (status)
        return status;

    char *start = segment->pool.start;
    start += kvs_layout_ring(&segment->params, shape, start, segment->frames);
    segment->cache = start + kvs_event_log_layout(&shape->events, start, &segment->events);
    return KVSHM_OK;
}

enum kvshm_status kvs_segment_reopen(const struct kvs_segment *segment, enum kvs_object object,
                                     int flags, int *fd)
{
    enum kvshm_status status = kvs_object_open(segment->name.text, object, flags, fd);

    /* The sync object is removed first. So if our main object is still linked, the two match. */
    if (!status && (*fd < 0 || !kvs_object_is_linked(segment->fd))) {
        if (*fd >= 0)
            close(*fd);
        *fd = -1;
        return KVS_FAIL(KVSHM_WAIT, "its objects are being removed");
    }
    return status;
}

bool kvs_segment_has_stray_device(const struct kvs_segment *segment, uint32_t r, uint32_t first,
                                  uint32_t end)
{
    return kvs_liveness_any_is_held(segment->sync_fd, KVS_LOCK_DEVICE(r, first), end - first);
}

/* Ranks and readers of events do not map the inspectors' part, so this uses pread(). */
bool kvs_segment_is_handing_over(const struct kvs_segment *segment)
{
    uint64_t at = kvs_layout_sync_bytes(&segment->params) - KVS_REGION_BYTES +
                  offsetof(struct kvs_requests, hand_over);
    uint32_t term = kvs_header_term(segment->header);
    uint32_t asked;

    return atomic_load(&segment->header->handed_over) == term ||
           (pread(segment->sync_fd, &asked, sizeof(asked), (off_t)at) == sizeof(asked) &&
            asked == term);
}

uint32_t kvs_segment_successor_ms(const struct kvs_segment *segment)
{
    if (segment->params.recovery_ms)
        return segment->params.recovery_ms;
    return kvs_segment_is_handing_over(segment) ? KVS_HAND_OVER_MS : 0;
}

enum kvshm_status kvs_segment_check_leader(struct kvs_segment *segment)
{
    const struct kvs_header *header = segment->header;
    uint32_t restarts = atomic_load(&header->leader_restarts);
    bool lives = kvs_liveness_is_held(segment->fd, KVS_LOCK_LEADER);

    /* A leader sets `closed` before it unlocks, so read it after the probe, or we may miss it. */
    if (atomic_load_explicit(&header->closed, memory_order_acquire))
        return KVS_FAIL(KVSHM_CLOSED, "the leader has closed the group");
    if (lives || !segment->leader_lost_ns || restarts != segment->leader_lost_restarts)
        segment->leader_lost_ns = lives ? 0 : kvs_now_ns();
    segment->leader_lost_restarts = restarts;
    if (lives)
        return KVSHM_OK;

    /* A new leader may have come since the probe and ended the hand-over, so count them again. */
    uint32_t successor_ms = kvs_segment_successor_ms(segment);
    if ((kvs_now_ns() - segment->leader_lost_ns < successor_ms * KVS_MS &&
         kvs_object_is_linked(segment->fd)) ||
        restarts != atomic_load(&header->leader_restarts))
        return KVSHM_OK;
    if (header->is_relayed)
        return KVS_FAIL(KVSHM_PEER_DEAD,
                        "the relay (pid %d) from the leader's host ended after %" PRIu64 " steps",
                        atomic_load(&header->leader_pid), atomic_load(&header->published));
    return KVS_FAIL(KVSHM_PEER_DEAD, "the leader (pid %d) %s, having published %" PRIu64 " steps%s",
                    atomic_load(&header->leader_pid),
                    kvs_segment_is_handing_over(segment) ? "left" : "died",
                    atomic_load(&header->published),
                    successor_ms ? ", and no other has adopted the group" : "");
}

void kvs_segment_wake_ranks(const struct kvs_segment *segment)
{
    bool any_is_armed = false;

    for (uint32_t r = 0; r < segment->params.n_ranks; r++)
        any_is_armed |= kvs_wakeup_signal(&kvs_segment_rank(segment, r)->rank_wakeup);
    if (any_is_armed)
        futimens(segment->fd, NULL);
}

void kvs_segment_wake_leader(const struct kvs_segment *segment, struct kvs_rank *rank)
{
    if (kvs_wakeup_signal(&rank->leader_wakeup))
        futimens(segment->sync_fd, NULL);
}

void kvs_segment_close(struct kvs_segment *segment)
{
    /* If something else has removed our objects, the name may be another worker group's by now. */
    if (segment->unlinks && (segment->fd < 0 || kvs_object_is_linked(segment->fd)))
        kvs_name_unlink(segment->name.text);
    kvs_object_unmap(&segment->sync);
    kvs_object_unmap(&segment->pool);
    kvs_object_unmap(&segment->control);
    if (segment->sync_fd >= 0)
        close(segment->sync_fd);
    if (segment->fd >= 0)
        close(segment->fd);
    kvs_anchor_release(segment->liveness);
    *segment = (struct kvs_segment){.fd = -1, .sync_fd = -1};
}
