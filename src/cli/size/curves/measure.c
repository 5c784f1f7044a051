/* SPDX-License-Identifier: Apache-2.0 */
/* Runs the prompts one at a time through a real leader that has no ranks. */
#include "src/cli/size/curves/measure.h"

#include <stdlib.h>

#include "src/cli/common/memory.h"
#include "src/cli/common/stop_signals.h"
#include "src/cli/size/curves/clairvoyant.h"
#include "src/cli/size/curves/curves.h"
#include "src/cli/size/curves/prompts.h"
#include "src/trace/scramble.h"

/*
 * Admit one prompt, commit it and free it. Its keys are made from the block numbers in `prefixes`,
 * which saves running SHA-256 over the trace for each pool.
 */
static enum kvshm_status serve_prompt(struct kvshm_leader *leader,
                                      const struct kvshm_seq_opts *opts, const uint32_t *prefixes,
                                      uint32_t n_keys, uint64_t (*digests)[4], uint64_t *hit_tokens)
{
    struct kvshm_entry entry = {0};
    kvshm_seq seq;
    enum kvshm_status status = kvshm_seq_create(leader, opts, &seq);

    for (uint32_t i = 0; i < n_keys; i++)
        digests[i][0] = scramble(prefixes[i] + UINT64_C(1));
    if (!status)
        status = kvshm_seq_add_keys(leader, seq, (const uint8_t *)digests, n_keys);
    if (!status)
        status = kvshm_seq_admit(leader, seq, UINT32_MAX, NULL, &entry);
    if (!status)
        status = kvshm_step_publish(leader, NULL, 0);
    if (!status)
        status = kvshm_step_commit(leader, NULL, 0);
    *hit_tokens += entry.computed_tokens;
    return status ? status : kvshm_seq_free(leader, seq);
}

static enum kvshm_status measure_policy(const struct prompts *prompts, struct point *point,
                                        enum curve curve)
{
    const struct kvshm_pool_opts pool = {sizeof(pool),
                                         .n_blocks = point->n_blocks,
                                         .block_tokens = prompts->block_tokens,
                                         .max_seqs = 1,
                                         .max_seq_tokens = prompts->longest,
                                         .max_step_tokens = prompts->longest,
                                         .eviction = curve_names[curve]};
    const struct kvshm_leader_opts opts = {sizeof(opts), KVSHM_LEADER_NO_RANKS, .pool = &pool};
    uint64_t(*digests)[4] =
        must_alloc(prompts->longest / prompts->block_tokens + 1, KVSHM_KEY_BYTES);
    uint32_t *tokens = must_alloc(prompts->longest, sizeof(*tokens));
    const uint32_t *prefixes = prompts->prefixes;
    struct kvshm_leader *leader;
    enum kvshm_status status = kvshm_leader_create(&opts, &leader);

    point->refused = 0;
    for (uint64_t r = 0; !status && r < prompts->trace->n_requests; r++) {
        uint32_t n_tokens = prompts->trace->requests[r].input_tokens;
        uint32_t n_keys = n_tokens / prompts->block_tokens;
        const struct kvshm_seq_opts seq = {sizeof(seq), KVSHM_SEQ_OWN_KEYS, r,
                                           tokens,      n_tokens,           .max_tokens = n_tokens};

        stop_if_signalled(leader);
        if (n_tokens > kvshm_leader_pool(leader)->max_seq_tokens)
            point->refused++;
        else
            status =
                serve_prompt(leader, &seq, prefixes, n_keys, digests, &point->hit_tokens[curve]);
        prefixes += n_keys;
    }
    kvshm_leader_close(leader);
    free(tokens);
    free(digests);
    return status;
}

enum kvshm_status measure_point(const struct prompts *prompts, struct point *point)
{
    block_stop_signals();

    enum kvshm_status status = measure_policy(prompts, point, CURVE_LRU);
    if (!status)
        status = measure_policy(prompts, point, CURVE_ADAPTIVE);
    unblock_stop_signals();
    if (!status)
        point->hit_tokens[CURVE_CLAIRVOYANT] = clairvoyant_hit_tokens(prompts, point->n_blocks);
    return status;
}
