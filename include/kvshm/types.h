/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the leader and the ranks both see.
 *
 * Structs come in two sorts. Options are yours: set `size` to the struct's size and leave zero
 * whatever should take its default. Structs that a call hands out by pointer are the library's:
 * read them, and expect later releases to append fields.
 */
#ifndef KVSHM_TYPES_H
#define KVSHM_TYPES_H

#include <stddef.h>
#include <stdint.h>

#include <kvshm/status.h>

#define KVSHM_MAX_NAME      64U    /* characters in a group's name */
#define KVSHM_MAX_TEXT      65536U /* bytes in a salt, an adapter or a media id */
#define KVSHM_MAX_RANKS     256U
#define KVSHM_MAX_IN_FLIGHT 8U
#define KVSHM_MAX_GROUPS    64U        /* cache groups */
#define KVSHM_MAX_SEQS      (1U << 16) /* rows of a table */
#define KVSHM_MAX_BLOCKS    (1U << 28)
#define KVSHM_MAX_TOKENS    (1U << 26) /* in a sequence, a block or a step */
#define KVSHM_MAX_BYTES     (1U << 30) /* in a payload, a reply or a message */

/* Fills the table cells that hold no data. It is never handed out. */
#define KVSHM_NULL_BLOCK 0

/* Stands where a token id is unknown or absent. Every other value is a token. */
#define KVSHM_NO_TOKEN UINT32_MAX

/* For spin_us: go to sleep at once. */
#define KVSHM_NO_SPIN UINT32_MAX

/* The entry reaches the end of its sequence, so the step samples a token for it. */
#define KVSHM_ENTRY_SAMPLES 0x1U
/* The leader does not know the entry's one token yet: it is the last one sampled for this row. */
#define KVSHM_ENTRY_PENDING 0x2U
/* The entry admits its sequence, so its computed_tokens are its hit or external tokens. */
#define KVSHM_ENTRY_STARTS 0x4U

/* One sequence's share of a step: the positions [computed_tokens, computed_tokens + n_tokens). */
struct kvshm_entry {
    uint32_t row;
    uint32_t computed_tokens;
    uint32_t n_tokens;
    uint32_t flags; /* KVSHM_ENTRY_* */
};

/* The pool as it was reserved, with every default filled in. */
struct kvshm_pool_info {
    uint32_t n_blocks; /* with the null block: size each KV buffer for this many */
    uint32_t n_groups;
    uint32_t max_seqs;
    uint32_t max_seq_tokens; /* the longest sequence that both a row and the empty pool hold */
    uint32_t max_step_tokens;
    uint32_t steps_in_flight;
};

#endif
