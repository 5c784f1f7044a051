/* SPDX-License-Identifier: Apache-2.0 */
/* What the benchmarks share: their options, their sizes and their prompts. */
#ifndef KVS_CLI_BENCH_WORKLOAD_H
#define KVS_CLI_BENCH_WORKLOAD_H

#include <stdbool.h>
#include <stdint.h>

enum {
    BENCH_TIMEOUT_MS = 60000,
    BENCH_STEPS = 512,
    BENCH_BLOCK_TOKENS = 16,
    BENCH_PROMPT_TOKENS = 2048, /* in decode and handoff, sequence i has 2048 + i prompt tokens */
    BENCH_LONG_TOKENS = 32768,  /* the prompt of admit */
    BENCH_PAGE_BYTES = 64,      /* with a store: a GPU's copies would not take the rank's time */
    BENCH_MAX_SEQS = 8192,
    BENCH_MAX_DRAFTS = 15
};

/* The options of kvshm bench, with the defaults filled in. */
struct bench {
    uint32_t n_seqs;
    uint32_t max_len;
    uint32_t n_blocks;
    uint32_t n_ranks;
    uint32_t window_tokens; /* of a second cache group; or zero */
    uint32_t n_drafts;
    double pace_ms;
    const char *store; /* the name of a shared one, or NULL */
    bool has_connector;
    bool polls;
    bool is_aged;
    bool json;
};

static inline uint32_t bench_groups(const struct bench *bench)
{
    return bench->window_tokens ? 2 : 1;
}

/* The most tokens that a sequence decodes. */
static inline uint32_t bench_output_tokens(const struct bench *bench)
{
    return BENCH_STEPS * (1 + bench->n_drafts);
}

void await_readable(int fd);

/* Sleep for --pace, and then return now_s(). */
double begin_step(const struct bench *bench);

/* Prompts with different numbers differ from their first block on. */
void make_prompt(uint32_t *tokens, uint32_t n_tokens, uint32_t number);

#endif
