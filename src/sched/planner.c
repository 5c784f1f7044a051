/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Continuous batching. Running requests are served first, in order of urgency; when blocks run
 * out, the least urgent is preempted. Waiting requests are admitted in the same order, with what is
 * left of the step, and the first that does not fit holds up the rest, so none starves.
 *
 * A request's progress is never copied here but read from its sequence. So the engine can cancel a
 * plan, discard steps, or preempt or free a request's sequence, without a word to the scheduler.
 */
#include "src/sched/scheduler.h"

/* Whether the engine has freed its sequence, or has committed its last token itself. */
static bool is_over(const struct kvs_request *request, const struct kvshm_seq_info *info)
{
    return !info || info->n_tokens > request->compute_tokens ||
           info->committed_tokens >= info->n_tokens;
}

/* What the request can have of a step with `budget` tokens left. */
static uint32_t next_chunk(const struct kvshm_sched *sched, const struct kvs_request *request,
                           const struct kvshm_seq_info *info, uint32_t budget)
{
    if (info->planned_tokens >= request->compute_tokens || info->n_drafts ||
        info->load == KVSHM_LOAD_OPEN)
        return 0;

    uint32_t left = kvs_max(kvs_excess(info->n_tokens, info->planned_tokens), 1);
    return kvs_min(left, kvs_min(budget, sched->chunk_tokens));
}

/* Drafts follow a decoded token. The first output has none: no drafter has run before it. */
static uint32_t next_drafts(const struct kvshm_sched *sched, const struct kvs_request *request,
                            const struct kvshm_seq_info *info, uint32_t budget)
{
    uint32_t end = info->planned_tokens + 1;

    if (!sched->pool->draft_tokens || end < info->n_tokens || end <= request->prompt_tokens)
        return 0;
    return kvs_min(sched->pool->draft_tokens,
                   kvs_min(kvs_excess(budget, 1), kvs_excess(request->compute_tokens, end)));
}

/* Whether a running request has its last step planned, and so is likely to release its blocks. */
static bool any_is_ending(const struct kvshm_sched *sched)
{
    for (uint32_t i = 0; i < sched->running.n; i++) {
        const struct kvs_request *request = sched->running.items[i];
        const struct kvshm_seq_info *info = kvs_request_info(sched, request);

        if (info && info->planned_tokens >= request->compute_tokens)
            return true;
    }
    return false;
}

/* Neighbours among the running requests that all get the same. Their handles are in sched->batch.
 */
struct batch {
    uint32_t first; /* its place in the running list */
    uint32_t n_requests;
    uint32_t n_tokens; /* for each; a batch of several requests decodes */
    uint32_t n_drafts;
};

/* The longest batch from `first` on. It is empty if that request no longer runs. */
static struct batch find_batch(struct kvshm_sched *sched, uint32_t first, uint32_t budget)
{
    struct batch batch = {.first = first};

    for (uint32_t i = first; i < sched->running.n; i++) {
        struct kvs_request *request = sched->running.items[i];
        const struct kvshm_seq_info *info = kvs_request_info(sched, request);

        if (is_over(request, info) || info->state != KVSHM_SEQ_RUNNING)
            break;
        if (!request->has_committed) /* its load may have come short */
            request->hit_tokens = kvs_min(request->hit_tokens, info->planned_tokens);

        uint32_t n_tokens = next_chunk(sched, request, info, budget);
        uint32_t n_drafts = next_drafts(sched, request, info, budget);
        if (i > first && (batch.n_tokens != 1 || n_tokens != 1 || n_drafts != batch.n_drafts))
            break;
        batch.n_tokens = n_tokens;
        batch.n_drafts = n_drafts;
        sched->batch[batch.n_requests++] = request->seq;
        budget -= n_tokens + n_drafts;
    }
    return batch;
}

/* Extend n requests from the batch's `at` on. The leader decodes fastest without options. */
static enum kvshm_status extend(struct kvshm_sched *sched, const struct batch *batch, uint32_t at,
                                uint32_t n, uint32_t *n_done)
{
    struct kvshm_slot_opts opts = sched->slot_opts;
    bool decodes = batch->n_tokens == 1;
    bool is_plain = decodes && !batch->n_drafts && !opts.lookahead_tokens;

    opts.draft_tokens = batch->n_drafts;
    return kvshm_seq_extend_many(sched->leader, sched->batch + at,
                                 decodes ? NULL : &batch->n_tokens, n, is_plain ? NULL : &opts,
                                 n_done);
}

/*
 * The batch's request `at` lacks blocks. Preempt from the end of the list, where nothing is planned
 * yet, until it is extended. KVSHM_NO_ROOM means that it was its own victim.
 */
static enum kvshm_status preempt_for(struct kvshm_sched *sched, const struct batch *batch,
                                     uint32_t at)
{
    enum kvshm_status status = any_is_ending(sched) ? KVSHM_WAIT : KVSHM_NO_ROOM;

    while (status == KVSHM_NO_ROOM && batch->first + at < sched->running.n) {
        struct kvs_request *victim = sched->running.items[sched->running.n - 1];

        if (is_over(victim, kvs_request_info(sched, victim))) {
            kvs_request_end(sched, victim);
        } else {
            kvshm_seq_preempt(sched->leader, victim->seq);
            kvs_request_requeue(sched, victim, false);
            sched->preemptions++;
        }
        if (batch->first + at < sched->running.n)
            status = extend(sched, batch, at, 1, NULL);
    }
    return status;
}

/* *starved: a running request lacked blocks, so none may go to a new one. */
static enum kvshm_status plan_batch(struct kvshm_sched *sched, const struct batch *batch,
                                    bool *starved)
{
    uint32_t end = batch->n_tokens ? batch->n_requests : 0;

    for (uint32_t at = 0, n_done; at < end; at += n_done + 1) {
        enum kvshm_status status = extend(sched, batch, at, end - at, &n_done);

        *starved |= status != KVSHM_OK;
        if (status == KVSHM_NO_ROOM)
            status = preempt_for(sched, batch, at + n_done);
        if (status && status != KVSHM_WAIT && status != KVSHM_NO_ROOM)
            return status;
        end = kvs_min(end, sched->running.n - batch->first); /* less the victims */
    }
    return KVSHM_OK;
}

static enum kvshm_status plan_running(struct kvshm_sched *sched, const struct kvshm_batch *plan,
                                      bool *starved)
{
    enum kvshm_status status = KVSHM_OK;

    for (uint32_t i = 0; !status && i < sched->running.n;) {
        struct kvs_request *request = sched->running.items[i];
        const struct batch batch =
            find_batch(sched, i, sched->pool->max_step_tokens - plan->n_tokens);

        if (batch.n_requests)
            status = plan_batch(sched, &batch, starved);
        else if (is_over(request, kvs_request_info(sched, request)))
            kvs_request_end(sched, request);
        else
            kvs_request_requeue(sched, request, false);
        i += batch.n_requests;
    }
    return status;
}

static struct kvs_refusal refusal_now(struct kvshm_sched *sched, const struct kvs_request *request)
{
    const struct kvshm_stats *stats = kvshm_leader_stats(sched->leader);

    return (struct kvs_refusal){request->seq, stats->cached_blocks + stats->empty_blocks,
                                stats->used_rows};
}

/*
 * An attempt costs a lookup of the whole prompt, which a decode step must not pay again and again.
 * So it is repeated only once blocks or rows have come free, or a prefill may have added to its
 * hit.
 */
static bool is_still_refused(struct kvshm_sched *sched, const struct kvs_request *request,
                             const struct kvshm_batch *plan)
{
    const struct kvs_refusal now = refusal_now(sched, request);

    return now.seq == sched->refusal.seq && now.n_free <= sched->refusal.n_free &&
           now.used_rows == sched->refusal.used_rows && plan->n_entries &&
           plan->n_tokens == plan->n_samples;
}

static enum kvshm_status plan_waiting(struct kvshm_sched *sched, const struct kvshm_batch *plan)
{
    while (sched->waiting.n && sched->running.n < sched->pool->max_seqs &&
           plan->n_tokens < sched->pool->max_step_tokens) {
        struct kvs_request *request = sched->waiting.items[0];
        const struct kvshm_seq_info *info = kvs_request_info(sched, request);
        struct kvshm_entry entry;

        if (is_over(request, info)) {
            kvs_request_end(sched, request);
            continue;
        }
        if (info->state == KVSHM_SEQ_RUNNING) { /* the engine has admitted it */
            kvs_request_requeue(sched, request, true);
            continue;
        }
        if (is_still_refused(sched, request, plan))
            return KVSHM_OK;

        enum kvshm_status status = kvshm_seq_admit(sched->leader, request->seq, sched->chunk_tokens,
                                                   &sched->slot_opts, &entry);
        sched->refusal =
            status == KVSHM_NO_ROOM ? refusal_now(sched, request) : (struct kvs_refusal){0};
        if (status)
            return status == KVSHM_NO_ROOM || status == KVSHM_WAIT ? KVSHM_OK : status;
        if (!request->has_committed)
            request->hit_tokens = entry.computed_tokens;
        kvs_request_requeue(sched, request, true);
    }
    return KVSHM_OK;
}

/* With no step in flight, no commit will do this. A slow transfer must not hold up the plan. */
static enum kvshm_status end_transfers(struct kvshm_sched *sched, const struct kvshm_batch *plan)
{
    const struct kvshm_stats *stats = kvshm_leader_stats(sched->leader);

    if (stats->published > stats->committed || !stats->n_ranks ||
        stats->open_transfers == plan->n_transfers)
        return KVSHM_OK;

    enum kvshm_status status = kvshm_transfer_wait(sched->leader, 0);
    return status == KVSHM_TIMED_OUT || status == KVSHM_STALLED ? KVSHM_OK : status;
}

enum kvshm_status kvshm_sched_plan(struct kvshm_sched *sched)
{
    if (!sched)
        return KVS_FAIL_NULL("sched");

    const struct kvshm_batch *plan = kvshm_plan_batch(sched->leader);
    uint64_t oldest = kvshm_leader_stats(sched->leader)->committed + 1;
    uint64_t in_flight = plan->step - oldest;
    if (kvs_sched_has_planned(sched))
        return KVS_FAIL(KVSHM_INVALID, "step %" PRIu64 " is planned: publish or cancel it",
                        plan->step);

    bool starved = false;
    enum kvshm_status status = end_transfers(sched, plan);
    bool can_publish = in_flight < sched->pool->steps_in_flight;
    if (!status && can_publish) {
        status = plan_running(sched, plan, &starved);
        if (!status && !starved)
            status = plan_waiting(sched, plan);
    }
    if (status)
        kvs_sched_withdraw(sched);
    else if (!can_publish || (!plan->n_entries && in_flight))
        status = KVS_FAIL(KVSHM_WAIT, "nothing can run until step %" PRIu64 " commits", oldest);
    else if (!plan->n_entries && !plan->n_transfers &&
             kvshm_leader_stats(sched->leader)->open_transfers)
        status = KVS_FAIL(KVSHM_WAIT, "nothing can run until a transfer ends");
    return status;
}
