/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The prefix index: from a key and a cache group to a record, which is a block or a partial key.
 *
 * It is a hash table with linear probing, at most a quarter full, since each extra probe is a
 * branch that cannot be predicted. A bucket holds a tag and a record's id, and the key stays in the
 * record. Records with the same key are duplicates. They share one bucket and form a ring, oldest
 * first, so a pool full of duplicates makes no probe longer.
 *
 * The index is in shared memory only so that inspectors can check it, which they do on a copy and
 * with every id bounded. Only the leader writes it or looks keys up in it. A leader that dies can
 * leave it half updated, so a successor clears it unread and fills it again from the blocks.
 */
#ifndef KVS_CACHE_POOL_INDEX_H
#define KVS_CACHE_POOL_INDEX_H

#include "src/base/arith.h"
#include "src/cache/pool/block.h"

struct kvs_index_bucket {
    uint32_t tag;   /* its low bits are the bucket where probing starts */
    uint32_t block; /* the null block in an unused bucket */
};

/* Both zero while a block has no duplicate. */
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
    uint64_t seed; /* keys are public, so without it chosen prompts could crowd one bucket */
    uint32_t mask;
};

/* Zeroed memory is an empty index. */
void kvs_index_carve(struct kvs_index *index, struct kvs_arena *arena,
                     const struct kvs_block *blocks, uint32_t n_blocks, uint64_t seed);

/* The next newer duplicate. After the newest comes the oldest; for a lone record it is zero. */
static inline uint32_t kvs_index_next_duplicate(const struct kvs_index *index, uint32_t record)
{
    return index->duplicates[record].next;
}

/* The duplicate that got the key last. */
static inline uint32_t kvs_index_newest_duplicate(const struct kvs_index *index, uint32_t oldest)
{
    return index->duplicates[oldest].prev ? index->duplicates[oldest].prev : oldest;
}

/* Both go by the key and group in the block's record, and return a duplicate of it, or zero. */
uint32_t kvs_index_add(struct kvs_index *index, uint32_t block);
uint32_t kvs_index_remove(struct kvs_index *index, uint32_t block);

static inline uint32_t kvs_index_tag(const struct kvs_index *index, const struct kvs_key *key,
                                     uint32_t group)
{
    return (uint32_t)(((kvs_key_word(key) + group) * index->seed) >> 32);
}

/* The bucket that has the key, or else the unused one where it would go. */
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
    kvs_prefetch(&index->buckets[kvs_index_tag(index, key, group) & index->mask]);
}

/* Once the bucket has arrived, prefetch its record, which is most likely the key's. */
static inline void kvs_index_prefetch_block(const struct kvs_index *index,
                                            const struct kvs_key *key, uint32_t group)
{
    kvs_prefetch_to_write(
        &index->blocks[index->buckets[kvs_index_tag(index, key, group) & index->mask].block]);
}

#endif
