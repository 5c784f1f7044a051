/* SPDX-License-Identifier: Apache-2.0 */
/* Joining a group: attaching, reporting, and taking up the pool. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "shm/leftovers.h"
#include "shm/model.h"
#include "src/base/clock.h"
#include "src/base/job.h"
#include "workers/worker.h"

/* In the order that "auto" tries them. */
static const struct kvs_backend *const backends[] = {&kvs_backend_cuda, &kvs_backend_host};

/* A device that is there but fails is an error: falling back would hand a GPU host pointers. */
static enum kvshm_status open_device(struct kvshm_worker *worker,
                                     const struct kvshm_worker_opts *opts)
{
    const char *wanted = opts->device ? opts->device : kvs_backend_host.name;

    if (opts->cuda_context && strcmp(wanted, "auto") == 0)
        wanted = kvs_backend_cuda.name;
    for (size_t i = 0; i < KVS_COUNT(backends); i++) {
        if (strcmp(wanted, "auto") == 0 ? backends[i]->is_present()
                                        : strcmp(wanted, backends[i]->name) == 0) {
            worker->backend = backends[i];
            return backends[i]->open(opts, worker->local_rank, &worker->device);
        }
    }
    kvs_set_error("there is no device \"%.40s\"; choose from: auto", wanted);
    for (size_t i = 0; i < KVS_COUNT(backends); i++)
        kvs_set_error("%s %s", kvshm_last_error(), backends[i]->name);
    return KVSHM_INVALID;
}

static enum kvshm_status find_identity(const char *given_name, int given_rank,
                                       struct kvs_name *name, struct kvs_job *job)
{
    bool asks_rank = given_rank == KVSHM_RANK_FROM_ENV;

    if (given_rank < KVSHM_RANK_FROM_ENV)
        return KVS_FAIL(KVSHM_INVALID, "there is no rank %d", given_rank);
    if ((!given_name || asks_rank) && kvs_job_read(job))
        return KVSHM_INVALID;
    if (!asks_rank)
        job->rank = (uint32_t)given_rank;
    if (!asks_rank || job->local_rank == KVS_UNKNOWN)
        job->local_rank = job->rank;
    if ((!given_name && !*job->name) || job->rank == KVS_UNKNOWN)
        return KVS_FAIL(
            KVSHM_INVALID,
            "$%s is not set: start this program with `kvshm run`, torchrun, mpirun or srun",
            given_name || *job->name ? KVS_ENV_RANK : KVS_ENV_NAME);
    return kvs_name_choose(given_name ? given_name : job->name, name);
}

/* Before anything is allocated, so that it all comes from the GPU's node. */
static enum kvshm_status place(struct kvshm_worker *worker, const char *option, uint32_t *gpu_node)
{
    const struct kvs_gpu *gpu = worker->backend->gpu(worker->device);
    char address[KVS_PCI_BYTES] = "";
    enum kvshm_status status = kvs_placer_open(&worker->placer, option);

    worker->info.gpu = -1;
    if (!status && gpu)
        status = kvs_gpu_identify(gpu, &worker->info.gpu, address);
    *gpu_node = *address ? kvs_node_of_device(address) : KVSHM_NO_NODE;
    return status ? status : kvs_placer_bind_thread(&worker->placer, address);
}

static void announce_placement(struct kvshm_worker *worker, uint32_t gpu_node)
{
    struct kvs_rank *own = worker->own;
    cpu_set_t cpus;

    if (sched_getaffinity(0, sizeof(cpus), &cpus) == 0)
        kvs_cpus_format(&cpus, own->cpus, sizeof(own->cpus));
    memcpy(own->warning, worker->placer.warning, sizeof(own->warning));
    atomic_store(&own->gpu_node, gpu_node);
    worker->info.warning = worker->placer.warning;
}

/* There is no bell to sleep on before the objects exist, so this looks ever more rarely. */
static enum kvshm_status wait_for_group(struct kvshm_worker *worker, const struct kvs_name *name,
                                        const char *model_id, uint64_t deadline_ns)
{
    for (uint64_t pause_ns = KVS_MS / 2;; pause_ns = kvs_min64(2 * pause_ns, 20 * KVS_MS)) {
        enum kvshm_status status =
            kvs_segment_attach(&worker->segment, name, worker->info.rank, model_id);
        uint64_t now_ns = kvs_now_ns();

        if (status != KVSHM_WAIT)
            return status;
        if (now_ns >= deadline_ns)
            return KVSHM_TIMED_OUT;
        kvs_sleep_ns(kvs_min64(pause_ns, deadline_ns - now_ns));
    }
}

static void state_model(struct kvshm_worker *worker, const char *id)
{
    worker->model = (struct kvs_model){0};
    worker->model_id_bytes = (uint32_t)strlen(id);
    memcpy(worker->model.id, id, worker->model_id_bytes);
    kvs_model_write(&worker->own->model, &worker->model);
}

/* The device comes first, so that a failure there leaves the rank free for another attempt. */
static enum kvshm_status attach(struct kvshm_worker *worker, const struct kvs_name *name,
                                const struct kvshm_worker_opts *opts, uint32_t timeout_ms)
{
    enum kvshm_status status = kvs_batch_tables_open(&worker->batch_tables, opts->tables);
    uint32_t gpu_node;

    if (status || (status = open_device(worker, opts)))
        return status;
    status = place(worker, opts->numa, &gpu_node);
    if (!status)
        status = wait_for_group(worker, name, opts->model_id, kvs_deadline_ns(timeout_ms));
    if (status) {
        worker->backend->close(worker->device);
        return status;
    }

    worker->own = kvs_segment_rank(&worker->segment, 0);
    worker->info.name = worker->segment.name.text;
    worker->info.device = worker->backend->name;
    worker->info.n_ranks = worker->segment.params.n_ranks;
    worker->spin_ns = kvs_spin_ns(opts->spin_us, worker->info.n_ranks);
    worker->cuda_context = opts->cuda_context;
    kvs_rejoin_replace(worker);
    state_model(worker, opts->model_id ? opts->model_id : "");
    announce_placement(worker, gpu_node);
    atomic_store(&worker->own->pid, getpid());
    kvs_worker_set_phase(worker, KVS_PHASE_STARTING);
    kvs_rejoin(worker); /* its own thread may be the leader's, and wait for it next */
    return KVSHM_OK;
}

enum kvshm_status kvshm_worker_attach(const char *name, int rank,
                                      const struct kvshm_worker_opts *opts, uint32_t timeout_ms,
                                      struct kvshm_worker **worker)
{
    struct kvshm_worker_opts own;
    struct kvs_name group;
    struct kvs_job job;

    if (!worker)
        return KVS_FAIL_NULL("worker");
    *worker = NULL;

    enum kvshm_status status = kvs_opts_copy(&own, sizeof(own), opts, "kvshm_worker_opts");
    if (!status && own.model_id)
        status = kvs_model_check_id(own.model_id);
    if (!status)
        status = find_identity(name, rank, &group, &job);
    if (status)
        return KVS_FAIL(status, "cannot attach: %s", kvshm_last_error());

    struct kvshm_worker *made = calloc(1, sizeof(*made));
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "cannot attach: out of memory");
    made->info.rank = job.rank;
    made->local_rank = job.local_rank;
    status = attach(made, &group, &own, timeout_ms);
    if (status) {
        free(made);
        return KVS_FAIL(status, "cannot attach as rank %u of group \"%s\": %s", job.rank,
                        group.text, kvshm_last_error());
    }
    *worker = made;
    return KVSHM_OK;
}

void kvshm_worker_detach(struct kvshm_worker *worker)
{
    if (!worker)
        return;

    const struct kvs_name name = worker->segment.name;
    kvs_comm_close(worker);
    kvs_worker_set_phase(worker, KVS_PHASE_DETACHED);
    kvs_segment_close(&worker->segment);
    kvs_leftovers_erase(name.text);
    if (worker->held)
        kvshm_arrays_release(worker->held);
    else
        worker->backend->close(worker->device);
    kvs_packer_close(&worker->packer);
    kvs_batch_tables_close(&worker->batch_tables);
    free(worker->rows);
    free(worker->transfers.buffers);
    free(worker->mail.buffer);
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
        state_model(worker, model_id);
    return kvs_worker_explain(worker, status);
}

static void report(struct kvshm_worker *worker, uint32_t capacity_blocks)
{
    worker->capacity = capacity_blocks;
    kvs_worker_set_phase(worker, KVS_PHASE_IDLE);
    atomic_store_explicit(&worker->own->capacity, capacity_blocks, memory_order_release);
    kvs_wakeup_signal(&worker->own->leader_wakeup);
    kvs_rejoin(worker);
}

enum kvshm_status kvshm_worker_report(struct kvshm_worker *worker, uint32_t capacity_blocks)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    if (worker->capacity)
        return kvs_worker_explain(
            worker, KVS_FAIL(KVSHM_INVALID, "it has reported, or waited for the pool, already"));

    /* No room at all is a report too. One block is as useless, and does not read as silence. */
    report(worker, kvs_max(capacity_blocks, 1));
    return KVSHM_OK;
}

static enum kvshm_status allocate_rows(struct kvshm_worker *worker)
{
    uint32_t n_rows = worker->segment.shape.pool.max_seqs;

    if (!worker->rows && !(worker->rows = calloc(2 * (size_t)n_rows, sizeof(*worker->rows))))
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for %u rows", n_rows);
    worker->abandoned = worker->rows + n_rows;
    for (uint32_t row = 0; row < n_rows; row++)
        worker->rows[row].row = KVSHM_NO_ROW;
    return KVSHM_OK;
}

enum kvshm_status kvs_worker_join_pool(struct kvshm_worker *worker, uint64_t deadline_ns)
{
    if (worker->has_pool)
        return KVSHM_OK;
    if (!worker->capacity)
        report(worker, KVS_UNLIMITED);

    enum kvshm_status status =
        kvs_worker_wait(worker, KVS_NEWS_POOL | KVS_NEWS_MESSAGE, deadline_ns);
    if (!status && !kvs_worker_news(worker, KVS_NEWS_POOL))
        status = KVS_FAIL(KVSHM_MESSAGE, "a message has come before the pool");
    if (!status)
        status = kvs_segment_map_ring(&worker->segment);
    if (!status && worker->capacity < worker->segment.shape.pool.n_blocks)
        status = KVS_FAIL(KVSHM_NEVER_FITS, "it has room for %u blocks, not for a pool of %u",
                          worker->capacity, worker->segment.shape.pool.n_blocks);
    if (!status)
        status = allocate_rows(worker);
    if (!status)
        status = kvs_upload_allocate(worker);
    worker->has_pool = !status;
    return status;
}

enum kvshm_status kvshm_worker_wait_pool(struct kvshm_worker *worker, uint32_t timeout_ms,
                                         const struct kvshm_pool_info **pool)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");

    enum kvshm_status status = kvs_worker_join_pool(worker, kvs_deadline_ns(timeout_ms));
    if (!status && pool)
        *pool = &worker->segment.shape.pool;
    return kvs_worker_explain(worker, status);
}
