/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/device/offload.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"

static enum kvshm_status check_buffers(const struct kvshm_buffer *buffers, uint32_t n_buffers,
                                       uint64_t *block_bytes)
{
    if (!buffers || !n_buffers || n_buffers > 2 * KVSHM_MAX_LAYERS)
        return KVS_FAIL(KVSHM_INVALID, "it cannot have %u buffers at %p", n_buffers,
                        (const void *)buffers);
    for (uint32_t i = 0; i < n_buffers; i++) {
        if (!buffers[i].address || !buffers[i].page_bytes || buffers[i].page_bytes > UINT32_MAX)
            return KVS_FAIL(KVSHM_INVALID, "buffer %u cannot have pages of %" PRIu64 " bytes at %p",
                            i, buffers[i].page_bytes, buffers[i].address);
        *block_bytes += buffers[i].page_bytes;
    }
    return KVSHM_OK;
}

enum kvshm_status kvs_offload_register(struct kvs_offload *offload, const struct kvs_device *device,
                                       const struct kvshm_buffer *buffers, uint32_t n_buffers,
                                       uint32_t n_host_blocks, uint32_t *node)
{
    uint64_t block_bytes = 0;
    size_t bytes = 0;
    void *memory = NULL;
    enum kvshm_status status = check_buffers(buffers, n_buffers, &block_bytes);

    if (status)
        return status;

    struct kvshm_buffer *copy = reallocarray(NULL, n_buffers, sizeof(*copy));
    if (!copy || __builtin_mul_overflow(block_bytes, n_host_blocks, &bytes))
        status = KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    if (!status)
        status = device->backend->allocate_tier(device->state, bytes, &memory);
    if (status) {
        free(copy);
        return KVS_FAIL(status, "cannot hold %u host blocks of %" PRIu64 " bytes: %s",
                        n_host_blocks, block_bytes, kvshm_last_error());
    }
    *node = kvs_device_place_memory(device, memory, bytes);
    offload->buffers = memcpy(copy, buffers, n_buffers * sizeof(*copy));
    offload->n_buffers = n_buffers;
    offload->n_host_blocks = n_host_blocks;
    offload->memory = memory;
    return KVSHM_OK;
}

void kvs_offload_close(struct kvs_offload *offload)
{
    free(offload->buffers);
}

/* Blocks that are adjacent both on the device and on the host: one copy for each buffer. */
struct run {
    uint64_t block; /* the lowest on the device */
    uint64_t place; /* the lowest on the host */
    uint32_t length;
};

/* A run may descend: blocks are freed last first, so a sequence often gets ids like 9, 8, 7. */
static struct run first_run(const struct kvshm_move *moves, uint32_t n_moves)
{
    struct run run = {(uint64_t)moves->block, moves->place, 1};

    for (; run.length < n_moves; run.length++) {
        uint64_t block = (uint64_t)moves[run.length].block;
        uint64_t place = moves[run.length].place;

        if (block + 1 == run.block && place + 1 == run.place)
            run = (struct run){block, place, run.length};
        else if (block != run.block + run.length || place != run.place + run.length)
            break;
    }
    return run;
}

static bool copy_run(const struct kvs_offload *offload, const struct kvs_device *device,
                     struct run run, bool saves)
{
    char *pages = offload->memory;

    for (uint32_t b = 0; b < offload->n_buffers; b++) {
        uint64_t page_bytes = offload->buffers[b].page_bytes;
        char *on_device = (char *)offload->buffers[b].address + run.block * page_bytes;
        char *on_host = pages + run.place * page_bytes;

        if (device->backend->move(device->state, saves ? on_host : on_device,
                                  saves ? on_device : on_host, run.length * page_bytes))
            return false;
        pages += offload->n_host_blocks * page_bytes;
    }
    return true;
}

static bool copy_blocks(const struct kvs_offload *offload, const struct kvs_device *device,
                        const struct kvshm_transfer *transfer, const struct kvshm_move *moves)
{
    struct run run;

    for (uint32_t i = 0; i < transfer->n_moves; i += run.length) {
        run = first_run(moves + i, transfer->n_moves - i);
        if (!copy_run(offload, device, run, transfer->type == KVSHM_TRANSFER_SAVE))
            return false;
    }
    return true;
}

/*
 * The copies need not wait for any step: when a transfer is published, no step uses the blocks that
 * it loads, and the blocks that it saves are fully written.
 */
void kvs_offload_start(struct kvs_offload *offload, const struct kvs_device *device,
                       const struct kvshm_step *step)
{
    for (uint32_t i = 0; i < step->n_transfers; i++) {
        const struct kvshm_transfer *transfer = &step->transfers[i];
        bool is_whole = offload->buffers &&
                        copy_blocks(offload, device, transfer, step->moves + transfer->first_move);

        offload->results[offload->n_queued++ % KVSHM_MAX_TRANSFERS] =
            (struct kvs_offload_result){transfer->ticket, is_whole ? KVSHM_ALL_TOKENS : 0};
    }
}

/* One mark is on the device at a time. When it is reached, all copies queued before it are over. */
static enum kvshm_status poll_mark(struct kvs_offload *offload, const struct kvs_device *device)
{
    enum kvshm_status status;

    if (offload->n_marked == offload->n_finished) {
        if (offload->buffers && (status = device->backend->mark_moves(device->state)))
            return status;
        offload->n_marked = offload->n_queued;
    }
    if (offload->buffers && (status = device->backend->poll_moves(device->state)))
        return status;
    offload->n_finished = offload->n_marked;
    return KVSHM_OK;
}

enum kvshm_status kvs_offload_collect(struct kvs_offload *offload, const struct kvs_device *device,
                                      struct kvs_offload_result *result)
{
    enum kvshm_status status =
        offload->n_collected < offload->n_finished ? KVSHM_OK : poll_mark(offload, device);

    if (!status)
        *result = offload->results[offload->n_collected++ % KVSHM_MAX_TRANSFERS];
    return status;
}
