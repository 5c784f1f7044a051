/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rank's NCCL communicator, which is made again whenever a peer dies or a step fails:
 *
 *   OFF --request--> MEETING --id--> INITIALISING --> VERIFYING --first sum--> READY
 *                       ^-------------------- abort ------------------------------'
 *
 * An abort can come from any state after MEETING. It ends the collectives that are running, since
 * NCCL itself would wait for a dead peer for ever. The steps that were unfinished then may have
 * wrong results, and can only fail.
 *
 * The communicator is non-blocking, and no thread drives it: the rank's waits call
 * kvs_comm_advance() between steps, and kvs_comm_watch() while they wait for the device.
 */
#ifndef KVS_WORKERS_NCCL_COMM_H
#define KVS_WORKERS_NCCL_COMM_H

#include "workers/nccl/rendezvous.h"
#include "workers/nccl/sum.h"

enum kvs_comm_state {
    KVS_COMM_OFF,          /* the engine has not asked for one, or could not have one */
    KVS_COMM_MEETING,      /* waiting for the other ranks and the unique id: see rendezvous.h */
    KVS_COMM_INITIALISING, /* ncclCommInitRankConfig is in progress */
    KVS_COMM_VERIFYING,    /* a first all-reduce with a known sum is running */
    KVS_COMM_READY,
};

struct kvs_comm {
    enum kvs_comm_state state;
    kvs_nccl_comm handle;
    bool was_ever_ready;
    uint64_t init_ns;      /* when INITIALISING began; it must be READY within stall_ms of that */
    uint64_t aborted_step; /* the newest step that was taken at the last abort */
    char abort_reason[256];

    const struct kvs_step_cursor *cursor; /* the rank's */
    const struct kvs_gpu *gpu;
    struct kvs_nccl nccl;
    struct kvs_rendezvous rendezvous;
    struct kvs_sum sum;
};

/* Start in the state OFF, loading nothing. The segment and the cursor must outlive *comm. */
void kvs_comm_init(struct kvs_comm *comm, struct kvs_segment *segment, uint32_t rank,
                   const struct kvs_step_cursor *cursor);

/* Destroy the communicator if it can be finalised in 2 s, or else abort it. Takes 3 s at most. */
void kvs_comm_close(struct kvs_comm *comm);

/* ---- Getting one ---- */

/*
 * The engine wants a communicator. If it is OFF, load NCCL and begin to make one. If it is READY
 * but a peer has dropped out of the present step, abort it. May be repeated after a failure.
 */
enum kvshm_status kvs_comm_request(struct kvs_comm *comm, const struct kvs_gpu *gpu);

/*
 * Follow the peers into a new round if they have begun one, and between steps move towards READY.
 * A peer's death is no failure, since its replacement may come. Any failure leaves it MEETING.
 */
enum kvshm_status kvs_comm_advance(struct kvs_comm *comm);

/*
 * kvs_comm_advance(), for a caller that waits for READY: KVSHM_WAIT until then, without a message.
 * KVSHM_PEER_DEAD if waiting is useless: a step is unfinished, or a dead rank cannot be replaced.
 */
enum kvshm_status kvs_comm_poll_ready(struct kvs_comm *comm);

/* Set a message that says what a communicator that is not READY is waiting for. */
void kvs_comm_explain_delay(const struct kvs_comm *comm);

/*
 * The engine's request has failed with `status`. If that shows that this rank can have no
 * communicator at all, go back to OFF and tell the peers, so that the engine can go on without.
 */
void kvs_comm_note_failure(struct kvs_comm *comm, enum kvshm_status status);

/*
 * Whether the next step should be held back, because a communicator is being made and all ranks are
 * there to make it. A step that the leader is discarding is never held back.
 */
bool kvs_comm_delays_step(const struct kvs_comm *comm);

/* ---- Using it ---- */

/* Abort a READY communicator if a peer or the leader is gone, or NCCL reports an error. */
void kvs_comm_watch(struct kvs_comm *comm);

/* Abort a READY communicator, with kvshm_last_error() as the reason. Otherwise it does nothing. */
void kvs_comm_abort(struct kvs_comm *comm);

/* KVSHM_PEER_DEAD, with the reason of the last abort. */
enum kvshm_status kvs_comm_fail_aborted(const struct kvs_comm *comm);

/* As in sum.h, on a READY communicator. */
enum kvshm_status kvs_comm_start_sum(struct kvs_comm *comm, uint64_t value);
enum kvshm_status kvs_comm_poll_sum(struct kvs_comm *comm, uint64_t *result);

static inline bool kvs_comm_is_off(const struct kvs_comm *comm)
{
    return comm->state == KVS_COMM_OFF;
}

static inline bool kvs_comm_is_ready(const struct kvs_comm *comm)
{
    return comm->state == KVS_COMM_READY;
}

static inline kvs_nccl_comm kvs_comm_handle(const struct kvs_comm *comm)
{
    return comm->handle;
}

/*
 * KVSHM_WAIT while NCCL has yet to queue the kernels of the engine's last call, or NCCL's error.
 * KVSHM_OK if the communicator is not READY.
 */
static inline enum kvshm_status kvs_comm_poll(const struct kvs_comm *comm)
{
    return kvs_comm_is_ready(comm) ? kvs_nccl_poll(&comm->nccl, comm->handle) : KVSHM_OK;
}

/* KVSHM_PEER_DEAD if an abort may have cut short a collective of this step. */
static inline enum kvshm_status kvs_comm_check_step(const struct kvs_comm *comm, uint64_t step)
{
    return step <= comm->aborted_step ? kvs_comm_fail_aborted(comm) : KVSHM_OK;
}

#endif
