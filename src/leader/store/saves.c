/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/store/saves.h"

#include "src/cache/moves.h"
#include "src/leader/seq/keys.h"

static void save(struct kvs_store_link *link, struct kvs_seq *seq,
                 const struct kvs_object_name *name, uint32_t group, int32_t block)
{
    const struct kvs_backlog_entry entry = {*name, KVS_COMMAND_RESERVE, (uint16_t)group, block};

    if (!kvs_store_link_add(link, seq, &entry))
        kvs_total_add(&link->use->dropped_saves, 1);
}

static void touch(struct kvs_store_link *link, struct kvs_seq *seq,
                  const struct kvs_object_name *name)
{
    kvs_store_link_add(link, seq, &(struct kvs_backlog_entry){*name, .op = KVS_COMMAND_TOUCH});
}

static void park_partial_keys(struct kvs_store_link *link, kvshm_seq handle)
{
    const struct kvs_config *config = link->config;
    const struct kvs_seq *seq = kvs_seq_record(link->seqs, handle);
    uint32_t n_tokens = kvs_min(seq->info.committed_tokens, seq->info.n_keys * config->hash_tokens);

    for (uint32_t g = 0; g < config->n_groups && link->n_parked < config->n_rows * config->n_groups;
         g++) {
        uint32_t end =
            kvs_cache_next_partial_save(link->seqs->cache, g, seq->row_state.row, n_tokens);

        if (end)
            link->parked[link->n_parked++] = (struct kvs_parked_save){
                *kvs_store_link_key(link, seq, end), handle, seq->model_generation, g};
    }
}

static void offer(struct kvs_store_link *link, struct kvs_seq *seq, const struct kvshm_move *moves,
                  uint32_t n_moves)
{
    for (const struct kvshm_move *move = moves; move < moves + n_moves; move++) {
        const struct kvs_object_name name =
            kvs_store_link_name(link, kvs_store_link_key(link, seq, move->end_tokens), move->group);

        /* The store hardly ever has a block of output, so looking would only cost a cache miss. */
        if (move->end_tokens <= seq->prompt_tokens &&
            kvs_store_index_find(&link->channel.store.memory, &name.key).record)
            touch(link, seq, &name);
        else
            save(link, seq, &name, move->group, move->block);
    }
}

void kvs_store_offer(struct kvs_store_link *link, kvshm_seq handle, const struct kvshm_move *moves,
                     uint32_t n_moves)
{
    if (!link->is_served) {
        kvs_total_add(&link->use->dropped_saves, n_moves);
        return;
    }
    offer(link, kvs_seq_record(link->seqs, handle), moves, n_moves);
    if (link->config->hits_partial_keys)
        park_partial_keys(link, handle);
}

void kvs_store_offer_parked(struct kvs_store_link *link)
{
    uint32_t n_kept = 0;

    for (uint32_t i = 0; i < link->n_parked && link->is_served; i++) {
        const struct kvs_parked_save *parked = &link->parked[i];
        int32_t block;
        enum kvshm_status status =
            kvs_cache_find_partial(link->seqs->cache, &parked->key, parked->group,
                                   link->seqs->timeline->committed, &block);

        if (status == KVSHM_STALE || parked->model_generation != link->seqs->model_generation)
            continue;
        if (status || !kvs_store_room_for_saves(link, link->tickets)) {
            link->parked[n_kept++] = *parked;
            continue;
        }

        /* If the record is another sequence's by now, a wait for that one is a little longer. */
        const struct kvs_object_name name = kvs_store_link_name(link, &parked->key, parked->group);
        save(link, kvs_seq_record(link->seqs, parked->seq), &name, parked->group, block);
    }
    if (link->n_parked && !link->is_served)
        kvs_total_add(&link->use->dropped_saves, link->n_parked);
    link->n_parked = n_kept;
}

static void offer_last(struct kvs_store_link *link, struct kvs_seq *seq)
{
    const struct kvs_prefix prefix = kvs_seq_committed_prefix(link->seqs, seq);
    struct kvshm_move *moves = link->tickets->scratch;

    kvs_seq_key_last(link->seqs, seq);

    uint32_t n_moves =
        kvs_cache_list_last_saves(link->seqs->cache, &prefix, link->seqs->timeline->committed,
                                  moves, kvs_store_room_for_saves(link, link->tickets));
    offer(link, seq, moves, n_moves);
}

void kvs_store_note_leaving(struct kvs_store_link *link, kvshm_seq handle, bool has_finished)
{
    if (!link->is_served)
        return;

    const struct kvs_config *config = link->config;
    struct kvs_seq *seq = kvs_seq_record(link->seqs, handle);
    struct kvs_backlog_entry entry = {0}; /* is added one turn late, to know which is the last */

    if (kvs_seq_is_stale(link->seqs, seq))
        return;
    if (has_finished)
        offer_last(link, seq);
    for (uint32_t n_keys =
             kvs_min(seq->info.n_keys, seq->info.committed_tokens / config->hash_tokens);
         n_keys; n_keys--) {
        for (uint32_t g = 0; g < config->n_groups; g++) {
            const struct kvs_group *group = &config->groups[g];

            if (!group->is_cached || (group->keys_per_block > 1 && n_keys % group->keys_per_block))
                continue;
            if (entry.op)
                kvs_store_link_add(link, seq, &entry);
            entry.name = kvs_store_link_name(link, &seq->keys[n_keys - 1], g);
            entry.op = has_finished ? KVS_COMMAND_RELEASE : KVS_COMMAND_TOUCH;
            entry.tag = n_keys * config->hash_tokens > seq->prompt_tokens ? KVS_RELEASE_OUTPUT : 0;
        }
    }
    entry.tag |= KVS_RELEASE_ENDS;
    if (entry.op)
        kvs_store_link_add(link, seq, &entry);
}

/* Add the move for a reservation to the tickets' scratch, or give the reservation back. */
static bool place(struct kvs_store_link *link, struct kvs_asked_save save, uint64_t receipt,
                  uint32_t at)
{
    struct kvs_tickets *tickets = link->tickets;
    struct kvshm_move *move = &tickets->scratch[at];

    *move = (struct kvshm_move){.block = save.block, .group = save.group, .end_tokens = 1};
    tickets->receipts[at] = receipt;
    if (save.block != KVSHM_NULL_BLOCK && tickets->n_open < KVS_MAX_OPEN_FOR_SAVES &&
        kvs_channel_place(&link->channel, receipt, link->object_bytes[save.group], &move->place))
        return true;
    kvs_total_add(&link->use->dropped_saves, save.block != KVSHM_NULL_BLOCK);
    kvs_channel_settle(&link->channel, receipt, false);
    return false;
}

bool kvs_store_take_answers(struct kvs_store_link *link)
{
    const uint32_t most = kvs_tickets_scratch_moves(link->config);
    uint64_t n_read = link->channel.n_read;
    uint32_t n_answered = 0;
    uint32_t n_moves = 0;

    for (struct kvs_answer answer;
         n_answered < most && kvs_channel_read(&link->channel, &answer);) {
        if (answer.op != KVS_COMMAND_RESERVE)
            continue;

        const struct kvs_asked_save save = kvs_backlog_take_save(&link->backlog, answer.number);
        if (save.block != KVSHM_NULL_BLOCK)
            link->answered[n_answered++] = save.block;
        if (answer.value)
            n_moves += place(link, save, answer.value, n_moves);
    }
    if (n_moves) {
        kvs_tickets_begin_for_store(link->tickets, KVSHM_TRANSFER_SAVE, 0, n_moves);
        link->n_tickets++;
    }
    while (n_answered--) /* last block first, so that a prefix is evicted last */
        kvs_pool_unpin(link->backlog.pool, link->answered[n_answered]);
    return link->channel.n_read != n_read;
}
