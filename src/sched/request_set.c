/* SPDX-License-Identifier: Apache-2.0 */
/* Keeps the table of requests and the two queues in step as requests come, move and go. */
#include "src/sched/request_set.h"

#include <stdlib.h>

#include "src/base/arith.h"
#include "src/base/error.h"

static bool make_room_for_request(struct kvs_request_set *set)
{
    if (set->waiting.n + set->running.n < set->waiting_capacity)
        return true;

    uint32_t capacity = kvs_max(64, 2 * set->waiting_capacity);
    struct kvs_request **items =
        reallocarray(set->waiting.items, capacity, sizeof(struct kvs_request *));
    if (items)
        set->waiting.items = items;
    if (!items || !kvs_request_table_resize(&set->table, 4 * capacity))
        return false;
    set->waiting_capacity = capacity;
    return true;
}

bool kvs_request_set_init(struct kvs_request_set *set, struct kvshm_leader *leader,
                          uint32_t max_running)
{
    *set = (struct kvs_request_set){.leader = leader};
    set->running.items = calloc(max_running, sizeof(struct kvs_request *));
    return set->running.items && make_room_for_request(set);
}

static void enqueue(struct kvs_request_set *set, struct kvs_request *request, bool running)
{
    request->running = running;
    if (running) {
        kvs_list_add(&set->running, request);
    } else {
        kvs_heap_add(&set->waiting, request);
        set->waiting_tokens += request->prompt_tokens;
    }
}

static void dequeue(struct kvs_request_set *set, struct kvs_request *request)
{
    if (request->running) {
        kvs_list_remove(&set->running, request);
    } else {
        kvs_heap_remove(&set->waiting, request);
        set->waiting_tokens -= request->prompt_tokens;
    }
}

enum kvshm_status kvs_request_set_add(struct kvs_request_set *set,
                                      const struct kvshm_request_opts *opts, kvshm_seq *seq)
{
    struct kvs_request *request;

    if (!make_room_for_request(set))
        return KVS_FAIL(KVSHM_NO_MEMORY, "request %" PRIu64 ": out of memory", opts->request_id);

    enum kvshm_status status = kvs_request_create(set->leader, opts, set->n_arrivals++, &request);
    if (status)
        return status;
    kvs_request_table_add(&set->table, request);
    enqueue(set, request, false);
    if (seq)
        *seq = request->seq;
    return KVSHM_OK;
}

void kvs_request_set_move(struct kvs_request_set *set, struct kvs_request *request, bool running)
{
    dequeue(set, request);
    enqueue(set, request, running);
}

void kvs_request_set_remove(struct kvs_request_set *set, struct kvs_request *request)
{
    kvs_request_table_remove(&set->table, request);
    dequeue(set, request);
    free(request);
}

void kvs_request_set_end(struct kvs_request_set *set, struct kvs_request *request)
{
    kvshm_seq_free(set->leader, request->seq);
    kvs_request_set_remove(set, request);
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

static void free_queue(struct kvs_request_set *set, struct kvs_queue *queue)
{
    for (uint32_t i = 0; i < queue->n; i++) {
        kvshm_seq_free(set->leader, queue->items[i]->seq);
        free(queue->items[i]);
    }
    free(queue->items);
}

void kvs_request_set_destroy(struct kvs_request_set *set)
{
    if (set->running.n || set->waiting.n)
        kvs_request_set_withdraw(set);
    free_queue(set, &set->running);
    free_queue(set, &set->waiting);
    kvs_request_table_destroy(&set->table);
}
