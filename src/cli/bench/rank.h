/* SPDX-License-Identifier: Apache-2.0 */
/* A rank process of kvshm bench, and its reply to a step. */
#ifndef KVS_CLI_BENCH_RANK_H
#define KVS_CLI_BENCH_RANK_H

#include <stddef.h>
#include <stdint.h>

struct reply {
    uint64_t upload_bytes; /* in this step */
    uint32_t tokens[];     /* one for each entry of the batch */
};

static inline size_t reply_bytes(uint32_t n_entries)
{
    return sizeof(struct reply) + n_entries * sizeof(uint32_t);
}

/*
 * `kvshm as-bench-rank [upload]`. With the argument, the rank uploads each step before it replies.
 */
int member_bench_rank(int argc, char **argv);

#endif
