/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/nccl/comm.h"

#include <stdio.h>

#include "src/base/clock.h"
#include "src/base/error.h"

enum {
    FINALIZE_MS = 2000
};

#define P2P_HINT "; if the GPUs' peer access is at fault, set NCCL_P2P_DISABLE=1"

static const struct kvs_params *params(const struct kvs_comm *comm)
{
    return &comm->rendezvous.segment->params;
}

static bool find_dead_rank(const struct kvs_comm *comm)
{
    return kvs_rendezvous_find_dead(&comm->rendezvous, comm->cursor,
                                    comm->state != KVS_COMM_MEETING);
}

void kvs_comm_init(struct kvs_comm *comm, struct kvs_segment *segment, uint32_t rank,
                   const struct kvs_step_cursor *cursor)
{
    *comm = (struct kvs_comm){.cursor = cursor,
                              .rendezvous = {.segment = segment,
                                             .rank = rank,
                                             .stage = kvs_stage_of(&segment->params, rank)}};
}

static void begin_round(struct kvs_comm *comm)
{
    comm->state = KVS_COMM_MEETING;
    kvs_rendezvous_request(&comm->rendezvous);
}

static void abort_handle(struct kvs_comm *comm)
{
    if (comm->handle)
        kvs_nccl_abort(&comm->nccl, comm->gpu, comm->handle);
    comm->handle = NULL;
}

/* kvshm_last_error() is the reason. The peers are told first: our abort may wait for theirs. */
static void start_over(struct kvs_comm *comm)
{
    snprintf(comm->abort_reason, sizeof(comm->abort_reason), "%s", kvshm_last_error());
    comm->aborted_step = comm->cursor->taken;
    begin_round(comm);
    abort_handle(comm);
}

static enum kvshm_status prepare_gpu(struct kvs_comm *comm)
{
    enum kvshm_status status = kvs_gpu_enter(comm->gpu);

    if (status)
        return status;
    status = kvs_nccl_check_context(comm->gpu);
    return kvs_gpu_leave(comm->gpu, status ? status : kvs_sum_open(&comm->sum, comm->gpu));
}

static enum kvshm_status turn_on(struct kvs_comm *comm, const struct kvs_gpu *gpu)
{
    enum kvshm_status status = kvs_nccl_load(&comm->nccl);

    comm->gpu = gpu;
    if (!status)
        status = kvs_rendezvous_map(&comm->rendezvous);
    if (!status)
        status = prepare_gpu(comm);
    if (status)
        return status;
    kvs_rendezvous_set_failure(&comm->rendezvous, KVSHM_OK);
    begin_round(comm);
    return KVSHM_OK;
}

enum kvshm_status kvs_comm_request(struct kvs_comm *comm, const struct kvs_gpu *gpu)
{
    if (kvs_comm_is_off(comm))
        return turn_on(comm, gpu);
    if (kvs_comm_is_ready(comm) && kvs_rendezvous_find_dropout(&comm->rendezvous, comm->cursor))
        start_over(comm);
    return KVSHM_OK;
}

/* The next three each leave one state. They return KVSHM_WAIT while there is more to wait for. */
static enum kvshm_status meet(struct kvs_comm *comm)
{
    struct kvs_rendezvous *rendezvous = &comm->rendezvous;
    struct kvs_nccl_id id;

    if (kvs_rendezvous_needs_id(rendezvous)) {
        enum kvshm_status status =
            kvs_nccl_check(&comm->nccl, "ncclGetUniqueId", comm->nccl.GetUniqueId(&id));

        if (status)
            return status;
        kvs_rendezvous_publish_id(rendezvous, &id);
    }
    if (!kvs_rendezvous_get_id(rendezvous, &id))
        return KVSHM_WAIT;

    comm->state = KVS_COMM_INITIALISING;
    comm->init_ns = kvs_now_ns();
    return kvs_nccl_init(&comm->nccl, &comm->handle, kvs_stage_ranks(rendezvous->stage), &id,
                         kvs_rendezvous_rank(rendezvous));
}

/* Rank r adds r + 1 times this to the first sum. It fills 64 bits, and differs in each round. */
static uint64_t check_unit(const struct kvs_comm *comm)
{
    return UINT64_C(0x9e3779b97f4a7c15) * comm->rendezvous.round;
}

static enum kvshm_status initialise(struct kvs_comm *comm)
{
    enum kvshm_status status = kvs_nccl_poll(&comm->nccl, comm->handle);

    if (status)
        return status;
    comm->state = KVS_COMM_VERIFYING;
    return kvs_comm_start_sum(comm,
                              check_unit(comm) * (kvs_rendezvous_rank(&comm->rendezvous) + 1));
}

static enum kvshm_status verify(struct kvs_comm *comm)
{
    uint64_t n_ranks = kvs_stage_ranks(comm->rendezvous.stage);
    uint64_t sum = 0;
    enum kvshm_status status = kvs_comm_poll_sum(comm, &sum);

    if (status)
        return status;
    if (sum != check_unit(comm) * (n_ranks * (n_ranks + 1) / 2))
        return KVS_FAIL(KVSHM_DEVICE, "the first all-reduce gave a wrong sum" P2P_HINT);
    comm->state = KVS_COMM_READY;
    comm->was_ever_ready = true;
    return KVSHM_OK;
}

static enum kvshm_status run_round(struct kvs_comm *comm)
{
    enum kvshm_status status = kvs_gpu_enter(comm->gpu);

    if (status)
        return status;
    status = kvs_rendezvous_check_failures(&comm->rendezvous);
    if (!status && comm->state == KVS_COMM_MEETING)
        status = meet(comm);
    if (!status && comm->state == KVS_COMM_INITIALISING)
        status = initialise(comm);
    if (!status)
        status = verify(comm);
    kvs_gpu_leave(comm->gpu, status);

    if (status == KVSHM_WAIT && comm->state != KVS_COMM_MEETING &&
        kvs_now_ns() - comm->init_ns >= params(comm)->stall_ms * KVS_MS) {
        kvs_comm_explain_delay(comm);
        return KVSHM_DEVICE;
    }
    return status;
}

static enum kvshm_status fail_round(struct kvs_comm *comm, enum kvshm_status status)
{
    char failure[sizeof(comm->abort_reason)];

    snprintf(failure, sizeof(failure), "%s", kvshm_last_error());
    /* A peer's death can show as an error of NCCL's. That is no failure of ours, so try again. */
    if (find_dead_rank(comm)) {
        start_over(comm);
        return KVSHM_OK;
    }
    /* The peers must see the failure before the new request, or they would begin another round. */
    if (!comm->was_ever_ready)
        kvs_rendezvous_set_failure(&comm->rendezvous, status);
    start_over(comm);
    return KVS_FAIL(status, "cannot make a communicator: %s", failure);
}

enum kvshm_status kvs_comm_advance(struct kvs_comm *comm)
{
    bool is_being_made = comm->state == KVS_COMM_INITIALISING || comm->state == KVS_COMM_VERIFYING;

    if (kvs_comm_is_off(comm))
        return KVSHM_OK;
    if (kvs_rendezvous_find_later_request(&comm->rendezvous, comm->cursor) ||
        (is_being_made && find_dead_rank(comm)))
        start_over(comm);
    if (kvs_comm_is_ready(comm) || kvs_cursor_is_in_step(comm->cursor))
        return KVSHM_OK;
    /* A dead rank's request still stands, so wait for its replacement before meeting. */
    if (comm->state == KVS_COMM_MEETING && find_dead_rank(comm))
        return KVSHM_OK;

    enum kvshm_status status = run_round(comm);
    return kvs_nccl_has_failed(status) ? fail_round(comm, status) : KVSHM_OK;
}

enum kvshm_status kvs_comm_poll_ready(struct kvs_comm *comm)
{
    enum kvshm_status status = kvs_comm_advance(comm);

    if (status || kvs_comm_is_ready(comm))
        return status;
    if (kvs_cursor_is_in_step(comm->cursor))
        return kvs_comm_fail_aborted(comm);
    return !params(comm)->recovery_ms && find_dead_rank(comm) ? KVSHM_PEER_DEAD : KVSHM_WAIT;
}

void kvs_comm_explain_delay(const struct kvs_comm *comm)
{
    double seconds = (double)(kvs_now_ns() - comm->init_ns) / KVS_S;

    if (comm->state == KVS_COMM_VERIFYING)
        kvs_set_error("the first all-reduce has not returned after %.1f s" P2P_HINT, seconds);
    else if (comm->state == KVS_COMM_INITIALISING)
        kvs_set_error("NCCL is still initialising after %.1f s; NCCL_DEBUG=INFO says more",
                      seconds);
    else
        kvs_rendezvous_blame_late_rank(&comm->rendezvous);
}

void kvs_comm_note_failure(struct kvs_comm *comm, enum kvshm_status status)
{
    if (!comm->was_ever_ready && (status == KVSHM_DEVICE || status == KVSHM_INVALID)) {
        comm->state = KVS_COMM_OFF;
        kvs_rendezvous_set_failure(&comm->rendezvous, status);
    }
}

bool kvs_comm_delays_step(const struct kvs_comm *comm)
{
    const struct kvs_header *header = comm->rendezvous.segment->header;

    return !kvs_comm_is_off(comm) && !kvs_comm_is_ready(comm) &&
           !kvs_cursor_is_in_step(comm->cursor) &&
           atomic_load(&header->aborted) <= comm->cursor->taken &&
           kvs_rendezvous_all_live(&comm->rendezvous);
}

void kvs_comm_watch(struct kvs_comm *comm)
{
    const struct kvs_rendezvous *rendezvous = &comm->rendezvous;

    if (kvs_comm_is_ready(comm) &&
        (find_dead_rank(comm) || kvs_rendezvous_find_dropout(rendezvous, comm->cursor) ||
         kvs_rendezvous_find_later_request(rendezvous, comm->cursor) ||
         kvs_nccl_has_failed(kvs_comm_poll(comm)) ||
         kvs_segment_check_leader(rendezvous->segment) == KVSHM_PEER_DEAD))
        start_over(comm);
}

void kvs_comm_abort(struct kvs_comm *comm)
{
    if (kvs_comm_is_ready(comm))
        start_over(comm);
}

enum kvshm_status kvs_comm_fail_aborted(const struct kvs_comm *comm)
{
    return KVS_FAIL(KVSHM_PEER_DEAD, "its communicator was aborted: %s", comm->abort_reason);
}

enum kvshm_status kvs_comm_start_sum(struct kvs_comm *comm, uint64_t value)
{
    return kvs_sum_start(&comm->sum, &comm->nccl, comm->handle, value);
}

enum kvshm_status kvs_comm_poll_sum(struct kvs_comm *comm, uint64_t *result)
{
    return kvs_sum_poll(&comm->sum, &comm->nccl, comm->handle, result);
}

/* Finalising waits for the collectives in flight. False if one might never end, or it fails. */
static bool destroy_handle(struct kvs_comm *comm)
{
    uint64_t deadline_ns = kvs_deadline_ns(FINALIZE_MS);

    if (!kvs_comm_is_ready(comm) || kvs_cursor_is_in_step(comm->cursor) || find_dead_rank(comm))
        return false;

    enum kvshm_status status =
        kvs_nccl_check(&comm->nccl, "ncclCommFinalize", comm->nccl.CommFinalize(comm->handle));
    while (status == KVSHM_WAIT && kvs_now_ns() < deadline_ns) {
        kvs_sleep_ns(KVS_MS);
        status = kvs_nccl_poll(&comm->nccl, comm->handle);
    }
    if (!status)
        kvs_nccl_destroy(&comm->nccl, comm->gpu, comm->handle);
    return !status;
}

void kvs_comm_close(struct kvs_comm *comm)
{
    const struct kvs_gpu *gpu = comm->gpu;

    if (gpu && gpu->driver.CtxPushCurrent(gpu->context) == 0) {
        if (comm->handle && !destroy_handle(comm)) {
            kvs_rendezvous_abandon(&comm->rendezvous);
            abort_handle(comm);
        }
        kvs_sum_close(&comm->sum, !kvs_cursor_is_in_step(comm->cursor));
        kvs_gpu_leave(gpu, KVSHM_OK);
    }
    kvs_rendezvous_close(&comm->rendezvous);
}
