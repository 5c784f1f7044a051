/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The state of one plan in the making. A plan is one pass over the requests, from the most urgent
 * to the least. Victims of preemption are taken from the other end of the running list, so the two
 * ends move towards each other, and no request that has been planned is ever preempted.
 */
#ifndef KVS_PASS_H
#define KVS_PASS_H

#include "src/sched/request_set.h"

/* What lasts from one plan to the next. Outside this folder's planning, read only `preemptions`. */
struct kvs_planner {
    struct kvshm_leader *leader;
    const struct kvshm_pool_info *pool;
    struct kvs_request_set *requests;
    uint32_t chunk_tokens;
    uint32_t lookahead_tokens;
    uint32_t depth; /* how many steps run at once, each in another stage of the pipeline */
    uint64_t max_overtakes;
    uint64_t n_admitted; /* counted only with max_overtakes */
    uint64_t first_step;
    uint64_t preemptions;
    bool must_retry; /* this plan has deferred a request that only another plan will look at */

    /* The last admission that failed for lack of room, and how full the pool was then. */
    struct kvs_refusal {
        kvshm_seq seq;
        uint32_t n_free;
        uint32_t used_rows;
        uint32_t n_running;
    } refusal;
};

struct kvs_pass {
    struct kvs_planner *planner;
    const struct kvshm_batch *plan;
    struct kvs_list *running;
    uint32_t next;          /* the running requests from here */
    uint32_t end;           /* up to here have been neither planned nor preempted */
    uint32_t decodes_left;  /* of this step's share of the running requests */
    uint32_t searches_left; /* for a request to overtake the others */
    bool admits;            /* no request so far has lacked room */
    bool is_short;          /* a running one has lacked blocks, so more are likely to be refused */
    /* Requests of later priorities sit out, since one of this awaits room. Otherwise INT32_MAX. */
    int32_t cut_off;
    enum {
        KVS_ENDING_UNKNOWN,
        KVS_ENDING_NONE,
        KVS_ENDING_SOME
    } ending; /* whether any running request has its last step in flight */
};

/* How many more tokens the step can take. */
static inline uint32_t kvs_pass_budget(const struct kvs_pass *pass)
{
    return pass->planner->pool->max_step_tokens - pass->plan->n_tokens;
}

/*
 * The room that the request lacks is on its way. Keep the less urgent from taking it, but only
 * while steps are in flight: a transfer may take any time.
 */
static inline void kvs_pass_await_room(struct kvs_pass *pass, const struct kvs_request *request)
{
    const struct kvshm_stats *stats = kvshm_leader_stats(pass->planner->leader);

    pass->admits = false;
    if (stats->published > stats->committed)
        pass->cut_off = request->priority;
}

/* Where, among the running requests that are left, those of a later priority begin. */
static inline uint32_t kvs_pass_end_of_priority(const struct kvs_pass *pass, int32_t priority)
{
    struct kvs_request *const *items = pass->running->items;
    uint32_t low = priority == INT32_MAX ? pass->end : pass->next;

    for (uint32_t high = pass->end; low < high;) {
        uint32_t middle = low + (high - low) / 2;

        if (items[middle]->priority <= priority)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static inline struct kvshm_slot_opts kvs_pass_slot_opts(const struct kvs_pass *pass)
{
    return (struct kvshm_slot_opts){.size = sizeof(struct kvshm_slot_opts),
                                    .flags = KVSHM_SLOT_ALIGN,
                                    .lookahead_tokens = pass->planner->lookahead_tokens};
}

#endif
