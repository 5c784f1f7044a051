/* SPDX-License-Identifier: Apache-2.0 */
/* Receiving the leader's messages, and replying to them. */
#include <stdlib.h>

#include "shm/mailbox.h"
#include "src/base/clock.h"
#include "workers/worker.h"

static enum kvshm_status make_room(struct kvshm_worker *worker, size_t bytes)
{
    if (worker->mail.buffer && bytes <= worker->mail.buffer_bytes)
        return KVSHM_OK;

    char *buffer = malloc(bytes + 1); /* an empty message has an address too */
    if (!buffer)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a message of %zu bytes", bytes);
    free(worker->mail.buffer);
    worker->mail.buffer = buffer;
    worker->mail.buffer_bytes = bytes;
    return KVSHM_OK;
}

static enum kvshm_status read_piece(struct kvshm_worker *worker, struct kvs_piece *piece)
{
    const struct kvs_segment *segment = &worker->segment;
    uint64_t head = atomic_load_explicit(&segment->header->message_head, memory_order_acquire);
    enum kvshm_status status = kvs_mailbox_peek(segment, worker->mail.tail, head, piece);

    if (!status && piece->offset != worker->mail.received_bytes)
        status = KVS_FAIL(KVSHM_CORRUPT, "a piece of a message starts at byte %u, not at %u",
                          piece->offset, worker->mail.received_bytes);
    if (!status)
        status = make_room(worker, piece->message_bytes);
    if (status)
        return status;

    kvs_mailbox_read(segment, worker->mail.tail + sizeof(*piece),
                     worker->mail.buffer + piece->offset, piece->piece_bytes);
    worker->mail.received_bytes += piece->piece_bytes;
    worker->mail.tail += sizeof(*piece) + piece->piece_bytes;
    kvs_worker_note_mail(worker);
    /* Our reads are over before the leader may write there again. */
    atomic_store_explicit(&worker->own->message_tail, worker->mail.tail, memory_order_release);
    kvs_wakeup_signal(&worker->own->leader_wakeup);
    return KVSHM_OK;
}

static enum kvshm_status read_pieces(struct kvshm_worker *worker, struct kvs_piece *piece,
                                     uint64_t deadline_ns)
{
    enum kvshm_status status;

    do {
        status = kvs_worker_wait(worker, KVS_NEWS_MESSAGE | KVS_NEWS_ABORT, deadline_ns);
        if (!status && worker->mail.is_cut_short) {
            worker->mail.is_cut_short = false;
            return KVS_FAIL(KVSHM_STEP_FAILED,
                            "a restart has cut the message short: go on without it");
        }
        if (!status && !kvs_worker_news(worker, KVS_NEWS_MESSAGE))
            return KVS_FAIL(KVSHM_STEP_FAILED,
                            "the leader is discarding step %" PRIu64
                            ": finish it without the message",
                            worker->done + 1);
        if (!status)
            status = read_piece(worker, piece);
    } while (!status && worker->mail.received_bytes < piece->message_bytes);
    return status;
}

enum kvshm_status kvshm_worker_recv(struct kvshm_worker *worker, uint32_t timeout_ms,
                                    const struct kvshm_message **message)
{
    struct kvs_piece piece;

    if (!worker || !message)
        return KVS_FAIL_NULL("worker or message");

    bool is_in_step = worker->done < worker->taken;
    if (is_in_step)
        kvs_worker_set_listening(worker, true);

    enum kvshm_status status = read_pieces(worker, &piece, kvs_deadline_ns(timeout_ms));
    if (is_in_step)
        kvs_worker_set_listening(worker, false);
    if (status)
        return kvs_worker_explain(worker, status);

    worker->mail.reply_is_void &= !piece.wants_reply;
    worker->mail.received_bytes = 0;
    worker->mail.owes_reply |= piece.wants_reply != 0;
    worker->mail.message =
        (struct kvshm_message){worker->mail.buffer, piece.message_bytes, piece.wants_reply != 0};
    *message = &worker->mail.message;
    return KVSHM_OK;
}

enum kvshm_status kvshm_worker_reply(struct kvshm_worker *worker, const void *data, size_t bytes)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");

    enum kvshm_status status = kvs_worker_check_reply(worker, data, bytes);
    if (!status && !worker->mail.owes_reply)
        status = KVS_FAIL(KVSHM_INVALID, "no message is waiting for its reply");
    if (status)
        return kvs_worker_explain(worker, status);

    worker->mail.owes_reply = false;
    kvs_worker_note_mail(worker);
    if (worker->mail.reply_is_void)
        return KVSHM_OK;
    kvs_worker_write_reply(worker, worker->segment.params.steps_in_flight, data, bytes);
    atomic_store_explicit(&worker->own->answered, ++worker->mail.n_replies, memory_order_release);
    kvs_wakeup_signal(&worker->own->leader_wakeup);
    return KVSHM_OK;
}
