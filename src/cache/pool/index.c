/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cache/pool/index.h"

void kvs_index_carve(struct kvs_index *index, struct kvs_arena *arena,
                     const struct kvs_block *blocks, uint32_t n_blocks, uint64_t seed)
{
    uint32_t n_buckets = (uint32_t)kvs_power_of_two(4 * (uint64_t)n_blocks);

    index->buckets = kvs_arena_take(arena, n_buckets, sizeof(*index->buckets));
    index->duplicates = kvs_arena_take(arena, n_blocks, sizeof(*index->duplicates));
    index->blocks = blocks;
    index->seed = seed | 1;
    index->mask = n_buckets - 1;
}

uint32_t kvs_index_add(struct kvs_index *index, uint32_t block)
{
    const struct kvs_block *record = &index->blocks[block];
    struct kvs_index_bucket *bucket =
        &index->buckets[kvs_index_probe(index, &record->key, record->group)];
    struct kvs_duplicates *duplicates = index->duplicates;

    if (!bucket->block) {
        *bucket =
            (struct kvs_index_bucket){kvs_index_tag(index, &record->key, record->group), block};
        return 0;
    }

    uint32_t oldest = bucket->block;
    uint32_t newest = kvs_index_newest_duplicate(index, oldest);
    duplicates[block] = (struct kvs_duplicates){.prev = newest, .next = oldest};
    duplicates[newest].next = block;
    duplicates[oldest].prev = block;
    return oldest;
}

/* Pull later buckets back into the hole, so that no probe ends early and no tombstone is needed. */
static void vacate(struct kvs_index *index, uint32_t hole)
{
    struct kvs_index_bucket *buckets = index->buckets;
    uint32_t mask = index->mask;

    for (uint32_t at = (hole + 1) & mask; buckets[at].block; at = (at + 1) & mask) {
        if (((at - buckets[at].tag) & mask) >= ((at - hole) & mask)) {
            buckets[hole] = buckets[at];
            hole = at;
        }
    }
    buckets[hole] = (struct kvs_index_bucket){0};
}

uint32_t kvs_index_remove(struct kvs_index *index, uint32_t block)
{
    const struct kvs_block *record = &index->blocks[block];
    struct kvs_duplicates *duplicates = index->duplicates;
    struct kvs_duplicates ring = duplicates[block];

    if (!ring.next) {
        uint32_t own = kvs_index_tag(index, &record->key, record->group) & index->mask;

        while (index->buckets[own].block != block)
            own = (own + 1) & index->mask;
        vacate(index, own);
        return 0;
    }

    uint32_t at = kvs_index_probe(index, &record->key, record->group);
    if (index->buckets[at].block == block)
        index->buckets[at].block = ring.next;
    if (ring.prev == ring.next) {
        duplicates[ring.next] = (struct kvs_duplicates){0};
    } else {
        duplicates[ring.prev].next = ring.next;
        duplicates[ring.next].prev = ring.prev;
    }
    duplicates[block] = (struct kvs_duplicates){0};
    return ring.next;
}
