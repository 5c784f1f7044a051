/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/index/store_index.h"

#include "src/cache/eviction/policies.h"

void kvs_store_index_carve(struct kvs_store_index *index, struct kvs_arena *arena,
                           struct kvs_tier_shape shape, uint32_t unit_bytes, uint64_t seed)
{
    uint32_t n_chains = (uint32_t)kvs_power_of_two(shape.n_records);

    *index = (struct kvs_store_index){.shape = shape, .unit_bytes = unit_bytes, .seed = seed | 1};
    if (!shape.n_records)
        return;
    index->mask = n_chains - 1;
    index->head = kvs_arena_take(arena, 1, sizeof(*index->head));
    index->chains = kvs_arena_take(arena, n_chains, sizeof(*index->chains));
    index->records = kvs_arena_take(arena, shape.n_records, sizeof(*index->records));
    index->learned = kvs_arena_take(arena, kvs_eviction_most_learned_bytes(shape.n_records), 1);
}

/* Finish the read of a record whose version was loaded before its key. */
static inline struct kvs_found confirm(const struct kvs_store_index *index, uint32_t id,
                                       uint32_t version)
{
    const struct kvs_record *record = &index->records[id];
    const struct kvs_found found = {id, version, record->first_unit, record->name.bytes};
    uint64_t end = kvs_store_index_offset(index, found) + found.bytes;

    if (kvs_version_state(version) == KVS_OBJECT_FREE || !found.bytes ||
        end > (uint64_t)index->shape.n_units * index->unit_bytes ||
        !kvs_store_index_holds(index, kvs_found_receipt(found)))
        return (struct kvs_found){0};
    return found;
}

struct kvs_found kvs_store_index_read(const struct kvs_store_index *index, uint32_t id,
                                      struct kvs_object_name *name)
{
    if (id >= index->shape.n_records)
        return (struct kvs_found){0};

    uint32_t version = atomic_load_explicit(&index->records[id].version, memory_order_acquire);
    *name = index->records[id].name;
    return confirm(index, id, version);
}

struct kvs_found kvs_store_index_find(const struct kvs_store_index *index,
                                      const struct kvs_key *key)
{
    const uint32_t n_records = index->shape.n_records;
    uint32_t id = n_records ? atomic_load_explicit(kvs_store_index_chain(index, kvs_key_word(key)),
                                                   memory_order_acquire)
                            : 0;

    /* The count of hops ends the walk even if a stray write has made the chain a circle. */
    for (uint32_t n_hops = 0; id && id < n_records && n_hops < n_records; n_hops++) {
        const struct kvs_record *record = &index->records[id];
        uint32_t version = atomic_load_explicit(&record->version, memory_order_acquire);

        if (kvs_key_equal(&record->name.key, key))
            return confirm(index, id, version);
        id = atomic_load_explicit(&record->next, memory_order_acquire);
    }
    return (struct kvs_found){0};
}
