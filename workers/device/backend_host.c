/* SPDX-License-Identifier: Apache-2.0 */
/* The host back end: the "device" is this process's memory, and a packet is applied at once. */
#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"
#include "workers/device/backend.h"

struct host {
    void *memory;
    void *tier;
    struct kvs_arrays arrays;
    struct kvs_packet *packet;
};

static bool host_is_present(void)
{
    return true;
}

static enum kvshm_status host_open(const struct kvshm_worker_opts *opts, uint32_t local_rank,
                                   void **device)
{
    (void)opts;
    (void)local_rank;
    *device = calloc(1, sizeof(struct host));
    if (!*device)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    return KVSHM_OK;
}

static const struct kvs_gpu *host_gpu(void *device)
{
    (void)device;
    return NULL;
}

static void host_close(void *device)
{
    struct host *host = device;

    free(host->memory);
    free(host->tier);
    free(host);
}

static uint64_t carve(struct host *host, const struct kvs_device_sizes *sizes)
{
    struct kvs_arena arena = {.base = host->memory};

    host->arrays.cells = kvs_arena_take(&arena, sizes->cells_bytes, 1);
    host->arrays.positions = kvs_arena_take(&arena, sizes->positions_bytes, 1);
    host->arrays.slots = kvs_arena_take(&arena, sizes->slots_bytes, 1);
    host->arrays.tables = kvs_arena_take(&arena, sizes->tables_bytes, 1);
    host->packet = kvs_arena_take(&arena, sizes->packet_bytes, 1);
    return arena.used;
}

static enum kvshm_status host_allocate(void *device, const struct kvs_device_sizes *sizes,
                                       struct kvs_arrays *arrays)
{
    struct host *host = device;
    uint64_t bytes = carve(host, sizes);

    host->memory = aligned_alloc(KVS_CACHE_LINE, bytes);
    if (!host->memory)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %" PRIu64 " bytes of tables", bytes);
    carve(host, sizes);
    *arrays = host->arrays;
    return KVSHM_OK;
}

static struct kvs_packet *host_staging(void *device, uint32_t ring_entry)
{
    (void)ring_entry;
    return ((struct host *)device)->packet;
}

static enum kvshm_status host_submit(void *device, uint32_t ring_entry,
                                     const struct kvs_packed *packed, void *stream)
{
    const struct kvs_packet *packet = ((const struct host *)device)->packet;
    const struct kvs_arrays arrays = ((const struct host *)device)->arrays;
    const uint32_t n_items = packed->n_items;
    const struct kvs_team alone = {.n_threads = 1};

    (void)ring_entry;
    (void)stream;
    for (uint32_t i = 0; i < n_items; i++)
        kvs_packet_apply_edits(packet, kvs_packet_get_item(packet, i), arrays, alone);
    kvs_packet_map_items(packet, 0, n_items, arrays, alone);
    for (uint32_t i = 0; packet->gather_at && i < n_items; i++)
        kvs_gather_item(packet, i, n_items, arrays, alone);
    return KVSHM_OK;
}

static enum kvshm_status host_poll(void *device, uint32_t ring_entry)
{
    (void)device;
    (void)ring_entry;
    return KVSHM_OK;
}

static bool host_has_halted(void *device)
{
    (void)device;
    return false;
}

static enum kvshm_status host_copy(void *device, void *to, const void *from, size_t bytes)
{
    (void)device;
    memcpy(to, from, bytes);
    return KVSHM_OK;
}

static enum kvshm_status host_allocate_tier(void *device, size_t bytes, void **memory)
{
    *memory = ((struct host *)device)->tier = malloc(bytes);
    if (!*memory)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    return KVSHM_OK;
}

static enum kvshm_status host_has_moved(void *device)
{
    (void)device;
    return KVSHM_OK;
}

const struct kvs_backend kvs_backend_host = {
    .name = "host",
    .is_present = host_is_present,
    .open = host_open,
    .gpu = host_gpu,
    .close = host_close,
    .allocate = host_allocate,
    .staging = host_staging,
    .submit = host_submit,
    .poll = host_poll,
    .has_halted = host_has_halted,
    .download = host_copy,
    .allocate_tier = host_allocate_tier,
    .move = host_copy,
    .mark_moves = host_has_moved,
    .poll_moves = host_has_moved,
};
