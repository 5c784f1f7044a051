/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/step/plan.h"

enum kvshm_status kvs_plan_tokens(const struct kvs_steps *steps, uint32_t *tokens,
                                  uint32_t capacity)
{
    const struct kvshm_batch *plan = &steps->plan->view;
    const struct kvs_seq *records = steps->seqs->records;

    if (plan->n_tokens > capacity)
        return KVS_FAIL(KVSHM_TOO_LARGE, "the plan has %u tokens, and the array room for %u",
                        plan->n_tokens, capacity);
    if (steps->plan->n_inputs == plan->n_entries) {
        memcpy(tokens, steps->plan->inputs, plan->n_entries * sizeof(*tokens));
        return KVSHM_OK;
    }
    for (uint32_t i = 0, n_entries = plan->n_entries; i < n_entries; i++) {
        const struct kvshm_entry entry = plan->entries[i];
        const struct kvs_seq *seq = &records[(uint32_t)plan->seqs[i]];
        uint32_t n_known = entry.n_tokens - entry.n_drafts;

        if (entry.n_tokens == 1)
            *tokens = steps->plan->inputs[i];
        else if (entry.n_drafts)
            *tokens = entry.flags & KVSHM_ENTRY_PENDING ? KVSHM_NO_TOKEN : seq->last_token;
        else
            memcpy(tokens, seq->tokens + entry.computed_tokens, n_known * sizeof(*tokens));
        for (uint32_t at = n_known; at < entry.n_tokens; at++)
            tokens[at] = KVSHM_NO_TOKEN;
        tokens += entry.n_tokens;
    }
    return KVSHM_OK;
}

enum kvshm_status kvs_plan_fail_wait(struct kvs_steps *steps, const struct kvs_seq *seq,
                                     uint64_t step)
{
    const struct kvshm_batch *plan = &steps->plan->view;

    if (step <= steps->timeline.committed) /* an unsent transfer first needs the plan published */
        step = plan->n_transfers ? plan->step : 0;
    steps->wait_step = step;
    if (!step)
        return KVS_FAIL_SEQ(KVSHM_WAIT, seq, "%s; wait for the connector or a transfer",
                            kvshm_last_error());
    return KVS_FAIL_SEQ(KVSHM_WAIT, seq, "%s; %s step %" PRIu64, kvshm_last_error(),
                        step == plan->step ? "publish" : "wait for", step);
}

enum kvshm_status kvs_plan_fail_too_long(const struct kvs_steps *steps, const struct kvs_seq *seq,
                                         uint64_t n_tokens)
{
    const struct kvs_config *config = &steps->cache->config;
    const struct kvs_group *tightest = config->groups;

    for (const struct kvs_group *g = config->groups; g < config->groups + config->n_groups; g++)
        if (kvs_group_row_tokens(g) < kvs_group_row_tokens(tightest))
            tightest = g;

    if (n_tokens > config->model_tokens)
        return KVS_FAIL_SEQ(KVSHM_ROW_FULL, seq,
                            "its row in group %u is for %u tokens, not %" PRIu64, tightest->id,
                            config->model_tokens, n_tokens);
    if (n_tokens > config->max_seq_tokens)
        return KVS_FAIL_SEQ(KVSHM_NEVER_FITS, seq, "the whole pool holds %u tokens, not %" PRIu64,
                            config->max_seq_tokens, n_tokens);
    return KVS_FAIL_SEQ(KVSHM_TOO_LARGE, seq, "its max_tokens is %u, not %" PRIu64, seq->max_tokens,
                        n_tokens);
}

enum kvshm_status kvs_plan_fail_full(const struct kvs_steps *steps, const struct kvs_seq *seq,
                                     uint32_t n_tokens)
{
    return KVS_FAIL_SEQ(KVSHM_TOO_LARGE, seq, "the step has room for %u more tokens of %u, not %u",
                        kvs_plan_room(steps), steps->cache->config.max_step_tokens, n_tokens);
}
