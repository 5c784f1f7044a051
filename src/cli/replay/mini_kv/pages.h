/* SPDX-License-Identifier: Apache-2.0 */
/* The miniature cache's memory, and access to the uploaded tables. Only this folder includes it. */
#ifndef KVS_CLI_REPLAY_MINI_KV_PAGES_H
#define KVS_CLI_REPLAY_MINI_KV_PAGES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <kvshm/kvshm.h>

#include "src/cli/replay/job.h"
#include "src/cli/replay/mini_kv/model.h"

/*
 * Fills a recurrent state's page after its fingerprint. It stands for NaN, which would ruin
 * attention if the block were reused without being cleared.
 */
#define MINI_POISON UINT32_MAX

/* One cache group. */
struct mini_group {
    const struct kvshm_view *view;
    uint32_t id;
    uint32_t *pages;        /* mini_kv.pages, or pages of its own if the cache group is compact */
    uint32_t block_tokens;  /* the slots of a page that it uses on this rank */
    uint32_t window_tokens; /* at most one of these four is above zero */
    uint32_t chunk_tokens;
    uint32_t pooled_tokens; /* in one slot of compressed attention */
    uint32_t run_tokens;    /* that a circular buffer collects */
    uint32_t checkpoint_align;
    uint32_t salt; /* XORed into each fingerprint; differs for each model, rank and cache group */
    bool peeks;    /* its KV depends on the next token too, like that of an EAGLE drafter */
};

struct mini_kv {
    struct kvshm_worker *worker;
    const struct kvshm_pool_info *pool;
    struct mini_group groups[KVSHM_MAX_GROUPS]; /* those of this rank's stage */
    uint32_t n_groups;
    struct mini_context *contexts; /* one for each row */
    const struct trace *answers;   /* NULL if no request generates anything */
    uint32_t *pages;               /* page_tokens slots for each block of the pool */
    uint32_t page_tokens;          /* with the padding that --token-bytes adds */
    uint32_t n_rows;
    void *scratch;            /* for downloads; NULL when the views are in host memory */
    enum kvshm_status status; /* of the first download that failed */
    uint64_t verified_tokens;
    uint64_t mismatches;
};

/* Exits if memory runs out. */
void mini_pages_init(struct mini_kv *kv, struct kvshm_worker *worker,
                     const struct kvshm_pool_info *pool, const struct replay_job *job);
void mini_pages_destroy(struct mini_kv *kv);

/*
 * Return an array of a kvshm_view in host memory, by downloading it if it is on a GPU. The result
 * is valid until the next call. A failed download gives zeros, and sets kv->status.
 */
const void *mini_fetch(struct mini_kv *kv, const void *array, size_t bytes);

/* Like mini_fetch(), for the cells [first, end) of a row of the block table. */
const int32_t *mini_cells(struct mini_kv *kv, const struct mini_group *group, uint32_t row,
                          uint32_t first, uint32_t end);

/* The slots of a kernel block, or NULL for the null block and for an id outside the pool. */
uint32_t *mini_block(const struct mini_kv *kv, const struct mini_group *group, int64_t id);

/* Add `count` mismatches. If they are the rank's first, print `what` and where. */
void mini_mismatch(struct mini_kv *kv, uint32_t row, uint32_t position, uint64_t count,
                   const char *what);

#endif
