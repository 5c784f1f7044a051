/* SPDX-License-Identifier: Apache-2.0 */
/* Checks the options of a request, and creates it together with its sequence. */
#include "src/sched/request.h"

#include <stdlib.h>

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/base/opts.h"

#define REQUEST_FLAGS (KVSHM_REQUEST_NO_AHEAD | KVSHM_REQUEST_HOLD)

enum kvshm_status kvs_request_check(const struct kvshm_request_opts *opts,
                                    const struct kvshm_pool_info *pool)
{
    uint64_t prompt_tokens = (uint64_t)opts->parent_tokens + opts->n_tokens;
    const struct kvs_range ranges[] = {
        {"n_samples", opts->n_samples, 0, KVSHM_MAX_SAMPLES},
        {"external_tokens", opts->external_tokens, 0, prompt_tokens},
    };

    if (prompt_tokens + opts->output_tokens > pool->max_seq_tokens)
        return KVS_FAIL(KVSHM_NEVER_FITS,
                        "request %" PRIu64 ": %" PRIu64
                        " prompt and %u output tokens are more than "
                        "the %u that a sequence can have",
                        opts->request_id, prompt_tokens, opts->output_tokens, pool->max_seq_tokens);
    if (opts->n_stop_tokens > KVSHM_MAX_TOKENS || (opts->n_stop_tokens && !opts->stop_tokens))
        return KVS_FAIL(KVSHM_INVALID, "request %" PRIu64 ": it cannot have %u stop tokens at %p",
                        opts->request_id, opts->n_stop_tokens, (const void *)opts->stop_tokens);
    if (kvs_opts_ranges(ranges, KVS_COUNT(ranges)))
        return KVS_FAIL(KVSHM_INVALID, "request %" PRIu64 ": %s", opts->request_id,
                        kvshm_last_error());
    return KVSHM_OK;
}

static enum kvshm_status create_seq(struct kvshm_leader *leader,
                                    const struct kvshm_request_opts *opts,
                                    const struct kvs_request *first, struct kvs_request *request)
{
    struct kvshm_seq_opts seq_opts = {
        .size = sizeof(seq_opts),
        .flags = opts->flags & ~REQUEST_FLAGS,
        .request_id = request->output.request_id,
        .max_tokens = request->compute_tokens,
        .data = opts->data,
        .data_bytes = opts->data_bytes,
    };

    if (first) {
        seq_opts.flags &= ~KVSHM_SEQ_NO_LOOKUP; /* sample 0 has the prompt's logprobs */
        seq_opts.parent = first->seq;
        seq_opts.parent_tokens = first->output.prompt_tokens;
    } else {
        seq_opts.tokens = opts->tokens;
        seq_opts.n_tokens = opts->n_tokens;
        seq_opts.keys = opts->keys;
        seq_opts.parent = opts->parent;
        seq_opts.parent_tokens = opts->parent_tokens;
        seq_opts.encoder_tokens = opts->encoder_tokens;
    }
    return kvshm_seq_create(leader, &seq_opts, &request->seq);
}

/* The leader checks the options now, on an empty range, since nobody could be told at the end. */
static enum kvshm_status copy_retention(struct kvshm_leader *leader,
                                        const struct kvshm_retain_opts *given,
                                        struct kvs_request *request)
{
    enum kvshm_status status =
        kvs_opts_copy(&request->retain, sizeof(request->retain), given, "kvshm_retain_opts");

    if (status || !given)
        return status;
    request->retain.size = sizeof(request->retain);

    struct kvshm_retain_opts nothing = request->retain;
    nothing.first_token = UINT32_MAX;
    return kvshm_seq_retain(leader, request->seq, &nothing, NULL);
}

enum kvshm_status kvs_request_create(struct kvshm_leader *leader,
                                     const struct kvshm_request_opts *opts, uint32_t sample,
                                     const struct kvs_request *first, struct kvs_request **request)
{
    size_t bytes = sizeof(struct kvs_request) + opts->n_stop_tokens * sizeof(uint32_t);
    struct kvs_request *made = aligned_alloc(KVS_CACHE_LINE, kvs_round_up(bytes, KVS_CACHE_LINE));

    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "request %" PRIu64 ": out of memory", opts->request_id);
    *made = (struct kvs_request){
        .output = {.request_id = opts->request_id + sample,
                   .prompt_tokens = opts->parent_tokens + opts->n_tokens,
                   .sample = sample},
        .output_tokens = opts->output_tokens,
        .compute_tokens = opts->parent_tokens + opts->n_tokens + kvs_excess(opts->output_tokens, 1),
        .n_stop_tokens = opts->n_stop_tokens,
        .priority = opts->priority,
        /* A token that is being sampled is in the last stage, and the first would need it. */
        .plans_ahead = !(opts->flags & REQUEST_FLAGS) && kvshm_leader_pool(leader)->n_stages == 1,
        .holds = opts->flags & KVSHM_REQUEST_HOLD,
        .external_tokens = first ? 0 : opts->external_tokens,
    };
    for (uint32_t i = 0; i < opts->n_stop_tokens; i++) {
        made->stop_tokens[i] = opts->stop_tokens[i];
        made->stop_bits |= UINT64_C(1) << opts->stop_tokens[i] % 64;
    }

    enum kvshm_status status = create_seq(leader, opts, first, made);
    if (!status && (status = copy_retention(leader, opts->retain, made)))
        kvshm_seq_free(leader, made->seq);
    if (status)
        free(made);
    else
        *request = made;
    return status;
}

void kvs_request_retain(struct kvshm_leader *leader, const struct kvs_request *request)
{
    struct kvshm_retain_opts opts = request->retain;

    if (opts.size && kvshm_seq_retain(leader, request->seq, &opts, NULL) == KVSHM_TOO_LARGE) {
        opts.flags &= ~KVSHM_RETAIN_PIN;
        kvshm_seq_retain(leader, request->seq, &opts, NULL);
    }
}
