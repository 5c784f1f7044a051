/* SPDX-License-Identifier: Apache-2.0 */
/* A cache kind holds the rules in which one sort of layer differs from the others. */
#ifndef KVS_CACHE_KINDS_KIND_H
#define KVS_CACHE_KINDS_KIND_H

#include "src/cache/config/config.h"
#include "src/cache/pool/pool.h"
#include "src/cache/pool/table.h"

/* How far a step takes a sequence. All are lengths from the sequence's start. */
struct kvs_reach {
    uint32_t start_tokens; /* computed before the step */
    uint32_t end_tokens;   /* after it, with the drafts */
    uint32_t slot_tokens;  /* that and the lookahead */
    uint32_t encoder_tokens;
};

/* A sequence, as far as its keys go. */
struct kvs_prefix {
    const void *owner;          /* for the pool's watcher */
    const struct kvs_key *keys; /* one for each hash unit */
    uint32_t hashed_tokens;     /* what they cover */
    uint32_t n_tokens;
    uint32_t prompt_tokens;
    uint32_t given_tokens;    /* a lookup takes the blocks of this many as present, elsewhere */
    uint32_t junction_tokens; /* some group had a hit this long, but not all; or zero */
    bool is_stale;            /* its KV is from before an invalidation, so its blocks get no keys */
};

/* A lookup in a group and in those alike to it. */
struct kvs_search {
    const struct kvs_config *config;
    const struct kvs_group *group;
    const struct kvs_pool *pool;
    const struct kvs_key *keys;
    uint32_t n_keys;      /* the last tokens may have none yet, and then miss */
    uint32_t n_given;     /* the first so many hit without a block */
    int32_t *const *rows; /* for each group; they receive the hit */
    bool drops;           /* the hit must leave out a last block that is there too */
};

/* The giving of keys to the blocks of the first limit_tokens. */
struct kvs_keying {
    const struct kvs_config *config;
    const struct kvs_prefix *prefix;
    uint32_t limit_tokens;
};

/* A hook that is NULL does what its comment gives as the default. */
struct kvs_kind {
    const char *name;
    const char *span; /* what span_tokens means; NULL if it takes none */
    enum kvshm_content content;
    bool keeps_all;     /* it lets no block go, so any prefix of a hit is a hit too */
    bool hits_in_block; /* a hit may end inside a block, which is then copied */

    /* Set the row's width and the group's limits, or refuse the configuration. */
    enum kvshm_status (*set_up)(struct kvs_group *group, const struct kvs_config *config);
    /* The first cell that is still read once n_tokens are computed. Default: zero. */
    uint32_t (*first_cell)(const struct kvs_group *group, uint32_t n_tokens);
    /* The cells that need blocks for a step. Default: from first_cell to the last slot. */
    struct kvs_cells (*cells)(const struct kvs_group *group, const struct kvs_reach *reach);
    /* The longest hit of at most limit_tokens. It is a multiple of align_tokens. */
    uint32_t (*find_hit)(const struct kvs_search *search, uint32_t limit_tokens);
    /* Whether a complete block is worth a key. Default: every one is. */
    bool (*keeps)(const struct kvs_group *group, const struct kvs_keying *keying, uint32_t cell);
    /* The length of a prefix that gets a key though it ends inside a block: a tail. Default: none.
     */
    uint32_t (*partial_key_tokens)(const struct kvs_group *group, const struct kvs_keying *keying);
    /* Where a chunk had better end, after `start` and at the latest at `end`. Default: there. */
    uint32_t (*chunk_end)(const struct kvs_group *group, const struct kvs_config *config,
                          const struct kvs_prefix *prefix, uint32_t start, uint32_t end);
};

extern const struct kvs_kind kvs_kind_full;
extern const struct kvs_kind kvs_kind_window;
extern const struct kvs_kind kvs_kind_chunked;
extern const struct kvs_kind kvs_kind_mamba;
extern const struct kvs_kind kvs_kind_cross;

static inline uint32_t kvs_group_first_cell(const struct kvs_group *group, uint32_t n_tokens)
{
    return group->kind->first_cell ? group->kind->first_cell(group, n_tokens) : 0;
}

static inline struct kvs_cells kvs_group_cells(const struct kvs_group *group,
                                               const struct kvs_reach *reach)
{
    if (group->kind->cells)
        return group->kind->cells(group, reach);
    return (struct kvs_cells){kvs_group_first_cell(group, reach->start_tokens),
                              kvs_ceil_div(reach->slot_tokens, group->block_tokens)};
}

/* A block goes by the key of its last hash unit. */
static inline const struct kvs_key *kvs_group_key(const struct kvs_group *group,
                                                  const struct kvs_key *keys, uint32_t cell)
{
    return &keys[(size_t)(cell + 1) * group->keys_per_block - 1];
}

/* The cells for n_tokens, rounded up since attention kernels read a row in tiles of 128 tokens. */
static inline uint32_t kvs_tiled_row_width(const struct kvs_group *group, uint32_t n_tokens)
{
    uint32_t tile_cells = 128 / kvs_gcd(128, group->block_tokens / group->cp_ranks);

    return (uint32_t)kvs_round_up(kvs_ceil_div(n_tokens, group->block_tokens), tile_cells);
}

/* Whether every group of the search has the key. Puts their blocks into the cell. */
static inline bool kvs_search_probe(const struct kvs_search *search, const struct kvs_key *key,
                                    uint32_t cell)
{
    uint32_t g = search->group->id;

    if (key >= search->keys + search->n_keys)
        return false;
    if (key < search->keys + search->n_given)
        return true;
    do {
        search->rows[g][cell] = (int32_t)kvs_pool_find(search->pool, key, g);
        if (search->rows[g][cell] == KVSHM_NULL_BLOCK)
            return false;
        g = search->config->groups[g].next_alike;
    } while (g);
    return true;
}

/* Probe whole blocks from cells.start on. Returns the first cell that misses, or cells.end. */
uint32_t kvs_search_run(const struct kvs_search *search, struct kvs_cells cells);

/* Make the hit's first n_cells null. */
void kvs_search_skip(const struct kvs_search *search, uint32_t n_cells);

#define KVS_MAX_RESUMES 4

/*
 * The lengths at which a later request is likely to resume: where the prompt would be hit if it
 * came again, and where this one parted from the cache. Returns their count.
 */
uint32_t kvs_keying_resumes(const struct kvs_keying *keying, const struct kvs_group *group,
                            uint32_t resumes[KVS_MAX_RESUMES]);

#endif
