/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Saving to the store. A cached block is offered as soon as its step has committed, so the pool
 * never waits for a copy when it evicts. All saves that have been given room share one transfer.
 */
#ifndef KVS_LEADER_STORE_SAVES_H
#define KVS_LEADER_STORE_SAVES_H

#include "src/leader/store/store_link.h"

/* How many more blocks may be on their way to the store and the connector. */
static inline uint32_t kvs_store_room_for_saves(const struct kvs_store_link *link,
                                                const struct kvs_tickets *tickets)
{
    return kvs_excess(tickets->seqs->cache->config.n_blocks,
                      tickets->n_used_nodes + link->backlog.n_pinned);
}

/* Ask for room for those of the blocks that the store lacks, and for the row's partial keys. */
void kvs_store_offer(struct kvs_store_link *link, kvshm_seq handle, const struct kvshm_move *moves,
                     uint32_t n_moves);

/* The same for the partial keys that have had to wait until their blocks stopped changing. */
void kvs_store_offer_parked(struct kvs_store_link *link);

/*
 * A sequence is about to leave its row. Count a use of all its objects, the last one first, so that
 * the store gives its prefix up from the end. If it has finished, first offer the windows and
 * states at the end of its answer, and then let the store's eviction policy judge the objects.
 */
void kvs_store_note_leaving(struct kvs_store_link *link, kvshm_seq handle, bool has_finished);

/* Read the store's answers, and open a transfer for the saves among them. False if there is none.
 */
bool kvs_store_take_answers(struct kvs_store_link *link);

#endif
