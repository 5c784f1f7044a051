/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The coordinator: it looks up, allocates, keys and releases a sequence's blocks in all groups at
 * once. It knows nothing of steps but their numbers.
 */
#ifndef KVS_CACHE_COORDINATOR_H
#define KVS_CACHE_COORDINATOR_H

#include "src/cache/config.h"
#include "src/cache/pool.h"
#include "src/cache/table.h"

struct kvs_cache {
    struct kvs_config config;
    struct kvs_pool pool;
    struct kvs_table tables[KVSHM_MAX_GROUPS];
    /* Private memory, a row wide for each group: the last lookup's hit, then newly taken ids. */
    int32_t *scratch[KVSHM_MAX_GROUPS];
};

/* What one sequence holds. The two counts let most decode steps pass the coordinator by. */
struct kvs_hold {
    uint32_t row;
    uint32_t room_tokens;  /* every group has slots for this many */
    uint32_t keyed_tokens; /* the blocks of this many have their keys */
};

/* An allocation. All counts but watermark_blocks are lengths from the sequence's start. */
struct kvs_ask {
    const struct kvs_key *keys;
    uint64_t step;            /* the step that writes the KV */
    uint32_t hit_tokens;      /* adopt the last lookup; the row must be empty */
    uint32_t external_tokens; /* these get their blocks first, in every group */
    uint32_t slot_tokens;
    uint32_t key_tokens;   /* known, and computed once the step has run */
    uint32_t whole_tokens; /* refuse unless this many would fit as well */
    uint32_t watermark_blocks;
};

uint64_t kvs_cache_bytes(const struct kvs_config *config);

/* Make an empty cache in kvs_cache_bytes() of zeroed memory. */
enum kvshm_status kvs_cache_open(struct kvs_cache *cache, const struct kvs_config *config,
                                 void *memory, uint64_t seed);
void kvs_cache_close(struct kvs_cache *cache);

/* The longest hit that all groups have for a sequence of n_tokens. Writes only the scratch. */
uint32_t kvs_cache_lookup(struct kvs_cache *cache, const struct kvs_key *keys, uint32_t n_tokens);

/* Whole or not at all. With KVSHM_NO_ROOM, *missing is how many blocks were lacking. */
enum kvshm_status kvs_cache_allocate(struct kvs_cache *cache, struct kvs_hold *hold,
                                     const struct kvs_ask *ask, uint64_t *missing);

static inline bool kvs_cache_keys_due(const struct kvs_cache *cache, const struct kvs_hold *hold,
                                      uint32_t key_tokens)
{
    return key_tokens >= hold->keyed_tokens + cache->config.align_tokens && cache->config.caching;
}

/* Give keys to the complete blocks of the first key_tokens that lack them. */
void kvs_cache_give_keys(struct kvs_cache *cache, struct kvs_hold *hold, const struct kvs_key *keys,
                         uint32_t key_tokens, uint64_t step);

/* Whether another sequence has hit a block that got its key here, from from_tokens on. */
bool kvs_cache_keys_were_hit(const struct kvs_cache *cache, const struct kvs_hold *hold,
                             uint32_t from_tokens);

/* Take back the keys and blocks of the last allocation. Hit blocks up to `before` keep theirs. */
void kvs_cache_undo(struct kvs_cache *cache, struct kvs_hold *hold, const struct kvs_hold *before);

/* Drop the keys in the row whose KV was to come from a step after `committed`. */
void kvs_cache_drop_unwritten(struct kvs_cache *cache, const struct kvs_hold *hold,
                              uint64_t committed);

uint64_t kvs_cache_held_blocks(const struct kvs_cache *cache, const struct kvs_hold *hold);

/* Release all the blocks, group 0 first, and null the row. */
void kvs_cache_release(struct kvs_cache *cache, struct kvs_hold *hold);

#endif
