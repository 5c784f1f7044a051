/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The public calls of the scheduler. They check their arguments and pass the work to the request
 * set, the planner and outputs.c. This folder uses the leader only through its public calls.
 */
#include <stdlib.h>

#include <kvshm/sched.h>

#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/sched/outputs.h"
#include "src/sched/planner.h"
#include "src/sched/request_set.h"

struct kvshm_sched {
    struct kvshm_leader *leader;
    const struct kvshm_pool_info *pool;
    struct kvs_request_set requests;
    struct kvs_planner planner;
    struct kvshm_output *outputs; /* of the last commit */
    struct kvshm_sched_stats stats;
};

enum kvshm_status kvshm_sched_create(struct kvshm_leader *leader,
                                     const struct kvshm_sched_opts *opts,
                                     struct kvshm_sched **sched)
{
    const struct kvshm_pool_info *pool = kvshm_leader_pool(leader);
    struct kvshm_sched_opts own;

    if (!sched)
        return KVS_FAIL_NULL("sched");
    *sched = NULL;
    if (!pool || kvs_opts_copy(&own, sizeof(own), opts, "kvshm_sched_opts") ||
        kvs_opts_flags(own.flags, 0, "kvshm_sched_opts"))
        return KVSHM_INVALID;
    if (own.lookahead_tokens > pool->draft_tokens)
        return KVS_FAIL(KVSHM_INVALID,
                        "lookahead_tokens is %u, but the pool allows for %u draft_tokens",
                        own.lookahead_tokens, pool->draft_tokens);

    struct kvshm_sched *made = calloc(1, sizeof(*made));
    if (made) {
        made->leader = leader;
        made->pool = pool;
        made->outputs =
            calloc((size_t)pool->max_seqs * (1 + pool->draft_tokens), sizeof(*made->outputs));
    }
    if (!made || !made->outputs || !kvs_request_set_init(&made->requests, leader, pool->max_seqs)) {
        kvshm_sched_close(made);
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a scheduler");
    }
    kvs_planner_init(&made->planner, &made->requests, &own);
    *sched = made;
    return KVSHM_OK;
}

void kvshm_sched_close(struct kvshm_sched *sched)
{
    if (!sched)
        return;

    kvs_request_set_destroy(&sched->requests);
    free(sched->outputs);
    free(sched);
}

enum kvshm_status kvshm_sched_submit(struct kvshm_sched *sched,
                                     const struct kvshm_request_opts *opts, kvshm_seq *seq)
{
    struct kvshm_request_opts own;

    if (!sched)
        return KVS_FAIL_NULL("sched");

    enum kvshm_status status = kvs_opts_copy(&own, sizeof(own), opts, "kvshm_request_opts");
    if (!status)
        status = kvs_request_check(&own, sched->pool);
    return status ? status : kvs_request_set_add(&sched->requests, &own, seq);
}

enum kvshm_status kvshm_sched_abort(struct kvshm_sched *sched, kvshm_seq seq)
{
    if (!sched)
        return KVS_FAIL_NULL("sched");

    struct kvs_request *request = kvs_request_set_find(&sched->requests, seq);
    if (!request)
        return KVS_FAIL(KVSHM_STALE,
                        "sequence %#" PRIx64 " is not an unfinished request of this scheduler",
                        seq);

    enum kvshm_status status = kvshm_seq_free(sched->leader, seq);
    if (!status || status == KVSHM_STALE)
        kvs_request_set_remove(&sched->requests, request);
    return status;
}

enum kvshm_status kvshm_sched_plan(struct kvshm_sched *sched)
{
    if (!sched)
        return KVS_FAIL_NULL("sched");
    return kvs_planner_plan(&sched->planner);
}

enum kvshm_status kvshm_sched_commit(struct kvshm_sched *sched, const uint32_t *tokens,
                                     uint32_t n_tokens, const struct kvshm_output **outputs,
                                     uint32_t *n_outputs)
{
    const struct kvshm_batch *batch;

    if (!sched || !outputs || !n_outputs)
        return KVS_FAIL_NULL("sched, outputs or n_outputs");
    /* A request that finishes in this commit could not be freed while it is in the open plan. */
    if (kvs_request_set_is_planned(&sched->requests))
        return KVS_FAIL(KVSHM_INVALID, "publish or cancel the plan before committing");

    enum kvshm_status status = kvshm_step_wait(sched->leader, 0, &batch);
    if (!status || status == KVSHM_TIMED_OUT)
        status = kvshm_step_commit(sched->leader, tokens, n_tokens);
    if (status)
        return status;
    kvs_request_set_free_finished(&sched->requests);
    *outputs = sched->outputs;
    *n_outputs = kvs_outputs_collect(&sched->requests, batch, tokens, sched->outputs);
    return KVSHM_OK;
}

const struct kvshm_sched_stats *kvshm_sched_stats(struct kvshm_sched *sched)
{
    if (!sched)
        return NULL;

    uint32_t n_running = kvs_request_set_count_running(&sched->requests);
    sched->stats = (struct kvshm_sched_stats){
        sched->planner.preemptions, sched->requests.waiting_tokens,
        sched->requests.n_requests - n_running, n_running, sched->requests.n_overtakes};
    return &sched->stats;
}
