/* SPDX-License-Identifier: Apache-2.0 */
/* Takes turns between the running and the waiting requests, and says whether to publish. */
#include "src/sched/planner.h"

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/sched/running.h"
#include "src/sched/waiting.h"

#define MAX_SEARCHES 64U /* in one plan, which then goes on in the order of arrival */

void kvs_planner_init(struct kvs_planner *planner, struct kvs_request_set *requests,
                      const struct kvshm_sched_opts *opts)
{
    const struct kvshm_pool_info *pool = kvshm_leader_pool(requests->leader);

    *planner = (struct kvs_planner){
        .leader = requests->leader,
        .pool = pool,
        .requests = requests,
        .chunk_tokens = kvs_or_default(opts->chunk_tokens, pool->max_step_tokens),
        .lookahead_tokens = opts->lookahead_tokens,
        .depth = kvs_min(pool->n_stages, pool->steps_in_flight),
        .max_overtakes = opts->max_overtakes,
        .first_step = kvshm_plan_batch(requests->leader)->step,
    };
}

static enum kvshm_status fill(struct kvs_planner *planner, const struct kvshm_batch *plan)
{
    const struct kvs_heap *waiting = &planner->requests->waiting;
    struct kvs_list *running = &planner->requests->running;
    struct kvs_pass pass = {planner,
                            plan,
                            running,
                            .end = running->n,
                            .searches_left = MAX_SEARCHES,
                            .admits = true,
                            .cut_off = INT32_MAX};
    enum kvshm_status status = KVSHM_OK;

    /* If all requests decoded in one step, it would be the only one in the pipeline. */
    pass.decodes_left = planner->depth > 1 ? kvs_ceil_div(running->n, planner->depth) : UINT32_MAX;
    while (!status && kvs_pass_budget(&pass)) {
        bool may_admit = pass.admits && waiting->n;
        int32_t priority = may_admit ? waiting->items[0]->priority : pass.cut_off;

        if (pass.next < pass.end && running->items[pass.next]->priority <= priority)
            status = kvs_running_plan(&pass, priority);
        else if (may_admit)
            status = kvs_waiting_plan(&pass);
        else
            break;
    }
    return status;
}

/*
 * Collect the transfers that have ended. A commit normally does that, but with no step in flight
 * none is coming. Never waits, so that a slow transfer does not hold up the plan.
 */
static enum kvshm_status end_transfers(struct kvshm_leader *leader, const struct kvshm_stats *stats,
                                       const struct kvshm_batch *plan)
{
    if (stats->published > stats->committed || !stats->n_ranks ||
        stats->open_transfers == plan->n_transfers)
        return KVSHM_OK;

    enum kvshm_status status = kvshm_transfer_wait(leader, 0);
    return status == KVSHM_TIMED_OUT || status == KVSHM_STALLED ? KVSHM_OK : status;
}

/*
 * A plan without entries is worth a step if it has news for the ranks, as a new scheduler's first
 * may. It also is if the next plan may find work, since nothing else would make the engine plan
 * again: a request was deferred, or was found to have been admitted by the engine.
 */
static enum kvshm_status judge_empty_plan(struct kvs_planner *planner,
                                          const struct kvshm_batch *plan)
{
    const struct kvshm_stats *stats = kvshm_leader_stats(planner->leader);
    const struct kvs_list *running = &planner->requests->running;

    if (stats->published > stats->committed)
        return KVS_FAIL(KVSHM_WAIT, "nothing can run until step %" PRIu64 " commits",
                        stats->committed + 1);
    if (plan->n_transfers || stats->untold_events || plan->step == planner->first_step ||
        running->n > running->n_sorted)
        return KVSHM_OK;
    if (planner->must_retry && stats->open_transfers < KVSHM_MAX_TRANSFERS)
        return KVSHM_OK;
    if (stats->open_transfers)
        return KVS_FAIL(KVSHM_WAIT, "nothing can run until a transfer ends");
    if (!planner->requests->n_requests)
        return KVS_FAIL(KVSHM_WAIT, "there is no request");
    if (kvs_request_set_find_admitted(planner->requests))
        return KVSHM_OK;
    return KVS_FAIL(KVSHM_WAIT, "nothing can run until the engine frees its own sequences");
}

enum kvshm_status kvs_planner_plan(struct kvs_planner *planner)
{
    const struct kvshm_batch *plan = kvshm_plan_batch(planner->leader);
    const struct kvshm_stats *stats = kvshm_leader_stats(planner->leader);

    if (kvs_request_set_is_planned(planner->requests))
        return KVS_FAIL(KVSHM_INVALID, "step %" PRIu64 " is planned: publish or cancel it",
                        plan->step);
    if (stats->published - stats->committed == planner->pool->steps_in_flight)
        return KVS_FAIL(KVSHM_WAIT, "nothing can run until step %" PRIu64 " commits",
                        stats->committed + 1);

    enum kvshm_status status = end_transfers(planner->leader, stats, plan);
    if (status)
        return status;
    kvs_request_set_begin_plan(planner->requests);
    planner->must_retry = false;
    status = fill(planner, plan);
    kvs_request_set_end_plan(planner->requests);
    if (status)
        kvs_request_set_withdraw(planner->requests);
    else if (!plan->n_entries)
        status = judge_empty_plan(planner, plan);
    return status;
}
