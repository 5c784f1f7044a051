/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The KV events in shared memory. A ring holds the latest events. A catalogue holds, for each key
 * that is in the cache, the event that stored it, so that a reader can start from a snapshot.
 *
 * Only the leader writes here. Readers write nothing and the leader never waits for them, so it may
 * overwrite an entry that is being read. Each entry is therefore a sequence lock, with its event's
 * number as the sequence. The leader zeroes the number, issues a release fence, writes the event,
 * and stores the new number with release order. A reader loads the number with acquire order,
 * copies the event, issues an acquire fence, and loads the number again. If both loads gave the
 * same number, the copy is whole. A torn copy is thrown away, and its length is bounded by
 * max_tokens whatever the entry holds. A reader whose next event was overwritten takes a new
 * snapshot.
 *
 * The leader stores `head` last, with release order, and readers load it with acquire order. A key
 * keeps its entry in the catalogue for as long as it is cached. So a reader loads `head`, copies
 * the entries with numbers up to it, and then follows the ring from there. Together these give
 * exactly the cached keys, however much changes while it reads the catalogue.
 *
 * Clearing the cache touches no entry. It sets `cleared`, and the entries with numbers up to that
 * no longer count.
 *
 * A leader that dies in the middle of an entry leaves its number at zero, so the entry counts as
 * unused. It may also have changed the cache without writing the event. A new leader therefore
 * drops the entries whose keys it does not have, and advances `head` by more than a whole ring,
 * which makes every reader take a new snapshot.
 */
#ifndef KVS_SHM_EVENT_LOG_H
#define KVS_SHM_EVENT_LOG_H

#include <stdbool.h>

#include "shm/format.h"

/* One process's pointers into the region. */
struct kvs_event_log {
    _Atomic uint64_t *head;    /* the newest event's number; they count from 1 */
    _Atomic uint64_t *cleared; /* the number of the newest KVSHM_EVENT_CLEARED, or zero */
    char *ring;
    char *catalogue;
    size_t record_bytes;
    struct kvs_event_shape shape;
};

/* Returns the region's size, which is zero with events off. Fills *log if start is not NULL. */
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

/* Mark an entry as unused, so that readers skip it. */
static inline void kvs_event_log_mark_unused(struct kvs_event_record *entry)
{
    atomic_store_explicit(&entry->number, 0, memory_order_relaxed);
}

/* Zero the ring and the catalogue. The caller has checked that no reader is attached. */
void kvs_event_log_erase(const struct kvs_event_log *log);

/*
 * Copy an entry to `copy`, which has room for record_bytes. False unless the entry's number is from
 * `first` to `last`, and stayed the same during the copy. The caller must check the copy's counts.
 */
bool kvs_event_log_read(const struct kvs_event_log *log, const struct kvs_event_record *record,
                        uint64_t first, uint64_t last, struct kvs_event_record *copy);

#endif
