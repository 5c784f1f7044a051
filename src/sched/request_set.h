/* SPDX-License-Identifier: Apache-2.0 */
/*
 * All unfinished requests of a scheduler. Each is either waiting or running. A sequence of the
 * leader that has no request here is the engine's own, and the scheduler leaves it alone.
 */
#ifndef KVS_SCHED_REQUEST_SET_H
#define KVS_SCHED_REQUEST_SET_H

#include "src/sched/queue.h"
#include "src/sched/request_table.h"

/* Other files may read the fields. Only request_set.c writes them. */
struct kvs_request_set {
    struct kvshm_leader *leader;
    struct kvs_request_table table;
    struct kvs_queue running;
    struct kvs_queue waiting;
    uint32_t waiting_capacity; /* enough for every request, so that preempting cannot fail */
    uint64_t n_arrivals;
    uint64_t waiting_tokens; /* the prompts of the waiting requests */
};

/* Returns false if memory runs out. Destroy the set in that case too. */
bool kvs_request_set_init(struct kvs_request_set *set, struct kvshm_leader *leader,
                          uint32_t max_running);

/* Withdraw all requests from the open plan, and free them and their sequences. */
void kvs_request_set_destroy(struct kvs_request_set *set);

/* Add a waiting request, made from checked options. `seq` may be NULL. */
enum kvshm_status kvs_request_set_add(struct kvs_request_set *set,
                                      const struct kvshm_request_opts *opts, kvshm_seq *seq);

/* NULL if the sequence belongs to no request. */
static inline struct kvs_request *kvs_request_set_find(const struct kvs_request_set *set,
                                                       kvshm_seq seq)
{
    return kvs_request_table_find(&set->table, seq);
}

/* Move a request to the running queue, or to the waiting queue. */
void kvs_request_set_move(struct kvs_request_set *set, struct kvs_request *request, bool running);

/* Free a request whose sequence is gone already. */
void kvs_request_set_remove(struct kvs_request_set *set, struct kvs_request *request);

/* Free a request, and its sequence if that still exists. It must not be in the open plan. */
void kvs_request_set_end(struct kvs_request_set *set, struct kvs_request *request);

/* Whether any request is in the open plan. */
bool kvs_request_set_is_planned(const struct kvs_request_set *set);

/*
 * Take all requests out of the open plan. The engine's own entries stay, unless one of them has hit
 * blocks that a request was to write. Then the whole plan is cancelled.
 */
void kvs_request_set_withdraw(struct kvs_request_set *set);

#endif
