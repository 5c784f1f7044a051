/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/peers/mail.h"

#include "shm/erase.h"
#include "shm/mailbox.h"
#include "src/base/clock.h"
#include "src/base/error.h"

void kvs_mail_init(struct kvs_mail *mail, struct kvs_ranks *ranks)
{
    uint64_t head = atomic_load(&ranks->segment->header->message_head);

    *mail = (struct kvs_mail){.ranks = ranks, .head = head, .erased = head};
}

void kvs_mail_restart(struct kvs_mail *mail)
{
    struct kvs_header *header = mail->ranks->segment->header;

    mail->piece.offset = 0;
    mail->n_questions = 0;
    atomic_store(&header->n_questions, 0);
    atomic_store(&header->is_sending, 0);
}

void kvs_mail_erase(struct kvs_mail *mail)
{
    if (mail->erased != mail->head)
        kvs_erase_read_mail(mail->ranks->segment, 0, mail->ranks->n_ranks, &mail->erased);
}

/* A piece is at most half the ring, so that the ranks can read one while the next is written. */
static enum kvshm_status send_piece(struct kvs_mail *mail, const char *data, uint64_t deadline_ns)
{
    struct kvs_segment *segment = mail->ranks->segment;
    struct kvs_piece *piece = &mail->piece;
    uint32_t ring_bytes = segment->params.message_bytes;

    piece->piece_bytes = kvs_min(piece->message_bytes - piece->offset, ring_bytes / 2);

    uint64_t head = mail->head;
    uint64_t end = head + sizeof(*piece) + piece->piece_bytes;
    const struct kvs_goal room =
        kvs_goal_for_all(mail->ranks, KVS_GOAL_READ, end - kvs_min64(end, ring_bytes));
    enum kvshm_status status = kvs_ranks_wait(mail->ranks, &room, deadline_ns);
    if (status)
        return status;

    kvs_mail_erase(mail);
    piece->sent_ns = kvs_now_ns();
    kvs_mailbox_write(segment, head, piece, sizeof(*piece));
    if (piece->piece_bytes)
        kvs_mailbox_write(segment, head + sizeof(*piece), data + piece->offset, piece->piece_bytes);
    /* The old replies are erased only after the copy, because `data` may point into one of them. */
    if (piece->wants_reply && piece->offset + piece->piece_bytes == piece->message_bytes)
        for (uint32_t r = 0; r < segment->params.n_ranks; r++)
            kvs_erase_reply(segment, r, segment->params.steps_in_flight);
    /* A rank that sees the new head must see the piece. */
    atomic_store_explicit(&segment->header->message_head, end, memory_order_release);
    kvs_ranks_wake(mail->ranks);
    mail->head = end;
    piece->offset += piece->piece_bytes;
    atomic_store_explicit(&segment->header->is_sending, piece->offset < piece->message_bytes,
                          memory_order_relaxed);
    return KVSHM_OK;
}

static enum kvshm_status begin_or_resume(struct kvs_mail *mail, struct kvs_piece first,
                                         uint64_t deadline_ns)
{
    struct kvs_piece *piece = &mail->piece;

    if (piece->offset &&
        (first.message_bytes != piece->message_bytes || first.wants_reply != piece->wants_reply))
        return KVS_FAIL(KVSHM_INVALID, "only %u of the last message's %u bytes are sent: repeat it",
                        piece->offset, piece->message_bytes);
    if (piece->offset)
        return KVSHM_OK;

    *piece = first;
    /* A rank has room for only one reply, so the last one must have been written. */
    const struct kvs_goal replied =
        kvs_goal_for_all(mail->ranks, KVS_GOAL_ANSWERED, mail->n_questions);
    return first.wants_reply ? kvs_ranks_wait(mail->ranks, &replied, deadline_ns) : KVSHM_OK;
}

/* From now on, a rank that does not reply counts towards a stall. */
static void expect_replies(struct kvs_mail *mail)
{
    struct kvs_header *header = mail->ranks->segment->header;

    atomic_store(&header->questioned_ns, mail->piece.sent_ns);
    atomic_store(&header->n_questions, ++mail->n_questions);
}

enum kvshm_status kvs_mail_send(struct kvs_mail *mail, const void *data, uint32_t bytes,
                                bool wants_reply, uint64_t after_step, uint64_t deadline_ns)
{
    struct kvs_piece *piece = &mail->piece;
    enum kvshm_status status = begin_or_resume(
        mail, (struct kvs_piece){after_step, bytes, .wants_reply = wants_reply}, deadline_ns);

    while (!status) {
        status = send_piece(mail, data, deadline_ns);
        if (!status && piece->offset == piece->message_bytes) {
            if (piece->wants_reply)
                expect_replies(mail);
            piece->offset = 0;
            break;
        }
    }
    return status;
}

enum kvshm_status kvs_mail_reply(struct kvs_mail *mail, uint32_t rank, uint64_t deadline_ns,
                                 const void **data, size_t *bytes)
{
    const struct kvs_segment *segment = mail->ranks->segment;

    if (!mail->n_questions)
        return KVS_FAIL(KVSHM_INVALID, "no message of group \"%s\" has wanted a reply",
                        segment->name.text);

    const struct kvs_goal replied = {KVS_GOAL_ANSWERED, mail->n_questions, .first_rank = rank,
                                     .end_rank = rank + 1};
    enum kvshm_status status = kvs_ranks_check_index(mail->ranks, rank);
    if (!status)
        status = kvs_ranks_wait(mail->ranks, &replied, deadline_ns);
    if (status)
        return status;
    kvs_mail_erase(mail);
    return kvs_ranks_reply(mail->ranks, rank, segment->params.steps_in_flight, data, bytes);
}
