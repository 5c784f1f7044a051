/* SPDX-License-Identifier: Apache-2.0 */
#include "src/sched/running.h"

#include <string.h>

#include "src/base/arith.h"
#include "src/sched/preempt.h"

/* For one call. A refusal wastes the search for the end of a run, so that search is bounded. */
#define MOST_STEADY 1024U

/*
 * The tokens that the request gets in this step. Zero while it waits for a load, for its drafts to
 * be verified or for a token that it may not plan ahead of, and once all its tokens are planned.
 */
static uint32_t next_chunk(const struct kvs_pass *pass, const struct kvs_request *request,
                           const struct kvshm_seq_info *info)
{
    if (info->planned_tokens >= request->compute_tokens || info->n_drafts ||
        info->load == KVSHM_LOAD_OPEN)
        return 0;

    uint32_t left = kvs_max(kvs_excess(info->n_tokens, info->planned_tokens), request->plans_ahead);
    return kvs_min(left, kvs_min(kvs_pass_budget(pass), pass->planner->chunk_tokens));
}

/* The draft tokens that go with its next decode. A prefill gets none, as no drafter has run yet. */
static uint32_t next_drafts(const struct kvs_pass *pass, const struct kvs_request *request,
                            const struct kvshm_seq_info *info)
{
    uint32_t end = info->planned_tokens + 1;

    if (end < info->n_tokens || end <= request->output.prompt_tokens)
        return 0;
    return kvs_min(
        pass->planner->pool->draft_tokens,
        kvs_min(kvs_excess(kvs_pass_budget(pass), 1), kvs_excess(request->compute_tokens, end)));
}

/*
 * Whether the request decodes in this step. In a full pipeline its turn comes within `depth` plans.
 * It does so too if the engine keeps fewer steps in flight, and the same requests always come
 * first.
 */
static bool takes_turn(struct kvs_pass *pass, struct kvs_request *request)
{
    if (!pass->decodes_left && ++request->n_skips < pass->planner->depth)
        return false;
    pass->decodes_left -= pass->decodes_left > 0;
    request->n_skips = 0;
    return true;
}

static enum kvshm_status extend(struct kvs_pass *pass, struct kvs_request *request,
                                const struct kvshm_seq_info *info)
{
    struct kvshm_slot_opts opts = kvs_pass_slot_opts(pass);
    uint32_t n_tokens = next_chunk(pass, request, info);
    enum kvshm_status status = KVSHM_OK;

    if (!request->has_committed) /* a failed load can have shortened its hit */
        request->output.hit_tokens = kvs_min(request->output.hit_tokens, info->planned_tokens);
    if (info->n_tokens > request->output.prompt_tokens) /* the engine may have committed that */
        kvs_request_set_unpark(pass->planner->requests, request);
    if (n_tokens && info->planned_tokens + 1 == info->n_tokens && !takes_turn(pass, request))
        return KVSHM_OK;
    opts.draft_tokens = next_drafts(pass, request, info);
    while (n_tokens && (status = kvshm_seq_extend(pass->planner->leader, request->seq, n_tokens,
                                                  &opts)) == KVSHM_NO_ROOM) {
        pass->admits = false;
        pass->is_short = true;
        if ((status = kvs_preempt_for_running(pass)))
            break;
    }
    if (status == KVSHM_WAIT) {
        kvs_pass_await_room(pass, request);
        pass->is_short = true;
    }
    return status == KVSHM_WAIT || status == KVSHM_NO_ROOM ? KVSHM_OK : status;
}

/* Look at what has become of the next request, and give it what it needs. */
static enum kvshm_status plan_one(struct kvs_pass *pass)
{
    struct kvs_request_set *requests = pass->planner->requests;
    struct kvs_request *request = pass->running->items[pass->next];
    const struct kvshm_seq_info *info = kvs_request_info(requests->leader, request);
    enum kvshm_status status = KVSHM_OK;

    pass->running->is_steady[pass->next] = false;
    if (kvs_request_is_over(request, info))
        kvs_request_set_drop(requests, request);
    else if (info->state != KVSHM_SEQ_RUNNING)
        kvs_request_set_move(requests, request, KVS_PLACE_WAITING);
    else
        status = extend(pass, request, info);
    pass->next = kvs_min(pass->next + 1, pass->end);
    return status;
}

/*
 * Decode the next steady requests, in one call and without looking at them. The leader refuses any
 * for which that is wrong. Returns how many were planned.
 */
static uint32_t plan_steady(struct kvs_pass *pass, int32_t priority)
{
    struct kvshm_slot_opts opts = kvs_pass_slot_opts(pass);
    bool *is_steady = pass->running->is_steady + pass->next;
    uint32_t n_done = 0;

    if (!*is_steady || pass->is_short)
        return 0;
    opts.draft_tokens = pass->planner->pool->draft_tokens;

    uint32_t n = kvs_min(kvs_pass_end_of_priority(pass, priority) - pass->next,
                         kvs_pass_budget(pass) / (1 + opts.draft_tokens));
    const bool *other = memchr(is_steady, false, kvs_min(n, MOST_STEADY));
    n = other ? (uint32_t)(other - is_steady) : kvs_min(n, MOST_STEADY);
    kvshm_seq_extend_many(pass->planner->leader, pass->running->seqs + pass->next, NULL, n, &opts,
                          &n_done);
    if (opts.draft_tokens) /* they cannot go on until their drafts are verified */
        memset(is_steady, false, n_done);
    if (n_done < n)
        is_steady[n_done] = false;
    return n_done;
}

enum kvshm_status kvs_running_plan(struct kvs_pass *pass, int32_t priority)
{
    uint32_t n_done = plan_steady(pass, priority);

    pass->next += n_done;
    return n_done ? KVSHM_OK : plan_one(pass);
}
