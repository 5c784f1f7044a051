/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What stands in for a model in a replay. A token's KV depends on all tokens before it, and so does
 * its fingerprint here. Sampling is greedy: the same tokens give the same next one. But an answer
 * that later prompts hold is taken from the trace, so that they can hit it.
 */
#ifndef KVS_CLI_REPLAY_MINI_KV_MODEL_H
#define KVS_CLI_REPLAY_MINI_KV_MODEL_H

#include <stdbool.h>
#include <stdint.h>

#include <kvshm/kvshm.h>

#include "src/trace/trace.h"

/* What a row's sequence has computed. */
struct mini_context {
    uint64_t request_id;
    uint64_t chain;         /* a hash of all its tokens */
    uint32_t *fingerprints; /* one for each token, and one for mini_context_peek() */
    uint32_t *hit;          /* the tokens that it started with */
    uint32_t *answer;       /* the trace's, or NULL */
    uint32_t answer_start;
    uint32_t answer_tokens;
    uint32_t n_tokens;
    uint32_t capacity;
    uint32_t encoder_tokens;
    /* Before its first step, its hit may still be loading. */
    bool has_run;
    uint32_t state_cells[KVSHM_MAX_GROUPS]; /* for each cache group: the cell of its latest state */
};

/* Forget the tokens, and start anew for a request. */
void mini_context_restart(struct mini_context *context, uint64_t request_id,
                          uint32_t encoder_tokens);

/* After a restart: generate the trace's answer to the request, if that matters. */
void mini_context_load_answer(struct mini_context *context, const struct trace *trace);

void mini_context_append(struct mini_context *context, const uint32_t *tokens, uint32_t n_tokens);

/* The same for the tokens of an empty context's hit. */
void mini_context_start_at_hit(struct mini_context *context, const uint32_t *tokens,
                               uint32_t n_tokens);

/* A load can come short. If n_tokens is less than the hit, go back to it. Nothing has run yet. */
void mini_context_shorten_hit(struct mini_context *context, uint32_t n_tokens);

/*
 * Store the fingerprint of the next token without appending it, since a drafter's KV depends on it.
 * The context must not be empty.
 */
void mini_context_peek(struct mini_context *context, uint32_t token);

/* The token that the model would generate next. */
uint32_t mini_context_sample(const struct mini_context *context);

/*
 * Decode one token with n_drafts drafts, and append the drafts that are accepted. Fills 1 +
 * n_drafts tokens as kvshm_step_commit() takes them, and peeks at the last sampled one.
 */
void mini_context_decode(struct mini_context *context, uint32_t n_drafts, uint32_t *tokens);

/* The fingerprint of the encoder output at a position, for cross-attention. */
uint32_t mini_encoded(const struct mini_context *context, uint32_t position);

#endif
