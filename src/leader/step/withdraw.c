/* SPDX-License-Identifier: Apache-2.0 */
/* Taking sequences out of the open plan again. */
#include "src/leader/leader.h"

static void remove_entry(struct kvshm_leader *leader, uint32_t at)
{
    struct kvs_batch *plan = leader->plan;
    struct kvs_seq *seq = kvs_seq_record(leader, plan->seqs[at]);
    bool admitted = plan->entries[at].flags & KVSHM_ENTRY_STARTS;
    uint32_t n_after = --plan->view.n_entries - at;

    plan->view.n_tokens -= plan->entries[at].n_tokens;
    plan->view.n_samples -= 1U + plan->entries[at].n_drafts;
    memmove(&plan->entries[at], &plan->entries[at + 1], n_after * sizeof(*plan->entries));
    memmove(&plan->seqs[at], &plan->seqs[at + 1], n_after * sizeof(*plan->seqs));

    if (seq->info.load == KVSHM_LOAD_OPEN)
        kvs_tickets_cancel(leader, seq->load.ticket);
    if (seq->undo.allocated) {
        kvs_cache_undo(&leader->cache, seq->row_state.row, &plan->ops, plan->view.step);
        kvs_plan_count_block_ops(plan);
        seq->row_state = seq->undo.row_state;
    }
    seq->info.n_drafts = 0;
    seq->info.planned_tokens = seq->undo.planned_tokens;
    seq->last_step = seq->undo.last_step;
    if (admitted) {
        plan->n_admitted--;
        kvs_seq_vacate(leader, seq);
    } else {
        kvs_seq_key_committed(leader, seq);
    }
}

/* Only an admission that came later can have hit the keys that an entry gave. */
static bool is_relied_on(const struct kvshm_leader *leader, const struct kvs_seq *seq, uint32_t at)
{
    const struct kvshm_batch *plan = &leader->plan->view;

    while (seq->undo.allocated && ++at < plan->n_entries)
        if ((plan->entries[at].flags & KVSHM_ENTRY_STARTS) &&
            kvs_cache_keys_were_hit(&leader->cache, seq->row_state.row, plan->entries[at].row))
            return true;
    return false;
}

enum kvshm_status kvshm_seq_withdraw(struct kvshm_leader *leader, kvshm_seq seq)
{
    KVS_CHANGING(leader);
    struct kvs_seq *record;
    enum kvshm_status status = kvs_seq_find(leader, seq, &record);

    if (status)
        return status;
    if (record->last_step <= leader->published)
        return KVS_FAIL_SEQ(KVSHM_INVALID, record, "it is not in the plan of step %" PRIu64,
                            leader->plan->view.step);

    uint32_t at = leader->plan->view.n_entries - 1;
    while (leader->plan->seqs[at] != seq)
        at--;
    if (is_relied_on(leader, record, at))
        return KVS_FAIL_SEQ(KVSHM_BUSY, record,
                            "a later admission in step %" PRIu64 " has hit blocks that it is to "
                            "write: withdraw that one first, or publish the step",
                            leader->plan->view.step);
    remove_entry(leader, at);
    return KVSHM_OK;
}

/* Last first, since an entry can only have hit the keys of those before it. */
enum kvshm_status kvshm_plan_cancel(struct kvshm_leader *leader)
{
    KVS_CHANGING(leader);
    enum kvshm_status status = kvs_leader_check(leader);

    while (!status && leader->plan->view.n_entries)
        remove_entry(leader, leader->plan->view.n_entries - 1);
    return status;
}
