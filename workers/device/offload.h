/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Carries out the transfers of the host tier: copies of KV blocks between the engine's buffers on
 * the device and one region of host memory, which the caller maps and owns. They run beside the
 * steps, and finish in order. copy.h says what a part and a move are.
 *
 *   once            kvs_offload_register
 *   for a region    kvs_offload_set_region, then kvs_offload_pin until kvs_offload_is_ready
 *   for each step   kvs_offload_add_move and kvs_offload_add_transfer, then kvs_offload_launch
 *   while busy      kvs_offload_collect
 *
 * A struct kvs_offload starts as all zeros.
 */
#ifndef KVS_WORKERS_DEVICE_OFFLOAD_H
#define KVS_WORKERS_DEVICE_OFFLOAD_H

#include "workers/device/device.h"

struct kvs_offload_result {
    uint64_t ticket;
    uint32_t valid_tokens; /* as added, or zero if the launch failed */
};

/* The starts of ranges of host memory that have been pinned, and must each be unpinned. */
struct kvs_pins {
    void **starts;
    size_t count;
};

/* How many transfers and moves have reached some stage. */
struct kvs_offload_count {
    uint64_t transfers;
    uint64_t moves;
};

struct kvs_offload {
    uint64_t part_bytes;   /* zero until the engine registers its buffers */
    struct kvs_move *ring; /* the back end's memory */
    struct kvs_copy copy;  /* what all launches have in common */
    struct kvs_pins buffer_pins;

    char *region;
    size_t region_bytes;
    size_t pinned_bytes;
    struct kvs_pins region_pins;

    /* Transfers pass through these stages in turn. */
    struct kvs_offload_count added;
    struct kvs_offload_count launched;
    struct kvs_offload_count marked; /* launched before the back end's last mark */
    struct kvs_offload_count finished;
    uint64_t n_collected;
    bool has_bad_move;                                      /* since the last launch */
    struct kvs_offload_result results[KVSHM_MAX_TRANSFERS]; /* a ring */
};

/*
 * Check the engine's KV buffers, which have n_blocks pages each, and set part_bytes. A buffer in
 * ordinary host memory is pinned, since a GPU could not reach it otherwise. At most max_moves moves
 * can be unfinished at a time. May be repeated after a failure.
 */
enum kvshm_status kvs_offload_register(struct kvs_offload *offload, const struct kvs_device *device,
                                       const struct kvshm_buffer *buffers, uint32_t n_buffers,
                                       uint32_t n_blocks, uint32_t max_moves);

/*
 * Call it before kvs_device_close(). It never waits for the device. True: the caller may unmap the
 * region, and buffers may be registered again. False: the device may still be working, so the
 * region stays pinned and must stay mapped until the process exits.
 */
bool kvs_offload_close(struct kvs_offload *offload, const struct kvs_device *device);

/* There must be no region yet, or it must have been dropped. */
void kvs_offload_set_region(struct kvs_offload *offload, void *start, size_t bytes);

/*
 * Pin the next piece of the region: at most most_bytes, but at least to the end of a memory page.
 * The host back end takes all of it at once. May be repeated after a failure.
 */
enum kvshm_status kvs_offload_pin(struct kvs_offload *offload, const struct kvs_device *device,
                                  size_t most_bytes);

/*
 * Unpin and forget the region, which the caller may then unmap. KVSHM_INVALID while
 * kvs_offload_is_busy(). The driver may wait for the GPU here, so call it between steps.
 */
enum kvshm_status kvs_offload_drop_region(struct kvs_offload *offload,
                                          const struct kvs_device *device);

/*
 * Add a move to the next launch. The moves of a launch run in any order, so none may write what
 * another reads or writes. That launch fails if the offload is not ready, if the part is not within
 * the region, or if max_moves are unfinished.
 */
void kvs_offload_add_move(struct kvs_offload *offload, struct kvs_move move);

/* Add a transfer that ends with the next launch. At most KVSHM_MAX_TRANSFERS are uncollected. */
void kvs_offload_add_transfer(struct kvs_offload *offload, uint64_t ticket, uint32_t valid_tokens);

/*
 * Start the added moves, if any, with one launch. If it fails, nothing is copied and the added
 * transfers report zero tokens. It waits for no step: when a transfer is published, no step uses
 * the blocks that it loads, and the blocks that it saves are fully written.
 */
void kvs_offload_launch(struct kvs_offload *offload, const struct kvs_device *device);

/*
 * Take the result of the oldest transfer; kvs_offload_is_busy() must be true. KVSHM_WAIT, without a
 * message, while its copies are running.
 */
enum kvshm_status kvs_offload_collect(struct kvs_offload *offload, const struct kvs_device *device,
                                      struct kvs_offload_result *result);

static inline bool kvs_offload_is_busy(const struct kvs_offload *offload)
{
    return offload->n_collected < offload->launched.transfers;
}

static inline bool kvs_offload_has_buffers(const struct kvs_offload *offload)
{
    return offload->part_bytes != 0;
}

/* Whether the buffers are registered, and there is a region, all of it pinned. */
static inline bool kvs_offload_is_ready(const struct kvs_offload *offload)
{
    return kvs_offload_has_buffers(offload) && offload->region &&
           offload->pinned_bytes == offload->region_bytes;
}

#endif
