/* SPDX-License-Identifier: Apache-2.0 */
/* Plans a step: extends the running requests, preempts if need be, and admits waiting ones. */
#include "src/sched/planner.h"

#include <stdlib.h>

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/base/opts.h"

bool kvs_planner_init(struct kvs_planner *planner, struct kvs_request_set *requests,
                      const struct kvshm_sched_opts *opts)
{
    const struct kvshm_pool_info *pool = kvshm_leader_pool(requests->leader);

    *planner = (struct kvs_planner){
        .leader = requests->leader,
        .pool = pool,
        .requests = requests,
        .chunk_tokens = kvs_or_default(opts->chunk_tokens, pool->max_step_tokens),
        .slot_opts = {.size = sizeof(planner->slot_opts),
                      .flags = KVSHM_SLOT_ALIGN,
                      .lookahead_tokens = opts->lookahead_tokens},
        .batch = calloc(pool->max_seqs, sizeof(*planner->batch)),
    };
    return planner->batch != NULL;
}

void kvs_planner_destroy(struct kvs_planner *planner)
{
    free(planner->batch);
}

/* Whether the engine has freed its sequence, or has committed its last token itself. */
static bool is_over(const struct kvs_request *request, const struct kvshm_seq_info *info)
{
    return !info || info->n_tokens > request->compute_tokens ||
           info->committed_tokens >= info->n_tokens;
}

/*
 * The tokens that the request gets in a step with `budget` tokens left. Zero while it waits for a
 * load or for its drafts to be verified, and once all its tokens are planned.
 */
static uint32_t next_chunk(const struct kvs_planner *planner, const struct kvs_request *request,
                           const struct kvshm_seq_info *info, uint32_t budget)
{
    if (info->planned_tokens >= request->compute_tokens || info->n_drafts ||
        info->load == KVSHM_LOAD_OPEN)
        return 0;

    uint32_t left = kvs_max(kvs_excess(info->n_tokens, info->planned_tokens), 1);
    return kvs_min(left, kvs_min(budget, planner->chunk_tokens));
}

/* The draft tokens that go with its next decode. A prefill gets none, as no drafter has run yet. */
static uint32_t next_drafts(const struct kvs_planner *planner, const struct kvs_request *request,
                            const struct kvshm_seq_info *info, uint32_t budget)
{
    uint32_t end = info->planned_tokens + 1;

    if (!planner->pool->draft_tokens || end < info->n_tokens || end <= request->prompt_tokens)
        return 0;
    return kvs_min(planner->pool->draft_tokens,
                   kvs_min(kvs_excess(budget, 1), kvs_excess(request->compute_tokens, end)));
}

/* Whether a running request has its last step planned, and so is likely to release its blocks. */
static bool any_is_ending(const struct kvs_planner *planner)
{
    const struct kvs_queue *running = &planner->requests->running;

    for (uint32_t i = 0; i < running->n; i++) {
        const struct kvs_request *request = running->items[i];
        const struct kvshm_seq_info *info = kvs_request_info(planner->leader, request);

        if (info && info->planned_tokens >= request->compute_tokens)
            return true;
    }
    return false;
}

/*
 * Consecutive running requests that get the same number of tokens and drafts, and so can be
 * extended in one call. Their sequences are in planner->batch.
 */
struct batch {
    uint32_t first; /* an index into the running queue */
    uint32_t n_requests;
    uint32_t n_tokens; /* for each request; 1 if there are several */
    uint32_t n_drafts;
};

/* Find the longest batch that starts at `first`. It is empty if that request no longer runs. */
static struct batch find_batch(struct kvs_planner *planner, uint32_t first, uint32_t budget)
{
    const struct kvs_queue *running = &planner->requests->running;
    struct batch batch = {.first = first};

    for (uint32_t i = first; i < running->n; i++) {
        struct kvs_request *request = running->items[i];
        const struct kvshm_seq_info *info = kvs_request_info(planner->leader, request);

        if (is_over(request, info) || info->state != KVSHM_SEQ_RUNNING)
            break;
        if (!request->has_committed) /* a failed load can have shortened its hit */
            request->hit_tokens = kvs_min(request->hit_tokens, info->planned_tokens);

        uint32_t n_tokens = next_chunk(planner, request, info, budget);
        uint32_t n_drafts = next_drafts(planner, request, info, budget);
        if (i > first && (batch.n_tokens != 1 || n_tokens != 1 || n_drafts != batch.n_drafts))
            break;
        batch.n_tokens = n_tokens;
        batch.n_drafts = n_drafts;
        planner->batch[batch.n_requests++] = request->seq;
        budget -= n_tokens + n_drafts;
    }
    return batch;
}

/* Extend n requests of the batch, from index `at`. A plain decode is fastest with NULL options. */
static enum kvshm_status extend(struct kvs_planner *planner, const struct batch *batch, uint32_t at,
                                uint32_t n, uint32_t *n_done)
{
    struct kvshm_slot_opts opts = planner->slot_opts;
    bool decodes = batch->n_tokens == 1;
    bool is_plain = decodes && !batch->n_drafts && !opts.lookahead_tokens;

    opts.draft_tokens = batch->n_drafts;
    return kvshm_seq_extend_many(planner->leader, planner->batch + at,
                                 decodes ? NULL : &batch->n_tokens, n, is_plain ? NULL : &opts,
                                 n_done);
}

/*
 * Request `at` of the batch lacks blocks. Preempt requests from the end of the running queue, where
 * nothing is planned yet, until it can be extended. KVSHM_NO_ROOM: it had to preempt itself.
 * KVSHM_WAIT: blocks will be released soon, so it sits this step out.
 */
static enum kvshm_status preempt_for(struct kvs_planner *planner, const struct batch *batch,
                                     uint32_t at)
{
    const struct kvs_queue *running = &planner->requests->running;
    enum kvshm_status status = any_is_ending(planner) ? KVSHM_WAIT : KVSHM_NO_ROOM;

    while (status == KVSHM_NO_ROOM && batch->first + at < running->n) {
        struct kvs_request *victim = running->items[running->n - 1];

        if (is_over(victim, kvs_request_info(planner->leader, victim))) {
            kvs_request_set_end(planner->requests, victim);
        } else {
            kvshm_seq_preempt(planner->leader, victim->seq);
            kvs_request_set_move(planner->requests, victim, false);
            planner->preemptions++;
        }
        if (batch->first + at < running->n)
            status = extend(planner, batch, at, 1, NULL);
    }
    return status;
}

/* *starved: a running request lacked blocks, so none may go to a new one. */
static enum kvshm_status plan_batch(struct kvs_planner *planner, const struct batch *batch,
                                    bool *starved)
{
    uint32_t end = batch->n_tokens ? batch->n_requests : 0;

    for (uint32_t at = 0, n_done; at < end; at += n_done + 1) {
        enum kvshm_status status = extend(planner, batch, at, end - at, &n_done);

        *starved |= status != KVSHM_OK;
        if (status == KVSHM_NO_ROOM)
            status = preempt_for(planner, batch, at + n_done);
        if (status && status != KVSHM_WAIT && status != KVSHM_NO_ROOM)
            return status;
        /* Drop the preempted ones. */
        end = kvs_min(end, planner->requests->running.n - batch->first);
    }
    return KVSHM_OK;
}

static enum kvshm_status plan_running(struct kvs_planner *planner, const struct kvshm_batch *plan,
                                      bool *starved)
{
    const struct kvs_queue *running = &planner->requests->running;
    enum kvshm_status status = KVSHM_OK;

    for (uint32_t i = 0; !status && i < running->n;) {
        struct kvs_request *request = running->items[i];
        const struct batch batch =
            find_batch(planner, i, planner->pool->max_step_tokens - plan->n_tokens);

        if (batch.n_requests)
            status = plan_batch(planner, &batch, starved);
        else if (is_over(request, kvs_request_info(planner->leader, request)))
            kvs_request_set_end(planner->requests, request);
        else
            kvs_request_set_move(planner->requests, request, false);
        i += batch.n_requests;
    }
    return status;
}

static struct kvs_refusal refusal_now(struct kvs_planner *planner,
                                      const struct kvs_request *request)
{
    const struct kvshm_stats *stats = kvshm_leader_stats(planner->leader);

    return (struct kvs_refusal){request->seq, stats->cached_blocks + stats->empty_blocks,
                                stats->used_rows};
}

/*
 * Whether admitting the request would fail as it did last time. An attempt looks up the whole
 * prompt, which is too slow for every decode step. So try again only when blocks or rows have come
 * free, or when a prefill may have lengthened the request's hit.
 */
static bool is_still_refused(struct kvs_planner *planner, const struct kvs_request *request,
                             const struct kvshm_batch *plan)
{
    const struct kvs_refusal now = refusal_now(planner, request);

    return now.seq == planner->refusal.seq && now.n_free <= planner->refusal.n_free &&
           now.used_rows == planner->refusal.used_rows && plan->n_entries &&
           plan->n_tokens == plan->n_samples;
}

static enum kvshm_status plan_waiting(struct kvs_planner *planner, const struct kvshm_batch *plan)
{
    while (planner->requests->waiting.n && planner->requests->running.n < planner->pool->max_seqs &&
           plan->n_tokens < planner->pool->max_step_tokens) {
        struct kvs_request *request = planner->requests->waiting.items[0];
        const struct kvshm_seq_info *info = kvs_request_info(planner->leader, request);
        struct kvshm_entry entry;

        if (is_over(request, info)) {
            kvs_request_set_end(planner->requests, request);
            continue;
        }
        if (info->state == KVSHM_SEQ_RUNNING) { /* the engine has admitted it */
            kvs_request_set_move(planner->requests, request, true);
            continue;
        }
        if (is_still_refused(planner, request, plan))
            return KVSHM_OK;

        enum kvshm_status status = kvshm_seq_admit(
            planner->leader, request->seq, planner->chunk_tokens, &planner->slot_opts, &entry);
        planner->refusal =
            status == KVSHM_NO_ROOM ? refusal_now(planner, request) : (struct kvs_refusal){0};
        if (status)
            return status == KVSHM_NO_ROOM || status == KVSHM_WAIT ? KVSHM_OK : status;
        if (!request->has_committed)
            request->hit_tokens = entry.computed_tokens;
        kvs_request_set_move(planner->requests, request, true);
    }
    return KVSHM_OK;
}

/*
 * Collect the transfers that have ended. A commit normally does that, but with no step in flight
 * none is coming. Never waits, so that a slow transfer does not hold up the plan.
 */
static enum kvshm_status end_transfers(struct kvs_planner *planner, const struct kvshm_batch *plan)
{
    const struct kvshm_stats *stats = kvshm_leader_stats(planner->leader);

    if (stats->published > stats->committed || !stats->n_ranks ||
        stats->open_transfers == plan->n_transfers)
        return KVSHM_OK;

    enum kvshm_status status = kvshm_transfer_wait(planner->leader, 0);
    return status == KVSHM_TIMED_OUT || status == KVSHM_STALLED ? KVSHM_OK : status;
}

enum kvshm_status kvs_planner_plan(struct kvs_planner *planner)
{
    const struct kvshm_batch *plan = kvshm_plan_batch(planner->leader);
    uint64_t oldest = kvshm_leader_stats(planner->leader)->committed + 1;
    uint64_t in_flight = plan->step - oldest;
    if (kvs_request_set_is_planned(planner->requests))
        return KVS_FAIL(KVSHM_INVALID, "step %" PRIu64 " is planned: publish or cancel it",
                        plan->step);

    bool starved = false;
    enum kvshm_status status = end_transfers(planner, plan);
    bool can_publish = in_flight < planner->pool->steps_in_flight;
    if (!status && can_publish) {
        status = plan_running(planner, plan, &starved);
        if (!status && !starved)
            status = plan_waiting(planner, plan);
    }
    if (status)
        kvs_request_set_withdraw(planner->requests);
    else if (!can_publish || (!plan->n_entries && in_flight))
        status = KVS_FAIL(KVSHM_WAIT, "nothing can run until step %" PRIu64 " commits", oldest);
    else if (!plan->n_entries && !plan->n_transfers &&
             kvshm_leader_stats(planner->leader)->open_transfers)
        status = KVS_FAIL(KVSHM_WAIT, "nothing can run until a transfer ends");
    return status;
}
