/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One request of the scheduler.
 *
 * A request's progress is not stored here, but read from its sequence. So the engine can cancel a
 * plan, discard steps, or preempt or free a request's sequence without telling the scheduler.
 */
#ifndef KVS_REQUEST_H
#define KVS_REQUEST_H

#include <stdbool.h>
#include <stddef.h>

#include <kvshm/sched.h>

enum kvs_place {
    KVS_PLACE_WAITING,
    KVS_PLACE_RUNNING,
    KVS_PLACE_PARKED /* a sample whose prompt sample 0 is still computing */
};

/* The numbers below this are for requests that cache-aware admission has put before all others. */
#define KVS_FIRST_ARRIVAL (UINT64_C(1) << 63)

struct kvs_request {
    /* An output reads only the first cache line, which ends after `place`. */
    _Alignas(64) struct kvshm_output output; /* what all its outputs have in common */
    uint64_t stop_bits;                      /* bit t % 64 is set for each stop token t */
    uint32_t output_tokens;                  /* the most */
    uint32_t compute_tokens; /* prompt and output, less the last output, whose KV is never read */
    int32_t priority;        /* lower is more urgent */
    uint32_t index;          /* in its queue; belongs to queue.h */
    uint8_t n_skips; /* plans in a row that left its decode to another step of the pipeline */
    bool has_committed;
    bool plans_ahead;
    bool holds;
    uint8_t place; /* enum kvs_place; belongs to request_set.h */

    kvshm_seq seq;
    uint32_t n_stop_tokens;
    uint32_t external_tokens;

    uint64_t arrival;          /* counts up from KVS_FIRST_ARRIVAL */
    uint64_t overtakes_before; /* how many there had been, of any request, when it arrived */
    struct kvs_request *next_in_bucket; /* belongs to request_table.h */
    struct kvs_request *next_deferred;  /* belongs to request_set.h, as do the next two */
    struct kvs_request *first_sample;   /* while it is parked */
    struct kvs_request *next_parked;    /* the list starts in sample 0 */
    struct kvshm_retain_opts retain;    /* its size is zero for none */
    uint32_t stop_tokens[];
};

/*
 * Check a caller's options. KVSHM_NEVER_FITS: prompt and output are longer than a sequence can be.
 */
enum kvshm_status kvs_request_check(const struct kvshm_request_opts *opts,
                                    const struct kvshm_pool_info *pool);

/*
 * Make a request and its sequence from checked options. For a sample after the first, `first` is
 * sample 0. Release the request itself with free().
 */
enum kvshm_status kvs_request_create(struct kvshm_leader *leader,
                                     const struct kvshm_request_opts *opts, uint32_t sample,
                                     const struct kvs_request *first, struct kvs_request **request);

/* Retain its blocks, if it asked for that. */
void kvs_request_retain(struct kvshm_leader *leader, const struct kvs_request *request);

/* The state of the request's sequence, or NULL if the engine has freed that. */
static inline const struct kvshm_seq_info *kvs_request_info(struct kvshm_leader *leader,
                                                            const struct kvs_request *request)
{
    const struct kvshm_seq_info *info;

    return kvshm_seq_get(leader, request->seq, &info) == KVSHM_OK ? info : NULL;
}

/* Whether the engine has freed its sequence, or has committed its last token itself. */
static inline bool kvs_request_is_over(const struct kvs_request *request,
                                       const struct kvshm_seq_info *info)
{
    return !info || info->n_tokens > request->compute_tokens ||
           info->committed_tokens >= info->n_tokens;
}

/* Whether its last step is in flight. */
static inline bool kvs_request_is_ending(const struct kvs_request *request,
                                         const struct kvshm_seq_info *info)
{
    return info->planned_tokens >= request->compute_tokens &&
           info->committed_tokens < info->planned_tokens;
}

#endif
