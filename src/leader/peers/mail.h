/* SPDX-License-Identifier: Apache-2.0 */
/* The leader's end of the message ring: sending to all ranks, and reading their replies. */
#ifndef KVS_LEADER_PEERS_MAIL_H
#define KVS_LEADER_PEERS_MAIL_H

#include "src/leader/peers/ranks.h"

struct kvs_mail {
    struct kvs_ranks *ranks;
    uint64_t head;          /* where the next piece goes */
    uint64_t erased;        /* the ring is zero from head - message_bytes up to here */
    uint64_t n_questions;   /* how many messages have wanted a reply since the last recovery */
    struct kvs_piece piece; /* its offset is above zero while a message is partly sent */
};

/* In an adopted worker group, the ring goes on from where the last leader stopped. */
void kvs_mail_init(struct kvs_mail *mail, struct kvs_ranks *ranks);

/* A recovery begins: give up a message that is partly sent, and expect no more replies. */
void kvs_mail_restart(struct kvs_mail *mail);

/*
 * Send a message, which the ranks will see after step after_step. If this times out with part of
 * the message sent, the next call must be for the same message, and sends the rest.
 */
enum kvshm_status kvs_mail_send(struct kvs_mail *mail, const void *data, uint32_t bytes,
                                bool wants_reply, uint64_t after_step, uint64_t deadline_ns);

static inline bool kvs_mail_is_half_sent(const struct kvs_mail *mail)
{
    return mail->piece.offset;
}

/* Wait for a rank's reply to the last message that wanted one. */
enum kvshm_status kvs_mail_reply(struct kvs_mail *mail, uint32_t rank, uint64_t deadline_ns,
                                 const void **data, size_t *bytes);

/* Erase the messages that all ranks have read, since they can hold prompts. */
void kvs_mail_erase(struct kvs_mail *mail);

#endif
