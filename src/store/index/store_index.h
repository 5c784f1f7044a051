/* SPDX-License-Identifier: Apache-2.0 */
/* Reading a tier's index, from any process and without a lock. tier.h writes it. */
#ifndef KVS_STORE_INDEX_STORE_INDEX_H
#define KVS_STORE_INDEX_STORE_INDEX_H

#include "src/base/arith.h"
#include "src/store/format.h"

/* One process's pointers into an index. */
struct kvs_store_index {
    struct kvs_index_head *head;
    _Atomic uint32_t *chains;
    struct kvs_record *records;
    void *learned; /* by the eviction policy, which only the writer reads */
    struct kvs_tier_shape shape;
    uint32_t unit_bytes;
    uint32_t mask;
    uint64_t seed;
};

/* An object as it was at one moment. `record` is zero for none. */
struct kvs_found {
    uint32_t record;
    uint32_t version;
    uint32_t first_unit;
    uint32_t bytes;
};

/* Zeroed memory is an empty index. */
void kvs_store_index_carve(struct kvs_store_index *index, struct kvs_arena *arena,
                           struct kvs_tier_shape shape, uint32_t unit_bytes, uint64_t seed);

static inline enum kvs_object_state kvs_version_state(uint32_t version)
{
    return (enum kvs_object_state)(version % KVS_OBJECT_STATES);
}

static inline bool kvs_found_is_ready(struct kvs_found found)
{
    return kvs_version_state(found.version) == KVS_OBJECT_READY;
}

/* A record and its version in one word. */
static inline uint64_t kvs_found_receipt(struct kvs_found found)
{
    return (uint64_t)found.version << 32 | found.record;
}

static inline _Atomic uint32_t *kvs_store_index_chain(const struct kvs_store_index *index,
                                                      uint64_t word)
{
    return &index->chains[(word * index->seed) >> 32 & index->mask];
}

static inline uint32_t kvs_store_index_units(const struct kvs_store_index *index, uint32_t bytes)
{
    return kvs_ceil_div(bytes, index->unit_bytes);
}

/* Where the object starts in its tier. */
static inline uint64_t kvs_store_index_offset(const struct kvs_store_index *index,
                                              struct kvs_found found)
{
    return (uint64_t)found.first_unit * index->unit_bytes;
}

/* The records from this one on have never been used. */
static inline uint32_t kvs_store_index_end(const struct kvs_store_index *index)
{
    return index->head ? kvs_min(atomic_load(&index->head->n_touched), index->shape.n_records) : 0;
}

/*
 * Whether a receipt's record still has that version. If the object was ready, all bytes that were
 * copied from it before this call are then its own.
 */
static inline bool kvs_store_index_holds(const struct kvs_store_index *index, uint64_t receipt)
{
    uint32_t id = (uint32_t)receipt;

    atomic_thread_fence(memory_order_acquire); /* pairs with the fence in free_record() */
    return id && id < index->shape.n_records &&
           atomic_load_explicit(&index->records[id].version, memory_order_relaxed) == receipt >> 32;
}

/* The object in a record, with its name; or none if the record is free or out of bounds. */
struct kvs_found kvs_store_index_read(const struct kvs_store_index *index, uint32_t id,
                                      struct kvs_object_name *name);

/* The object with that key, which may be only reserved. Accepts the index of an absent tier. */
struct kvs_found kvs_store_index_find(const struct kvs_store_index *index,
                                      const struct kvs_key *key);

/* The same, but only if it is ready and of that size. */
static inline struct kvs_found kvs_store_index_hit(const struct kvs_store_index *index,
                                                   const struct kvs_key *key, uint32_t bytes)
{
    const struct kvs_found found = kvs_store_index_find(index, key);

    return kvs_found_is_ready(found) && found.bytes == bytes ? found : (struct kvs_found){0};
}

/* Prefetch the head of a key's chain, and once that has arrived its first record. */
static inline void kvs_store_index_prefetch(const struct kvs_store_index *index, uint64_t word)
{
    kvs_prefetch(kvs_store_index_chain(index, word));
}

static inline void kvs_store_index_prefetch_record(const struct kvs_store_index *index,
                                                   uint64_t word)
{
    uint32_t id = atomic_load_explicit(kvs_store_index_chain(index, word), memory_order_relaxed);

    kvs_prefetch(&index->records[id < index->shape.n_records ? id : 0]);
}

#endif
