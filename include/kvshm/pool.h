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
/* For a circular buffer, or for Mamba without caching: take no blocks from the pool. */
#define KVSHM_GROUP_COMPACT 0x2U

/* Every rank of a stage has the same KV, as with MLA, so a shared store keeps it once. */
#define KVSHM_GROUP_REPLICATED 0x4U

/* A cache group: layers of one kind that share a block table. */
struct kvshm_group_opts {
    uint32_t size;
    uint32_t flags; /* KVSHM_GROUP_* */
    /* "full", the default; "window", "chunked", "compressed", "mamba", "circular" or "cross". */
    const char *kind;
    /* The window; the chunk; the tokens that are compressed into one slot; the longest encoding. */
    uint32_t span_tokens;
    uint32_t block_tokens;        /* on one rank; default: the pool's */
    uint32_t kernel_block_tokens; /* views split each block into blocks of this size */
    uint32_t cp_ranks;            /* context parallelism: this many ranks split the tokens */
    uint32_t cp_interleave;       /* in runs of this many; default 1 */
    uint32_t int32_stride;        /* refuse a pool in which block id * this overflows 32 bits */
    /*
     * For Mamba: a step can also store the state at a multiple of this many tokens from its entry's
     * start. See KVSHM_ENTRY_CHECKPOINT. Default: it stores only the state at the entry's end.
     */
    uint32_t checkpoint_align;
    uint32_t stages; /* bit s is set if pipeline stage s has layers in it; default: all do */
};

#define KVSHM_POOL_NO_CACHING   0x1U /* no keys and no hits */
#define KVSHM_POOL_OVERCOMMIT   0x2U /* admit when the first chunk fits, not the whole sequence */
#define KVSHM_POOL_CLEAR_BLOCKS 0x4U /* list new attention blocks in `clears`; implied by Mamba */
#define KVSHM_POOL_DROP_LAST    0x8U /* drop a hit's last block, and hash no peek_tokens */

/* For keep_every_tokens. */
#define KVSHM_KEEP_ALL UINT32_MAX

struct kvshm_pool_opts {
    uint32_t size;
    uint32_t flags;           /* KVSHM_POOL_* */
    uint32_t n_blocks;        /* with the null block; default: the smallest report of a rank */
    uint32_t block_tokens;    /* default 16 */
    uint32_t max_seqs;        /* rows; default 256 */
    uint32_t max_seq_tokens;  /* the model's maximum length; required */
    uint32_t max_step_tokens; /* default 8192 */
    uint32_t n_groups;        /* default: one full-attention group */
    const struct kvshm_group_opts *groups;
    const char *eviction; /* "adaptive", the default; or "lru", which decides as vLLM does */
    double watermark;     /* share of the pool that admission keeps for running sequences */
    uint32_t hash_tokens; /* tokens for each key; default: the GCD of the block sizes */
    /* Also cache windows at each multiple of this, and Mamba states if a step ends there. */
    uint32_t keep_every_tokens;
    uint32_t draft_tokens; /* the most drafts in one entry */
    uint32_t peek_tokens;  /* a drafter's KV depends on this many later tokens: 1 for EAGLE */
    uint64_t event_slots;  /* keep this many KV events for kvshm_events_open(); default: none */
    uint64_t host_blocks;  /* of a store that is private to the group, in each rank's memory */
    const struct kvshm_connector *connector; /* copied; its context must outlive the leader */
    /* The most that KVSHM_RETAIN_PIN may hold; default 0. A sequence must fit in the rest. */
    uint64_t max_pinned_blocks;
    /* The name of a shared store, in place of host_blocks. It needs a model_id and a kv_format. */
    const char *store;
    const char *kv_format; /* names the element type and the order in a page, such as "bf16 NHD" */
    /* The longest that a request waits for the store's disk or remote; default 5 s. */
    uint64_t store_timeout_ms;
    /* A layout's digest of where each layer is. Only pools that agree on it share a store's KV. */
    uint64_t layout_digest;
};

/* ---- From layers to a pool: kvshm_layout_create(3) ---- */

struct kvshm_layer_opts {
    uint32_t size;
    uint32_t flags;   /* KVSHM_GROUP_* */
    const char *kind; /* this and span_tokens as for a cache group */
    uint32_t span_tokens;
    uint32_t bytes; /* on one rank: of a slot's K and V together, or of a Mamba state */
    /* If it has no KV of its own: the earlier layer of this array whose KV it reads. */
    const struct kvshm_layer_opts *source;
    uint32_t block_tokens;     /* if its kernel takes only one size; default: the layout chooses */
    uint32_t checkpoint_align; /* as for a cache group */
    uint32_t stage;            /* its pipeline stage */
    uint32_t unused;
};

/*
 * The kernels take pages at any stride. If that wastes less, the layout then has one buffer for the
 * pool's blocks, at offset 0, and in each of its pages a group's layers lie one after the other.
 */
#define KVSHM_LAYOUT_INTERLEAVE 0x1U

struct kvshm_layout_opts {
    uint32_t size;
    uint32_t n_layers;
    const struct kvshm_layer_opts *layers;
    const struct kvshm_pool_opts *pool; /* without groups; default n_blocks: as many as fit */
    /* On each rank, or UINT64_MAX if that is not known. May be left out if n_blocks is given. */
    const uint64_t *free_bytes;
    uint32_t n_ranks;
    uint32_t cp_ranks; /* these two go to the full-attention groups */
    uint32_t cp_interleave;
    uint32_t int32_element_bytes; /* refuse a buffer with over 2^31 elements of this size */
    uint32_t flags;               /* KVSHM_LAYOUT_* */
    uint32_t unused;
};

/* A layer's block i starts at byte offset + i * page_stride of the rank's one allocation. */
struct kvshm_place {
    uint64_t offset;      /* a multiple of 256 */
    uint64_t page_stride; /* cache groups share buffers, so pages may be padded */
    uint32_t group;
    uint32_t buffer;
    uint32_t n_blocks; /* ids in the pool, or in a KVSHM_GROUP_COMPACT group */
    uint32_t block_tokens;
};

struct kvshm_layout {
    const struct kvshm_pool_opts *pool; /* the given options, with groups and n_blocks */
    const struct kvshm_place *places;   /* one for each layer */
    uint64_t bytes;                     /* to allocate on each rank */
    uint64_t block_bytes;               /* what each block of the pool adds to that */
    uint32_t n_buffers;                 /* with several stages, these three are the largest's */
    uint32_t n_stages;
    const uint64_t *stage_bytes; /* to allocate on each rank of each stage */
    /*
     * The bytes that a sequence's blocks take, over those that they would take without padding. It
     * is the larger of the figures for 4,096 tokens and for max_seq_tokens, and 1 at best.
     */
    double waste;
};

/*
 * Sort layers into cache groups, place them in one allocation, and size the pool for the rank with
 * the least room. It needs no worker group, and gives the same answer in every process.
 * KVSHM_NEVER_FITS: a rank has too little room, and the message names it.
 */
enum kvshm_status kvshm_layout_create(const struct kvshm_layout_opts *opts,
                                      const struct kvshm_layout **layout);

/* Accepts NULL. */
void kvshm_layout_free(const struct kvshm_layout *layout);

#ifdef __cplusplus
}
#endif
#endif
