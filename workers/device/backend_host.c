/* SPDX-License-Identifier: Apache-2.0 */
/* The host back end: the "device" is this process's memory, and a packet is applied at once. */
#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"
#include "workers/device/backend.h"

/*
 * The cell of a row that was read last. The rows of a table lie so far apart that a CPU would miss
 * its cache and its TLB for each, in every step, and most steps read the same cell again.
 */
struct current {
    uint32_t cell;       /* or NO_CELL */
    int64_t slot_offset; /* the slot of a position in that cell, less the position */
};

#define NO_CELL UINT32_MAX

struct host {
    void *memory;
    void *copier; /* the table of buffers, then the ring of moves */
    struct kvs_arrays arrays;
    struct kvs_packet *packet;
    char *host_tables;
    struct current *current; /* n_rows for each cache group */
    uint32_t n_rows;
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
    free(host->copier);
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
    host->host_tables = kvs_arena_take(&arena, sizes->host_tables_bytes, 1);
    host->n_rows = sizes->n_rows;
    host->current =
        kvs_arena_take(&arena, (uint64_t)sizes->n_rows * sizes->n_groups, sizeof(*host->current));
    return arena.used;
}

static enum kvshm_status host_allocate(void *device, const struct kvs_device_sizes *sizes,
                                       struct kvs_arrays *arrays, char **host_tables)
{
    struct host *host = device;
    uint64_t bytes = carve(host, sizes);

    host->memory = aligned_alloc(KVS_CACHE_LINE, bytes);
    if (!host->memory)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %" PRIu64 " bytes of tables", bytes);
    carve(host, sizes);
    memset(host->current, 0xff, sizeof(*host->current) * sizes->n_rows * sizes->n_groups);
    *arrays = host->arrays;
    *host_tables = host->host_tables;
    return KVSHM_OK;
}

static struct kvs_packet *host_staging(void *device, uint32_t ring_entry)
{
    (void)ring_entry;
    return ((struct host *)device)->packet;
}

static const struct kvs_team alone = {.n_threads = 1};

/* Whether one of the item's edits is of that cell of the arrays. */
static bool edits_cell(const struct kvs_packet *packet, const struct kvs_packet_item *item,
                       uint32_t cell)
{
    const struct kvs_packet_edit *edits = kvs_packet_edits(packet);

    for (uint32_t e = item->first_edit; e != KVS_NO_EDIT; e = edits[e].next)
        if (cell - edits[e].first_cell < edits[e].n_cells)
            return true;
    return false;
}

static void apply_edits(struct host *host, const struct kvs_packet_item *items, uint32_t n_items)
{
    for (const struct kvs_packet_item *item = items; item < items + n_items; item++) {
        if (__builtin_expect(item->first_edit == KVS_NO_EDIT, 1))
            continue;
        kvs_packet_apply_edits(host->packet, *item, host->arrays, alone);
        for (uint32_t g = 0; g < host->packet->n_groups; g++) {
            const struct kvs_packet_group *group = &kvs_packet_groups(host->packet)[g];
            struct current *current = &host->current[(size_t)g * host->n_rows + item->row];

            if (edits_cell(host->packet, item,
                           group->first_cell + item->row * group->row_width + current->cell))
                current->cell = NO_CELL;
        }
    }
}

/* One cache group that is neither sharded nor compressed, and whose blocks have 2^n tokens. */
struct plain_group {
    const int32_t *table;
    struct current *currents;
    size_t row_width;
    uint32_t block_shift;
};

static inline int64_t slot_of(const struct plain_group *group, size_t row, uint32_t position)
{
    struct current *current = &group->currents[row];
    uint32_t cell = position >> group->block_shift;

    if (__builtin_expect(current->cell != cell, 0))
        *current =
            (struct current){cell, ((int64_t)group->table[row * group->row_width + cell] - cell) *
                                       (1 << group->block_shift)};
    return current->slot_offset + position;
}

/* kvs_packet_map_tokens() for all items. It is not inlined, so that its loop has all the registers.
 */
__attribute__((noinline)) static void map_plain(struct plain_group group,
                                                const struct kvs_packet_item *items,
                                                uint32_t n_items, int64_t *restrict positions,
                                                int64_t *restrict slots)
{
    for (const struct kvs_packet_item *item = items; item < items + n_items; item++) {
        size_t at = item->first_token;

        if (item->n_tokens == 1) {
            positions[at] = item->first_position;
            slots[at] = slot_of(&group, item->row, item->first_position);
            continue;
        }
        for (uint32_t i = 0; i < item->n_tokens; i++) {
            positions[at + i] = item->first_position + i;
            slots[at + i] = slot_of(&group, item->row, item->first_position + i);
        }
    }
}

static enum kvshm_status host_submit(void *device, uint32_t ring_entry,
                                     const struct kvs_packed *packed, void *stream)
{
    struct host *host = device;
    const struct kvs_packet *packet = host->packet;
    const struct kvs_packet_item *items = kvs_packet_items(packet);
    const uint32_t n_items = packed->n_items;
    struct kvs_arrays arrays = host->arrays;

    (void)ring_entry;
    (void)stream;
    apply_edits(host, items, n_items);
    for (uint32_t g = 0; g < packet->n_groups; g++, arrays.slots += packet->slots_stride) {
        const struct kvs_packet_group group = kvs_packet_groups(packet)[g];

        if (group.content == KVSHM_CONTENT_TOKENS && group.cp_ranks == 1 &&
            group.tokens_per_slot == 1 && group.block_shift != KVS_NO_SHIFT)
            map_plain((struct plain_group){arrays.cells + group.first_cell,
                                           host->current + (size_t)g * host->n_rows,
                                           group.row_width, group.block_shift},
                      items, n_items, arrays.positions, arrays.slots);
        else
            for (uint32_t i = 0; i < n_items; i++)
                kvs_packet_map_tokens(group, items[i], arrays, alone);
    }
    for (uint32_t i = 0; packet->gather_at && i < n_items; i++)
        kvs_gather_item(packet, i, n_items, host->arrays, alone);
    return KVSHM_OK;
}

static enum kvshm_status host_poll(void *device, uint32_t ring_entry)
{
    (void)device;
    (void)ring_entry;
    return KVSHM_OK;
}

static enum kvshm_status host_join(void *device, void *stream)
{
    (void)device;
    (void)stream;
    return KVSHM_OK;
}

static bool host_never(void *device)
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

static enum kvshm_status host_find_address(void *device, void *memory, char **address)
{
    (void)device;
    *address = memory;
    return KVSHM_OK;
}

static enum kvshm_status host_pin(void *device, void *start, size_t bytes, char **address)
{
    (void)bytes;
    return host_find_address(device, start, address);
}

static void host_unpin(void *device, void *start)
{
    (void)device;
    (void)start;
}

static enum kvshm_status host_open_copier(void *device, const struct kvs_copy_buffer *buffers,
                                          struct kvs_copy *copy, struct kvs_move **ring)
{
    struct host *host = device;
    size_t table_bytes = copy->n_buffers * sizeof(*buffers);

    host->copier = malloc(table_bytes + copy->ring_moves * sizeof(**ring));
    if (!host->copier)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %u moves", copy->ring_moves);
    copy->buffers = memcpy(host->copier, buffers, table_bytes);
    copy->ring = *ring = (struct kvs_move *)((char *)host->copier + table_bytes);
    return KVSHM_OK;
}

static void host_close_copier(void *device)
{
    struct host *host = device;

    free(host->copier);
    host->copier = NULL;
}

static enum kvshm_status host_launch_moves(void *device, struct kvs_copy copy)
{
    (void)device;
    kvs_copy_pages(copy, 0, 1, alone);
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
    .join = host_join,
    .has_halted = host_never,
    .download = host_copy,
    .may_be_busy = host_never,
    .find_address = host_find_address,
    .pin = host_pin,
    .unpin = host_unpin,
    .open_copier = host_open_copier,
    .close_copier = host_close_copier,
    .launch_moves = host_launch_moves,
    .mark_moves = host_has_moved,
    .poll_moves = host_has_moved,
};
