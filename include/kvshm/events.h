/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Follow which keys a worker group has cached, in its pool and in its store, from any process of
 * the same user: kvshm_events_open(3). A reader never delays the leader.
 */
#ifndef KVSHM_EVENTS_H
#define KVSHM_EVENTS_H

#include <kvshm/types.h>

#ifdef __cplusplus
extern "C" {
#endif

struct kvshm_events;

enum kvshm_event_type {
    KVSHM_EVENT_STORED = 1,  /* a key is now cached in `tier` */
    KVSHM_EVENT_REMOVED = 2, /* `tier` has it no more; can be unknown just after a snapshot */
    KVSHM_EVENT_CLEARED = 3, /* forget the keys of all tiers; the store's are then stored anew */
    /* The same, and a stored event follows for each of the pool's keys, shorter prefixes first. */
    KVSHM_EVENT_SNAPSHOT = 4,
};

struct kvshm_event {
    uint32_t type; /* enum kvshm_event_type */
    uint32_t group;
    uint64_t n_lost;    /* in a snapshot: events that were overwritten before you read them */
    const uint8_t *key; /* if stored or removed: KVSHM_KEY_BYTES, as in struct kvshm_seq_info */

    /*
     * These are only for a stored event. The key is that of the prefix that ends with `tokens`.
     * Only the pool knows tokens: in other tiers there is no parent or adapter, and the last three
     * numbers are zero.
     */
    const uint8_t *parent;  /* the key of the prefix before them; NULL if first_token is 0 */
    const uint32_t *tokens; /* n_tokens, and then the n_peeked that the key covers too */
    const char *adapter;    /* its first 63 bytes, '?' where unprintable; or NULL */
    const char *kind;       /* this and span_tokens describe the cache group */
    uint32_t span_tokens;
    uint32_t first_token;
    uint32_t n_tokens;
    uint32_t n_peeked;

    /* If stored or removed: KVSHM_TIER_POOL, KVSHM_TIER_MEMORY or KVSHM_TIER_DISK. */
    uint32_t tier;
    uint32_t unused;
};

/*
 * Wait until a live worker group of that name has its pool. The first event is a snapshot.
 * KVSHM_INVALID: the pool has no event_slots.
 */
enum kvshm_status kvshm_events_open(const char *name, uint32_t timeout_ms,
                                    struct kvshm_events **events);

/*
 * Wait for the next event, which is valid until the next call. If events were lost, the next one is
 * a snapshot.
 * KVSHM_CLOSED or KVSHM_PEER_DEAD: the group has ended, and all its pool's events have been read.
 */
enum kvshm_status kvshm_events_next(struct kvshm_events *events, uint32_t timeout_ms,
                                    const struct kvshm_event **event);

/* Make the next event a snapshot, as for a subscriber of yours that has lost its place. */
enum kvshm_status kvshm_events_restart(struct kvshm_events *events);

/* Accepts NULL. */
void kvshm_events_close(struct kvshm_events *events);

#ifdef __cplusplus
}
#endif
#endif
