/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/device/offload.h"

#include <stdlib.h>
#include <unistd.h>

#include "src/base/error.h"

/* NVIDIA's drivers from release 580 on refuse to pin 512 GiB in one call. */
#define MAX_PIECE_BYTES (UINT64_C(64) << 30)

static enum kvshm_status pin(struct kvs_pins *pins, const struct kvs_device *device, void *start,
                             size_t bytes, char **address)
{
    void **starts = reallocarray(pins->starts, pins->count + 1, sizeof(*starts));

    if (!starts)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    pins->starts = starts;

    enum kvshm_status status = device->backend->pin(device->state, start, bytes, address);
    if (!status)
        starts[pins->count++] = start;
    return status;
}

static void unpin_last(struct kvs_pins *pins, const struct kvs_device *device)
{
    device->backend->unpin(device->state, pins->starts[--pins->count]);
}

static void forget_pins(struct kvs_pins *pins)
{
    free(pins->starts);
    *pins = (struct kvs_pins){0};
}

static void unpin_all(struct kvs_pins *pins, const struct kvs_device *device)
{
    while (pins->count)
        unpin_last(pins, device);
    forget_pins(pins);
}

static enum kvshm_status check_buffers(const struct kvshm_buffer *buffers, uint32_t n_buffers)
{
    if (!buffers || !n_buffers || n_buffers > 2 * KVSHM_MAX_LAYERS)
        return KVS_FAIL(KVSHM_INVALID, "it cannot have %u buffers at %p", n_buffers,
                        (const void *)buffers);
    for (uint32_t i = 0; i < n_buffers; i++)
        if (!buffers[i].address || !buffers[i].page_bytes || buffers[i].page_bytes > UINT32_MAX)
            return KVS_FAIL(KVSHM_INVALID, "buffer %u cannot have pages of %" PRIu64 " bytes at %p",
                            i, buffers[i].page_bytes, buffers[i].address);
    return KVSHM_OK;
}

/* Find the address at which the device sees a buffer, pinning the buffer if there is none. */
static enum kvshm_status reach_buffer(struct kvs_offload *offload, const struct kvs_device *device,
                                      struct kvshm_buffer buffer, uint32_t n_blocks, char **address)
{
    enum kvshm_status status =
        device->backend->find_address(device->state, buffer.address, address);

    if (status || *address)
        return status;
    status =
        pin(&offload->buffer_pins, device, buffer.address, n_blocks * buffer.page_bytes, address);
    if (status)
        return KVS_FAIL(status,
                        "the buffer at %p is not on the rank's GPU, and cannot be pinned: %s",
                        buffer.address, kvshm_last_error());
    return KVSHM_OK;
}

enum kvshm_status kvs_offload_register(struct kvs_offload *offload, const struct kvs_device *device,
                                       const struct kvshm_buffer *buffers, uint32_t n_buffers,
                                       uint32_t n_blocks, uint32_t max_moves)
{
    uint64_t part_bytes = 0;
    enum kvshm_status status = check_buffers(buffers, n_buffers);

    if (status)
        return status;

    struct kvs_copy_buffer *table = calloc(n_buffers, sizeof(*table));
    if (!table)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    for (uint32_t i = 0; !status && i < n_buffers; i++) {
        table[i].page_bytes = buffers[i].page_bytes;
        table[i].offset = part_bytes;
        part_bytes += buffers[i].page_bytes;
        status = reach_buffer(offload, device, buffers[i], n_blocks, &table[i].pages);
    }
    offload->copy.n_buffers = n_buffers;
    offload->copy.ring_moves = max_moves;
    if (!status)
        status = device->backend->open_copier(device->state, table, &offload->copy, &offload->ring);
    free(table);
    if (status)
        unpin_all(&offload->buffer_pins, device);
    else
        offload->part_bytes = part_bytes;
    return status;
}

bool kvs_offload_close(struct kvs_offload *offload, const struct kvs_device *device)
{
    bool uses_device = kvs_offload_has_buffers(offload) || offload->region_pins.count;

    if (uses_device && device->backend->may_be_busy(device->state)) {
        forget_pins(&offload->region_pins);
        forget_pins(&offload->buffer_pins);
        return false;
    }
    unpin_all(&offload->region_pins, device);
    unpin_all(&offload->buffer_pins, device);
    if (kvs_offload_has_buffers(offload))
        device->backend->close_copier(device->state);
    kvs_offload_set_region(offload, NULL, 0);
    offload->part_bytes = 0;
    return true;
}

void kvs_offload_set_region(struct kvs_offload *offload, void *start, size_t bytes)
{
    offload->region = start;
    offload->region_bytes = bytes;
    offload->pinned_bytes = 0;
}

/* Pieces meet at the boundaries of memory pages, so that no page is pinned twice. */
static size_t next_piece_bytes(const struct kvs_offload *offload, size_t most_bytes)
{
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    size_t lead = (uintptr_t)(offload->region + offload->pinned_bytes) % page_bytes;
    size_t n_pages = (lead + kvs_min64(most_bytes, MAX_PIECE_BYTES)) / page_bytes;

    return kvs_min64((n_pages ? n_pages : 1) * page_bytes - lead,
                     offload->region_bytes - offload->pinned_bytes);
}

enum kvshm_status kvs_offload_pin(struct kvs_offload *offload, const struct kvs_device *device,
                                  size_t most_bytes)
{
    size_t done = offload->pinned_bytes;
    char *address = NULL;

    if (done == offload->region_bytes)
        return KVSHM_OK;

    size_t bytes = device->backend->gpu(device->state) ? next_piece_bytes(offload, most_bytes)
                                                       : offload->region_bytes;
    enum kvshm_status status =
        pin(&offload->region_pins, device, offload->region + done, bytes, &address);
    if (!status && done && address != offload->copy.region + done) {
        unpin_last(&offload->region_pins, device);
        status = KVS_FAIL(KVSHM_DEVICE, "the GPU's addresses for its pieces are not contiguous");
    }
    if (status)
        return KVS_FAIL(status, "cannot pin %zu bytes of host memory, after %zu of them: %s",
                        offload->region_bytes, done, kvshm_last_error());
    offload->copy.region = address - done;
    offload->pinned_bytes += bytes;
    return KVSHM_OK;
}

enum kvshm_status kvs_offload_drop_region(struct kvs_offload *offload,
                                          const struct kvs_device *device)
{
    if (kvs_offload_is_busy(offload))
        return KVS_FAIL(KVSHM_INVALID, "host memory cannot be unpinned while transfers use it");
    unpin_all(&offload->region_pins, device);
    kvs_offload_set_region(offload, NULL, 0);
    return KVSHM_OK;
}

static bool can_add(const struct kvs_offload *offload, struct kvs_move move)
{
    return kvs_offload_is_ready(offload) && move.offset <= offload->region_bytes &&
           offload->part_bytes <= offload->region_bytes - move.offset &&
           offload->added.moves - offload->finished.moves < offload->copy.ring_moves;
}

void kvs_offload_add_move(struct kvs_offload *offload, struct kvs_move move)
{
    if (can_add(offload, move))
        offload->ring[offload->added.moves++ % offload->copy.ring_moves] = move;
    else
        offload->has_bad_move = true;
}

void kvs_offload_add_transfer(struct kvs_offload *offload, uint64_t ticket, uint32_t valid_tokens)
{
    offload->results[offload->added.transfers++ % KVSHM_MAX_TRANSFERS] =
        (struct kvs_offload_result){ticket, valid_tokens};
}

static enum kvshm_status launch_moves(const struct kvs_offload *offload,
                                      const struct kvs_device *device)
{
    struct kvs_copy copy = offload->copy;

    copy.n_moves = (uint32_t)(offload->added.moves - offload->launched.moves);
    if (!copy.n_moves)
        return KVSHM_OK;
    copy.first_move = (uint32_t)(offload->launched.moves % copy.ring_moves);
    return device->backend->launch_moves(device->state, copy);
}

void kvs_offload_launch(struct kvs_offload *offload, const struct kvs_device *device)
{
    if (offload->has_bad_move || launch_moves(offload, device) != KVSHM_OK) {
        for (uint64_t i = offload->launched.transfers; i < offload->added.transfers; i++)
            offload->results[i % KVSHM_MAX_TRANSFERS].valid_tokens = 0;
        offload->added.moves = offload->launched.moves;
    }
    offload->has_bad_move = false;
    offload->launched = offload->added;
}

/* One mark is on the device at a time. When it is reached, all copies queued before it are over. */
static enum kvshm_status poll_mark(struct kvs_offload *offload, const struct kvs_device *device)
{
    enum kvshm_status status;

    if (offload->marked.transfers == offload->finished.transfers) {
        if (offload->launched.moves > offload->finished.moves &&
            (status = device->backend->mark_moves(device->state)))
            return status;
        offload->marked = offload->launched;
    }
    if (offload->marked.moves > offload->finished.moves &&
        (status = device->backend->poll_moves(device->state)))
        return status;
    offload->finished = offload->marked;
    return KVSHM_OK;
}

enum kvshm_status kvs_offload_collect(struct kvs_offload *offload, const struct kvs_device *device,
                                      struct kvs_offload_result *result)
{
    enum kvshm_status status =
        offload->n_collected < offload->finished.transfers ? KVSHM_OK : poll_mark(offload, device);

    if (!status)
        *result = offload->results[offload->n_collected++ % KVSHM_MAX_TRANSFERS];
    return status;
}
