/* SPDX-License-Identifier: Apache-2.0 */
/*
 * All unfinished requests of a scheduler. Each is running, waiting, or parked behind its sample 0.
 * A sequence of the leader that has no request here is the engine's own, and the scheduler leaves
 * it alone.
 */
#ifndef KVS_REQUEST_SET_H
#define KVS_REQUEST_SET_H

#include "src/sched/queue.h"
#include "src/sched/request_table.h"

/* Other files may read the fields, and set running.is_steady and n_overtakes. */
struct kvs_request_set {
    struct kvshm_leader *leader;
    struct kvs_request_table table;
    struct kvs_list running;
    struct kvs_heap waiting;
    struct kvs_request *deferred; /* taken out of `waiting` until the end of this plan */
    uint32_t n_requests;
    uint32_t capacity; /* of both queues: enough for every request, so that no move can fail */
    uint64_t n_arrivals;
    uint64_t n_overtakes;
    uint64_t waiting_tokens; /* the prompts of those that are not running */
    kvshm_seq *finished;     /* by the last commit; the engine may still use these handles */
    uint32_t n_finished;
};

/* Returns false if memory runs out. Destroy the set in that case too. */
bool kvs_request_set_init(struct kvs_request_set *set, struct kvshm_leader *leader,
                          uint32_t max_running);

/* Withdraw all requests from the open plan, and free them and their sequences. */
void kvs_request_set_destroy(struct kvs_request_set *set);

/* Add a request for each sample, made from checked options. `seqs` may be NULL. */
enum kvshm_status kvs_request_set_add(struct kvs_request_set *set,
                                      const struct kvshm_request_opts *opts, kvshm_seq *seqs);

/* NULL if the sequence belongs to no request. */
static inline struct kvs_request *kvs_request_set_find(const struct kvs_request_set *set,
                                                       kvshm_seq seq)
{
    return kvs_request_table_find(&set->table, seq);
}

static inline uint32_t kvs_request_set_count_running(const struct kvs_request_set *set)
{
    return set->running.n - set->running.n_holes;
}

void kvs_request_set_move(struct kvs_request_set *set, struct kvs_request *request,
                          enum kvs_place place);

/* Let the samples that are parked behind a request join the queue. */
void kvs_request_set_unpark(struct kvs_request_set *set, struct kvs_request *first);

/* Find the requests that the engine has admitted, anywhere in the queue. Returns whether any was.
 */
bool kvs_request_set_find_admitted(struct kvs_request_set *set);

/* A plan begins: put the running requests in order. */
static inline void kvs_request_set_begin_plan(struct kvs_request_set *set)
{
    kvs_list_tidy(&set->running);
}

/* Take a waiting request out of the queue, so that this plan can go on to the next. */
void kvs_request_set_defer(struct kvs_request_set *set, struct kvs_request *request);

/* The deferred requests return to their places. */
void kvs_request_set_end_plan(struct kvs_request_set *set);

/* Free a request, and leave its sequence alone. */
void kvs_request_set_remove(struct kvs_request_set *set, struct kvs_request *request);

/* Free a request that the engine has brought to its end, and its sequence unless that is held. */
void kvs_request_set_drop(struct kvs_request_set *set, struct kvs_request *request);

/* A commit has given the request its last output. Its handle lasts for now. */
void kvs_request_set_finish(struct kvs_request_set *set, struct kvs_request *request);

/* Free the handles of those requests. */
void kvs_request_set_free_finished(struct kvs_request_set *set);

/* Whether any request is in the open plan. */
bool kvs_request_set_is_planned(const struct kvs_request_set *set);

/*
 * Take all requests out of the open plan. The engine's own entries stay, unless one of them has hit
 * blocks that a request was to write. Then the whole plan is cancelled.
 */
void kvs_request_set_withdraw(struct kvs_request_set *set);

#endif
