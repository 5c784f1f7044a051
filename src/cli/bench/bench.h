/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm bench. docs/performance.md describes the workloads. */
#ifndef KVS_CLI_BENCH_BENCH_H
#define KVS_CLI_BENCH_BENCH_H

#include "src/cli/common/cli.h"

enum {
    BENCH_TIMEOUT_MS = 60000,
    BENCH_STEPS = 512,
    BENCH_BLOCK_TOKENS = 16,
    BENCH_PROMPT_TOKENS = 2048, /* of the first sequence that decodes; each has one more */
    BENCH_LONG_TOKENS = 32768,  /* of the prompt that is admitted */
    BENCH_MAX_SEQS = 8192
};

struct bench {
    uint32_t n_seqs;
    uint32_t max_len;
    uint32_t n_blocks;
    uint32_t n_ranks;
    double pace_ms;
    bool is_aged;
    bool json;
};

struct reply {
    uint64_t upload_bytes; /* of this step */
    uint32_t tokens[];
};

static inline size_t reply_bytes(uint32_t n_entries)
{
    return sizeof(struct reply) + n_entries * sizeof(uint32_t);
}

struct spread {
    double median;
    double p99;
};

/* It sorts them. */
struct spread spread_of(double *samples, size_t n);

/* Sleep until the next step is due, and return the time. */
double begin_step(const struct bench *bench);

/* Prompts with different numbers differ from their first block on. */
void make_prompt(uint32_t *tokens, uint32_t n_tokens, uint32_t number);

/* ---- bench_admit.c ---- */

enum kvshm_status bench_admit(const struct bench *bench);

/* ---- bench_decode.c ---- */

enum kvshm_status bench_decode(const struct bench *bench);
enum kvshm_status bench_handoff(const struct bench *bench);

/* ---- bench_age.c ---- */

/* Fill the pool with cached blocks, and then hit each of them once, in a random order. */
enum kvshm_status age_pool(struct kvshm_leader *leader);

/* ---- bench_floor.c: what the same work costs without the library, in microseconds ---- */

/* To hash that many blocks in a chain. */
double time_bare_chain(const uint32_t *tokens, uint32_t n_blocks);

/* To send so many bytes to each rank and get so many back. They spin, or sleep if steps are paced.
 */
struct spread time_bare_exchange(const struct bench *bench, size_t out_bytes, size_t back_bytes);

#endif
