/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/segment_rank.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shm/liveness.h"
#include "shm/model.h"
#include "src/base/error.h"

static enum kvshm_status open_sync(const struct kvs_segment *segment, int *fd)
{
    return kvs_segment_reopen(segment, KVS_SYNC, O_RDWR, fd);
}

static enum kvshm_status take_rank(struct kvs_segment *segment, uint32_t rank)
{
    const struct kvs_rank *own = kvs_segment_rank(segment, 0);
    int fd;
    enum kvshm_status status = open_sync(segment, &fd);

    if (status)
        return status;

    int error = kvs_liveness_lock(fd, rank);
    if (!error && (atomic_load(&own->phase) == KVS_PHASE_ABSENT || segment->params.recovery_ms))
        return kvs_anchor_to_process(fd, &segment->liveness);
    close(fd);
    if (error && error != EAGAIN)
        return KVS_FAIL_OS(error, "cannot lock the rank");
    return KVS_FAIL(KVSHM_BUSY, "pid %d %s", atomic_load(&own->pid),
                    error ? "is that rank" : "was that rank, and the group has no recovery_ms");
}

static enum kvshm_status attach_sync(struct kvs_segment *segment, uint32_t rank)
{
    uint64_t bytes = kvs_layout_rank_bytes(&segment->params);
    enum kvshm_status status = open_sync(segment, &segment->sync_fd);
    if (!status)
        status = kvs_segment_map_range(segment->sync_fd, rank * bytes, bytes,
                                       PROT_READ | PROT_WRITE, &segment->sync);
    if (!status && *kvs_segment_rank(segment, 0)->host)
        status = KVS_FAIL(KVSHM_BUSY, "that rank is on %.*s", KVS_HOST_BYTES,
                          kvs_segment_rank(segment, 0)->host);
    if (!status && kvs_segment_rank(segment, 0)->instance != segment->header->instance)
        status = KVS_FAIL(KVSHM_CORRUPT, "its sync object belongs to another group");
    return status ? status : take_rank(segment, rank);
}

static enum kvshm_status check_model(const struct kvs_segment *segment, const char *model_id)
{
    struct kvs_model model;

    kvs_model_read(&segment->header->model, &model);
    if (*model.id && strcmp(model.id, model_id) != 0)
        return KVS_FAIL(KVSHM_INVALID, "its model is \"%s\", not \"%s\"", model.id, model_id);
    return KVSHM_OK;
}

/* The model is checked first, so that a process with the wrong one never counts as the rank. */
enum kvshm_status kvs_segment_attach(struct kvs_segment *segment, const struct kvs_name *name,
                                     uint32_t rank, const char *model_id)
{
    *segment = (struct kvs_segment){.name = *name, .fd = -1, .sync_fd = -1};

    enum kvshm_status status = kvs_segment_open_live(segment);
    if (!status && model_id)
        status = check_model(segment, model_id);
    if (!status && rank >= segment->params.n_ranks)
        status = KVS_FAIL(KVSHM_INVALID, "it has %u ranks", segment->params.n_ranks);
    if (!status)
        status = attach_sync(segment, rank);
    if (status)
        kvs_segment_close(segment);
    return status;
}

enum kvshm_status kvs_segment_attach_beacon(struct kvs_segment *segment,
                                            const struct kvs_name *name, uint32_t rank)
{
    *segment = (struct kvs_segment){.name = *name, .fd = -1, .sync_fd = -1};

    enum kvshm_status status = kvs_segment_open_live(segment);
    if (!status && rank >= segment->params.n_beacons)
        status = KVS_FAIL(KVSHM_INVALID, "its n_beacons is %u", segment->params.n_beacons);
    if (!status)
        status = attach_sync(segment, rank);
    if (status)
        kvs_segment_close(segment);
    return status;
}

enum kvshm_status kvs_segment_stand_in(struct kvs_segment *segment, const struct kvs_name *name)
{
    *segment = (struct kvs_segment){.name = *name, .fd = -1, .sync_fd = -1};

    enum kvshm_status status = kvs_segment_open_live(segment);
    if (!status)
        status = open_sync(segment, &segment->sync_fd);
    if (!status)
        status = kvs_segment_map_range(segment->sync_fd, 0, kvs_layout_sync_bytes(&segment->params),
                                       PROT_READ | PROT_WRITE, &segment->sync);
    if (status)
        kvs_segment_close(segment);
    return status;
}

static enum kvshm_status lock_device(const struct kvs_segment *segment, uint32_t rank,
                                     struct kvs_mapping *anchor)
{
    uint32_t restarts = atomic_load(&kvs_segment_rank(segment, 0)->restarts);
    int fd;
    enum kvshm_status status = open_sync(segment, &fd);

    if (status) /* nobody can replace a rank of a worker group that has been removed */
        return status == KVSHM_WAIT ? KVSHM_OK : status;

    int error = kvs_liveness_share(fd, KVS_LOCK_DEVICE(rank, restarts));
    if (!error)
        return kvs_anchor_to_memory(fd, anchor);
    close(fd);
    return KVS_FAIL_OS(error, "cannot lock the rank");
}

enum kvshm_status kvs_segment_lock_device(const struct kvs_segment *segment, uint32_t rank,
                                          struct kvs_mapping *anchor)
{
    kvs_anchor_hold_forks();

    enum kvshm_status status = lock_device(segment, rank, anchor);
    kvs_anchor_allow_forks();
    return status;
}

enum kvshm_status kvs_segment_map_ring(struct kvs_segment *segment)
{
    enum kvshm_status status = kvs_segment_read_shape(segment);

    if (!status)
        status = kvs_segment_map_range(segment->fd, segment->control.bytes,
                                       kvs_layout_ring_bytes(&segment->params, &segment->shape),
                                       PROT_READ, &segment->pool);
    if (!status)
        kvs_layout_ring(&segment->params, &segment->shape, segment->pool.start, segment->frames);
    return status;
}

enum kvshm_status kvs_segment_map_peers(struct kvs_segment *copy)
{
    copy->sync = (struct kvs_mapping){0};
    return kvs_segment_map_range(copy->sync_fd, 0, kvs_layout_sync_bytes(&copy->params), PROT_READ,
                                 &copy->sync);
}
