/* SPDX-License-Identifier: Apache-2.0 */
/* Checks the options of a request, and creates it together with its sequence. */
#include "src/sched/request.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/arith.h"
#include "src/base/error.h"

enum kvshm_status kvs_request_check(const struct kvshm_request_opts *opts,
                                    const struct kvshm_pool_info *pool)
{
    uint64_t prompt_tokens = (uint64_t)opts->parent_tokens + opts->n_tokens;

    if (prompt_tokens + opts->output_tokens > pool->max_seq_tokens)
        return KVS_FAIL(KVSHM_NEVER_FITS,
                        "request %" PRIu64 ": %" PRIu64
                        " prompt and %u output tokens are more than "
                        "the %u that a sequence can have",
                        opts->request_id, prompt_tokens, opts->output_tokens, pool->max_seq_tokens);
    if (opts->n_stop_tokens > KVSHM_MAX_TOKENS || (opts->n_stop_tokens && !opts->stop_tokens))
        return KVS_FAIL(KVSHM_INVALID, "request %" PRIu64 ": it cannot have %u stop tokens at %p",
                        opts->request_id, opts->n_stop_tokens, (const void *)opts->stop_tokens);
    return KVSHM_OK;
}

enum kvshm_status kvs_request_create(struct kvshm_leader *leader,
                                     const struct kvshm_request_opts *opts, uint64_t arrival,
                                     struct kvs_request **request)
{
    size_t stop_bytes = opts->n_stop_tokens * sizeof(uint32_t);
    struct kvs_request *made = malloc(sizeof(*made) + stop_bytes);

    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "request %" PRIu64 ": out of memory", opts->request_id);
    *made = (struct kvs_request){
        .arrival = arrival,
        .priority = opts->priority,
        .prompt_tokens = opts->parent_tokens + opts->n_tokens,
        .output_tokens = opts->output_tokens,
        .compute_tokens = opts->parent_tokens + opts->n_tokens + kvs_excess(opts->output_tokens, 1),
        .n_stop_tokens = opts->n_stop_tokens,
    };
    if (stop_bytes)
        memcpy(made->stop_tokens, opts->stop_tokens, stop_bytes);

    const struct kvshm_seq_opts seq_opts = {
        .size = sizeof(seq_opts),
        .flags = opts->flags,
        .request_id = opts->request_id,
        .tokens = opts->tokens,
        .n_tokens = opts->n_tokens,
        .max_tokens = made->compute_tokens,
        .keys = opts->keys,
        .parent = opts->parent,
        .parent_tokens = opts->parent_tokens,
        .encoder_tokens = opts->encoder_tokens,
    };
    enum kvshm_status status = kvshm_seq_create(leader, &seq_opts, &made->seq);
    if (status)
        free(made);
    else
        *request = made;
    return status;
}
