/* SPDX-License-Identifier: Apache-2.0 */
/* Requests, and the two orders that the scheduler keeps them in. Both put the most urgent first. */
#ifndef KVS_SCHED_QUEUE_H
#define KVS_SCHED_QUEUE_H

#include <stdbool.h>

#include <kvshm/sched.h>

struct kvs_request {
    kvshm_seq seq;
    struct kvs_request *next_in_bucket;
    uint64_t arrival;
    int32_t priority;
    uint32_t prompt_tokens;
    uint32_t output_tokens;
    uint32_t compute_tokens; /* all but the last output token, whose KV nobody will read */
    uint32_t hit_tokens;
    uint32_t heap_index; /* while it is waiting */
    bool running;
    bool has_committed;
    uint32_t n_stop_tokens;
    uint32_t stop_tokens[];
};

/* Neither kind allocates: the owner keeps `items` large enough. */
struct kvs_queue {
    struct kvs_request **items;
    uint32_t n;
};

/* The waiting requests, which can be many: a binary heap. */
void kvs_heap_add(struct kvs_queue *heap, struct kvs_request *request);
void kvs_heap_remove(struct kvs_queue *heap, struct kvs_request *request);

/* The running ones, which each step walks in order: a sorted array. */
void kvs_list_add(struct kvs_queue *list, struct kvs_request *request);
void kvs_list_remove(struct kvs_queue *list, const struct kvs_request *request);

#endif
