/* SPDX-License-Identifier: Apache-2.0 */
/* A cache's configuration: the caller's options, checked, and all that follows from them. */
#ifndef KVS_CACHE_CONFIG_CONFIG_H
#define KVS_CACHE_CONFIG_CONFIG_H

#include "src/base/arith.h"
#include "src/cache/pool/policy.h"

#define KVS_DEFAULT_BLOCK_TOKENS 16U
#define KVS_DEFAULT_SEQS         256U

struct kvs_kind;

/* A group: the layers of one kind that share a block table. */
struct kvs_group {
    const struct kvs_kind *kind;
    uint32_t id;
    uint32_t block_tokens; /* over all its cp_ranks */
    uint32_t keys_per_block;
    uint32_t span_tokens;
    uint32_t next_alike; /* the next group that is searched together with it, or zero */
    bool drops;          /* its hits leave out their last block */
    bool clears;         /* its new blocks are listed to be cleared */
    bool compact;

    /* From its kind. */
    uint32_t row_width;
    uint32_t least_blocks; /* the bounds of what a sequence holds, whatever its length */
    uint32_t most_blocks;
    uint32_t extra_blocks;  /* what it may need on top for a single step */
    uint32_t spare_cells;   /* the last cells of a row, whose blocks move along as it grows */
    uint32_t held_tokens;   /* how far back a window holds on to its blocks */
    uint32_t unread_tokens; /* and how much of that no token reads */

    /* For the ranks. */
    uint32_t n_blocks; /* the pool's, or a compact group's own */
    uint32_t kernel_block_tokens;
    uint32_t cp_ranks;
    uint32_t cp_interleave;
    uint32_t int32_stride;
};

struct kvs_config {
    const struct kvs_eviction *eviction;
    struct kvshm_connector connector; /* the caller's, if any */
    bool has_connector;               /* that, or the host tier */
    bool caching;
    bool overcommit;
    bool drops;            /* some group does */
    bool partial_hits;     /* they may end inside blocks */
    bool has_partial_keys; /* some group can give them */
    bool has_state;
    bool trims;  /* some group lets blocks go while its sequence runs */
    bool clears; /* some group does */
    uint32_t n_blocks;
    uint32_t n_rows;
    uint32_t model_tokens;   /* the maximum length that the rows are made for */
    uint32_t max_seq_tokens; /* that, or less if the pool is smaller */
    uint32_t max_step_tokens;
    uint32_t flight_tokens;  /* the most that a sequence has in flight */
    uint32_t encoder_tokens; /* the most that every cross-attention group holds, if any */
    uint32_t watermark_blocks;
    uint32_t max_pinned_blocks;
    uint32_t hash_tokens;   /* under one key */
    uint32_t common_tokens; /* every group has a block boundary at the multiples of this */
    uint32_t align_tokens;  /* hits are multiples of this: one of those two */
    uint32_t keep_every_tokens;
    uint32_t draft_tokens;
    uint32_t peek_tokens;
    uint32_t event_slots;
    uint32_t host_blocks;
    uint32_t n_groups;
    uint32_t n_searches;
    uint8_t searches[KVSHM_MAX_GROUPS]; /* the first of each set of alike groups, in their order */
    struct kvs_group groups[KVSHM_MAX_GROUPS];
};

/* default_blocks stands in for an n_blocks of zero. */
enum kvshm_status kvs_config_read(struct kvs_config *config, const struct kvshm_pool_opts *opts,
                                  uint32_t default_blocks, uint32_t steps_in_flight);

/* All of that but max_seq_tokens, so the pool may be too small. */
enum kvshm_status kvs_config_read_rules(struct kvs_config *config,
                                        const struct kvshm_pool_opts *opts, uint32_t default_blocks,
                                        uint32_t steps_in_flight);

/* The groups' part of it. */
enum kvshm_status kvs_config_read_groups(struct kvs_config *config,
                                         const struct kvshm_pool_opts *opts);

/* NULL is the default. */
enum kvshm_status kvs_eviction_find(const char *name, const struct kvs_eviction **eviction);
enum kvshm_status kvs_kind_find(const char *name, const struct kvs_kind **kind);

/* Kernel blocks in each of its blocks. */
static inline uint32_t kvs_group_split(const struct kvs_group *group)
{
    return group->block_tokens / group->cp_ranks / group->kernel_block_tokens;
}

/* The blocks that a sequence of n_tokens holds at once. Start-up and admission share this. */
static inline uint32_t kvs_group_footprint(const struct kvs_group *group, uint32_t n_tokens)
{
    return kvs_min(kvs_max(kvs_ceil_div(n_tokens, group->block_tokens), group->least_blocks),
                   group->most_blocks);
}

/* The blocks of the pool with which such a sequence is sure to complete, in all groups. */
uint64_t kvs_config_footprint(const struct kvs_config *config, uint32_t n_tokens);

/* In one row of each group together. */
static inline uint64_t kvs_config_row_cells(const struct kvs_config *config)
{
    uint64_t cells = 0;

    for (uint32_t g = 0; g < config->n_groups; g++)
        cells += config->groups[g].row_width;
    return cells;
}

static inline uint32_t kvs_config_partial_keys(const struct kvs_config *config)
{
    return config->has_partial_keys ? config->n_blocks : 0;
}

/* How many tokens behind a hash unit its key covers. */
static inline uint32_t kvs_config_hashed_peek(const struct kvs_config *config)
{
    return config->drops ? 0 : config->peek_tokens;
}

/* How many keys the first n_tokens of a sequence settle. */
static inline uint32_t kvs_keys_within(const struct kvs_config *config, uint32_t n_tokens)
{
    if (!config->caching)
        return 0;
    return kvs_excess(n_tokens, kvs_config_hashed_peek(config)) / config->hash_tokens;
}

/* The null block, those of each row, and one for a freed sequence that a fork has yet to copy. */
static inline uint64_t kvs_compact_blocks(uint32_t n_rows, uint32_t draft_tokens)
{
    return 2 + (uint64_t)n_rows * (1 + draft_tokens);
}

#endif
