/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Continuous batching. Running requests are served first, in order of urgency; when blocks run
 * out, the least urgent is preempted. Waiting requests are admitted in the same order, with what is
 * left of the step, and the first that does not fit holds up the rest, so none starves.
 *
 * A request's progress is never copied here but read from its sequence, so a plan that the engine
 * cancels, or steps that it discards, need no word to the scheduler.
 */
#include <stdlib.h>
#include <string.h>

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/sched/queue.h"

struct kvshm_sched {
    struct kvshm_leader *leader;
    const struct kvshm_pool_info *pool;
    uint32_t chunk_tokens;
    struct kvshm_slot_opts slot_opts;
    struct kvs_queue running;
    struct kvs_queue waiting;
    uint32_t waiting_capacity; /* enough for every request, so that preempting cannot fail */
    uint64_t n_arrivals;
    uint64_t preemptions;
    uint64_t waiting_tokens;
    struct refusal {
        kvshm_seq seq;
        uint32_t n_free;
        uint32_t used_rows;
    } refusal; /* the last admission that lacked room */
    struct kvshm_output *outputs;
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
        made->chunk_tokens = kvs_or_default(own.chunk_tokens, pool->max_step_tokens);
        made->running.items = calloc(pool->max_seqs, sizeof(struct kvs_request *));
        made->slot_opts = (struct kvshm_slot_opts){
            .size = sizeof(made->slot_opts),
            .flags = KVSHM_SLOT_ALIGN,
            .lookahead_tokens = own.lookahead_tokens,
        };
        made->outputs =
            calloc((size_t)pool->max_seqs * (1 + pool->draft_tokens), sizeof(*made->outputs));
    }
    if (!made || !made->running.items || !made->outputs) {
        kvshm_sched_close(made);
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a scheduler");
    }
    *sched = made;
    return KVSHM_OK;
}

/* NULL if the handle is stale, or is not of a scheduler's request. */
static const struct kvshm_seq_info *info_of(const struct kvshm_sched *sched, kvshm_seq seq)
{
    const struct kvshm_seq_info *info;

    return kvshm_seq_get(sched->leader, seq, &info) == KVSHM_OK && info->user ? info : NULL;
}

static void enqueue(struct kvshm_sched *sched, struct kvs_request *request, bool running)
{
    request->running = running;
    if (running) {
        kvs_list_add(&sched->running, request);
    } else {
        kvs_heap_add(&sched->waiting, request);
        sched->waiting_tokens += request->prompt_tokens;
    }
}

static void dequeue(struct kvshm_sched *sched, struct kvs_request *request)
{
    if (request->running) {
        kvs_list_remove(&sched->running, request);
    } else {
        kvs_heap_remove(&sched->waiting, request);
        sched->waiting_tokens -= request->prompt_tokens;
    }
}

static void requeue(struct kvshm_sched *sched, struct kvs_request *request, bool running)
{
    dequeue(sched, request);
    enqueue(sched, request, running);
}

static void forget(struct kvshm_sched *sched, struct kvs_request *request)
{
    dequeue(sched, request);
    free(request);
}

static void close_queue(struct kvshm_sched *sched, struct kvs_queue *queue)
{
    for (uint32_t i = 0; i < queue->n; i++) {
        kvshm_seq_free(sched->leader, queue->items[i]->seq);
        free(queue->items[i]);
    }
    free(queue->items);
}

void kvshm_sched_close(struct kvshm_sched *sched)
{
    if (!sched)
        return;

    kvshm_plan_cancel(sched->leader);
    close_queue(sched, &sched->running);
    close_queue(sched, &sched->waiting);
    free(sched->outputs);
    free(sched);
}

static bool make_room_to_wait(struct kvshm_sched *sched)
{
    if (sched->waiting.n + sched->running.n < sched->waiting_capacity)
        return true;

    uint32_t capacity = kvs_max(64, 2 * sched->waiting_capacity);
    struct kvs_request **items =
        reallocarray(sched->waiting.items, capacity, sizeof(struct kvs_request *));
    if (!items)
        return false;
    sched->waiting.items = items;
    sched->waiting_capacity = capacity;
    return true;
}

static enum kvshm_status check_request(const struct kvshm_sched *sched,
                                       const struct kvshm_request_opts *opts)
{
    uint64_t prompt_tokens = (uint64_t)opts->parent_tokens + opts->n_tokens;

    if (prompt_tokens + opts->output_tokens > sched->pool->max_seq_tokens)
        return KVS_FAIL(
            KVSHM_NEVER_FITS,
            "request %" PRIu64 ": %" PRIu64 " prompt and %u output tokens are more than "
            "the %u that a sequence can have",
            opts->request_id, prompt_tokens, opts->output_tokens, sched->pool->max_seq_tokens);
    if (opts->n_stop_tokens > KVSHM_MAX_TOKENS || (opts->n_stop_tokens && !opts->stop_tokens))
        return KVS_FAIL(KVSHM_INVALID, "request %" PRIu64 ": it cannot have %u stop tokens at %p",
                        opts->request_id, opts->n_stop_tokens, (const void *)opts->stop_tokens);
    return KVSHM_OK;
}

enum kvshm_status kvshm_sched_submit(struct kvshm_sched *sched,
                                     const struct kvshm_request_opts *opts, kvshm_seq *seq)
{
    struct kvshm_request_opts own;

    if (!sched)
        return KVS_FAIL_NULL("sched");

    enum kvshm_status status = kvs_opts_copy(&own, sizeof(own), opts, "kvshm_request_opts");
    if (!status)
        status = check_request(sched, &own);
    if (status)
        return status;

    size_t stop_bytes = own.n_stop_tokens * sizeof(uint32_t);
    struct kvs_request *request =
        make_room_to_wait(sched) ? malloc(sizeof(*request) + stop_bytes) : NULL;
    if (!request)
        return KVS_FAIL(KVSHM_NO_MEMORY, "request %" PRIu64 ": out of memory", own.request_id);
    *request = (struct kvs_request){
        .arrival = sched->n_arrivals++,
        .priority = own.priority,
        .prompt_tokens = own.parent_tokens + own.n_tokens,
        .output_tokens = own.output_tokens,
        .compute_tokens = own.parent_tokens + own.n_tokens + kvs_excess(own.output_tokens, 1),
        .n_stop_tokens = own.n_stop_tokens,
    };
    if (stop_bytes)
        memcpy(request->stop_tokens, own.stop_tokens, stop_bytes);

    const struct kvshm_seq_opts seq_opts = {
        .size = sizeof(seq_opts),
        .flags = own.flags,
        .request_id = own.request_id,
        .tokens = own.tokens,
        .n_tokens = own.n_tokens,
        .max_tokens = request->compute_tokens,
        .user = request,
        .keys = own.keys,
        .parent = own.parent,
        .parent_tokens = own.parent_tokens,
        .encoder_tokens = own.encoder_tokens,
    };
    status = kvshm_seq_create(sched->leader, &seq_opts, &request->seq);
    if (status) {
        free(request);
        return status;
    }
    enqueue(sched, request, false);
    if (seq)
        *seq = request->seq;
    return KVSHM_OK;
}

enum kvshm_status kvshm_sched_abort(struct kvshm_sched *sched, kvshm_seq seq)
{
    if (!sched)
        return KVS_FAIL_NULL("sched");

    const struct kvshm_seq_info *info = info_of(sched, seq);
    if (!info)
        return KVS_FAIL(KVSHM_STALE, "sequence %#" PRIx64 " is not of an unfinished request", seq);

    struct kvs_request *request = info->user;
    enum kvshm_status status = kvshm_seq_free(sched->leader, seq);
    if (!status)
        forget(sched, request);
    return status;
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

    if (end < info->n_tokens || end <= request->prompt_tokens)
        return 0;
    return kvs_min(sched->pool->draft_tokens,
                   kvs_min(kvs_excess(budget, 1), kvs_excess(request->compute_tokens, end)));
}

/* Whether a running request has its last step planned, and so is likely to release its blocks. */
static bool any_is_ending(const struct kvshm_sched *sched)
{
    for (uint32_t i = 0; i < sched->running.n; i++) {
        const struct kvs_request *request = sched->running.items[i];
        const struct kvshm_seq_info *info = info_of(sched, request->seq);

        if (info && info->planned_tokens >= request->compute_tokens)
            return true;
    }
    return false;
}

/*
 * Extend the request, preempting from the end of the list, where nothing is planned yet.
 * KVSHM_NO_ROOM means that it was its own victim.
 */
static enum kvshm_status extend_or_preempt(struct kvshm_sched *sched, struct kvs_request *request,
                                           uint32_t n_tokens, uint32_t n_drafts)
{
    struct kvshm_slot_opts opts = sched->slot_opts;

    opts.draft_tokens = n_drafts;

    enum kvshm_status status = kvshm_seq_extend(sched->leader, request->seq, n_tokens, &opts);

    if (status == KVSHM_NO_ROOM && any_is_ending(sched))
        return KVSHM_WAIT;
    while (status == KVSHM_NO_ROOM) {
        struct kvs_request *victim = sched->running.items[sched->running.n - 1];

        status = kvshm_seq_preempt(sched->leader, victim->seq);
        if (status)
            return status;
        requeue(sched, victim, false);
        sched->preemptions++;
        if (victim == request)
            return KVSHM_NO_ROOM;
        status = kvshm_seq_extend(sched->leader, request->seq, n_tokens, &opts);
    }
    return status;
}

/* *starved: a running request lacked blocks, so none may go to a new one. */
static enum kvshm_status plan_running(struct kvshm_sched *sched, const struct kvshm_batch *plan,
                                      bool *starved)
{
    uint64_t preemptions = sched->preemptions;

    for (uint32_t i = 0; i < sched->running.n;) {
        struct kvs_request *request = sched->running.items[i];
        const struct kvshm_seq_info *info = info_of(sched, request->seq);

        if (!info)
            return KVS_FAIL(KVSHM_STALE, "a request's sequence was freed without the scheduler");
        if (info->state != KVSHM_SEQ_RUNNING) {
            requeue(sched, request, false);
            continue;
        }

        if (!request->has_committed) /* its load may have come short */
            request->hit_tokens = kvs_min(request->hit_tokens, info->planned_tokens);

        uint32_t budget = sched->pool->max_step_tokens - plan->n_tokens;
        uint32_t n_tokens = next_chunk(sched, request, info, budget);
        enum kvshm_status status = KVSHM_OK;
        if (n_tokens)
            status = extend_or_preempt(sched, request, n_tokens,
                                       next_drafts(sched, request, info, budget));
        if (status && status != KVSHM_WAIT && status != KVSHM_NO_ROOM)
            return status;
        *starved |= status || sched->preemptions != preemptions;
        i++;
    }
    return KVSHM_OK;
}

static struct refusal refusal_now(struct kvshm_sched *sched, const struct kvs_request *request)
{
    const struct kvshm_stats *stats = kvshm_leader_stats(sched->leader);

    return (struct refusal){request->seq, stats->cached_blocks + stats->empty_blocks,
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
    const struct refusal now = refusal_now(sched, request);

    return now.seq == sched->refusal.seq && now.n_free <= sched->refusal.n_free &&
           now.used_rows == sched->refusal.used_rows && plan->n_entries &&
           plan->n_tokens == plan->n_samples;
}

static enum kvshm_status plan_waiting(struct kvshm_sched *sched, const struct kvshm_batch *plan)
{
    while (sched->waiting.n && sched->running.n < sched->pool->max_seqs &&
           plan->n_tokens < sched->pool->max_step_tokens) {
        struct kvs_request *request = sched->waiting.items[0];
        struct kvshm_entry entry;

        if (is_still_refused(sched, request, plan))
            return KVSHM_OK;

        enum kvshm_status status = kvshm_seq_admit(sched->leader, request->seq, sched->chunk_tokens,
                                                   &sched->slot_opts, &entry);
        sched->refusal =
            status == KVSHM_NO_ROOM ? refusal_now(sched, request) : (struct refusal){0};
        if (status)
            return status == KVSHM_NO_ROOM || status == KVSHM_WAIT ? KVSHM_OK : status;
        if (!request->has_committed)
            request->hit_tokens = entry.computed_tokens;
        requeue(sched, request, true);
    }
    return KVSHM_OK;
}

/* With no step in flight, no commit will do this. */
static enum kvshm_status end_transfers(struct kvshm_sched *sched, const struct kvshm_batch *plan)
{
    const struct kvshm_stats *stats = kvshm_leader_stats(sched->leader);

    if (stats->published > stats->committed || !stats->n_ranks ||
        stats->open_transfers == plan->n_transfers)
        return KVSHM_OK;

    enum kvshm_status status = kvshm_transfer_wait(sched->leader, 0);
    return status == KVSHM_TIMED_OUT ? KVSHM_OK : status;
}

enum kvshm_status kvshm_sched_plan(struct kvshm_sched *sched)
{
    if (!sched)
        return KVS_FAIL_NULL("sched");

    const struct kvshm_batch *plan = kvshm_plan_batch(sched->leader);
    uint64_t oldest = kvshm_leader_stats(sched->leader)->committed + 1;
    uint64_t in_flight = plan->step - oldest;
    if (plan->n_entries)
        return KVS_FAIL(KVSHM_INVALID, "step %" PRIu64 " is planned: publish or cancel it",
                        plan->step);

    bool starved = false;
    enum kvshm_status status = end_transfers(sched, plan);
    if (!status && in_flight < sched->pool->steps_in_flight) {
        status = plan_running(sched, plan, &starved);
        if (!status && !starved)
            status = plan_waiting(sched, plan);
    }
    if (status)
        kvshm_plan_cancel(sched->leader);
    else if (!plan->n_entries && in_flight)
        status = KVS_FAIL(KVSHM_WAIT, "nothing can run until step %" PRIu64 " commits", oldest);
    else if (!plan->n_entries && !plan->n_transfers &&
             kvshm_leader_stats(sched->leader)->open_transfers)
        status = KVS_FAIL(KVSHM_WAIT, "nothing can run until a transfer ends");
    return status;
}

static enum kvshm_finish finish_of(const struct kvs_request *request, uint32_t n_tokens,
                                   uint32_t token)
{
    if (!request->output_tokens)
        return KVSHM_FINISH_LENGTH;
    if (token == KVSHM_NO_TOKEN)
        return KVSHM_FINISH_STOP;
    for (uint32_t i = 0; i < request->n_stop_tokens; i++)
        if (token == request->stop_tokens[i])
            return KVSHM_FINISH_STOP;
    return n_tokens - request->prompt_tokens < request->output_tokens ? KVSHM_FINISH_NONE
                                                                      : KVSHM_FINISH_LENGTH;
}

/* One output for each of the tokens that the entry has just appended, until one ends the request.
 */
static struct kvshm_output *emit(struct kvshm_sched *sched, const struct kvshm_seq_info *info,
                                 const struct kvshm_entry *entry, const uint32_t *tokens,
                                 struct kvshm_output *output)
{
    struct kvs_request *request = info->user;
    uint32_t n_tokens = entry->computed_tokens + entry->n_tokens - entry->n_drafts;

    do {
        uint32_t token = tokens && request->output_tokens ? *tokens++ : KVSHM_NO_TOKEN;
        enum kvshm_finish finish = finish_of(request, ++n_tokens, token);

        *output++ = (struct kvshm_output){info->request_id, token, finish, request->prompt_tokens,
                                          .hit_tokens = request->hit_tokens};
        if (finish) {
            kvshm_seq_free(sched->leader, request->seq);
            forget(sched, request);
            break;
        }
    } while (n_tokens < info->n_tokens);
    return output;
}

/* The batch has just committed. */
static uint32_t collect_outputs(struct kvshm_sched *sched, const struct kvshm_batch *batch,
                                const uint32_t *tokens)
{
    struct kvshm_output *output = sched->outputs;

    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const struct kvshm_entry *entry = &batch->entries[i];
        const struct kvshm_seq_info *info = info_of(sched, batch->seqs[i]);

        /* It may have ended while this step was in flight, or its load may have come short. */
        if (info && entry->n_tokens && info->load != KVSHM_LOAD_SHORT) {
            ((struct kvs_request *)info->user)->has_committed = true;
            if (entry->flags & KVSHM_ENTRY_SAMPLES)
                output = emit(sched, info, entry, tokens, output);
        }
        if (tokens)
            tokens += 1 + entry->n_drafts;
    }
    return (uint32_t)(output - sched->outputs);
}

enum kvshm_status kvshm_sched_commit(struct kvshm_sched *sched, const uint32_t *tokens,
                                     uint32_t n_tokens, const struct kvshm_output **outputs,
                                     uint32_t *n_outputs)
{
    const struct kvshm_batch *batch;

    if (!sched || !outputs || !n_outputs)
        return KVS_FAIL_NULL("sched, outputs or n_outputs");
    /* A request that ends here could not be freed if the open plan depended on it. */
    if (kvshm_plan_batch(sched->leader)->n_entries)
        return KVS_FAIL(KVSHM_INVALID, "publish or cancel the plan before committing");

    enum kvshm_status status = kvshm_step_wait(sched->leader, 0, &batch);
    if (!status || status == KVSHM_TIMED_OUT)
        status = kvshm_step_commit(sched->leader, tokens, n_tokens);
    if (status)
        return status;
    *outputs = sched->outputs;
    *n_outputs = collect_outputs(sched, batch, tokens);
    return KVSHM_OK;
}

const struct kvshm_sched_stats *kvshm_sched_stats(struct kvshm_sched *sched)
{
    if (!sched)
        return NULL;

    sched->stats = (struct kvshm_sched_stats){sched->preemptions, sched->waiting_tokens,
                                              sched->waiting.n, sched->running.n};
    return &sched->stats;
}
