/* SPDX-License-Identifier: Apache-2.0 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "shm/health.h"
#include "shm/liveness.h"
#include "src/base/clock.h"
#include "workers/worker.h"

enum {
    FINALIZE_MS = 2000,
    DRAIN_MS = 100
};

#define P2P_HINT "; if the GPUs' peer access is at fault, set NCCL_P2P_DISABLE=1"

static const struct kvs_rank *peer(const struct kvs_comm *comm, uint32_t r)
{
    return kvs_segment_rank(comm->peers, r);
}

static enum kvshm_status find_gpu(struct kvshm_worker *worker)
{
    struct kvs_comm *comm = &worker->comm;
    enum kvshm_status status = KVSHM_OK;

    if (!comm->gpu && !(comm->gpu = worker->backend->gpu(worker->device)) &&
        !(status = kvs_gpu_open(&comm->own_gpu, worker->cuda_context, worker->local_rank)))
        comm->gpu = &comm->own_gpu;
    return status;
}

static enum kvshm_status map_peers(struct kvshm_worker *worker)
{
    struct kvs_segment *peers = malloc(sizeof(*peers));

    if (!peers)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    *peers = worker->segment;

    enum kvshm_status status = kvs_segment_map_peers(peers);
    if (status)
        free(peers);
    else
        worker->comm.peers = peers;
    return status;
}

/* May be repeated after a failure. */
static enum kvshm_status prepare(struct kvshm_worker *worker)
{
    struct kvs_comm *comm = &worker->comm;
    enum kvshm_status status = find_gpu(worker);

    if (!status)
        status = kvs_nccl_load(&comm->nccl);
    if (!status && !comm->peers)
        status = map_peers(worker);
    if (status || (status = kvs_gpu_enter(comm->gpu)))
        return status;
    if (!comm->stream)
        status = CU(comm->gpu, StreamCreate, &comm->stream, KVS_CU_STREAM_NON_BLOCKING);
    if (!status && !comm->word)
        status = CU(comm->gpu, MemAlloc, &comm->word, sizeof(uint64_t));
    if (!status && !comm->pinned_words)
        status = CU(comm->gpu, MemHostAlloc, (void **)&comm->pinned_words, 2 * sizeof(uint64_t), 0);
    return kvs_gpu_leave(comm->gpu, status);
}

static void wish(struct kvshm_worker *worker)
{
    struct kvs_comm *comm = &worker->comm;

    comm->state = KVS_COMM_MEETING;
    comm->round = kvs_max(comm->round, atomic_load(&peer(comm, 0)->comm_round) + 1);
    atomic_store(&worker->own->comm_wish, comm->round);
}

static void abort_handle(struct kvs_comm *comm)
{
    if (comm->handle)
        kvs_nccl_abort(&comm->nccl, comm->gpu, comm->handle);
    comm->handle = NULL;
}

/* The message is the reason. The others hear first, for the abort may have to wait for theirs. */
static void give_up(struct kvshm_worker *worker)
{
    struct kvs_comm *comm = &worker->comm;

    snprintf(comm->reason, sizeof(comm->reason), "%s", kvshm_last_error());
    comm->spoiled = worker->taken;
    wish(worker);
    abort_handle(comm);
}

/*
 * These three set the message if they find one. A rank that left may have done its part of a
 * collective first, but not of a round.
 */
static bool finds_loss(const struct kvshm_worker *worker)
{
    const struct kvs_comm *comm = &worker->comm;

    for (uint32_t r = 0; r < worker->info.n_ranks; r++) {
        const struct kvs_rank *rank = peer(comm, r);
        uint32_t phase = atomic_load(&rank->phase);

        if (phase == KVS_PHASE_ABSENT || kvs_liveness_is_held(comm->peers->sync_fd, r) ||
            (phase == KVS_PHASE_DETACHED && atomic_load(&rank->comm_wish) == comm->round &&
             atomic_load(&rank->done) >= worker->taken && comm->state != KVS_COMM_MEETING))
            continue;
        kvs_health_report_dead(comm->peers, r);
        return true;
    }
    return false;
}

static bool finds_absentee(const struct kvshm_worker *worker)
{
    const struct kvs_segment *peers = worker->comm.peers;

    for (uint32_t r = 0; worker->done < worker->taken && r < worker->info.n_ranks; r++) {
        const struct kvs_rank *rank = kvs_segment_rank(peers, r);
        uint64_t failed_step = atomic_load(&rank->failed_step);

        if (kvs_recovery_is_replacement(peers->header, rank, r)) {
            kvs_health_report_dead(peers, r);
            return true;
        }
        if (failed_step > worker->done) {
            kvs_set_error("failed step %" PRIu64, failed_step);
            kvs_health_blame(peers, r);
            return true;
        }
    }
    return false;
}

/* It makes no system call until it finds one, and names the wish's cause if it can. */
static bool finds_later_wish(const struct kvshm_worker *worker)
{
    for (uint32_t r = 0; r < worker->info.n_ranks; r++) {
        if (atomic_load(&peer(&worker->comm, r)->comm_wish) <= worker->comm.round)
            continue;
        if (!finds_absentee(worker)) {
            kvs_set_error("wants a new communicator");
            kvs_health_blame(worker->comm.peers, r);
        }
        return true;
    }
    return false;
}

static uint32_t first_unwilling(const struct kvshm_worker *worker)
{
    uint32_t r = 0;

    while (r < worker->info.n_ranks &&
           atomic_load(&peer(&worker->comm, r)->comm_wish) == worker->comm.round)
        r++;
    return r;
}

static enum kvshm_status check_refusals(const struct kvshm_worker *worker)
{
    const struct kvs_comm *comm = &worker->comm;

    for (uint32_t r = 0; r < worker->info.n_ranks; r++) {
        uint32_t failure = atomic_load(&peer(comm, r)->comm_failure);

        if (failure) {
            kvs_set_error("has failed to make its own");
            kvs_health_blame(comm->peers, r);
            return failure == KVSHM_INVALID ? KVSHM_INVALID : KVSHM_DEVICE;
        }
    }
    return KVSHM_OK;
}

/* Rank 0 makes no other id before we wish for it, so this one holds still while we copy it. */
static enum kvshm_status meet(struct kvshm_worker *worker)
{
    struct kvs_comm *comm = &worker->comm;
    struct kvs_nccl_id id;

    if (worker->info.rank == 0 && first_unwilling(worker) == worker->info.n_ranks) {
        enum kvshm_status status =
            kvs_nccl_check(&comm->nccl, "ncclGetUniqueId", comm->nccl.GetUniqueId(&id));

        if (status)
            return status;
        memcpy(worker->own->comm_id, &id, sizeof(id));
        atomic_store(&worker->own->comm_round, comm->round);
    }
    if (atomic_load(&peer(comm, 0)->comm_round) != comm->round)
        return KVSHM_WAIT;

    memcpy(&id, peer(comm, 0)->comm_id, sizeof(id));
    comm->state = KVS_COMM_INITIALISING;
    comm->since_ns = kvs_now_ns();
    return kvs_nccl_init(&comm->nccl, &comm->handle, worker->info.n_ranks, &id, worker->info.rank);
}

/* Both in the GPU's context. */
static enum kvshm_status start_sum(struct kvs_comm *comm, uint64_t value)
{
    void *word = kvs_gpu_pointer(comm->word);

    comm->pinned_words[0] = value;
    comm->fetches_sum = false;

    enum kvshm_status status =
        CU(comm->gpu, MemcpyHtoDAsync, comm->word, comm->pinned_words, sizeof(value), comm->stream);
    if (!status)
        status = kvs_nccl_check(&comm->nccl, "ncclAllReduce",
                                comm->nccl.AllReduce(word, word, 1, KVS_NCCL_UINT64, KVS_NCCL_SUM,
                                                     comm->handle, comm->stream));
    return status == KVSHM_WAIT ? KVSHM_OK : status;
}

/* A call that is in progress has yet to queue its kernel, so the stream says nothing until then. */
static enum kvshm_status poll_sum(struct kvs_comm *comm, uint64_t *sum)
{
    enum kvshm_status status = kvs_nccl_poll(&comm->nccl, comm->handle);

    if (!status && !comm->fetches_sum) {
        status = CU(comm->gpu, MemcpyAsync, (uintptr_t)&comm->pinned_words[1], comm->word,
                    sizeof(*sum), comm->stream);
        comm->fetches_sum = true;
    }
    if (!status && !(status = kvs_gpu_poll_stream(comm->gpu, comm->stream)))
        *sum = comm->pinned_words[1];
    return status;
}

/* Each rank adds a value of its own that fills all 64 bits. */
static enum kvshm_status advance(struct kvshm_worker *worker)
{
    const uint64_t unit = UINT64_C(0x9e3779b97f4a7c15) * worker->comm.round;
    uint64_t n = worker->info.n_ranks;
    struct kvs_comm *comm = &worker->comm;
    enum kvshm_status status = check_refusals(worker);
    uint64_t sum = 0;

    if (!status && comm->state == KVS_COMM_MEETING)
        status = meet(worker);

    if (!status && comm->state == KVS_COMM_INITIALISING &&
        !(status = kvs_nccl_poll(&comm->nccl, comm->handle))) {
        comm->state = KVS_COMM_VERIFYING;
        status = start_sum(comm, unit * (worker->info.rank + 1));
    }
    if (!status)
        status = poll_sum(comm, &sum);
    if (!status && sum != unit * (n * (n + 1) / 2))
        return KVS_FAIL(KVSHM_DEVICE, "the first all-reduce gave a wrong sum" P2P_HINT);
    if (!status)
        comm->state = KVS_COMM_READY;
    comm->has_worked |= !status;
    return status;
}

static enum kvshm_status fail_late(const struct kvshm_worker *worker, enum kvshm_status status)
{
    const struct kvs_comm *comm = &worker->comm;
    double seconds = (double)(kvs_now_ns() - comm->since_ns) / KVS_S;
    uint32_t r = first_unwilling(worker);

    if (comm->state == KVS_COMM_VERIFYING)
        return KVS_FAIL(status, "the first all-reduce has not returned after %.1f s" P2P_HINT,
                        seconds);
    if (comm->state == KVS_COMM_INITIALISING)
        return KVS_FAIL(
            status, "NCCL is still initialising after %.1f s; NCCL_DEBUG=INFO says more", seconds);
    kvs_set_error("has not joined the communicator");
    kvs_health_blame(comm->peers, r < worker->info.n_ranks ? r : 0);
    return status;
}

enum kvshm_status kvs_comm_tend(struct kvshm_worker *worker)
{
    struct kvs_comm *comm = &worker->comm;

    if (comm->state == KVS_COMM_OFF)
        return KVSHM_OK;
    if (finds_later_wish(worker) ||
        (comm->state != KVS_COMM_MEETING && comm->state != KVS_COMM_READY && finds_loss(worker)))
        give_up(worker);
    if (comm->state == KVS_COMM_READY || worker->done < worker->taken ||
        (comm->state == KVS_COMM_MEETING && finds_loss(worker)))
        return KVSHM_OK;

    enum kvshm_status status = kvs_gpu_enter(comm->gpu);
    if (!status)
        status = kvs_gpu_leave(comm->gpu, advance(worker));
    if (status == KVSHM_WAIT && comm->state != KVS_COMM_MEETING &&
        kvs_now_ns() - comm->since_ns >= worker->segment.params.stall_ms * KVS_MS)
        status = fail_late(worker, KVSHM_DEVICE);
    if (!status || status == KVSHM_WAIT)
        return KVSHM_OK;

    char failure[sizeof(comm->reason)];
    snprintf(failure, sizeof(failure), "%s", kvshm_last_error());
    /* A peer's end can show as an error of NCCL's. That is no failure of ours, so try again. */
    bool is_theirs = finds_loss(worker);
    if (!is_theirs && !comm->has_worked) /* before the wish, which would start another round */
        atomic_store(&worker->own->comm_failure, status);
    give_up(worker);
    return is_theirs ? KVSHM_OK : KVS_FAIL(status, "cannot make a communicator: %s", failure);
}

bool kvs_comm_is_coming(const struct kvshm_worker *worker)
{
    const struct kvs_comm *comm = &worker->comm;

    return comm->state != KVS_COMM_OFF && comm->state != KVS_COMM_READY &&
           worker->done == worker->taken &&
           atomic_load(&worker->segment.header->aborted) <= worker->taken &&
           kvs_health_first_dead(comm->peers, true) == worker->info.n_ranks;
}

void kvs_comm_watch(struct kvshm_worker *worker)
{
    struct kvs_comm *comm = &worker->comm;

    if (comm->state == KVS_COMM_READY &&
        (finds_loss(worker) || finds_absentee(worker) || finds_later_wish(worker) ||
         kvs_nccl_has_failed(kvs_nccl_poll(&comm->nccl, comm->handle)) ||
         kvs_worker_check_leader(worker)))
        give_up(worker);
}

void kvs_comm_fail(struct kvshm_worker *worker)
{
    if (worker->comm.state == KVS_COMM_READY) {
        kvs_set_error("it failed step %" PRIu64, worker->done + 1);
        give_up(worker);
    }
}

enum kvshm_status kvs_comm_settle(struct kvshm_worker *worker)
{
    const struct kvs_comm *comm = &worker->comm;
    enum kvshm_status status = KVSHM_OK;

    if (comm->state != KVS_COMM_READY)
        return KVSHM_OK;
    for (struct kvs_device_wait device_wait =
             kvs_device_wait_begin(worker->segment.params.stall_ms);
         !status && comm->state == KVS_COMM_READY &&
         kvs_nccl_poll(&comm->nccl, comm->handle) == KVSHM_WAIT;)
        status = kvs_device_wait_pause(worker, &device_wait);
    return status;
}

static enum kvshm_status fail_aborted(const struct kvs_comm *comm)
{
    return KVS_FAIL(KVSHM_PEER_DEAD, "its communicator was aborted: %s", comm->reason);
}

enum kvshm_status kvs_comm_check_step(const struct kvs_comm *comm, uint64_t step)
{
    return step <= comm->spoiled ? fail_aborted(comm) : KVSHM_OK;
}

static enum kvshm_status connect_ranks(struct kvshm_worker *worker, uint32_t timeout_ms)
{
    struct kvs_comm *comm = &worker->comm;
    struct kvs_device_wait device_wait = kvs_device_wait_begin(timeout_ms);
    enum kvshm_status status;

    if (comm->state == KVS_COMM_OFF) {
        if ((status = prepare(worker)))
            return status;
        atomic_store(&worker->own->comm_failure, 0);
        wish(worker);
    }
    if (comm->state == KVS_COMM_READY && finds_absentee(worker))
        give_up(worker);
    while (!(status = kvs_comm_tend(worker)) && comm->state != KVS_COMM_READY) {
        if (worker->done < worker->taken)
            return fail_aborted(comm);
        if (!worker->segment.params.recovery_ms && finds_loss(worker))
            return KVSHM_PEER_DEAD;
        kvs_rejoin(worker);
        if ((status = kvs_device_wait_pause(worker, &device_wait)))
            return status == KVSHM_TIMED_OUT ? fail_late(worker, status) : status;
    }
    return status;
}

enum kvshm_status kvshm_worker_comm(struct kvshm_worker *worker, uint32_t timeout_ms, void **comm)
{
    if (!worker || !comm)
        return KVS_FAIL_NULL("worker or comm");

    bool is_first = worker->comm.state == KVS_COMM_OFF;
    if (is_first && worker->done < worker->taken)
        return kvs_worker_explain(
            worker, KVS_FAIL(KVSHM_INVALID, "it cannot make a communicator in mid-step"));

    enum kvshm_status status = connect_ranks(worker, timeout_ms);
    if (!worker->comm.has_worked && (status == KVSHM_DEVICE || status == KVSHM_INVALID)) {
        worker->comm.state = KVS_COMM_OFF; /* the engine may go on without */
        atomic_store(&worker->own->comm_failure, status);
    }
    *comm = status ? NULL : worker->comm.handle;
    return kvs_worker_explain(worker, status);
}

/* What ran under an abort has run dry too, but has left garbage. */
static enum kvshm_status wait_for(struct kvshm_worker *worker, void *stream, uint64_t *sum,
                                  uint32_t timeout_ms)
{
    struct kvs_comm *comm = &worker->comm;
    struct kvs_device_wait device_wait = kvs_device_wait_begin(timeout_ms);
    bool had_comm = comm->state == KVS_COMM_READY;
    enum kvshm_status status;

    do {
        if (had_comm && comm->state != KVS_COMM_READY)
            return fail_aborted(comm);
        status = had_comm ? kvs_nccl_poll(&comm->nccl, comm->handle) : KVSHM_OK;
        if (kvs_nccl_has_failed(status)) {
            give_up(worker);
            return fail_aborted(comm);
        }
        if (!status)
            status = sum ? poll_sum(comm, sum) : kvs_gpu_poll_stream(comm->gpu, stream);
    } while (status == KVSHM_WAIT && !(status = kvs_device_wait_pause(worker, &device_wait)));
    if (had_comm && comm->state != KVS_COMM_READY)
        return fail_aborted(comm);
    return status || worker->done == worker->taken ? status
                                                   : kvs_comm_check_step(comm, worker->taken);
}

enum kvshm_status kvshm_worker_wait_stream(struct kvshm_worker *worker, void *stream,
                                           uint32_t timeout_ms)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");

    enum kvshm_status status = find_gpu(worker);
    return kvs_worker_explain(worker, status ? status : wait_for(worker, stream, NULL, timeout_ms));
}

enum kvshm_status kvshm_worker_sum(struct kvshm_worker *worker, uint64_t *value,
                                   uint32_t timeout_ms)
{
    void *handle;

    if (!worker || !value)
        return KVS_FAIL_NULL("worker or value");

    struct kvs_comm *comm = &worker->comm;
    enum kvshm_status status = kvshm_worker_comm(worker, timeout_ms, &handle);
    if (status)
        return status;
    if ((status = kvs_gpu_enter(comm->gpu)))
        return kvs_worker_explain(worker, status);
    status = start_sum(comm, *value);
    if (!status)
        status = wait_for(worker, NULL, value, timeout_ms);
    if (status && comm->state == KVS_COMM_READY) { /* the ranks are out of step now */
        give_up(worker);
        status = fail_aborted(comm);
    }
    return kvs_worker_explain(worker, kvs_gpu_leave(comm->gpu, status));
}

/* Returns false if it has to be aborted, as finalising waits for the collectives in flight. */
static bool finalise(struct kvshm_worker *worker)
{
    struct kvs_comm *comm = &worker->comm;
    uint64_t deadline_ns = kvs_deadline_ns(FINALIZE_MS);

    if (comm->state != KVS_COMM_READY || worker->done < worker->taken || finds_loss(worker))
        return false;

    enum kvshm_status status =
        kvs_nccl_check(&comm->nccl, "ncclCommFinalize", comm->nccl.CommFinalize(comm->handle));
    while (status == KVSHM_WAIT && kvs_now_ns() < deadline_ns) {
        kvs_sleep_ns(KVS_MS);
        status = kvs_nccl_poll(&comm->nccl, comm->handle);
    }
    return !status && comm->nccl.CommDestroy(comm->handle) == 0;
}

/* An aborted sum's copies may still be queued. */
static bool runs_dry(const struct kvs_comm *comm)
{
    for (int i = 0; i < DRAIN_MS; i++, kvs_sleep_ns(KVS_MS))
        if (!comm->stream || comm->gpu->driver.StreamQuery(comm->stream) != KVS_CU_NOT_READY)
            return true;
    return false;
}

/* Freeing waits for the whole device, so after an unfinished step that is left to the exit. */
void kvs_comm_close(struct kvshm_worker *worker)
{
    struct kvs_comm *comm = &worker->comm;
    const struct kvs_gpu *gpu = comm->gpu;

    if (gpu && gpu->driver.CtxPushCurrent(gpu->context) == 0) {
        if (comm->handle && !finalise(worker)) {
            atomic_store(&worker->own->comm_wish, comm->round + 1);
            abort_handle(comm);
        }

        bool is_idle = worker->done == worker->taken && runs_dry(comm);
        if (comm->word && is_idle)
            gpu->driver.MemFree(comm->word);
        if (comm->pinned_words && is_idle)
            gpu->driver.MemFreeHost(comm->pinned_words);
        if (comm->stream)
            gpu->driver.StreamDestroy(comm->stream);
        kvs_gpu_leave(gpu, KVSHM_OK);
    }
    kvs_gpu_close(&comm->own_gpu);
    if (comm->peers)
        kvs_object_unmap(&comm->peers->sync);
    free(comm->peers);
}
