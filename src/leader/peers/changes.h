/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Letting an inspector copy the cache while the leader runs. This is a sequence lock: the header's
 * `changes` is odd during each call that changes the cache. A copy is good if the number was even
 * and the same before and after it.
 *
 * The leader never waits for that lock. But if it is so busy that no copy is good, an inspector can
 * ask for a pause, which the leader grants at the start of its next change.
 */
#ifndef KVS_LEADER_PEERS_CHANGES_H
#define KVS_LEADER_PEERS_CHANGES_H

#include "shm/segment.h"

struct kvs_changes {
    struct kvs_header *header;
    const struct kvs_requests *requests;
    uint32_t depth;         /* how many nested changes are open */
    uint64_t next_pause_ns; /* no pause is granted before this time */
};

void kvs_changes_init(struct kvs_changes *changes, const struct kvs_segment *segment);

/* Hold still until the inspector has its copy, or for KVS_PAUSE_MS. */
void kvs_changes_pause(struct kvs_changes *changes, uint64_t request);

static inline struct kvs_changes *kvs_change_begin(struct kvs_changes *changes)
{
    if (!changes || changes->depth++)
        return changes;

    struct kvs_header *header = changes->header;
    uint64_t request = atomic_load_explicit(&changes->requests->pause, memory_order_relaxed);
    if (request % 2 && request != atomic_load_explicit(&header->paused_for, memory_order_relaxed))
        kvs_changes_pause(changes, request);

    /* An inspector that sees any store of the change must then see the odd number too. */
    atomic_store_explicit(&header->changes,
                          atomic_load_explicit(&header->changes, memory_order_relaxed) | 1,
                          memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
    return changes;
}

static inline void kvs_change_end(struct kvs_changes *const *changing)
{
    struct kvs_changes *changes = *changing;

    if (!changes || --changes->depth)
        return;

    struct kvs_header *header = changes->header;
    atomic_store_explicit(&header->changes,
                          atomic_load_explicit(&header->changes, memory_order_relaxed) + 1,
                          memory_order_release);
}

/*
 * Declare that the rest of the enclosing block may change the cache. It must not wait for a rank,
 * since no inspector gets a copy meanwhile. Such blocks can nest. Accepts NULL.
 */
#define KVS_CHANGING(changes)                                                                      \
    struct kvs_changes *const changing __attribute__((cleanup(kvs_change_end), unused)) =          \
        kvs_change_begin(changes)

#endif
