/* SPDX-License-Identifier: Apache-2.0 */
/* Sending messages to the ranks, and collecting their replies. */
#include "shm/erase.h"
#include "shm/mailbox.h"
#include "src/base/clock.h"
#include "src/base/opts.h"
#include "src/leader/peers/ranks.h"

void kvs_mail_erase(struct kvshm_leader *leader)
{
    if (leader->mail.erased != leader->mail.head)
        kvs_erase_read_mail(&leader->segment, 0, leader->segment.params.n_ranks,
                            &leader->mail.erased);
}

/* Half the ring, so that the ranks can read one piece while the next is written. */
static enum kvshm_status send_piece(struct kvshm_leader *leader, const char *data,
                                    uint64_t deadline_ns)
{
    struct kvs_segment *segment = &leader->segment;
    struct kvs_piece *piece = &leader->mail.piece;
    uint32_t ring_bytes = segment->params.message_bytes;

    piece->piece_bytes = kvs_min(piece->message_bytes - piece->offset, ring_bytes / 2);

    uint64_t head = leader->mail.head;
    uint64_t end = head + sizeof(*piece) + piece->piece_bytes;
    const struct kvs_goal room = {KVS_GOAL_READ, end - kvs_min64(end, ring_bytes),
                                  .end_rank = segment->params.n_ranks};
    enum kvshm_status status = kvs_ranks_wait(leader, &room, deadline_ns);
    if (status)
        return status;

    kvs_mail_erase(leader);
    piece->sent_ns = kvs_now_ns();
    kvs_mailbox_write(segment, head, piece, sizeof(*piece));
    if (piece->piece_bytes)
        kvs_mailbox_write(segment, head + sizeof(*piece), data + piece->offset, piece->piece_bytes);
    /* Only now, for the message may have been one of the last replies. */
    if (piece->wants_reply && piece->offset + piece->piece_bytes == piece->message_bytes)
        for (uint32_t r = 0; r < segment->params.n_ranks; r++)
            kvs_erase_reply(segment, r, segment->params.steps_in_flight);
    atomic_store_explicit(&segment->header->message_head, end, memory_order_release);
    kvs_ranks_wake(leader);
    leader->mail.head = end;
    piece->offset += piece->piece_bytes;
    atomic_store_explicit(&segment->header->is_sending, piece->offset < piece->message_bytes,
                          memory_order_relaxed);
    return KVSHM_OK;
}

static enum kvshm_status begin_or_resume(struct kvshm_leader *leader, uint32_t bytes,
                                         uint32_t wants_reply, uint64_t deadline_ns)
{
    struct kvs_piece *piece = &leader->mail.piece;

    if (piece->offset && (bytes != piece->message_bytes || wants_reply != piece->wants_reply))
        return KVS_FAIL(KVSHM_INVALID, "only %u of the last message's %u bytes are sent: repeat it",
                        piece->offset, piece->message_bytes);
    if (piece->offset)
        return KVSHM_OK;

    *piece = (struct kvs_piece){leader->published, bytes, .wants_reply = wants_reply};
    /* A rank has room for one reply to a message. */
    const struct kvs_goal replied = {KVS_GOAL_ANSWERED, leader->mail.n_questions,
                                     .end_rank = leader->segment.params.n_ranks};
    return wants_reply ? kvs_ranks_wait(leader, &replied, deadline_ns) : KVSHM_OK;
}

static void expect_replies(struct kvshm_leader *leader)
{
    atomic_store(&leader->segment.header->questioned_ns, leader->mail.piece.sent_ns);
    atomic_store(&leader->segment.header->n_questions, ++leader->mail.n_questions);
}

enum kvshm_status kvshm_message_send(struct kvshm_leader *leader, const void *data, size_t bytes,
                                     uint32_t flags, uint32_t timeout_ms)
{
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);

    if (!leader || (bytes && !data))
        return KVS_FAIL_NULL("leader or data");
    if (bytes > KVSHM_MAX_BYTES)
        return KVS_FAIL(KVSHM_TOO_LARGE, "a message has at most %u bytes, not %zu", KVSHM_MAX_BYTES,
                        bytes);

    enum kvshm_status status = kvs_opts_flags(flags, KVSHM_MESSAGE_WANTS_REPLY, "the message");
    if (status || !leader->segment.params.n_ranks)
        return status;

    struct kvs_piece *piece = &leader->mail.piece;
    status = leader->is_recovering ? kvs_recover(leader, deadline_ns) : KVSHM_OK;
    if (!status)
        status = begin_or_resume(leader, (uint32_t)bytes, flags != 0, deadline_ns);
    while (!status) {
        status = send_piece(leader, data, deadline_ns);
        if (!status && piece->offset == piece->message_bytes) {
            if (piece->wants_reply)
                expect_replies(leader);
            piece->offset = 0;
            break;
        }
    }
    return status;
}

enum kvshm_status kvshm_message_reply(struct kvshm_leader *leader, uint32_t rank,
                                      uint32_t timeout_ms, const void **data, size_t *bytes)
{
    if (!leader || !data || !bytes)
        return KVS_FAIL_NULL("leader, data or bytes");
    if (!leader->mail.n_questions)
        return KVS_FAIL(KVSHM_INVALID, "no message of group \"%s\" has wanted a reply",
                        leader->segment.name.text);

    const struct kvs_goal replied = {KVS_GOAL_ANSWERED, leader->mail.n_questions,
                                     .first_rank = rank, .end_rank = rank + 1};
    enum kvshm_status status = kvs_ranks_check_index(leader, rank);
    if (!status)
        status = kvs_ranks_wait(leader, &replied, kvs_deadline_ns(timeout_ms));
    if (status)
        return status;
    kvs_mail_erase(leader);
    return kvs_ranks_reply(leader, rank, leader->segment.params.steps_in_flight, data, bytes);
}
