/* SPDX-License-Identifier: Apache-2.0 */
/* The engine's calls on the device's arrays: finding them, uploading a batch, reading them back. */
#include <string.h>

#include "src/base/opts.h"
#include "workers/device_wait.h"
#include "workers/transfer.h"

enum kvshm_status kvshm_worker_view(const struct kvshm_worker *worker, uint32_t group,
                                    const struct kvshm_view **view)
{
    if (!worker || !view)
        return KVS_FAIL_NULL("worker or view");
    return kvs_worker_explain(worker, kvs_views_get(&worker->views, group, view));
}

enum kvshm_status kvshm_worker_tables(const struct kvshm_worker *worker, uint32_t group,
                                      const struct kvshm_tables **tables)
{
    if (!worker || !tables)
        return KVS_FAIL_NULL("worker or tables");
    return kvs_worker_explain(worker, kvs_views_get_tables(&worker->views, group, tables));
}

enum kvshm_status kvshm_worker_host_tables(struct kvshm_worker *worker, uint32_t group,
                                           const struct kvshm_host_tables **tables)
{
    if (!worker || !tables)
        return KVS_FAIL_NULL("worker or tables");
    return kvs_worker_explain(worker, kvs_views_get_host_tables(&worker->views, group, tables));
}

enum kvshm_status kvshm_arrays_hold(struct kvshm_worker *worker, struct kvshm_arrays **arrays)
{
    if (!worker || !arrays)
        return KVS_FAIL_NULL("worker or arrays");
    return kvs_device_hold(&worker->device, arrays);
}

/*
 * A step's staging buffer is not refilled until the step is done. An inert batch, a dummy one whose
 * tokens have no blocks, belongs to no step. So the next upload must wait for it here.
 */
static enum kvshm_status finish_inert(struct kvshm_worker *worker, uint32_t timeout_ms)
{
    if (!worker->inert.is_pending)
        return KVSHM_OK;

    enum kvshm_status status = kvs_device_wait_idle(worker, worker->inert.ring_entry, timeout_ms);
    worker->inert.is_pending = status != KVSHM_OK;
    return status;
}

static enum kvshm_status submit(struct kvshm_worker *worker, const struct kvs_upload *upload,
                                void *stream)
{
    enum kvshm_status status = kvs_device_wait_nccl(worker);

    if (!status)
        status = kvs_views_submit(&worker->views, &worker->device, upload, stream);
    if (!status && upload->packed.n_items)
        worker->info.upload_bytes += upload->packed.bytes;
    return status;
}

static enum kvshm_status upload_step(struct kvshm_worker *worker, void *stream)
{
    uint64_t step = kvs_worker_cursor(worker)->taken;
    struct kvs_upload upload = {.step = step,
                                .ring_entry = kvs_link_ring_entry(&worker->link, step)};

    if (!kvs_worker_is_in_step(worker) || kvs_views_are_at(&worker->views, step))
        return KVS_FAIL(KVSHM_INVALID, "there is no step to upload: call kvshm_worker_next");

    enum kvshm_status status = finish_inert(worker, 0);
    if (status)
        return status;

    status = kvs_views_pack(&worker->views, &worker->device,
                            kvs_link_frame(&worker->link, upload.ring_entry),
                            worker->steps.started_rows, &upload);
    if (!status)
        status = submit(worker, &upload, stream);
    if (!status) /* last, since the step waits for its upload and not for these copies */
        kvs_worker_start_offloads(worker, step);
    return status;
}

enum kvshm_status kvshm_worker_upload(struct kvshm_worker *worker, void *stream)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    return kvs_worker_explain(worker, upload_step(worker, stream));
}

static uint32_t longest_in_any_group(const struct kvs_shape *shape)
{
    uint32_t length = 0;

    for (uint32_t g = 0; g < shape->pool.n_groups; g++)
        length = kvs_max(length, kvs_batch_tables_max_length(shape, g));
    return length;
}

static enum kvshm_status check_inert(const struct kvshm_worker *worker, uint32_t n_entries,
                                     uint32_t n_tokens, uint32_t length)
{
    const struct kvs_shape *shape = kvs_link_shape(&worker->link);
    const struct kvshm_pool_info *pool = &shape->pool;
    const struct kvs_range ranges[] = {
        {"n_entries", n_entries, 0, pool->max_seqs},
        {"n_tokens", n_tokens, 0, pool->max_seq_tokens},
        {"length", length, n_tokens, longest_in_any_group(shape)},
        {"n_entries * n_tokens", (uint64_t)n_entries * n_tokens, 0, pool->max_step_tokens},
    };

    if (kvs_views_check_tables(&worker->views))
        return KVSHM_INVALID;
    if (kvs_worker_is_in_step(worker))
        return KVS_FAIL(KVSHM_INVALID, "an inert batch would overwrite that of an unfinished step");
    return kvs_opts_ranges(ranges, KVS_COUNT(ranges));
}

/* Whether a call for this same batch has submitted it, and timed out. */
static bool is_repeated(const struct kvshm_worker *worker, uint32_t n_entries,
                        struct kvshm_entry entry, void *stream)
{
    return worker->inert.is_pending && worker->inert.n_entries == n_entries &&
           worker->inert.stream == stream &&
           memcmp(&worker->inert.entry, &entry, sizeof(entry)) == 0;
}

enum kvshm_status kvshm_worker_upload_inert(struct kvshm_worker *worker, uint32_t n_entries,
                                            uint32_t n_tokens, uint32_t length, void *stream,
                                            uint32_t timeout_ms)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");

    const struct kvshm_entry entry = {.computed_tokens = length - n_tokens, .n_tokens = n_tokens};
    bool repeats = is_repeated(worker, n_entries, entry, stream);
    enum kvshm_status status = check_inert(worker, n_entries, n_tokens, length);
    if (!status)
        status = finish_inert(worker, timeout_ms);
    if (status || repeats)
        return kvs_worker_explain(worker, status);

    struct kvs_upload upload = {
        .ring_entry = kvs_link_ring_entry(&worker->link, kvs_worker_cursor(worker)->taken + 1)};
    worker->inert.ring_entry = upload.ring_entry;
    kvs_views_pack_inert(&worker->views, &worker->device, entry, n_entries, &upload);
    status = submit(worker, &upload, stream);
    worker->inert.is_pending = status != KVSHM_INVALID; /* other failures may have queued a copy */
    worker->inert.n_entries = status ? UINT32_MAX : n_entries;
    worker->inert.entry = entry;
    worker->inert.stream = stream;
    return kvs_worker_explain(worker, status ? status : finish_inert(worker, timeout_ms));
}

enum kvshm_status kvshm_worker_download(struct kvshm_worker *worker, void *to, const void *from,
                                        size_t bytes, uint32_t timeout_ms)
{
    if (!worker || !to || !from)
        return KVS_FAIL_NULL("worker, to or from");
    if (!kvs_views_contain(&worker->views, from, bytes))
        return kvs_worker_explain(
            worker, KVS_FAIL(KVSHM_INVALID, "%zu bytes at %p are not in a view", bytes, from));
    if (!bytes)
        return KVSHM_OK;

    struct kvs_device_wait wait = kvs_device_wait_begin(timeout_ms);
    enum kvshm_status status;
    do
        status = kvs_device_download(&worker->device, to, from, bytes);
    while (status == KVSHM_WAIT && !(status = kvs_device_wait_pause(worker, &wait)));
    return kvs_worker_explain(worker, status);
}
