/* SPDX-License-Identifier: Apache-2.0 */
/* A binary heap and a sorted list of requests. */
#include "src/sched/queue.h"

#include <stdlib.h>

static bool is_before(const struct kvs_request *a, const struct kvs_request *b)
{
    return a->priority != b->priority ? a->priority < b->priority : a->arrival < b->arrival;
}

/* `array` points at the array's pointer, which stays as it is if memory runs out. */
#define RESIZE(array, n) resize((void **)(array), n, sizeof(__typeof__(**(array))))

static bool resize(void **array, size_t n, size_t item_bytes)
{
    void *resized = reallocarray(*array, n, item_bytes);

    if (resized)
        *array = resized;
    return resized;
}

bool kvs_heap_reserve(struct kvs_heap *heap, uint32_t n_requests)
{
    return RESIZE(&heap->items, n_requests);
}

void kvs_heap_destroy(struct kvs_heap *heap)
{
    free(heap->items);
}

static void put(struct kvs_heap *heap, uint32_t at, struct kvs_request *request)
{
    heap->items[at] = request;
    request->index = at;
}

/* Put the request into the heap, starting at the empty index `at` and sifting up or down. */
static void sift(struct kvs_heap *heap, uint32_t at, struct kvs_request *request)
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

void kvs_heap_add(struct kvs_heap *heap, struct kvs_request *request)
{
    sift(heap, heap->n++, request);
}

void kvs_heap_remove(struct kvs_heap *heap, struct kvs_request *request)
{
    struct kvs_request *last = heap->items[--heap->n];

    if (last != request)
        sift(heap, request->index, last);
}

/* A request can have left a hole and been added again, so there is room for each twice. */
bool kvs_list_reserve(struct kvs_list *list, uint32_t n_requests)
{
    size_t n = 2 * (size_t)n_requests;

    return RESIZE(&list->items, n) && RESIZE(&list->seqs, n) && RESIZE(&list->is_steady, n) &&
           RESIZE(&list->scratch, n_requests);
}

void kvs_list_destroy(struct kvs_list *list)
{
    free(list->items);
    free(list->seqs);
    free(list->is_steady);
    free(list->scratch);
}

static void set(struct kvs_list *list, uint32_t at, struct kvs_request *request, bool is_steady)
{
    list->items[at] = request;
    list->seqs[at] = request->seq;
    list->is_steady[at] = is_steady;
    request->index = at;
}

void kvs_list_add(struct kvs_list *list, struct kvs_request *request)
{
    set(list, list->n++, request, false);
}

void kvs_list_remove(struct kvs_list *list, const struct kvs_request *request)
{
    list->items[request->index] = NULL;
    list->seqs[request->index] = 0;
    list->is_steady[request->index] = false;
    list->n_holes++;
}

static int compare(const void *a, const void *b)
{
    return is_before(*(struct kvs_request *const *)a, *(struct kvs_request *const *)b) ? -1 : 1;
}

void kvs_list_tidy(struct kvs_list *list)
{
    uint32_t n_old = list->n_holes ? 0 : list->n_sorted;
    uint32_t n_new = 0;

    for (uint32_t i = list->n_sorted; i < list->n; i++)
        if (list->items[i])
            list->scratch[n_new++] = list->items[i];
    if (n_new > 1)
        qsort(list->scratch, n_new, sizeof(struct kvs_request *), compare);
    while (n_old < list->n_sorted && list->items[n_old])
        n_old++;
    for (uint32_t i = n_old; i < list->n_sorted; i++)
        if (list->items[i])
            set(list, n_old++, list->items[i], list->is_steady[i]);

    list->n = list->n_sorted = n_old + n_new;
    list->n_holes = 0;
    for (uint32_t at = list->n; n_new;) {
        if (n_old && is_before(list->scratch[n_new - 1], list->items[n_old - 1])) {
            n_old--;
            set(list, --at, list->items[n_old], list->is_steady[n_old]);
        } else {
            set(list, --at, list->scratch[--n_new], false);
        }
    }
}
