/* SPDX-License-Identifier: Apache-2.0 */
/* How a sequence gives up its row: at once, or when the last step that names it is over. */
#include "src/leader/leader.h"

void kvs_seq_vacate(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    kvs_cache_release(&leader->cache, &seq->row_state);
    leader->free_rows[leader->n_free_rows++] = seq->row_state.row;
    atomic_store_explicit(&leader->segment.header->totals.used_rows,
                          leader->cache.config.n_rows - leader->n_free_rows, memory_order_relaxed);
    seq->info.state = leader->cache.owners[seq->row_state.row].state = KVSHM_SEQ_WAITING;
    seq->info.planned_tokens = 0;
    seq->info.committed_tokens = 0;
    seq->info.n_drafts = 0;
    if (seq->info.load == KVSHM_LOAD_OPEN)
        seq->info.load = KVSHM_LOAD_NONE;
    seq->load.ticket = 0;
    seq->drafted = false;
    kvs_seq_lower_reservation(leader, seq, UINT64_MAX);
    kvs_seq_update_keys(leader, seq);
}

/* A row is started by a frame before it can come here again, so `released` cannot overflow. */
void kvs_seq_drained(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    leader->n_draining--;
    leader->draining_blocks -= seq->draining_blocks;
    leader->released[leader->n_released++] = (struct kvshm_row_event){
        .request_id = seq->info.request_id,
        .row = seq->row_state.row,
        .computed_tokens = seq->info.committed_tokens,
        .parent_row = KVSHM_NO_ROW,
    };
    kvs_seq_vacate(leader, seq);
    if (seq->freed)
        kvs_seq_delete(leader, seq);
}

void kvs_seq_stop(struct kvshm_leader *leader, struct kvs_seq *seq)
{
    seq->info.state = leader->cache.owners[seq->row_state.row].state = KVSHM_SEQ_DRAINING;
    leader->n_draining++;
    seq->draining_blocks = seq->last_step > leader->committed
                               ? kvs_cache_held_blocks(&leader->cache, seq->row_state.row)
                               : 0;
    leader->draining_blocks += seq->draining_blocks;
    if (seq->last_step <= leader->committed)
        kvs_seq_drained(leader, seq);
    else if (seq->last_step > leader->drain_step)
        leader->drain_step = seq->last_step;
}

static enum kvshm_status find_and_withdraw(struct kvshm_leader *leader, kvshm_seq handle,
                                           struct kvs_seq **seq)
{
    enum kvshm_status status = kvs_seq_find(leader, handle, seq);

    if (status || (*seq)->last_step <= leader->published)
        return status;
    return kvshm_seq_withdraw(leader, handle);
}

enum kvshm_status kvshm_seq_preempt(struct kvshm_leader *leader, kvshm_seq seq)
{
    KVS_CHANGING(leader);
    struct kvs_seq *record;
    enum kvshm_status status = find_and_withdraw(leader, seq, &record);

    if (!status && record->info.state == KVSHM_SEQ_RUNNING) {
        leader->cache.owners[record->row_state.row].eviction_class |= KVS_CLASS_PREEMPTED;
        kvs_seq_stop(leader, record);
    }
    return status;
}

enum kvshm_status kvshm_seq_free(struct kvshm_leader *leader, kvshm_seq seq)
{
    KVS_CHANGING(leader);
    struct kvs_seq *record;
    enum kvshm_status status = find_and_withdraw(leader, seq, &record);

    if (status)
        return status;
    record->freed = true;
    if (record->info.state == KVSHM_SEQ_RUNNING)
        kvs_seq_stop(leader, record);
    else if (record->info.state == KVSHM_SEQ_WAITING)
        kvs_seq_delete(leader, record);
    return KVSHM_OK;
}
