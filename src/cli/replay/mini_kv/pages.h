/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A miniature KV cache that can tell when it is lied to.
 *
 * Fingerprints, which also differ between ranks and groups, are written through the uploaded slot
 * mapping and read through the uploaded table, and are compared with those that the sequence's
 * tokens imply. A wrong hit, a block reused too early, a missing copy and a stale row all end as a
 * slot with another fingerprint. Each group reads what a layer of its kind would.
 */
#ifndef KVS_CLI_REPLAY_MINI_KV_PAGES_H
#define KVS_CLI_REPLAY_MINI_KV_PAGES_H

#include "src/cli/replay/mini_kv/model.h"
#include "src/cli/replay/replay.h"

/* Fills a state's page behind its fingerprint. To attention it is what NaN would be. */
#define MINI_POISON UINT32_MAX

struct mini_group {
    const struct kvshm_view *view;
    uint32_t id;
    uint32_t *pages;        /* shared between groups, as the pool is, unless it is compact */
    uint32_t block_tokens;  /* of a page, on this rank */
    uint32_t window_tokens; /* at most one of these two is above zero */
    uint32_t chunk_tokens;
    uint32_t salt;
    bool peeks; /* its KV is a drafter's, and depends on the next token too */
};

struct mini_pages {
    struct kvshm_worker *worker;
    const struct kvshm_pool_info *pool;
    struct mini_group groups[KVSHM_MAX_GROUPS];
    struct mini_context *contexts; /* for each row */
    uint32_t *pages;
    uint32_t page_tokens;
    void *scratch;            /* for downloads; NULL when the views are in host memory */
    enum kvshm_status status; /* of the first download that failed */
    uint64_t verified_tokens;
    uint64_t mismatches;
};

/* ---- mini_kv.c ---- */

/* The worker has its pool. */
void mini_pages_create(struct mini_pages *kv, struct kvshm_worker *worker,
                       const struct kvshm_pool_info *pool, const struct replay_job *job);
void mini_pages_free(struct mini_pages *kv);

/* Part of a view in host memory, until the next call. */
const void *mini_fetch(struct mini_pages *kv, const void *array, size_t bytes);

/* Likewise for the cells [first, end) of a row. */
const int32_t *mini_cells(struct mini_pages *kv, const struct mini_group *group, uint32_t row,
                          uint32_t first, uint32_t end);

/* The slots of a kernel block, or NULL if the id is of no usable block. */
uint32_t *mini_block(const struct mini_pages *kv, const struct mini_group *group, int64_t id);

/* What the encoder gives for a position. */
uint32_t mini_encoded(const struct mini_context *context, uint32_t position);

/* Clear and copy the blocks that an uploaded step lists. */
void mini_clear_and_copy(struct mini_pages *kv, const struct kvshm_step *step);

/*
 * Write the step's KV, once its tokens have been appended as far as they were accepted. Mixes what
 * all ranks must agree on into *digest.
 */
void mini_write(struct mini_pages *kv, const struct kvshm_step *step, uint64_t *digest);

/* Count mismatches, and explain the first. */
void mini_mismatch(struct mini_pages *kv, uint32_t row, uint32_t position, uint64_t count,
                   const char *what);

/* ---- mini_read.c ---- */

/* Read the row's recurrent states, which must be those after n_tokens. */
void mini_read_states(struct mini_pages *kv, uint32_t row, uint32_t n_tokens);

/* Read all the KV that the token at `position` attends to, but for its own. */
void mini_read_context(struct mini_pages *kv, uint32_t row, uint32_t position);

/* Read the KV that the entry is the last to attend to, as a window or a chunk moves past it. */
void mini_read_passing(struct mini_pages *kv, const struct kvshm_entry *entry);

#endif
