/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/step/offers.h"

#include "src/cache/moves.h"
#include "src/leader/store/saves.h"

/* Blocks that find no ticket or no room for their moves now are offered at a later commit. */
void kvs_offer_saves(struct kvs_steps *steps, kvshm_seq handle)
{
    struct kvs_tickets *tickets = steps->tickets;
    const struct kvs_config *config = &steps->cache->config;
    struct kvs_seq *seq = kvs_seq_record(steps->seqs, handle);
    bool has_connector = tickets->connector.begin;

    if ((has_connector && tickets->n_open >= KVS_MAX_OPEN_FOR_SAVES) ||
        kvs_seq_is_stale(steps->seqs, seq))
        return;

    uint32_t room = kvs_store_room_for_saves(steps->store, tickets);
    uint32_t n_moves = kvs_cache_list_saves(steps->cache, seq->row_state.row, seq->info.n_keys,
                                            seq->info.committed_tokens, tickets->scratch,
                                            has_connector && config->has_store ? room / 2 : room);
    if (config->has_store)
        kvs_store_offer(steps->store, handle, tickets->scratch, n_moves);
    if (has_connector && n_moves)
        kvs_tickets_begin(tickets, KVSHM_TRANSFER_SAVE, handle, n_moves);
    if (seq->info.state == KVSHM_SEQ_DRAINING && !kvs_seq_is_busy(steps->seqs, seq))
        kvs_store_note_leaving(steps->store, handle, seq->is_finished);
}
