/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/start_up.h"

#include "src/base/clock.h"
#include "workers/leader_wait.h"
#include "workers/rejoin.h"

static void report(struct kvshm_worker *worker, uint32_t capacity_blocks)
{
    kvs_link_report_capacity(&worker->link, capacity_blocks);
    kvs_rejoin(worker);
}

enum kvshm_status kvshm_worker_report(struct kvshm_worker *worker, uint32_t capacity_blocks)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    if (kvs_link_has_reported(&worker->link))
        return kvs_worker_explain(
            worker, KVS_FAIL(KVSHM_INVALID, "it has reported, or waited for the pool, already"));

    /* Zero would read as "not reported". One block is as useless, since it is the null block. */
    report(worker, kvs_max(capacity_blocks, 1));
    return KVSHM_OK;
}

static enum kvshm_status allocate(struct kvshm_worker *worker)
{
    struct kvs_link *link = &worker->link;
    uint32_t staging_node;
    enum kvshm_status status = kvs_step_reader_allocate(&worker->steps, link);

    if (status)
        return status;
    status = kvs_views_allocate(&worker->views, &worker->device, kvs_link_shape(link),
                                worker->info.rank, worker->info.stage,
                                kvs_link_params(link)->steps_in_flight, &staging_node);
    if (!status)
        kvs_link_show_staging_node(link, staging_node);
    return status;
}

enum kvshm_status kvs_worker_join_pool(struct kvshm_worker *worker, uint64_t deadline_ns)
{
    if (kvs_views_are_allocated(&worker->views))
        return KVSHM_OK;
    if (!kvs_link_has_reported(&worker->link))
        report(worker, KVS_UNLIMITED);

    enum kvshm_status status =
        kvs_worker_wait(worker, KVS_AWAIT_POOL | KVS_AWAIT_MESSAGE, deadline_ns);
    if (!status && !kvs_worker_poll(worker, KVS_AWAIT_POOL))
        status = KVS_FAIL(KVSHM_MESSAGE, "a message has come before the pool");
    if (!status)
        status = kvs_link_map_pool(&worker->link);
    return status ? status : allocate(worker);
}

enum kvshm_status kvshm_worker_wait_pool(struct kvshm_worker *worker, uint32_t timeout_ms,
                                         const struct kvshm_pool_info **pool)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");

    enum kvshm_status status = kvs_worker_join_pool(worker, kvs_deadline_ns(timeout_ms));
    if (!status && pool)
        *pool = &kvs_link_shape(&worker->link)->pool;
    return kvs_worker_explain(worker, status);
}
