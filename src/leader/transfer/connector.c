/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/transfer/connector.h"

#include "src/cache/moves.h"
#include "src/leader/seq/keys.h"

/* Saves stop at this many open transfers, which leaves the other tickets to loads. */
#define MAX_OPEN_FOR_SAVES (KVSHM_MAX_TRANSFERS * 3 / 4)

enum kvshm_status kvs_connector_match(struct kvs_tickets *tickets, const struct kvs_seq *seq,
                                      struct kvs_hit *hit, struct kvs_load *load)
{
    const struct kvshm_connector *connector = &tickets->connector;
    uint32_t common = tickets->seqs->cache->config.common_tokens;
    uint32_t local = kvs_round_down(hit->n_tokens, common);
    uint32_t flags = 0;

    *load = (struct kvs_load){0};
    /* After a short load it computes its tokens, or a source that keeps failing would starve it. */
    if (!connector->match || hit->forked || seq->info.load == KVSHM_LOAD_SHORT ||
        (seq->flags & KVSHM_SEQ_NO_LOOKUP))
        return KVSHM_OK;

    uint32_t n_tokens = connector->match(connector->context, &seq->info, local, &flags);
    if (flags & KVSHM_MATCH_LATER)
        return KVS_FAIL(KVSHM_WAIT, "the connector has no answer yet");
    n_tokens = kvs_min(n_tokens, kvs_seq_prefix(tickets->seqs, seq).hashed_tokens);
    n_tokens = kvs_round_down(kvs_min(n_tokens, seq->info.n_tokens - 1), common);
    if (n_tokens <= hit->n_tokens)
        return KVSHM_OK;
    if (tickets->n_open == KVSHM_MAX_TRANSFERS)
        return KVS_FAIL(KVSHM_WAIT, "all %u transfers are open", KVSHM_MAX_TRANSFERS);

    hit->n_tokens = local; /* a copy of part of a block would race with the load of all of it */
    *load = (struct kvs_load){local, n_tokens, flags & KVSHM_MATCH_ASYNC};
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

/* Blocks that find no ticket or no room for their moves now are offered at a later commit. */
void kvs_connector_offer_saves(struct kvs_tickets *tickets, kvshm_seq handle)
{
    struct kvs_cache *cache = tickets->seqs->cache;
    const struct kvs_seq *seq = kvs_seq_record(tickets->seqs, handle);

    if (tickets->n_open >= MAX_OPEN_FOR_SAVES || kvs_seq_is_stale(tickets->seqs, seq))
        return;

    uint32_t n_moves = kvs_cache_list_saves(
        cache, seq->row_state.row, seq->info.n_keys, seq->info.committed_tokens, tickets->scratch,
        kvs_excess(cache->config.n_blocks, tickets->n_used_nodes));
    if (n_moves)
        kvs_tickets_begin(tickets, KVSHM_TRANSFER_SAVE, handle, n_moves);
}

void kvs_connector_reset(const struct kvs_tickets *tickets)
{
    if (tickets->connector.reset)
        tickets->connector.reset(tickets->connector.context);
}
