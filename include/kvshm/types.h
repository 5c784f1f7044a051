/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Types and limits that the leader and the ranks share.
 *
 * In an options struct, set `size` to the struct's size, and leave zero whatever should take its
 * default. A struct that a call returns by pointer belongs to the library, and is read-only. Later
 * releases may append fields to both. A struct that comes in arrays and has no `size` field, such
 * as struct kvshm_entry, never changes its size.
 */
#ifndef KVSHM_TYPES_H
#define KVSHM_TYPES_H

#include <stddef.h>
#include <stdint.h>

#include <kvshm/status.h>

#define KVSHM_MAX_NAME      64U    /* characters in a worker group's name */
#define KVSHM_MAX_TEXT      65536U /* bytes in a salt, an adapter or a media id */
#define KVSHM_MAX_MODEL_ID  1024U  /* bytes in a model id */
#define KVSHM_MAX_RANKS     256U
#define KVSHM_MAX_STAGES    16U /* of a pipeline */
#define KVSHM_MAX_IN_FLIGHT 32U
#define KVSHM_MAX_GROUPS    64U /* cache groups */
#define KVSHM_MAX_LAYERS    4096U
#define KVSHM_MAX_LEVEL     8U         /* the highest retention level */
#define KVSHM_MAX_DRAFTS    255U       /* in an entry; also bounds peek_tokens */
#define KVSHM_MAX_SEQS      (1U << 16) /* rows of a table */
#define KVSHM_MAX_BLOCKS    (1U << 28)
#define KVSHM_MAX_TOKENS    (1U << 26) /* in a sequence, a block or a step */
#define KVSHM_MAX_BYTES     (1U << 30) /* in a payload, a reply or a message */

#define KVSHM_KEY_BYTES 32

/* Fills the table cells that hold no data. It is never handed out. */
#define KVSHM_NULL_BLOCK 0

/* Stands where a token id is unknown or absent. Every other value is a token. */
#define KVSHM_NO_TOKEN UINT32_MAX

#define KVSHM_NO_ROW UINT32_MAX

/* Special values of a field that holds a rank's number. */
#define KVSHM_THE_LEADER (-1)
#define KVSHM_THE_RELAY  (-2)
#define KVSHM_NOBODY     (-3)

/* A NUMA node that is unknown. */
#define KVSHM_NO_NODE UINT32_MAX

/* The slot of a token for which this rank stores nothing in this cache group. */
#define KVSHM_NO_SLOT (-1)

/* For spin_us: go to sleep at once. */
#define KVSHM_NO_SPIN UINT32_MAX

/* The entry reaches the end of its sequence, so the step samples a token for it. */
#define KVSHM_ENTRY_SAMPLES 0x1U
/* The leader does not know the entry's first token yet: it is the last one sampled for this row. */
#define KVSHM_ENTRY_PENDING 0x2U
/* The entry admits its sequence. Its computed_tokens were hit, or are loaded from outside. */
#define KVSHM_ENTRY_STARTS 0x4U
/*
 * Only in the leader's batch, once it has committed: the entry's sampled tokens were dropped,
 * because its sequence had ended or its load came short.
 */
#define KVSHM_ENTRY_DROPPED 0x8U
/*
 * In the Mamba groups that have checkpoint_align, the entry also stores one earlier state: the one
 * after (computed_tokens + n_tokens - checkpoint_margin) / align_tokens * align_tokens tokens, with
 * the pool's values of those two. The view's slots have its block.
 */
#define KVSHM_ENTRY_CHECKPOINT 0x10U

/* One sequence's share of a step: the positions [computed_tokens, computed_tokens + n_tokens). */
struct kvshm_entry {
    uint32_t row;
    uint32_t computed_tokens;
    uint32_t n_tokens;
    uint16_t flags;    /* KVSHM_ENTRY_* */
    uint16_t n_drafts; /* how many of its n_tokens, the last ones, are drafts */
};

/*
 * A whole block to copy, in each layer of the cache group, before the step runs. No copy reads a
 * block that the same step overwrites or clears, so all of them can run at once.
 */
struct kvshm_copy {
    uint32_t group;
    uint32_t row; /* of the entry that needs it */
    int32_t from;
    int32_t to;
};

/* What a cache group's blocks hold. */
enum kvshm_content {
    KVSHM_CONTENT_TOKENS = 0,   /* the KV of a run of the sequence's tokens */
    KVSHM_CONTENT_STATE = 1,    /* one recurrent state */
    KVSHM_CONTENT_ENCODER = 2,  /* the KV of a run of the encoder's output */
    KVSHM_CONTENT_CIRCULAR = 3, /* the sequence's latest tokens, in a circular buffer */
};

/* Where KV can be, from the nearest to the farthest. */
enum kvshm_tier {
    KVSHM_TIER_NONE = 0,
    KVSHM_TIER_POOL = 1,   /* on the device */
    KVSHM_TIER_MEMORY = 2, /* in the store's shared memory, or in the pool's host_blocks */
    KVSHM_TIER_DISK = 3,
    KVSHM_TIER_REMOTE = 4,
};

/* The pool as it was reserved, with every default filled in. */
struct kvshm_pool_info {
    uint32_t n_blocks; /* with the null block: size each KV buffer for this many */
    uint32_t n_groups;
    uint32_t max_seqs;
    uint32_t max_seq_tokens; /* the longest sequence that both a row and the empty pool hold */
    uint32_t max_step_tokens;
    uint32_t steps_in_flight;
    uint32_t hash_tokens;
    uint32_t align_tokens; /* a hit in the cache is a multiple of this */
    uint32_t draft_tokens;
    uint32_t peek_tokens;
    uint32_t n_stages;
    uint32_t checkpoint_margin; /* in tokens: see KVSHM_ENTRY_CHECKPOINT */
};

#endif
