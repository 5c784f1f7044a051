/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/step/withdraw.h"

#include "src/leader/step/plan.h"

static void remove_entry(struct kvs_steps *steps, uint32_t at)
{
    struct kvs_batch *plan = steps->plan;
    struct kvs_seq *seq = kvs_seq_record(steps->seqs, plan->seqs[at]);
    const struct kvshm_entry entry = plan->entries[at];
    uint32_t n_after = --plan->view.n_entries - at;

    plan->view.n_tokens -= entry.n_tokens;
    plan->view.n_samples -= 1U + entry.n_drafts;
    if (entry.flags & KVSHM_ENTRY_STARTS) {
        plan->n_admitted--;
        plan->data_bytes -= (uint32_t)kvs_data_span(seq->data_bytes);
    }
    plan->n_inputs -= entry.n_tokens == 1;
    memmove(&plan->inputs[at], &plan->inputs[at + 1], n_after * sizeof(*plan->inputs));
    memmove(&plan->entries[at], &plan->entries[at + 1], n_after * sizeof(*plan->entries));
    memmove(&plan->seqs[at], &plan->seqs[at + 1], n_after * sizeof(*plan->seqs));

    if (seq->info.load == KVSHM_LOAD_OPEN)
        kvs_tickets_cancel(steps->tickets, seq->load.ticket);
    kvs_seq_unplan(steps->seqs, seq, &entry, &plan->ops);
    kvs_plan_count_block_ops(plan);
}

/* Whether a later admission has hit the keys that entry `at` gave. No other entry can have. */
static bool is_relied_on(const struct kvs_steps *steps, const struct kvs_seq *seq, uint32_t at)
{
    const struct kvshm_batch *plan = &steps->plan->view;

    while (seq->undo.allocated && ++at < plan->n_entries)
        if ((plan->entries[at].flags & KVSHM_ENTRY_STARTS) &&
            kvs_cache_keys_were_hit(steps->cache, seq->row_state.row, plan->entries[at].row))
            return true;
    return false;
}

enum kvshm_status kvs_plan_withdraw(struct kvs_steps *steps, struct kvs_seq *seq, kvshm_seq handle)
{
    const struct kvshm_batch *plan = &steps->plan->view;

    if (!kvs_seq_is_in_plan(steps->seqs, seq))
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "it is not in the plan of step %" PRIu64,
                            plan->step);

    uint32_t at = plan->n_entries - 1;
    while (plan->seqs[at] != handle)
        at--;
    if (is_relied_on(steps, seq, at))
        return KVS_FAIL_SEQ(KVSHM_BUSY, seq,
                            "a later admission in step %" PRIu64 " has hit blocks that it is to "
                            "write: withdraw that one first, or publish the step",
                            plan->step);
    remove_entry(steps, at);
    return KVSHM_OK;
}

/* Last entry first, so that none is relied on when its turn comes. */
void kvs_plan_cancel(struct kvs_steps *steps)
{
    while (steps->plan->view.n_entries)
        remove_entry(steps, steps->plan->view.n_entries - 1);
}
