/* SPDX-License-Identifier: Apache-2.0 */
/* A rank process of kvshm bench, and its reply to a step. */
#ifndef KVS_CLI_BENCH_RANK_H
#define KVS_CLI_BENCH_RANK_H

#include <stddef.h>
#include <stdint.h>

#include <kvshm/kvshm.h>

struct reply {
    uint64_t upload_bytes; /* in this step */
    uint32_t tokens[];     /* one for each entry of the batch, and each draft */
};

static inline size_t reply_bytes(uint32_t n_ids)
{
    return sizeof(struct reply) + n_ids * sizeof(uint32_t);
}

/*
 * Answer each entry's first input t with t + 1. Entry i accepts i % (n_drafts + 1) of its drafts.
 * Returns the number of ids.
 */
uint32_t sample_tokens(const struct kvshm_entry *entries, uint32_t n_entries, uint32_t n_tokens,
                       const uint32_t *inputs, uint32_t *ids);

/*
 * `kvshm as-bench-rank [LETTERS]`. With u, the rank uploads each step before it replies. With p, it
 * waits through its descriptor.
 */
int member_bench_rank(int argc, char **argv);

#endif
