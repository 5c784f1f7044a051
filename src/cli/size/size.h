/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm size: hits against the size of the pool. */
#ifndef KVS_CLI_SIZE_SIZE_H
#define KVS_CLI_SIZE_SIZE_H

#include "src/trace/trace.h"

enum {
    SIZE_LRU,
    SIZE_ADAPTIVE,
    SIZE_CLAIRVOYANT,
    SIZE_CURVES,
    SIZE_MAX_POINTS = 64
};

extern const char *const size_names[SIZE_CURVES];

struct size_point {
    uint32_t n_blocks; /* with the null block */
    uint64_t refused;  /* prompts that are longer than the pool; they count as misses */
    uint64_t hit_tokens[SIZE_CURVES];
};

struct sizing {
    const char *title;
    struct trace trace;
    uint32_t block_tokens;
    uint32_t token_bytes; /* or zero */
    uint32_t longest;
    uint64_t prompt_tokens;

    /* Each prompt's whole blocks, numbered so that equal prefixes have equal numbers. */
    uint32_t *prefixes;
    uint64_t n_uses;
    uint32_t n_prefixes;

    uint32_t n_points;
    struct size_point points[SIZE_MAX_POINTS];
};

static inline double size_gib(const struct sizing *sizing, uint32_t n_blocks)
{
    return (double)n_blocks * sizing->block_tokens * sizing->token_bytes / (1 << 30);
}

/* ---- size_bound.c ---- */

/* Complains of a trace that is too large, and returns the exit status. */
int size_number_prefixes(struct sizing *sizing);

/* The hits of a pool that always gives up the block whose next use is farthest away. */
uint64_t size_clairvoyant(const struct sizing *sizing, uint32_t n_blocks);

/* ---- size_plot.c: likewise complains ---- */
int size_plot(const struct sizing *sizing, const char *path);

#endif
