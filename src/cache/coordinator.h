/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The coordinator: it looks up, allocates, keys and releases a sequence's blocks in all groups at
 * once, by the rules of their kinds. It knows nothing of steps but their numbers.
 */
#ifndef KVS_CACHE_COORDINATOR_H
#define KVS_CACHE_COORDINATOR_H

#include "src/cache/kinds/kind.h"

/* Whose a row is, for inspectors. Only the leader writes it. */
struct kvs_owner {
    uint64_t request_id;
    uint64_t step;  /* that admitted it */
    uint32_t state; /* enum kvshm_seq_state; waiting for a free row */
    uint32_t prompt_tokens;
    uint32_t hit_tokens;
    uint32_t eviction_class; /* the eviction policy's */
};

_Static_assert(sizeof(struct kvs_owner) == 32, "format");

struct kvs_cache {
    struct kvs_config config;
    struct kvs_owner *owners; /* one for each row */
    struct kvs_pool pool;
    struct kvs_pool *pool_of[KVSHM_MAX_GROUPS]; /* that one, or a compact group's own */
    struct kvs_table tables[KVSHM_MAX_GROUPS];
    /* Private memory, a row wide for each group: the last lookup's hit, then newly taken ids. */
    int32_t *scratch[KVSHM_MAX_GROUPS];
    struct kvs_pool compact_pools[KVSHM_MAX_GROUPS];
};

/* What one sequence holds. The two counts let most decode steps pass the coordinator by. */
struct kvs_row_state {
    uint32_t row;
    uint32_t room_tokens; /* up to this length it needs no allocation */
    uint32_t due_tokens;  /* and below this one no keys */
};

/* What the ranks must do to blocks before a step runs. */
struct kvs_block_ops {
    struct kvshm_copy *copies; /* at most one for each row of each group */
    int32_t *held;             /* for each copy, its block that is not in the row */
    int32_t *clears;
    uint32_t n_copies;
    uint32_t n_clears;
};

struct kvs_hit {
    uint32_t n_tokens;
    uint32_t junction_tokens;
    bool forked; /* from a row, not from the index */
};

/* An allocation. */
struct kvs_alloc_request {
    const struct kvs_prefix *prefix;
    struct kvs_block_ops *ops;
    uint64_t step; /* the one that writes the KV */
    struct kvs_reach reach;
    uint32_t local_tokens; /* computed or hit; from here to the reach's start they are loaded */
    uint32_t n_drafts;

    /* For an admission. */
    struct kvs_hit hit;    /* the last lookup's */
    uint32_t whole_tokens; /* refuse unless this many would fit as well */
    uint64_t kept_blocks;  /* and unless this many stay free */
    bool transfers; /* a load that may yet fail fills whole blocks: clear none of them, and give no
                       keys */
};

/* In blocks that leave the free queue. */
struct kvs_demand {
    uint64_t for_step;
    uint64_t for_whole;
    uint64_t missing; /* with KVSHM_NO_ROOM */
};

/* ---- coordinator.c ---- */

uint64_t kvs_cache_bytes(const struct kvs_config *config);

/* Point into kvs_cache_bytes() of memory, to read or audit it. It needs only the sizes. */
void kvs_cache_view(struct kvs_cache *cache, const struct kvs_config *config, void *memory);

/* The same, to own it. Then format memory that is zeroed, or rebuild a dead leader's. */
enum kvshm_status kvs_cache_open(struct kvs_cache *cache, const struct kvs_config *config,
                                 void *memory, uint64_t seed);
void kvs_cache_format(struct kvs_cache *cache);
void kvs_cache_close(struct kvs_cache *cache);

/* The most blocks that one step can list to be cleared. */
uint32_t kvs_cache_max_clears(const struct kvs_config *config);

/* The pool's blocks in a row, or only those of them that a trim at n_tokens would release. */
uint64_t kvs_cache_held_blocks(const struct kvs_cache *cache, uint32_t row);
uint64_t kvs_cache_passed_blocks(const struct kvs_cache *cache, uint32_t row, uint32_t n_tokens);

/* Release the blocks before a cell in one group. */
void kvs_cache_trim_group(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t first);

/* Release the blocks that nothing reads any more, now that `step` has committed n_tokens. */
void kvs_cache_trim(struct kvs_cache *cache, uint32_t row, uint32_t n_tokens, uint64_t step);

/* Whether the row has all that it takes to go on from n_tokens, given that its states are there. */
bool kvs_cache_can_resume(const struct kvs_cache *cache, uint32_t row, uint32_t n_tokens);

/*
 * Cut a row without states back to n_tokens, or further if others can see the block that would be
 * written next. Returns the length, or zero, with nothing changed, if it cannot resume there.
 */
uint32_t kvs_cache_roll_back(struct kvs_cache *cache, struct kvs_row_state *row_state,
                             uint32_t n_tokens);

/* Release the blocks from `length` on in one group. */
void kvs_cache_shrink(struct kvs_cache *cache, uint32_t group, uint32_t row, uint32_t length);

/* Release all the blocks, group 0 first, and null the row. */
void kvs_cache_release(struct kvs_cache *cache, struct kvs_row_state *row_state);

/* Release what a step's copies hold, now that it is over. */
void kvs_cache_end_copies(struct kvs_cache *cache, const struct kvs_block_ops *ops);

/* ---- rebuild.c ---- */

/* Empty all rows, as if their sequences were freed, and kvs_pool_rebuild() the pool. */
enum kvshm_status kvs_cache_rebuild(struct kvs_cache *cache, uint64_t committed);

/* ---- lookup.c: these write only the scratch ---- */

/* The longest hit that all groups have. */
struct kvs_hit kvs_cache_lookup(struct kvs_cache *cache, const struct kvs_prefix *prefix);

/* A hit on the first n_tokens of a row that can resume there. */
struct kvs_hit kvs_cache_fork(struct kvs_cache *cache, uint32_t row, uint32_t n_tokens);

/* ---- allocate.c ---- */

/*
 * Whole or not at all. *demand is set for KVSHM_OK and KVSHM_NO_ROOM.
 * KVSHM_WAIT: the step would have to read, before it runs, what it has yet to write.
 */
enum kvshm_status kvs_cache_allocate(struct kvs_cache *cache, struct kvs_row_state *row_state,
                                     const struct kvs_alloc_request *request,
                                     struct kvs_demand *demand);

/* Take back the keys, blocks and orders of the row's last allocation, which was for `step`. */
void kvs_cache_undo(struct kvs_cache *cache, uint32_t row, struct kvs_block_ops *ops,
                    uint64_t step);

/* ---- keying.c ---- */

/*
 * Give keys to the blocks of the first n_tokens that are due them. `exact` says that the row's
 * states are at just that length once `step` has run.
 */
void kvs_cache_give_keys(struct kvs_cache *cache, struct kvs_row_state *row_state,
                         const struct kvs_prefix *prefix, uint32_t n_tokens, bool exact,
                         uint64_t step);

/* Where a chunk from `start` on had better end, at the latest at `end`. */
uint32_t kvs_cache_chunk_end(const struct kvs_cache *cache, const struct kvs_prefix *prefix,
                             uint32_t start, uint32_t end);

/* Whether other_row has a block that got its key in the row's last allocation. */
bool kvs_cache_keys_were_hit(const struct kvs_cache *cache, uint32_t row, uint32_t other_row);

/* Drop the keys, in a row or on a step's copies, that rest on first_step or a later one. */
void kvs_cache_drop_unwritten(struct kvs_cache *cache, uint32_t row, uint64_t first_step);
void kvs_cache_drop_uncopied(struct kvs_cache *cache, const struct kvs_block_ops *ops,
                             uint64_t first_step);

#endif
