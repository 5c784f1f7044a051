/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The leader's commands to the store, in their order. The ring takes only so many, and the leader
 * never waits, so the others queue here.
 *
 * A block that is to be saved is pinned from its command until the answer says where it goes.
 */
#ifndef KVS_LEADER_STORE_BACKLOG_H
#define KVS_LEADER_STORE_BACKLOG_H

#include "src/cache/config/config.h"
#include "src/cache/pool/pool.h"
#include "src/store/channel.h"

struct kvs_backlog_entry {
    struct kvs_object_name name;
    uint16_t op;  /* a reservation, a touch, a release or a fetch */
    uint16_t tag; /* of a fetch or a release; or the cache group of a reservation */
    int32_t block;
};

/* What a reservation in the ring is for. The block is null if its save has been cancelled. */
struct kvs_asked_save {
    int32_t block;
    uint32_t group;
};

struct kvs_backlog {
    struct kvs_pool *pool;
    struct kvs_backlog_entry *entries; /* a ring */
    uint32_t capacity;
    uint32_t first;
    uint32_t n_waiting;
    uint64_t
        n_added; /* ever; all but the waiting ones have gone into the ring, or were cancelled */
    uint32_t n_pinned;
    uint32_t max_unsettled;       /* reservations, within the client's quota */
    struct kvs_asked_save *asked; /* for each command of the ring */
    struct {
        uint32_t n_waiting;
        uint64_t command_end; /* the commands of the ring up to the last with this tag */
    } fetches[KVS_STORE_FETCH_TAGS];
};

void kvs_backlog_carve(struct kvs_backlog *backlog, struct kvs_arena *arena,
                       const struct kvs_config *config);

/* Add a command. False if there is no room for it. */
bool kvs_backlog_add(struct kvs_backlog *backlog, struct kvs_channel *channel,
                     const struct kvs_backlog_entry *entry);

/* Move as many as fit into the ring. */
void kvs_backlog_drain(struct kvs_backlog *backlog, struct kvs_channel *channel);

/* What a reservation that has been answered was for. The caller takes over the block's pin. */
struct kvs_asked_save kvs_backlog_take_save(struct kvs_backlog *backlog, uint64_t command);

/* Whether all fetches with that tag are over. */
static inline bool kvs_backlog_has_fetched(const struct kvs_backlog *backlog,
                                           const struct kvs_channel *channel, uint32_t tag)
{
    return !backlog->fetches[tag].n_waiting &&
           channel->n_read >= backlog->fetches[tag].command_end &&
           kvs_channel_has_fetched(channel, tag);
}

/* Forget the waiting commands, and unpin every block. Returns how many saves that has dropped. */
uint32_t kvs_backlog_cancel(struct kvs_backlog *backlog, const struct kvs_channel *channel);

/* How many of its pinned blocks are in no row, and so will become free. It counts up to `enough`.
 */
uint64_t kvs_backlog_will_free(const struct kvs_backlog *backlog, const struct kvs_channel *channel,
                               uint64_t enough);

/* Add its pins to `pins`, which has a count for each block. */
void kvs_backlog_count_pins(const struct kvs_backlog *backlog, const struct kvs_channel *channel,
                            uint32_t *pins);

#endif
