/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/store/loads.h"

#include "src/cache/moves.h"
#include "src/leader/store/fetch.h"
#include "src/leader/store/hits.h"

/*
 * The keys depend on the ranks' pages, so nothing can be found until they have registered their
 * buffers. That is worth a wait only if there is something to find.
 */
static enum kvshm_status await_ranks(struct kvs_store_link *link)
{
    const struct kvs_store *store = &link->channel.store;

    if (!link->lacks_ranks || !kvs_channel_is_open(&link->channel) ||
        (kvs_store_is_private(store) && !atomic_load(&store->memory.head->n_ready)))
        return KVSHM_OK;
    if (!link->ranks_deadline_ns)
        link->ranks_deadline_ns = link->now_ns + link->config->store_timeout_ms * KVS_MS;
    if (link->now_ns >= link->ranks_deadline_ns)
        return KVSHM_OK;
    link->awaits_ranks = true;
    return KVS_FAIL(KVSHM_WAIT, "a rank has yet to register its buffers for the store");
}

static void forget_ended_loads(struct kvs_store_link *link)
{
    uint32_t n_kept = 0;

    for (uint32_t i = 0; i < link->n_loading; i++) {
        const struct kvs_seq *seq = kvs_seq_record(link->seqs, link->loading[i]);

        if (seq->generation == link->loading[i] >> 32 && seq->info.load == KVSHM_LOAD_OPEN)
            link->loading[n_kept++] = link->loading[i];
    }
    link->n_loading = n_kept;
}

/* The sequence whose load will bring the pool's hit on this one beyond pool_tokens; or zero. */
static kvshm_seq find_load_to_share(struct kvs_store_link *link, const struct kvs_seq *seq,
                                    uint32_t pool_tokens)
{
    uint32_t next = pool_tokens + link->config->align_tokens;

    forget_ended_loads(link);
    for (uint32_t i = 0; i < link->n_loading; i++) {
        const struct kvs_seq *other = kvs_seq_record(link->seqs, link->loading[i]);

        if (other->info.state == KVSHM_SEQ_RUNNING && other->load.n_tokens >= next &&
            kvs_key_equal(kvs_store_link_key(link, other, next),
                          kvs_store_link_key(link, seq, next)))
            return link->loading[i];
    }
    return 0;
}

/*
 * With a window or a state, a common prefix need not give a hit. So a sequence that has gained
 * nothing by one wait does not wait for the next load, or such loads would all run one by one.
 */
static enum kvshm_status await_other_load(struct kvs_store_link *link, struct kvs_seq *seq,
                                          uint32_t pool_tokens)
{
    struct kvs_seq_store *state = &seq->store;
    kvshm_seq other = find_load_to_share(link, seq, pool_tokens);

    if (!other || (state->awaited && state->awaited != other && pool_tokens <= state->awaited_at))
        return KVSHM_OK;
    state->awaited = other;
    state->awaited_at = pool_tokens;
    return KVS_FAIL(KVSHM_WAIT, "request %" PRIu64 " is loading the same prefix",
                    kvs_seq_record(link->seqs, other)->info.request_id);
}

static enum kvshm_status match(struct kvs_store_link *link, struct kvs_seq *seq, uint32_t *n_tokens)
{
    uint32_t pool_tokens = *n_tokens;

    if (seq->store.is_fetching)
        return KVS_FAIL(KVSHM_WAIT, "its KV is being read from the store's disk or remote");
    kvs_store_link_refresh(link);
    if (!kvs_store_may_serve(link, seq))
        return await_ranks(link);
    *n_tokens = kvs_store_lookup(link, seq, pool_tokens, KVSHM_TIER_MEMORY);
    if (kvs_store_fetch_for(link, seq, pool_tokens, *n_tokens))
        return KVSHM_WAIT;
    return *n_tokens > pool_tokens ? await_other_load(link, seq, pool_tokens) : KVSHM_OK;
}

enum kvshm_status kvs_store_match(struct kvs_store_link *link, struct kvs_seq *seq,
                                  uint32_t *n_tokens)
{
    link->has_deferred = link->tickets && match(link, seq, n_tokens);
    return link->has_deferred ? KVSHM_WAIT : KVSHM_OK;
}

void kvs_store_note_admission(struct kvs_store_link *link, struct kvs_seq *seq)
{
    if (!link->tickets)
        return;
    kvs_store_end_fetch_ahead(link, seq);
    seq->store.n_fetches = 0;
    seq->store.awaited = 0;
    forget_ended_loads(link);
}

void kvs_store_load(struct kvs_store_link *link, kvshm_seq handle, struct kvs_load load)
{
    struct kvs_tickets *tickets = link->tickets;
    const struct kvs_store_index *memory = &link->channel.store.memory;
    struct kvs_seq *seq = kvs_seq_record(link->seqs, handle);
    uint32_t n_moves = kvs_cache_list_loads(link->seqs->cache, seq->row_state.row,
                                            load.local_tokens, load.n_tokens, tickets->scratch);

    for (uint32_t i = n_moves; i--;) {
        struct kvshm_move *move = &tickets->scratch[i];
        const struct kvs_backlog_entry touch = {
            kvs_store_link_name(link, kvs_store_link_key(link, seq, move->end_tokens), move->group),
            .op = KVS_COMMAND_TOUCH};
        const struct kvs_found found =
            kvs_store_index_hit(memory, &touch.name.key, touch.name.bytes);

        move->place = found.record ? kvs_store_index_offset(memory, found) : KVSHM_NO_PLACE;
        tickets->receipts[i] = kvs_found_receipt(found);
        if (link->is_served)
            kvs_store_link_add(link, seq, &touch);
    }
    kvs_channel_send(&link->channel, false);
    kvs_seq_open_load(seq, load);
    kvs_seq_await_ticket(
        seq, kvs_tickets_begin_for_store(tickets, KVSHM_TRANSFER_LOAD_ASYNC, handle, n_moves));
    link->n_tickets++;
    link->loading[link->n_loading++] = handle;
}
