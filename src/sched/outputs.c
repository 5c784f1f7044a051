/* SPDX-License-Identifier: Apache-2.0 */
/* Committing a step, and turning its tokens into the requests' outputs. */
#include "src/sched/scheduler.h"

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

/* One output for each token that the entry has just appended, until one ends the request. */
static struct kvshm_output *emit(struct kvshm_sched *sched, struct kvs_request *request,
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
            kvs_request_end(sched, request);
            break;
        }
    } while (n_tokens < info->n_tokens);
    return output;
}

/* The batch has just committed. */
static uint32_t collect_outputs(struct kvshm_sched *sched, const struct kvshm_batch *batch,
                                const uint32_t *tokens)
{
    struct kvshm_output *output = sched->outputs;

    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const struct kvshm_entry *entry = &batch->entries[i];
        struct kvs_request *request = kvs_request_table_find(&sched->table, batch->seqs[i]);
        const struct kvshm_seq_info *info = request ? kvs_request_info(sched, request) : NULL;

        /* It may have ended while this step was in flight, or its load may have come short. */
        if (info && entry->n_tokens && info->load != KVSHM_LOAD_SHORT) {
            request->has_committed = true;
            if (entry->flags & KVSHM_ENTRY_SAMPLES)
                output = emit(sched, request, info, entry, tokens, output);
        }
        if (tokens)
            tokens += 1 + entry->n_drafts;
    }
    return (uint32_t)(output - sched->outputs);
}

enum kvshm_status kvshm_sched_commit(struct kvshm_sched *sched, const uint32_t *tokens,
                                     uint32_t n_tokens, const struct kvshm_output **outputs,
                                     uint32_t *n_outputs)
{
    const struct kvshm_batch *batch;

    if (!sched || !outputs || !n_outputs)
        return KVS_FAIL_NULL("sched, outputs or n_outputs");
    /* A request that ends here could not be freed if the open plan depended on it. */
    if (kvs_sched_has_planned(sched))
        return KVS_FAIL(KVSHM_INVALID, "publish or cancel the plan before committing");

    enum kvshm_status status = kvshm_step_wait(sched->leader, 0, &batch);
    if (!status || status == KVSHM_TIMED_OUT)
        status = kvshm_step_commit(sched->leader, tokens, n_tokens);
    if (status)
        return status;
    *outputs = sched->outputs;
    *n_outputs = collect_outputs(sched, batch, tokens);
    return KVSHM_OK;
}
