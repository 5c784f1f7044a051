/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Erasing the engine's own bytes, which hold its users' prompts and output. While a group runs,
 * whoever learns that they have had their use erases them: the leader, or on another host its
 * relay. shm/leftovers.h sees to a group that has crashed.
 */
#ifndef KVS_SHM_ERASE_H
#define KVS_SHM_ERASE_H

#include "shm/segment.h"

/* Every rank is done with the step. */
void kvs_erase_payload(const struct kvs_segment *segment, uint64_t step);

/* Rank r's reply in that slot, as kvs_layout_reply() counts them. */
void kvs_erase_reply(const struct kvs_segment *segment, uint32_t r, uint32_t ring_entry);

/*
 * What the ranks from first_rank up to end_rank have all read of the message ring, from *erased
 * on, which it moves. Call it before those bytes are written again.
 */
void kvs_erase_read_mail(const struct kvs_segment *segment, uint32_t first_rank, uint32_t end_rank,
                         uint64_t *erased);

/* Whole areas, whatever a dead writer has left in them. The second needs the pool mapped. */
void kvs_erase_all_mail_and_replies(const struct kvs_segment *segment);
void kvs_erase_all_payloads(const struct kvs_segment *segment);

#endif
