/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/segment_leader.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shm/leftovers.h"
#include "src/base/error.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)

/* The NUMA policy is set before the pages are allocated, since it does not move existing ones. */
static enum kvshm_status reserve(struct kvs_segment *segment, int fd, uint64_t offset,
                                 uint64_t bytes, uint64_t needed_bytes)
{
    enum kvshm_status status =
        bytes ? kvs_placer_place_object(&segment->placer, fd, offset, bytes) : KVSHM_OK;

    if (segment->header)
        memcpy(segment->header->warning, segment->placer.warning, KVS_WARNING_BYTES);
    return status ? status : kvs_object_reserve(fd, offset + bytes, needed_bytes);
}

static enum kvshm_status create_main(struct kvs_segment *segment, uint64_t needed_bytes)
{
    uint64_t bytes = kvs_layout_control_bytes(&segment->params);
    enum kvshm_status status = kvs_object_open(segment->name.text, KVS_MAIN, O_RDWR, &segment->fd);

    if (!status && segment->fd < 0)
        status = KVS_FAIL(KVSHM_SYSTEM, "its object was removed as soon as it was made");
    if (!status)
        status = reserve(segment, segment->fd, 0, bytes, needed_bytes);
    if (!status)
        status = kvs_object_map(segment->fd, 0, bytes, READ_WRITE, &segment->control);
    if (status)
        return status;

    segment->header = (struct kvs_header *)segment->control.start;
    segment->header->format = KVS_FORMAT;
    atomic_store(&segment->header->leader_pid, getpid());
    segment->header->instance = kvs_random();
    segment->header->params = segment->params;
    return KVSHM_OK;
}

static enum kvshm_status create_sync(struct kvs_segment *segment)
{
    uint64_t bytes = kvs_layout_sync_bytes(&segment->params);

    kvs_object_unlink(segment->name.text, KVS_SYNC);

    enum kvshm_status status =
        kvs_object_open(segment->name.text, KVS_SYNC, O_RDWR | O_CREAT | O_EXCL, &segment->sync_fd);
    if (!status)
        status = reserve(segment, segment->sync_fd, 0, bytes, bytes);
    if (!status)
        status = kvs_object_map(segment->sync_fd, 0, bytes, READ_WRITE, &segment->sync);
    for (uint32_t r = 0; !status && r < kvs_params_workers(&segment->params); r++) {
        struct kvs_rank *rank = kvs_segment_rank(segment, r);

        rank->instance = segment->header->instance;
        rank->gpu_node = rank->staging_node = rank->tier_node = KVSHM_NO_NODE;
        kvs_wakeup_init(&rank->rank_wakeup);
        kvs_wakeup_init(&rank->leader_wakeup);
    }
    return status;
}

/* KVSHM_STALE: the objects under the name are of no use to anyone, and may be removed. */
static enum kvshm_status adopt(struct kvs_segment *segment, const struct kvs_segment_spec *spec)
{
    struct kvs_segment found = {.name = segment->name, .fd = -1, .sync_fd = -1};
    enum kvshm_status status = kvs_adoption_open(&found, spec);

    if (!status) {
        found.placer = segment->placer;
        *segment = found;
        return KVSHM_OK;
    }
    kvs_segment_close(&found);
    if (status != KVSHM_INVALID && status != KVSHM_CORRUPT)
        return status;
    if (spec->replaces)
        return KVSHM_STALE;
    return KVS_FAIL(status,
                    "a group of that name has live ranks and waits for a leader, but %s (to give "
                    "up those ranks and their cache, stop them or set KVSHM_LEADER_REPLACE)",
                    kvshm_last_error());
}

/* On success the main object is empty, or has been adopted. KVSHM_WAIT asks for another try. */
static enum kvshm_status try_to_lead(struct kvs_segment *segment,
                                     const struct kvs_segment_spec *spec)
{
    int fd;
    enum kvshm_status status = kvs_name_try_lock(segment->name.text, &fd);

    if (status)
        return status;
    status = kvs_object_bytes(fd) ? adopt(segment, spec) : KVSHM_OK;
    if (!status)
        return kvs_name_become_leader(fd, &segment->liveness);
    if (status == KVSHM_STALE) {
        /* Its ranks may still have the dead worker group mapped, so it is replaced, not reused. */
        kvs_name_unlink(segment->name.text);
        status = KVSHM_WAIT;
    }
    close(fd);
    return status;
}

static enum kvshm_status lead(struct kvs_segment *segment, const struct kvs_segment_spec *spec)
{
    for (int i = 0; i < KVS_NAME_TRIES; i++) {
        enum kvshm_status status = try_to_lead(segment, spec);

        if (status != KVSHM_WAIT)
            return status;
    }
    return KVS_FAIL(KVSHM_BUSY, "another process keeps the name locked");
}

enum kvshm_status kvs_segment_create(struct kvs_segment *segment, const struct kvs_name *name,
                                     const struct kvs_segment_spec *spec)
{
    *segment = (struct kvs_segment){.name = *name, .params = spec->params, .fd = -1, .sync_fd = -1};
    kvs_leftovers_sweep();

    enum kvshm_status status = kvs_placer_open(&segment->placer, spec->numa);
    if (!status)
        status = lead(segment, spec);
    if (!status && !segment->header) {
        segment->unlinks = true;
        status = create_main(segment, spec->needed_bytes);
        if (!status)
            status = create_sync(segment);
    }
    if (status)
        kvs_segment_close(segment);
    return status;
}

void kvs_segment_announce(struct kvs_segment *segment)
{
    atomic_store_explicit(&segment->header->magic, KVS_MAGIC, memory_order_release);
}

enum kvshm_status kvs_segment_add_pool(struct kvs_segment *segment, const struct kvs_shape *shape,
                                       uint64_t cache_bytes)
{
    uint64_t offset = segment->control.bytes;
    uint64_t bytes = kvs_segment_pool_bytes(&segment->params, shape, cache_bytes);

    /* Drop what a failed attempt or a dead leader has left. Nobody maps it before `reserved`. */
    kvs_object_unmap(&segment->pool);
    if (ftruncate(segment->fd, (off_t)offset) != 0)
        return KVS_FAIL_OS(errno, "cannot resize its object");

    enum kvshm_status status = reserve(segment, segment->fd, offset, bytes, bytes);
    if (status)
        return status;
    segment->shape = *shape;
    segment->header->shape = *shape;
    return kvs_segment_map_pool(segment, cache_bytes, READ_WRITE);
}

enum kvshm_status kvs_segment_adopt_pool(struct kvs_segment *segment, const struct kvs_shape *shape,
                                         uint64_t cache_bytes)
{
    if (kvs_segment_read_shape(segment))
        return KVSHM_CORRUPT;
    if (kvs_adoption_compare_pools(&segment->shape, shape))
        return KVS_FAIL(KVSHM_INVALID,
                        "the group was adopted with a pool of other options: %s (to give up its "
                        "ranks and their cache, close it)",
                        kvshm_last_error());
    return kvs_segment_map_pool(segment, cache_bytes, READ_WRITE);
}
