/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rank's end of the message ring (shm/mailbox.h). A message may come in several pieces; the inbox
 * puts them together in private memory, and sends the engine's reply.
 */
#ifndef KVS_WORKERS_LINK_INBOX_H
#define KVS_WORKERS_LINK_INBOX_H

#include "workers/link/link.h"

struct kvs_inbox {
    uint64_t tail; /* the bytes of the message ring that have been read */
    char *buffer;
    size_t buffer_bytes;
    uint32_t received_bytes; /* of the message that is coming in */
    bool was_interrupted;    /* a recovery has dropped a message that was partly received */
    bool owes_reply;
    bool drops_reply;   /* the message that wants it is from before a recovery */
    uint64_t n_replies; /* sent since the last recovery */
    struct kvshm_message message;
};

void kvs_inbox_close(struct kvs_inbox *inbox);

/*
 * Read one piece, which must be there. If it completes a message, *message is that message until
 * the next call. Otherwise *message is left alone, and the result is KVSHM_WAIT without a text.
 */
enum kvshm_status kvs_inbox_read(struct kvs_inbox *inbox, struct kvs_link *link,
                                 const struct kvshm_message **message);

/* KVSHM_MESSAGE if an unread message was sent before the step after `taken` was published. */
enum kvshm_status kvs_inbox_check_none_first(const struct kvs_inbox *inbox,
                                             const struct kvs_link *link, uint64_t taken);

/* As kvshm_worker_reply(). */
enum kvshm_status kvs_inbox_reply(struct kvs_inbox *inbox, struct kvs_link *link, const void *data,
                                  size_t bytes);

/* For a recovery: go on from `message_head`, dropping a partial message and an unsent reply. */
void kvs_inbox_rejoin(struct kvs_inbox *inbox, struct kvs_link *link, uint64_t message_head);

/* The acquire pairs with the leader's release of `message_head`, so the piece is then visible. */
static inline bool kvs_inbox_has_piece(const struct kvs_inbox *inbox, const struct kvs_link *link)
{
    return atomic_load_explicit(&link->segment.header->message_head, memory_order_acquire) !=
           inbox->tail;
}

static inline bool kvs_inbox_was_interrupted(const struct kvs_inbox *inbox)
{
    return inbox->was_interrupted;
}

/* The engine has been told of the dropped message, or is no longer waiting for it. */
static inline void kvs_inbox_clear_interruption(struct kvs_inbox *inbox)
{
    inbox->was_interrupted = false;
}

#endif
