/* SPDX-License-Identifier: Apache-2.0 */
/* The virtual clock, and the events that are still to come. */
#ifndef KVS_CLI_SIMULATE_AGENDA_H
#define KVS_CLI_SIMULATE_AGENDA_H

#include <stdbool.h>
#include <stdint.h>

struct event {
    double at_s;
    enum {
        EVENT_ARRIVAL,
        EVENT_STEP_ENDS,
        EVENT_TRANSFER_ENDS,
        EVENT_HIT_ARRIVES /* the transfer that loads a request's first hit ends */
    } type;
    uint32_t replica;
    uint64_t request;
    uint64_t ticket;
    uint64_t number; /* the agenda's own: events of one time come in the order they were added */
};

/* A zeroed struct is an empty agenda at time zero. */
struct agenda {
    double now_s;
    struct event *heap;
    uint64_t n_events;
    uint64_t capacity;
    uint64_t n_added;
};

void agenda_add(struct agenda *agenda, struct event event);

/* Take the earliest event, of which there must be one, and move the clock to it. */
struct event agenda_next(struct agenda *agenda);

static inline bool agenda_has_event_now(const struct agenda *agenda)
{
    return agenda->n_events && agenda->heap[0].at_s <= agenda->now_s;
}

void agenda_free(struct agenda *agenda);

#endif
