/* SPDX-License-Identifier: Apache-2.0 */
/* A cache's configuration: the caller's options, checked, and all that follows from them. */
#ifndef KVS_CACHE_CONFIG_H
#define KVS_CACHE_CONFIG_H

#include "src/cache/eviction.h"
#include "src/cache/kind.h"

struct kvs_config {
    const struct kvs_eviction *eviction;
    bool caching;
    bool overcommit;
    uint32_t n_blocks;
    uint32_t n_rows;
    uint32_t model_tokens;   /* the maximum length that the rows are made for */
    uint32_t max_seq_tokens; /* that, or less if the pool is smaller */
    uint32_t max_step_tokens;
    uint32_t watermark_blocks;
    uint32_t hash_tokens;  /* under one key: the gcd of the block sizes */
    uint32_t align_tokens; /* hits end at multiples of this: their lcm */
    uint32_t n_groups;
    struct kvs_group groups[KVSHM_MAX_GROUPS];
};

/* default_blocks stands in for an n_blocks of zero. */
enum kvshm_status kvs_config_read(struct kvs_config *config, const struct kvshm_pool_opts *opts,
                                  uint32_t default_blocks);

/* The most blocks that a sequence of n_tokens holds at once, over all groups. */
uint64_t kvs_config_footprint(const struct kvs_config *config, uint32_t n_tokens);

#endif
