/* SPDX-License-Identifier: Apache-2.0 */
/* A back end keeps the arrays on one sort of device, and applies packets to them. */
#ifndef KVS_WORKERS_DEVICE_BACKEND_H
#define KVS_WORKERS_DEVICE_BACKEND_H

#include "workers/device/batch_tables.h"
#include "workers/device/copy.h"
#include "workers/device/gpu.h"

struct kvs_device_sizes {
    size_t cells_bytes;
    size_t positions_bytes;
    size_t slots_bytes;
    size_t tables_bytes;
    size_t packet_bytes;
    size_t host_tables_bytes;
    uint32_t steps_in_flight;
    uint32_t n_rows;
    uint32_t n_groups;
};

/* `ring_entry` is a step's entry in the step ring, whose previous step has finished. */
struct kvs_backend {
    const char *name;
    /* False only if the host is known to have no such device. A broken one is present. */
    bool (*is_present)(void);
    enum kvshm_status (*open)(const struct kvshm_worker_opts *opts, uint32_t local_rank,
                              void **device);
    /* NULL if the device is not a GPU. */
    const struct kvs_gpu *(*gpu)(void *device);
    void (*close)(void *device);
    /* *host_tables is host memory that the device can copy from. May be repeated after a failure.
     */
    enum kvshm_status (*allocate)(void *device, const struct kvs_device_sizes *sizes,
                                  struct kvs_arrays *arrays, char **host_tables);
    /* The host buffer in which to build that ring entry's packet. */
    struct kvs_packet *(*staging)(void *device, uint32_t ring_entry);
    /* Apply that packet, behind all work of the previous step. KVSHM_INVALID: nothing was queued.
     */
    enum kvshm_status (*submit)(void *device, uint32_t ring_entry, const struct kvs_packed *packed,
                                void *stream);
    /* KVSHM_WAIT, without a message, while that ring entry's step is running. Never blocks. */
    enum kvshm_status (*poll)(void *device, uint32_t ring_entry);
    /* Make a stream wait for the last packet. */
    enum kvshm_status (*join)(void *device, void *stream);
    /* After KVSHM_DEVICE: whether the fault is one after which nothing runs any more. */
    bool (*has_halted)(void *device);
    /* Copy to the host. KVSHM_WAIT while the last upload's stream still has work. */
    enum kvshm_status (*download)(void *device, void *to, const void *from, size_t bytes);
    /* Whether a step or a move may be running. Freeing or unpinning memory could wait for it. */
    bool (*may_be_busy)(void *device);

    /* The device's address for that memory, or NULL if it is out of the device's reach. */
    enum kvshm_status (*find_address)(void *device, void *memory, char **address);
    /* Bring host memory within the device's reach, and give the device's address for it. */
    enum kvshm_status (*pin)(void *device, void *start, size_t bytes, char **address);
    void (*unpin)(void *device, void *start);

    /*
     * Keep a copy of the table of copy->n_buffers buffers, and allocate a ring of copy->ring_moves
     * moves. Sets copy->buffers and copy->ring, and *ring to where the host writes that ring. May
     * be repeated after a failure.
     */
    enum kvshm_status (*open_copier)(void *device, const struct kvs_copy_buffer *buffers,
                                     struct kvs_copy *copy, struct kvs_move **ring);
    /* Free those again. close() does so too. */
    void (*close_copier)(void *device);
    /* Queue moves. They run concurrently with the steps. After a failure, none is queued. */
    enum kvshm_status (*launch_moves)(void *device, struct kvs_copy copy);
    /* Mark the end of the copies queued so far, replacing the last mark. */
    enum kvshm_status (*mark_moves)(void *device);
    /* KVSHM_WAIT, without a message, while a move from before the last mark is running. */
    enum kvshm_status (*poll_moves)(void *device);
};

extern const struct kvs_backend kvs_backend_cuda;
extern const struct kvs_backend kvs_backend_host;

#endif
