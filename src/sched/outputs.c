/* SPDX-License-Identifier: Apache-2.0 */
/* Applies the stop tokens and the length limit to each sampled token. */
#include "src/sched/outputs.h"

/* Whether `token` ends the request, when it brings the sequence to n_tokens. */
static enum kvshm_finish finish_of(const struct kvs_request *request, uint32_t n_tokens,
                                   uint32_t token)
{
    if (!request->output_tokens)
        return KVSHM_FINISH_LENGTH;
    if (token == KVSHM_NO_TOKEN)
        return KVSHM_FINISH_STOP;
    for (uint32_t i = 0; i < request->n_stop_tokens; i++)
        if (token == request->stop_tokens[i])
            return KVSHM_FINISH_STOP;
    return n_tokens > request->compute_tokens ? KVSHM_FINISH_LENGTH : KVSHM_FINISH_NONE;
}

/*
 * Write an output for each token that the entry has appended, and stop at one that ends the
 * request. Returns the next unused output.
 */
static struct kvshm_output *emit(struct kvs_request_set *requests, struct kvs_request *request,
                                 const struct kvshm_seq_info *info, const struct kvshm_entry *entry,
                                 const uint32_t *tokens, struct kvshm_output *output)
{
    uint32_t n_tokens = entry->computed_tokens + entry->n_tokens - entry->n_drafts;

    do {
        uint32_t token = tokens && request->output_tokens ? *tokens++ : KVSHM_NO_TOKEN;
        enum kvshm_finish finish = finish_of(request, ++n_tokens, token);

        *output++ = (struct kvshm_output){info->request_id, token, finish, request->prompt_tokens,
                                          .hit_tokens = request->hit_tokens};
        if (finish) {
            kvs_request_set_end(requests, request);
            break;
        }
    } while (n_tokens < info->n_tokens);
    return output;
}

uint32_t kvs_outputs_collect(struct kvs_request_set *requests, const struct kvshm_batch *batch,
                             const uint32_t *tokens, struct kvshm_output *outputs)
{
    struct kvshm_output *output = outputs;

    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const struct kvshm_entry *entry = &batch->entries[i];
        struct kvs_request *request = kvs_request_set_find(requests, batch->seqs[i]);
        const struct kvshm_seq_info *info =
            request ? kvs_request_info(requests->leader, request) : NULL;

        /*
         * Skip a request that ended while this step was in flight. Also skip one whose KV load
         * delivered too few tokens, since its step computed on missing KV.
         */
        if (info && entry->n_tokens && info->load != KVSHM_LOAD_SHORT) {
            request->has_committed = true;
            if (entry->flags & KVSHM_ENTRY_SAMPLES)
                output = emit(requests, request, info, entry, tokens, output);
        }
        if (tokens)
            tokens += 1 + entry->n_drafts;
    }
    return (uint32_t)(output - outputs);
}
