/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/seq/rows.h"

#include "src/leader/seq/keys.h"
#include "src/leader/seq/memory.h"
#include "src/leader/seq/records.h"

void kvs_rows_carve(struct kvs_rows *rows, struct kvs_arena *arena, uint32_t n_rows)
{
    rows->free = kvs_arena_take(arena, n_rows, sizeof(*rows->free));
    rows->released = kvs_arena_take(arena, n_rows, sizeof(*rows->released));
    rows->finished = kvs_arena_take(arena, 2 * (uint64_t)n_rows, sizeof(*rows->finished));
}

void kvs_rows_start(struct kvs_rows *rows, uint32_t n_rows)
{
    while (n_rows--)
        rows->free[rows->n_free++] = n_rows;
}

static void show_used_rows(const struct kvs_seqs *seqs)
{
    atomic_store_explicit(&seqs->totals->used_rows, kvs_seqs_used_rows(seqs), memory_order_relaxed);
}

static void set_state(struct kvs_seqs *seqs, struct kvs_seq *seq, enum kvshm_seq_state state)
{
    kvs_total_add(&seqs->totals->running_seqs,
                  (uint64_t)(state == KVSHM_SEQ_RUNNING) - (seq->info.state == KVSHM_SEQ_RUNNING));
    seq->info.state = state;
    seq->quiet_tokens = 0;
    kvs_seq_show_waiting(seqs, seq);
    kvs_cache_set_owner_state(seqs->cache, seq->row_state.row, state);
}

void kvs_seq_take_row(struct kvs_seqs *seqs, struct kvs_seq *seq, struct kvs_hit hit,
                      uint32_t start_tokens)
{
    const struct kvs_owner owner = {
        .request_id = seq->info.request_id,
        .step = seqs->timeline->published + 1,
        .state = KVSHM_SEQ_RUNNING,
        .prompt_tokens = seq->info.n_tokens,
        .hit_tokens = start_tokens,
    };
    const struct kvs_prefix prefix = kvs_seq_prefix(seqs, seq);

    kvs_cache_set_owner(seqs->cache, seq->row_state.row, &owner, &prefix);
    kvs_cache_set_owner_name(seqs->cache, seq->row_state.row, kvs_seq_name(seq));
    seqs->rows.n_free--;
    show_used_rows(seqs);
    set_state(seqs, seq, KVSHM_SEQ_RUNNING);
    seq->info.row = seq->row_state.row;
    seq->junction_tokens = hit.junction_tokens;
    seq->parent_row = hit.forked ? kvs_seq_record(seqs, seq->parent)->row_state.row : KVSHM_NO_ROW;
}

/* Only a first admission counts towards the hit rate, and a load only once it has arrived. */
void kvs_seq_count_admission(struct kvs_seqs *seqs, struct kvs_seq *seq,
                             const struct kvshm_entry *entry)
{
    struct kvs_totals *totals = seqs->totals;
    bool is_loading = seq->info.load == KVSHM_LOAD_OPEN || seq->has_own_load;

    kvs_total_add(seq->was_counted ? &totals->readmissions : &totals->admissions, 1);
    if (!seq->was_counted && !(seq->flags & KVSHM_SEQ_NO_LOOKUP)) {
        kvs_total_add(&totals->prompt_tokens, seq->info.n_tokens);
        kvs_seq_count_hit(seqs, seq, is_loading ? seq->load.local_tokens : entry->computed_tokens);
    }
    seq->was_counted = true;
}

void kvs_seq_vacate(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    const struct kvs_prefix prefix = kvs_seq_committed_prefix(seqs, seq);

    kvs_cache_release(seqs->cache, &seq->row_state,
                      seq->is_finished && !prefix.gets_no_keys ? &prefix : NULL);
    seqs->rows.free[seqs->rows.n_free++] = seq->row_state.row;
    show_used_rows(seqs);
    set_state(seqs, seq, KVSHM_SEQ_WAITING);
    seq->info.planned_tokens = 0;
    seq->info.committed_tokens = 0;
    seq->info.n_drafts = 0;
    if (seq->info.load == KVSHM_LOAD_OPEN)
        seq->info.load = KVSHM_LOAD_NONE;
    seq->load.ticket = 0;
    seq->has_own_load = false;
    seq->drafted = seq->has_reached = false;
    kvs_seq_lower_reservation(seqs, seq, UINT64_MAX);
    kvs_seq_update_keys(seqs, seq);
}

/*
 * `released` has room for each row once. That is enough: a row gets here again only after a step
 * has admitted another sequence to it, and publishing that step empties the list.
 */
void kvs_seq_drained(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    struct kvs_rows *rows = &seqs->rows;

    rows->n_draining--;
    rows->draining_blocks -= seq->draining_blocks;
    rows->released[rows->n_released++] = (struct kvshm_row_event){
        .request_id = seq->info.request_id,
        .row = seq->row_state.row,
        .computed_tokens = seq->info.committed_tokens,
        .parent_row = KVSHM_NO_ROW,
    };
    if (seq->is_finished)
        rows->finished[rows->n_finished++] = rows->released[rows->n_released - 1];
    kvs_seq_key_last(seqs, seq);
    kvs_seq_vacate(seqs, seq);
    if (seq->freed)
        kvs_seq_delete(seqs, seq);
}

void kvs_seq_stop(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    struct kvs_rows *rows = &seqs->rows;
    bool is_busy = kvs_seq_is_busy(seqs, seq);

    set_state(seqs, seq, KVSHM_SEQ_DRAINING);
    kvs_seq_lower_reservation(seqs, seq, UINT64_MAX);
    seq->draining_blocks = is_busy ? kvs_cache_held_blocks(seqs->cache, seq->row_state.row) : 0;
    rows->n_draining++;
    rows->draining_blocks += seq->draining_blocks;
    if (is_busy)
        rows->drain_step = kvs_max64(rows->drain_step, seq->last_step);
    else
        kvs_seq_drained(seqs, seq);
}

void kvs_seqs_stop_all(struct kvs_seqs *seqs)
{
    for (uint32_t i = 0; i < seqs->n_records; i++)
        if (seqs->records[i].info.state == KVSHM_SEQ_RUNNING)
            kvs_seq_stop(seqs, &seqs->records[i]);
}

void kvs_seq_preempt(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    if (seq->info.state != KVSHM_SEQ_RUNNING)
        return;
    kvs_total_add(&seqs->totals->preemptions, 1);
    kvs_seq_stop(seqs, seq);
}

/* The ranks may have kept something of a preempted sequence, so they must hear of its end too. */
void kvs_seq_finish(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    struct kvs_rows *rows = &seqs->rows;

    if (seq->is_finished)
        return;
    seq->is_finished = true;
    kvs_seq_show_waiting(seqs, seq);
    if (seq->info.state == KVSHM_SEQ_RUNNING) {
        kvs_seq_stop(seqs, seq);
    } else if (seq->info.state == KVSHM_SEQ_WAITING && seq->was_counted) {
        seq->is_untold = true;
        seq->next_free = rows->first_untold;
        rows->first_untold = (uint32_t)(seq - seqs->records);
        rows->n_untold++;
    }
}

void kvs_seq_free(struct kvs_seqs *seqs, struct kvs_seq *seq)
{
    kvs_seq_finish(seqs, seq);
    seq->freed = true;
    if (seq->info.state == KVSHM_SEQ_WAITING)
        kvs_seq_delete(seqs, seq);
}

void kvs_seqs_list_untold(struct kvs_seqs *seqs)
{
    struct kvs_rows *rows = &seqs->rows;

    for (uint32_t n = kvs_min(rows->n_untold, seqs->cache->config.n_rows); n; n--) {
        struct kvs_seq *seq = &seqs->records[rows->first_untold];

        rows->first_untold = seq->next_free;
        rows->n_untold--;
        rows->finished[rows->n_finished++] = (struct kvshm_row_event){
            .request_id = seq->info.request_id, .row = KVSHM_NO_ROW, .parent_row = KVSHM_NO_ROW};
        seq->is_untold = false;
        if (seq->freed)
            kvs_seq_delete(seqs, seq);
    }
}
