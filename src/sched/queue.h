/* SPDX-License-Identifier: Apache-2.0 */
/* The two queues of requests. Both put the most urgent first: by priority, and then by arrival. */
#ifndef KVS_SCHED_QUEUE_H
#define KVS_SCHED_QUEUE_H

#include "src/sched/request.h"

/* Neither kind of queue allocates. Its owner keeps `items` large enough. */
struct kvs_queue {
    struct kvs_request **items;
    uint32_t n;
};

/* A binary heap, for the waiting requests, which can be many. items[0] is the most urgent. */
void kvs_heap_add(struct kvs_queue *heap, struct kvs_request *request);
void kvs_heap_remove(struct kvs_queue *heap, struct kvs_request *request);

/* A sorted array, for the running requests, which every plan walks in order. */
void kvs_list_add(struct kvs_queue *list, struct kvs_request *request);
void kvs_list_remove(struct kvs_queue *list, const struct kvs_request *request);

#endif
