/* SPDX-License-Identifier: Apache-2.0 */
/*
 * KV events: a ring of the latest, and a catalogue with the stored event of each present key.
 *
 * Readers leave no trace, so the leader overwrites what it likes. Each slot is guarded by its
 * event's number, which is zero while the slot changes and never returns to an earlier value: a
 * copy is whole if the number was the same before and after.
 *
 * A key keeps its place in the catalogue, and the catalogue changes before `head` moves. So the
 * entries with numbers up to a `head` that was read first, and then the events behind that head,
 * add up to exactly the present keys, however much changes while the catalogue is being read.
 *
 * Clearing the cache strikes no entry. It sets `cleared`, and the entries up to that number no
 * longer count.
 */
#ifndef KVS_SHM_EVENT_LOG_H
#define KVS_SHM_EVENT_LOG_H

#include <stdbool.h>

#include "shm/format.h"

/* One process's pointers into the region. */
struct kvs_event_log {
    _Atomic uint64_t *head;    /* the newest event's number; they count from 1 */
    _Atomic uint64_t *cleared; /* the newest KVSHM_EVENT_CLEARED's, or zero; set before `head` */
    char *ring;
    char *catalogue;
    size_t record_bytes;
    struct kvs_event_shape shape;
};

/* The region's bytes, or zero with events off. Fills *log if start is not NULL. */
uint64_t kvs_event_log_layout(const struct kvs_event_shape *shape, char *start,
                              struct kvs_event_log *log);

static inline struct kvs_event_record *kvs_event_log_entry(const struct kvs_event_log *log,
                                                           uint32_t index)
{
    return (struct kvs_event_record *)(log->catalogue + index * log->record_bytes);
}

static inline struct kvs_event_record *kvs_event_log_ring_entry(const struct kvs_event_log *log,
                                                                uint64_t number)
{
    return (struct kvs_event_record *)(log->ring +
                                       number % log->shape.n_ring_entries * log->record_bytes);
}

/* Add an event to the ring, and to the catalogue too unless `entry` is NULL. */
void kvs_event_log_append(const struct kvs_event_log *log, const struct kvs_event *event,
                          const uint32_t *tokens, struct kvs_event_record *entry);

static inline void kvs_event_log_strike(struct kvs_event_record *entry)
{
    atomic_store_explicit(&entry->number, 0, memory_order_relaxed);
}

/* Zero every event and entry. There is no reader. */
void kvs_event_log_erase(const struct kvs_event_log *log);

/*
 * Copy a slot into record_bytes at `copy`, if its number is from `first` to `last` throughout. The
 * copy's counts are not checked.
 */
bool kvs_event_log_read(const struct kvs_event_log *log, const struct kvs_event_record *record,
                        uint64_t first, uint64_t last, struct kvs_event_record *copy);

#endif
