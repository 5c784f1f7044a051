/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The message ring: a stream of bytes from the leader that every rank reads at its own pace.
 * Positions run freely. The leader may write up to message_bytes past the slowest rank's tail.
 */
#ifndef KVS_SHM_MAILBOX_H
#define KVS_SHM_MAILBOX_H

#include "shm/segment.h"

void kvs_mailbox_write(const struct kvs_segment *segment, uint64_t position, const void *from,
                       size_t bytes);
void kvs_mailbox_read(const struct kvs_segment *segment, uint64_t position, void *to, size_t bytes);
void kvs_mailbox_erase(const struct kvs_segment *segment, uint64_t position, size_t bytes);

/* The head of the piece at `tail`, which is before `head`. KVSHM_CORRUPT if it is out of bounds. */
enum kvshm_status kvs_mailbox_peek(const struct kvs_segment *segment, uint64_t tail, uint64_t head,
                                   struct kvs_piece *piece);

#endif
