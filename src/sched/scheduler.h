/* SPDX-License-Identifier: Apache-2.0 */
/* The scheduler's private state, shared by the files of this folder. */
#ifndef KVS_SCHED_SCHEDULER_H
#define KVS_SCHED_SCHEDULER_H

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/sched/queue.h"
#include "src/sched/request_table.h"

struct kvshm_sched {
    struct kvshm_leader *leader;
    const struct kvshm_pool_info *pool;
    uint32_t chunk_tokens;
    struct kvshm_slot_opts slot_opts;
    struct kvs_request_table table; /* a sequence that is not in it is the engine's own */
    struct kvs_queue running;
    struct kvs_queue waiting;
    uint32_t waiting_capacity; /* enough for every request, so that preempting cannot fail */
    uint64_t n_arrivals;
    uint64_t preemptions;
    uint64_t waiting_tokens;
    struct kvs_refusal {
        kvshm_seq seq;
        uint32_t n_free;
        uint32_t used_rows;
    } refusal;        /* the last admission that lacked room */
    kvshm_seq *batch; /* the handles that are being extended in one call */
    struct kvshm_output *outputs;
    struct kvshm_sched_stats stats;
};

/* NULL if the engine has freed the request's sequence. */
static inline const struct kvshm_seq_info *kvs_request_info(const struct kvshm_sched *sched,
                                                            const struct kvs_request *request)
{
    const struct kvshm_seq_info *info;

    return kvshm_seq_get(sched->leader, request->seq, &info) == KVSHM_OK ? info : NULL;
}

/* Move a request to the running ones, or to the waiting ones. */
void kvs_request_requeue(struct kvshm_sched *sched, struct kvs_request *request, bool running);

/* Free a request, and its sequence if that is still there. The open plan does not name it. */
void kvs_request_end(struct kvshm_sched *sched, struct kvs_request *request);

/* Whether the open plan names a request. */
bool kvs_sched_has_planned(const struct kvshm_sched *sched);

/* Take all requests out of the open plan. */
void kvs_sched_withdraw(struct kvshm_sched *sched);

#endif
