/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/link/inbox.h"

#include <stdlib.h>

#include "shm/mailbox.h"
#include "src/base/clock.h"
#include "src/base/error.h"

void kvs_inbox_close(struct kvs_inbox *inbox)
{
    free(inbox->buffer);
}

static enum kvshm_status make_room(struct kvs_inbox *inbox, size_t bytes)
{
    if (inbox->buffer && bytes <= inbox->buffer_bytes)
        return KVSHM_OK;

    char *buffer = malloc(bytes + 1); /* an empty message has an address too */
    if (!buffer)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a message of %zu bytes", bytes);
    free(inbox->buffer);
    inbox->buffer = buffer;
    inbox->buffer_bytes = bytes;
    return KVSHM_OK;
}

static enum kvshm_status peek(const struct kvs_inbox *inbox, const struct kvs_segment *segment,
                              struct kvs_piece *piece)
{
    uint64_t head = atomic_load_explicit(&segment->header->message_head, memory_order_acquire);

    return kvs_mailbox_peek(segment, inbox->tail, head, piece);
}

/* For stall detection: see shm/stall.h. */
static void note_activity(struct kvs_link *link)
{
    atomic_store_explicit(&link->own->mailed_ns, kvs_now_ns(), memory_order_relaxed);
}

enum kvshm_status kvs_inbox_read(struct kvs_inbox *inbox, struct kvs_link *link,
                                 const struct kvshm_message **message)
{
    struct kvs_piece piece;
    enum kvshm_status status = peek(inbox, &link->segment, &piece);

    if (!status && piece.offset != inbox->received_bytes)
        status = KVS_FAIL(KVSHM_CORRUPT, "a piece of a message starts at byte %u, not at %u",
                          piece.offset, inbox->received_bytes);
    if (!status)
        status = make_room(inbox, piece.message_bytes);
    if (status)
        return status;

    kvs_mailbox_read(&link->segment, inbox->tail + sizeof(piece), inbox->buffer + piece.offset,
                     piece.piece_bytes);
    inbox->received_bytes += piece.piece_bytes;
    inbox->tail += sizeof(piece) + piece.piece_bytes;
    note_activity(link);
    /* Our reads must be over before the leader may write those bytes again. */
    atomic_store_explicit(&link->own->message_tail, inbox->tail, memory_order_release);
    kvs_link_wake_leader(link);
    if (inbox->received_bytes < piece.message_bytes)
        return KVSHM_WAIT;

    inbox->received_bytes = 0;
    if (piece.wants_reply) {
        inbox->owes_reply = true;
        inbox->drops_reply = false;
    }
    inbox->message =
        (struct kvshm_message){inbox->buffer, piece.message_bytes, piece.wants_reply != 0};
    *message = &inbox->message;
    return KVSHM_OK;
}

enum kvshm_status kvs_inbox_check_none_first(const struct kvs_inbox *inbox,
                                             const struct kvs_link *link, uint64_t taken)
{
    struct kvs_piece piece;

    if (!kvs_inbox_has_piece(inbox, link))
        return KVSHM_OK;

    enum kvshm_status status = peek(inbox, &link->segment, &piece);
    if (!status && piece.after_step <= taken)
        return KVS_FAIL(KVSHM_MESSAGE, "a message comes next: call kvshm_worker_recv");
    return status;
}

enum kvshm_status kvs_inbox_reply(struct kvs_inbox *inbox, struct kvs_link *link, const void *data,
                                  size_t bytes)
{
    enum kvshm_status status = kvs_link_check_reply(link, data, bytes);

    if (status)
        return status;
    if (!inbox->owes_reply)
        return KVS_FAIL(KVSHM_INVALID, "no message is waiting for its reply");

    inbox->owes_reply = false;
    note_activity(link);
    if (inbox->drops_reply)
        return KVSHM_OK;
    kvs_link_write_reply(link, link->segment.params.steps_in_flight, data, bytes);
    /* The leader must see the reply before it sees the count. */
    atomic_store_explicit(&link->own->answered, ++inbox->n_replies, memory_order_release);
    kvs_link_wake_leader(link);
    return KVSHM_OK;
}

void kvs_inbox_rejoin(struct kvs_inbox *inbox, struct kvs_link *link, uint64_t message_head)
{
    inbox->tail = message_head;
    inbox->n_replies = 0;
    inbox->drops_reply = true;
    inbox->was_interrupted = inbox->received_bytes > 0;
    inbox->received_bytes = 0;
    atomic_store(&link->own->message_tail, message_head);
    atomic_store(&link->own->answered, 0);
}
