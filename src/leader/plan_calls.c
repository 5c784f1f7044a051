/* SPDX-License-Identifier: Apache-2.0 */
/* The public calls that change or read the open plan. */
#include "src/leader/leader.h"
#include "src/leader/step/admit.h"
#include "src/leader/step/extend.h"
#include "src/leader/step/plan.h"
#include "src/leader/step/withdraw.h"

enum kvshm_status kvshm_seq_admit(struct kvshm_leader *leader, kvshm_seq seq, uint32_t max_tokens,
                                  const struct kvshm_slot_opts *opts, struct kvshm_entry *entry)
{
    KVS_LEADER_CHANGING(leader);
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    if (!status)
        status = kvs_plan_admit(&leader->steps, record, seq, max_tokens, opts);
    if (!status && entry)
        *entry = leader->steps.plan->entries[leader->steps.plan->view.n_entries - 1];
    return status;
}

enum kvshm_status kvshm_seq_count_victims(struct kvshm_leader *leader, kvshm_seq seq,
                                          uint32_t max_tokens, const struct kvshm_slot_opts *opts,
                                          const kvshm_seq *candidates, uint32_t n_candidates,
                                          uint32_t *n_victims)
{
    KVS_LEADER_CHANGING(leader); /* it changes counts for a moment */
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    if (status)
        return status;
    if (!n_victims || (n_candidates && !candidates))
        return KVS_FAIL_NULL("candidates or n_victims");
    return kvs_plan_count_victims(&leader->steps, record, max_tokens, opts,
                                  (struct kvs_candidates){candidates, n_candidates}, n_victims);
}

enum kvshm_status kvshm_seq_extend(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_tokens,
                                   const struct kvshm_slot_opts *opts)
{
    return kvshm_seq_extend_many(leader, &seq, &n_tokens, 1, opts, NULL);
}

enum kvshm_status kvshm_seq_extend_many(struct kvshm_leader *leader, const kvshm_seq *seqs,
                                        const uint32_t *n_tokens, uint32_t n_seqs,
                                        const struct kvshm_slot_opts *opts, uint32_t *n_done)
{
    KVS_LEADER_CHANGING(leader);
    enum kvshm_status status = kvs_leader_check(leader);
    uint32_t n_extended = 0;

    if (!status && n_seqs && !seqs)
        status = KVS_FAIL_NULL("seqs");
    if (!status)
        status = kvs_plan_extend(&leader->steps, seqs, n_tokens, n_seqs, opts, &n_extended);
    if (n_done)
        *n_done = n_extended;
    return status;
}

enum kvshm_status kvshm_seq_withdraw(struct kvshm_leader *leader, kvshm_seq seq)
{
    KVS_LEADER_CHANGING(leader);
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    return status ? status : kvs_plan_withdraw(&leader->steps, record, seq);
}

enum kvshm_status kvshm_plan_cancel(struct kvshm_leader *leader)
{
    KVS_LEADER_CHANGING(leader);
    enum kvshm_status status = kvs_leader_check(leader);

    if (!status)
        kvs_plan_cancel(&leader->steps);
    return status;
}

const struct kvshm_batch *kvshm_plan_batch(const struct kvshm_leader *leader)
{
    return kvs_leader_check(leader) ? NULL : &leader->steps.plan->view;
}

enum kvshm_status kvshm_plan_tokens(const struct kvshm_leader *leader, uint32_t *tokens,
                                    uint32_t capacity)
{
    enum kvshm_status status = kvs_leader_check(leader);

    if (status)
        return status;
    if (!tokens)
        return KVS_FAIL_NULL("tokens");
    return kvs_plan_tokens(&leader->steps, tokens, capacity);
}
