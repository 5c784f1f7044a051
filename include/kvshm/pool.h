/* SPDX-License-Identifier: Apache-2.0 */
/* Describing a pool and its cache groups, by hand or from a model's layers. */
#ifndef KVSHM_POOL_H
#define KVSHM_POOL_H

#include <kvshm/transfer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The options: kvshm_leader_create(3) ---- */

#define KVSHM_GROUP_DRAFTER 0x1U /* has a drafter's layers: see KVSHM_POOL_DROP_LAST */
#define KVSHM_GROUP_COMPACT 0x2U /* Mamba without caching: ids of its own, not the pool's */

/* Layers of one kind that share a block table. */
struct kvshm_group_opts {
    uint32_t size;
    uint32_t flags;   /* KVSHM_GROUP_* */
    const char *kind; /* "full", the default and also MLA; "window", "chunked", "mamba", "cross" */
    uint32_t span_tokens;         /* the window, the chunk or the longest encoder output */
    uint32_t block_tokens;        /* on one rank; default: the pool's */
    uint32_t kernel_block_tokens; /* ranks get each block as several of this size */
    uint32_t cp_ranks;            /* context parallelism: this many ranks share out the tokens */
    uint32_t cp_interleave;       /* in runs of this many; default 1 */
    uint32_t int32_stride; /* a kernel multiplies block ids by this in 32 bits, so refuse more */
};

#define KVSHM_POOL_NO_CACHING   0x1U /* no keys and no hits */
#define KVSHM_POOL_OVERCOMMIT   0x2U /* admit when the first chunk fits, not the whole sequence */
#define KVSHM_POOL_CLEAR_BLOCKS 0x4U /* list new attention blocks to be cleared, as with Mamba */
#define KVSHM_POOL_DROP_LAST    0x8U /* cut hits short, in place of hashing the peek_tokens */

/* For keep_every_tokens. */
#define KVSHM_KEEP_ALL UINT32_MAX

struct kvshm_pool_opts {
    uint32_t size;
    uint32_t flags;           /* KVSHM_POOL_* */
    uint32_t n_blocks;        /* with the null block; default: the least that a rank reported */
    uint32_t block_tokens;    /* default 16 */
    uint32_t max_seqs;        /* rows; default 256 */
    uint32_t max_seq_tokens;  /* the model's maximum length; required */
    uint32_t max_step_tokens; /* default 8192 */
    uint32_t n_groups;        /* default: one full-attention group */
    const struct kvshm_group_opts *groups;
    const char *eviction; /* "adaptive", the default; or "lru", which is vLLM's order */
    double watermark;     /* share of the pool that admission leaves to running sequences */
    uint32_t hash_tokens; /* under one key; default: the block sizes' greatest common divisor */
    /* Cache windows, and states where a step ends, at each multiple of this too. */
    uint32_t keep_every_tokens;
    uint32_t draft_tokens; /* the most drafts in one entry */
    uint32_t peek_tokens;  /* a drafter's KV depends on this many later tokens: 1 for EAGLE */
    uint64_t event_slots;  /* keep this many KV events for kvshm_events_open(); default: none */
    /* At most one of these two. */
    uint64_t host_blocks;                    /* of a second tier, in each rank's host memory */
    const struct kvshm_connector *connector; /* copied; its context must outlive the leader */
    uint64_t
        max_pinned_blocks; /* for KVSHM_RETAIN_PIN; sequences must fit in the rest; default none */
};

/* ---- From layers to a pool: kvshm_layout_create(3) ---- */

struct kvshm_layer_opts {
    uint32_t size;
    uint32_t flags;   /* KVSHM_GROUP_* */
    const char *kind; /* this and span_tokens as for a group */
    uint32_t span_tokens;
    uint32_t bytes; /* on one rank: of a token's K and V together, or of a Mamba state */
};

struct kvshm_layout_opts {
    uint32_t size;
    uint32_t n_layers;
    const struct kvshm_layer_opts *layers;
    const struct kvshm_pool_opts *pool; /* without groups; default n_blocks: as many as fit */
    const uint64_t *free_bytes;         /* on each rank; may be left out if n_blocks is given */
    uint32_t n_ranks;
    uint32_t cp_ranks; /* these two go to the full-attention groups */
    uint32_t cp_interleave;
    uint32_t int32_element_bytes; /* a kernel counts elements of this size in 32 bits */
};

/* A layer's block i starts at byte offset + i * page_stride of the rank's one allocation. */
struct kvshm_place {
    uint64_t offset;      /* a multiple of 256 */
    uint64_t page_stride; /* layers of different groups share a buffer, so it may be padded */
    uint32_t group;
    uint32_t buffer;
    uint32_t n_blocks; /* the pool's, or a compact group's own */
    uint32_t block_tokens;
};

struct kvshm_layout {
    const struct kvshm_pool_opts *pool; /* the given options, with groups and n_blocks */
    const struct kvshm_place *places;   /* one for each layer */
    uint64_t bytes;                     /* to allocate on each rank */
    uint64_t block_bytes;               /* what each block of the pool adds to that */
    uint32_t n_buffers;
};

/*
 * Sort layers into groups, place them, and size the pool for the rank with the least room. It needs
 * no group, and gives the same answer in every process. KVSHM_NEVER_FITS names that rank.
 */
enum kvshm_status kvshm_layout_create(const struct kvshm_layout_opts *opts,
                                      const struct kvshm_layout **layout);

/* Accepts NULL. */
void kvshm_layout_free(const struct kvshm_layout *layout);

#ifdef __cplusplus
}
#endif
#endif
