/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/event_log.h"

#include <string.h>

#include "src/base/arith.h"

uint64_t kvs_event_log_layout(const struct kvs_event_shape *shape, char *start,
                              struct kvs_event_log *log)
{
    struct kvs_arena arena = {.base = start};
    struct kvs_event_log carved = {
        .record_bytes =
            kvs_round_up(sizeof(struct kvs_event_record) + shape->max_tokens * sizeof(uint32_t),
                         sizeof(uint64_t)),
        .shape = *shape,
    };

    if (!shape->n_ring_entries)
        return 0;
    carved.head = kvs_arena_take(&arena, 1, sizeof(*carved.head));
    carved.cleared = kvs_arena_take(&arena, 1, sizeof(*carved.cleared));
    carved.ring = kvs_arena_take(&arena, shape->n_ring_entries, carved.record_bytes);
    carved.catalogue = kvs_arena_take(&arena, shape->n_entries, carved.record_bytes);
    if (start)
        *log = carved;
    return kvs_round_up(arena.used, KVS_REGION_BYTES);
}

static void write_record(struct kvs_event_record *record, uint64_t number,
                         const struct kvs_event *event, const uint32_t *tokens)
{
    /* A reader that sees any of the new bytes must then find the old number gone. */
    kvs_event_log_mark_unused(record);
    atomic_thread_fence(memory_order_release);
    record->event = *event;
    if (tokens)
        memcpy(record->tokens, tokens, (event->n_tokens + event->n_peeked) * sizeof(*tokens));
    atomic_store_explicit(&record->number, number, memory_order_release);
}

void kvs_event_log_append(const struct kvs_event_log *log, const struct kvs_event *event,
                          const uint32_t *tokens, struct kvs_event_record *entry)
{
    uint64_t number = atomic_load_explicit(log->head, memory_order_relaxed) + 1;

    if (event->type == KVSHM_EVENT_CLEARED)
        atomic_store_explicit(log->cleared, number, memory_order_relaxed);
    if (entry)
        write_record(entry, number, event, tokens);
    write_record(kvs_event_log_ring_entry(log, number), number, event, tokens);
    /* A reader that sees the new head must also see the ring entry and the catalogue's change. */
    atomic_store_explicit(log->head, number, memory_order_release);
}

void kvs_event_log_erase(const struct kvs_event_log *log)
{
    if (!log->shape.n_ring_entries)
        return;
    memset(log->ring, 0, log->shape.n_ring_entries * log->record_bytes);
    memset(log->catalogue, 0, log->shape.n_entries * log->record_bytes);
}

bool kvs_event_log_read(const struct kvs_event_log *log, const struct kvs_event_record *record,
                        uint64_t first, uint64_t last, struct kvs_event_record *copy)
{
    uint64_t number = atomic_load_explicit(&record->number, memory_order_acquire);

    if (number < first || number > last)
        return false;
    copy->event = record->event;
    memcpy(copy->tokens, record->tokens,
           kvs_min(copy->event.n_tokens + copy->event.n_peeked, log->shape.max_tokens) *
               sizeof(*record->tokens));
    atomic_init(&copy->number, number);

    atomic_thread_fence(memory_order_acquire); /* pairs with the fence in write_record() */
    return atomic_load_explicit(&record->number, memory_order_relaxed) == number;
}
