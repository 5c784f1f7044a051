/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Times a long prompt's way through the leader: hash, look up, allocate, cache and free. "Cold" is
 * the first time, when nothing hits, and "warm" is the same prompt again.
 */
#include "src/cli/bench/admit.h"

#include <stdio.h>
#include <stdlib.h>

#include "src/cli/bench/age.h"
#include "src/cli/bench/floor.h"
#include "src/cli/bench/spread.h"
#include "src/cli/bench/workload.h"
#include "src/cli/common/clock.h"
#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/numbers.h"
#include "src/cli/common/stop_signals.h"

enum {
    PROMPT_TOKENS = BENCH_LONG_TOKENS,
    PROMPT_BLOCKS = PROMPT_TOKENS / BENCH_BLOCK_TOKENS,
    N_ROUNDS = 200
};

struct admissions {
    double cold_us[N_ROUNDS];
    double warm_us[N_ROUNDS];
    double hash_us[N_ROUNDS];
    uint32_t warm_hit_tokens; /* the smallest hit of any round */
};

static enum kvshm_status serve(struct kvshm_leader *leader, const uint32_t *tokens, double *us,
                               uint32_t *hit_tokens)
{
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = PROMPT_TOKENS,
                                        .max_tokens = PROMPT_TOKENS};
    struct kvshm_entry entry = {0};
    kvshm_seq seq;
    double start_s = now_s();
    enum kvshm_status status = kvshm_seq_create(leader, &opts, &seq);

    if (!status)
        status = kvshm_seq_admit(leader, seq, PROMPT_TOKENS, NULL, &entry);
    if (!status)
        status = kvshm_step_publish(leader, NULL, 0);
    if (!status)
        status = kvshm_step_commit(leader, NULL, 0);
    if (!status)
        status = kvshm_seq_free(leader, seq);
    *us = (now_s() - start_s) * 1e6;
    *hit_tokens = entry.computed_tokens;
    return status;
}

static enum kvshm_status measure(const struct bench *bench, struct kvshm_leader *leader,
                                 struct admissions *result)
{
    uint32_t *tokens = must_alloc(PROMPT_TOKENS, sizeof(*tokens));
    enum kvshm_status status = bench->is_aged ? age_pool(leader) : KVSHM_OK;
    uint32_t hit_tokens;

    for (uint32_t i = 0; !status && !bench->is_aged && i <= bench->n_blocks / PROMPT_BLOCKS; i++) {
        stop_if_signalled(leader);
        make_prompt(tokens, PROMPT_TOKENS, N_ROUNDS + i);
        status = serve(leader, tokens, result->cold_us, &hit_tokens);
    }
    result->warm_hit_tokens = PROMPT_TOKENS;
    for (uint32_t i = 0; !status && i < N_ROUNDS; i++) {
        make_prompt(tokens, PROMPT_TOKENS, i);
        result->hash_us[i] = time_bare_chain(tokens, PROMPT_BLOCKS);
        status = serve(leader, tokens, &result->cold_us[i], &hit_tokens);
        if (!status)
            status = serve(leader, tokens, &result->warm_us[i], &hit_tokens);
        if (hit_tokens < result->warm_hit_tokens)
            result->warm_hit_tokens = hit_tokens;
    }
    free(tokens);
    return status;
}

static void print_result(const struct bench *bench, struct admissions *result)
{
    const struct spread cold = spread_of(result->cold_us, N_ROUNDS);
    const struct spread warm = spread_of(result->warm_us, N_ROUNDS);
    const struct spread hash = spread_of(result->hash_us, N_ROUNDS);
    const struct field fields[] = {
        {"blocks", .count = bench->n_blocks},
        {"cold_us", FIELD_REAL, .real = cold.median},
        {"cold_p99_us", FIELD_REAL, .real = cold.p99},
        {"warm_us", FIELD_REAL, .real = warm.median},
        {"warm_p99_us", FIELD_REAL, .real = warm.p99},
        {"warm_hit_tokens", .count = result->warm_hit_tokens},
        {"hash_only_us", FIELD_REAL, .real = hash.median},
    };

    if (bench->json) {
        print_json(fields, COUNT(fields));
        return;
    }
    printf("A prompt of %s tokens into a full pool of %s blocks: medians of %d\n\n",
           with_commas(PROMPT_TOKENS).text, with_commas(bench->n_blocks).text, N_ROUNDS);
    printf("  Cold                  %8.1f us (p99 %.1f)\n", cold.median, cold.p99);
    printf("  Warm                  %8.1f us (p99 %.1f)\n", warm.median, warm.p99);
    printf("  The bare hash chain   %8.1f us\n", hash.median);
}

enum kvshm_status bench_admit(const struct bench *bench)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = bench->n_blocks,
                                         .max_seq_tokens = bench->max_len,
                                         .max_step_tokens = PROMPT_TOKENS};
    const struct kvshm_leader_opts opts = {sizeof(opts), KVSHM_LEADER_NO_RANKS, .pool = &pool};
    struct kvshm_leader *leader;
    struct admissions result;
    enum kvshm_status status = kvshm_leader_create(&opts, &leader);

    if (!status)
        status = measure(bench, leader, &result);
    if (!status)
        print_result(bench, &result);
    kvshm_leader_close(leader);
    return status;
}
