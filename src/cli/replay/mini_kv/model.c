/* SPDX-License-Identifier: Apache-2.0 */
/* Computes fingerprints and samples from a rolling hash of a sequence's tokens. */
#include "src/cli/replay/mini_kv/model.h"

#include <stdlib.h>
#include <string.h>

#include "src/cli/common/memory.h"
#include "src/trace/scramble.h"

/* All of a decoder's KV depends on the encoder's input, which its length stands for. */
static uint64_t first_link(uint32_t encoder_tokens)
{
    return 1 + ((uint64_t)encoder_tokens << 32);
}

void mini_context_restart(struct mini_context *context, uint64_t request_id,
                          uint32_t encoder_tokens)
{
    free(context->fingerprints);
    free(context->hit);
    free(context->answer);
    *context = (struct mini_context){.request_id = request_id,
                                     .chain = first_link(encoder_tokens),
                                     .encoder_tokens = encoder_tokens};
}

void mini_context_load_answer(struct mini_context *context, const struct trace *trace)
{
    if (context->request_id >= trace->n_requests)
        return;

    const struct trace_request *request = &trace->requests[context->request_id];
    if (!trace_answer_matters(request) || !request->output_tokens)
        return;
    context->answer = must_alloc(request->output_tokens, sizeof(*context->answer));
    context->answer_start = request->input_tokens;
    context->answer_tokens = request->output_tokens;
    trace_answer(trace, context->request_id, context->answer);
}

static uint64_t next_link(uint64_t chain, uint32_t token)
{
    return ((chain << 32 | chain >> 32) + token + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

void mini_context_append(struct mini_context *context, const uint32_t *tokens, uint32_t n_tokens)
{
    uint32_t end = context->n_tokens + n_tokens;
    uint64_t chain = context->chain;

    if (end >= context->capacity) {
        context->capacity = end + end / 4 + 64;
        context->fingerprints =
            must_resize(context->fingerprints, context->capacity, sizeof(uint32_t));
    }

    uint32_t *fingerprints = context->fingerprints + context->n_tokens;
    for (uint32_t i = 0; i < n_tokens; i++) {
        chain = next_link(chain, tokens[i]);
        fingerprints[i] = (uint32_t)(chain >> 32);
    }
    context->chain = chain;
    context->n_tokens = end;
}

void mini_context_start_at_hit(struct mini_context *context, const uint32_t *tokens,
                               uint32_t n_tokens)
{
    context->hit = memcpy(must_resize(context->hit, n_tokens, sizeof(*tokens)), tokens,
                          n_tokens * sizeof(*tokens));
    mini_context_append(context, tokens, n_tokens);
}

void mini_context_shorten_hit(struct mini_context *context, uint32_t n_tokens)
{
    if (!context->hit || n_tokens >= context->n_tokens)
        return;
    context->chain = first_link(context->encoder_tokens);
    context->n_tokens = 0;
    mini_context_append(context, context->hit, n_tokens);
}

void mini_context_peek(struct mini_context *context, uint32_t token)
{
    context->fingerprints[context->n_tokens] = (uint32_t)(next_link(context->chain, token) >> 32);
}

uint32_t mini_context_sample(const struct mini_context *context)
{
    uint32_t position = context->n_tokens;

    if (position >= context->answer_start &&
        position - context->answer_start < context->answer_tokens)
        return context->answer[position - context->answer_start];
    return (uint32_t)(scramble(context->chain) >> 33);
}

/* A draft is accepted with a probability of 3/4, which is about what real drafters achieve. */
void mini_context_decode(struct mini_context *context, uint32_t n_drafts, uint32_t *tokens)
{
    uint32_t n = 0;

    for (tokens[0] = mini_context_sample(context); n < n_drafts && tokens[n] % 4 != 0;) {
        mini_context_append(context, &tokens[n], 1);
        tokens[++n] = mini_context_sample(context);
    }
    mini_context_peek(context, tokens[n]);
    while (n < n_drafts)
        tokens[++n] = KVSHM_NO_TOKEN;
}

uint32_t mini_encoded(const struct mini_context *context, uint32_t position)
{
    return (uint32_t)scramble(context->request_id << 32 | position);
}
