/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One request of the scheduler.
 *
 * A request's progress is not stored here, but read from its sequence each time. So the engine can
 * cancel a plan, discard steps, or preempt or free a request's sequence without telling the
 * scheduler.
 */
#ifndef KVS_SCHED_REQUEST_H
#define KVS_SCHED_REQUEST_H

#include <stdbool.h>
#include <stddef.h>

#include <kvshm/sched.h>

struct kvs_request {
    kvshm_seq seq;
    struct kvs_request *next_in_bucket; /* belongs to request_table.h */
    uint64_t arrival;                   /* 0 for the first request, 1 for the next, ... */
    int32_t priority;                   /* lower is more urgent */
    uint32_t prompt_tokens;
    uint32_t output_tokens;  /* the most */
    uint32_t compute_tokens; /* prompt and output, less the last output, whose KV is never read */
    uint32_t hit_tokens;     /* the prefix-cache hit before its first committed step */
    uint32_t heap_index;     /* belongs to queue.h */
    bool running;            /* belongs to request_set.h */
    bool has_committed;
    uint32_t n_stop_tokens;
    uint32_t stop_tokens[];
};

/*
 * Check a caller's options. KVSHM_NEVER_FITS: prompt and output are longer than a sequence can be.
 */
enum kvshm_status kvs_request_check(const struct kvshm_request_opts *opts,
                                    const struct kvshm_pool_info *pool);

/* Make a request and its sequence from checked options. Release the request itself with free(). */
enum kvshm_status kvs_request_create(struct kvshm_leader *leader,
                                     const struct kvshm_request_opts *opts, uint64_t arrival,
                                     struct kvs_request **request);

/* The state of the request's sequence, or NULL if the engine has freed that. */
static inline const struct kvshm_seq_info *kvs_request_info(struct kvshm_leader *leader,
                                                            const struct kvs_request *request)
{
    const struct kvshm_seq_info *info;

    return kvshm_seq_get(leader, request->seq, &info) == KVSHM_OK ? info : NULL;
}

#endif
