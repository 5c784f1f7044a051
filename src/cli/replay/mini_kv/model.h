/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What stands in for a model in a replay. A token's KV depends on all tokens before it, and so does
 * its fingerprint here. Sampling is greedy: the same tokens give the same next one.
 */
#ifndef KVS_CLI_REPLAY_MINI_KV_MODEL_H
#define KVS_CLI_REPLAY_MINI_KV_MODEL_H

#include <stdbool.h>
#include <stdint.h>

#include <kvshm/kvshm.h>

/* What a row's sequence has computed. */
struct mini_context {
    uint64_t request_id;
    uint64_t chain;         /* a hash of all its tokens */
    uint32_t *fingerprints; /* one for each, and one for the token that it has peeked at */
    uint32_t n_tokens;
    uint32_t capacity;
    uint32_t encoder_tokens;
    bool has_run;                           /* until then its hit may still be on its way */
    uint32_t state_cells[KVSHM_MAX_GROUPS]; /* where its last step left each recurrent state */
};

/* Forget the tokens, and start anew for a request. */
void mini_context_restart(struct mini_context *context, uint64_t request_id,
                          uint32_t encoder_tokens);

void mini_context_append(struct mini_context *context, const uint32_t *tokens, uint32_t n_tokens);

/* Note the token that comes next, as a drafter's KV does. The context is not empty. */
void mini_context_peek(struct mini_context *context, uint32_t token);

uint32_t mini_context_sample(const struct mini_context *context);

/*
 * Verify n_drafts drafts, of which a run is right, and append those. Fills 1 + n_drafts tokens as
 * kvshm_step_commit() takes them, and peeks at the last.
 */
void mini_context_decode(struct mini_context *context, uint32_t n_drafts, uint32_t *tokens);

/* The fingerprint of the encoder output at a position, for cross-attention. */
uint32_t mini_encoded(const struct mini_context *context, uint32_t position);

#endif
