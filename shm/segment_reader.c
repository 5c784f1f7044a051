/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/segment_reader.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "shm/liveness.h"
#include "src/base/error.h"

static enum kvshm_status count_as_reader(struct kvs_segment *segment)
{
    int fd;
    enum kvshm_status status = kvs_segment_reopen(segment, KVS_MAIN, O_RDONLY, &fd);

    if (status)
        return status;
    kvs_liveness_share(fd, KVS_LOCK_READERS);
    return kvs_anchor_to_process(fd, &segment->liveness);
}

enum kvshm_status kvs_segment_watch(struct kvs_segment *segment)
{
    const struct kvs_name name = segment->name;
    enum kvshm_status status = kvs_segment_open_live(segment);

    if (!status)
        status = kvs_object_open(name.text, KVS_SYNC, O_RDONLY, &segment->sync_fd);
    if (!status)
        status = count_as_reader(segment);
    if (status)
        kvs_segment_close(segment);
    segment->name = name;
    return status;
}

enum kvshm_status kvs_segment_map_events(struct kvs_segment *segment)
{
    const struct kvs_event_shape *shape = &segment->shape.events;
    enum kvshm_status status = kvs_segment_read_shape(segment);

    if (!status && !shape->n_ring_entries)
        return KVS_FAIL(KVSHM_INVALID,
                        "they are off: its pool needs event_slots, or a replay --events");
    if (!status)
        status = kvs_segment_map_range(
            segment->fd,
            segment->control.bytes + kvs_layout_ring_bytes(&segment->params, &segment->shape),
            kvs_event_log_layout(shape, NULL, NULL), PROT_READ, &segment->pool);
    if (!status)
        kvs_event_log_layout(shape, segment->pool.start, &segment->events);
    return status;
}
