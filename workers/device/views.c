/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/device/views.h"

#include "src/base/error.h"

enum kvshm_status kvs_views_open(struct kvs_views *views, const struct kvshm_tables_opts *opts)
{
    return kvs_batch_tables_open(&views->batch_tables, opts);
}

void kvs_views_close(struct kvs_views *views)
{
    kvs_packer_close(&views->packer);
    kvs_batch_tables_close(&views->batch_tables);
}

static void describe_arrays(struct kvs_views *views, const struct kvs_shape *shape)
{
    const struct kvs_arrays *arrays = &views->arrays;

    for (uint32_t g = 0; g < views->packer.n_groups; g++) {
        const struct kvs_group_shape *of_pool = &shape->groups[views->packer.pool_groups[g]];
        const struct kvs_packet_group *group = &views->packer.groups[g];

        views->views[g] = (struct kvshm_view){
            .table = arrays->cells + group->first_cell,
            .positions = arrays->positions,
            .slots = arrays->slots + (size_t)g * shape->pool.max_step_tokens,
            .copies = (const void *)(arrays->cells + views->packer.copies_cell),
            .clears = arrays->cells + views->packer.clears_cell,
            .row_width = group->row_width,
            .block_tokens = group->block_tokens,
            .split = of_pool->split,
            .n_blocks = of_pool->n_blocks,
            .content = group->content,
            .cp_ranks = group->cp_ranks,
            .cp_rank = group->cp_rank,
            .cp_interleave = group->cp_interleave,
            .tokens_per_slot = group->tokens_per_slot,
        };
        views->tables[g] = kvs_batch_tables_get(&views->batch_tables, g, arrays->tables);
    }
}

static struct kvs_packet *staging(const struct kvs_device *device, uint32_t ring_entry)
{
    return device->backend->staging(device->state, ring_entry);
}

enum kvshm_status kvs_views_allocate(struct kvs_views *views, const struct kvs_device *device,
                                     const struct kvs_shape *shape, uint32_t rank, uint32_t stage,
                                     uint32_t steps_in_flight, uint32_t *staging_node)
{
    size_t step_tokens = shape->pool.max_step_tokens;
    enum kvshm_status status = kvs_packer_open(&views->packer, shape, rank, stage);

    if (status)
        return status;
    status = kvs_batch_tables_lay_out(&views->batch_tables, &views->packer);
    views->sizes = (struct kvs_device_sizes){
        .cells_bytes = views->packer.n_cells * sizeof(int32_t),
        .positions_bytes = step_tokens * sizeof(int64_t),
        .slots_bytes = step_tokens * views->packer.n_groups * sizeof(int64_t),
        .tables_bytes = views->batch_tables.tables_bytes,
        .packet_bytes = kvs_packer_max_bytes(&views->packer) + views->batch_tables.packet_bytes,
        .host_tables_bytes = (steps_in_flight + 1) * views->batch_tables.lengths_bytes,
        .steps_in_flight = steps_in_flight,
        .n_rows = shape->pool.max_seqs,
        .n_groups = views->packer.n_groups,
    };
    if (!status)
        status = device->backend->allocate(device->state, &views->sizes, &views->arrays,
                                           &views->host_ring);
    if (status) {
        kvs_packer_close(&views->packer);
        return status;
    }

    *staging_node = kvs_device_place_memory(device, staging(device, 0), views->sizes.packet_bytes);
    describe_arrays(views, shape);
    views->is_allocated = true;
    return KVSHM_OK;
}

static enum kvshm_status check_cache_group(const struct kvs_views *views, uint32_t cache_group)
{
    if (!views->is_allocated)
        return KVS_FAIL(KVSHM_INVALID, "it has no views before kvshm_worker_wait_pool");
    if (cache_group >= views->packer.shape->pool.n_groups)
        return KVS_FAIL(KVSHM_INVALID, "there is no cache group %u", cache_group);
    if (views->packer.own_groups[cache_group] == KVS_NO_GROUP)
        return KVS_FAIL(KVSHM_INVALID, "its stage has no layers in cache group %u", cache_group);
    return KVSHM_OK;
}

enum kvshm_status kvs_views_check_tables(const struct kvs_views *views)
{
    if (!views->batch_tables.head.flags)
        return KVS_FAIL(KVSHM_INVALID, "it did not ask for tables as it attached");
    return check_cache_group(views, views->packer.pool_groups[0]);
}

enum kvshm_status kvs_views_get(const struct kvs_views *views, uint32_t cache_group,
                                const struct kvshm_view **view)
{
    if (check_cache_group(views, cache_group))
        return KVSHM_INVALID;
    *view = &views->views[views->packer.own_groups[cache_group]];
    return KVSHM_OK;
}

enum kvshm_status kvs_views_get_tables(const struct kvs_views *views, uint32_t cache_group,
                                       const struct kvshm_tables **tables)
{
    if (kvs_views_check_tables(views) || check_cache_group(views, cache_group))
        return KVSHM_INVALID;
    *tables = &views->tables[views->packer.own_groups[cache_group]];
    return KVSHM_OK;
}

enum kvshm_status kvs_views_get_host_tables(struct kvs_views *views, uint32_t cache_group,
                                            const struct kvshm_host_tables **tables)
{
    if (kvs_views_check_tables(views) || check_cache_group(views, cache_group))
        return KVSHM_INVALID;
    if (!views->packet)
        return KVS_FAIL(KVSHM_INVALID, "it has no host tables until an upload has succeeded");

    uint32_t g = views->packer.own_groups[cache_group];
    char *memory = views->host_ring + views->host_entry * views->batch_tables.lengths_bytes;
    if (!(views->mirrored >> g & 1))
        views->host_tables[g] =
            kvs_batch_tables_mirror(&views->batch_tables, views->packet, g, memory);
    views->mirrored |= UINT64_C(1) << g;
    *tables = &views->host_tables[g];
    return KVSHM_OK;
}

static bool lies_within(const void *start, size_t bytes, const void *array, size_t array_bytes)
{
    size_t offset = (uintptr_t)start - (uintptr_t)array;

    return offset <= array_bytes && bytes <= array_bytes - offset;
}

bool kvs_views_contain(const struct kvs_views *views, const void *start, size_t bytes)
{
    return lies_within(start, bytes, views->arrays.cells, views->sizes.cells_bytes) ||
           lies_within(start, bytes, views->arrays.positions, views->sizes.positions_bytes) ||
           lies_within(start, bytes, views->arrays.slots, views->sizes.slots_bytes) ||
           lies_within(start, bytes, views->arrays.tables, views->sizes.tables_bytes);
}

enum kvshm_status kvs_views_pack(struct kvs_views *views, const struct kvs_device *device,
                                 const struct kvs_frame *frame,
                                 const struct kvshm_row_event *started, struct kvs_upload *upload)
{
    struct kvs_packet *packet = staging(device, upload->ring_entry);
    bool whole = !views->uploaded || views->uploaded + 1 != upload->step;

    kvs_views_invalidate(views); /* until the packet is submitted */
    views->packet = NULL;

    enum kvshm_status status =
        kvs_packer_pack(&views->packer, frame, whole, packet, &upload->packed);
    if (!status)
        kvs_batch_tables_pack(&views->batch_tables, &views->packer, frame, started, packet,
                              &upload->packed);
    return status;
}

void kvs_views_pack_inert(struct kvs_views *views, const struct kvs_device *device,
                          struct kvshm_entry entry, uint32_t n_entries, struct kvs_upload *upload)
{
    views->packet = NULL;
    kvs_batch_tables_pack_inert(&views->batch_tables, &views->packer, entry, n_entries,
                                staging(device, upload->ring_entry), &upload->packed);
}

enum kvshm_status kvs_views_submit(struct kvs_views *views, const struct kvs_device *device,
                                   const struct kvs_upload *upload, void *stream)
{
    enum kvshm_status status =
        device->backend->submit(device->state, upload->ring_entry, &upload->packed, stream);

    if (status)
        return status;
    kvs_batch_tables_note_submitted(&views->batch_tables);
    views->packet = staging(device, upload->ring_entry);
    views->host_entry =
        views->host_entry == views->sizes.steps_in_flight ? 0 : views->host_entry + 1;
    views->mirrored = 0;
    if (upload->step)
        views->uploaded = upload->step;
    return KVSHM_OK;
}
