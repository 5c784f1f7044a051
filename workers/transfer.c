/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/transfer.h"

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

static enum kvshm_status register_buffers(struct kvshm_worker *worker,
                                          const struct kvshm_buffer *buffers, uint32_t n_buffers)
{
    uint32_t node;

    if (!kvs_views_are_allocated(&worker->views) || !n_host_blocks(worker) ||
        kvs_offload_has_buffers(&worker->offload))
        return KVS_FAIL(KVSHM_INVALID, "buffers are registered once, after kvshm_worker_wait_pool, "
                                       "and only for a pool with host_blocks");

    enum kvshm_status status = kvs_offload_register(&worker->offload, &worker->device, buffers,
                                                    n_buffers, n_host_blocks(worker), &node);
    if (!status)
        kvs_link_show_tier_node(&worker->link, node);
    return status;
}

enum kvshm_status kvshm_worker_register(struct kvshm_worker *worker,
                                        const struct kvshm_buffer *buffers, uint32_t n_buffers)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    return kvs_worker_explain(worker, register_buffers(worker, buffers, n_buffers));
}

void kvs_worker_start_offloads(struct kvshm_worker *worker, uint64_t step)
{
    while (n_host_blocks(worker) && worker->offloaded_step < step) {
        uint64_t next = ++worker->offloaded_step;

        kvs_offload_start(&worker->offload, &worker->device,
                          kvs_step_reader_get(&worker->steps, &worker->link, next));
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
