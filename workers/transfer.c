/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/transfer.h"

static bool has_store(const struct kvshm_worker *worker)
{
    const struct kvs_shape *shape = kvs_link_shape(&worker->link);

    return shape->host_blocks || *shape->store;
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
    if (has_store(worker) && (!kvs_link_shape(&worker->link)->has_connector ||
                              kvs_reporter_is_of_store(&worker->reporter, ticket)))
        return kvs_worker_explain(
            worker, KVS_FAIL(KVSHM_INVALID, "the library reports the store's transfers itself"));
    return kvs_worker_explain(worker, report(worker, ticket, valid_tokens));
}

void kvs_worker_close_offloads(struct kvshm_worker *worker)
{
    if (kvs_offload_close(&worker->offload, &worker->device))
        kvs_host_memory_close(&worker->host_memory);
}

static enum kvshm_status register_buffers(struct kvshm_worker *worker,
                                          const struct kvshm_buffer *buffers, uint32_t n_buffers)
{
    if (!kvs_views_are_allocated(&worker->views) || !has_store(worker) ||
        kvs_offload_has_buffers(&worker->offload))
        return KVS_FAIL(KVSHM_INVALID, "buffers are registered once, after kvshm_worker_wait_pool, "
                                       "and only for a pool with a store or host_blocks");

    const struct kvs_shape *shape = kvs_link_shape(&worker->link);
    enum kvshm_status status =
        kvs_offload_register(&worker->offload, &worker->device, buffers, n_buffers,
                             shape->pool.n_blocks, shape->max_moves);
    if (!status &&
        (status = kvs_host_memory_open(&worker->host_memory, &worker->link, &worker->offload,
                                       &worker->device, buffers, n_buffers)))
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

static void start_copies(struct kvshm_worker *worker, const struct kvs_frame *frame)
{
    const struct kvs_frame_head *head = frame->head;
    const struct kvshm_transfer *end = frame->transfers + head->n_transfers;
    bool is_ready = kvs_host_memory_follow(&worker->host_memory, head);

    for (const struct kvshm_transfer *t = end - head->n_store_transfers; t < end; t++) {
        const struct kvshm_move *moves = frame->moves + t->first_move;
        struct kvs_move move = {.is_save = t->type == KVSHM_TRANSFER_SAVE};

        for (uint32_t i = 0; is_ready && i < t->n_moves; i++)
            if (kvs_host_memory_locate(&worker->host_memory, &moves[i], &move))
                kvs_offload_add_move(&worker->offload, move);
        kvs_offload_add_transfer(&worker->offload, t->ticket, is_ready ? KVSHM_ALL_TOKENS : 0);
    }
    kvs_offload_launch(&worker->offload, &worker->device);
}

void kvs_worker_start_offloads(struct kvshm_worker *worker, uint64_t step)
{
    const struct kvs_link *link = &worker->link;

    while (has_store(worker) && worker->offloaded_step < step)
        start_copies(worker,
                     kvs_link_frame(link, kvs_link_ring_entry(link, ++worker->offloaded_step)));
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
