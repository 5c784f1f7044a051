/* SPDX-License-Identifier: Apache-2.0 */
/* Making a scheduler, and how requests enter and leave it. */
#include <stdlib.h>
#include <string.h>

#include "src/base/opts.h"
#include "src/sched/scheduler.h"

static bool make_room_for_request(struct kvshm_sched *sched)
{
    if (sched->waiting.n + sched->running.n < sched->waiting_capacity)
        return true;

    uint32_t capacity = kvs_max(64, 2 * sched->waiting_capacity);
    struct kvs_request **items =
        reallocarray(sched->waiting.items, capacity, sizeof(struct kvs_request *));
    if (items)
        sched->waiting.items = items;
    if (!items || !kvs_request_table_resize(&sched->table, 4 * capacity))
        return false;
    sched->waiting_capacity = capacity;
    return true;
}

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
        made->batch = calloc(pool->max_seqs, sizeof(*made->batch));
        made->slot_opts = (struct kvshm_slot_opts){
            .size = sizeof(made->slot_opts),
            .flags = KVSHM_SLOT_ALIGN,
            .lookahead_tokens = own.lookahead_tokens,
        };
        made->outputs =
            calloc((size_t)pool->max_seqs * (1 + pool->draft_tokens), sizeof(*made->outputs));
    }
    if (!made || !made->running.items || !made->batch || !made->outputs ||
        !make_room_for_request(made)) {
        kvshm_sched_close(made);
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a scheduler");
    }
    *sched = made;
    return KVSHM_OK;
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

void kvs_request_requeue(struct kvshm_sched *sched, struct kvs_request *request, bool running)
{
    dequeue(sched, request);
    enqueue(sched, request, running);
}

static void forget(struct kvshm_sched *sched, struct kvs_request *request)
{
    kvs_request_table_remove(&sched->table, request);
    dequeue(sched, request);
    free(request);
}

void kvs_request_end(struct kvshm_sched *sched, struct kvs_request *request)
{
    kvshm_seq_free(sched->leader, request->seq);
    forget(sched, request);
}

bool kvs_sched_has_planned(const struct kvshm_sched *sched)
{
    const struct kvshm_batch *plan = kvshm_plan_batch(sched->leader);

    for (uint32_t i = 0; i < plan->n_entries; i++)
        if (kvs_request_table_find(&sched->table, plan->seqs[i]))
            return true;
    return false;
}

/* The engine's own entries stay, unless one has hit blocks that a request was to write. */
void kvs_sched_withdraw(struct kvshm_sched *sched)
{
    const struct kvshm_batch *plan = kvshm_plan_batch(sched->leader);

    for (uint32_t i = plan->n_entries; plan->n_entries && i--;)
        if (kvs_request_table_find(&sched->table, plan->seqs[i]) &&
            kvshm_seq_withdraw(sched->leader, plan->seqs[i]) != KVSHM_OK)
            kvshm_plan_cancel(sched->leader);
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

    if (sched->running.n || sched->waiting.n)
        kvs_sched_withdraw(sched);
    close_queue(sched, &sched->running);
    close_queue(sched, &sched->waiting);
    free(sched->table.buckets);
    free(sched->batch);
    free(sched->outputs);
    free(sched);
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
        make_room_for_request(sched) ? malloc(sizeof(*request) + stop_bytes) : NULL;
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
    kvs_request_table_add(&sched->table, request);
    enqueue(sched, request, false);
    if (seq)
        *seq = request->seq;
    return KVSHM_OK;
}

enum kvshm_status kvshm_sched_abort(struct kvshm_sched *sched, kvshm_seq seq)
{
    if (!sched)
        return KVS_FAIL_NULL("sched");

    struct kvs_request *request = kvs_request_table_find(&sched->table, seq);
    if (!request)
        return KVS_FAIL(KVSHM_STALE,
                        "sequence %#" PRIx64 " is not an unfinished request of this scheduler",
                        seq);

    enum kvshm_status status = kvshm_seq_free(sched->leader, seq);
    if (!status || status == KVSHM_STALE)
        forget(sched, request);
    return status;
}

const struct kvshm_sched_stats *kvshm_sched_stats(struct kvshm_sched *sched)
{
    if (!sched)
        return NULL;

    sched->stats = (struct kvshm_sched_stats){sched->preemptions, sched->waiting_tokens,
                                              sched->waiting.n, sched->running.n};
    return &sched->stats;
}
