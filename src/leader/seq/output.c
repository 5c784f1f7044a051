/* SPDX-License-Identifier: Apache-2.0 */
#include "src/leader/seq/output.h"

#include "src/leader/seq/prompt.h"

static enum kvshm_status check(const struct kvs_seq *seq, uint32_t first_token,
                               const uint32_t *tokens, uint32_t n_tokens)
{
    uint64_t end = (uint64_t)first_token + n_tokens;

    if (!seq->was_counted || seq->is_finished)
        return KVS_FAIL(KVSHM_INVALID, "it has %s", seq->is_finished ? "finished" : "not run yet");
    if (first_token < seq->prompt_tokens || first_token > seq->info.n_tokens)
        return KVS_FAIL(KVSHM_INVALID,
                        "its output is from token %u to %u, so it cannot go on at %u",
                        seq->prompt_tokens, seq->info.n_tokens, first_token);
    if (end > (uint64_t)seq->max_tokens + 1) /* the last token gets no KV */
        return KVS_FAIL(KVSHM_TOO_LARGE, "its max_tokens is %u, not %" PRIu64, seq->max_tokens,
                        end - 1);
    return kvs_tokens_check(tokens, n_tokens);
}

/* Whether its row has the slots of a step that reached that length. */
static bool has_slots(const struct kvs_seqs *seqs, const struct kvs_seq *seq, uint32_t n_tokens)
{
    const struct kvs_config *config = &seqs->cache->config;
    const struct kvs_reach reach = {n_tokens, n_tokens, n_tokens,
                                    .encoder_tokens = seq->encoder_tokens};

    for (uint32_t g = 0; g < config->n_groups; g++)
        if (kvs_group_cells(&config->groups[g], &reach).end >
            kvs_cache_row_view(seqs->cache, g, seq->row_state.row).length)
            return false;
    return true;
}

enum kvshm_status kvs_seq_set_output(struct kvs_seqs *seqs, struct kvs_seq *seq,
                                     uint32_t first_token, const uint32_t *tokens,
                                     uint32_t n_tokens)
{
    struct kvshm_seq_info *info = &seq->info;
    enum kvshm_status status = check(seq, first_token, tokens, n_tokens);

    if (status || !n_tokens)
        return status ? KVS_BLAME_SEQ(status, seq) : KVSHM_OK;

    uint32_t end = first_token + n_tokens;
    uint32_t n_accepted =
        info->state == KVSHM_SEQ_RUNNING ? kvs_excess(end - 1, info->committed_tokens) : 0;
    if (n_accepted && !has_slots(seqs, seq, info->planned_tokens + n_accepted))
        return KVS_FAIL_SEQ(KVSHM_INVALID, seq, "no step has had slots for %u tokens",
                            info->planned_tokens + n_accepted);

    memcpy(seq->tokens + first_token, tokens, n_tokens * sizeof(*tokens));
    kvs_total_add(&seqs->totals->generated_tokens, kvs_excess(end, info->n_tokens));
    info->n_tokens = kvs_max(info->n_tokens, end);
    info->committed_tokens += n_accepted;
    info->planned_tokens += n_accepted; /* the steps in flight start that much later */
    seq->has_reached |= n_accepted > 0;
    seq->last_token = seq->tokens[info->n_tokens - 1];
    seq->quiet_tokens = 0;
    kvs_seq_show_waiting(seqs, seq);
    return KVSHM_OK;
}
