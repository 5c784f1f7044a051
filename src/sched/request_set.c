/* SPDX-License-Identifier: Apache-2.0 */
/* Keeps the table of requests and the two queues in step as requests come, move and go. */
#include "src/sched/request_set.h"

#include <stdlib.h>

#include "src/base/arith.h"
#include "src/base/error.h"

static bool make_room(struct kvs_request_set *set, uint32_t n_more)
{
    if (set->n_requests + n_more <= set->capacity)
        return true;

    uint32_t capacity = kvs_max(64, 2 * (set->n_requests + n_more));
    if (!kvs_heap_reserve(&set->waiting, capacity) || !kvs_list_reserve(&set->running, capacity) ||
        !kvs_request_table_resize(&set->table, 4 * capacity))
        return false;
    set->capacity = capacity;
    return true;
}

bool kvs_request_set_init(struct kvs_request_set *set, struct kvshm_leader *leader,
                          uint32_t max_running)
{
    *set = (struct kvs_request_set){.leader = leader};
    set->finished = calloc(max_running, sizeof(*set->finished));
    return set->finished && make_room(set, 1);
}

static void enqueue(struct kvs_request_set *set, struct kvs_request *request, enum kvs_place place)
{
    request->place = (uint8_t)place;
    if (place == KVS_PLACE_RUNNING) {
        kvs_list_add(&set->running, request);
        return;
    }
    set->waiting_tokens += request->output.prompt_tokens;
    if (place == KVS_PLACE_WAITING) {
        kvs_heap_add(&set->waiting, request);
    } else {
        request->next_parked = request->first_sample->next_parked;
        request->first_sample->next_parked = request;
    }
}

static void dequeue(struct kvs_request_set *set, struct kvs_request *request)
{
    if (request->place == KVS_PLACE_RUNNING) {
        kvs_list_remove(&set->running, request);
        return;
    }
    set->waiting_tokens -= request->output.prompt_tokens;
    if (request->place == KVS_PLACE_WAITING) {
        kvs_heap_remove(&set->waiting, request);
        return;
    }

    struct kvs_request *before = request->first_sample;
    while (before->next_parked != request)
        before = before->next_parked;
    before->next_parked = request->next_parked;
    request->next_parked = NULL;
}

static void abort_request(struct kvs_request_set *set, struct kvs_request *request)
{
    kvshm_seq_free(set->leader, request->seq);
    kvs_request_set_remove(set, request);
}

static void abort_samples(struct kvs_request_set *set, struct kvs_request *first)
{
    for (struct kvs_request *parked = first->next_parked, *next; parked; parked = next) {
        next = parked->next_parked;
        abort_request(set, parked);
    }
    abort_request(set, first);
}

enum kvshm_status kvs_request_set_add(struct kvs_request_set *set,
                                      const struct kvshm_request_opts *opts, kvshm_seq *seqs)
{
    uint32_t n_samples = kvs_max(opts->n_samples, 1);
    struct kvs_request *first = NULL;

    if (!make_room(set, n_samples))
        return KVS_FAIL(KVSHM_NO_MEMORY, "request %" PRIu64 ": out of memory", opts->request_id);
    for (uint32_t sample = 0; sample < n_samples; sample++) {
        struct kvs_request *request;
        enum kvshm_status status = kvs_request_create(set->leader, opts, sample, first, &request);

        if (status) {
            if (first)
                abort_samples(set, first);
            return status;
        }
        request->arrival = KVS_FIRST_ARRIVAL + set->n_arrivals++;
        request->overtakes_before = set->n_overtakes;
        request->first_sample = first;
        kvs_request_table_add(&set->table, request);
        set->n_requests++;
        enqueue(set, request, first ? KVS_PLACE_PARKED : KVS_PLACE_WAITING);
        first = first ? first : request;
        if (seqs)
            seqs[sample] = request->seq;
    }
    return KVSHM_OK;
}

void kvs_request_set_move(struct kvs_request_set *set, struct kvs_request *request,
                          enum kvs_place place)
{
    dequeue(set, request);
    enqueue(set, request, place);
}

void kvs_request_set_unpark(struct kvs_request_set *set, struct kvs_request *first)
{
    while (!first->output.sample && first->next_parked)
        kvs_request_set_move(set, first->next_parked, KVS_PLACE_WAITING);
}

bool kvs_request_set_find_admitted(struct kvs_request_set *set)
{
    uint32_t n_before = set->running.n;

    for (uint32_t i = 0; i < set->table.n_buckets; i++) {
        for (struct kvs_request *request = set->table.buckets[i]; request;
             request = request->next_in_bucket) {
            const struct kvshm_seq_info *info = kvs_request_info(set->leader, request);

            if (request->place != KVS_PLACE_RUNNING && info && info->state == KVSHM_SEQ_RUNNING)
                kvs_request_set_move(set, request, KVS_PLACE_RUNNING);
        }
    }
    return set->running.n > n_before;
}

void kvs_request_set_defer(struct kvs_request_set *set, struct kvs_request *request)
{
    kvs_heap_remove(&set->waiting, request);
    request->next_deferred = set->deferred;
    set->deferred = request;
}

void kvs_request_set_end_plan(struct kvs_request_set *set)
{
    for (; set->deferred; set->deferred = set->deferred->next_deferred)
        kvs_heap_add(&set->waiting, set->deferred);
}

void kvs_request_set_remove(struct kvs_request_set *set, struct kvs_request *request)
{
    kvs_request_set_unpark(set, request);
    kvs_request_table_remove(&set->table, request);
    dequeue(set, request);
    set->n_requests--;
    free(request);
}

void kvs_request_set_drop(struct kvs_request_set *set, struct kvs_request *request)
{
    kvs_request_retain(set->leader, request);
    if (!request->holds)
        kvshm_seq_free(set->leader, request->seq);
    kvs_request_set_remove(set, request);
}

void kvs_request_set_finish(struct kvs_request_set *set, struct kvs_request *request)
{
    if (!request->holds) {
        kvshm_seq_finish(set->leader, request->seq);
        set->finished[set->n_finished++] = request->seq;
    }
    kvs_request_retain(set->leader, request);
    kvs_request_set_remove(set, request);
}

void kvs_request_set_free_finished(struct kvs_request_set *set)
{
    while (set->n_finished)
        kvshm_seq_free(set->leader, set->finished[--set->n_finished]);
}

bool kvs_request_set_is_planned(const struct kvs_request_set *set)
{
    const struct kvshm_batch *plan = kvshm_plan_batch(set->leader);

    for (uint32_t i = 0; i < plan->n_entries; i++)
        if (kvs_request_table_find(&set->table, plan->seqs[i]))
            return true;
    return false;
}

void kvs_request_set_withdraw(struct kvs_request_set *set)
{
    const struct kvshm_batch *plan = kvshm_plan_batch(set->leader);

    for (uint32_t i = plan->n_entries; plan->n_entries && i--;)
        if (kvs_request_table_find(&set->table, plan->seqs[i]) &&
            kvshm_seq_withdraw(set->leader, plan->seqs[i]) != KVSHM_OK)
            kvshm_plan_cancel(set->leader);
}

void kvs_request_set_destroy(struct kvs_request_set *set)
{
    if (set->n_requests)
        kvs_request_set_withdraw(set);
    for (uint32_t i = 0; i < set->running.n; i++)
        if (set->running.items[i])
            abort_request(set, set->running.items[i]);
    while (set->waiting.n)
        abort_request(set, set->waiting.items[set->waiting.n - 1]);
    kvs_request_set_free_finished(set);
    free(set->finished);
    kvs_list_destroy(&set->running);
    kvs_heap_destroy(&set->waiting);
    kvs_request_table_destroy(&set->table);
}
