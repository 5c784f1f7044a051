/* SPDX-License-Identifier: Apache-2.0 */
/* A binary heap and a sorted array of requests. */
#include "src/sched/queue.h"

#include <string.h>

static bool is_before(const struct kvs_request *a, const struct kvs_request *b)
{
    return a->priority != b->priority ? a->priority < b->priority : a->arrival < b->arrival;
}

static void put(struct kvs_queue *heap, uint32_t at, struct kvs_request *request)
{
    heap->items[at] = request;
    request->heap_index = at;
}

/* Put the request into the heap, starting at the empty index `at` and sifting up or down. */
static void sift(struct kvs_queue *heap, uint32_t at, struct kvs_request *request)
{
    for (; at > 0 && is_before(request, heap->items[(at - 1) / 2]); at = (at - 1) / 2)
        put(heap, at, heap->items[(at - 1) / 2]);

    for (uint32_t child = 2 * at + 1; child < heap->n; at = child, child = 2 * at + 1) {
        if (child + 1 < heap->n && is_before(heap->items[child + 1], heap->items[child]))
            child++;
        if (!is_before(heap->items[child], request))
            break;
        put(heap, at, heap->items[child]);
    }
    put(heap, at, request);
}

void kvs_heap_add(struct kvs_queue *heap, struct kvs_request *request)
{
    sift(heap, heap->n++, request);
}

void kvs_heap_remove(struct kvs_queue *heap, struct kvs_request *request)
{
    struct kvs_request *last = heap->items[--heap->n];

    if (last != request)
        sift(heap, request->heap_index, last);
}

void kvs_list_add(struct kvs_queue *list, struct kvs_request *request)
{
    uint32_t at = list->n++;

    for (; at > 0 && is_before(request, list->items[at - 1]); at--)
        list->items[at] = list->items[at - 1];
    list->items[at] = request;
}

void kvs_list_remove(struct kvs_queue *list, const struct kvs_request *request)
{
    uint32_t at = --list->n;

    while (list->items[at] != request)
        at--;
    memmove(&list->items[at], &list->items[at + 1], (list->n - at) * sizeof(struct kvs_request *));
}
