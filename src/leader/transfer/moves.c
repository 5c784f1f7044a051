/* SPDX-License-Identifier: Apache-2.0 */
/* A sequence's side of transfers: what it loads, what becomes of it then, and what it offers. */
#include "src/leader/leader.h"

enum kvshm_status kvs_seq_match(struct kvshm_leader *leader, struct kvs_seq *seq,
                                struct kvs_hit *hit, struct kvs_load *load)
{
    const struct kvshm_connector *connector = &leader->tickets.connector;
    uint32_t common = leader->cache.config.common_tokens;
    uint32_t local = kvs_round_down(hit->n_tokens, common);
    uint32_t flags = 0;

    *load = (struct kvs_load){0};
    /* After a short load it does without, or a source that keeps failing would stall it. */
    if (!connector->match || hit->forked || seq->info.load == KVSHM_LOAD_SHORT ||
        (seq->flags & KVSHM_SEQ_NO_LOOKUP))
        return KVSHM_OK;

    uint32_t n_tokens = connector->match(connector->context, &seq->info, local, &flags);
    if (flags & KVSHM_MATCH_LATER)
        return KVS_FAIL(KVSHM_WAIT, "the connector has no answer yet");
    n_tokens = kvs_min(n_tokens, kvs_seq_prefix(leader, seq).hashed_tokens);
    n_tokens = kvs_round_down(kvs_min(n_tokens, seq->info.n_tokens - 1), common);
    if (n_tokens <= hit->n_tokens)
        return KVSHM_OK;
    if (leader->tickets.n_open == KVSHM_MAX_TRANSFERS)
        return KVS_FAIL(KVSHM_WAIT, "all %u transfers are open", KVSHM_MAX_TRANSFERS);

    hit->n_tokens = local; /* a copy of part of a block would race with the load of all of it */
    *load = (struct kvs_load){n_tokens, flags & KVSHM_MATCH_ASYNC};
    return KVSHM_OK;
}

static struct kvshm_move move_of(const struct kvshm_leader *leader, const struct kvs_group *group,
                                 uint32_t row, uint32_t cell)
{
    return (struct kvshm_move){
        .place = KVSHM_NO_PLACE,
        .block = kvs_table_row(&leader->cache.tables[group->id], row)[cell],
        .group = group->id,
        .end_tokens = (cell + 1) * group->block_tokens,
    };
}

void kvs_seq_begin_load(struct kvshm_leader *leader, kvshm_seq handle, uint32_t local_tokens,
                        struct kvs_load load)
{
    const struct kvs_config *config = &leader->cache.config;
    struct kvs_seq *seq = kvs_seq_record(leader, handle);
    uint32_t n_moves = 0;

    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++) {
        /* No source need have the blocks that a window holds on to without reading them. */
        uint32_t first = kvs_group_first_cell(g, load.n_tokens + g->unread_tokens);

        kvs_cache_trim_group(&leader->cache, g->id, seq->row_state.row, first);
        for (uint32_t cell = kvs_max(first, local_tokens / g->block_tokens);
             cell < load.n_tokens / g->block_tokens; cell++)
            leader->tickets.scratch[n_moves++] = move_of(leader, g, seq->row_state.row, cell);
    }

    seq->info.load = KVSHM_LOAD_OPEN;
    seq->row_state.room_tokens = 0;
    seq->load.is_async = load.is_async;
    seq->load.counts_as_hit = !seq->was_counted;
    seq->load.local_tokens = local_tokens;
    seq->load.n_tokens = load.n_tokens;
    seq->load.ticket = kvs_tickets_begin(
        leader, load.is_async ? KVSHM_TRANSFER_LOAD_ASYNC : KVSHM_TRANSFER_LOAD, handle, n_moves);
}

bool kvs_seq_settle_load(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    const struct kvs_config *config = &leader->cache.config;

    if (seq->load.ticket && seq->load.is_async)
        return true;

    /* A load that its own step did not wait for has failed, and may be writing still. */
    uint32_t valid = seq->load.ticket ? 0 : kvs_max(seq->load.valid_tokens, seq->load.local_tokens);
    bool is_whole = valid >= seq->load.n_tokens;
    valid = kvs_round_down(kvs_min(valid, seq->load.n_tokens), config->common_tokens);
    if (!is_whole) {
        bool can_go_back = valid && !config->has_state && seq->info.state == KVSHM_SEQ_RUNNING;

        valid = can_go_back ? kvs_cache_roll_back(&leader->cache, &seq->row_state, valid) : 0;
        seq->info.committed_tokens = seq->info.planned_tokens = valid;
    }
    seq->info.load = is_whole ? KVSHM_LOAD_NONE : KVSHM_LOAD_SHORT;

    struct kvs_totals *totals = &leader->segment.header->totals;
    uint32_t n_loaded = kvs_excess(valid, seq->load.local_tokens);
    kvs_total_add(&totals->loaded_tokens, n_loaded);
    kvs_total_add(&totals->hit_tokens, seq->load.counts_as_hit ? n_loaded : 0);
    leader->cache.owners[seq->row_state.row].hit_tokens = valid;

    if (valid)
        kvs_seq_key_committed(leader, seq);
    else if (seq->info.state == KVSHM_SEQ_RUNNING)
        kvs_seq_stop(leader, seq);
    return is_whole;
}

/* What finds no ticket or no room now is offered at a later commit. */
void kvs_seq_offer_saves(struct kvshm_leader *leader, kvshm_seq handle)
{
    const struct kvs_config *config = &leader->cache.config;
    const struct kvs_seq *seq = kvs_seq_record(leader, handle);
    struct kvs_tickets *tickets = &leader->tickets;
    uint32_t most = kvs_excess(config->n_blocks, tickets->n_used_nodes);
    uint32_t n_moves = 0;

    if (tickets->n_open >= KVSHM_MAX_TRANSFERS * 3 / 4 || kvs_seq_is_stale(leader, seq))
        return;
    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++) {
        struct kvs_row *row = &leader->cache.tables[g->id].rows[seq->row_state.row];
        uint32_t n_keyed = kvs_min(row->keyed, seq->info.n_keys / g->keys_per_block);

        for (; row->offered < n_keyed && n_moves < most; row->offered++) {
            const struct kvshm_move move = move_of(leader, g, seq->row_state.row, row->offered);

            if (move.end_tokens > seq->info.committed_tokens)
                break;
            if (leader->cache.pool.blocks[move.block].state & KVS_BLOCK_KEYED)
                tickets->scratch[n_moves++] = move;
        }
    }
    if (n_moves)
        kvs_tickets_begin(leader, KVSHM_TRANSFER_SAVE, handle, n_moves);
}
