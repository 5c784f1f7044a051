/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The host memory that a rank's blocks are saved to and loaded from. With a shared store it is the
 * store's KV, which the rank may write only under its leader's lease. With host_blocks it is an
 * arena of the rank's own, which outlives the process. A replacement takes it over, unless the dead
 * rank's GPU may still write to it.
 */
#ifndef KVS_WORKERS_HOST_MEMORY_H
#define KVS_WORKERS_HOST_MEMORY_H

#include "src/store/lease.h"
#include "workers/device/offload.h"
#include "workers/link/link.h"

/* All zeros until the buffers are registered. */
struct kvs_host_memory {
    struct kvs_link *link;
    struct kvs_offload *offload;
    const struct kvs_device *device;

    struct kvs_mapping device_anchor; /* of KVS_LOCK_DEVICE */

    struct kvs_anonymous arena;
    struct kvs_anonymous index; /* the leader's, held only so that its successor finds it */

    struct kvs_store store;
    struct kvs_lease lease;
    uint64_t next_try_ns;
};

/*
 * Map and pin the memory, and tell the leader the size of the rank's part of a block. The buffers
 * are registered with `offload`. A shared store that is absent is no error.
 */
enum kvshm_status kvs_host_memory_open(struct kvs_host_memory *memory, struct kvs_link *link,
                                       struct kvs_offload *offload, const struct kvs_device *device,
                                       const struct kvshm_buffer *buffers, uint32_t n_buffers);

/* Only once the device no longer uses it. */
void kvs_host_memory_close(struct kvs_host_memory *memory);

/*
 * Call it for every step: it takes up the store and the lease that the leader has. Returns whether
 * the step's moves can be made. A store that comes late is pinned over several steps.
 */
bool kvs_host_memory_follow(struct kvs_host_memory *memory, const struct kvs_frame_head *head);

/* The leader is gone, and no copy is running. Let the server take back what it had reserved. */
static inline void kvs_host_memory_leave_lease(struct kvs_host_memory *memory)
{
    kvs_lease_leave(&memory->lease);
}

/* Fill in the block and the offset of *move. False if this rank has nothing to copy for it. */
bool kvs_host_memory_locate(const struct kvs_host_memory *memory, const struct kvshm_move *wanted,
                            struct kvs_move *move);

#endif
