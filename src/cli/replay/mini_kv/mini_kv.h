/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A miniature model and KV cache, which a replay's rank runs to verify the block manager.
 *
 * In place of a token's KV, each slot holds a 32-bit fingerprint of the token and all tokens before
 * it, which also differs between models, ranks and cache groups. Fingerprints are written through
 * the uploaded slot mapping, read back through the uploaded block table, and compared with those
 * that the sequence's tokens imply. So a wrong hit, a block reused too early, a missing copy and a
 * stale row all show as a mismatch. Each cache group reads the positions that a layer of its kind
 * attends to.
 *
 * For each step, call in this order: mini_kv_release_rows(), kvshm_worker_upload(),
 * mini_kv_start_row() for each new row, mini_kv_forward(). A call that returns a status fails only
 * if a download from the device has failed.
 */
#ifndef KVS_CLI_REPLAY_MINI_KV_MINI_KV_H
#define KVS_CLI_REPLAY_MINI_KV_MINI_KV_H

#include <stdint.h>

#include <kvshm/kvshm.h>

#include "src/cli/replay/job.h"
#include "src/cli/replay/protocol.h"

struct mini_kv;

/* Counts that a rank's successor carries on from. */
struct mini_kv_counts {
    uint64_t verified_tokens;
    uint64_t mismatches;
};

/* Exits if memory runs out. */
struct mini_kv *mini_kv_create(struct kvshm_worker *worker, const struct kvshm_pool_info *pool,
                               const struct replay_job *job, struct mini_kv_counts counts);

/* Accepts NULL, and may follow kvshm_worker_detach(). */
void mini_kv_free(struct mini_kv *kv);

/* The pages of the pool's blocks, for kvshm_worker_register(). */
struct kvshm_buffer mini_kv_buffer(const struct mini_kv *kv);

/*
 * Verify the KV of the sequences that the step releases, and forget them. This must come before the
 * upload, which removes their rows from the device's table.
 */
enum kvshm_status mini_kv_release_rows(struct mini_kv *kv, const struct kvshm_step *step);

/* Start a sequence in a row. If it has a prefix-cache hit, call mini_kv_add_hit() next. */
void mini_kv_start_row(struct mini_kv *kv, const struct kvshm_row_event *event);

/* Give the tokens that the row's hit stands for. mini_kv_forward() checks its KV against them. */
void mini_kv_add_hit(struct mini_kv *kv, uint32_t row, const uint32_t *tokens, uint32_t n_tokens);

/* Run the model on an uploaded step. Fills reply->digest, and *n_samples items of reply->tokens. */
enum kvshm_status mini_kv_forward(struct mini_kv *kv, const struct kvshm_step *step,
                                  struct replay_reply *reply, uint32_t *n_samples);

/* Count a mismatch that the caller has found. Only a rank's first is printed. */
void mini_kv_add_mismatch(struct mini_kv *kv, const char *what);

struct mini_kv_counts mini_kv_counts(const struct mini_kv *kv);

#endif
