/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Zeroing the engine's payloads, messages and replies, which hold its users' prompts and output.
 * While a worker group runs, the leader erases each as soon as nobody can read it any more. On
 * another host the relay does so. After a crash, shm/leftovers.h does.
 */
#ifndef KVS_SHM_ERASE_H
#define KVS_SHM_ERASE_H

#include "shm/segment.h"

/* Erase a step's payload. Every rank must have finished the step. */
void kvs_erase_payload(const struct kvs_segment *segment, uint64_t step);

/* Erase one of rank r's replies. ring_entry is as for kvs_layout_reply(). */
void kvs_erase_reply(const struct kvs_segment *segment, uint32_t r, uint32_t ring_entry);

/*
 * Erase the message ring from position *erased to the smallest tail of the ranks from first_rank up
 * to end_rank, and advance *erased. Call it before those bytes are written again.
 */
void kvs_erase_read_mail(const struct kvs_segment *segment, uint32_t first_rank, uint32_t end_rank,
                         uint64_t *erased);

/*
 * These erase whole buffers, since a dead writer's sizes cannot be trusted. The second needs the
 * pool mapped.
 */
void kvs_erase_all_mail_and_replies(const struct kvs_segment *segment);
void kvs_erase_all_payloads(const struct kvs_segment *segment);

#endif
