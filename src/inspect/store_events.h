/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The KV events of a worker group's store. Nobody writes them: the reader compares the store's
 * records with the keys that it has announced, and each difference is an event. An index's ring of
 * changes says which records to compare. When that is not enough, the reader sweeps over them all.
 */
#ifndef KVS_INSPECT_STORE_EVENTS_H
#define KVS_INSPECT_STORE_EVENTS_H

#include <kvshm/events.h>

#include "shm/segment.h"
#include "src/inspect/announced.h"
#include "src/store/store.h"

/* How far the reader has got in one tier. A sweep comes before the changes since its start. */
struct kvs_tier_cursor {
    struct kvs_announced announced;
    uint32_t sweep_at;
    uint32_t sweep_end;
    uint64_t n_changes; /* that have been taken from the ring */
    uint32_t record;    /* to compare next, or zero */
};

/* Zeroed at first. */
struct kvs_store_events {
    struct kvs_store store; /* open only while the group uses it */
    uint64_t next_check_ns; /* of whether the store has come, gone or been replaced */
    struct kvs_key space;
    struct kvs_key masks[KVSHM_MAX_GROUPS];
    struct kvs_tier_cursor memory;
    struct kvs_tier_cursor disk;
    bool is_disks_turn;
    struct kvs_group_key last; /* what the last event points to */
};

/*
 * Compare up to `most` records, and stop at the first event.
 * KVSHM_WAIT: nothing has changed. KVSHM_BUSY: there is no event yet, but more to compare. Neither
 * has a message.
 */
enum kvshm_status kvs_store_events_next(struct kvs_store_events *events,
                                        const struct kvs_segment *segment, uint32_t most,
                                        struct kvshm_event *event);

/* Free everything. If it is used again, all keys are announced anew. */
void kvs_store_events_reset(struct kvs_store_events *events);

#endif
