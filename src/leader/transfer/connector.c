/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/transfer/connector.h"

#include "src/cache/moves.h"
#include "src/leader/seq/keys.h"

enum kvshm_status kvs_connector_match(struct kvs_tickets *tickets, const struct kvs_seq *seq,
                                      struct kvs_load *load)
{
    const struct kvshm_connector *connector = &tickets->connector;
    uint32_t flags = 0;

    if (!connector->match)
        return KVSHM_OK;

    uint32_t n_tokens =
        connector->match(connector->context, &seq->info, load->local_tokens, &flags);
    if (flags & KVSHM_MATCH_LATER)
        return KVS_FAIL(KVSHM_WAIT, "the connector has no answer yet");
    n_tokens = kvs_min(n_tokens, kvs_seq_prefix(tickets->seqs, seq).hashed_tokens);
    n_tokens = kvs_round_down(kvs_min(n_tokens, seq->info.n_tokens - 1),
                              tickets->seqs->cache->config.common_tokens);
    if (n_tokens > load->n_tokens)
        *load =
            (struct kvs_load){load->local_tokens, n_tokens, .is_async = flags & KVSHM_MATCH_ASYNC};
    return KVSHM_OK;
}

void kvs_connector_load(struct kvs_tickets *tickets, kvshm_seq handle, struct kvs_load load)
{
    struct kvs_seq *seq = kvs_seq_record(tickets->seqs, handle);
    enum kvshm_transfer_type type = load.is_async ? KVSHM_TRANSFER_LOAD_ASYNC : KVSHM_TRANSFER_LOAD;
    uint32_t n_moves = kvs_cache_list_loads(tickets->seqs->cache, seq->row_state.row,
                                            load.local_tokens, load.n_tokens, tickets->scratch);

    kvs_seq_open_load(seq, load);
    kvs_seq_await_ticket(seq, kvs_tickets_begin(tickets, type, handle, n_moves));
}

void kvs_connector_reset(const struct kvs_tickets *tickets)
{
    if (tickets->connector.reset)
        tickets->connector.reset(tickets->connector.context);
}
