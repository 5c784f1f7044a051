/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rank's device: the back end that it has chosen, and its NUMA placement. The rest of this folder
 * builds on it:
 *
 *   views.h     the block tables and the slot mapping on the device, and their upload
 *   offload.h   copies of KV between the device and the host tier
 *
 * No call here waits for the device. A query returns KVSHM_WAIT, and the caller decides how to
 * wait.
 */
#ifndef KVS_WORKERS_DEVICE_DEVICE_H
#define KVS_WORKERS_DEVICE_DEVICE_H

#include "shm/placement.h"
#include "workers/device/backend.h"

struct kvs_device {
    const struct kvs_backend *backend;
    void *state;               /* the back end's own */
    struct kvshm_arrays *held; /* NULL until kvs_device_hold() */

    struct kvs_placer placer;
    int ordinal;   /* of the back end's GPU in this process, or -1 */
    uint32_t node; /* that GPU's NUMA node, or KVSHM_NO_NODE */

    /* An engine can use the host back end and still want a GPU for NCCL. */
    const struct kvs_gpu *gpu; /* NULL until kvs_device_gpu() */
    struct kvs_gpu extra_gpu;
    void *cuda_context; /* as in the options */
    uint32_t local_rank;
};

/*
 * Open the back end that the options name, and bind the calling thread to its GPU's NUMA node. Call
 * it before the rank allocates memory, so that the memory comes from that node.
 */
enum kvshm_status kvs_device_open(struct kvs_device *device, const struct kvshm_worker_opts *opts,
                                  uint32_t local_rank);

/* The back end stays open until every hold is released too. */
void kvs_device_close(struct kvs_device *device);

/* As kvshm_arrays_hold(). */
enum kvshm_status kvs_device_hold(struct kvs_device *device, struct kvshm_arrays **arrays);

/* The back end's GPU. With the host back end, the first call opens one. */
enum kvshm_status kvs_device_gpu(struct kvs_device *device, const struct kvs_gpu **gpu);

/* Move host memory to the rank's node, and return the node that it is on. It may zero one byte. */
uint32_t kvs_device_place_memory(const struct kvs_device *device, void *start, size_t bytes);

/* These three are as in struct kvs_backend. */
static inline enum kvshm_status kvs_device_poll(const struct kvs_device *device,
                                                uint32_t ring_entry)
{
    return device->backend->poll(device->state, ring_entry);
}

static inline bool kvs_device_has_halted(const struct kvs_device *device)
{
    return device->backend->has_halted(device->state);
}

static inline enum kvshm_status kvs_device_download(const struct kvs_device *device, void *to,
                                                    const void *from, size_t bytes)
{
    return device->backend->download(device->state, to, from, bytes);
}

#endif
