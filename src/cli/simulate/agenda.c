/* SPDX-License-Identifier: Apache-2.0 */
/* A binary heap of events. */
#include "src/cli/simulate/agenda.h"

#include <stdlib.h>

#include "src/cli/common/memory.h"

static bool precedes(const struct event *a, const struct event *b)
{
    return a->at_s < b->at_s || (a->at_s == b->at_s && a->number < b->number);
}

void agenda_add(struct agenda *agenda, struct event event)
{
    if (agenda->n_events == agenda->capacity) {
        agenda->capacity = 2 * agenda->capacity + 64;
        agenda->heap = must_resize(agenda->heap, agenda->capacity, sizeof(event));
    }

    uint64_t at = agenda->n_events++;
    event.number = agenda->n_added++;
    for (; at && precedes(&event, &agenda->heap[(at - 1) / 2]); at = (at - 1) / 2)
        agenda->heap[at] = agenda->heap[(at - 1) / 2];
    agenda->heap[at] = event;
}

struct event agenda_next(struct agenda *agenda)
{
    struct event *heap = agenda->heap;
    const struct event first = heap[0];
    const struct event last = heap[--agenda->n_events];
    uint64_t at = 0;

    for (uint64_t child; (child = 2 * at + 1) < agenda->n_events; at = child) {
        child += child + 1 < agenda->n_events && precedes(&heap[child + 1], &heap[child]);
        if (!precedes(&heap[child], &last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    agenda->now_s = first.at_s;
    return first;
}

void agenda_free(struct agenda *agenda)
{
    free(agenda->heap);
}
