/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A miniature KV cache that can tell when it is lied to.
 *
 * A token's KV depends on all tokens before it. So does its fingerprint here, which also differs
 * between ranks and groups. Fingerprints are written through the uploaded slot mapping and read
 * through the uploaded table, and are compared with those that the sequence's tokens imply. A wrong
 * hit, a block reused too early and a stale row all end as a slot with another fingerprint.
 */
#ifndef KVS_CLI_MINI_KV_H
#define KVS_CLI_MINI_KV_H

#include "src/cli/cli.h"

/* What a row's sequence has computed. */
struct mini_context {
    uint64_t request_id;
    uint64_t chain;         /* a hash of all its tokens */
    uint32_t *fingerprints; /* before the rank's and the group's salt */
    uint32_t n_tokens;
    uint32_t capacity;
};

struct mini_kv {
    struct kvshm_worker *worker;
    const struct kvshm_pool_info *pool;
    const struct kvshm_view *views[KVSHM_MAX_GROUPS];
    struct mini_context *contexts; /* for each row */
    uint32_t *pages;               /* groups share them, as they share the pool */
    uint32_t page_tokens;
    void *scratch; /* for downloads; NULL when the views are in host memory */
    uint64_t verified_tokens;
    uint64_t mismatches;
};

/* The worker has its pool. */
void mini_kv_open(struct mini_kv *kv, struct kvshm_worker *worker,
                  const struct kvshm_pool_info *pool);
void mini_kv_close(struct mini_kv *kv);

/* Forget a row's tokens, and start it for a request. */
void mini_kv_restart(struct mini_kv *kv, uint32_t row, uint64_t request_id);

/* Add tokens to what the row should hold. */
void mini_kv_append(struct mini_kv *kv, uint32_t row, const uint32_t *tokens, uint32_t n_tokens);

/* Write the KV of an uploaded step, whose tokens have been appended. Mixes its slots into *digest.
 */
enum kvshm_status mini_kv_write(struct mini_kv *kv, const struct kvshm_step *step,
                                uint64_t *digest);

/* Read the row's first n_tokens in every group, and count those that differ. */
enum kvshm_status mini_kv_verify(struct mini_kv *kv, uint32_t row, uint32_t n_tokens);

/* Count mismatches, and explain the first. */
void mini_kv_mismatch(struct mini_kv *kv, uint32_t row, uint32_t position, uint64_t count,
                      const char *what);

#endif
