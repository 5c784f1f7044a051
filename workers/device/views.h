/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The arrays that the engine's kernels read: block tables, positions and the slot mapping, at fixed
 * addresses on the device. An upload has two halves. Packing builds a packet (packet.h) in a
 * staging buffer on the host, and submitting has the device apply it.
 */
#ifndef KVS_WORKERS_DEVICE_VIEWS_H
#define KVS_WORKERS_DEVICE_VIEWS_H

#include "workers/device/device.h"

struct kvs_views {
    bool is_allocated;
    uint64_t uploaded; /* the step that the device's tables are at, or zero if that is unknown */
    struct kvs_device_sizes sizes;
    struct kvs_arrays arrays;
    struct kvs_packer packer;
    struct kvs_batch_tables batch_tables;
    struct kvshm_view views[KVSHM_MAX_GROUPS]; /* this and `tables` in the packer's order */
    struct kvshm_tables tables[KVSHM_MAX_GROUPS];

    /*
     * The host's copies of the lengths and offsets, which are made on demand from the last packet.
     * The engine's own copies to the device may read them until its step is done. So each upload
     * takes the next of a ring, which has one for each step in flight and one for an inert batch.
     */
    const struct kvs_packet *packet; /* NULL unless the last one that was packed was submitted */
    char *host_ring;
    uint32_t host_entry;
    uint64_t mirrored; /* a bit for each of host_tables that is of that packet */
    struct kvshm_host_tables host_tables[KVSHM_MAX_GROUPS];
};

/* A packet that is ready in a staging buffer. */
struct kvs_upload {
    uint64_t step;       /* zero for an inert batch */
    uint32_t ring_entry; /* selects the staging buffer, which must not be in use */
    struct kvs_packed packed;
};

/* Check the options, which may be NULL. *views is all zeros, and nothing is allocated yet. */
enum kvshm_status kvs_views_open(struct kvs_views *views, const struct kvshm_tables_opts *opts);

/* The memory on the device is the back end's, and goes with kvs_device_close(). */
void kvs_views_close(struct kvs_views *views);

/*
 * Allocate the arrays for a pool. `shape` must outlive the views. *staging_node is the NUMA node of
 * the staging buffers. May be repeated after a failure.
 */
enum kvshm_status kvs_views_allocate(struct kvs_views *views, const struct kvs_device *device,
                                     const struct kvs_shape *shape, uint32_t rank, uint32_t stage,
                                     uint32_t steps_in_flight, uint32_t *staging_node);

/* As kvshm_worker_view(), kvshm_worker_tables() and kvshm_worker_host_tables(). */
enum kvshm_status kvs_views_get(const struct kvs_views *views, uint32_t cache_group,
                                const struct kvshm_view **view);
enum kvshm_status kvs_views_get_tables(const struct kvs_views *views, uint32_t cache_group,
                                       const struct kvshm_tables **tables);
enum kvshm_status kvs_views_get_host_tables(struct kvs_views *views, uint32_t cache_group,
                                            const struct kvshm_host_tables **tables);

/* Whether a range of device memory lies inside one of the arrays. */
bool kvs_views_contain(const struct kvs_views *views, const void *start, size_t bytes);

/*
 * Pack the frame of upload->step: its edits if the device has the step before it, and otherwise
 * every row. started[r] is the event that started row r.
 * KVSHM_CORRUPT: a table holds an id that is no block.
 */
enum kvshm_status kvs_views_pack(struct kvs_views *views, const struct kvs_device *device,
                                 const struct kvs_frame *frame,
                                 const struct kvshm_row_event *started, struct kvs_upload *upload);

/* KVSHM_INVALID unless the rank asked for batch tables, and they are allocated. */
enum kvshm_status kvs_views_check_tables(const struct kvs_views *views);

/* Pack n_entries like `entry` that name no block. The caller has checked that they fit. */
void kvs_views_pack_inert(struct kvs_views *views, const struct kvs_device *device,
                          struct kvshm_entry entry, uint32_t n_entries, struct kvs_upload *upload);

/* Queue the packet that was packed last on `stream`, behind the previous step's work. */
enum kvshm_status kvs_views_submit(struct kvs_views *views, const struct kvs_device *device,
                                   const struct kvs_upload *upload, void *stream);

/* Make the next upload send every row. */
static inline void kvs_views_invalidate(struct kvs_views *views)
{
    views->uploaded = 0;
}

static inline bool kvs_views_are_at(const struct kvs_views *views, uint64_t step)
{
    return views->uploaded == step;
}

static inline bool kvs_views_are_allocated(const struct kvs_views *views)
{
    return views->is_allocated;
}

#endif
