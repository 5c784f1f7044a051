/* SPDX-License-Identifier: Apache-2.0 */
/* The public calls for an engine that has its own workers: their drafts and their loads. */
#include "src/leader/leader.h"
#include "src/leader/seq/hit.h"
#include "src/leader/seq/output.h"
#include "src/leader/step/plan.h"

/* A withdrawal would go back to lengths and keys from before the call. */
static enum kvshm_status find_unplanned(struct kvshm_leader *leader, kvshm_seq handle,
                                        struct kvs_seq **seq)
{
    enum kvshm_status status = kvs_leader_find(leader, handle, seq);

    if (status || !kvs_seq_is_in_plan(&leader->seqs, *seq))
        return status;
    kvs_set_error("it is in the open plan");
    return kvs_plan_fail_wait(&leader->steps, *seq, (*seq)->last_step);
}

enum kvshm_status kvshm_seq_set_output(struct kvshm_leader *leader, kvshm_seq seq,
                                       uint32_t first_token, const uint32_t *tokens,
                                       uint32_t n_tokens)
{
    KVS_LEADER_CHANGING(leader);
    struct kvs_seq *record;
    enum kvshm_status status = find_unplanned(leader, seq, &record);

    if (status)
        return status;
    if (leader->ranks.n_ranks || !(record->flags & KVSHM_SEQ_OWN_KEYS) || record->info.n_drafts)
        return KVS_FAIL_SEQ(KVSHM_INVALID, record, "%s",
                            "only its commits can set its output, unless it has "
                            "KVSHM_SEQ_OWN_KEYS, no ranks and no draft_tokens");
    return kvs_seq_set_output(&leader->seqs, record, first_token, tokens, n_tokens);
}

enum kvshm_status kvshm_seq_lookup_attention(struct kvshm_leader *leader, kvshm_seq seq,
                                             uint32_t *hit_tokens)
{
    struct kvs_seq *record;
    enum kvshm_status status = kvs_leader_find(leader, seq, &record);

    if (status)
        return status;
    if (!hit_tokens)
        return KVS_FAIL_NULL("hit_tokens");
    *hit_tokens = kvs_seq_lookup_attention(&leader->seqs, record).n_tokens;
    return KVSHM_OK;
}

enum kvshm_status kvshm_seq_end_load(struct kvshm_leader *leader, kvshm_seq seq,
                                     uint32_t valid_tokens)
{
    KVS_LEADER_CHANGING(leader);
    struct kvs_seq *record;
    enum kvshm_status status = find_unplanned(leader, seq, &record);

    if (status)
        return status;
    if (!record->has_own_load || record->info.state != KVSHM_SEQ_RUNNING)
        return KVS_FAIL_SEQ(KVSHM_INVALID, record, "%s",
                            "it is not running with a KVSHM_SLOT_OWN_LOAD that has yet to end");
    kvs_seq_end_own_load(&leader->seqs, record, valid_tokens);
    return KVSHM_OK;
}
