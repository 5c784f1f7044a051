/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/transfer.h"

#include <sys/mman.h>

static uint32_t n_host_blocks(const struct kvshm_worker *worker)
{
    return kvs_link_shape(&worker->link)->host_blocks;
}

static enum kvshm_status report(struct kvshm_worker *worker, uint64_t ticket, uint32_t valid_tokens)
{
    return kvs_reporter_report(&worker->reporter, &worker->link, kvs_worker_cursor(worker), ticket,
                               valid_tokens);
}

enum kvshm_status kvshm_worker_end_transfer(struct kvshm_worker *worker, uint64_t ticket,
                                            uint32_t valid_tokens)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    if (n_host_blocks(worker))
        return kvs_worker_explain(
            worker,
            KVS_FAIL(KVSHM_INVALID, "the library reports the host tier's transfers itself"));
    return kvs_worker_explain(worker, report(worker, ticket, valid_tokens));
}

static enum kvshm_status map_tier(struct kvshm_worker *worker)
{
    struct kvs_offload *offload = &worker->offload;
    enum kvshm_status status = KVSHM_OK;
    void *memory = MAP_FAILED;
    size_t bytes;

    if (!__builtin_mul_overflow(offload->part_bytes, n_host_blocks(worker), &bytes))
        memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return KVS_FAIL(KVSHM_NO_MEMORY,
                        "cannot hold %u host blocks of %" PRIu64 " bytes: out of memory",
                        n_host_blocks(worker), offload->part_bytes);
    kvs_link_show_tier_node(&worker->link, kvs_device_place_memory(&worker->device, memory, bytes));
    kvs_offload_set_region(offload, memory, bytes);
    while (!status && !kvs_offload_is_ready(offload))
        status = kvs_offload_pin(offload, &worker->device, SIZE_MAX);
    return status;
}

void kvs_worker_close_offloads(struct kvshm_worker *worker)
{
    void *memory = worker->offload.region;
    size_t bytes = worker->offload.region_bytes;

    if (kvs_offload_close(&worker->offload, &worker->device) && memory)
        munmap(memory, bytes);
}

static enum kvshm_status register_buffers(struct kvshm_worker *worker,
                                          const struct kvshm_buffer *buffers, uint32_t n_buffers)
{
    if (!kvs_views_are_allocated(&worker->views) || !n_host_blocks(worker) ||
        kvs_offload_has_buffers(&worker->offload))
        return KVS_FAIL(KVSHM_INVALID, "buffers are registered once, after kvshm_worker_wait_pool, "
                                       "and only for a pool with host_blocks");

    const struct kvs_shape *shape = kvs_link_shape(&worker->link);
    enum kvshm_status status =
        kvs_offload_register(&worker->offload, &worker->device, buffers, n_buffers,
                             shape->pool.n_blocks, shape->max_moves);
    if (!status && (status = map_tier(worker)))
        kvs_worker_close_offloads(worker);
    return status;
}

enum kvshm_status kvshm_worker_register(struct kvshm_worker *worker,
                                        const struct kvshm_buffer *buffers, uint32_t n_buffers)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    return kvs_worker_explain(worker, register_buffers(worker, buffers, n_buffers));
}

static void add_transfers(struct kvs_offload *offload, const struct kvshm_step *step)
{
    for (uint32_t t = 0; t < step->n_transfers; t++) {
        const struct kvshm_transfer *transfer = &step->transfers[t];
        const struct kvshm_move *moves = step->moves + transfer->first_move;

        for (uint32_t i = 0; i < transfer->n_moves; i++)
            kvs_offload_add_move(offload, (struct kvs_move){moves[i].place * offload->part_bytes,
                                                            moves[i].block,
                                                            transfer->type == KVSHM_TRANSFER_SAVE});
        kvs_offload_add_transfer(offload, transfer->ticket, KVSHM_ALL_TOKENS);
    }
}

void kvs_worker_start_offloads(struct kvshm_worker *worker, uint64_t step)
{
    while (n_host_blocks(worker) && worker->offloaded_step < step) {
        uint64_t next = ++worker->offloaded_step;

        add_transfers(&worker->offload, kvs_step_reader_get(&worker->steps, &worker->link, next));
        kvs_offload_launch(&worker->offload, &worker->device);
    }
}

enum kvshm_status kvs_worker_report_offloads(struct kvshm_worker *worker)
{
    enum kvshm_status status = KVSHM_OK;
    struct kvs_offload_result result;

    while (!status && kvs_offload_is_busy(&worker->offload)) {
        status = kvs_offload_collect(&worker->offload, &worker->device, &result);
        if (!status)
            status = report(worker, result.ticket, result.valid_tokens);
    }
    return status == KVSHM_WAIT ? KVSHM_OK : status;
}
