/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The ranks' communicator. It is made in rounds, which the ranks agree on through their own parts:
 *
 *   1. A rank that has none sets `comm_wish` to one more than rank 0's `comm_round`.
 *   2. Once all wish for it, rank 0 makes an id, and announces that with `comm_round`.
 *   3. Each initialises, and checks one all-reduce.
 *
 * Whoever gives up a communicator, made or not, wishes again, and whoever sees a later wish than
 * its own gives up too. So all ranks end in the same round, however many died on the way.
 * A rank that fails a step gives up as well, or its next collective would meet the others' last.
 * Nothing here blocks for long: the rank's waits drive it on.
 */
#ifndef KVS_WORKERS_NCCL_COMM_H
#define KVS_WORKERS_NCCL_COMM_H

#include "shm/segment.h"
#include "workers/device/gpu.h"
#include "workers/nccl/library.h"

enum kvs_comm_state {
    KVS_COMM_OFF, /* the rank has not asked for one, or has been refused */
    KVS_COMM_MEETING,
    KVS_COMM_INITIALISING,
    KVS_COMM_VERIFYING,
    KVS_COMM_READY,
};

struct kvs_comm {
    enum kvs_comm_state state;
    kvs_nccl_comm handle;
    bool has_worked;   /* it was ready once, so a failure is no reason to go on without */
    bool fetches_sum;  /* the sum is on its way to the host */
    uint32_t round;    /* that it has wished for */
    uint64_t since_ns; /* when the round got its id; it has stall_ms from then */
    uint64_t spoiled;  /* the steps up to this one may have had a collective cut short */
    char reason[256];  /* for that */

    struct kvs_nccl nccl;
    struct kvs_segment *peers; /* the worker's, but with all ranks' parts, read-only */
    const struct kvs_gpu *gpu;
    struct kvs_gpu own_gpu; /* with the host back end */
    kvs_cu_stream stream;   /* these three are for sums */
    kvs_cu_address word;
    uint64_t *pinned_words; /* in and out; an aborted sum's copies may still be queued */
};

struct kvshm_worker;

/* Move towards a communicator if the rank is between steps. KVSHM_DEVICE: a round has failed. */
enum kvshm_status kvs_comm_tend(struct kvshm_worker *worker);

/* Whether the next step should wait for one that is being made. A discarded step does not. */
bool kvs_comm_is_coming(const struct kvshm_worker *worker);

/* In a wait for the device: abort the communicator if a collective on it might never end. */
void kvs_comm_watch(struct kvshm_worker *worker);

/* The rank is failing a step. */
void kvs_comm_fail(struct kvshm_worker *worker);

/* Wait until NCCL has queued the kernels of the engine's last call, so that ours come behind. */
enum kvshm_status kvs_comm_settle(struct kvshm_worker *worker);

/* KVSHM_PEER_DEAD if it was aborted under this step. */
enum kvshm_status kvs_comm_check_step(const struct kvs_comm *comm, uint64_t step);

void kvs_comm_close(struct kvshm_worker *worker);

#endif
