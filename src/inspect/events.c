/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The public calls that read a worker group's KV events from its event log. A reader starts with a
 * snapshot of the cached keys, and takes another if the ring overwrites events that it has not
 * read. shm/event_log.h says why a snapshot needs no help from the leader. The events of
 * the group's store come from store_events.h, and the two sources take turns.
 */
#include <kvshm/events.h>

#include <stdlib.h>
#include <string.h>

#include "shm/leftovers.h"
#include "shm/segment_reader.h"
#include "src/base/clock.h"
#include "src/base/error.h"
#include "src/base/text.h"
#include "src/inspect/store_events.h"

#define LONGEST_PAUSE_NS (5 * KVS_MS)

/* The most records that the store's turn compares, while the pool has an event and while not. */
enum {
    SHORT_TURN_RECORDS = 64,
    LONG_TURN_RECORDS = 1 << 16
};

struct kvshm_events {
    struct kvs_segment segment;
    uint64_t position; /* the newest event that was returned, or that the snapshot covers */
    bool needs_snapshot;

    char *snapshot; /* event records, sorted by first_token */
    uint32_t n_in_snapshot;
    uint32_t n_replayed;

    struct kvs_store_events store;
    bool is_stores_turn;
    bool store_has_more; /* its last turn ended with records left to compare */

    struct kvs_event_record *copy;
    struct kvshm_event event;
};

/*
 * Repeat `attempt` while it returns KVSHM_WAIT, with sleeps that double from 50 us to 5 ms. There
 * is no wakeup to wait on, because the leader does not know of its readers.
 */
static enum kvshm_status poll_until(enum kvshm_status (*attempt)(struct kvshm_events *events),
                                    struct kvshm_events *events, uint64_t deadline_ns)
{
    for (uint64_t pause_ns = 50 * KVS_US;; pause_ns = kvs_min64(2 * pause_ns, LONGEST_PAUSE_NS)) {
        enum kvshm_status status = attempt(events);

        if (status != KVSHM_WAIT)
            return status;

        uint64_t now_ns = kvs_now_ns();
        if (now_ns >= deadline_ns)
            return KVSHM_TIMED_OUT;
        if (!events->store_has_more)
            kvs_sleep_ns(kvs_min64(pause_ns, deadline_ns - now_ns));
    }
}

static enum kvshm_status attach(struct kvshm_events *events)
{
    struct kvs_segment *segment = &events->segment;
    enum kvshm_status status =
        segment->header ? kvs_segment_check_leader(segment) : kvs_segment_watch(segment);

    if (status)
        return status;
    if (!atomic_load_explicit(&segment->header->reserved, memory_order_acquire))
        return KVS_FAIL(KVSHM_WAIT, "it has no pool yet");
    return kvs_segment_map_events(segment);
}

enum kvshm_status kvshm_events_open(const char *name, uint32_t timeout_ms,
                                    struct kvshm_events **events)
{
    if (!name || !events)
        return KVS_FAIL_NULL("name or events");

    struct kvshm_events *made = calloc(1, sizeof(*made));
    *events = NULL;
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    made->segment.fd = made->segment.sync_fd = -1;
    made->needs_snapshot = true;

    enum kvshm_status status = kvs_name_choose(name, &made->segment.name);
    if (!status)
        status = poll_until(attach, made, kvs_deadline_ns(timeout_ms));
    if (!status && !(made->copy = malloc(made->segment.events.record_bytes)))
        status = KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    if (status) {
        kvshm_events_close(made);
        return KVS_FAIL(status, "cannot follow the events of group \"%.64s\": %s", name,
                        kvshm_last_error());
    }
    *events = made;
    return KVSHM_OK;
}

void kvshm_events_close(struct kvshm_events *events)
{
    if (!events)
        return;

    const struct kvs_name name = events->segment.name;
    bool was_attached = events->segment.header;
    kvs_segment_close(&events->segment);
    if (was_attached)
        kvs_leftovers_erase(name.text);
    kvs_store_events_reset(&events->store);
    free(events->snapshot);
    free(events->copy);
    free(events);
}

enum kvshm_status kvshm_events_restart(struct kvshm_events *events)
{
    if (!events)
        return KVS_FAIL_NULL("events");
    events->needs_snapshot = true;
    return KVSHM_OK;
}

static struct kvs_event_record *snapshot_record(const struct kvshm_events *events, uint32_t index)
{
    return (struct kvs_event_record *)(events->snapshot +
                                       index * events->segment.events.record_bytes);
}

/* Sorting by first_token puts every block after its parent. */
static int by_position(const void *left, const void *right)
{
    uint32_t a = ((const struct kvs_event_record *)left)->event.first_token;
    uint32_t b = ((const struct kvs_event_record *)right)->event.first_token;

    return (a > b) - (a < b);
}

static void drop_snapshot(struct kvshm_events *events)
{
    free(events->snapshot);
    events->snapshot = NULL;
    events->n_in_snapshot = events->n_replayed = 0;
}

static enum kvshm_status take_snapshot(struct kvshm_events *events)
{
    const struct kvs_event_log *log = &events->segment.events;

    drop_snapshot(events);
    events->snapshot = reallocarray(NULL, log->shape.n_entries, log->record_bytes);
    if (!events->snapshot)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a snapshot of %u keys",
                        log->shape.n_entries);

    uint64_t head = atomic_load_explicit(log->head, memory_order_acquire);
    uint64_t first = atomic_load_explicit(log->cleared, memory_order_relaxed) + 1;
    for (uint32_t i = 0; i < log->shape.n_entries; i++)
        events->n_in_snapshot += kvs_event_log_read(log, kvs_event_log_entry(log, i), first, head,
                                                    snapshot_record(events, events->n_in_snapshot));
    qsort(events->snapshot, events->n_in_snapshot, log->record_bytes, by_position);

    events->event = (struct kvshm_event){
        .type = KVSHM_EVENT_SNAPSHOT,
        .n_lost = events->needs_snapshot ? 0 : head - events->position,
    };
    events->position = head;
    events->needs_snapshot = false;
    kvs_store_events_reset(&events->store);
    return KVSHM_OK;
}

/* Check the record's bounds, and fill events->event from it. */
static enum kvshm_status decode_record(struct kvshm_events *events, struct kvs_event_record *record)
{
    const struct kvs_shape *shape = &events->segment.shape;
    struct kvs_event *read = &record->event;
    struct kvshm_event *event = &events->event;

    if (read->type < KVSHM_EVENT_STORED || read->type > KVSHM_EVENT_CLEARED ||
        read->group >= shape->pool.n_groups ||
        (uint64_t)read->n_tokens + read->n_peeked > shape->events.max_tokens)
        return KVS_FAIL(KVSHM_CORRUPT, "event %" PRIu64 " is out of bounds",
                        atomic_load(&record->number));

    *event = (struct kvshm_event){.type = read->type, .group = read->group};
    if (read->type == KVSHM_EVENT_CLEARED)
        return KVSHM_OK;
    event->key = read->key;
    event->tier = KVSHM_TIER_POOL;
    if (read->type != KVSHM_EVENT_STORED)
        return KVSHM_OK;

    read->adapter[sizeof(read->adapter) - 1] = '\0';
    kvs_make_printable(read->adapter);
    event->parent = read->first_token ? read->parent : NULL;
    event->tokens = record->tokens;
    event->adapter = read->adapter[0] ? read->adapter : NULL;
    event->kind = shape->groups[read->group].kind;
    event->span_tokens = shape->groups[read->group].span_tokens;
    event->first_token = read->first_token;
    event->n_tokens = read->n_tokens;
    event->n_peeked = read->n_peeked;
    return KVSHM_OK;
}

static bool has_new_events(const struct kvshm_events *events)
{
    return atomic_load_explicit(events->segment.events.head, memory_order_acquire) >
           events->position;
}

/* The log has a new event. */
static enum kvshm_status read_from_pool(struct kvshm_events *events)
{
    const struct kvs_event_log *log = &events->segment.events;
    uint64_t number = events->position + 1;

    events->is_stores_turn = true;
    if (!kvs_event_log_read(log, kvs_event_log_ring_entry(log, number), number, number,
                            events->copy))
        return take_snapshot(events);
    events->position = number;
    if (events->copy->event.type == KVSHM_EVENT_CLEARED)
        kvs_store_events_reset(&events->store);
    return decode_record(events, events->copy);
}

static enum kvshm_status read_from_store(struct kvshm_events *events, uint32_t most_records)
{
    enum kvshm_status status =
        kvs_store_events_next(&events->store, &events->segment, most_records, &events->event);

    events->is_stores_turn = false;
    events->store_has_more = status == KVSHM_BUSY;
    return events->store_has_more ? KVSHM_WAIT : status;
}

static enum kvshm_status read_next(struct kvshm_events *events)
{
    enum kvshm_status status;

    if (events->needs_snapshot)
        return take_snapshot(events);
    if (events->n_replayed < events->n_in_snapshot)
        return decode_record(events, snapshot_record(events, events->n_replayed++));
    if (events->snapshot)
        drop_snapshot(events);

    if (has_new_events(events)) {
        status = events->is_stores_turn ? read_from_store(events, SHORT_TURN_RECORDS) : KVSHM_WAIT;
        return status == KVSHM_WAIT ? read_from_pool(events) : status;
    }

    /* A leader can write events just before it goes. A shared store's events would never end. */
    if ((status = kvs_segment_check_leader(&events->segment)))
        return has_new_events(events) ? read_from_pool(events) : status;
    status = read_from_store(events, LONG_TURN_RECORDS);
    return status == KVSHM_WAIT ? KVS_FAIL(status, "it has no new event") : status;
}

enum kvshm_status kvshm_events_next(struct kvshm_events *events, uint32_t timeout_ms,
                                    const struct kvshm_event **event)
{
    if (!events || !event)
        return KVS_FAIL_NULL("events or event");

    enum kvshm_status status = poll_until(read_next, events, kvs_deadline_ns(timeout_ms));
    if (status)
        return KVS_FAIL(status, "group \"%s\": %s", events->segment.name.text, kvshm_last_error());
    *event = &events->event;
    return KVSHM_OK;
}
