/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Carries out the transfers of the host tier: copies of KV blocks between the engine's buffers on
 * the device and this rank's host memory. They run beside the steps, and finish in order.
 */
#ifndef KVS_WORKERS_DEVICE_OFFLOAD_H
#define KVS_WORKERS_DEVICE_OFFLOAD_H

#include "workers/device/device.h"

struct kvs_offload_result {
    uint64_t ticket;
    uint32_t valid_tokens; /* KVSHM_ALL_TOKENS, or zero if a copy could not be queued */
};

struct kvs_offload {
    struct kvshm_buffer *buffers; /* NULL until the engine registers them */
    uint32_t n_buffers;
    uint32_t n_host_blocks;
    char *memory; /* all pages of buffer 0, then all of buffer 1, and so on */

    /* Transfers pass through these counts in turn: n_collected <= n_finished <= ... <= n_queued. */
    uint64_t n_queued;
    uint64_t n_marked; /* queued before the back end's last mark */
    uint64_t n_finished;
    uint64_t n_collected;
    struct kvs_offload_result results[KVSHM_MAX_TRANSFERS]; /* a ring */
};

/*
 * Check and copy the list of the engine's KV buffers, and allocate n_host_blocks pages for each.
 * *node is the NUMA node of that memory. May be repeated after a failure.
 */
enum kvshm_status kvs_offload_register(struct kvs_offload *offload, const struct kvs_device *device,
                                       const struct kvshm_buffer *buffers, uint32_t n_buffers,
                                       uint32_t n_host_blocks, uint32_t *node);

/* The host memory is the back end's, and goes with kvs_device_close(). */
void kvs_offload_close(struct kvs_offload *offload);

/* Queue the copies of a step's transfers. Without registered buffers, they all fail. */
void kvs_offload_start(struct kvs_offload *offload, const struct kvs_device *device,
                       const struct kvshm_step *step);

/*
 * Take the result of the oldest transfer; kvs_offload_is_busy() must be true. KVSHM_WAIT, without a
 * message, while its copies are running.
 */
enum kvshm_status kvs_offload_collect(struct kvs_offload *offload, const struct kvs_device *device,
                                      struct kvs_offload_result *result);

static inline bool kvs_offload_is_busy(const struct kvs_offload *offload)
{
    return offload->n_collected < offload->n_queued;
}

static inline bool kvs_offload_has_buffers(const struct kvs_offload *offload)
{
    return offload->buffers != NULL;
}

#endif
