/* SPDX-License-Identifier: Apache-2.0 */
/* The two queues of requests. Both put the most urgent first: by priority, and then by arrival. */
#ifndef KVS_QUEUE_H
#define KVS_QUEUE_H

#include "src/sched/request.h"

/* A binary heap, for the waiting requests, which can be many. items[0] is the most urgent. */
struct kvs_heap {
    struct kvs_request **items;
    uint32_t n;
};

/*
 * Parallel arrays, for the running requests, which every plan walks in order. Adding and removing
 * take constant time: a new request goes to the end, and a removed one leaves a hole, until
 * kvs_list_tidy().
 */
struct kvs_list {
    struct kvs_request **items; /* NULL in a hole */
    kvshm_seq *seqs;            /* zero in a hole */
    /*
     * The request's last commit gave it a token, so it probably just decodes. A plan can pass a run
     * of such `seqs` to the leader unseen, and look only at those that are refused.
     */
    bool *is_steady;
    struct kvs_request **scratch;
    uint32_t n;
    uint32_t n_sorted; /* those after these were added since the last tidying */
    uint32_t n_holes;
};

/* Only these allocate. They make room for n_requests, and return false if memory runs out. */
bool kvs_heap_reserve(struct kvs_heap *heap, uint32_t n_requests);
bool kvs_list_reserve(struct kvs_list *list, uint32_t n_requests);

/* These free the arrays, and not the requests. */
void kvs_heap_destroy(struct kvs_heap *heap);
void kvs_list_destroy(struct kvs_list *list);

void kvs_heap_add(struct kvs_heap *heap, struct kvs_request *request);
void kvs_heap_remove(struct kvs_heap *heap, struct kvs_request *request);

/* Between two tidyings, each request may be added once. */
void kvs_list_add(struct kvs_list *list, struct kvs_request *request);
void kvs_list_remove(struct kvs_list *list, const struct kvs_request *request);

/* Close the holes, and merge the added requests into the order. */
void kvs_list_tidy(struct kvs_list *list);

#endif
