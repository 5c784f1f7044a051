/* SPDX-License-Identifier: Apache-2.0 */
/* Ages a pool by serving many short prompts twice, the second time in a random order. */
#include "src/cli/bench/age.h"

#include <stdlib.h>

#include "src/cli/bench/workload.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/stop_signals.h"
#include "src/trace/scramble.h"

static enum kvshm_status run_without_payload(struct kvshm_leader *leader)
{
    enum kvshm_status status = kvshm_step_publish(leader, NULL, 0);

    if (!status)
        status = kvshm_step_wait(leader, BENCH_TIMEOUT_MS, NULL);
    return status ? status : kvshm_step_commit(leader, NULL, 0);
}

/* Serve n prompts of one block plus one token. Equal numbers give equal prompts. */
static enum kvshm_status serve_short(struct kvshm_leader *leader, const uint32_t *numbers,
                                     uint32_t n, kvshm_seq *seqs)
{
    uint32_t tokens[BENCH_BLOCK_TOKENS + 1] = {0};
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = COUNT(tokens),
                                        .max_tokens = COUNT(tokens)};
    enum kvshm_status status = KVSHM_OK;

    stop_if_signalled(leader);
    for (uint32_t i = 0; !status && i < n; i++) {
        tokens[0] = numbers[i];
        if (!(status = kvshm_seq_create(leader, &opts, &seqs[i])))
            status = kvshm_seq_admit(leader, seqs[i], opts.n_tokens, NULL, NULL);
    }
    if (!status)
        status = run_without_payload(leader);
    for (uint32_t i = 0; !status && i < n; i++)
        status = kvshm_seq_free(leader, seqs[i]);
    return status;
}

enum kvshm_status age_pool(struct kvshm_leader *leader)
{
    enum {
        AT_ONCE = 64
    };
    const struct kvshm_pool_info *pool = kvshm_leader_pool(leader);
    uint32_t at_once = pool->max_seqs < AT_ONCE ? 1 : AT_ONCE;
    uint32_t n =
        pool->n_blocks > 2 * at_once ? (pool->n_blocks - 1 - at_once) / at_once * at_once : 0;
    uint32_t *numbers = must_alloc(2 * (size_t)n + 1, sizeof(*numbers));
    enum kvshm_status status = KVSHM_OK;
    kvshm_seq seqs[AT_ONCE];

    for (uint32_t i = 0; i < n; i++) {
        uint32_t other = n + (uint32_t)(scramble(i) % (i + 1));

        numbers[n + i] = numbers[other];
        numbers[i] = numbers[other] = i;
    }
    for (uint32_t i = 0; !status && i < 2 * n; i += at_once)
        status = serve_short(leader, numbers + i, at_once, seqs);
    free(numbers);
    return status;
}
