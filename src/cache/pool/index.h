/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The prefix index: from a key and a group to a block.
 *
 * Open addressing with linear probing, at most a quarter full, since each extra probe is a
 * branch that cannot be predicted. A slot holds a tag and a block id; the
 * key itself stays in the block. Blocks that carry the same key are twins. They share one slot and
 * hang from it in a ring, oldest first, so a pool full of copies lengthens no probe.
 */
#ifndef KVS_CACHE_POOL_INDEX_H
#define KVS_CACHE_POOL_INDEX_H

#include "src/base/arith.h"
#include "src/cache/pool/block.h"

struct kvs_index_bucket {
    uint32_t tag;   /* its low bits are the slot where probing starts */
    uint32_t block; /* the null block in an unused slot */
};

/* Both zero while a block has no twin. */
struct kvs_duplicates {
    uint32_t prev;
    uint32_t next;
};

_Static_assert(sizeof(struct kvs_index_bucket) == 8 && sizeof(struct kvs_duplicates) == 8,
               "format");

struct kvs_index {
    struct kvs_index_bucket *buckets;
    struct kvs_duplicates *duplicates;
    const struct kvs_block *blocks;
    uint64_t seed; /* keys are public, so without it chosen prompts could crowd one slot */
    uint32_t mask;
};

/* Zeroed memory is an empty index. */
void kvs_index_carve(struct kvs_index *index, struct kvs_arena *arena,
                     const struct kvs_block *blocks, uint32_t n_blocks, uint64_t seed);

/* The one that got it last. */
static inline uint32_t kvs_index_newest_duplicate(const struct kvs_index *index, uint32_t oldest)
{
    return index->duplicates[oldest].prev ? index->duplicates[oldest].prev : oldest;
}

/* Both go by the key and group in the block's record, and return a twin of it, or zero. */
uint32_t kvs_index_add(struct kvs_index *index, uint32_t block);
uint32_t kvs_index_remove(struct kvs_index *index, uint32_t block);

static inline uint32_t kvs_index_tag(const struct kvs_index *index, const struct kvs_key *key,
                                     uint32_t group)
{
    uint64_t word;

    memcpy(&word, key->bytes, sizeof(word));
    return (uint32_t)(((word + group) * index->seed) >> 32);
}

/* The slot that has the key, or else the unused one where it would go. */
static inline uint32_t kvs_index_probe(const struct kvs_index *index, const struct kvs_key *key,
                                       uint32_t group)
{
    uint32_t tag = kvs_index_tag(index, key, group);

    for (uint32_t at = tag & index->mask;; at = (at + 1) & index->mask) {
        const struct kvs_index_bucket *bucket = &index->buckets[at];
        const struct kvs_block *block = &index->blocks[bucket->block];

        if (!bucket->block ||
            (bucket->tag == tag && block->group == group && kvs_key_equal(&block->key, key)))
            return at;
    }
}

/* The block that has carried the key longest, or the null block. */
static inline uint32_t kvs_index_find(const struct kvs_index *index, const struct kvs_key *key,
                                      uint32_t group)
{
    return index->buckets[kvs_index_probe(index, key, group)].block;
}

/* How many keys ahead a loop should prefetch. */
#define KVS_INDEX_AHEAD 8U

static inline void kvs_index_prefetch(const struct kvs_index *index, const struct kvs_key *key,
                                      uint32_t group)
{
    __builtin_prefetch(&index->buckets[kvs_index_tag(index, key, group) & index->mask]);
}

/* Once that has arrived: the block that is most likely the key's. */
static inline void kvs_index_prefetch_block(const struct kvs_index *index,
                                            const struct kvs_key *key, uint32_t group)
{
    __builtin_prefetch(
        &index->blocks[index->buckets[kvs_index_tag(index, key, group) & index->mask].block], 1);
}

#endif
