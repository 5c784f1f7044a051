/* SPDX-License-Identifier: Apache-2.0 */
/* Becoming a rank of a worker group, saying what the rank is doing, and leaving. */
#include <stdlib.h>

#include "shm/model.h"
#include "src/base/clock.h"
#include "src/base/job.h"
#include "src/base/opts.h"
#include "workers/rejoin.h"
#include "workers/transfer.h"

/* Take the worker group's name and the rank from the arguments, or else from the environment. */
static enum kvshm_status find_identity(const char *given_name, int given_rank,
                                       struct kvs_name *name, uint32_t *rank, struct kvs_job *job)
{
    bool asks_rank = given_rank == KVSHM_RANK_FROM_ENV;

    if (given_rank < KVSHM_RANK_FROM_ENV)
        return KVS_FAIL(KVSHM_INVALID, "there is no rank %d", given_rank);
    if (kvs_job_read(job)) {
        if (!given_name || asks_rank)
            return KVSHM_INVALID;
        job->local_rank = KVS_UNKNOWN; /* this caller can do without a launcher */
    }
    *rank = asks_rank ? job->rank : (uint32_t)given_rank;
    if ((!given_name && !*job->name) || *rank == KVS_UNKNOWN)
        return KVS_FAIL(
            KVSHM_INVALID,
            "$%s is not set: start this program with `kvshm run`, torchrun, mpirun or srun",
            given_name || *job->name ? KVS_ENV_RANK : KVS_ENV_NAME);
    return kvs_name_choose(given_name ? given_name : job->name, name);
}

static enum kvshm_status count_ranks(const struct kvs_name *name, uint64_t deadline_ns,
                                     uint32_t *n_ranks)
{
    for (;; kvs_sleep_ns(KVS_MS)) {
        struct kvs_segment segment = {.name = *name, .fd = -1, .sync_fd = -1};
        enum kvshm_status status = kvs_segment_open_live(&segment);

        *n_ranks = segment.params.n_ranks;
        kvs_segment_close(&segment);
        if (status != KVSHM_WAIT)
            return status;
        if (kvs_now_ns() >= deadline_ns)
            return KVSHM_TIMED_OUT;
    }
}

/*
 * The number that chooses the GPU of a rank that the engine has numbered itself. With a process for
 * each GPU it is the launcher's local rank. Otherwise one launched process may stand for several
 * ranks, so a group takes a run of GPUs: the run that has the local rank in it.
 */
static enum kvshm_status find_local_rank(const struct kvs_name *name, uint32_t rank,
                                         const struct kvs_job *job, uint64_t deadline_ns,
                                         uint32_t *local_rank)
{
    uint32_t n_ranks;

    *local_rank = job->local_rank == KVS_UNKNOWN ? rank : job->local_rank;
    if (rank == *local_rank || rank == job->rank)
        return KVSHM_OK;

    enum kvshm_status status = count_ranks(name, deadline_ns, &n_ranks);
    if (!status && job->n_gpu_processes < n_ranks)
        *local_rank = *local_rank / n_ranks * n_ranks + rank;
    return status;
}

/* The device is opened first, so that a failure there leaves the rank free for another attempt. */
static enum kvshm_status attach(struct kvshm_worker *worker, const struct kvs_name *name,
                                uint32_t rank, const struct kvs_job *job,
                                const struct kvshm_worker_opts *opts, uint64_t deadline_ns)
{
    struct kvs_device *device = &worker->device;
    struct kvs_link *link = &worker->link;
    uint32_t local_rank;
    enum kvshm_status status = kvs_views_open(&worker->views, opts->tables);

    if (status || (status = find_local_rank(name, rank, job, deadline_ns, &local_rank)) ||
        (status = kvs_device_open(device, opts, local_rank)))
        return status;
    status = kvs_link_attach(link, name, rank, opts->model_id, deadline_ns);
    if (status) {
        kvs_device_close(device);
        return status;
    }

    worker->info = (struct kvshm_worker_info){
        .name = link->segment.name.text,
        .device = device->backend->name,
        .rank = rank,
        .n_ranks = kvs_link_params(link)->n_ranks,
        .warning = device->placer.warning,
        .gpu = device->ordinal,
        .stage = link->stage.number,
        .n_stages = kvs_link_params(link)->n_stages,
        .stage_rank = rank - link->stage.first_rank,
        .stage_ranks = kvs_stage_ranks(link->stage),
    };
    worker->spin_ns = kvs_spin_ns(opts->spin_us, worker->info.n_ranks);
    kvs_comm_init(&worker->comm, &link->segment, rank, kvs_worker_cursor(worker));

    kvs_alarm_init(&worker->alarm);
    kvs_membership_begin(&worker->membership, link);
    kvs_link_set_model(link, opts->model_id ? opts->model_id : "");
    kvs_link_announce(link, device->node, &device->placer);
    /* Join now: this thread may also run the leader, and wait for this rank in its next call. */
    kvs_rejoin(worker);
    return KVSHM_OK;
}

enum kvshm_status kvshm_worker_attach(const char *name, int rank,
                                      const struct kvshm_worker_opts *opts, uint32_t timeout_ms,
                                      struct kvshm_worker **worker)
{
    struct kvshm_worker_opts full_opts;
    struct kvs_name group_name;
    struct kvs_job job;
    uint32_t own_rank;

    if (!worker)
        return KVS_FAIL_NULL("worker");
    *worker = NULL;

    enum kvshm_status status =
        kvs_opts_copy(&full_opts, sizeof(full_opts), opts, "kvshm_worker_opts");
    if (!status && full_opts.model_id)
        status = kvs_model_check_id(full_opts.model_id);
    if (!status)
        status = find_identity(name, rank, &group_name, &own_rank, &job);
    if (status)
        return KVS_FAIL(status, "cannot attach: %s", kvshm_last_error());

    struct kvshm_worker *made = calloc(1, sizeof(*made));
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "cannot attach: out of memory");
    status = attach(made, &group_name, own_rank, &job, &full_opts, kvs_deadline_ns(timeout_ms));
    if (status) {
        free(made);
        return KVS_FAIL(status, "cannot attach as rank %u of group \"%s\": %s", own_rank,
                        group_name.text, kvshm_last_error());
    }
    *worker = made;
    return KVSHM_OK;
}

void kvshm_worker_detach(struct kvshm_worker *worker)
{
    if (!worker)
        return;
    kvs_comm_close(&worker->comm); /* it uses both the link's segment and the device's GPU */
    kvs_alarm_close(&worker->alarm);
    kvs_link_detach(&worker->link);
    kvs_worker_close_offloads(worker);
    kvs_device_close(&worker->device);
    kvs_views_close(&worker->views);
    kvs_step_reader_close(&worker->steps);
    kvs_inbox_close(&worker->inbox);
    free(worker);
}

const struct kvshm_worker_info *kvshm_worker_get(const struct kvshm_worker *worker)
{
    return worker ? &worker->info : NULL;
}

enum kvshm_status kvshm_worker_set_model(struct kvshm_worker *worker, const char *model_id)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");

    enum kvshm_status status = kvs_model_check_id(model_id);
    if (!status)
        kvs_link_set_model(&worker->link, model_id);
    return kvs_worker_explain(worker, status);
}

enum kvshm_status kvshm_worker_declare(struct kvshm_worker *worker, const char *phase,
                                       uint32_t limit_ms)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    return kvs_worker_explain(worker, kvs_link_declare(&worker->link, phase, limit_ms));
}
