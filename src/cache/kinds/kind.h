/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A cache kind holds the rules in which one sort of layer differs from the others: full attention,
 * a sliding window, a recurrent state and so on. Code outside this folder never asks which kind a
 * cache group has. It reads the properties and calls the hooks below.
 *
 * A sequence has one row in the block table of each cache group. A cell is one position in that
 * row, and holds a block id or the null block.
 */
#ifndef KVS_CACHE_KINDS_KIND_H
#define KVS_CACHE_KINDS_KIND_H

#include "src/cache/kinds/prefix.h"
#include "src/cache/kinds/search.h"

/* How far a step takes a sequence. Each length counts from the sequence's start. */
struct kvs_reach {
    uint32_t start_tokens;      /* computed, hit or loaded before the step */
    uint32_t end_tokens;        /* computed after the step, drafts included */
    uint32_t slot_tokens;       /* end_tokens and the lookahead: these need slots */
    uint32_t encoder_tokens;    /* the length of the sequence's encoder output, if it has one */
    uint32_t checkpoint_tokens; /* the step also stores the state at this length; or zero */
};

/* What a hook may read of a sequence's row. */
struct kvs_row_view {
    const struct kvs_pool *pool; /* that the ids belong to */
    const int32_t *ids;
    uint32_t length;
};

/* The blocks of a hit that a new row takes over. */
struct kvs_shared {
    struct kvs_cells cells;
    bool copies_last; /* the row will write into the last of them, so it needs a copy of that one */
};

/* Whether a window's or a state's block is cached. */
enum kvs_keep {
    KVS_KEEP_NOT,
    /*
     * It gets a key, but is the first to be evicted and is not saved. In a sequence's output that
     * holds only once a later one has taken its place, since the answer may end there.
     */
    KVS_KEEP_SPARE,
    KVS_KEEP_FULLY
};

struct kvs_kind {
    const char *name;
    const char *span;           /* what span_tokens means, for messages; NULL if it takes none */
    enum kvshm_content content; /* tells the ranks how to compute the slot mapping */
    /* If a slot stands for span_tokens tokens: the kind whose layers can share a group with it. */
    const struct kvs_kind *compresses;

    /*
     * Cell i holds the KV of the tokens from i * block_tokens on, as in paged attention. Such a
     * kind leaves all hooks under "Allocating" NULL but the first two, and gets a faster allocator.
     */
    bool is_paged;
    /*
     * A block is one state of a fixed size, which each step overwrites. So a sequence cannot be
     * rolled back, and can be forked only at the length where its last step ended.
     */
    bool is_recurrent;
    /*
     * A row is one block, which each step overwrites. A sequence can be rolled back only to a
     * multiple of span_tokens, and forked only there or where its last step ended.
     */
    bool is_circular;
    bool keeps_all;      /* a running sequence releases no block, so any prefix of a hit is a hit */
    bool hits_in_block;  /* a hit may end inside a block */
    bool can_be_sharded; /* over ranks, by cp_ranks */
    bool can_be_compact; /* see KVSHM_GROUP_COMPACT */

    /* ---- Configuring. Here and below, a hook that has a default may be NULL. ---- */

    /* Refuse options of the group that this kind cannot serve. Default: accept all. */
    enum kvshm_status (*check)(const struct kvs_group *group);
    /* Set the fields that struct kvs_group lists as the kind's, or refuse the configuration. */
    enum kvshm_status (*set_up)(struct kvs_group *group, const struct kvs_config *config);

    /* ---- Allocating ---- */

    /* The first cell that is still read once n_tokens are computed. Default: cell 0. */
    uint32_t (*first_cell)(const struct kvs_group *group, uint32_t n_tokens);
    /* The least length above n_tokens at which first_cell can be another. Default: the next. */
    uint32_t (*first_cell_moves)(const struct kvs_group *group, uint32_t n_tokens);

    /* The cells that need blocks for a step. Default: from first_cell to that of the last slot. */
    struct kvs_cells (*cells)(const struct kvs_group *group, const struct kvs_reach *reach);
    /*
     * The cells that admission must find room for, if the sequence is to get as far as `reach` in
     * several steps. Default: those of cells(), but none beyond the group's footprint.
     */
    struct kvs_cells (*whole_cells)(const struct kvs_group *group, const struct kvs_reach *reach);
    /*
     * What a new row takes over from a hit of hit_tokens, which is not zero. Default: the cells
     * from first_cell to the end of the hit, with a copy of the last one if the hit ends inside it.
     */
    struct kvs_shared (*shared)(const struct kvs_group *group, const struct kvs_reach *reach,
                                uint32_t hit_tokens);
    /*
     * For a kind that reads a hit's last block before the step writes anything: the step that must
     * have run by then. `key` is that of the hit. Default: zero, which is no step.
     */
    uint64_t (*hit_needs_step)(const struct kvs_group *group, const struct kvs_pool *pool,
                               uint32_t block, const struct kvs_key *key);
    /*
     * A block of a running row that has a partial key, and that a step from n_tokens on would
     * overwrite. The allocator first copies it, and moves the key to the copy. Default: none.
     */
    int32_t (*block_to_preserve)(const struct kvs_group *group, const struct kvs_row_view *row,
                                 uint32_t n_tokens);
    /*
     * After a step has been allocated, whose reach is given without its drafts: the first cell
     * whose block may still get its key. Default: cell 0, which passes over none.
     */
    uint32_t (*first_keyable_cell)(const struct kvs_group *group, const struct kvs_row_view *row,
                                   const struct kvs_reach *reach);
    /*
     * The length up to which a row with n_tokens planned can go on without another allocation.
     * Default: as many tokens as its cells hold, or any length if the group has a fixed row.
     */
    uint32_t (*room_tokens)(const struct kvs_group *group, const struct kvs_row_view *row,
                            uint32_t n_tokens);

    /* ---- Caching. A kind without find_hit is never cached, and needs none of the others. ---- */

    /* The longest hit of at most limit_tokens. It must be a multiple of align_tokens. */
    uint32_t (*find_hit)(const struct kvs_search *search, uint32_t limit_tokens);
    /* Whether the full block in that cell is cached. Default: fully. */
    enum kvs_keep (*keeps)(const struct kvs_group *group, const struct kvs_keying *keying,
                           uint32_t cell);
    /* The length of a prefix that ends inside a block and gets a partial key. Default: none. */
    uint32_t (*partial_key_tokens)(const struct kvs_group *group, const struct kvs_keying *keying);
    /* Where a prefill chunk from `start` should end, at `end` or before. Default: at `end`. */
    uint32_t (*chunk_end)(const struct kvs_group *group, const struct kvs_config *config,
                          const struct kvs_prefix *prefix, uint32_t start, uint32_t end);
    /*
     * For a kind that takes checkpoint_align: the length inside the chunk from `start` to `end` at
     * which the step stores a checkpoint, or zero. It goes into the first cell of cells().
     */
    uint32_t (*checkpoint)(const struct kvs_group *group, const struct kvs_config *config,
                           const struct kvs_prefix *prefix, uint32_t start, uint32_t end);
    /* Whether the checkpoint at that length gets a key. */
    bool (*keeps_checkpoint)(const struct kvs_group *group, const struct kvs_config *config,
                             const struct kvs_prefix *prefix, uint32_t n_tokens);
};

/* Find a kind by its name, or the default one for NULL. KVSHM_INVALID lists the names. */
enum kvshm_status kvs_kind_find(const char *name, const struct kvs_kind **kind);

/* For set_up(): the cells for n_tokens, rounded up because kernels read 128 tokens at a time. */
static inline uint32_t kvs_tiled_row_width(const struct kvs_group *group, uint32_t n_tokens)
{
    uint32_t tile_cells = 128 / kvs_gcd(128, group->block_tokens / group->cp_ranks);

    return (uint32_t)kvs_round_up(kvs_ceil_div(n_tokens, group->block_tokens), tile_cells);
}

/*
 * For a kind that reads no more than back_tokens back: fold its rows, if that halves them. They
 * must show a step with a lookahead as long again, and should show all steps in flight.
 */
static inline void kvs_fold_rows(struct kvs_group *group, const struct kvs_config *config,
                                 uint32_t back_tokens)
{
    uint32_t n_tokens = back_tokens + kvs_max(config->flight_tokens, 2 * config->max_step_tokens) +
                        config->draft_tokens;
    uint32_t n_cells = kvs_ceil_div(n_tokens, group->block_tokens) + 1 + group->spare_cells;

    group->fold_cells = n_cells <= group->row_width / 2 ? n_cells : 0;
}

/* Each of the following calls the hook of its name, or does the default. */

static inline uint32_t kvs_group_first_cell(const struct kvs_group *group, uint32_t n_tokens)
{
    return group->kind->first_cell ? group->kind->first_cell(group, n_tokens) : 0;
}

/* This one is for kvs_group_first_held_cell(). */
static inline uint32_t kvs_group_first_cell_moves(const struct kvs_group *group, uint32_t n_tokens)
{
    if (group->kind->first_cell_moves)
        return group->kind->first_cell_moves(group, kvs_excess(n_tokens, group->lag_tokens)) +
               group->lag_tokens;
    return group->kind->first_cell ? n_tokens + 1 : UINT32_MAX;
}

/* The first cell that a running sequence still holds, once n_tokens have committed. */
static inline uint32_t kvs_group_first_held_cell(const struct kvs_group *group, uint32_t n_tokens)
{
    return kvs_group_first_cell(group, kvs_excess(n_tokens, group->lag_tokens));
}

static inline struct kvs_cells kvs_group_cells(const struct kvs_group *group,
                                               const struct kvs_reach *reach)
{
    if (group->kind->cells)
        return group->kind->cells(group, reach);
    return (struct kvs_cells){kvs_group_first_cell(group, reach->start_tokens),
                              kvs_ceil_div(reach->slot_tokens, group->block_tokens)};
}

static inline struct kvs_cells kvs_group_whole_cells(const struct kvs_group *group,
                                                     const struct kvs_reach *reach)
{
    if (group->kind->whole_cells)
        return group->kind->whole_cells(group, reach);

    struct kvs_cells cells = kvs_group_cells(group, reach);
    cells.end = kvs_min(cells.end, kvs_group_footprint(group, reach->end_tokens));
    return cells;
}

/*
 * hit_tokens may be zero. If a load extends the hit, a window may have moved past all of the hit,
 * and then no cell is shared.
 */
static inline struct kvs_shared kvs_group_shared(const struct kvs_group *group,
                                                 const struct kvs_reach *reach, uint32_t hit_tokens)
{
    if (!hit_tokens)
        return (struct kvs_shared){0};
    if (group->kind->shared)
        return group->kind->shared(group, reach, hit_tokens);

    uint32_t first = kvs_group_first_cell(group, reach->start_tokens);
    uint32_t end = kvs_max(first, kvs_ceil_div(hit_tokens, group->block_tokens));
    return (struct kvs_shared){{first, end}, first < end && hit_tokens % group->block_tokens != 0};
}

static inline int32_t kvs_group_block_to_preserve(const struct kvs_group *group,
                                                  const struct kvs_row_view *row, uint32_t n_tokens)
{
    return group->kind->block_to_preserve ? group->kind->block_to_preserve(group, row, n_tokens)
                                          : KVSHM_NULL_BLOCK;
}

static inline uint32_t kvs_group_room_tokens(const struct kvs_group *group,
                                             const struct kvs_row_view *row, uint32_t n_tokens)
{
    if (group->kind->room_tokens)
        return group->kind->room_tokens(group, row, n_tokens);
    return group->has_fixed_row ? UINT32_MAX : row->length * group->block_tokens;
}

#endif
