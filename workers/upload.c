/* SPDX-License-Identifier: Apache-2.0 */
/* A rank's arrays on its device: allocating, filling and reading them. */
#include <stdlib.h>

#include "workers/worker.h"

static void fill_views(struct kvshm_worker *worker)
{
    const struct kvs_shape *shape = &worker->segment.shape;

    for (uint32_t g = 0; g < shape->pool.n_groups; g++) {
        const struct kvs_packet_group *group = &worker->packer.groups[g];

        worker->views[g] = (struct kvshm_view){
            .table = worker->arrays.cells + group->first_cell,
            .positions = worker->arrays.positions,
            .slots = worker->arrays.slots + (size_t)g * shape->pool.max_step_tokens,
            .copies = (const void *)(worker->arrays.cells + worker->packer.copies_cell),
            .clears = worker->arrays.cells + worker->packer.clears_cell,
            .row_width = group->row_width,
            .block_tokens = group->block_tokens,
            .split = shape->groups[g].split,
            .n_blocks = shape->groups[g].n_blocks,
            .content = group->content,
            .cp_ranks = group->cp_ranks,
            .cp_rank = group->cp_rank,
            .cp_interleave = group->cp_interleave,
        };
        worker->tables[g] = kvs_batch_tables_get(&worker->batch_tables, g, worker->arrays.tables);
    }
}

enum kvshm_status kvs_upload_allocate(struct kvshm_worker *worker)
{
    const struct kvs_shape *shape = &worker->segment.shape;
    size_t step_tokens = shape->pool.max_step_tokens;
    enum kvshm_status status = kvs_packer_open(&worker->packer, shape, worker->info.rank);

    if (status)
        return status;
    status = kvs_batch_tables_lay_out(&worker->batch_tables, &worker->packer);
    worker->sizes = (struct kvs_device_sizes){
        .cells_bytes = worker->packer.n_cells * sizeof(int32_t),
        .positions_bytes = step_tokens * sizeof(int64_t),
        .slots_bytes = step_tokens * shape->pool.n_groups * sizeof(int64_t),
        .tables_bytes = worker->batch_tables.tables_bytes,
        .packet_bytes = kvs_packer_max_bytes(&worker->packer) + worker->batch_tables.packet_bytes,
        .steps_in_flight = worker->segment.params.steps_in_flight,
    };
    if (!status)
        status = worker->backend->allocate(worker->device, &worker->sizes, &worker->arrays);
    if (status) {
        kvs_packer_close(&worker->packer);
        return status;
    }

    struct kvs_packet *staging = worker->backend->staging(worker->device, 0);
    kvs_placer_place_memory(&worker->placer, staging, worker->sizes.packet_bytes);
    worker->own->staging_node = kvs_node_of_own(staging, worker->sizes.packet_bytes);
    fill_views(worker);
    return KVSHM_OK;
}

static enum kvshm_status check_group(const struct kvshm_worker *worker, uint32_t group)
{
    if (!worker->has_pool)
        return KVS_FAIL(KVSHM_INVALID, "it has no views before kvshm_worker_wait_pool");
    if (group >= worker->segment.shape.pool.n_groups)
        return KVS_FAIL(KVSHM_INVALID, "there is no cache group %u", group);
    return KVSHM_OK;
}

static enum kvshm_status check_tables(const struct kvshm_worker *worker, uint32_t group)
{
    if (!worker->batch_tables.head.flags)
        return KVS_FAIL(KVSHM_INVALID, "it did not ask for tables as it attached");
    return check_group(worker, group);
}

enum kvshm_status kvshm_worker_view(const struct kvshm_worker *worker, uint32_t group,
                                    const struct kvshm_view **view)
{
    if (!worker || !view)
        return KVS_FAIL_NULL("worker or view");
    if (check_group(worker, group))
        return kvs_worker_explain(worker, KVSHM_INVALID);
    *view = &worker->views[group];
    return KVSHM_OK;
}

enum kvshm_status kvshm_worker_tables(const struct kvshm_worker *worker, uint32_t group,
                                      const struct kvshm_tables **tables)
{
    if (!worker || !tables)
        return KVS_FAIL_NULL("worker or tables");
    if (check_tables(worker, group))
        return kvs_worker_explain(worker, KVSHM_INVALID);
    *tables = &worker->tables[group];
    return KVSHM_OK;
}

enum kvshm_status kvshm_arrays_hold(struct kvshm_worker *worker, struct kvshm_arrays **arrays)
{
    if (!worker || !arrays)
        return KVS_FAIL_NULL("worker or arrays");
    if (!worker->held) {
        if (!(worker->held = malloc(sizeof(*worker->held))))
            return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
        *worker->held = (struct kvshm_arrays){1, worker->backend, worker->device};
    }
    atomic_fetch_add(&worker->held->n_holds, 1);
    *arrays = worker->held;
    return KVSHM_OK;
}

void kvshm_arrays_release(struct kvshm_arrays *arrays)
{
    if (arrays && atomic_fetch_sub(&arrays->n_holds, 1) == 1) {
        arrays->backend->close(arrays->device);
        free(arrays);
    }
}

/* An inert batch belongs to no step, so nothing else keeps its staging buffer from being refilled.
 */
static enum kvshm_status finish_inert(struct kvshm_worker *worker, uint32_t timeout_ms)
{
    enum kvshm_status status = KVSHM_OK;

    if (worker->has_inert)
        status = kvs_device_wait_step(worker, worker->inert_ring_entry, timeout_ms, false);
    worker->has_inert = status;
    return status;
}

static enum kvshm_status submit(struct kvshm_worker *worker, uint32_t ring_entry,
                                const struct kvs_packed *packed, void *stream)
{
    enum kvshm_status status = kvs_comm_settle(worker);

    if (!status)
        status = worker->backend->submit(worker->device, ring_entry, packed, stream);

    worker->batch_tables.has_landed = !status;
    worker->info.upload_bytes += !status && packed->n_items ? packed->bytes : 0;
    return status;
}

static enum kvshm_status upload(struct kvshm_worker *worker, void *stream)
{
    uint32_t ring_entry = kvs_segment_ring_entry(&worker->segment, worker->taken);
    const struct kvs_frame *frame = &worker->segment.frames[ring_entry];
    bool whole = !worker->uploaded || worker->uploaded + 1 != worker->taken;
    struct kvs_packed packed;

    if (worker->done == worker->taken || worker->uploaded == worker->taken)
        return KVS_FAIL(KVSHM_INVALID, "there is no step to upload: call kvshm_worker_next");

    enum kvshm_status status = finish_inert(worker, 0);
    if (status)
        return status;

    struct kvs_packet *packet = worker->backend->staging(worker->device, ring_entry);
    kvs_transfers_start(worker, worker->taken);
    worker->uploaded = 0;
    status = kvs_packer_pack(&worker->packer, frame, whole, packet, &packed);
    if (status)
        return status;
    kvs_batch_tables_pack(&worker->batch_tables, &worker->packer, frame, packet, &packed);
    status = submit(worker, ring_entry, &packed, stream);
    worker->uploaded = status ? 0 : worker->taken;
    return status;
}

enum kvshm_status kvshm_worker_upload(struct kvshm_worker *worker, void *stream)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    return kvs_worker_explain(worker, upload(worker, stream));
}

static enum kvshm_status check_inert(const struct kvshm_worker *worker, uint32_t n_entries,
                                     uint32_t n_tokens, uint32_t length)
{
    const struct kvshm_pool_info *pool = &worker->segment.shape.pool;
    const struct kvs_range ranges[] = {
        {"n_entries", n_entries, 0, pool->max_seqs},
        {"length", length, n_tokens, pool->max_seq_tokens},
        {"n_entries * n_tokens", (uint64_t)n_entries * n_tokens, 0, pool->max_step_tokens},
    };

    if (check_tables(worker, 0))
        return KVSHM_INVALID;
    if (worker->done < worker->taken)
        return KVS_FAIL(KVSHM_INVALID, "an inert batch would overwrite that of an unfinished step");
    return kvs_opts_ranges(ranges, KVS_COUNT(ranges));
}

enum kvshm_status kvshm_worker_upload_inert(struct kvshm_worker *worker, uint32_t n_entries,
                                            uint32_t n_tokens, uint32_t length, void *stream,
                                            uint32_t timeout_ms)
{
    struct kvs_packed packed;

    if (!worker)
        return KVS_FAIL_NULL("worker");

    enum kvshm_status status = check_inert(worker, n_entries, n_tokens, length);
    if (!status)
        status = finish_inert(worker, timeout_ms);
    if (status)
        return kvs_worker_explain(worker, status);

    worker->inert_ring_entry = kvs_segment_ring_entry(&worker->segment, worker->taken + 1);
    worker->has_inert = true;
    kvs_batch_tables_pack_inert(
        &worker->batch_tables, &worker->packer,
        (struct kvshm_entry){.computed_tokens = length - n_tokens, .n_tokens = n_tokens}, n_entries,
        worker->backend->staging(worker->device, worker->inert_ring_entry), &packed);
    status = submit(worker, worker->inert_ring_entry, &packed, stream);
    return kvs_worker_explain(worker, status ? status : finish_inert(worker, timeout_ms));
}

static bool lies_within(const void *from, size_t bytes, const void *array, size_t array_bytes)
{
    size_t offset = (uintptr_t)from - (uintptr_t)array;

    return offset <= array_bytes && bytes <= array_bytes - offset;
}

enum kvshm_status kvshm_worker_download(struct kvshm_worker *worker, void *to, const void *from,
                                        size_t bytes, uint32_t timeout_ms)
{
    if (!worker || !to || !from)
        return KVS_FAIL_NULL("worker, to or from");

    const struct kvs_arrays *arrays = &worker->arrays;
    if (!lies_within(from, bytes, arrays->cells, worker->sizes.cells_bytes) &&
        !lies_within(from, bytes, arrays->positions, worker->sizes.positions_bytes) &&
        !lies_within(from, bytes, arrays->slots, worker->sizes.slots_bytes) &&
        !lies_within(from, bytes, arrays->tables, worker->sizes.tables_bytes))
        return kvs_worker_explain(
            worker, KVS_FAIL(KVSHM_INVALID, "%zu bytes at %p are not in a view", bytes, from));
    if (!bytes)
        return KVSHM_OK;

    struct kvs_device_wait device_wait = kvs_device_wait_begin(timeout_ms);
    enum kvshm_status status;
    while ((status = worker->backend->download(worker->device, to, from, bytes)) == KVSHM_WAIT)
        if ((status = kvs_device_wait_pause(worker, &device_wait)))
            break;
    return kvs_worker_explain(worker, status);
}
