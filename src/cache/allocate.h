/* SPDX-License-Identifier: Apache-2.0 */
/* Giving a row the blocks for one step, as vLLM's allocate_slots() does, and taking them back. */
#ifndef KVS_CACHE_ALLOCATE_H
#define KVS_CACHE_ALLOCATE_H

#include "src/cache/block_ops.h"
#include "src/cache/lookup.h"
#include "src/cache/row.h"

struct kvs_alloc_request {
    const struct kvs_prefix *prefix;
    struct kvs_block_ops *ops; /* the step's, to which copies and clears are added */
    uint64_t step;             /* the step that will write the KV */
    struct kvs_reach reach;
    uint32_t local_tokens; /* computed or hit here; the rest up to reach.start_tokens is loaded */
    uint32_t n_drafts;

    /* Only for an admission. */
    struct kvs_hit hit;    /* of the last lookup */
    uint32_t whole_tokens; /* refuse unless a sequence of this length would fit too */
    uint64_t kept_blocks;  /* refuse unless this many blocks stay free */
    /*
     * A connector will load the tokens. It fills whole blocks, so none is cleared; and it may fail,
     * so none gets a key yet.
     */
    bool transfers;
    /*
     * The KV comes from a peer that has computed the last token too. It may have dropped the blocks
     * that no later token reads, so they get no key.
     */
    bool loads_all;
};

/* How many free blocks a request takes. That includes the free cached blocks that it hits. */
struct kvs_demand {
    uint64_t for_step;
    uint64_t for_whole; /* to reach whole_tokens */
    uint64_t missing;   /* set with KVSHM_NO_ROOM */
};

/*
 * Allocate in all cache groups, or refuse and change nothing. *demand is set for KVSHM_OK and
 * KVSHM_NO_ROOM. KVSHM_WAIT: a later step can succeed. For example, the hit needs a copy of a block
 * that this same step writes.
 */
enum kvshm_status kvs_cache_allocate(struct kvs_cache *cache, struct kvs_row_state *row_state,
                                     const struct kvs_alloc_request *request,
                                     struct kvs_demand *demand);

/* How many free blocks an admission needs, with its kept_blocks. It needs no free row. */
enum kvshm_status kvs_cache_measure(const struct kvs_cache *cache,
                                    const struct kvs_alloc_request *request, uint64_t *n_blocks);

/*
 * For asking what a preemption would free. These add `change` to the count of holds on each block
 * of an admission's hit, or of a row. The second returns how many counts reach zero. The caller
 * must undo all that before the cache is used again.
 */
void kvs_cache_pretend_hit(struct kvs_cache *cache, const struct kvs_alloc_request *request,
                           int change);
uint64_t kvs_cache_pretend_row(struct kvs_cache *cache, uint32_t row, int change);

/* Whether a running row that loads nothing only ever needs blocks appended, and keys. */
static inline bool kvs_cache_only_appends(const struct kvs_cache *cache)
{
    return cache->config.is_paged && !cache->config.clears;
}

/*
 * If so, this and then kvs_cache_give_keys() are an allocation up to slot_tokens. Returns false,
 * with nothing changed, if too few blocks are free.
 */
bool kvs_cache_append(struct kvs_cache *cache, struct kvs_row_state *row_state,
                      uint32_t slot_tokens);

/* Take back the keys, blocks and block operations of the row's last allocation, made for `step`. */
void kvs_cache_undo(struct kvs_cache *cache, uint32_t row, struct kvs_block_ops *ops,
                    uint64_t step);

#endif
