/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A client's end of its ring: sending commands, and taking their answers in the same order.
 *
 * The ring always keeps room to commit or abort every reservation that has been asked for. So a
 * client can give each one back at once, even while the server is stopped.
 */
#ifndef KVS_STORE_CHANNEL_H
#define KVS_STORE_CHANNEL_H

#include "src/store/lease.h"

struct kvs_channel {
    struct kvs_store store; /* its header is NULL while the channel is closed */
    struct kvs_lease lease;
    struct kvs_store_client *client;
    uint64_t n_written;
    uint64_t n_sent;
    uint64_t n_answered;  /* as of the last look at the ring's `tail` */
    uint64_t n_read;      /* of those */
    uint32_t n_unsettled; /* reservations that were asked for, and are neither refused nor ended */
    uint64_t next_check_ns;
};

/* KVSHM_STALE: there is no such store. KVSHM_BUSY: it has no unused ring. */
enum kvshm_status kvs_channel_open(struct kvs_channel *channel, const struct kvs_name *name,
                                   enum kvs_store_role role);

/* Take the one ring of a private store, which channel->store has open. Its old commands are void.
 */
void kvs_channel_take_private(struct kvs_channel *channel);

/* Accepts one that is closed. The server takes back what is still reserved. */
void kvs_channel_close(struct kvs_channel *channel);

static inline bool kvs_channel_is_open(const struct kvs_channel *channel)
{
    return channel->client;
}

static inline bool kvs_channel_is_served(const struct kvs_channel *channel, uint64_t now_ns)
{
    return kvs_channel_is_open(channel) && kvs_store_is_served(&channel->store, now_ns);
}

/*
 * Whether to close the channel and open it again, because it is closed or its store was removed.
 * It makes a system call only while the store is not served, and at most ten a second.
 */
bool kvs_channel_is_due_to_reopen(struct kvs_channel *channel, uint64_t now_ns);

/* Whether one more reservation, fetch, touch or release may be written. */
static inline bool kvs_channel_has_room(const struct kvs_channel *channel)
{
    return channel->n_written - channel->n_read + channel->n_unsettled + 2 <= KVS_STORE_COMMANDS;
}

/* Write a command. Each returns its number, which counts on from the last one's. */
uint64_t kvs_channel_reserve(struct kvs_channel *channel, const struct kvs_object_name *name);
uint64_t kvs_channel_fetch(struct kvs_channel *channel, const struct kvs_object_name *name,
                           uint32_t tag);
uint64_t kvs_channel_audit(struct kvs_channel *channel);

/* These share a command with the call before, where they can. */
void kvs_channel_touch(struct kvs_channel *channel, uint64_t key_word);
void kvs_channel_release(struct kvs_channel *channel, uint64_t key_word, uint32_t flags);
void kvs_channel_settle(struct kvs_channel *channel, uint64_t receipt, bool is_whole);

/* Send what was written. Unless it is urgent, a server that polls is left to find it. */
void kvs_channel_send(struct kvs_channel *channel, bool is_urgent);

struct kvs_answer {
    uint64_t number;
    enum kvs_command_op op;
    uint64_t value;
};

/* Take the next answer, or return false. A receipt must be passed to kvs_channel_settle(). */
bool kvs_channel_read(struct kvs_channel *channel, struct kvs_answer *answer);

/* Where a receipt's object of that size starts in the memory tier. False if it is not reserved. */
bool kvs_channel_place(const struct kvs_channel *channel, uint64_t receipt, uint32_t bytes,
                       uint64_t *offset);

/* Whether the fetches with that tag whose commands have been answered are over. */
static inline bool kvs_channel_has_fetched(const struct kvs_channel *channel, uint32_t tag)
{
    return !atomic_load_explicit(&channel->client->fetching[tag], memory_order_acquire);
}

/* Whether kvs_channel_read() has an answer. */
static inline bool kvs_channel_has_answer(const struct kvs_channel *channel)
{
    return channel->n_read < channel->n_sent &&
           channel->n_read < atomic_load_explicit(&channel->client->tail, memory_order_acquire);
}

/*
 * Send, and sleep until there is an answer to read or has_news(context), which may be NULL. False
 * if the deadline passes first, or the server stops.
 */
bool kvs_channel_wait(struct kvs_channel *channel, bool (*has_news)(void *context), void *context,
                      uint64_t deadline_ns);

#endif
