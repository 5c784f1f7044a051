/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A cache's configuration: the caller's options after checking, and all that follows from them. It
 * never changes once the pool is reserved. options.h has the calls that fill it in. This header is
 * only the data, so the kinds can use it too.
 */
#ifndef KVS_CACHE_CONFIG_CONFIG_H
#define KVS_CACHE_CONFIG_CONFIG_H

#include <kvshm/transfer.h>

#include "src/base/arith.h"
#include "src/cache/pool/policy.h"

#define KVS_DEFAULT_BLOCK_TOKENS 16U
#define KVS_DEFAULT_SEQS         256U

struct kvs_kind;

/* A cache group: the layers of one kind that share a block table. */
struct kvs_group {
    const struct kvs_kind *kind;
    uint32_t id;
    uint32_t block_tokens; /* summed over its cp_ranks */
    uint32_t keys_per_block;
    uint32_t span_tokens;
    uint32_t checkpoint_align; /* zero without checkpoints, and so without caching */
    uint32_t next_alike;       /* the next group that one search serves together with it, or zero */
    bool is_cached;            /* its blocks get keys, and a hit needs them */
    bool drops;                /* its hits leave out their last block, for a drafter */
    bool clears;               /* the ranks must zero its new blocks */
    bool compact;              /* it has a small pool of its own: see KVSHM_GROUP_COMPACT */
    bool is_replicated;

    /* Set by the kind's set_up(). Only row_width has no default. */
    uint32_t row_width;    /* in cells */
    uint32_t fold_cells;   /* if ranks need no more than a row's last cells: how many */
    uint32_t least_blocks; /* a sequence of any length holds from least_blocks to most_blocks */
    uint32_t most_blocks;
    uint32_t extra_blocks;   /* and during a step up to this many more */
    uint32_t spare_cells;    /* the last cells of a row, whose blocks move along as it grows */
    uint32_t held_tokens;    /* how far back a window holds on to its blocks */
    uint32_t unread_tokens;  /* how many of those it holds only for a drafter */
    uint32_t lag_tokens;     /* a running sequence releases its blocks this many tokens late */
    uint32_t resume_cells;   /* with the hook keeps(): how many blocks a sequence resumes from */
    uint32_t encoder_tokens; /* if its rows hold an encoder's output: the longest one */
    bool has_fixed_row; /* a row gets all its blocks at admission, however long its sequence is */
    uint32_t tokens_per_slot;

    /* For the ranks. */
    uint32_t n_blocks; /* the shared pool's, or a compact group's own */
    uint32_t kernel_block_tokens;
    uint32_t cp_ranks;
    uint32_t cp_interleave;
    uint32_t int32_stride;
    uint32_t stages; /* as in the options */
};

struct kvs_config {
    const struct kvs_eviction *eviction;
    struct kvshm_connector connector; /* the caller's, if any */
    /* The caller's texts, which last only while the pool is being reserved. */
    const char *store;
    const char *kv_format;
    uint64_t layout_digest;
    bool has_store;     /* that one, or a private one of host_blocks */
    bool has_transfers; /* a store or a connector */
    bool caching;
    bool overcommit;
    bool may_lag;      /* the pool has room for the groups' lag_tokens */
    bool partial_hits; /* a hit may end inside a block */

    /* Summaries of the groups. */
    bool is_paged;          /* all kinds are */
    bool has_state;         /* some kind is recurrent */
    bool has_partial_keys;  /* some group gives them */
    bool hits_partial_keys; /* and a hit can need one, so they are worth saving */
    bool drops;             /* some group's hits leave out their last block */
    bool clears;            /* the ranks must zero new attention blocks */
    bool trims;             /* some group releases blocks while its sequence runs */

    uint32_t n_blocks;
    uint32_t n_rows;
    uint32_t model_tokens;   /* the option max_seq_tokens, which the rows are made for */
    uint32_t max_seq_tokens; /* that, or less if the pool cannot hold so long a sequence */
    uint32_t max_step_tokens;
    uint32_t flight_tokens; /* the most that one sequence can have in the steps in flight */
    uint32_t max_lookahead_tokens;
    uint32_t encoder_tokens; /* the longest encoder output that every cross group holds, or 0 */
    uint32_t watermark_blocks;
    uint32_t max_pinned_blocks;
    uint32_t hash_tokens;   /* a hash unit: each key covers this many more tokens */
    uint32_t common_tokens; /* blocks that follow the tokens all end at the multiples of this */
    uint32_t align_tokens;  /* hits are multiples of this, which is one of the two above */
    uint32_t run_tokens;    /* every circular buffer is empty at the multiples of this */
    uint32_t keep_every_tokens;
    uint32_t draft_tokens;
    uint32_t peek_tokens;
    uint32_t event_slots;
    uint32_t host_blocks;
    uint32_t store_timeout_ms;
    uint32_t n_groups;
    uint32_t checkpoint_group; /* the first with checkpoints, which all are alike; or n_groups */
    uint32_t n_searches;
    uint8_t searches[KVSHM_MAX_GROUPS]; /* the first group of each search, in a lookup's order */
    struct kvs_group groups[KVSHM_MAX_GROUPS];
};

/* How many kernel blocks each of the group's blocks is split into. */
static inline uint32_t kvs_group_split(const struct kvs_group *group)
{
    return group->block_tokens / group->cp_ranks / group->kernel_block_tokens;
}

/* The blocks that a sequence of n_tokens holds at once. Sizing and admission both go by this. */
static inline uint32_t kvs_group_footprint(const struct kvs_group *group, uint32_t n_tokens)
{
    return kvs_min(kvs_max(kvs_ceil_div(n_tokens, group->block_tokens), group->least_blocks),
                   group->most_blocks);
}

/* How many of a sequence's tokens fit into one of the group's rows. */
static inline uint64_t kvs_group_row_tokens(const struct kvs_group *group)
{
    if (group->has_fixed_row)
        return UINT64_MAX;
    return (uint64_t)(group->row_width - group->spare_cells) * group->block_tokens;
}

/* The cells in one sequence's rows of all groups. */
static inline uint64_t kvs_config_row_cells(const struct kvs_config *config)
{
    uint64_t cells = 0;

    for (uint32_t g = 0; g < config->n_groups; g++)
        cells += config->groups[g].row_width;
    return cells;
}

/* How many records the pool has for partial keys. */
static inline uint32_t kvs_config_partial_keys(const struct kvs_config *config)
{
    return config->has_partial_keys ? config->n_blocks : 0;
}

/* How many tokens after its hash unit a key also covers, because a drafter peeks at them. */
static inline uint32_t kvs_config_hashed_peek(const struct kvs_config *config)
{
    return config->drops ? 0 : config->peek_tokens;
}

/* A drafter that peeks n tokens ahead writes the last n - 1 positions again in the next step. */
static inline uint32_t kvs_config_unsettled_tokens(const struct kvs_config *config)
{
    return kvs_excess(config->peek_tokens, 1);
}

/* If hits are multiples of `unit`, none reaches into this many last tokens of the same prompt. */
static inline uint32_t kvs_config_hit_margin(const struct kvs_config *config, uint32_t unit)
{
    return config->drops ? unit : kvs_max(config->peek_tokens, 1);
}

/* How many keys can be computed from the first n_tokens of a sequence. */
static inline uint32_t kvs_keys_within(const struct kvs_config *config, uint32_t n_tokens)
{
    if (!config->caching)
        return 0;
    return kvs_excess(n_tokens, kvs_config_hashed_peek(config)) / config->hash_tokens;
}

/*
 * The size of a compact group's pool: the null block, the states of each row, and one block of a
 * freed sequence that its fork has yet to copy.
 */
static inline uint64_t kvs_compact_blocks(uint32_t n_rows, uint32_t draft_tokens)
{
    return 2 + (uint64_t)n_rows * (1 + draft_tokens);
}

#endif
