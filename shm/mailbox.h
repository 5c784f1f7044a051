/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The message ring: a stream of bytes from the leader, which every rank reads at its own pace. A
 * message goes in one or more pieces, each a struct kvs_piece and its bytes. Positions count all
 * bytes ever written, and are reduced modulo message_bytes only to index the ring.
 *
 * Only the leader writes the ring. It writes a piece and then stores `message_head` with release
 * order, which pairs with the acquire in kvs_inbox_has_piece(). A rank copies the piece to private
 * memory and then stores its `message_tail` with release order. The leader loads every tail with
 * acquire order, writes at most message_bytes past the smallest, and erases only what lies before
 * the smallest. So no rank reads bytes that are changing, and a stale head or tail only makes the
 * other side wait. Stall detection reads a piece's time without being a rank, so it checks
 * afterwards that the tail has not moved.
 *
 * A leader that dies within a piece has not announced it. If it dies between two pieces, the ranks
 * drop the partial message when they join the next recovery. A dead rank's tail stands still, so
 * the leader's wait for room ends by finding it dead. Its replacement starts at the head.
 */
#ifndef KVS_SHM_MAILBOX_H
#define KVS_SHM_MAILBOX_H

#include "shm/segment.h"

/* These three wrap round the ring's end. They check no counter, and `bytes` must fit the ring. */
void kvs_mailbox_write(const struct kvs_segment *segment, uint64_t position, const void *from,
                       size_t bytes);
void kvs_mailbox_read(const struct kvs_segment *segment, uint64_t position, void *to, size_t bytes);
void kvs_mailbox_erase(const struct kvs_segment *segment, uint64_t position, size_t bytes);

/* Read the kvs_piece at `tail`, which is before `head`. KVSHM_CORRUPT: it is out of bounds. */
enum kvshm_status kvs_mailbox_peek(const struct kvs_segment *segment, uint64_t tail, uint64_t head,
                                   struct kvs_piece *piece);

#endif
